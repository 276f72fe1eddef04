//! What a worker knows about its job.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ferrofm_config::Config;
use ferrofm_core::error::ErrorKind;
use ferrofm_core::{FencingToken, JobResources};
use ferrofm_datasets::{Dataset, Features};
use ferrofm_engine::{Device, ResidentModel, Work};
use ferrofm_models::Graph;
use ferrofm_proto::JobSpec;
use ferrofm_proto::member::Cancellation;
use ferrofm_proto::shards::ShardGroup;
use ferrofm_proto::state::StateClient;
use ferrofm_storage::Location;

use crate::micro_batch::StepConfig;
use crate::options::WorkerOptions;

/// The parsed parts of a [`JobSpec`].
pub struct WorkerJob {
    pub spec: JobSpec,
    pub config: Config,
    pub step_config: StepConfig,
    pub graph: Graph,
    pub dataset: Arc<Dataset>,
    pub features: Arc<Features>,
    pub device: Device,
    /// See [`Device::describe_platform`].
    pub platform: String,
    pub resources: JobResources,
}

impl WorkerJob {
    pub fn from_spec(spec: &JobSpec, options: WorkerOptions, resources: &JobResources) -> Result<Self> {
        let location =
            Location::parse_with_retry_timeout(&spec.dataset_location, resources.watchdog().timeout())?;
        let advice = "workers need it in a shared directory at that path, or in a bucket";
        let dataset = Dataset::open(&location)
            .with_context(|| format!("this worker cannot open the dataset at {location} ({advice})"))?;
        ensure!(
            dataset.get_fingerprint() == spec.dataset_fingerprint,
            ErrorKind::Usage.make_error(format!(
                "this worker sees another dataset at {location}: its fingerprint is {}, expected {}",
                dataset.get_fingerprint(),
                spec.dataset_fingerprint
            ))
        );
        let config: Config = serde_json::from_str(&spec.config_json)?;
        let graph = Graph::new(&config.model, &serde_json::from_str(&spec.input_spec_json)?)?;
        let work = Work::Training { step_count: spec.step_count };
        let device = options.resolve_device(work, &graph, &config).open_device()?;
        let precision = device.resolve_precision(config.train.precision)?;
        if precision != config.train.precision {
            tracing::warn!(
                "option `precision` is bf16, but this CPU lacks AVX-512 BF16, so it computes in fp32"
            );
        }
        let platform = device.describe_platform(precision);
        tracing::info!("device {device}: {platform}");
        Ok(Self {
            spec: spec.clone(),
            step_config: StepConfig::new(&config, &graph, spec.step_count),
            config,
            graph,
            dataset: Arc::new(dataset),
            features: Arc::new(serde_json::from_str(&spec.features_json)?),
            device,
            platform,
            resources: resources.clone(),
        })
    }

    pub fn create_state_client<'a>(
        &self,
        shards: &'a ShardGroup,
        cancellation: &'a Cancellation,
        fencing_token: FencingToken,
        step: u64,
    ) -> StateClient<'a> {
        let record_len = ResidentModel::get_record_len(&self.graph, &self.config);
        StateClient { shards, cancellation, fencing_token, step, record_len }
    }
}
