//! A linear layer over the products of pairs of rows. The products are computed one block at a time and stay in
//! cache; the backward pass computes them again.

use std::iter::zip;
use std::ops::Range;

use ferrofm_models::Tensor;
use ferrofm_models::graph::RowPairs;

use super::matmul::{LeftMatrix, multiply_matrices};
use super::matrix::{MatrixOutput, MatrixView};
use super::memory::NativeMemory;
use super::rows::{add_product, add_row, set_product};
use super::simd::{AlignedBuffer, Isa, vectorized};
use crate::tiles::split_range;

const BLOCK_COLUMN_COUNT: usize = 64;
const BLOCK_PAIR_COUNT: usize = 128;

type BlockRow = [f32; BLOCK_COLUMN_COUNT];

#[derive(Default)]
pub struct PairBuffers {
    /// A block of products, or of their gradients.
    block: AlignedBuffer,
    /// The block's columns of the right operand and then the left, copied because the operands' own strides make
    /// their rows collide in cache. An operand that is on both sides is copied once.
    operands: AlignedBuffer,
    /// Shaped like `operands`.
    operand_gradients: AlignedBuffer,
    /// Each pair's two rows of `operands`.
    row_indices: Vec<(usize, usize)>,
}

pub struct PairKernel<'a, 'm> {
    isa: Isa,
    memory: &'a NativeMemory<'m>,
    buffers: &'a mut PairBuffers,
    panel: &'a mut AlignedBuffer,
    left: Tensor,
    right: Tensor,
    /// The row of `operands` at which the left operand starts.
    left_offset: usize,
    column_count: usize,
}

impl<'a, 'm> PairKernel<'a, 'm> {
    pub fn new(
        isa: Isa,
        memory: &'a NativeMemory<'m>,
        pairs: RowPairs,
        buffers: &'a mut PairBuffers,
        panel: &'a mut AlignedBuffer,
    ) -> Self {
        let [left, right] = pairs.get_operands();
        let left_offset = if left == right { 0 } else { right.count_rows() };
        buffers.row_indices.clear();
        buffers.row_indices.extend(pairs.iter_row_indices().map(|(left, right)| (left_offset + left, right)));
        buffers.block.get_prefix(BLOCK_PAIR_COUNT * BLOCK_COLUMN_COUNT);
        Self {
            isa,
            memory,
            buffers,
            panel,
            left,
            right,
            left_offset,
            column_count: memory.get_row_len(right),
        }
    }

    pub fn multiply_products(mut self, weight: LeftMatrix, output: Tensor) {
        let (output, pair_count) = (&mut *self.memory.write_tensor(output), self.buffers.row_indices.len());
        vectorized!(self.isa, |_| for columns in split_range(self.column_count, BLOCK_COLUMN_COUNT) {
            self.copy_operands(&columns);
            for pairs in split_range(pair_count, BLOCK_PAIR_COUNT) {
                self.compute_products(&pairs);
                let block = MatrixView::new(&self.buffers.block, BLOCK_PAIR_COUNT)
                    .slice_block(0..pairs.len(), 0..columns.len());
                let output = MatrixOutput {
                    data: &mut output[columns.start..],
                    row_stride: self.column_count,
                    should_add: pairs.start > 0,
                };
                multiply_matrices(self.isa, weight.slice_depth(pairs), block, output, self.panel);
            }
        });
    }

    pub fn backpropagate_to_weight(mut self, gradient: LeftMatrix, weight_gradient: Tensor) {
        let output = &mut *self.memory.write_tensor(weight_gradient);
        let pair_count = self.buffers.row_indices.len();
        vectorized!(self.isa, |_| for columns in split_range(self.column_count, BLOCK_COLUMN_COUNT) {
            let gradient = gradient.slice_depth(columns.clone());
            self.copy_operands(&columns);
            for pairs in split_range(pair_count, BLOCK_PAIR_COUNT) {
                self.compute_products(&pairs);
                let block = MatrixView::new(&self.buffers.block, BLOCK_PAIR_COUNT)
                    .slice_block(0..pairs.len(), 0..columns.len());
                let output = MatrixOutput {
                    data: &mut output[pairs.start..],
                    row_stride: pair_count,
                    should_add: true,
                };
                multiply_matrices(self.isa, gradient, block.to_transposed(), output, self.panel);
            }
        });
    }

    pub fn backpropagate_to_operands(
        mut self,
        gradient: Tensor,
        transposed_weight: LeftMatrix,
        [left_gradient, right_gradient]: [Tensor; 2],
    ) {
        let (gradient_data, map_count) = (self.memory.read_tensor(gradient), gradient.count_rows());
        let gradient = MatrixView::new(&gradient_data, map_count);
        vectorized!(self.isa, |_| for columns in split_range(self.column_count, BLOCK_COLUMN_COUNT) {
            let gradient = gradient.slice_block(0..map_count, columns.clone());
            self.copy_operands(&columns);
            self.buffers.operand_gradients.get_zeroed(self.count_operand_floats());
            for pairs in split_range(self.buffers.row_indices.len(), BLOCK_PAIR_COUNT) {
                let weight = transposed_weight.slice_rows(pairs.clone());
                let output = MatrixOutput {
                    data: &mut self.buffers.block,
                    row_stride: BLOCK_COLUMN_COUNT,
                    should_add: false,
                };
                multiply_matrices(self.isa, weight, gradient, output, self.panel);
                self.backpropagate_products(&pairs);
            }
            for (tensor, row_offset) in self.iter_distinct_operands(left_gradient, right_gradient) {
                let sums = &self.buffers.operand_gradients.as_chunks::<BLOCK_COLUMN_COUNT>().0[row_offset..];
                for (row, sums) in
                    zip(self.memory.write_tensor(tensor).chunks_exact_mut(self.column_count), sums)
                {
                    add_row(&mut row[columns.clone()], sums);
                }
            }
        });
    }

    fn count_operand_floats(&self) -> usize {
        (self.left_offset + self.left.count_rows()) * BLOCK_COLUMN_COUNT
    }

    /// `right`, and `left` unless the operands are one tensor, each with its first row in `operands`.
    fn iter_distinct_operands(
        &self,
        left: Tensor,
        right: Tensor,
    ) -> impl Iterator<Item = (Tensor, usize)> + use<> {
        [(right, 0)].into_iter().chain((self.left_offset > 0).then_some((left, self.left_offset)))
    }

    #[inline(always)]
    fn copy_operands(&mut self, columns: &Range<usize>) {
        let (operands, float_count) =
            (self.iter_distinct_operands(self.left, self.right), self.count_operand_floats());
        let copies: &mut [BlockRow] = self.buffers.operands.get_prefix(float_count).as_chunks_mut().0;
        for (tensor, row_offset) in operands {
            for (copy, row) in zip(
                &mut copies[row_offset..],
                self.memory.read_tensor(tensor).chunks_exact(self.column_count),
            ) {
                copy[..columns.len()].copy_from_slice(&row[columns.clone()]);
            }
        }
    }

    #[inline(always)]
    fn compute_products(&mut self, pairs: &Range<usize>) {
        let PairBuffers { block, operands, row_indices, .. } = self.buffers;
        let operands: &[BlockRow] = operands.as_chunks().0;
        for (product, &(left, right)) in
            zip(block.as_chunks_mut::<BLOCK_COLUMN_COUNT>().0, &row_indices[pairs.clone()])
        {
            set_product(product, &operands[left], &operands[right]);
        }
    }

    /// Takes the block, which holds the gradients of these pairs' products, back to the operands.
    #[inline(always)]
    fn backpropagate_products(&mut self, pairs: &Range<usize>) {
        let PairBuffers { block, operands, operand_gradients, row_indices } = self.buffers;
        let operands: &[BlockRow] = operands.as_chunks().0;
        let operand_gradients: &mut [BlockRow] = operand_gradients.as_chunks_mut().0;
        for (gradient, &(left, right)) in
            zip(block.as_chunks::<BLOCK_COLUMN_COUNT>().0, &row_indices[pairs.clone()])
        {
            add_product(&mut operand_gradients[left], gradient, &operands[right]);
            add_product(&mut operand_gradients[right], gradient, &operands[left]);
        }
    }
}
