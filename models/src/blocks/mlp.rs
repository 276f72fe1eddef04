//! The multi-layer perceptron, and the vector that it reads.

use anyhow::{Result, ensure};

use super::head::add_head;
use super::layers::add_hidden_layer;
use crate::builder::GraphBuilder;
use crate::config::{ModelConfig, ValueConsumer, check_layer_sizes};
use crate::tensor::Tensor;

/// The flattened embeddings plus the projected values, followed by the values themselves. It may be empty.
pub fn add_deep_input(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    let (mut input, values) = (graph.embeddings.to_flat(), graph.values);
    let is_consumer = |consumer| !values.is_empty() && config.value_consumers.contains(&consumer);
    if is_consumer(ValueConsumer::Projection) && !input.is_empty() {
        let projected = add_hidden_layer(graph, "projection", values, input.len(), true)?;
        input = graph.sum_terms(&[input, projected]);
    }
    Ok(if is_consumer(ValueConsumer::Mlp) { graph.concat_rows(&[input, values]) } else { input })
}

pub fn check_mlp_options(ModelConfig { mlp_sizes, dropout_rates, .. }: &ModelConfig) -> Result<()> {
    check_layer_sizes("model.mlp", mlp_sizes, 32, 16_384)?;
    ensure!(
        dropout_rates.len() <= 1 || dropout_rates.len() == mlp_sizes.len(),
        "model.dropout has {} rates and model.mlp has {} layers: give one rate, or one for each layer",
        dropout_rates.len(),
        mlp_sizes.len()
    );
    Ok(())
}

/// `copy_count` copies of the layer of `model.mlp` at `layer_index`, side by side, with that layer's dropout.
pub fn add_mlp_layer(
    graph: &mut GraphBuilder,
    config: &ModelConfig,
    name: &str,
    layer_index: usize,
    input: Tensor,
    copy_count: usize,
) -> Result<Tensor> {
    let ModelConfig { mlp_sizes, dropout_rates, batch_norm, .. } = config;
    let hidden = add_hidden_layer(graph, name, input, copy_count * mlp_sizes[layer_index], *batch_norm)?;
    let dropout_rate = dropout_rates.get(layer_index).or(dropout_rates.first()).copied().unwrap_or(0.0);
    Ok(graph.apply_dropout(hidden, dropout_rate))
}

pub fn add_mlp_term(graph: &mut GraphBuilder, config: &ModelConfig, input: Tensor) -> Result<Option<Tensor>> {
    check_mlp_options(config)?;
    if input.is_empty() {
        return Ok(None);
    }
    let mut hidden = input;
    for layer_index in 0..config.mlp_sizes.len() {
        hidden = add_mlp_layer(graph, config, &format!("mlp.{layer_index}"), layer_index, hidden, 1)?;
    }
    add_head(graph, "mlp", hidden).map(Some)
}
