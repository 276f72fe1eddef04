//! The inner-product network, IPNN (Qu et al., 2016): an MLP over the embeddings and their pairwise inner products.

use anyhow::Result;

use crate::blocks::{add_deep_input, add_logits, add_mlp_term};
use crate::builder::GraphBuilder;
use crate::config::ModelConfig;
use crate::tensor::Tensor;

pub fn build_logits(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    let mut parts = vec![add_deep_input(graph, config)?];
    parts.extend(add_inner_products(graph));
    let input = graph.concat_rows(&parts);
    let mlp = add_mlp_term(graph, config, input)?;
    add_logits(graph, &[mlp])
}

/// For each field but the last, its inner products with the later fields.
fn add_inner_products(graph: &mut GraphBuilder) -> Vec<Tensor> {
    let (x, field_count) = (graph.embeddings, graph.count_fields());
    // The backward pass visits nodes in reverse, so adding the last field first sums gradients in field order.
    let mut products = Vec::from_iter((1..field_count).rev().map(|next_index| {
        graph
            .sum_products(x.slice_rows(next_index - 1..next_index), x.slice_rows(next_index..field_count), 1)
            .to_flat()
    }));
    products.reverse();
    products
}
