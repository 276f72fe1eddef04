//! The pull, compute, push loop. A worker holds no state that the job needs: any other can take its
//! micro-batches.
//!
//! [`Worker`] executes the coordinator's commands. [`Trainer`] is its step protocol, as plain synchronous
//! code over any [`BatchSource`] and [`GradientModel`]. A GPU that computes every micro-batch takes the
//! parameters instead, in `resident/`.
//!
//! ```
//! use ferrofm_config::Config;
//! use ferrofm_core::{InputSpec, MicroBatch, ShardIndex, Watchdog};
//! use ferrofm_engine::{Device, DeviceChoice, ModelRunner};
//! use ferrofm_models::Graph;
//! use ferrofm_proto::{TrainSteps, packed::iter_integers};
//! use ferrofm_worker::{BatchSource, StepConfig, Trainer};
//!
//! /// Looks up the ids 4 and 7 of the only table at every step.
//! struct ConstantSource;
//! impl BatchSource for ConstantSource {
//!     fn read_batch(&mut self, _step: u64, batch: &mut MicroBatch) -> anyhow::Result<()> {
//!         (batch.ids, batch.table_offsets) = (vec![4, 7], vec![0, 2]);
//!         Ok(())
//!     }
//! }
//!
//! let config = Config::default();
//! let graph = Graph::new(&config.model, &InputSpec::from_shape(&[10], config.model.get_table_dim(), 0))?;
//! let model = ModelRunner::new(&graph, Device::open(DeviceChoice::Cpu)?, config.train.precision)?;
//! let mut trainer = Trainer::new(StepConfig::new(&config, &graph, 100), model, Watchdog::default());
//! let shard_addresses = vec!["a:1".into(), "b:1".into()];
//! let assignment = TrainSteps { shard_addresses, end_step: 5, end_micro_batch_index: 1, ..TrainSteps::default() };
//! trainer.start_assignment(&assignment, |_| ConstantSource)?;
//!
//! // The first request has nothing to push. Shard 1 holds the odd ids, at index `id / 2`.
//! let request = trainer.take_request(ShardIndex(1));
//! assert!(request.push.is_none());
//! assert_eq!(Vec::from_iter(iter_integers(&request.row_pulls[0].row_indices)), [3]);
//! # anyhow::Ok(())
//! ```
#![forbid(unsafe_code)]

mod evaluate;
mod interfaces;
mod job;
mod member;
mod memory;
mod micro_batch;
mod options;
mod profiler;
mod resident;
mod train;

pub use interfaces::{BatchSource, GradientModel};
pub use member::{Worker, WorkerCounters};
pub use memory::estimate_memory;
pub use micro_batch::StepConfig;
pub use options::{ParameterPlacement, WorkerOptions};
pub use train::Trainer;
