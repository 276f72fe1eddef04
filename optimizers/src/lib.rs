//! The arithmetic of an update: [`RowOptimizer`] for table rows, [`AdamStep`] for dense parameters, and the
//! [`LearningRateSchedule`] of both. It is element by element, so it gives the same bits on any host.
//!
//! ```
//! use ferrofm_config::Config;
//! use ferrofm_core::TableSpec;
//! use ferrofm_core::random::{Purpose, Seed};
//! use ferrofm_optimizers::{LearningRateSchedule, RowOptimizer};
//!
//! let config = Config::default();
//! let optimizer = RowOptimizer::new(&config, &TableSpec { name: "site".into(), row_count: 1, embedding_dim: 2 });
//! let schedule = LearningRateSchedule::new(&config.train, 100, Vec::new());
//! let mut record = vec![0.0; optimizer.record_len];
//! optimizer.initialize_record(&mut record, Seed::new(1, Purpose::TableRows));
//!
//! // Step 0 sets the row's version to 1, and moves its first-order weight from 0 against the gradient.
//! let [decay, ..] = optimizer.compute_decays([&record[..]].into_iter(), &schedule);
//! optimizer.apply_pending_decay(&mut record, decay, 1);
//! optimizer.apply_gradient(&mut record, &[1.0, 0.0, 0.0], optimizer.scale_learning_rate(schedule.get_factor(0)));
//! assert!(optimizer.get_row_version(&record) == 1 && record[0] < 0.0);
//! ```
#![forbid(unsafe_code)]

mod dense;
mod device_source;
mod lr_schedule;
mod sparse;

pub use dense::AdamStep;
pub use device_source::format_device_source;
pub use lr_schedule::LearningRateSchedule;
pub use sparse::{BLOCK_ROW_COUNT, PendingDecay, RowOptimizer};
