//! A shard's side of the steps that one worker applies itself.
//!
//! The worker reads records and the dense state, writes back the records that it has changed, and commits.
//! Writes go to the tables at once, with an undo log. A fence discards those that are uncommitted, and can
//! roll back the last commit as it does a step. A worker writes again only after every shard has confirmed its
//! commit, so shards differ by at most one commit.

use std::sync::Arc;

use ferrofm_core::parallel::run_tasks;
use ferrofm_proto::packed::{Word, as_words, iter_floats, pack_values};
use ferrofm_proto::push_pull_request::StateOperation;
use ferrofm_proto::{PushPullRequest, PushPullResponse, RecordRead, RecordWrite, StepCommit};
use tonic::Status;

use super::parallelism::run_row_work;
use super::request::ensure_valid;
use super::step::Shard;
use super::table::EmbeddingTableShard;

/// The number of records that one task reads.
const READ_TASK_ROW_COUNT: usize = 1 << 12;

impl Shard {
    /// `request` is the rest of the message, with a valid fencing token. After an error, nothing has changed.
    pub(super) fn execute_state_operation(
        &mut self,
        operation: StateOperation,
        request: &PushPullRequest,
    ) -> Result<PushPullResponse, Status> {
        if request.step != self.step {
            return Err(self.make_step_status(request.step));
        }
        ensure_valid!(
            request.push.is_none() && request.row_pulls.is_empty() && !request.should_pull_dense,
            "a request with a state operation cannot push or pull"
        );
        ensure_valid!(self.pushes.is_empty(), "cannot transfer state: step {} has pending pushes", self.step);
        let mut response = PushPullResponse::default();
        match operation {
            StateOperation::ReadCommitToken(_) => {
                response.commit_token = self.commit_token.map(|token| token.0)
            }
            StateOperation::ReadDenseState(_) => {
                response.dense_state = self.dense.state.clone().map(pack_values).into()
            }
            StateOperation::ReadRecords(read) => response.rows.push(pack_values(self.read_records(&read)?)),
            StateOperation::WriteRecords(write) => self.write_records(&write)?,
            StateOperation::CommitSteps(commit) => self.commit_steps(commit)?,
        }
        Ok(response)
    }

    fn validate_rows<'a>(
        &self,
        table_index: u32,
        row_indices: &'a [u8],
    ) -> Result<(&EmbeddingTableShard, &'a [Word]), Status> {
        let (table_index, table_count) = (table_index as usize, self.tables.len());
        ensure_valid!(
            table_index < table_count,
            "table index {table_index} is out of range: there are {table_count} tables"
        );
        ensure_valid!(
            row_indices.len().is_multiple_of(4),
            "the row indices have {} bytes, expected a multiple of 4",
            row_indices.len()
        );
        self.validator.validate_row_indices(table_index, as_words(row_indices))?;
        Ok((&self.tables[table_index], as_words(row_indices)))
    }

    fn read_records(&self, read: &RecordRead) -> Result<Vec<f32>, Status> {
        let (table, row_indices) = self.validate_rows(read.table_index, &read.row_indices)?;
        let (record_len, pool) = (table.optimizer.record_len, self.resources.thread_pool());
        let byte_count = 4 * row_indices.len() * record_len;
        ensure_valid!(
            byte_count <= u32::MAX as usize,
            "the records take {byte_count} bytes, more than gRPC's 4 GiB per message"
        );
        let mut records = vec![0.0; row_indices.len() * record_len];
        let tasks =
            row_indices.chunks(READ_TASK_ROW_COUNT).zip(records.chunks_mut(READ_TASK_ROW_COUNT * record_len));
        let run_read = || run_tasks(tasks, |(row_indices, records)| table.read_records(row_indices, records));
        // A pool's only thread may be running the worker's command, and waiting for this read.
        match pool.current_num_threads() {
            1 => run_read(),
            _ => run_row_work(pool, row_indices.len(), run_read),
        }
        Ok(records)
    }

    fn write_records(&mut self, write: &RecordWrite) -> Result<(), Status> {
        let (table, row_indices) = self.validate_rows(write.table_index, &write.row_indices)?;
        let (optimizer, records) = (table.optimizer, as_words(&write.records));
        let expected_bytes = 4 * row_indices.len() * optimizer.record_len;
        ensure_valid!(
            write.records.len() == expected_bytes,
            "the records have {} bytes, expected {expected_bytes}",
            write.records.len()
        );
        let versions = records
            .chunks_exact(optimizer.record_len)
            .map(|record| u32::from_le_bytes(record[optimizer.row_width]));
        let max_version = versions.max().unwrap_or(0);
        ensure_valid!(
            u64::from(max_version) <= self.step_count,
            "a record has version {max_version}, but the job has {} steps",
            self.step_count
        );
        self.begin_transaction();
        self.max_uncommitted_version = self.max_uncommitted_version.max(Some(max_version));
        self.tables[write.table_index as usize].write_records(row_indices, records);
        Ok(())
    }

    fn commit_steps(&mut self, StepCommit { dense_state, statistics }: StepCommit) -> Result<(), Status> {
        let (start_step, end_step) = (self.step, self.step + statistics.len() as u64);
        ensure_valid!(
            start_step < end_step && end_step <= self.step_count,
            "invalid commit: steps {start_step}..{end_step} of {}",
            self.step_count
        );
        let max_version = self.max_uncommitted_version.unwrap_or(0);
        ensure_valid!(
            u64::from(max_version) <= end_step,
            "a written record has version {max_version}, but the commit ends at step {end_step}"
        );
        for step in &statistics {
            let is_in_range = step.loss_sum.is_finite()
                && step.weight_sum.is_finite()
                && step.skipped_count <= self.validator.micro_batch_count;
            ensure_valid!(is_in_range, "a step's statistics are out of range: {step:?}");
        }
        let (byte_counts, expected_bytes) =
            (Vec::from_iter(dense_state.iter().map(|values| values.len())), [4 * self.dense.range.len(); 3]);
        ensure_valid!(
            byte_counts == expected_bytes,
            "the dense state has {byte_counts:?} bytes, expected {expected_bytes:?}"
        );

        self.begin_transaction();
        let dense_state = std::array::from_fn(|index| Arc::new(iter_floats(&dense_state[index]).collect()));
        self.rollback_point = Some((start_step, std::mem::replace(&mut self.dense.state, dense_state)));
        (self.step, self.max_uncommitted_version, self.commit_token) =
            (end_step, None, Some(self.fencing_token));
        self.recent_statistics.extend(statistics);
        self.schedule.set_current_step(end_step);
        Ok(())
    }

    /// Unless there are uncommitted writes, starts new undo logs, which makes the last step or commit final.
    fn begin_transaction(&mut self) {
        if self.max_uncommitted_version.is_none() {
            self.tables.iter_mut().for_each(EmbeddingTableShard::clear_undo_log);
            self.rollback_point = None;
        }
    }
}
