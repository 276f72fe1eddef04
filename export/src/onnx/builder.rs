//! Adds nodes and constants to an ONNX graph.

use std::collections::BTreeMap;

use bytemuck::cast_slice;

use super::proto::{self, Attribute, CellShape, FLOAT, INT64, NodeProto, TensorProto};
use super::stream::MessageStream;
use crate::model::NamedTensor;

pub const ML_DOMAIN: &str = "ai.onnx.ml";
/// A protocol buffer holds less than 2 GiB. This leaves room for the tensors' names and shapes.
pub const MAX_FILE_SIZE: usize = 2_000_000_000;

/// A value in the graph.
#[derive(Clone, Copy)]
pub struct ValueId(usize);

#[derive(Default)]
pub struct OnnxBuilder<'a> {
    pub graph: proto::GraphProto,
    /// The model's own tensors. They get their data last, when it is known whether they fit in the file.
    pub weights: Vec<(TensorProto, MessageStream<'a>)>,
    /// By node index, the encoded attributes that are too large for `graph`.
    pub streamed_attributes: BTreeMap<usize, MessageStream<'a>>,
    names: Vec<String>,
    /// The prefix of every name except those of the inputs and the outputs.
    prefix: String,
}

impl<'a> OnnxBuilder<'a> {
    /// No generated name equals one of `columns`.
    pub fn new(columns: &[&str]) -> Self {
        let mut prefix = String::from("/");
        while columns.iter().any(|column| column.starts_with(&prefix)) {
            prefix.push('/');
        }
        Self { prefix, ..Self::default() }
    }

    fn register_name(&mut self, name: String) -> (ValueId, String) {
        self.names.push(name.clone());
        (ValueId(self.names.len() - 1), name)
    }

    fn create_unique_name(&mut self, stem: &str) -> (ValueId, String) {
        self.register_name(format!("{}{stem}_{}", self.prefix, self.names.len()))
    }

    pub fn add_input(&mut self, name: &str, data_type: i32, shape: CellShape) -> ValueId {
        self.graph.input.push(proto::ValueInfo::from_column(name, data_type, shape));
        self.register_name(name.into()).0
    }

    /// Makes the value of the node that was added last an output of the graph.
    pub fn name_last_node(&mut self, name: &str) {
        self.graph.node.last_mut().expect("the graph has a node").output = name.into();
        self.graph.output.push(proto::ValueInfo::from_column(name, FLOAT, CellShape::Scalar));
    }

    pub fn add_op_with_attributes(
        &mut self,
        op: &str,
        inputs: &[ValueId],
        attribute: Vec<Attribute>,
    ) -> ValueId {
        let input = inputs.iter().map(|id| self.names[id.0].clone()).collect();
        let domain = if op == "LabelEncoder" { ML_DOMAIN } else { "" }.into();
        let (id, output) = self.create_unique_name(op);
        self.graph.node.push(NodeProto { input, output, op_type: op.into(), attribute, domain });
        id
    }

    /// `attributes` has the encoded `attribute` fields of the node.
    pub fn add_op_with_streamed_attributes(
        &mut self,
        op: &str,
        inputs: &[ValueId],
        attributes: MessageStream<'a>,
    ) -> ValueId {
        self.streamed_attributes.insert(self.graph.node.len(), attributes);
        self.add_op(op, inputs)
    }

    pub fn add_op(&mut self, op: &str, inputs: &[ValueId]) -> ValueId {
        self.add_op_with_attributes(op, inputs, Vec::new())
    }

    fn add_constant(&mut self, data_type: i32, dims: Vec<i64>, bytes: &[u8]) -> ValueId {
        let (id, name) = self.create_unique_name("constant");
        self.graph.initializer.push(TensorProto {
            dims,
            data_type,
            name,
            raw_data: bytes.into(),
            ..TensorProto::default()
        });
        id
    }

    pub fn add_floats(&mut self, values: &[f32]) -> ValueId {
        self.add_constant(FLOAT, vec![values.len() as i64], cast_slice(values))
    }

    pub fn add_integers(&mut self, values: &[i64]) -> ValueId {
        self.add_constant(INT64, vec![values.len() as i64], cast_slice(values))
    }

    pub fn add_weight(&mut self, NamedTensor { name, shape, segments }: NamedTensor<'a>) -> ValueId {
        let (id, name) = self.register_name(format!("{}{name}", self.prefix));
        let dims = shape.iter().map(|&size| size as i64).collect();
        self.weights.push((
            TensorProto { dims, data_type: FLOAT, name, ..TensorProto::default() },
            MessageStream::from_slices(&segments),
        ));
        id
    }

    /// `op(x, constant)`, element by element.
    pub fn apply_float(&mut self, op: &str, x: ValueId, constant: f32) -> ValueId {
        let constant = self.add_floats(&[constant]);
        self.add_op(op, &[x, constant])
    }

    pub fn cast_value(&mut self, x: ValueId, data_type: i32) -> ValueId {
        self.add_op_with_attributes("Cast", &[x], vec![Attribute::from_int("to", data_type.into())])
    }

    pub fn clamp_value(&mut self, x: ValueId, min: f32, max: f32) -> ValueId {
        let raised = self.apply_float("Max", x, min);
        self.apply_float("Min", raised, max)
    }

    /// `op(x, integers)`: a shape, axes, indices or an operand.
    pub fn apply_integers(&mut self, op: &str, x: ValueId, integers: &[i64]) -> ValueId {
        let integers = self.add_integers(integers);
        self.add_op(op, &[x, integers])
    }

    /// To `shape` and one more axis, which takes the remaining elements.
    pub fn reshape_value(&mut self, x: ValueId, shape: &[usize]) -> ValueId {
        self.apply_integers("Reshape", x, &Vec::from_iter(shape.iter().map(|&len| len as i64).chain([-1])))
    }

    pub fn gather_rows(&mut self, x: ValueId, row_indices: impl IntoIterator<Item = usize>) -> ValueId {
        self.apply_integers(
            "Gather",
            x,
            &row_indices.into_iter().map(|index| index as i64).collect::<Vec<_>>(),
        )
    }

    pub fn concat_values(&mut self, parts: &[ValueId], axis: i64) -> ValueId {
        self.add_op_with_attributes("Concat", parts, vec![Attribute::from_int("axis", axis)])
    }
}
