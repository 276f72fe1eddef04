//! An MLP over the embeddings. FNN (Zhang et al., 2016) is this model, started from a trained FM's tables.

use anyhow::Result;

use crate::blocks::{add_deep_input, add_logits, add_mlp_term};
use crate::builder::GraphBuilder;
use crate::config::ModelConfig;
use crate::tensor::Tensor;

pub fn build_logits(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    let deep_input = add_deep_input(graph, config)?;
    let mlp = add_mlp_term(graph, config, deep_input)?;
    add_logits(graph, &[mlp])
}
