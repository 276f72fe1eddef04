//! From a micro-batch's distinct table rows to a program's inputs.

use std::array::from_fn;
use std::iter::zip;
use std::ops::Range;

use ferrofm_models::program::InputShape;

use super::simd::{LINE_LEN, VectorOps};
use crate::batch::Inputs;
use crate::tiles::split_range;

/// Consecutive examples of a micro-batch, as the columns of the input matrix. The columns are padded to whole cache
/// lines with copies of the last example, so the padding is as finite as the rest.
pub struct TileLookup<'a> {
    shape: InputShape,
    inputs: &'a Inputs<'a>,
    examples: Range<usize>,
    /// `[fields, columns]`
    inverse_indices: Vec<u32>,
}

impl<'a> TileLookup<'a> {
    pub fn new(shape: InputShape, inputs: &'a Inputs, examples: Range<usize>) -> Self {
        let column_count = examples.len().next_multiple_of(LINE_LEN);
        let mut inverse_indices = Vec::with_capacity(shape.field_count * column_count);
        for field_indices in &inputs.inverse_indices {
            inverse_indices.extend_from_slice(&field_indices[examples.clone()]);
            inverse_indices.resize(
                inverse_indices.len() + column_count - examples.len(),
                field_indices[examples.end - 1],
            );
        }
        Self { shape, inputs, examples, inverse_indices }
    }

    pub fn count_examples(&self) -> usize {
        self.examples.len()
    }

    #[inline(always)]
    pub fn count_columns(&self) -> usize {
        self.examples.len().next_multiple_of(LINE_LEN)
    }

    #[inline(always)]
    pub fn gather_inputs<S: VectorOps>(&self, simd: S, matrix: &mut [f32]) {
        let (InputShape { field_count, row_width, value_count }, lane_count) = (self.shape, S::F32_LANES);
        for (field_index, inverse_indices) in
            self.inverse_indices.chunks_exact(self.count_columns()).enumerate()
        {
            for positions in split_range(row_width, lane_count) {
                let input_offsets =
                    get_input_offsets(self.shape, self.count_columns(), field_index, &positions);
                if positions.len() == 1 {
                    for (target, &index) in zip(&mut matrix[input_offsets[0]..], inverse_indices) {
                        *target = self.inputs.rows[index as usize * row_width + positions.start];
                    }
                    continue;
                }
                for (block_index, indices) in inverse_indices.chunks_exact(lane_count).enumerate() {
                    let row_offsets = from_fn(|lane| indices[lane % lane_count] as usize * row_width);
                    let vectors = simd.load_transposed(&self.inputs.rows[positions.start..], row_offsets);
                    for (offset, &vector) in zip(&input_offsets[..positions.len()], &vectors) {
                        simd.store_vector(
                            &mut matrix[offset + block_index * lane_count..][..lane_count],
                            vector,
                        );
                    }
                }
            }
        }
        let value_rows = matrix
            .chunks_exact_mut(self.count_columns())
            .skip(field_count * (row_width - 1))
            .take(value_count);
        for (value_index, row) in value_rows.enumerate() {
            let (columns, padding) = row.split_at_mut(self.examples.len());
            let examples = self.inputs.values[self.examples.start * value_count..].chunks_exact(value_count);
            for (target, values) in zip(&mut *columns, examples) {
                *target = values[value_index];
            }
            padding.fill(columns[columns.len() - 1]);
        }
    }
}

/// The offsets in an input matrix of these positions of a field's table row. The last is repeated to fill the array.
#[inline(always)]
pub fn get_input_offsets(
    shape: InputShape,
    column_count: usize,
    field_index: usize,
    positions: &Range<usize>,
) -> [usize; LINE_LEN] {
    let InputShape { field_count, row_width, value_count } = shape;
    let get_input_row = |lane| match (positions.end - 1).min(positions.start + lane) {
        0 => field_count * (row_width - 1) + value_count + field_index,
        position => field_index * (row_width - 1) + position - 1,
    };
    from_fn(|lane| get_input_row(lane) * column_count)
}
