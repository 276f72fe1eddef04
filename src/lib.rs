//! Trains click-through-rate models, to the same bits whatever crashes. The `ferrofm` command is a thin layer over
//! this library.
//!
//! ```
//! use ferrofm::{DeviceChoice, Location, Predictor, TrainJob, generate_rows, train_model};
//!
//! let directory = tempfile::tempdir()?;
//! let rows = directory.path().join("rows.tsv");
//! generate_rows(2000, 1, &mut std::fs::File::create(&rows)?, |_| ())?;
//! let (inputs, run) = ([rows.display().to_string()], Location::from_path(directory.path().join("run"))?);
//!
//! let mut job = TrainJob::new(&inputs, run.clone());
//! job.settings.set_value("model.kind", "fm")?;
//! let summary = train_model(job)?;
//! assert!(summary.valid_auc.is_some());
//!
//! let probabilities = Predictor::open(&run, DeviceChoice::Auto)?.predict_probabilities(&inputs)?;
//! assert_eq!(probabilities.len(), 2000);
//! # anyhow::Ok(())
//! ```
//!
//! A call has its own threads, and joins them before it returns, so any number can run at once. Nothing here exits
//! the process, handles a signal or prints: logs go to [`tracing`].
#![forbid(unsafe_code)]

mod conversion;
mod error;
mod export;
mod job;
mod member;
mod predictions;
mod predictor;
mod rpc;
mod status;
mod supervisor;

pub use conversion::{convert_inputs, describe_splits};
pub use error::{Error, Result};
pub use export::{ExportFormat, export_model};
pub use ferrofm_config::{Config, ModelKind, PRESETS, Settings, get_preset};
pub use ferrofm_core::error::ErrorKind;
pub use ferrofm_datasets::{
    AmbiguousColumnsError, ColumnRoles, ConvertOptions, ConvertProgress, ConvertResources, ConvertStage,
    Dataset, InputFormat, SplitStrategy, generate_rows,
};
pub use ferrofm_engine::DeviceChoice;
pub use ferrofm_export::OnnxOptions;
pub use ferrofm_proto::net::Credentials;
pub use ferrofm_run::{JobState, JobStatus, JournalEntryKind, Metrics, Summary};
pub use ferrofm_storage::Location;
pub use ferrofm_worker::{ParameterPlacement, WorkerOptions};
pub use job::{JobObserver, TrainJob, WorkerDeployment, train_model};
pub use member::{MemberOptions, run_shard, run_worker};
pub use predictor::{Evaluation, Predictor};
pub use status::{check_health, fetch_status, read_status};
pub use supervisor::StopToken;
