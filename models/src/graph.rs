//! A model's forward pass as a list of operations on [`Tensor`]s.

use std::ops::Range;
use std::sync::Arc;

use ferrofm_core::InputSpec;

use crate::layout::ParameterLayout;
use crate::tensor::Tensor;

/// Added to the variance in batch norm and layer norm.
pub const NORM_EPSILON: f32 = 1e-5;

/// Nodes come after those that they read. The first is [`Op::Inputs`].
#[derive(Clone, Debug)]
pub struct Graph {
    pub input_spec: InputSpec,
    pub layout: ParameterLayout,
    pub nodes: Vec<Node>,
    /// One for each label of the input specification, in its order.
    pub outputs: Vec<Output>,
    /// The number of hidden units that have dropout.
    pub dropout_unit_count: usize,
    /// For the histories that are pooled by attention. Any other list is pooled by its mean.
    pub history_scorers: Vec<HistoryScorer>,
}

impl Graph {
    /// The number of parameters in a row of any of the tables.
    pub fn get_row_width(&self) -> usize {
        self.input_spec.tables.first().map_or(1, |table| table.get_row_width())
    }
}

/// Scores each entry of a history. The softmax of an example's scores weights the rows of its entries.
#[derive(Clone, Debug)]
pub struct HistoryScorer {
    /// The indices of the history and of its candidate among the fields.
    pub field_index: usize,
    pub candidate_field_index: usize,
    /// Its examples are the entries, and its one output is their score. Its two fields are the candidate and the entry.
    /// Its one value is the entry's recency: `1 / √k` for the `k`th newest.
    pub graph: Graph,
}

impl HistoryScorer {
    /// The part of the model's flat vector, which has `layout`, that is the scorer's own.
    pub fn get_dense_range(&self, layout: &ParameterLayout) -> Range<usize> {
        let first = layout.find_parameter(&self.graph.layout.parameters[0].name);
        let start = first.expect("the layout has the scorers' parameters").range.start;
        start..start + self.graph.layout.dense_len
    }
}

#[derive(Clone, Debug)]
pub struct Output {
    pub label: String,
    /// `[1]`, per example.
    pub logits: Tensor,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    /// Contiguous, and the whole of the node's buffer.
    pub output: Tensor,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// `[fields · D + values + fields]`: the embeddings, the numeric values, and the first-order weights.
    Inputs,
    /// The parameter of the layout that has this name.
    Parameter(String),
    Ones,
    /// An element-wise function of broadcast inputs, optionally reduced along an axis, which keeps length 1.
    /// With [`Function::Multiply`] and a sum, that is any inner product or batched matrix product.
    Map {
        function: Function,
        inputs: Vec<Tensor>,
        reduction: Option<(Reduction, usize)>,
    },
    /// The sum of tensors of one shape, each times a constant.
    Sum(Vec<(f32, Tensor)>),
    /// Joins tensors along their first axis.
    Concat(Vec<Tensor>),
    /// Rearranges weights. No element receives more than two, so the order of the additions cannot matter.
    Scatter(Vec<ScatterIndices>),
    /// `weight · input + bias` over the input's first axis, and optionally ReLU.
    Linear {
        weight: Tensor,
        input: LinearInput,
        bias: Option<Tensor>,
        has_relu: bool,
    },
    /// `first_unit_index` numbers the input's first element among all the units that have dropout.
    Dropout {
        input: Tensor,
        rate: f64,
        first_unit_index: usize,
    },
    /// Batch norm, then ReLU.
    BatchNormRelu {
        input: Tensor,
        parameters: BatchNormParameters,
    },
}

/// A function of one input `x`, or of two inputs `x` and `y`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    /// `constant · x`
    Scale(f32),
    /// `x + constant`
    Offset(f32),
    Relu,
    Sigmoid,
    /// As [`ferrofm_core::math::compute_exp`].
    Exp,
    /// `1 / x`
    Reciprocal,
    /// `1 / √x`
    Rsqrt,
    Add,
    Subtract,
    Multiply,
}

impl Function {
    pub const IDENTITY: Self = Self::Scale(1.0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    /// Passes no gradient back. It is for the shift in softmax, which does not change the result.
    Max,
}

/// Element `k` of `source` is added to element `indices[k]` of the output.
#[derive(Clone, Debug)]
pub struct ScatterIndices {
    pub source: Tensor,
    pub indices: Arc<[u32]>,
}

#[derive(Clone, Copy, Debug)]
pub enum LinearInput {
    Tensor(Tensor),
    /// Fused with the layer, because the products are too many to store.
    Products(RowPairs),
}

/// The element-wise products of pairs of rows.
#[derive(Clone, Copy, Debug)]
pub enum RowPairs {
    /// Every row of the first tensor with every row of the second.
    Outer(Tensor, Tensor),
    /// Each row with itself and with the next half of the rows, wrapping around: every unordered pair.
    Cyclic(Tensor),
}

impl RowPairs {
    pub fn get_operands(self) -> [Tensor; 2] {
        match self {
            Self::Outer(left, right) => [left, right],
            Self::Cyclic(both) => [both, both],
        }
    }

    pub fn count_pairs(self) -> usize {
        match self {
            Self::Outer(left, right) => left.count_rows() * right.count_rows(),
            Self::Cyclic(both) => Self::count_cyclic_pairs(both.count_rows()),
        }
    }

    pub(crate) fn count_cyclic_pairs(row_count: usize) -> usize {
        (row_count / 2 + 1) * row_count
    }

    /// For every pair in order, its row of each operand.
    pub fn iter_row_indices(self) -> impl Iterator<Item = (usize, usize)> {
        let row_count = self.get_operands()[1].count_rows();
        (0..self.count_pairs()).map(move |pair_index| {
            let (quotient, remainder) = (pair_index / row_count, pair_index % row_count);
            match self {
                Self::Outer(..) => (quotient, remainder),
                Self::Cyclic(_) => (remainder, (remainder + quotient) % row_count),
            }
        })
    }

    pub(crate) fn map_tensors(self, mut map_tensor: impl FnMut(Tensor) -> Tensor) -> Self {
        match self {
            Self::Outer(left, right) => Self::Outer(map_tensor(left), map_tensor(right)),
            Self::Cyclic(both) => Self::Cyclic(map_tensor(both)),
        }
    }
}

/// Each is `[units]`.
#[derive(Clone, Copy, Debug)]
pub struct BatchNormParameters {
    pub weight: Tensor,
    pub bias: Tensor,
    pub running_mean: Tensor,
    pub running_variance: Tensor,
}

impl BatchNormParameters {
    pub(crate) fn map_tensors(self, map_tensor: impl FnMut(Tensor) -> Tensor) -> Self {
        let [weight, bias, running_mean, running_variance] =
            [self.weight, self.bias, self.running_mean, self.running_variance].map(map_tensor);
        Self { weight, bias, running_mean, running_variance }
    }
}
