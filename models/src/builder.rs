//! Adds parameters and operations to a graph, and infers their shapes.
//!
//! A shape mismatch is a bug in a block, and panics. What a user's configuration can cause is an error.

use anyhow::{Result, ensure};
use ferrofm_core::{FeatureKind, InputSpec};

use crate::graph::{
    Function, Graph, HistoryScorer, LinearInput, Node, Op, Output, Reduction, ScatterIndices,
};
use crate::layout::{ALIGNMENT, Initializer, Parameter, ParameterKind, ParameterLayout};
use crate::tensor::{Tensor, get_broadcast_shape};

const MAX_DENSE_LEN: usize = 1 << 28;

pub struct GraphBuilder {
    /// `[fields, D]`, per example.
    pub embeddings: Tensor,
    /// `[values]`, per example.
    pub values: Tensor,
    /// `[fields]`, per example.
    pub first_order_weights: Tensor,
    input_spec: InputSpec,
    nodes: Vec<Node>,
    parameters: Vec<Parameter>,
    dense_len: usize,
    dropout_unit_count: usize,
    history_scorers: Vec<HistoryScorer>,
}

impl GraphBuilder {
    pub fn new(input_spec: &InputSpec) -> Result<Self> {
        let embedding_dim = input_spec.tables.first().map_or(0, |table| table.embedding_dim);
        for table in &input_spec.tables {
            ensure!(
                table.embedding_dim == embedding_dim,
                "the fields of a model need one embedding dimension, but table `{}` has {} and table `{}` has {embedding_dim}",
                table.name,
                table.embedding_dim,
                input_spec.tables[0].name
            );
        }
        let field_count = input_spec.count_fields();
        let values_start = field_count * embedding_dim;
        let values_end = values_start + input_spec.count_values();
        let inputs = Tensor::new(0, &[values_end + field_count], true);
        Ok(Self {
            embeddings: inputs.slice_rows(0..values_start).with_shape(&[field_count, embedding_dim]),
            values: inputs.slice_rows(values_start..values_end),
            first_order_weights: inputs.slice_rows(values_end..inputs.len()),
            input_spec: input_spec.clone(),
            nodes: vec![Node { op: Op::Inputs, output: inputs }],
            parameters: Vec::new(),
            dense_len: 0,
            dropout_unit_count: 0,
            history_scorers: Vec::new(),
        })
    }

    /// `logits` has a `[1]` tensor for each label of the input specification.
    pub fn into_graph(self, logits: &[Tensor]) -> Result<Graph> {
        let labels = &self.input_spec.labels;
        ensure!(
            logits.len() == labels.len(),
            "the model has {} outputs, but there are {} labels",
            logits.len(),
            labels.len()
        );
        assert!(
            logits.iter().all(|logits| logits.is_per_example && logits.len() == 1),
            "{logits:?} are not logits"
        );
        Ok(Graph {
            outputs: labels
                .iter()
                .zip(logits)
                .map(|(label, &logits)| Output { label: label.clone(), logits })
                .collect(),
            input_spec: self.input_spec,
            layout: ParameterLayout::new(self.parameters),
            nodes: self.nodes,
            dropout_unit_count: self.dropout_unit_count,
            history_scorers: self.history_scorers,
        })
    }

    pub fn count_fields(&self) -> usize {
        self.embeddings.count_rows()
    }

    pub fn count_labels(&self) -> usize {
        self.input_spec.labels.len()
    }

    /// Pools every history by attention. `build_score` builds a [`HistoryScorer`]'s output. The names of its parameters
    /// start with its second argument, which makes them adjacent in the model's layout.
    pub fn add_history_scorers(
        &mut self,
        build_score: impl Fn(&mut Self, &str) -> Result<Tensor>,
    ) -> Result<()> {
        let spec = &self.input_spec;
        for (field_index, (feature, table_index)) in spec.iter_fields().enumerate() {
            let FeatureKind::History { candidate_index, .. } = feature.kind else { continue };
            let mut entry_spec = InputSpec::new("score");
            entry_spec.tables.push(spec.tables[table_index].clone());
            entry_spec.add_feature("candidate", FeatureKind::Id { table_index: 0 });
            entry_spec.add_feature("entry", FeatureKind::Id { table_index: 0 });
            entry_spec.add_feature("recency", FeatureKind::Number);
            let mut scorer = Self::new(&entry_spec)?;
            let score = build_score(&mut scorer, &format!("history.{}", self.history_scorers.len()))?;
            self.dense_len += scorer.dense_len;
            self.parameters.extend_from_slice(&scorer.parameters);
            let earlier_features = spec.features[..candidate_index].iter();
            self.history_scorers.push(HistoryScorer {
                field_index,
                candidate_field_index: earlier_features
                    .filter_map(|other| other.kind.get_table_index())
                    .count(),
                graph: scorer.into_graph(&[score])?,
            });
        }
        Ok(())
    }

    pub(crate) fn add_node(&mut self, op: Op, shape: &[usize], is_per_example: bool) -> Tensor {
        let output = Tensor::new(self.nodes.len(), shape, is_per_example);
        self.nodes.push(Node { op, output });
        output
    }

    /// Declares a parameter. Fails as soon as the model passes the size limit, before anything large is allocated.
    pub fn add_parameter(
        &mut self,
        name: &str,
        shape: &[usize],
        kind: ParameterKind,
        initializer: Initializer,
    ) -> Result<Tensor> {
        let len = shape.iter().product::<usize>();
        assert!(
            len > 0 && self.parameters.iter().all(|other| other.name != name),
            "{name} is empty or declared twice"
        );
        self.dense_len += len.next_multiple_of(ALIGNMENT);
        ensure!(
            self.dense_len <= MAX_DENSE_LEN,
            "with {} fields the model has at least {} dense parameters, and the limit is {MAX_DENSE_LEN}: \
             lower model.width or the layers' sizes",
            self.count_fields(),
            self.dense_len
        );
        self.parameters.push(Parameter {
            name: name.into(),
            shape: shape.into(),
            range: 0..len,
            kind,
            initializer,
        });
        Ok(self.add_node(Op::Parameter(name.into()), shape, false))
    }

    /// Declares `LAYER.weight`, with PyTorch's initial values.
    pub fn add_weight(&mut self, layer: &str, shape: &[usize]) -> Result<Tensor> {
        self.add_parameter(&format!("{layer}.weight"), shape, ParameterKind::Weight, Initializer::Uniform)
    }

    /// Declares `LAYER.bias`, initially zero.
    pub fn add_bias(&mut self, layer: &str, len: usize) -> Result<Tensor> {
        self.add_parameter(&format!("{layer}.bias"), &[len], ParameterKind::Bias, Initializer::Constant(0.0))
    }

    /// A per-example tensor of ones.
    pub fn add_ones(&mut self, shape: &[usize]) -> Tensor {
        self.add_node(Op::Ones, shape, true)
    }

    /// Applies `function` element by element. The inputs have equal ranks, and axes of length 1 are broadcast.
    pub fn apply_function(&mut self, function: Function, inputs: &[Tensor]) -> Tensor {
        self.add_map(function, inputs, None)
    }

    /// Sums along `axis`, which keeps length 1.
    pub fn sum_axis(&mut self, input: Tensor, axis: usize) -> Tensor {
        self.add_map(Function::IDENTITY, &[input], Some((Reduction::Sum, axis)))
    }

    /// Sums `left · right` along `axis`, which keeps length 1. The products are not stored.
    pub fn sum_products(&mut self, left: Tensor, right: Tensor, axis: usize) -> Tensor {
        self.add_map(Function::Multiply, &[left, right], Some((Reduction::Sum, axis)))
    }

    /// PyTorch's `bmm`, for each example: `[batch, i, k]` times `[batch, k, j]` is `[batch, i, j]`.
    pub fn multiply_batched_matrices(&mut self, left: Tensor, right: Tensor) -> Tensor {
        let product =
            self.sum_products(left.insert_axis(2), right.permute_axes(&[0, 2, 1]).insert_axis(1), 3);
        product.with_shape(&product.get_shape()[..3])
    }

    pub(crate) fn add_map(
        &mut self,
        function: Function,
        inputs: &[Tensor],
        reduction: Option<(Reduction, usize)>,
    ) -> Tensor {
        let is_binary = matches!(function, Function::Add | Function::Subtract | Function::Multiply);
        assert_eq!(inputs.len(), 1 + usize::from(is_binary), "the number of inputs of {function:?}");
        let mut shape = get_broadcast_shape(inputs);
        if let Some((_, axis)) = reduction {
            shape[axis] = 1;
        }
        let is_per_example = inputs.iter().any(|input| input.is_per_example);
        self.add_node(Op::Map { function, inputs: inputs.into(), reduction }, &shape, is_per_example)
    }

    pub fn sum_terms(&mut self, terms: &[Tensor]) -> Tensor {
        match *terms {
            [only_term] => only_term,
            _ => self.sum_scaled_terms(&Vec::from_iter(terms.iter().map(|&term| (1.0, term)))),
        }
    }

    /// The terms have one shape, and are all per example or all not.
    pub fn sum_scaled_terms(&mut self, terms: &[(f32, Tensor)]) -> Tensor {
        let first = terms[0].1;
        self.add_node(Op::Sum(terms.into()), &first.get_shape(), first.is_per_example)
    }

    /// Joins `parts` along their first axis. It copies nothing if they are already adjacent in one buffer.
    pub fn concat_rows(&mut self, parts: &[Tensor]) -> Tensor {
        let first = parts[0];
        let mut shape = first.get_shape();
        shape[0] = parts.iter().map(|part| part.count_rows()).sum();
        let is_adjacent = |[above, below]: &[Tensor; 2]| {
            above.buffer_index == below.buffer_index && above.offset + above.len() == below.offset
        };
        if parts.iter().all(|part| part.is_contiguous()) && parts.array_windows().all(is_adjacent) {
            let mut joined = Tensor::new(first.buffer_index, &shape, first.is_per_example);
            joined.offset = first.offset;
            return joined;
        }
        let parts = parts.iter().copied().filter(|part| !part.is_empty()).collect();
        self.add_node(Op::Concat(parts), &shape, first.is_per_example)
    }

    /// Copies `input` if it is a permuted view.
    pub fn make_contiguous(&mut self, input: Tensor) -> Tensor {
        if input.is_contiguous() { input } else { self.apply_function(Function::IDENTITY, &[input]) }
    }

    pub(crate) fn scatter_weights(&mut self, parts: Vec<ScatterIndices>, shape: &[usize]) -> Tensor {
        self.add_node(Op::Scatter(parts), shape, false)
    }

    /// `weight · input + bias` over the input's first axis, and optionally ReLU. The weight is not per example.
    pub fn apply_weight(
        &mut self,
        weight: Tensor,
        mut input: LinearInput,
        bias: Option<Tensor>,
        has_relu: bool,
    ) -> Tensor {
        let (depth, operand) = match &mut input {
            LinearInput::Tensor(input) => {
                *input = self.make_contiguous(*input);
                (input.count_rows(), *input)
            }
            LinearInput::Products(pairs) => (pairs.count_pairs(), pairs.get_operands()[0]),
        };
        assert!(
            !weight.is_per_example && weight.len() == weight.count_rows() * depth,
            "cannot multiply {weight:?} by {input:?}"
        );
        let (weight, mut shape) = (self.make_contiguous(weight), operand.get_shape());
        shape[0] = weight.count_rows();
        self.add_node(Op::Linear { weight, input, bias, has_relu }, &shape, operand.is_per_example)
    }

    pub fn multiply_matrices(&mut self, weight: Tensor, input: Tensor) -> Tensor {
        self.apply_weight(weight, LinearInput::Tensor(input), None, false)
    }

    /// Drops each element of a per-example tensor with probability `rate`, in training only.
    pub fn apply_dropout(&mut self, input: Tensor, rate: f64) -> Tensor {
        if rate == 0.0 {
            return input;
        }
        let (input, first_unit_index) = (self.make_contiguous(input), self.dropout_unit_count);
        self.dropout_unit_count += input.len();
        self.add_node(Op::Dropout { input, rate, first_unit_index }, &input.get_shape(), true)
    }
}
