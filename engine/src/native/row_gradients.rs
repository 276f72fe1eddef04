//! From the gradients of the tiles' input matrices to those of the distinct table rows.
//!
//! A row receives its terms in the order of the tiles, then the fields, then the examples. Fields that share no row
//! run in parallel.

use std::iter::zip;
use std::ops::Range;

use ferrofm_core::ScratchPool;
use ferrofm_core::parallel::run_tasks;
use ferrofm_models::program::InputShape;

use super::lookup::get_input_offsets;
use super::simd::{AlignedBuffer, Isa, LINE_LEN, VectorOps, vectorized};
use crate::batch::Inputs;
use crate::tiles::split_range;

/// A task takes further fields while it has fewer look-ups than this.
const MIN_TASK_LOOKUP_COUNT: usize = 1 << 12;

pub struct InputGradients<'a> {
    pub shape: InputShape,
    pub inputs: &'a Inputs<'a>,
    pub tile_size: usize,
    /// One matrix for each tile.
    pub matrices: Vec<&'a [f32]>,
}

/// Fields that read a range of rows which no other field reads.
#[derive(Default)]
struct FieldGroup {
    field_indices: Vec<usize>,
    rows: Range<usize>,
}

impl InputGradients<'_> {
    /// Overwrites `row_gradients`.
    pub fn sum_by_row(&self, isa: Isa, buffers: &ScratchPool<AlignedBuffer>, mut row_gradients: &mut [f32]) {
        let row_width = self.shape.row_width;
        let groups = self.group_fields(row_gradients.len() / row_width);
        let tasks = groups.iter().zip(
            groups.iter().filter_map(|group| row_gradients.split_off_mut(..group.rows.len() * row_width)),
        );
        run_tasks(tasks, |(group, row_gradients)| {
            let buffer = &mut buffers.take_value();
            let padded_sums = buffer.get_zeroed(group.rows.len() * row_width.next_multiple_of(LINE_LEN));
            vectorized!(isa, |simd| {
                self.add_group(simd, group, padded_sums);
                remove_padding(simd, padded_sums, row_width, row_gradients);
            });
        });
    }

    /// The groups' ranges partition `0..row_count`, in order.
    fn group_fields(&self, row_count: usize) -> Vec<FieldGroup> {
        let find_range = |indices: &&[u32]| {
            let (min, max) = pulp::Arch::new().dispatch(
                #[inline(always)]
                || indices.iter().fold((u32::MAX, 0), |(min, max), &index| (min.min(index), max.max(index))),
            );
            min as usize..max as usize + 1
        };
        let mut fields = Vec::from_iter(self.inputs.inverse_indices.iter().map(find_range).enumerate());
        fields.sort_by_key(|(_, rows)| rows.start);
        let (mut groups, mut group) = (Vec::new(), FieldGroup::default());
        for (field_index, rows) in fields {
            let lookup_count = group.field_indices.len() * self.inputs.example_count;
            if rows.start >= group.rows.end && lookup_count >= MIN_TASK_LOOKUP_COUNT {
                let next = FieldGroup { field_indices: Vec::new(), rows: group.rows.end..rows.end };
                groups.push(std::mem::replace(&mut group, next));
            }
            group.rows.end = group.rows.end.max(rows.end);
            group.field_indices.push(field_index);
        }
        group.rows.end = row_count;
        groups.push(group);
        groups.iter_mut().for_each(|group| group.field_indices.sort_unstable());
        groups
    }

    /// `padded_sums` has the group's rows, each padded to whole cache lines.
    #[inline(always)]
    fn add_group<S: VectorOps>(&self, simd: S, group: &FieldGroup, padded_sums: &mut [f32]) {
        let (row_width, lane_count) = (self.shape.row_width, S::F32_LANES);
        let get_offset =
            |index: u32| (index as usize - group.rows.start) * row_width.next_multiple_of(LINE_LEN);
        for (examples, matrix) in zip(split_range(self.inputs.example_count, self.tile_size), &self.matrices)
        {
            let column_count = examples.len().next_multiple_of(LINE_LEN);
            for &field_index in &group.field_indices {
                let inverse_indices = &self.inputs.inverse_indices[field_index][examples.clone()];
                for positions in split_range(row_width, lane_count) {
                    let input_offsets = get_input_offsets(self.shape, column_count, field_index, &positions);
                    if positions.len() == 1 {
                        for (&index, gradient) in zip(inverse_indices, &matrix[input_offsets[0]..]) {
                            padded_sums[get_offset(index) + positions.start] += gradient;
                        }
                        continue;
                    }
                    for (block_index, indices) in inverse_indices.chunks(lane_count).enumerate() {
                        let vectors =
                            simd.load_transposed(&matrix[block_index * lane_count..], input_offsets);
                        for (&index, &vector) in zip(indices, &vectors) {
                            let sum = &mut padded_sums[get_offset(index) + positions.start..][..lane_count];
                            simd.store_vector(sum, simd.add_f32s(simd.load_vector(sum), vector));
                        }
                    }
                }
            }
        }
    }
}

/// Copies `padded_rows` to `rows` without the padding. What a store writes past its row, the next one overwrites.
#[inline(always)]
fn remove_padding<S: VectorOps>(simd: S, padded_rows: &[f32], row_width: usize, rows: &mut [f32]) {
    for (row_index, padded_row) in padded_rows.chunks_exact(row_width.next_multiple_of(LINE_LEN)).enumerate()
    {
        for positions in split_range(row_width, S::F32_LANES) {
            simd.store_vector(
                &mut rows[row_index * row_width + positions.start..],
                simd.load_vector(&padded_row[positions.start..]),
            );
        }
    }
}
