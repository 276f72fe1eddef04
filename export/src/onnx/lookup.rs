//! From table ids and numeric values to the network's inputs: look-ups, and the pooling of lists.

use ferrofm_models::Graph;
use ferrofm_models::graph::HistoryScorer;

use super::builder::{OnnxBuilder, ValueId};
use super::columns::{ColumnInputs, FieldIds};
use super::network::add_network;
use super::proto::{Attribute, FLOAT};
use crate::model::TrainedModel;

/// The score of padding, whose softmax is 0 beside any entry.
const PADDING_SCORE: f32 = -1e30;

/// One list field of `n` examples.
struct ListRows {
    /// `[n, entries, row_width]`
    rows: ValueId,
    /// `[n, entries]`: 1 for an entry, and 0 for padding.
    mask: ValueId,
}

/// Returns the matrix of [`ferrofm_models::graph::Op::Inputs`].
pub fn add_lookups<'a>(
    onnx: &mut OnnxBuilder<'a>,
    model: &'a TrainedModel,
    inputs: &ColumnInputs,
) -> ValueId {
    let graph = model.graph;
    let tables = Vec::from_iter((0..model.tables.len()).map(|index| onnx.add_weight(model.get_table(index))));
    let mut parts = Vec::new(); // each is [n, its width]
    for (field_index, (_, table_index)) in graph.input_spec.iter_fields().enumerate() {
        let (FieldIds { ids, is_present }, table) = (inputs.fields[field_index], tables[table_index]);
        let Some(is_present) = is_present else {
            parts.push(onnx.add_op("Gather", &[table, ids]));
            continue;
        };
        let list = look_up_list(onnx, table, ids, is_present);
        let weights = match graph.history_scorers.iter().find(|scorer| scorer.field_index == field_index) {
            Some(scorer) => {
                let candidates =
                    onnx.add_op("Gather", &[table, inputs.fields[scorer.candidate_field_index].ids]);
                add_attention_weights(onnx, model, scorer, &list, candidates)
            }
            None => add_mean_weights(onnx, list.mask),
        };
        let weights = onnx.apply_integers("Unsqueeze", weights, &[1]);
        let sum = onnx.add_op("MatMul", &[weights, list.rows]);
        parts.push(onnx.apply_integers("Squeeze", sum, &[1]));
    }
    parts.extend(&inputs.values);
    let by_example = onnx.concat_values(&parts, 1);
    arrange_inputs(onnx, graph, by_example)
}

/// Each example of `by_example` has a row for each field of `graph`, and then its values. The graph takes the embeddings,
/// the values, and then the first-order weights, with the examples last.
fn arrange_inputs(onnx: &mut OnnxBuilder, graph: &Graph, by_example: ValueId) -> ValueId {
    let by_feature = onnx.add_op("Transpose", &[by_example]);
    let row_width = graph.get_row_width();
    let fields_end = graph.input_spec.count_fields() * row_width;
    let embedding_rows = (0..fields_end).filter(|row_index| row_index % row_width != 0);
    let value_rows = fields_end..fields_end + graph.input_spec.count_values();
    onnx.gather_rows(by_feature, embedding_rows.chain(value_rows).chain((0..fields_end).step_by(row_width)))
}

fn look_up_list(onnx: &mut OnnxBuilder, table: ValueId, ids: ValueId, is_present: ValueId) -> ListRows {
    let mask =
        onnx.add_op_with_attributes("Cast", &[is_present], vec![Attribute::from_int("to", FLOAT.into())]);
    // One more column of padding, so that no axis is empty even if every list is.
    let [ids, mask] = [ids, mask].map(|matrix| onnx.apply_integers("Pad", matrix, &[0, 0, 0, 1]));
    ListRows { rows: onnx.add_op("Gather", &[table, ids]), mask }
}

fn add_mean_weights(onnx: &mut OnnxBuilder, mask: ValueId) -> ValueId {
    let lens = onnx.apply_integers("ReduceSum", mask, &[1]);
    let divisors = onnx.apply_float("Max", lens, 1.0);
    onnx.add_op("Div", &[mask, divisors])
}

/// `candidates` is `[n, row_width]`.
fn add_attention_weights<'a>(
    onnx: &mut OnnxBuilder<'a>,
    model: &'a TrainedModel,
    scorer: &'a HistoryScorer,
    &ListRows { rows, mask }: &ListRows,
    candidates: ValueId,
) -> ValueId {
    let operands = [onnx.apply_integers("Unsqueeze", candidates, &[1]), onnx.add_op("Shape", &[rows])];
    let candidates = onnx.add_op("Expand", &operands);
    let axis = onnx.add_integers(&[1]);
    let axis = onnx.add_op("Squeeze", &[axis]);
    let ranks = onnx.add_op_with_attributes("CumSum", &[mask, axis], vec![Attribute::from_int("reverse", 1)]);
    let ranks = onnx.apply_float("Max", ranks, 1.0);
    let roots = onnx.add_op("Sqrt", &[ranks]);
    let recencies = onnx.add_op("Reciprocal", &[roots]);
    let recencies = onnx.apply_integers("Unsqueeze", recencies, &[2]);
    let entries = onnx.concat_values(&[candidates, rows, recencies], 2);
    let by_entry = onnx.add_op_with_attributes("Flatten", &[entries], vec![Attribute::from_int("axis", 2)]);

    let inputs = arrange_inputs(onnx, &scorer.graph, by_entry);
    let operands = [add_network(onnx, model, &scorer.graph, inputs)[0], onnx.add_op("Shape", &[mask])];
    let scores = onnx.add_op("Reshape", &operands);
    let operands = [onnx.apply_float("Greater", mask, 0.0), scores, onnx.add_floats(&[PADDING_SCORE])];
    let scores = onnx.add_op("Where", &operands);
    let weights = onnx.add_op("Softmax", &[scores]);
    onnx.add_op("Mul", &[weights, mask])
}
