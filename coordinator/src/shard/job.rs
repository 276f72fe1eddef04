//! What a shard needs to know about its job.

use anyhow::Result;
use ferrofm_config::Config;
use ferrofm_core::JobResources;
use ferrofm_core::memory::MemoryUse;
use ferrofm_models::Graph;
use ferrofm_optimizers::RowOptimizer;
use ferrofm_proto::JobSpec;

/// The parsed parts of a [`JobSpec`] from which shards are created.
pub struct ShardJob {
    pub config: Config,
    pub graph: Graph,
    pub step_count: u64,
    /// For each label, the share of positive training rows, which initialises its output bias.
    pub positive_rates: Vec<f64>,
    /// The number of updates in the dense moments before step 0, which count in Adam's bias correction.
    pub prior_dense_step_count: u64,
    pub resources: JobResources,
}

impl ShardJob {
    pub fn from_spec(spec: &JobSpec, resources: JobResources) -> Result<Self> {
        let config: Config = serde_json::from_str(&spec.config_json)?;
        let graph = Graph::new(&config.model, &serde_json::from_str(&spec.input_spec_json)?)?;
        let JobSpec { step_count, positive_rates, prior_dense_step_count, .. } = spec.clone();
        Ok(Self { config, graph, step_count, positive_rates, prior_dense_step_count, resources })
    }
}

/// The memory that each of `shard_count` shards needs.
pub fn estimate_memory(config: &Config, graph: &Graph, shard_count: u32) -> MemoryUse {
    let tables = graph.input_spec.tables.iter();
    let table_float_count: u64 = tables
        .map(|table| u64::from(table.row_count) * RowOptimizer::new(config, table).record_len as u64)
        .sum();
    // Each dense parameter has two Adam moments.
    let float_count = table_float_count + 3 * graph.layout.dense_len as u64;
    MemoryUse {
        bytes: 4 * float_count / u64::from(shard_count),
        description: "the tables and the optimiser state: lower model.width or option `max_ids`, raise option `min_count`, \
                      or add remote shards",
    }
}
