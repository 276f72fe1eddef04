//! The first-order term.

use anyhow::Result;

use super::head::add_term_weight;
use super::layers::add_projection;
use crate::builder::GraphBuilder;
use crate::config::{FirstOrder, ModelConfig, ValueConsumer};
use crate::layout::{Initializer, ParameterKind};
use crate::tensor::Tensor;

/// A weight for each field's id, and one for each numeric value.
pub fn add_linear_term(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Option<Tensor>> {
    let (embeddings, values) = (graph.embeddings.to_flat(), graph.values);
    let (label_count, mut terms) = (graph.count_labels(), Vec::new());
    if graph.count_fields() > 0 {
        terms.push(match config.first_order {
            FirstOrder::Table => {
                let sum = graph.sum_axis(graph.first_order_weights, 0);
                if label_count == 1 { sum } else { add_term_weight(graph, config, "linear", sum)? }
            }
            FirstOrder::Embeddings => add_projection(graph, "linear.embeddings", embeddings, label_count)?,
        });
    }
    if !values.is_empty() && config.value_consumers.contains(&ValueConsumer::Linear) {
        let weight = graph.add_parameter(
            "linear.values.weight",
            &[label_count, values.len()],
            ParameterKind::Weight,
            Initializer::Constant(0.0),
        )?;
        terms.push(graph.multiply_matrices(weight, values));
    }
    if terms.is_empty() {
        return Ok(None);
    }
    let term = graph.sum_terms(&terms);
    add_term_weight(graph, config, "linear", term).map(Some)
}
