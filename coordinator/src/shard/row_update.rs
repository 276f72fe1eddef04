//! Applies a step's gradients to one table, in tasks that each own a range of its rows.
//!
//! A row's update does not depend on the other rows, so the ranges have no effect on the result.

use std::ops::Range;

use ferrofm_core::parallel::run_tasks;
use ferrofm_optimizers::{BLOCK_ROW_COUNT, LearningRateSchedule, RowOptimizer};
use ferrofm_run::tensor_file::RowRecords;

use super::coalesce::CoalescedGradients;
use super::prefetch::prefetch_record;
use super::request::RowGradients;

/// A task takes at least about this many row gradients.
pub const MIN_TASK_ROW_COUNT: usize = 1 << 11;
/// The number of row indices that are sampled to find each task's range.
const SAMPLES_PER_TASK: usize = 32;

#[derive(Clone, Copy)]
pub struct TableUpdate<'a> {
    /// All of the step's, in order.
    pub micro_batches: &'a [&'a RowGradients],
    pub table_index: usize,
    pub schedule: &'a LearningRateSchedule,
    pub step: u64,
}

/// A task's buffers, which are reused across steps.
#[derive(Default)]
pub struct UpdateTask {
    coalesced: CoalescedGradients,
    /// The records that it has overwritten, by row index.
    pub previous_records: RowRecords,
}

impl TableUpdate<'_> {
    /// `records` is the whole table. With `should_log`, each of `tasks` appends to its `previous_records`.
    pub fn update_records(
        self,
        optimizer: RowOptimizer,
        mut records: &mut [f32],
        tasks: &mut Vec<UpdateTask>,
        should_log: bool,
    ) {
        let ranges = self.partition_rows(records.len() / optimizer.record_len);
        tasks.resize_with(tasks.len().max(ranges.len()), UpdateTask::default);
        let parts =
            ranges.iter().filter_map(|rows| records.split_off_mut(..rows.len() * optimizer.record_len));
        run_tasks(ranges.iter().zip(parts).zip(tasks), |((rows, records), task)| {
            optimizer.dispatch_kernel(
                #[inline(always)]
                |optimizer| {
                    task.coalesced.sum_gradients(
                        self.micro_batches,
                        self.table_index,
                        rows.clone(),
                        optimizer.row_width,
                    );
                    self.run_kernel(optimizer, rows.start, records, task, should_log);
                },
            );
        });
    }

    /// Splits `0..row_count` into ranges with about as many gradients each.
    fn partition_rows(self, row_count: usize) -> Vec<Range<usize>> {
        let index_lists =
            self.micro_batches.iter().map(|batch| batch.indices.get_table_indices(self.table_index));
        let gradient_count: usize = index_lists.clone().map(<[_]>::len).sum();
        let thread_count = rayon::current_thread_index().map_or(1, |_| rayon::current_num_threads());
        let task_count = (gradient_count / MIN_TASK_ROW_COUNT).min(thread_count);
        let mut bounds = vec![0];
        if task_count > 1 {
            let samples = index_lists.flatten().step_by(gradient_count / (task_count * SAMPLES_PER_TASK));
            let mut samples = Vec::from_iter(samples.map(|index| u32::from_le_bytes(*index) as usize));
            samples.sort_unstable();
            bounds.extend((1..task_count).map(|task_index| samples[task_index * samples.len() / task_count]));
        }
        bounds.push(row_count);
        bounds.array_windows().map(|&[start, end]| start..end).collect()
    }

    /// `records` starts at the row `first_row_index`.
    #[inline(always)]
    fn run_kernel(
        self,
        optimizer: RowOptimizer,
        first_row_index: usize,
        records: &mut [f32],
        UpdateTask { coalesced, previous_records }: &mut UpdateTask,
        should_log: bool,
    ) {
        let RowOptimizer { row_width, record_len, .. } = optimizer;
        let get_record_range = |row_index: u32| {
            let start = (row_index as usize - first_row_index) * record_len;
            start..start + record_len
        };
        let learning_rate = optimizer.scale_learning_rate(self.schedule.get_factor(self.step));
        let blocks = coalesced
            .row_indices
            .chunks(BLOCK_ROW_COUNT)
            .zip(coalesced.sums.chunks(BLOCK_ROW_COUNT * row_width));
        for (row_indices, gradients) in blocks {
            row_indices.iter().for_each(|&row_index| prefetch_record(&records[get_record_range(row_index)]));
            let block_records = row_indices.iter().map(|&row_index| &records[get_record_range(row_index)]);
            let decays = optimizer.compute_decays(block_records, self.schedule);
            for (&row_index, &decay) in row_indices.iter().zip(&decays) {
                let record = &mut records[get_record_range(row_index)];
                if should_log {
                    previous_records.push(row_index, record);
                }
                optimizer.apply_pending_decay(record, decay, self.step as u32 + 1);
            }
            for (&row_index, gradient) in row_indices.iter().zip(gradients.chunks_exact(row_width)) {
                optimizer.apply_gradient(&mut records[get_record_range(row_index)], gradient, learning_rate);
            }
        }
    }
}
