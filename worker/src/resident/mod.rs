//! Training with the parameters on the worker's GPU, to the same bits as with the shards.
//!
//! An assignment takes the shards' state, unless the device still has it, runs its steps, and commits what has changed.
//! A lost worker loses only the steps since its last commit.

mod capacity;
mod row_groups;
mod tables;

use std::collections::HashSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferrofm_config::WireDtype;
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::{FencingToken, MicroBatchIndex};
use ferrofm_datasets::{DatasetSplit, RowSampler};
use ferrofm_engine::{ModelRunner, ResidentBatch, ResidentModel};
use ferrofm_optimizers::LearningRateSchedule;
use ferrofm_proto::member::{Cancellation, Session};
use ferrofm_proto::packed::pack_values;
use ferrofm_proto::shards::ShardGroup;
use ferrofm_proto::state::StateClient;
use ferrofm_proto::{
    EvaluateRowGroups, MemberEvent, RowGroupPredictions, StepStatistics, StepTimings, TrainSteps,
    member_event,
};

use crate::job::WorkerJob;
use crate::micro_batch::to_statistics;
use crate::profiler::{Activity, Profiler};
pub use capacity::Capacity;
use row_groups::{LoadedRowGroup, PendingUploads, RowGroupCache};
use tables::DeviceTables;

/// How often it asks the shards whether its assignment has been revoked.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The most row groups that are decoded at once for an evaluation.
const MAX_EVALUATION_ROW_GROUP_COUNT: usize = 64;
/// The number of row groups that are fetched from a bucket ahead of those that are decoded.
const PREFETCH_DEPTH: usize = 128;

pub struct ResidentTrainer {
    model: ResidentModel,
    capacity: Capacity,
    samplers: Vec<RowSampler>,
    /// Taken while it may not match the device, so that an error discards it.
    row_groups: Option<RowGroupCache>,
    /// Present while the device has exactly what it committed under that token.
    committed: Option<(FencingToken, DeviceTables)>,
}

/// Consecutive steps, ready for the device.
struct Chunk {
    steps: Range<u64>,
    batches: Vec<ResidentBatch>,
    uploads: PendingUploads,
}

fn create_samplers(job: &WorkerJob) -> Vec<RowSampler> {
    Vec::from_iter(
        (0..job.config.train.micro_batch_count)
            .map(|index| RowSampler::new(&job.dataset, &job.config, index)),
    )
}

impl ResidentTrainer {
    pub fn new(job: &WorkerJob, capacity: Capacity) -> Result<Self> {
        let _guard = job.resources.watchdog().watch_operation("compiling the model");
        let model = ResidentModel::new(&job.graph, &job.config, job.device, capacity.layout.clone())?;
        tracing::info!("the parameters are on the worker's device");
        if capacity.is_cached {
            let row_counts = (capacity.layout.row_capacity, job.graph.input_spec.count_table_rows());
            tracing::info!("caching table rows: the device holds {} of {}", row_counts.0, row_counts.1);
        }
        Ok(Self { model, capacity, samplers: create_samplers(job), row_groups: None, committed: None })
    }

    fn take_row_groups(&mut self) -> RowGroupCache {
        self.row_groups.take().unwrap_or_else(|| RowGroupCache::new(self.capacity.layout.row_group_capacity))
    }

    fn has_current_state(&self, client: StateClient) -> Result<bool> {
        let Some((token, _)) = self.committed else { return Ok(false) };
        Ok(client.read_commit_token()? == Some(token))
    }

    fn take_current_tables(&mut self, job: &WorkerJob, client: StateClient) -> Result<DeviceTables> {
        let is_current = self.has_current_state(client)?;
        if let Some((_, tables)) = self.committed.take().filter(|_| is_current) {
            return Ok(tables);
        }
        self.model.write_dense_state(&client.read_dense_state(job.graph.layout.dense_len)?)?;
        let tables = &job.graph.input_spec.tables;
        if self.capacity.is_cached {
            return Ok(DeviceTables::create_cache(tables.len(), self.capacity.layout.row_capacity));
        }
        DeviceTables::fetch_whole_tables(tables, &mut self.model, client)
    }

    /// Runs and commits `assignment`, which has every micro-batch. It calls `record_step` with each step's example count.
    pub fn train_steps(
        &mut self,
        job: &WorkerJob,
        assignment: &TrainSteps,
        shards: &ShardGroup,
        cancellation: &Cancellation,
        record_step: impl Fn(usize),
    ) -> Result<StepTimings> {
        job.step_config.check_assignment(assignment)?;
        let (profiler, &TrainSteps { start_step, end_step, .. }) = (Profiler::default(), assignment);
        let client =
            job.create_state_client(shards, cancellation, assignment.get_fencing_token(), start_step);
        let mut tables = {
            let _span = profiler.start_span(Activity::Pull);
            self.take_current_tables(job, client)?
        };
        let mut row_groups = self.take_row_groups();
        let Self { model, capacity, samplers, .. } = self;
        let mut schedule = LearningRateSchedule::new(
            &job.config.train,
            job.spec.step_count,
            assignment.lr_decay_steps.clone(),
        );
        let watch_device = || job.resources.watchdog().watch_operation("the model's computation");

        // The pool prepares each chunk while this thread submits the one before.
        let (mut chunk, mut poll_time) = (None::<Chunk>, Instant::now());
        loop {
            let next_step = chunk.as_ref().map_or(start_step, |chunk| chunk.steps.end);
            let next_steps = next_step..end_step.min(next_step + capacity.chunk_step_count);
            let submit_chunk = || {
                let Some(Chunk { steps, batches, uploads }) = chunk.take() else { return Ok(()) };
                let (_span, _guard) = (profiler.start_span(Activity::ThreadCompute), watch_device());
                schedule.set_current_step(steps.end);
                uploads.write_row_groups(model)?;
                model.load_batches(&batches, &schedule)?;
                tables.fetch_loaded_rows(model, client)?;
                model.train_loaded_batches()
            };
            let prepare_next = || {
                let _span = profiler.start_span(Activity::ThreadRead);
                (!next_steps.is_empty())
                    .then(|| prepare_chunk(job, next_steps, samplers, &mut row_groups))
                    .transpose()
            };
            let _span = profiler.start_span(Activity::ParallelSection);
            let (submitted, next_chunk) = rayon::join(submit_chunk, prepare_next);
            chunk = submitted.and(next_chunk)?;
            if chunk.is_none() {
                break;
            } else if poll_time.elapsed() > POLL_INTERVAL {
                client.read_commit_token()?;
                poll_time = Instant::now();
            }
        }
        self.row_groups = Some(row_groups);
        let results = {
            let (_spans, _guard) = (
                [Activity::ParallelSection, Activity::ThreadCompute]
                    .map(|activity| profiler.start_span(activity)),
                watch_device(),
            );
            model.take_results()?
        };

        let sum_step = |results: &[_]| results.iter().map(|&result| to_statistics(result)).sum();
        let statistics: Vec<StepStatistics> = results.chunks(samplers.len()).map(sum_step).collect();
        {
            let _span = profiler.start_span(Activity::Push);
            tables.write_changed_rows(model, client)?;
            client.commit_steps(model.read_dense_state()?, &statistics)?;
        }
        self.committed = Some((client.fencing_token, tables));
        statistics.iter().for_each(|step| record_step(step.example_count as usize));
        let timings = profiler.to_timings();
        Ok(StepTimings { commit_seconds: timings.push_seconds, ..timings })
    }

    /// Sends what [`Evaluator`](crate::evaluate::Evaluator) would, from the device's own parameters. Returns false,
    /// having sent nothing, unless it has all of those in full precision. The device has no group ids.
    pub fn evaluate_row_groups(
        &mut self,
        job: &WorkerJob,
        command: &EvaluateRowGroups,
        shards: &ShardGroup,
        session: &Session,
    ) -> Result<bool> {
        let client =
            job.create_state_client(shards, &session.cancellation, command.get_fencing_token(), command.step);
        if self.capacity.is_cached
            || job.graph.input_spec.group.is_some()
            || job.config.train.wire_dtype != WireDtype::Fp32
            || !self.has_current_state(client)?
        {
            return Ok(false);
        }
        let split = if command.is_test_split { DatasetSplit::Test } else { DatasetSplit::Valid };
        let mut row_groups = self.take_row_groups();
        let chunk_len = row_groups.get_capacity().min(MAX_EVALUATION_ROW_GROUP_COUNT);
        for (chunk_index, indices) in command.row_group_indices.chunks(chunk_len).enumerate() {
            client.read_commit_token()?;
            let ids = indices.iter().map(|&index| (split, index)).collect();
            let next_indices = command.row_group_indices.iter().skip((chunk_index + 1) * chunk_len);
            let next_ids = next_indices.take(PREFETCH_DEPTH).map(|&index| (split, index));
            row_groups.load_row_groups(job, &ids, next_ids)?.write_row_groups(&mut self.model)?;
            for &row_group_index in indices {
                let _guard = job.resources.watchdog().watch_operation("the model's computation");
                let LoadedRowGroup { slot, row_count, labels, weights } =
                    row_groups.get_row_group((split, row_group_index));
                let (first_source, mut logits) = (slot * self.capacity.layout.row_group_size, Vec::new());
                for start in (0..*row_count).step_by(ModelRunner::GPU_SCORING_BATCH_SIZE) {
                    let end = (start + ModelRunner::GPU_SCORING_BATCH_SIZE).min(*row_count);
                    logits.extend(self.model.compute_logits(
                        command.step,
                        (first_source + start) as u32..(first_source + end) as u32,
                    )?);
                }
                let [logits, labels, weights] = [logits, labels.clone(), weights.clone()].map(pack_values);
                let predictions =
                    RowGroupPredictions { row_group_index, logits, labels, weights, ..Default::default() };
                (session.send_event)(MemberEvent::new(
                    client.fencing_token,
                    member_event::Kind::RowGroupEvaluated(predictions),
                ));
            }
        }
        self.row_groups = Some(row_groups);
        Ok(true)
    }
}

/// Decodes the row groups of `steps` that the device lacks, and chooses the examples.
fn prepare_chunk(
    job: &WorkerJob,
    steps: Range<u64>,
    samplers: &mut [RowSampler],
    row_groups: &mut RowGroupCache,
) -> Result<Chunk> {
    let indices =
        steps.clone().flat_map(|step| samplers.iter().flat_map(move |sampler| sampler.list_row_groups(step)));
    let depth = PREFETCH_DEPTH.div_ceil(samplers.len());
    let next_indices =
        samplers.iter().flat_map(|sampler| sampler.iter_row_groups_from(steps.end).take(1 + depth));
    let to_id = |index| (DatasetSplit::Train, index);
    let uploads =
        row_groups.load_row_groups(job, &HashSet::from_iter(indices.map(to_id)), next_indices.map(to_id))?;
    let row_group_size = job.dataset.get_row_group_size();
    let get_row_group = |index| row_groups.get_row_group((DatasetSplit::Train, index));
    let mut batches = Vec::new();
    for step in steps.clone() {
        for (micro_batch_index, sampler) in (0..).zip(&mut *samplers) {
            let mut sources = Vec::new();
            sampler.sample_rows(
                step,
                |index, row| get_row_group(index).labels[row as usize] == 1.0,
                |index, rows| {
                    let first_source = (get_row_group(index).slot * row_group_size) as u32;
                    sources.extend(rows.iter().map(|row| first_source + row));
                },
            );
            batches.push(ResidentBatch {
                step,
                micro_batch_index,
                options: job.step_config.get_loss_options(step, MicroBatchIndex(micro_batch_index)),
                oov_seed: Seed::new(job.config.train.seed, Purpose::OovRow).fold_in(sampler.get_epoch(step)),
                sources,
            });
        }
    }
    Ok(Chunk { steps, batches, uploads })
}
