//! One ONNX graph from raw column values to the probability of each label.

mod builder;
mod columns;
mod lookup;
mod network;
mod proto;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::mem::take;
use std::path::Path;

use anyhow::{Result, ensure};
use ferrofm_config::MIN_PROBABILITY;
use prost::Message;

use crate::model::TrainedModel;
use builder::{MAX_FILE_SIZE, ML_DOMAIN, OnnxBuilder};
use proto::{Entry, GraphProto, ModelProto, NodeProto, OperatorSet};
use stream::MessageStream;

/// External tensors start at multiples of this, so that a runtime can map them on any system.
const ALIGNMENT: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct OnnxOptions {
    /// Categorical inputs are table ids, and the graph has no vocabularies.
    pub takes_ids: bool,
    /// The weights go to a second file even if they would fit in the first.
    pub has_external_data: bool,
}

/// The file beside the graph `name` that holds its weights, if they are external.
pub fn get_external_data_name(name: &str) -> String {
    format!("{name}.data")
}

/// Writes the file `name` in `directory`, and its external data if it has any.
pub fn write_onnx(model: &TrainedModel, options: &OnnxOptions, directory: &Path, name: &str) -> Result<()> {
    let schema = model.features.schema();
    let mut onnx = OnnxBuilder::new(&Vec::from_iter(schema.iter_input_names()));
    let inputs = columns::add_inputs(&mut onnx, model, options.takes_ids, directory)?;
    let inputs = lookup::add_lookups(&mut onnx, model, &inputs);
    let all_logits = network::add_network(&mut onnx, model, model.graph, inputs);
    for (logits, name) in all_logits.into_iter().zip(model.graph.input_spec.list_output_names()) {
        let logits = onnx.apply_integers("Squeeze", logits, &[0]);
        let probabilities = onnx.add_op("Sigmoid", &[logits]);
        onnx.clamp_value(probabilities, MIN_PROBABILITY, 1.0 - MIN_PROBABILITY);
        onnx.name_last_node(&name);
    }

    let OnnxBuilder { mut graph, weights, streamed_attributes, .. } = onnx;
    graph.name = "ferrofm".into();
    // These fields follow the weights.
    let signature = GraphProto {
        input: take(&mut graph.input),
        output: take(&mut graph.output),
        ..GraphProto::default()
    };
    let mut graph = encode_graph(graph, streamed_attributes);
    let graph_bytes = graph.byte_count + signature.encoded_len();
    ensure!(
        graph_bytes < MAX_FILE_SIZE,
        "even without its weights the graph passes ONNX's limit of 2 GB: try option `ids`"
    );

    let create_entry = |key: &str, value: &dyn ToString| Entry { key: key.into(), value: value.to_string() };
    let fits_in_file =
        graph_bytes + weights.iter().map(|(_, data)| data.byte_count).sum::<usize>() < MAX_FILE_SIZE;
    let location = get_external_data_name(name);
    let mut data_file = (options.has_external_data || !fits_in_file)
        .then(|| File::create(directory.join(&location)))
        .transpose()?;
    for (mut tensor, data) in weights {
        let mut raw_data = MessageStream::default();
        if let Some(file) = &mut data_file {
            let offset = file.stream_position()?.next_multiple_of(ALIGNMENT);
            tensor.is_external = true;
            tensor.external_data = vec![
                create_entry("location", &location),
                create_entry("offset", &offset),
                create_entry("length", &data.byte_count),
            ];
            file.seek(SeekFrom::Start(offset))?;
            data.write_to(file)?;
        } else {
            raw_data.append_field(proto::TENSOR_RAW_DATA_TAG, data);
        }
        let mut tensor = MessageStream::from_message(&tensor);
        tensor.append_stream(raw_data);
        graph.append_field(proto::GRAPH_INITIALIZER_TAG, tensor);
    }
    graph.append_message(&signature);

    let mut content = MessageStream::from_message(&ModelProto {
        ir_version: 8,
        producer_name: "ferrofm".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        ..ModelProto::default()
    });
    content.append_field(proto::MODEL_GRAPH_TAG, graph);
    let operator_sets = [("", 17), (ML_DOMAIN, 3)];
    content.append_message(&ModelProto {
        opset_import: operator_sets
            .map(|(domain, version)| OperatorSet { domain: domain.into(), version })
            .into(),
        metadata_props: vec![create_entry("model_sha256", &model.sha256)],
        ..ModelProto::default()
    });
    let mut writer = BufWriter::new(File::create(directory.join(name))?);
    content.write_to(&mut writer)?;
    Ok(writer.flush()?)
}

/// Encodes `graph`, and adds each of `streamed_attributes` to the node whose index is its key.
fn encode_graph<'a>(
    mut graph: GraphProto,
    mut streamed_attributes: BTreeMap<usize, MessageStream<'a>>,
) -> MessageStream<'a> {
    let mut stream = MessageStream::default();
    for (node_index, mut node) in take(&mut graph.node).into_iter().enumerate() {
        let domain = take(&mut node.domain);
        let mut node = MessageStream::from_message(&node);
        node.append_stream(streamed_attributes.remove(&node_index).unwrap_or_default());
        node.append_message(&NodeProto { domain, ..NodeProto::default() });
        stream.append_field(proto::GRAPH_NODE_TAG, node);
    }
    stream.append_message(&graph);
    stream
}
