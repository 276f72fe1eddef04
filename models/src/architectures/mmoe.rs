//! The multi-gate mixture of experts (Ma et al., 2018): each label's tower reads its own mixture of shared experts.
//!
//! The last layer of `model.mlp` is each tower, and those before it are each expert. A single layer is the expert.

use anyhow::Result;

use crate::blocks::{
    add_deep_input, add_linear_layer, add_logits, add_mlp_layer, add_projection, add_softmax,
    check_mlp_options,
};
use crate::builder::GraphBuilder;
use crate::config::{ModelConfig, ModelOption};
use crate::tensor::Tensor;

const EXPERT_COUNT: ModelOption = ModelOption { key: "expert_count", default: 4, range: 1..=64 };
pub const OPTIONS: &[ModelOption] = &[EXPERT_COUNT];

pub fn build_logits(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    let deep_input = add_deep_input(graph, config)?;
    let mixture = add_mixture_term(graph, config, deep_input)?;
    add_logits(graph, &[mixture])
}

fn add_mixture_term(graph: &mut GraphBuilder, config: &ModelConfig, input: Tensor) -> Result<Option<Tensor>> {
    check_mlp_options(config)?;
    let (expert_count, label_count) = (config.get_option(&EXPERT_COUNT)?, graph.count_labels());
    if input.is_empty() {
        return Ok(None);
    }
    let layer_count = config.mlp_sizes.len();
    let expert_layer_count = (layer_count - 1).max(1);
    // The experts' first layers have one input, so they are one matrix product.
    let mut experts = add_mlp_layer(graph, config, "experts.0", 0, input, expert_count)?; // [experts · units]
    for layer_index in 1..expert_layer_count {
        let name = format!("experts.{layer_index}");
        experts = map_parts(graph, experts, expert_count, |graph, index, expert| {
            add_mlp_layer(graph, config, &format!("{name}.{index}"), layer_index, expert, 1)
        })?;
    }
    let experts = experts.with_shape(&[1, expert_count, experts.len() / expert_count]);

    let scores = add_linear_layer(graph, "gates", input, label_count * expert_count, false)?;
    let gates = add_softmax(graph, scores.with_shape(&[label_count, expert_count, 1]), 1);
    let mixtures = graph.sum_products(gates, experts, 1).to_flat(); // [labels · units]
    let terms = map_parts(graph, mixtures, label_count, |graph, index, mut hidden| {
        if expert_layer_count < layer_count {
            hidden = add_mlp_layer(graph, config, &format!("towers.{index}"), layer_count - 1, hidden, 1)?;
        }
        add_projection(graph, &format!("head.towers.{index}"), hidden, 1)
    })?;
    Ok(Some(terms))
}

/// Splits the vector `input` into `part_count` equal parts, and joins what `add_block` makes of each and its index.
fn map_parts(
    graph: &mut GraphBuilder,
    input: Tensor,
    part_count: usize,
    add_block: impl Fn(&mut GraphBuilder, usize, Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let len = input.len() / part_count;
    let add_part = |index| add_block(graph, index, input.slice_rows(index * len..(index + 1) * len));
    let outputs: Vec<_> = (0..part_count).map(add_part).collect::<Result<_>>()?;
    Ok(graph.concat_rows(&outputs))
}
