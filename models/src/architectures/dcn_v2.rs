//! DCN-v2 (Wang et al., 2021): a full-rank cross network beside an MLP.

use anyhow::{Result, ensure};

use crate::blocks::{add_deep_input, add_head, add_linear_layer, add_logits, add_mlp_term};
use crate::builder::GraphBuilder;
use crate::config::ModelConfig;
use crate::graph::Function;
use crate::tensor::Tensor;

pub fn build_logits(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    let deep_input = add_deep_input(graph, config)?;
    let cross = add_cross_term(graph, config, deep_input)?;
    let mlp = add_mlp_term(graph, config, deep_input)?;
    add_logits(graph, &[cross, mlp])
}

/// Each layer is `x' = input ⊙ (W x + b) + x`.
fn add_cross_term(graph: &mut GraphBuilder, config: &ModelConfig, input: Tensor) -> Result<Option<Tensor>> {
    let layer_count = config.cross_layer_count;
    ensure!((1..=16).contains(&layer_count), "model.cross_layers must be from 1 to 16; it is {layer_count}");
    if input.is_empty() {
        return Ok(None);
    }
    let mut x = input;
    for layer_index in 0..layer_count {
        let gate = add_linear_layer(graph, &format!("cross.{layer_index}"), x, input.len(), false)?;
        let product = graph.apply_function(Function::Multiply, &[input, gate]);
        x = graph.sum_terms(&[product, x]);
    }
    add_head(graph, "cross", x).map(Some)
}
