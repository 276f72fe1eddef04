//! The model's own graph, operation by operation. A runtime computes the CIN's fold once, as it loads the file.
//!
//! Every ONNX value has the shape of its tensor and one more axis: the examples, or 1 if it is not per example.

use ferrofm_models::graph::{
    BatchNormParameters, Function, LinearInput, NORM_EPSILON, Node, Op, Reduction, RowPairs,
};
use ferrofm_models::{Graph, Tensor};

use super::builder::{OnnxBuilder, ValueId};
use super::proto::Attribute;
use crate::model::TrainedModel;

struct GraphTranslator<'a, 'b> {
    onnx: &'b mut OnnxBuilder<'a>,
    model: &'a TrainedModel<'a>,
    /// The model's graph, or that of one of its history scorers.
    graph: &'a Graph,
    /// By node.
    values: Vec<ValueId>,
}

/// Returns each output of `graph`, `[1, n]`, given the value of [`Op::Inputs`].
pub fn add_network<'a>(
    onnx: &mut OnnxBuilder<'a>,
    model: &'a TrainedModel,
    graph: &'a Graph,
    inputs: ValueId,
) -> Vec<ValueId> {
    let mut translator = GraphTranslator { onnx, model, graph, values: vec![inputs] };
    for node in &graph.nodes[1..] {
        let value = translator.translate_node(node);
        translator.values.push(value);
    }
    graph.outputs.iter().map(|output| translator.get_value(output.logits.to_flat())).collect()
}

impl GraphTranslator<'_, '_> {
    /// Resolves a view of a node's output.
    fn get_value(&mut self, tensor: Tensor) -> ValueId {
        let (mut value, node_output) =
            (self.values[tensor.buffer_index], self.graph.nodes[tensor.buffer_index].output);
        if tensor == node_output {
            return value;
        }
        if !tensor.is_contiguous() {
            let flat = self.onnx.reshape_value(value, &[node_output.len()]);
            value = self.onnx.gather_rows(flat, tensor.list_offsets());
        } else if tensor.len() < node_output.len() {
            let flat = self.onnx.reshape_value(value, &[node_output.len()]);
            let [start, end] = [tensor.offset, tensor.offset + tensor.len()]
                .map(|index| self.onnx.add_integers(&[index as i64]));
            value = self.onnx.add_op("Slice", &[flat, start, end]);
        }
        self.onnx.reshape_value(value, &tensor.get_shape())
    }

    /// A contiguous tensor as `[its first axis, its other axes and the examples]`.
    fn get_matrix(&mut self, tensor: Tensor) -> ValueId {
        let value = self.get_value(tensor);
        if tensor.axes().len() == 1 { value } else { self.onnx.reshape_value(value, &[tensor.count_rows()]) }
    }

    /// `op(value, operand)`
    fn apply_operand(&mut self, value: ValueId, op: &str, operand: Tensor) -> ValueId {
        let operand = self.get_value(operand);
        self.onnx.add_op(op, &[value, operand])
    }

    fn translate_node(&mut self, &Node { ref op, output }: &Node) -> ValueId {
        match *op {
            Op::Inputs => unreachable!("the inputs are the first node"),
            Op::Parameter(ref name) => {
                let parameter =
                    self.model.graph.layout.find_parameter(name).expect("the layout has every parameter");
                let value = self.onnx.add_weight(self.model.get_parameter(parameter));
                self.onnx.reshape_value(value, &parameter.shape)
            }
            Op::Ones => {
                let row = self.onnx.gather_rows(self.values[0], [0]);
                let (one, row_shape) = (self.onnx.add_floats(&[1.0]), self.onnx.add_op("Shape", &[row]));
                let shape = self.onnx.apply_integers("Mul", row_shape, &[output.len() as i64, 1]);
                let ones = self.onnx.add_op("Expand", &[one, shape]);
                self.onnx.reshape_value(ones, &output.get_shape())
            }
            Op::Map { function, ref inputs, reduction } => {
                let inputs = Vec::from_iter(inputs.iter().map(|&input| self.get_value(input)));
                let value = self.translate_function(function, &inputs);
                match reduction {
                    None => value,
                    Some((Reduction::Sum, axis)) => {
                        self.onnx.apply_integers("ReduceSum", value, &[axis as i64])
                    }
                    Some((Reduction::Max, axis)) => self.onnx.add_op_with_attributes(
                        "ReduceMax",
                        &[value],
                        vec![Attribute::from_ints("axes", vec![axis as i64])],
                    ),
                }
            }
            Op::Sum(ref terms) => {
                let terms = Vec::from_iter(terms.iter().map(|&(scale, term)| {
                    let term = self.get_value(term);
                    self.translate_function(Function::Scale(scale), &[term])
                }));
                self.onnx.add_op("Sum", &terms)
            }
            Op::Concat(ref parts) => {
                let parts = Vec::from_iter(parts.iter().map(|&part| self.get_value(part)));
                self.onnx.concat_values(&parts, 0)
            }
            Op::Scatter(ref parts) => {
                let shape = self.onnx.add_integers(&[output.len() as i64]);
                let mut sums = self.onnx.add_op("ConstantOfShape", &[shape]);
                for part in parts {
                    let source = self.get_value(part.source);
                    let source = self.onnx.reshape_value(source, &[]);
                    let indices =
                        self.onnx.add_integers(&Vec::from_iter(part.indices.iter().copied().map(i64::from)));
                    let attributes = vec![Attribute::from_string("reduction", "add")];
                    sums = self.onnx.add_op_with_attributes(
                        "ScatterElements",
                        &[sums, indices, source],
                        attributes,
                    );
                }
                self.onnx.reshape_value(sums, &output.get_shape())
            }
            Op::Linear { weight, input, bias, has_relu } => {
                let input = match input {
                    LinearInput::Tensor(input) => self.get_matrix(input),
                    LinearInput::Products(pairs) => self.translate_products(pairs),
                };
                let weight = self.get_matrix(weight);
                let product = self.onnx.add_op("MatMul", &[weight, input]);
                let sum = bias.map_or(product, |bias| self.apply_operand(product, "Add", bias.to_flat()));
                let value = if has_relu { self.onnx.add_op("Relu", &[sum]) } else { sum };
                if output.axes().len() == 1 {
                    value
                } else {
                    self.onnx.reshape_value(value, &output.get_shape())
                }
            }
            Op::Dropout { input, .. } => self.get_value(input),
            Op::BatchNormRelu {
                input,
                parameters: BatchNormParameters { weight, bias, running_mean, running_variance },
            } => {
                let (input, variance) = (self.get_value(input), self.get_value(running_variance));
                let variance = self.onnx.apply_float("Add", variance, NORM_EPSILON);
                let quotient =
                    [self.apply_operand(input, "Sub", running_mean), self.onnx.add_op("Sqrt", &[variance])];
                let standardized = self.onnx.add_op("Div", &quotient);
                let scaled = self.apply_operand(standardized, "Mul", weight);
                let shifted = self.apply_operand(scaled, "Add", bias);
                self.onnx.add_op("Relu", &[shifted])
            }
        }
    }

    fn translate_function(&mut self, function: Function, inputs: &[ValueId]) -> ValueId {
        match function {
            Function::IDENTITY => inputs[0],
            Function::Scale(constant) => self.onnx.apply_float("Mul", inputs[0], constant),
            Function::Offset(constant) => self.onnx.apply_float("Add", inputs[0], constant),
            Function::Relu => self.onnx.add_op("Relu", inputs),
            Function::Sigmoid => self.onnx.add_op("Sigmoid", inputs),
            Function::Exp => self.onnx.add_op("Exp", inputs),
            Function::Reciprocal => self.onnx.add_op("Reciprocal", inputs),
            Function::Rsqrt => {
                let root = self.onnx.add_op("Sqrt", inputs);
                self.onnx.add_op("Reciprocal", &[root])
            }
            Function::Add => self.onnx.add_op("Add", inputs),
            Function::Subtract => self.onnx.add_op("Sub", inputs),
            Function::Multiply => self.onnx.add_op("Mul", inputs),
        }
    }

    fn translate_products(&mut self, pairs: RowPairs) -> ValueId {
        let ([left, right], (left_rows, right_rows)): (_, (Vec<_>, Vec<_>)) =
            (pairs.get_operands(), pairs.iter_row_indices().unzip());
        let operands = [(left, left_rows), (right, right_rows)].map(|(operand, row_indices)| {
            let operand = self.get_matrix(operand);
            self.onnx.gather_rows(operand, row_indices)
        });
        self.onnx.add_op("Mul", &operands)
    }
}
