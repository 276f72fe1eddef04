//! The description of a training job.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferrofm_config::Settings;
use ferrofm_datasets::{ConvertOptions, ConvertProgress, ConvertResources};
use ferrofm_proto::net::Credentials;
use ferrofm_run::{JobStatus, Summary};
use ferrofm_storage::Location;
use ferrofm_worker::WorkerOptions;

use crate::supervisor::{DEFAULT_TIMEOUT, StopToken};

/// Only `data`, `settings`, `init_from` and `init_tables` affect the model, and on a GPU the default number of
/// micro-batches.
#[derive(Clone)]
#[non_exhaustive]
pub struct TrainJob {
    /// One dataset as the only input, or raw files and how to convert them into the run. The job's own `overwrite`
    /// takes the place of the one in here.
    pub data: ConvertOptions,
    pub convert_resources: ConvertResources,
    /// The run's directory. Messages call it option `out`.
    pub output: Location,
    /// Replace a different run at `output`, once this one has finished.
    pub overwrite: bool,
    /// Start from this finished run's model and optimiser state.
    pub init_from: Option<Location>,
    /// For some columns, a Parquet file of values and vectors from which the column's table starts.
    pub init_tables: BTreeMap<String, Location>,
    pub settings: Settings,
    pub workers: WorkerDeployment,
    /// The number of shards in this process, unless they are remote.
    pub local_shard_count: u32,
    /// The size of the job's thread pool; 0 is `RAYON_NUM_THREADS`, or one thread per core.
    pub thread_count: usize,
    pub checkpoint_interval: Duration,
    /// The job fails when an operation hangs, or a peer or a bucket is unreachable, for this long.
    pub timeout: Duration,
    /// The `HOST:PORT` for members, the live report, status, health and metrics. Remote workers need one.
    pub listen_address: Option<String>,
    pub credentials: Credentials,
    /// Makes the job take a checkpoint and fail with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted). A
    /// conversion that is under way finishes first.
    pub stop_token: StopToken,
    pub observer: Arc<dyn JobObserver>,
}

#[derive(Clone, Copy, Debug)]
pub enum WorkerDeployment {
    InProcess(WorkerOptions),
    /// Other processes run [`run_worker`](crate::run_worker).
    Remote {
        /// Wait for this many processes that run [`run_shard`](crate::run_shard), and hold no parameters here.
        remote_shard_count: Option<u32>,
        /// How long to keep listening after the job, to tell members that connect late that it has ended.
        linger: Duration,
    },
}

/// Follows a job, through any conversion and then training. Its methods are called on several threads.
pub trait JobObserver: ConvertProgress + Send {
    /// The dataset is ready, and the job can take a checkpoint from now on. An error ends the job.
    fn handle_training_start(&self) -> std::io::Result<()> {
        Ok(())
    }

    /// Called several times a second during training, on the thread that called [`train_model`](crate::train_model).
    fn handle_status(&self, _status: &JobStatus) {}

    /// The job has finished. A coordinator lingers after this.
    fn handle_summary(&self, _summary: &Summary) {}
}

impl JobObserver for () {}

impl TrainJob {
    /// A job in this process, with the defaults of `ferrofm train`. `inputs` are paths, globs or bucket URLs.
    pub fn new(inputs: &[String], output: Location) -> Self {
        Self {
            data: ConvertOptions { inputs: inputs.into(), ..ConvertOptions::default() },
            convert_resources: ConvertResources::default(),
            output,
            overwrite: false,
            init_from: None,
            init_tables: BTreeMap::new(),
            settings: Settings::default(),
            workers: WorkerDeployment::InProcess(WorkerOptions::default()),
            local_shard_count: 1,
            thread_count: 0,
            checkpoint_interval: Duration::from_mins(5),
            timeout: DEFAULT_TIMEOUT,
            listen_address: None,
            credentials: Credentials::default(),
            stop_token: StopToken::default(),
            observer: Arc::new(()),
        }
    }
}
