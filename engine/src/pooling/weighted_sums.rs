//! Weighted sums of each example's rows, and their gradients.
//!
//! The compiler vectorises the loops over a row's positions. It never reorders or fuses their arithmetic, so every
//! instruction set gives the same bits.

use std::array::from_fn;
use std::iter::zip;

use ferrofm_core::FieldLookup;
use pulp::Arch;

/// The positions of a row that stay in registers during a loop over a list.
const BLOCK_LEN: usize = 16;
/// The same, for the positions after the last whole block.
const SMALL_BLOCK_LEN: usize = 4;

/// One list field of a micro-batch.
#[derive(Clone, Copy)]
pub struct WeightedLists<'a> {
    pub lookup: &'a FieldLookup,
    /// For each entry.
    pub weights: &'a [f32],
    pub row_width: usize,
}

/// Evaluates `$body` for consecutive blocks that cover `0..$row_width`, with each one's start and constant length.
macro_rules! for_each_block {
    ($row_width:expr, |$start:ident, const $len:ident| $body:expr) => {{
        let mut $start = 0;
        for_each_block!(@loop $row_width, $start, $len, BLOCK_LEN, $body);
        for_each_block!(@loop $row_width, $start, $len, SMALL_BLOCK_LEN, $body);
        for_each_block!(@loop $row_width, $start, $len, 1, $body);
    }};
    (@loop $row_width:expr, $start:ident, $len:ident, $block_len:expr, $body:expr) => {{
        const $len: usize = $block_len;
        while $row_width - $start >= $len {
            $body;
            $start += $len;
        }
    }};
}

#[inline(always)]
fn load_block<const LEN: usize>(floats: &[f32], start: usize) -> [f32; LEN] {
    *floats[start..].first_chunk().expect("a block lies within its row")
}

#[inline(always)]
fn add_scaled_block<const LEN: usize>(sums: [f32; LEN], scale: f32, terms: [f32; LEN]) -> [f32; LEN] {
    from_fn(|index| sums[index] + scale * terms[index])
}

/// Adds the products in a binary tree. `LEN` is a power of two.
#[inline(always)]
fn sum_products<const LEN: usize>(left: [f32; LEN], right: [f32; LEN]) -> f32 {
    let mut terms: [f32; LEN] = from_fn(|index| left[index] * right[index]);
    for level in (0..LEN.ilog2()).rev() {
        (0..1 << level).for_each(|index| terms[index] += terms[index + (1 << level)]);
    }
    terms[0]
}

impl WeightedLists<'_> {
    /// Writes each example's sum to its row of `sums`: zero for an empty list.
    pub fn sum_rows(self, rows: &[f32], sums: &mut [f32]) {
        let Self { lookup, weights, row_width } = self;
        Arch::new().dispatch(
            #[inline(always)]
            || {
                for (range, sum) in zip(lookup.iter_list_ranges(), sums.chunks_exact_mut(row_width)) {
                    let (indices, weights) = (&lookup.inverse_indices[range.clone()], &weights[range]);
                    for_each_block!(row_width, |start, const LEN| {
                        let mut block = [0.0; LEN];
                        for (&index, &weight) in zip(indices, weights) {
                            block = add_scaled_block(block, weight, load_block(rows, index as usize * row_width + start));
                        }
                        sum[start..][..LEN].copy_from_slice(&block);
                    });
                }
            },
        );
    }

    /// Adds to `row_gradients`, in the order of the entries.
    pub fn backpropagate_to_rows(self, sum_gradients: &[f32], row_gradients: &mut [f32]) {
        let Self { lookup, weights, row_width } = self;
        Arch::new().dispatch(
            #[inline(always)]
            || {
                for (range, gradient) in zip(lookup.iter_list_ranges(), sum_gradients.chunks_exact(row_width))
                {
                    let (indices, weights) = (&lookup.inverse_indices[range.clone()], &weights[range]);
                    for_each_block!(row_width, |start, const LEN| {
                        let block = load_block::<LEN>(gradient, start);
                        for (&index, &weight) in zip(indices, weights) {
                            let target = &mut row_gradients[index as usize * row_width + start..][..LEN];
                            target.copy_from_slice(&add_scaled_block(load_block(target, 0), weight, block));
                        }
                    });
                }
            },
        );
    }

    /// Returns the gradient of each entry's weight.
    pub fn backpropagate_to_weights(self, rows: &[f32], sum_gradients: &[f32]) -> Vec<f32> {
        let Self { lookup, weights, row_width } = self;
        let mut weight_gradients = vec![0.0; weights.len()];
        Arch::new().dispatch(
            #[inline(always)]
            || {
                for (range, gradient) in zip(lookup.iter_list_ranges(), sum_gradients.chunks_exact(row_width)) {
                    let (indices, targets) = (&lookup.inverse_indices[range.clone()], &mut weight_gradients[range]);
                    for_each_block!(row_width, |start, const LEN| {
                        let block = load_block::<LEN>(gradient, start);
                        for (&index, target) in zip(indices, &mut *targets) {
                            *target += sum_products(block, load_block(rows, index as usize * row_width + start));
                        }
                    });
                }
            },
        );
        weight_gradients
    }
}
