//! The deep interest network (Zhou et al., 2018): DeepFM, in which each history is pooled by attention on its
//! candidate.

use anyhow::Result;

use super::deepfm;
use crate::blocks::{add_linear_layer, add_projection};
use crate::builder::GraphBuilder;
use crate::config::{ModelConfig, ModelOption};
use crate::graph::Function;
use crate::tensor::Tensor;

const UNIT_COUNT: ModelOption = ModelOption { key: "history_unit_count", default: 36, range: 1..=1024 };
pub const OPTIONS: &[ModelOption] = &[UNIT_COUNT];

pub fn build_logits(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    let unit_count = config.get_option(&UNIT_COUNT)?;
    graph.add_history_scorers(|scorer, name| build_score(scorer, name, unit_count))?;
    deepfm::build_logits(graph, config)
}

/// One hidden layer over the candidate, the entry, the entry's recency, and the product of the two embeddings. The
/// paper's difference of the embeddings is left out: the layer's weights can form it.
fn build_score(scorer: &mut GraphBuilder, name: &str, unit_count: usize) -> Result<Tensor> {
    let [candidate, entry] = [0..1, 1..2].map(|rows| scorer.embeddings.slice_rows(rows).to_flat());
    let product = scorer.apply_function(Function::Multiply, &[candidate, entry]);
    let input = scorer.concat_rows(&[scorer.embeddings.to_flat(), scorer.values, product]);
    let hidden = add_linear_layer(scorer, &format!("{name}.hidden"), input, unit_count, true)?;
    add_projection(scorer, &format!("{name}.score"), hidden, 1)
}
