//! From the blocks' terms to the logits.

use anyhow::{Result, ensure};

use super::layers::add_projection;
use crate::builder::GraphBuilder;
use crate::config::{Head, ModelConfig};
use crate::layout::{Initializer, ParameterKind};
use crate::tensor::Tensor;

/// The sum of the terms that are present, and a bias.
pub fn add_logits(graph: &mut GraphBuilder, terms: &[Option<Tensor>]) -> Result<Tensor> {
    let mut terms = Vec::from_iter(terms.iter().flatten().copied());
    ensure!(
        !terms.is_empty(),
        "the model has no input: there are no embedded fields, and model.values_feed sends none of the {} \
         numeric values to a block that the model has",
        graph.values.len()
    );
    let bias = graph.add_parameter(
        "head.bias",
        &[graph.count_labels()],
        ParameterKind::Bias,
        Initializer::LogOdds,
    )?;
    let ones = graph.add_ones(&[1]);
    terms.push(graph.multiply_matrices(bias, ones));
    Ok(graph.sum_terms(&terms))
}

/// A block's output layer, with one unit for each label.
pub fn add_head(graph: &mut GraphBuilder, block_name: &str, input: Tensor) -> Result<Tensor> {
    add_projection(graph, &format!("head.{block_name}"), input, graph.count_labels())
}

/// Gives the term of a block that has no output layer a weight of its own under [`Head::Concat`]. With several labels,
/// a term that they share always has a weight for each.
pub(super) fn add_term_weight(
    graph: &mut GraphBuilder,
    config: &ModelConfig,
    block_name: &str,
    term: Tensor,
) -> Result<Tensor> {
    let label_count = graph.count_labels();
    let has_weight = if label_count == 1 { config.head == Head::Concat } else { term.len() == 1 };
    if !has_weight {
        return Ok(term);
    }
    let name = format!("head.{block_name}.weight");
    let weight =
        graph.add_parameter(&name, &[label_count, 1], ParameterKind::Weight, Initializer::Constant(1.0))?;
    Ok(graph.multiply_matrices(weight, term))
}
