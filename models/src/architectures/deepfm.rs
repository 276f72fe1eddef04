//! DeepFM (Guo et al., 2017): a factorisation machine and an MLP over the same embeddings.

use anyhow::Result;

use crate::blocks::{add_deep_input, add_fm_term, add_linear_term, add_logits, add_mlp_term};
use crate::builder::GraphBuilder;
use crate::config::ModelConfig;
use crate::tensor::Tensor;

pub fn build_logits(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    let linear = add_linear_term(graph, config)?;
    let fm = add_fm_term(graph, config)?;
    let deep_input = add_deep_input(graph, config)?;
    let mlp = add_mlp_term(graph, config, deep_input)?;
    add_logits(graph, &[linear, fm, mlp])
}
