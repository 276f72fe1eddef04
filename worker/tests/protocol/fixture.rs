//! A small job with synthetic micro-batches, a synthetic model and in-memory storage.

use std::collections::HashMap;

use anyhow::Result;
use bytes::Bytes;
use ferrofm_config::{Config, LrSchedule, SparseOptimizer};
use ferrofm_coordinator::shard::{Shard, ShardHandle, ShardJob, create_local_connector};
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::{
    FeatureKind, FieldLookup, InputSpec, JobResources, MicroBatch, MicroBatchIndex, ShardSpec, Watchdog,
};
use ferrofm_engine::{BatchSums, Gradients, LossOptions};
use ferrofm_models::Graph;
use ferrofm_proto::shards::ShardGroup;
use ferrofm_proto::{LoadCheckpoint, PushPullRequest, PushPullResponse, TrainSteps};
use ferrofm_run::tensor_file::FileStore;
use ferrofm_worker::{BatchSource, GradientModel, StepConfig, Trainer};
use parking_lot::Mutex;
use tonic::Status;

pub const TABLE_ROW_COUNTS: [u32; 2] = [5, 40];
pub const STEP_COUNT: u64 = 12;
/// The fencing token of the shards that [`load_shards`] returns.
pub const FENCING_TOKEN: u64 = 1;

pub fn create_resources(thread_count: usize) -> JobResources {
    JobResources::new(thread_count, Watchdog::default()).unwrap()
}

/// A DeepFM with batch norm, two tables of equal width and one numeric value. `seed` also selects the
/// optimiser.
pub fn create_job(seed: u64, micro_batch_count: u32, resources: &JobResources) -> ShardJob {
    let mut config = Config::default();
    (config.model.embedding_dim, config.model.mlp_sizes, config.model.batch_norm) = (2, vec![3], true);
    (config.train.seed, config.train.micro_batch_count, config.train.lr_schedule) =
        (seed, micro_batch_count, LrSchedule::Plateau);
    config.sparse.optimizer =
        [SparseOptimizer::RowAdagrad, SparseOptimizer::Adagrad, SparseOptimizer::Adam][seed as usize % 3];
    let graph = Graph::new(&config.model, &InputSpec::from_shape(&TABLE_ROW_COUNTS, 2, 1)).unwrap();
    let resources = resources.clone();
    ShardJob {
        config,
        graph,
        step_count: STEP_COUNT,
        positive_rates: vec![0.25],
        prior_dense_step_count: 0,
        resources,
    }
}

/// [`create_job`] with the input of [`SyntheticSource`]: the tables have the row widths 5 and 2, and two
/// fields share the second. It is for [`SyntheticModel`], which uses only the length of the dense vector.
pub fn create_synthetic_job(seed: u64, micro_batch_count: u32, resources: &JobResources) -> ShardJob {
    let mut input_spec = InputSpec::new("label");
    input_spec.add_id_feature("user", TABLE_ROW_COUNTS[0], 4);
    let table_index = input_spec.add_table("item", TABLE_ROW_COUNTS[1], 1);
    input_spec.add_feature("item", FeatureKind::Id { table_index });
    input_spec.add_feature("previous_item", FeatureKind::Id { table_index });
    let mut job = create_job(seed, micro_batch_count, resources);
    job.graph.input_spec = input_spec;
    job
}

/// Shards at step 0.
pub fn load_shards(job: &ShardJob, shard_count: u32) -> Vec<ShardHandle> {
    let load_shard = |shard: ShardSpec| {
        let load = LoadCheckpoint {
            fencing_token: FENCING_TOKEN,
            shard_index: shard.index.0,
            shard_count,
            ..Default::default()
        };
        let handle = ShardHandle::new(job.resources.clone());
        handle.install_shard(Shard::new(job, &load).unwrap());
        handle
    };
    ShardSpec::iter_all(shard_count).map(load_shard).collect()
}

pub fn connect_shards(handles: &[ShardHandle]) -> ShardGroup {
    ShardGroup::connect(&create_local_connector(handles), &vec![String::new(); handles.len()])
}

/// Assigns all micro-batches of the first `end_step` steps.
pub fn create_assignment(job: &ShardJob, shard_count: u32, end_step: u64) -> TrainSteps {
    TrainSteps {
        fencing_token: FENCING_TOKEN,
        shard_addresses: vec![String::new(); shard_count as usize],
        end_step,
        end_micro_batch_index: job.config.train.micro_batch_count,
        ..TrainSteps::default()
    }
}

pub fn create_trainer<Source: BatchSource, Model: GradientModel>(
    job: &ShardJob,
    model: Model,
) -> Trainer<Source, Model> {
    Trainer::new(
        StepConfig::new(&job.config, &job.graph, job.step_count),
        model,
        job.resources.watchdog().clone(),
    )
}

/// Panics if the response has to wait for other micro-batches.
pub fn call_shard(handle: &ShardHandle, request: PushPullRequest) -> Result<PushPullResponse, Status> {
    let (sender, responses) = crossbeam_channel::unbounded();
    handle.handle_request(request, Box::new(move |response| drop(sender.send(response))));
    responses.try_recv().unwrap()
}

/// One example per micro-batch, which looks up one row of the first table and two of the second.
pub struct SyntheticSource {
    seed: Seed,
    /// The example has this weight at this step, and otherwise the weight 1.
    pub weight_override: Option<(u64, f32)>,
}

impl SyntheticSource {
    pub fn new(job: &ShardJob, index: MicroBatchIndex) -> Self {
        Self {
            seed: Seed::new(job.config.train.seed, Purpose::Tests).fold_in(index.0.into()),
            weight_override: None,
        }
    }
}

impl BatchSource for SyntheticSource {
    fn read_batch(&mut self, step: u64, batch: &mut MicroBatch) -> Result<()> {
        let sample_id =
            |index, bound: u32| self.seed.fold_in(step).fold_in(index).sample_index(bound.into()) as u32;
        let [user_count, item_count] = TABLE_ROW_COUNTS;
        let item_id = sample_id(1, item_count);
        let previous_item_id = (item_id + 1 + sample_id(2, item_count - 1)) % item_count;
        *batch = MicroBatch {
            example_count: 1,
            ids: vec![sample_id(0, user_count), item_id, previous_item_id],
            table_offsets: vec![0, 1, 3],
            fields: (0..3)
                .map(|index| FieldLookup { inverse_indices: vec![index], ..Default::default() })
                .collect(),
            weights: vec![
                self.weight_override
                    .filter(|&(at_step, _)| at_step == step)
                    .map_or(1.0, |(_, weight)| weight),
            ],
            ..MicroBatch::default()
        };
        Ok(())
    }
}

/// Its gradients depend on every pulled value, on the step and on the micro-batch index, and scale with the
/// weight.
pub struct SyntheticModel {
    dense: Vec<f32>,
}

impl SyntheticModel {
    pub fn new(job: &ShardJob) -> Self {
        Self { dense: vec![0.0; job.graph.layout.dense_len] }
    }
}

impl GradientModel for SyntheticModel {
    fn load_weights(&mut self, fill_weights: impl FnOnce(&mut [f32])) -> Result<()> {
        fill_weights(&mut self.dense);
        Ok(())
    }

    fn compute_gradients(
        &self,
        batch: &MicroBatch,
        rows: &[f32],
        options: &LossOptions,
        gradients: Gradients,
    ) -> Result<BatchSums> {
        for (gradients, values) in [(gradients.rows, rows), (gradients.dense, &self.dense)] {
            for ((gradient, value), index) in gradients.iter_mut().zip(values).zip(0..) {
                *gradient = batch.weights[0]
                    * (7.0 * value + options.dropout_seed.fold_in(index).sample_uniform(1.0));
            }
        }
        Ok(BatchSums {
            loss_sum: rows.iter().sum::<f32>().into(),
            weight_sum: batch.weights[0].into(),
            square_sum: None,
        })
    }
}

#[derive(Default)]
pub struct MemoryStore(pub Mutex<HashMap<String, Bytes>>);

impl FileStore for MemoryStore {
    fn read_file(&self, path: &str) -> Result<Option<Bytes>> {
        Ok(self.0.lock().get(path).cloned())
    }

    fn write_file(&self, path: &str, content: Bytes) -> Result<()> {
        self.0.lock().insert(path.into(), content);
        Ok(())
    }
}
