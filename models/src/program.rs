//! A compiled graph: lists of instructions over buffers whose sizes are known in advance.
//!
//! An engine implements each [`Kernel`], the table look-up and the loss, and runs the lists in order. It may split
//! a micro-batch into tiles of examples, unless [`Program::has_batch_norm`] is set.

use std::sync::Arc;

use crate::graph::{BatchNormParameters, Function, RowPairs};
use crate::tensor::Tensor;

#[derive(Clone, Debug)]
pub struct Program {
    pub buffers: Vec<BufferSpec>,
    /// Only training uses the buffers from this index on.
    pub forward_buffer_count: usize,
    /// The constants of [`Kernel::Scatter`] and [`Kernel::Gather`].
    pub index_lists: Vec<Arc<[u32]>>,
    pub input_shape: InputShape,
    /// The engine writes each tile's [`Op::Inputs`](crate::graph::Op::Inputs) here.
    pub inputs: Tensor,
    /// For each label.
    pub logits: Vec<Tensor>,
    /// Runs whenever the weights change, and computes what depends on them alone.
    pub on_load: Vec<Instruction>,
    /// Runs for each tile of a prediction.
    pub inference: Vec<Instruction>,
    pub training: TrainingProgram,
    pub dropout_unit_count: usize,
    /// Whether the examples of a training micro-batch affect each other.
    pub has_batch_norm: bool,
}

impl Program {
    /// The index of the one buffer of [`BufferKind::Weights`].
    pub const WEIGHTS_INDEX: usize = 0;
    /// The index of the one buffer of [`BufferKind::WeightGradients`].
    pub const WEIGHT_GRADIENTS_INDEX: usize = 1;
}

#[derive(Clone, Copy, Debug)]
pub struct InputShape {
    pub field_count: usize,
    /// The parameters in a table row: the first-order weight, then the embedding.
    pub row_width: usize,
    pub value_count: usize,
}

/// The gradient of one micro-batch. The members are in the order in which an engine uses them.
#[derive(Clone, Debug)]
pub struct TrainingProgram {
    /// Runs once, before the first tile.
    pub prologue: Vec<Instruction>,
    /// Runs for each tile.
    pub forward: Vec<Instruction>,
    /// For each label. The engine adds the derivative of the loss to these.
    pub logit_gradients: Vec<Tensor>,
    /// Runs for each tile.
    pub backward: Vec<Instruction>,
    /// Shaped like [`Program::inputs`]. The engine adds these to the gradients of the table rows.
    pub input_gradients: Tensor,
    /// Runs once, after the last tile: the backward pass of [`Program::on_load`].
    pub epilogue: Vec<Instruction>,
}

#[derive(Clone, Copy, Debug)]
pub struct BufferSpec {
    pub kind: BufferKind,
    /// In floats, for one example if the buffer is per example.
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferKind {
    /// The flat vector of dense parameters.
    Weights,
    /// The result of a micro-batch, shaped like the weights.
    WeightGradients,
    /// Written by [`Program::on_load`], and shared by all threads.
    Derived,
    /// Private to one call. No instruction reads what an earlier call left in it.
    Scratch { is_per_example: bool },
}

impl BufferSpec {
    pub fn count_floats(self, example_count: usize) -> usize {
        self.len * if self.kind == (BufferKind::Scratch { is_per_example: true }) { example_count } else { 1 }
    }
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub kernel: Kernel,
    pub output: Tensor,
    pub mode: WriteMode,
}

/// How a kernel's result is combined with what the output holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteMode {
    Assign,
    Add,
    /// Only for [`Kernel::Map`].
    Max,
}

/// Tensors are contiguous, except in [`Kernel::Map`].
#[derive(Clone, Debug)]
pub enum Kernel {
    /// Always assigns.
    Fill(f32),
    /// The inputs and the output have one shape. The output is reduced along each axis where its stride is 0, and
    /// over the examples if only the inputs are per example. Those axes come last.
    Map { function: Function, inputs: Vec<Tensor> },
    /// With `allows_low_precision`, the engine may round the operands to the job's precision.
    MatMul { left: MatrixOperand, right: MatrixOperand, allows_low_precision: bool },
    /// In place: adds `bias[row]` to each row, and then applies ReLU.
    BiasRelu { bias: Option<Tensor>, has_relu: bool },
    /// In place: zeroes a gradient where the ReLU's `activations` are not positive.
    ReluGradient { activations: Tensor },
    /// Multiplies by the dropout mask. It is its own gradient.
    Dropout { input: Tensor, rate: f64, first_unit_index: usize },
    /// Always adds: `output[indices[k]] += input[k]`.
    Scatter { input: Tensor, index_list_index: usize },
    /// Always adds: `output[k] += input[indices[k]]`.
    Gather { input: Tensor, index_list_index: usize },
    /// Always assigns: `weight · products`.
    PairMatMul { weight: Tensor, pairs: RowPairs },
    /// Always adds: `gradient · productsᵀ`.
    PairWeightGradient { gradient: Tensor, pairs: RowPairs },
    /// Always adds: takes `weightᵀ · gradient` back to both operands of the products. The output is the gradient of
    /// the right operand.
    PairOperandGradient { gradient: Tensor, weight: Tensor, pairs: RowPairs, left_gradient: Tensor },
    /// Always assigns. In training, a micro-batch of two or more examples uses its own statistics.
    BatchNormRelu { input: Tensor, parameters: BatchNormParameters, is_training: bool },
    /// Always adds, to the input's and the parameters' gradients. `gradient` is that of the ReLU's input.
    BatchNormGradient {
        gradient: Tensor,
        input: Tensor,
        parameters: Box<BatchNormParameters>,
        parameter_gradients: Box<BatchNormParameters>,
    },
}

/// A tensor as the matrix `[its first axis, its other axes and the examples]`, or the transpose of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixOperand {
    pub tensor: Tensor,
    pub is_transposed: bool,
}
