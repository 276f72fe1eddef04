//! Runs a compiled model on a device.
//!
//! There are three engines: `native/` has kernels for x86-64, `torch/` calls libtorch on any other CPU, and `gpu/`
//! generates CUDA kernels.
//! Each runs the instructions of a [`ferrofm_models::Program`], and knows nothing of any architecture.
//!
//! ```
//! use ferrofm_config::{ModelConfig, ModelKind, Precision};
//! use ferrofm_core::{FieldLookup, InputSpec, MicroBatch};
//! use ferrofm_engine::{Device, DeviceChoice, ModelRunner};
//! use ferrofm_models::Graph;
//!
//! // Logistic regression over one field: the logit is the row's weight plus the bias.
//! let config = ModelConfig { kind: ModelKind::Lr, ..Default::default() };
//! let graph = Graph::new(&config, &InputSpec::from_shape(&[10], config.get_table_dim(), 0))?;
//! let mut model = ModelRunner::new(&graph, Device::open(DeviceChoice::Cpu)?, Precision::Fp32)?;
//! model.load_weights(|weights| weights.fill(0.5))?;
//!
//! let fields = vec![FieldLookup { inverse_indices: vec![0, 1, 0], list_offsets: Vec::new() }];
//! let batch = MicroBatch { example_count: 3, ids: vec![7, 2], fields, ..Default::default() };
//! assert_eq!(model.compute_logits(&batch, &[1.0, -1.0])?, [1.5, -0.5, 1.5]);
//! # anyhow::Ok(())
//! ```

mod backend;
mod batch;
mod device;
mod device_selection;
mod dropout;
mod gpu;
mod model;
#[cfg(target_arch = "x86_64")]
mod native;
mod pooling;
mod runner;
mod tiles;
mod torch;

pub use batch::{BatchSums, Gradients, LossOptions};
pub use device::{Device, DeviceChoice};
pub use device_selection::Work;
pub use gpu::runtime::OperationCounts;
pub use gpu::{FieldSpec, ResidentBatch, ResidentLayout, ResidentModel, compile_all_kernels};
pub use model::{Model, Workspace};
pub use runner::ModelRunner;
pub use tiles::count_parts;
