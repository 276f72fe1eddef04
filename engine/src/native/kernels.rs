//! Runs instructions. The short kernels are here, and the others in files of their own.

use std::iter::zip;

use ferrofm_core::ScratchPool;
use ferrofm_models::Program;
use ferrofm_models::program::{Instruction, Kernel, MatrixOperand, WriteMode};

use super::bf16::Bf16;
use super::lookup::TileLookup;
use super::matmul::{LeftMatrix, multiply_in_parallel, multiply_matrices};
use super::matrix::{MatrixOutput, MatrixView};
use super::memory::NativeMemory;
use super::pairs::{PairBuffers, PairKernel};
use super::rows::apply_relu;
use super::simd::{AlignedBuffer, Isa, vectorized};
use super::weights::PackedWeights;
use super::{batch_norm, map};
use crate::dropout;

/// What the kernels of all threads share.
pub struct KernelResources {
    pub program: Program,
    pub isa: Isa,
    /// Set if the products that allow it are in bfloat16.
    pub bf16: Option<Bf16>,
    pub packed_weights: PackedWeights,
    /// For the tasks of parallel products.
    pub panels: ScratchPool<AlignedBuffer>,
}

/// The kernels' private buffers.
#[derive(Default)]
pub struct Temporaries {
    panel: AlignedBuffer,
    left_words: AlignedBuffer,
    broadcast_rows: [AlignedBuffer; 2],
    pairs: PairBuffers,
}

pub struct NativeContext<'a> {
    resources: &'a KernelResources,
    temporaries: &'a mut Temporaries,
    /// Whether a product may use other threads. Tiles that run in parallel keep them busy already.
    pub is_parallel: bool,
    pub memory: NativeMemory<'a>,
    /// The examples in the tile, without its padding.
    example_count: usize,
    /// Dropout's keys: one for each unit, and one for each column of the tile.
    pub unit_keys: &'a [i32],
    pub example_keys: &'a [i32],
}

impl<'a> NativeContext<'a> {
    pub fn new(
        resources: &'a KernelResources,
        memory: NativeMemory<'a>,
        temporaries: &'a mut Temporaries,
    ) -> Self {
        Self {
            resources,
            temporaries,
            is_parallel: false,
            memory,
            example_count: 0,
            unit_keys: &[],
            example_keys: &[],
        }
    }

    /// Writes the program's inputs for a tile.
    pub fn load_tile(&mut self, lookup: &TileLookup) {
        (self.example_count, self.memory.column_count) = (lookup.count_examples(), lookup.count_columns());
        let inputs = &mut *self.memory.write_tensor(self.resources.program.inputs);
        vectorized!(self.resources.isa, |simd| lookup.gather_inputs(simd, inputs));
    }

    pub fn run_instructions(&mut self, instructions: &[Instruction]) {
        instructions.iter().for_each(|instruction| self.run_instruction(instruction));
    }

    fn run_instruction(&mut self, &Instruction { ref kernel, output, mode }: &Instruction) {
        let Self { resources, is_parallel, ref memory, example_count, unit_keys, example_keys, .. } = *self;
        let KernelResources { ref program, isa, bf16, .. } = *resources;
        let Temporaries { panel, left_words, broadcast_rows, pairs: pair_buffers } = &mut *self.temporaries;
        let should_add = mode == WriteMode::Add;
        let (read, write_output) = (|tensor| memory.read_tensor(tensor), || memory.write_tensor(output));
        match *kernel {
            Kernel::Fill(value) => {
                let values = &mut *write_output();
                vectorized!(isa, |_| values.fill(value));
            }
            Kernel::Map { function, ref inputs } => {
                map::run_map(isa, memory, function, inputs, output, mode, broadcast_rows)
            }
            Kernel::MatMul { left, right, allows_low_precision } => {
                let (left_data, right_data) = (read(left.tensor), read(right.tensor));
                let left = match allows_low_precision {
                    true => resources.get_left_matrix(&left_data, left, left_words),
                    false => LeftMatrix::new(MatrixView::from_operand(&left_data, left), None, left_words),
                };
                let right = MatrixView::from_operand(&right_data, right);
                let output =
                    MatrixOutput { data: &mut write_output(), row_stride: right.column_count, should_add };
                match is_parallel {
                    true => multiply_in_parallel(isa, left, right, output, &resources.panels),
                    false => multiply_matrices(isa, left, right, output, panel),
                }
            }
            Kernel::BiasRelu { bias, has_relu } => {
                let (biases, row_len) = (bias.map(read), memory.get_row_len(output));
                let (biases, values) = (biases.as_deref(), &mut *write_output());
                vectorized!(isa, |_| add_bias(values, row_len, biases, has_relu));
            }
            Kernel::ReluGradient { activations } => {
                let (activations, gradients) = (&*read(activations), &mut *write_output());
                vectorized!(isa, |_| for (gradient, &activation) in zip(gradients, activations) {
                    *gradient = if activation > 0.0 { *gradient } else { 0.0 };
                });
            }
            Kernel::Dropout { input, rate, first_unit_index } => {
                let (input, output) = (&*read(input), &mut *write_output());
                let (unit_keys, example_keys) =
                    (&unit_keys[first_unit_index..], &example_keys[..memory.column_count]);
                vectorized!(isa, |_| apply_dropout(input, output, rate, unit_keys, example_keys, should_add));
            }
            Kernel::Scatter { input, index_list_index } => {
                let output = &mut *write_output();
                zip(&*program.index_lists[index_list_index], &*read(input))
                    .for_each(|(&index, value)| output[index as usize] += value);
            }
            Kernel::Gather { input, index_list_index } => {
                let input = &*read(input);
                zip(&*program.index_lists[index_list_index], &mut *write_output())
                    .for_each(|(&index, sum)| *sum += input[index as usize]);
            }
            Kernel::PairMatMul { weight, pairs } => {
                let (data, operand) = (read(weight), MatrixOperand { tensor: weight, is_transposed: false });
                let weight = resources.get_left_matrix(&data, operand, left_words);
                PairKernel::new(isa, memory, pairs, pair_buffers, panel).multiply_products(weight, output);
            }
            Kernel::PairWeightGradient { gradient, pairs } => {
                let data = read(gradient);
                let gradient = MatrixView::new(&data, gradient.count_rows());
                PairKernel::new(isa, memory, pairs, pair_buffers, panel)
                    .backpropagate_to_weight(LeftMatrix::new(gradient, bf16, left_words), output);
            }
            Kernel::PairOperandGradient { gradient, weight, pairs, left_gradient } => {
                let (data, operand) = (read(weight), MatrixOperand { tensor: weight, is_transposed: true });
                PairKernel::new(isa, memory, pairs, pair_buffers, panel).backpropagate_to_operands(
                    gradient,
                    resources.get_left_matrix(&data, operand, left_words),
                    [left_gradient, output],
                );
            }
            Kernel::BatchNormRelu { input, ref parameters, is_training } => {
                let sample_size = if is_training { example_count } else { 0 };
                vectorized!(isa, |_| batch_norm::normalize_rows(
                    memory,
                    input,
                    parameters,
                    sample_size,
                    output
                ));
            }
            Kernel::BatchNormGradient { gradient, input, ref parameters, ref parameter_gradients } => {
                vectorized!(isa, |_| batch_norm::backpropagate_rows(
                    memory,
                    [gradient, input, output],
                    parameters,
                    parameter_gradients,
                    example_count
                ));
            }
        }
    }
}

impl KernelResources {
    /// `operand`, whose tensor `data` holds, in the job's precision. It may be rounded into `buffer`.
    fn get_left_matrix<'a>(
        &'a self,
        data: &'a [f32],
        operand: MatrixOperand,
        buffer: &'a mut AlignedBuffer,
    ) -> LeftMatrix<'a> {
        let values = MatrixView::from_operand(data, operand);
        let packed = self.bf16.and_then(|bf16| self.packed_weights.find_matrix(bf16, operand, values));
        packed.unwrap_or_else(|| LeftMatrix::new(values, self.bf16, buffer))
    }
}

#[inline(always)]
fn add_bias(values: &mut [f32], row_len: usize, biases: Option<&[f32]>, has_relu: bool) {
    for (unit_index, row) in values.chunks_exact_mut(row_len).enumerate() {
        let bias = biases.map_or(0.0, |biases| biases[unit_index]);
        for value in row {
            *value = if has_relu { apply_relu(*value + bias) } else { *value + bias };
        }
    }
}

#[inline(always)]
fn apply_dropout(
    input: &[f32],
    output: &mut [f32],
    rate: f64,
    unit_keys: &[i32],
    example_keys: &[i32],
    should_add: bool,
) {
    let (threshold, scale) = (dropout::get_keep_threshold(rate), dropout::get_keep_scale(rate));
    let rows = zip(output.chunks_exact_mut(example_keys.len()), input.chunks_exact(example_keys.len()));
    for ((output_row, input_row), &unit_key) in zip(rows, unit_keys) {
        for ((target, value), &example_key) in zip(zip(output_row, input_row), example_keys) {
            let masked =
                value * if dropout::hash_keys(unit_key, example_key) >= threshold { scale } else { 0.0 };
            *target = if should_add { *target + masked } else { masked };
        }
    }
}
