//! A factorisation machine (Rendle, 2010).

use anyhow::Result;

use crate::blocks::{add_fm_term, add_linear_term, add_logits};
use crate::builder::GraphBuilder;
use crate::config::ModelConfig;
use crate::tensor::Tensor;

pub fn build_logits(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    let linear = add_linear_term(graph, config)?;
    let fm = add_fm_term(graph, config)?;
    add_logits(graph, &[linear, fm])
}
