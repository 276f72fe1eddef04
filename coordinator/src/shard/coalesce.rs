//! Sums the gradients of each table row over the micro-batches of a step.

use std::ops::Range;

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::request::RowGradients;

/// The gradients of a range of one table's rows for one step, with one entry per distinct row. The buffers are
/// reused across steps.
#[derive(Default)]
pub struct CoalescedGradients {
    /// In order of first appearance.
    pub row_indices: Vec<u32>,
    /// `[row_indices.len(), row_width]`
    pub sums: Vec<f32>,
    /// Maps a row index to its position in `row_indices`.
    positions: HashMap<u32, u32, FixedState>,
}

impl CoalescedGradients {
    /// Adds each row's gradients in the order of `micro_batches`, so the sums do not depend on the workers.
    #[inline(always)]
    pub fn sum_gradients(
        &mut self,
        micro_batches: &[&RowGradients],
        table_index: usize,
        rows: Range<usize>,
        row_width: usize,
    ) {
        self.row_indices.clear();
        self.sums.clear();
        self.positions.clear();
        for (batch_index, micro_batch) in micro_batches.iter().enumerate() {
            let is_last_batch = batch_index + 1 == micro_batches.len();
            let (row_indices, gradients) = micro_batch.get_table_gradients(table_index);
            for (row_index, gradient) in row_indices.iter().zip(gradients.chunks_exact(row_width)) {
                let (row_index, new_position) =
                    (u32::from_le_bytes(*row_index), self.row_indices.len() as u32);
                if !rows.contains(&(row_index as usize)) {
                    continue;
                }
                // A micro-batch's own rows are distinct, so nothing will look up those of the last.
                let position = match is_last_batch {
                    true => self.positions.get(&row_index).copied().unwrap_or(new_position),
                    false => *self.positions.entry(row_index).or_insert(new_position),
                };
                let values = gradient.iter().map(|value| f32::from_le_bytes(*value));
                if position == new_position {
                    self.row_indices.push(row_index);
                    self.sums.extend(values.map(|value| 0.0 + value));
                } else {
                    let sums = &mut self.sums[position as usize * row_width..][..row_width];
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
                }
            }
        }
    }
}
