//! The compressed interaction network (CIN) of xDeepFM, with its top layers folded. docs/mathematics.md derives
//! the fold.
//!
//! `x` is the vector of the fields' embeddings at one coordinate of one example, and `x̃` is `x` followed by a 1.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::builder::GraphBuilder;
use crate::config::{Activation, ModelConfig, check_layer_sizes};
use crate::graph::{LinearInput, RowPairs, ScatterIndices};
use crate::tensor::Tensor;

/// Forming a pair's product and its gradient costs about as much as multiplying it by this many feature maps.
const PRODUCT_COST: usize = 12;

/// One layer's parameters.
struct CinLayer {
    /// `[maps, input maps, fields]`
    weight: Tensor,
    /// `[maps]`
    bias: Tensor,
    /// `[labels, pooled maps]`: this layer's slice of the output layer.
    head: Tensor,
    /// The maps that the next layer reads.
    forwarded_maps: Range<usize>,
    /// The maps that the output layer reads.
    pooled_maps: Range<usize>,
}

pub fn add_cin_term(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Option<Tensor>> {
    check_layer_sizes("model.cin", &config.cin_sizes, 8, 1024)?;
    ensure!(
        !config.cin_split_half || config.cin_sizes.iter().rev().skip(1).all(|map_count| map_count % 2 == 0),
        "model.cin_split_half needs an even number of maps in every layer but the last; model.cin is {:?}",
        config.cin_sizes
    );
    if graph.count_fields() == 0 {
        return Ok(None);
    }
    let layers = add_parameters(graph, config)?;
    let terms = add_layer_terms(graph, &layers, config.cin_activation == Activation::Relu); // each [labels, D]
    let total = graph.sum_terms(&terms);
    Ok(Some(graph.sum_axis(total, 1).to_flat()))
}

fn add_parameters(graph: &mut GraphBuilder, config: &ModelConfig) -> Result<Vec<CinLayer>> {
    let (sizes, field_count) = (&config.cin_sizes, graph.count_fields());
    let split_maps = |layer_index: usize| match sizes[layer_index] {
        count if config.cin_split_half && layer_index + 1 < sizes.len() => (0..count / 2, count / 2..count),
        count => (0..count, 0..count),
    };
    let pooled_count = (0..sizes.len()).map(|layer_index| split_maps(layer_index).1.len()).sum();
    let head = graph.add_weight("head.cin", &[graph.count_labels(), pooled_count])?;

    let (mut layers, mut input_map_count, mut head_offset) = (Vec::new(), field_count, 0);
    for (layer_index, &map_count) in sizes.iter().enumerate() {
        let (name, (forwarded_maps, pooled_maps)) = (format!("cin.{layer_index}"), split_maps(layer_index));
        let weight = graph.add_weight(&name, &[map_count, input_map_count, field_count])?;
        let bias = graph.add_bias(&name, map_count)?;
        let columns = head_offset..head_offset + pooled_maps.len();
        let head = head.permute_axes(&[1, 0]).slice_rows(columns).permute_axes(&[1, 0]);
        (input_map_count, head_offset) = (forwarded_maps.len(), head_offset + pooled_maps.len());
        layers.push(CinLayer { weight, bias, head, forwarded_maps, pooled_maps });
    }
    Ok(layers)
}

fn add_layer_terms(graph: &mut GraphBuilder, layers: &[CinLayer], has_relu: bool) -> Vec<Tensor> {
    let x = graph.embeddings;
    let ones = graph.add_ones(&[1, x.get_shape()[1]]);
    // Only linear layers can be folded, and only under a head of one label.
    let folded_count = match layers {
        _ if has_relu || graph.count_labels() > 1 => 0,
        [top] => return add_folded_top_terms(graph, top, x, ones).into(),
        _ => 1 + usize::from(is_second_fold_cheaper(layers)),
    };
    let (computed_layers, folded_layers) = layers.split_at(layers.len() - folded_count);

    // The first layer and the fold's `q` are both quadratic forms in x̃, so one product gives both.
    let extended_x = graph.concat_rows(&[x, ones]);
    let mut forms = QuadraticForms { extended_x, parts: Vec::new(), form_count: 0 };
    let mut terms = Vec::new();
    if let Some(first_layer) = computed_layers.first() {
        forms.add_first_layer(first_layer);
    }
    let first_map_count = forms.form_count;
    if let [second, top] = folded_layers {
        terms.push(fold_top_two_layers(graph, second, top, &mut forms));
    }
    let pairs = RowPairs::Cyclic(extended_x);
    let weight = graph.scatter_weights(forms.parts, &[forms.form_count, pairs.count_pairs()]);
    let quadratic = graph.apply_weight(weight, LinearInput::Products(pairs), None, has_relu);

    let mut input_maps = x;
    for (layer_index, layer) in computed_layers.iter().enumerate() {
        let products = LinearInput::Products(RowPairs::Outer(input_maps, x));
        let maps = match layer_index {
            0 => quadratic.slice_rows(0..first_map_count),
            _ => graph.apply_weight(layer.weight, products, Some(layer.bias), has_relu),
        };
        terms.push(graph.multiply_matrices(layer.head, maps.slice_rows(layer.pooled_maps.clone())));
        input_maps = maps.slice_rows(layer.forwarded_maps.clone());
    }
    match folded_layers {
        [] => {}
        [top] => terms.extend(add_folded_top_terms(graph, top, input_maps, ones)),
        _ => terms.push(graph.sum_products(
            input_maps,
            quadratic.slice_rows(first_map_count..quadratic.count_rows()),
            0,
        )),
    }
    terms
}

/// Whether folding the layer below the top one takes fewer multiply-adds than computing it. The fold has a
/// quadratic form over the fields for each input map of that layer.
fn is_second_fold_cheaper(layers: &[CinLayer]) -> bool {
    let shape = layers[layers.len() - 2].weight.get_shape();
    let (map_count, input_map_count, field_count) = (shape[0], shape[1], shape[2]);
    let pair_count = RowPairs::count_cyclic_pairs(field_count + 1);
    let computed_cost = match layers.len() {
        2 => map_count * (pair_count + field_count),
        _ => (map_count + PRODUCT_COST) * input_map_count * field_count,
    };
    input_map_count * pair_count <= computed_cost
}

/// Under its head `v`, the top layer is `input_maps · A x + v · b`. Returns `A`, `[input maps, fields]`, and `v · b`.
fn fold_top_layer(graph: &mut GraphBuilder, top: &CinLayer) -> (Tensor, Tensor) {
    let [a, constant] = [top.weight, top.bias].map(|parameter| graph.multiply_matrices(top.head, parameter));
    (a.with_shape(&top.weight.get_shape()[1..]), constant)
}

fn add_folded_top_terms(
    graph: &mut GraphBuilder,
    top: &CinLayer,
    input_maps: Tensor,
    ones: Tensor,
) -> [Tensor; 2] {
    let (a, constant) = fold_top_layer(graph, top);
    let a_x = graph.multiply_matrices(a, graph.embeddings);
    [graph.sum_products(input_maps, a_x, 0), graph.multiply_matrices(constant, ones)]
}

/// Under their heads, the top two layers are `input_maps · q + b · Ã x̃ + constant`. Adds `q` to `forms`, and
/// returns the other two terms.
fn fold_top_two_layers(
    graph: &mut GraphBuilder,
    second: &CinLayer,
    top: &CinLayer,
    forms: &mut QuadraticForms,
) -> Tensor {
    let (field_count, map_count) = (graph.count_fields(), second.bias.len());
    let (a, constant) = fold_top_layer(graph, top);
    // Ã transposed, [fields + 1, maps]: A, and then the second layer's own head.
    let parts = vec![
        build_scatter_indices(a, |map, field| field * map_count + map),
        build_scatter_indices(second.head, |_, map| field_count * map_count + second.pooled_maps.start + map),
    ];
    let extended_a = graph.scatter_weights(parts, &[field_count + 1, map_count]);

    let t = graph.multiply_matrices(extended_a, second.weight); // [fields + 1, input maps, fields]
    let linear = graph.multiply_matrices(extended_a, second.bias); // [fields + 1]
    forms.parts.push(build_scatter_indices(t, |i, column| {
        forms.get_weight_index(column / field_count, i, column % field_count)
    }));
    forms.form_count += t.get_shape()[1];
    graph.apply_weight(linear.insert_axis(0), LinearInput::Tensor(forms.extended_x), Some(constant), false)
}

/// Quadratic forms in `x̃`, one per row, as weights on the products of its cyclic pairs.
struct QuadraticForms {
    extended_x: Tensor,
    parts: Vec<ScatterIndices>,
    form_count: usize,
}

impl QuadraticForms {
    /// The index of the weight of `x̃[i] x̃[j]`, in the `new_form_index`th of the forms that are being added.
    fn get_weight_index(&self, new_form_index: usize, i: usize, j: usize) -> usize {
        let size = self.extended_x.count_rows();
        let (low, high) = (i.min(j), i.max(j));
        let (shift, row) = (high - low, low).min((size + low - high, high));
        (self.form_count + new_form_index) * RowPairs::count_cyclic_pairs(size) + shift * size + row
    }

    fn add_first_layer(&mut self, layer: &CinLayer) {
        let field_count = self.extended_x.count_rows() - 1;
        self.parts.push(build_scatter_indices(layer.weight, |map, column| {
            self.get_weight_index(map, column / field_count, column % field_count)
        }));
        self.parts.push(build_scatter_indices(layer.bias, |map, _| {
            self.get_weight_index(map, field_count, field_count)
        }));
        self.form_count += layer.bias.len();
    }
}

/// Sends each element of the matrix `source` to `get_index(row, column)`.
fn build_scatter_indices(source: Tensor, get_index: impl Fn(usize, usize) -> usize) -> ScatterIndices {
    let column_count = source.len() / source.count_rows();
    let indices = (0..source.len()).map(|index| get_index(index / column_count, index % column_count) as u32);
    ScatterIndices { source, indices: indices.collect() }
}
