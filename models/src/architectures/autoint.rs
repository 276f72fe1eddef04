//! AutoInt+ (Song et al., 2019): multi-head self-attention over the fields, beside a linear term and an MLP.

use anyhow::Result;

use crate::blocks::{
    add_deep_input, add_head, add_linear_term, add_logits, add_mlp_term, add_projection, add_softmax,
};
use crate::builder::GraphBuilder;
use crate::config::{ModelConfig, ModelOption};
use crate::graph::Function;
use crate::tensor::Tensor;

const LAYER_COUNT: ModelOption = ModelOption { key: "attention_layer_count", default: 2, range: 1..=16 };
const HEAD_COUNT: ModelOption = ModelOption { key: "attention_head_count", default: 2, range: 1..=64 };
const HEAD_DIM: ModelOption = ModelOption { key: "attention_head_dim", default: 8, range: 1..=256 };
pub const OPTIONS: &[ModelOption] = &[LAYER_COUNT, HEAD_COUNT, HEAD_DIM];

pub fn build_logits(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Tensor> {
    let linear = add_linear_term(graph, config)?;
    let attention = add_attention_term(graph, config)?;
    let deep_input = add_deep_input(graph, config)?;
    let mlp = add_mlp_term(graph, config, deep_input)?;
    add_logits(graph, &[linear, attention, mlp])
}

/// Each layer is `x' = relu(V softmax(Qᵀ K / √d)ᵀ + R x)`, for each head.
fn add_attention_term(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Option<Tensor>> {
    let layer_count = config.get_option(&LAYER_COUNT)?;
    let (head_count, head_dim) = (config.get_option(&HEAD_COUNT)?, config.get_option(&HEAD_DIM)?);
    let field_count = graph.count_fields();
    if field_count == 0 {
        return Ok(None);
    }
    let transpose_heads = |tensor: Tensor| tensor.permute_axes(&[0, 2, 1]);
    let mut x = graph.make_contiguous(graph.embeddings.permute_axes(&[1, 0])); // [D, fields]
    for layer_index in 0..layer_count {
        let [queries, keys, values, residual] = ["query", "key", "value", "residual"].map(|role| {
            let projected =
                add_projection(graph, &format!("attention.{layer_index}.{role}"), x, head_count * head_dim)?;
            anyhow::Ok(projected.with_shape(&[head_count, head_dim, field_count]))
        });
        let queries = graph.apply_function(Function::Scale((head_dim as f32).sqrt().recip()), &[queries?]);
        let scores = graph.multiply_batched_matrices(transpose_heads(queries), keys?); // [heads, fields, fields]
        let weights = add_softmax(graph, scores, 2);
        let attended = graph.multiply_batched_matrices(values?, transpose_heads(weights)); // [heads, d, fields]
        let sum = graph.sum_terms(&[attended, residual?]);
        x = graph.apply_function(Function::Relu, &[sum]).with_shape(&[head_count * head_dim, field_count]);
    }
    add_head(graph, "attention", x.to_flat()).map(Some)
}
