//! A shard's side of a training step.
//!
//! A shard applies a step once every micro-batch has been pushed, and then answers the pulls that were
//! waiting for it. A worker pushes a step only after every shard has answered its pull, so shards differ by
//! at most one step, or by one commit of [`state_transfer`](super::state_transfer).

use anyhow::{Result, ensure};
use ferrofm_config::WireDtype;
use ferrofm_core::parallel::{join_tasks, run_tasks};
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::{FencingToken, JobResources, ShardSpec};
use ferrofm_optimizers::{LearningRateSchedule, RowOptimizer};
use ferrofm_proto::packed::{encode_wire_dtype, pack_values};
use ferrofm_proto::{
    Fence, Fenced, LoadCheckpoint, MemberEvent, PushPullRequest, PushPullResponse, PushTimings,
    StepStatistics,
};
use tonic::Status;

use super::dense::{DenseShard, DenseState};
use super::job::ShardJob;
use super::parallelism::run_row_work;
use super::push_timer::{PushTimer, create_system_clock};
use super::request::{RequestValidator, ValidatedIndices, ValidatedPush, ensure_valid};
use super::row_update::{MIN_TASK_ROW_COUNT, TableUpdate};
use super::table::EmbeddingTableShard;

/// Updating this many dense parameters costs about as much as updating one table row.
const DENSE_PARAMETERS_PER_ROW: usize = 32;
/// A request that reads and updates this many table rows takes milliseconds, which is a hundred times the cost of
/// a hand-off between threads.
const MIN_LONG_REQUEST_ROW_COUNT: usize = 1 << 16;

/// Receives the response to one request: immediately, or once the other workers have pushed.
pub type ReplyCallback = Box<dyn FnOnce(Result<PushPullResponse, Status>) + Send + Sync>;

pub struct Shard {
    pub(super) spec: ShardSpec,
    pub(super) tables: Vec<EmbeddingTableShard>,
    pub(super) dense: DenseShard,
    /// The length of the entire dense vector.
    pub(super) dense_len: usize,
    /// The number of steps applied.
    pub(super) step: u64,
    /// The fencing token of the command that created this shard.
    pub(super) load_token: FencingToken,
    /// The fencing token of the latest checkpoint, whose snapshot may be in progress.
    pub(super) snapshot_token: Option<FencingToken>,
    /// The event with which that snapshot ended.
    pub(super) snapshot_result: Option<MemberEvent>,
    pub(super) push_timer: PushTimer,
    pub(super) step_count: u64,
    prior_dense_step_count: u64,
    pub(super) schedule: LearningRateSchedule,
    pub(super) validator: RequestValidator,
    pub(super) resources: JobResources,
    pub(super) fencing_token: FencingToken,
    /// The gradients that have arrived for `step`.
    pub(super) pushes: Vec<ValidatedPush>,
    /// The pulls for `step + 1`.
    pending_pulls: Vec<(ValidatedPull, ReplyCallback)>,
    /// The statistics of the latest steps, which the coordinator may not have received yet.
    pub(super) recent_statistics: Vec<StepStatistics>,
    /// The step and the dense state before the last step or commit, if that can be rolled back.
    pub(super) rollback_point: Option<(u64, DenseState)>,
    /// The highest version among the uncommitted records, or `None` if there has been no write.
    pub(super) max_uncommitted_version: Option<u32>,
    /// The fencing token of the commit that produced the current state, if one did.
    pub(super) commit_token: Option<FencingToken>,
}

struct ValidatedPull {
    row_pulls: Vec<ValidatedIndices>,
    should_pull_dense: bool,
    dtype: WireDtype,
}

impl Shard {
    /// The shard that `load` describes, with seeded initial parameters. It does not read the files of `load`.
    pub fn new(job: &ShardJob, load: &LoadCheckpoint) -> Result<Self> {
        let (ShardJob { config, graph, resources, .. }, spec) = (job, load.get_shard_spec());
        ensure!(
            load.shard_index < load.shard_count && load.step <= job.step_count,
            "cannot load shard {} of {} at step {} of {}",
            load.shard_index,
            load.shard_count,
            load.step,
            job.step_count
        );
        let mut tables = Vec::new();
        for (table_index, table) in (0..).zip(&graph.input_spec.tables) {
            let seed = Seed::new(config.train.seed, Purpose::TableRows).fold_in(table_index);
            let optimizer = RowOptimizer::new(config, table);
            tables.push(EmbeddingTableShard::new(
                optimizer,
                spec,
                table.row_count,
                seed,
                resources.thread_pool(),
            )?);
        }
        let initial_weights = graph.layout.create_initial_weights(config.train.seed, &job.positive_rates);
        let dense = DenseShard::new(graph, &config.dense, spec, &initial_weights);
        let mut schedule =
            LearningRateSchedule::new(&config.train, job.step_count, load.lr_decay_steps.clone());
        schedule.set_current_step(load.step);
        let validator = RequestValidator {
            table_shapes: tables.iter().map(|table| (table.row_count, table.optimizer.row_width)).collect(),
            dense_len: dense.range.len(),
            micro_batch_count: config.train.micro_batch_count,
            wire_dtype: config.train.wire_dtype,
        };
        Ok(Self {
            spec,
            tables,
            dense,
            dense_len: graph.layout.dense_len,
            step: load.step,
            load_token: load.get_fencing_token(),
            snapshot_token: None,
            snapshot_result: None,
            push_timer: PushTimer::new(create_system_clock(), config.train.micro_batch_count as usize),
            step_count: job.step_count,
            prior_dense_step_count: job.prior_dense_step_count,
            schedule,
            validator,
            resources: resources.clone(),
            fencing_token: load.get_fencing_token(),
            pushes: Vec::new(),
            pending_pulls: Vec::new(),
            recent_statistics: Vec::new(),
            rollback_point: None,
            max_uncommitted_version: None,
            commit_token: None,
        })
    }

    /// Whether `request`, and the step that it may complete, can take more than a few milliseconds.
    pub(super) fn is_long_request(&self, request: &PushPullRequest) -> bool {
        let new_pushes =
            request.push.iter().flat_map(|push| &push.micro_batches).flat_map(|batch| &batch.indices);
        let new_indices =
            request.row_pulls.iter().chain(new_pushes).map(|indices| indices.row_indices.len() / 4);
        let queued_pushes =
            self.pushes.iter().flat_map(|push| &push.row_gradients).map(|batch| &batch.indices);
        let queued_pulls = self.pending_pulls.iter().flat_map(|(pull, _)| &pull.row_pulls);
        let row_count: usize =
            new_indices.chain(queued_pushes.chain(queued_pulls).map(ValidatedIndices::count_rows)).sum();
        request.state_operation.is_some()
            || row_count + self.dense.range.len() / DENSE_PARAMETERS_PER_ROW >= MIN_LONG_REQUEST_ROW_COUNT
    }

    pub fn handle_request(&mut self, mut request: PushPullRequest, reply: ReplyCallback) {
        if request.get_fencing_token() != self.fencing_token || request.get_shard_index() != self.spec.index {
            return reply(Err(make_stale_status()));
        }
        if let Some(operation) = request.state_operation.take() {
            return reply(self.execute_state_operation(operation, &request));
        }
        self.push_timer.record_request();
        let requested_step = request.step;
        match self.validate_and_enqueue_request(request) {
            Ok(pull) if requested_step == self.step => self.answer_pulls(vec![(pull, reply)]),
            Ok(pull) => self.pending_pulls.push((pull, reply)),
            Err(status) => reply(Err(status)),
        }
        let pushed_count: usize = self.pushes.iter().map(|push| push.micro_batches.len()).sum();
        if pushed_count == self.validator.micro_batch_count as usize {
            self.apply_step();
            let pulls = std::mem::take(&mut self.pending_pulls);
            self.answer_pulls(pulls);
            self.push_timer.start_next_step();
        }
    }

    /// Validates `request`, enqueues its gradients unless they are duplicates, and returns its pull.
    fn validate_and_enqueue_request(&mut self, request: PushPullRequest) -> Result<ValidatedPull, Status> {
        ensure_valid!(
            self.max_uncommitted_version.is_none(),
            "cannot push or pull: the shard has uncommitted writes"
        );
        let is_next_step =
            request.step == self.step + 1 && request.push.is_some() && self.step < self.step_count;
        if !is_next_step && request.step != self.step {
            return Err(self.make_step_status(request.step));
        }
        let row_pulls = self.validator.validate_pulls(request.row_pulls)?;
        if let Some(push) = request.push.filter(|_| is_next_step) {
            let push = self.validator.validate_push(push)?;
            if !self.pushes.iter().any(|other| other.micro_batches.has_overlap(push.micro_batches)) {
                self.push_timer.record_push(push.micro_batches);
                self.pushes.push(push);
            }
        }
        let dtype = if request.is_full_precision { WireDtype::Fp32 } else { self.validator.wire_dtype };
        Ok(ValidatedPull { row_pulls, should_pull_dense: request.should_pull_dense, dtype })
    }

    /// Updates the tables and the dense parameters with the gradients of all micro-batches, in index order.
    fn apply_step(&mut self) {
        let mut pushes = std::mem::take(&mut self.pushes);
        pushes.sort_by_key(|push| push.micro_batches.start);
        let micro_batches = Vec::from_iter(pushes.iter().flat_map(|push| &push.row_gradients));
        let dense_sums = Vec::from_iter(pushes.iter().flat_map(|push| &push.dense_sums));
        let total: StepStatistics = micro_batches.iter().map(|micro_batch| micro_batch.statistics).sum();
        // A commit's undo log can be far larger than a step's.
        if self.commit_token.take().is_some() {
            self.free_undo_logs();
        }
        self.rollback_point = (self.spec.count > 1).then(|| (self.step, self.dense.state.clone()));

        let (schedule, step, dense_update_count) =
            (&self.schedule, self.step, self.prior_dense_step_count + self.step);
        let row_count: usize = micro_batches.iter().map(|micro_batch| micro_batch.indices.count_rows()).sum();
        let cost = row_count + self.dense.range.len() / DENSE_PARAMETERS_PER_ROW;
        let update_tables = || {
            run_tasks(self.tables.iter_mut().enumerate(), |(table_index, table)| {
                table.apply_gradients(TableUpdate {
                    micro_batches: &micro_batches,
                    table_index,
                    schedule,
                    step,
                });
            });
        };
        let update_dense = || {
            if total.example_count > 0 {
                let lr_factor = schedule.get_factor(step);
                self.dense.apply_gradients(&dense_sums, total.example_count, dense_update_count, lr_factor);
            }
        };
        run_row_work(self.resources.thread_pool(), cost, || join_tasks(update_tables, update_dense));
        self.recent_statistics.push(total);
        self.step += 1;
        self.schedule.set_current_step(self.step);
    }

    fn answer_pulls(&self, pulls: Vec<(ValidatedPull, ReplyCallback)>) {
        let row_pulls = Vec::from_iter(pulls.iter().flat_map(|(pull, _)| &pull.row_pulls));
        let mut row_buffers =
            Vec::from_iter(row_pulls.iter().map(|indices| vec![0.0f32; indices.count_values()]));
        let mut unfilled_parts = Vec::from_iter(row_buffers.iter_mut().map(Vec::as_mut_slice));
        // The reads are ordered by table, like the updates, so that a table tends to stay in one core's
        // cache.
        let mut reads = Vec::with_capacity(row_pulls.len() * self.tables.len());
        for (table_index, table) in self.tables.iter().enumerate() {
            for (indices, unfilled) in row_pulls.iter().zip(&mut unfilled_parts) {
                for row_indices in indices.get_table_indices(table_index).chunks(MIN_TASK_ROW_COUNT) {
                    let rows;
                    (rows, *unfilled) =
                        std::mem::take(unfilled).split_at_mut(row_indices.len() * table.optimizer.row_width);
                    reads.push((table, row_indices, rows));
                }
            }
        }
        let row_count = row_pulls.iter().map(|indices| indices.count_rows()).sum();
        run_row_work(self.resources.thread_pool(), row_count, || {
            run_tasks(reads, |(table, row_indices, rows)| table.read_rows(row_indices, &self.schedule, rows));
        });

        let mut row_buffers = row_buffers.into_iter();
        for (pull, reply) in pulls {
            let rows = row_buffers.by_ref().take(pull.row_pulls.len());
            let rows = rows.map(|rows| encode_wire_dtype(pull.dtype, pack_values(rows))).collect();
            let [weights, ..] = &self.dense.state;
            let dense =
                pull.should_pull_dense.then(|| encode_wire_dtype(pull.dtype, pack_values(weights.clone())));
            reply(Ok(PushPullResponse { rows, dense: dense.unwrap_or_default(), ..Default::default() }));
        }
    }

    pub(super) fn build_push_timings(&self) -> PushTimings {
        self.push_timer.build_timings(self.step, self.pushes.iter().map(|push| push.micro_batches))
    }

    /// Ends the current assignment. Applied steps stay, unless `fence` rolls back the last step or commit.
    pub fn apply_fence(&mut self, fence: Fence) -> Fenced {
        self.fencing_token = fence.get_fencing_token();
        let push_timings = Some(self.build_push_timings());
        self.push_timer.reset_timings();
        self.pushes.clear();
        self.reject_pending_pulls();
        if self.max_uncommitted_version.take().is_some() {
            self.roll_back_tables();
        }
        if self.step <= fence.first_step {
            // The coordinator has recorded every step, so none will be rolled back.
            self.free_undo_logs();
        } else if let Some((step, dense_state)) = self.rollback_point.take_if(|_| fence.should_roll_back) {
            self.roll_back_tables();
            self.recent_statistics
                .truncate(self.recent_statistics.len().saturating_sub((self.step - step) as usize));
            (self.step, self.dense.state) = (step, dense_state);
            self.schedule.set_current_step(step);
        }
        self.schedule.decay_steps = fence.lr_decay_steps;
        let unreported_count = self.step.saturating_sub(fence.first_step) as usize;
        self.recent_statistics.drain(..self.recent_statistics.len().saturating_sub(unreported_count));
        Fenced { step: self.step, statistics: self.recent_statistics.clone(), push_timings }
    }

    fn roll_back_tables(&mut self) {
        self.tables.iter_mut().for_each(EmbeddingTableShard::roll_back_rows);
        self.commit_token = None;
    }

    fn free_undo_logs(&mut self) {
        self.tables.iter_mut().for_each(EmbeddingTableShard::free_undo_log);
        self.rollback_point = None;
    }

    pub(super) fn make_step_status(&self, requested_step: u64) -> Status {
        Status::out_of_range(format!(
            "requested step {requested_step}, but the shard is at step {}",
            self.step
        ))
    }

    fn reject_pending_pulls(&mut self) {
        self.pending_pulls.drain(..).for_each(|(_, reply)| reply(Err(make_stale_status())));
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.reject_pending_pulls();
    }
}

/// Tells a worker that its assignment has been cancelled, which is not a fault.
pub fn make_stale_status() -> Status {
    Status::aborted("the fencing token is stale: the micro-batches have been reassigned")
}
