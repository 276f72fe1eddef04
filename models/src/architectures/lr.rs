//! Logistic regression. Its tables hold first-order weights only.

use anyhow::{Result, ensure};

use crate::blocks::{add_linear_term, add_logits};
use crate::builder::GraphBuilder;
use crate::config::{FirstOrder, ModelConfig};
use crate::tensor::Tensor;

pub fn build_logits(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    ensure!(
        config.first_order == FirstOrder::Table,
        "lr has no embeddings, so model.first_order must be \"table\""
    );
    let linear = add_linear_term(graph, config)?;
    add_logits(graph, &[linear])
}
