//! The part of ONNX's wire format that an export needs. The tags are those of onnx.proto.

use prost::Message;

use super::stream::MessageStream;

pub const FLOAT: i32 = 1;
pub const INT64: i32 = 7;
pub const STRING: i32 = 8;
pub const DOUBLE: i32 = 11;

// The tags of the fields that may be too large for memory, and are encoded as streams.
pub const MODEL_GRAPH_TAG: u32 = 7;
pub const GRAPH_NODE_TAG: u32 = 1;
pub const GRAPH_INITIALIZER_TAG: u32 = 5;
pub const NODE_ATTRIBUTE_TAG: u32 = 5;
pub const ATTRIBUTE_INTS_TAG: u32 = 8;
pub const ATTRIBUTE_STRINGS_TAG: u32 = 9;
pub const TENSOR_RAW_DATA_TAG: u32 = 9;

pub const INTS_ATTRIBUTE_KIND: i32 = 7;
pub const STRINGS_ATTRIBUTE_KIND: i32 = 8;

#[derive(Message)]
pub struct ModelProto {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(string, tag = "2")]
    pub producer_name: String,
    #[prost(string, tag = "3")]
    pub producer_version: String,
    #[prost(message, optional, tag = "7")]
    pub graph: Option<GraphProto>,
    #[prost(message, repeated, tag = "8")]
    pub opset_import: Vec<OperatorSet>,
    #[prost(message, repeated, tag = "14")]
    pub metadata_props: Vec<Entry>,
}

#[derive(Message)]
pub struct OperatorSet {
    #[prost(string, required, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Message)]
pub struct GraphProto {
    #[prost(message, repeated, tag = "1")]
    pub node: Vec<NodeProto>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "5")]
    pub initializer: Vec<TensorProto>,
    #[prost(message, repeated, tag = "11")]
    pub input: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    pub output: Vec<ValueInfo>,
}

#[derive(Message)]
pub struct NodeProto {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, tag = "2")]
    pub output: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attribute: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub domain: String,
}

#[derive(Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, optional, tag = "3")]
    i: Option<i64>,
    #[prost(string, optional, tag = "4")]
    s: Option<String>,
    #[prost(int64, repeated, tag = "8")]
    ints: Vec<i64>,
    #[prost(string, repeated, tag = "9")]
    strings: Vec<String>,
    #[prost(int32, tag = "20")]
    kind: i32,
}

impl Attribute {
    pub fn from_int(name: &str, value: i64) -> Self {
        Self { name: name.into(), kind: 2, i: Some(value), ..Self::default() }
    }

    pub fn from_string(name: &str, value: &str) -> Self {
        Self { name: name.into(), kind: 3, s: Some(value.into()), ..Self::default() }
    }

    pub fn from_ints(name: &str, ints: Vec<i64>) -> Self {
        Self { name: name.into(), kind: INTS_ATTRIBUTE_KIND, ints, ..Self::default() }
    }

    /// Encodes an attribute of `kind` whose list is the encoded field `elements`.
    pub fn encode_list<'a>(name: &str, kind: i32, elements: MessageStream<'a>) -> MessageStream<'a> {
        let mut stream = MessageStream::from_message(&Self { name: name.into(), ..Self::default() });
        stream.append_stream(elements);
        stream.append_message(&Self { kind, ..Self::default() });
        stream
    }
}

#[derive(Message)]
pub struct TensorProto {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes, tag = "9")]
    pub raw_data: Vec<u8>,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Entry>,
    /// `data_location`, an enum of two values.
    #[prost(bool, tag = "14")]
    pub is_external: bool,
}

#[derive(Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    kind: TypeProto,
}

/// The shape of one example's part of a column.
#[derive(Clone, Copy, PartialEq)]
pub enum CellShape {
    Scalar,
    /// Of any length, which is the same within a batch.
    List,
    Vector(usize),
}

impl ValueInfo {
    /// A tensor of shape `[batch]`.
    pub fn from_column(name: &str, elem_type: i32, cell_shape: CellShape) -> Self {
        let create_variable = |name| Dimension { dim_value: None, dim_param: Some(name) };
        let cell_dimension = match cell_shape {
            CellShape::Scalar => None,
            CellShape::List => Some(create_variable(format!("{name}_length"))),
            CellShape::Vector(len) => Some(Dimension { dim_value: Some(len as i64), dim_param: None }),
        };
        let shape =
            Shape { dim: [create_variable("batch".into())].into_iter().chain(cell_dimension).collect() };
        Self { name: name.into(), kind: TypeProto { tensor_type: TensorType { elem_type, shape } } }
    }
}

#[derive(Message)]
struct TypeProto {
    #[prost(message, required, tag = "1")]
    tensor_type: TensorType,
}

#[derive(Message)]
struct TensorType {
    #[prost(int32, tag = "1")]
    elem_type: i32,
    #[prost(message, required, tag = "2")]
    shape: Shape,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    dim: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(int64, optional, tag = "1")]
    dim_value: Option<i64>,
    #[prost(string, optional, tag = "2")]
    dim_param: Option<String>,
}
