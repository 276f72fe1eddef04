//! The bfloat16 copies of one step's weights.

use std::iter::zip;

use ferrofm_core::parallel::run_tasks;
use ferrofm_models::Program;
use ferrofm_models::program::{Instruction, Kernel, MatrixOperand};

use super::bf16::Bf16;
use super::matmul::LeftMatrix;
use super::matrix::MatrixView;
use super::memory::get_float_range;
use super::simd::AlignedBuffer;

/// A smaller matrix stays in a core's cache, so each thread rounds it faster than it would fetch another's copy.
const MIN_SHARED_LEN: usize = 1 << 16;

/// The large weights that the products read as their left operands, rounded once per step.
#[derive(Default)]
pub struct PackedWeights {
    operands: Vec<MatrixOperand>,
    buffers: Vec<AlignedBuffer>,
}

impl PackedWeights {
    pub fn new(program: &Program) -> Self {
        let find_operand = |instruction: &Instruction| match instruction.kernel {
            Kernel::MatMul { left, allows_low_precision: true, .. } if !left.tensor.is_per_example => {
                Some(left)
            }
            Kernel::PairMatMul { weight, .. } => Some(MatrixOperand { tensor: weight, is_transposed: false }),
            Kernel::PairOperandGradient { weight, .. } => {
                Some(MatrixOperand { tensor: weight, is_transposed: true })
            }
            _ => None,
        };
        let instructions = program.training.forward.iter().chain(&program.training.backward);
        let operands = instructions.filter_map(find_operand);
        let operands = Vec::from_iter(operands.filter(|operand| operand.tensor.len() >= MIN_SHARED_LEN));
        Self { buffers: vec![AlignedBuffer::default(); operands.len()], operands }
    }

    /// `shared_buffers` holds the weights, by buffer index.
    pub fn round_weights(&mut self, bf16: Bf16, shared_buffers: &[AlignedBuffer]) {
        run_tasks(zip(&self.operands, &mut self.buffers), |(&operand, buffer)| {
            let values = &shared_buffers[operand.tensor.buffer_index][get_float_range(operand.tensor, 0)];
            bf16.pack_rows(MatrixView::from_operand(values, operand), buffer);
        });
    }

    /// `values` is the float32 view of `operand`.
    pub fn find_matrix(
        &self,
        bf16: Bf16,
        operand: MatrixOperand,
        values: MatrixView,
    ) -> Option<LeftMatrix<'_>> {
        let words = &self.buffers[self.operands.iter().position(|&other| other == operand)?];
        Some(LeftMatrix {
            words: Bf16::view_packed_rows(words, values.row_count, values.column_count),
            bf16: Some(bf16),
        })
    }
}
