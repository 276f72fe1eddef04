//! Every model as its paper writes it, in float64, one example at a time. It shares no code with the graph.

use std::iter::zip;

use ferrofm_config::{Activation, FirstOrder, Head, ModelKind, ValueConsumer};
use ferrofm_core::FeatureKind;

use crate::case::Case;

pub struct ReferenceModel<'a> {
    case: &'a Case,
    /// The dense weights, then the table rows.
    parameters: &'a [f64],
    is_training: bool,
    /// The units with dropout in the layers that have been computed.
    dropout_unit_count: usize,
    /// The statistics that batch norm computed, by parameter name.
    pub statistics: Vec<(String, Vec<f64>)>,
}

pub fn compute_dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    zip(a, b).map(|(a, b)| a * b).sum()
}

pub fn compute_softmax(scores: &[f64]) -> Vec<f64> {
    let sum: f64 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / sum).collect()
}

fn add_vectors(a: Vec<f64>, b: Vec<f64>) -> Vec<f64> {
    assert_eq!(a.len(), b.len());
    zip(a, b).map(|(a, b)| a + b).collect()
}

/// The sum of `vectors` of length `len`, each times its weight.
fn sum_weighted<'a>(weights: &[f64], vectors: impl IntoIterator<Item = &'a [f64]>, len: usize) -> Vec<f64> {
    let terms = zip(weights, vectors).map(|(weight, vector)| vector.iter().map(|x| weight * x).collect());
    terms.fold(vec![0.0; len], add_vectors)
}

/// The weighted logloss of `[label_count, example_count]` logits, where their labels are not missing.
pub fn compute_loss(case: &Case, logits: &[f64]) -> f64 {
    let compute_term = |((&logit, &label), &weight): ((&f64, &f32), &f32)| {
        let probability = 1.0 / (1.0 + (-logit - f64::from(case.options.logit_offset)).exp());
        -f64::from(weight) * if label == 1.0 { probability } else { 1.0 - probability }.ln()
    };
    let terms = zip(logits, &case.batch.labels).zip(case.batch.weights.iter().cycle());
    terms.filter(|((_, label), _)| !label.is_nan()).map(compute_term).sum()
}

impl<'a> ReferenceModel<'a> {
    pub fn new(case: &'a Case, parameters: &'a [f64], is_training: bool) -> Self {
        Self { case, parameters, is_training, dropout_unit_count: 0, statistics: Vec::new() }
    }

    pub fn get_parameter(&self, name: &str) -> &'a [f64] {
        &self.parameters
            [self.case.graph.layout.find_parameter(name).unwrap_or_else(|| panic!("no {name}")).range.clone()]
    }

    pub fn apply_weight(&self, layer: &str, input: &[f64]) -> Vec<f64> {
        self.get_parameter(&format!("{layer}.weight"))
            .chunks(input.len())
            .map(|row| compute_dot(row, input))
            .collect()
    }

    fn apply_linear_layer(&self, layer: &str, input: &[f64]) -> Vec<f64> {
        zip(self.apply_weight(layer, input), self.get_parameter(&format!("{layer}.bias")))
            .map(|(x, bias)| x + bias)
            .collect()
    }

    /// Each field's row: for a list, the mean of its rows, or their sum under DIN's attention.
    fn look_up_rows(&self, example_index: usize) -> impl Iterator<Item = Vec<f64>> {
        let (tables, row_width) =
            (&self.parameters[self.case.dense.len()..], 1 + self.case.config.get_table_dim());
        let spec = &self.case.graph.input_spec;
        let fields = move || zip(spec.iter_fields().map(|(feature, _)| feature), &self.case.batch.fields);
        let get_row = move |index: &u32| &tables[*index as usize * row_width..][..row_width];
        let mut history_indices = 0..;
        fields().map(move |(feature, field)| {
            let rows = Vec::from_iter(field.get_example_indices(example_index).iter().map(get_row));
            let mut scores = vec![0.0; rows.len()];
            if let FeatureKind::History { candidate_index, .. } = feature.kind
                && self.case.config.kind == ModelKind::Din
            {
                let (_, candidates) =
                    fields().find(|(other, _)| **other == spec.features[candidate_index]).unwrap();
                let candidate = &get_row(&candidates.inverse_indices[example_index])[1..];
                let name = format!("history.{}", history_indices.next().unwrap());
                for (position, row) in rows.iter().enumerate() {
                    scores[position] = self.score_entry(&name, candidate, &row[1..], rows.len() - position);
                }
            }
            sum_weighted(&compute_softmax(&scores), rows, row_width)
        })
    }

    /// `rank` is 1 for the newest entry.
    fn score_entry(&self, name: &str, candidate: &[f64], entry: &[f64], rank: usize) -> f64 {
        let product = Vec::from_iter(zip(candidate, entry).map(|(a, b)| a * b));
        let input = [candidate, entry, &[(rank as f64).powf(-0.5)], &product].concat();
        let hidden = self.apply_linear_layer(&format!("{name}.hidden"), &input);
        self.apply_weight(&format!("{name}.score"), &Vec::from_iter(hidden.iter().map(|x| x.max(0.0))))[0]
    }

    pub fn look_up_embeddings(&self, example_index: usize) -> Vec<Vec<f64>> {
        self.look_up_rows(example_index).map(|mut row| row.split_off(1)).collect()
    }

    fn get_values(&self, example_index: usize, consumer: ValueConsumer) -> Vec<f64> {
        let value_count = self.case.graph.input_spec.count_values();
        let values = &self.case.batch.values[example_index * value_count..][..value_count];
        values
            .iter()
            .filter(|_| self.case.config.value_consumers.contains(&consumer))
            .map(|&x| x.into())
            .collect()
    }

    fn compute_inner_products(&self, example_index: usize) -> Vec<f64> {
        let x = &self.look_up_embeddings(example_index);
        (0..x.len()).flat_map(|i| (i + 1..x.len()).map(move |j| compute_dot(&x[i], &x[j]))).collect()
    }

    fn count_labels(&self) -> usize {
        self.case.graph.input_spec.labels.len()
    }

    fn apply_head_weight(&self, block: &str, term: f64, label_index: usize) -> f64 {
        let has_weight = (self.case.config.head == Head::Concat || self.count_labels() > 1) && term != 0.0;
        if has_weight { self.apply_weight(&format!("head.{block}"), &[term])[label_index] } else { term }
    }

    fn compute_linear_term(&self, example_index: usize, label_index: usize) -> f64 {
        let apply_weight =
            |layer, x: Vec<f64>| if x.is_empty() { 0.0 } else { self.apply_weight(layer, &x)[label_index] };
        let values_term =
            apply_weight("linear.values", self.get_values(example_index, ValueConsumer::Linear));
        let (shared_term, own_term) = match self.case.config.first_order {
            FirstOrder::Table => (self.look_up_rows(example_index).map(|row| row[0]).sum(), values_term),
            FirstOrder::Embeddings => (
                0.0,
                values_term
                    + apply_weight("linear.embeddings", self.look_up_embeddings(example_index).concat()),
            ),
        };
        match self.count_labels() {
            1 => self.apply_head_weight("linear", shared_term + own_term, 0),
            _ => self.apply_head_weight("linear", shared_term, label_index) + own_term,
        }
    }

    fn compute_cin_term(&self, example_index: usize, label_index: usize) -> f64 {
        let (config, embeddings) = (&self.case.config, self.look_up_embeddings(example_index));
        let floor = if config.cin_activation == Activation::Relu { 0.0 } else { f64::MIN };
        let compute_coordinate = |coordinate: usize| {
            let x = Vec::from_iter(embeddings.iter().map(|embedding| embedding[coordinate]));
            let (mut maps, mut pooled) = (x.clone(), Vec::new());
            for layer_index in 0..config.cin_sizes.len() {
                let products = Vec::from_iter(maps.iter().flat_map(|a| x.iter().map(move |b| a * b)));
                maps = self
                    .apply_linear_layer(&format!("cin.{layer_index}"), &products)
                    .iter()
                    .map(|map| map.max(floor))
                    .collect();
                let is_split = config.cin_split_half && layer_index + 1 < config.cin_sizes.len();
                pooled.extend(if is_split { maps.split_off(maps.len() / 2) } else { maps.clone() });
            }
            self.apply_weight("head.cin", &pooled)[label_index]
        };
        if embeddings.is_empty() { 0.0 } else { (0..config.embedding_dim).map(compute_coordinate).sum() }
    }

    fn compute_attention_term(&self, example_index: usize, label_index: usize) -> f64 {
        let get_option = |key: &str| self.case.config.options[&format!("attention_{key}")];
        let (head_dim, mut x) = (get_option("head_dim"), self.look_up_embeddings(example_index));
        if x.is_empty() {
            return 0.0;
        }
        for layer_index in 0..get_option("layer_count") {
            let [queries, keys, values, mut outputs] = ["query", "key", "value", "residual"].map(|role| {
                Vec::from_iter(
                    x.iter()
                        .map(|field| self.apply_weight(&format!("attention.{layer_index}.{role}"), field)),
                )
            });
            for (query, output) in zip(queries, &mut outputs) {
                for head in (0..get_option("head_count"))
                    .map(|head_index| head_index * head_dim..(head_index + 1) * head_dim)
                {
                    let compute_score = |key: &Vec<f64>| {
                        compute_dot(&query[head.clone()], &key[head.clone()]) / (head_dim as f64).sqrt()
                    };
                    for (weight, value) in
                        zip(compute_softmax(&Vec::from_iter(keys.iter().map(compute_score))), &values)
                    {
                        head.clone().for_each(|unit| output[unit] += weight * value[unit]);
                    }
                }
            }
            outputs.iter_mut().flatten().for_each(|value| *value = value.max(0.0));
            x = outputs;
        }
        let by_unit = Vec::from_iter((0..x[0].len()).flat_map(|unit| x.iter().map(move |field| field[unit])));
        self.apply_weight("head.attention", &by_unit)[label_index]
    }

    fn compute_cross_terms(&self, input: &[f64]) -> Vec<f64> {
        let crossed = (0..self.case.config.cross_layer_count).fold(input.to_vec(), |x, layer_index| {
            let gate = self.apply_linear_layer(&format!("cross.{layer_index}"), &x);
            (0..x.len()).map(|i| input[i] * gate[i] + x[i]).collect()
        });
        self.apply_weight("head.cross", &crossed)
    }

    fn apply_hidden_layer(&mut self, layer: &str, batch: &[Vec<f64>], has_batch_norm: bool) -> Vec<Vec<f64>> {
        let apply_layer = |x: &Vec<f64>| {
            if has_batch_norm { self.apply_weight(layer, x) } else { self.apply_linear_layer(layer, x) }
        };
        let mut batch: Vec<_> = batch.iter().map(apply_layer).collect();
        if has_batch_norm {
            let names = ["weight", "bias", "running_mean", "running_var"]
                .map(|suffix| format!("{layer}.norm.{suffix}"));
            let [weight, bias, mut means, mut variances] =
                names.each_ref().map(|name| self.get_parameter(name).to_vec());
            let count = batch.len() as f64;
            for unit in 0..weight.len() {
                let mut variance = variances[unit];
                if self.is_training && count > 1.0 {
                    means[unit] = batch.iter().map(|x| x[unit]).sum::<f64>() / count;
                    variance = batch.iter().map(|x| (x[unit] - means[unit]).powi(2)).sum::<f64>() / count;
                    variances[unit] = variance * count / (count - 1.0);
                }
                for x in &mut batch {
                    x[unit] = (x[unit] - means[unit]) / (variance + 1e-5).sqrt() * weight[unit] + bias[unit];
                }
            }
            self.statistics.extend([(names[2].clone(), means), (names[3].clone(), variances)]);
        }
        batch.iter_mut().flatten().for_each(|x| *x = x.max(0.0));
        batch
    }

    fn compute_dropout_factor(&self, unit_index: usize, example_index: usize, rate: f64) -> f64 {
        let get_key = |stream, index: usize| {
            self.case.options.dropout_seed.fold_in(stream).fold_in(index as u64).to_bits() as i32
        };
        let mixed = (get_key(0, unit_index) ^ get_key(1, example_index)).wrapping_mul(0x7FEB_352D);
        let hash = (mixed ^ (mixed >> 15)).wrapping_mul(0x2C1B_3C6D);
        if f64::from(hash) / 2f64.powi(32) + 0.5 < rate { 0.0 } else { 1.0 / (1.0 - rate) }
    }

    /// A hidden layer with the dropout of `model.mlp`'s layer at `layer_index`.
    fn apply_mlp_layer(&mut self, layer: &str, layer_index: usize, batch: &[Vec<f64>]) -> Vec<Vec<f64>> {
        let config = &self.case.config;
        let mut batch = self.apply_hidden_layer(layer, batch, config.batch_norm);
        let rate = config.dropout_rates.iter().cycle().nth(layer_index);
        let Some(&rate) = rate.filter(|&&rate| self.is_training && rate > 0.0) else { return batch };
        for (example_index, x) in batch.iter_mut().enumerate() {
            (self.dropout_unit_count..).zip(x).for_each(|(unit_index, x)| {
                *x *= self.compute_dropout_factor(unit_index, example_index, rate)
            });
        }
        self.dropout_unit_count += batch[0].len();
        batch
    }

    /// For each example, each label's output of the mixture of experts.
    fn compute_mixture_terms(&mut self, batch: &[Vec<f64>]) -> Vec<Vec<f64>> {
        let (sizes, expert_count) = (&self.case.config.mlp_sizes, self.case.config.options["expert_count"]);
        let first_layers = self.apply_mlp_layer("experts.0", 0, batch);
        let mut experts = Vec::from_iter((0..expert_count).map(|index| {
            Vec::from_iter(first_layers.iter().map(|x| x[index * sizes[0]..][..sizes[0]].to_vec()))
        }));
        for layer_index in 1..sizes.len() - 1 {
            for (index, expert) in experts.iter_mut().enumerate() {
                *expert =
                    self.apply_mlp_layer(&format!("experts.{layer_index}.{index}"), layer_index, expert);
            }
        }
        let mut terms = vec![Vec::new(); batch.len()];
        for label_index in 0..self.count_labels() {
            let mut hidden = Vec::from_iter(batch.iter().enumerate().map(|(example_index, x)| {
                let scores =
                    &self.apply_linear_layer("gates", x)[label_index * expert_count..][..expert_count];
                let outputs = experts.iter().map(|expert| &expert[example_index][..]);
                sum_weighted(&compute_softmax(scores), outputs, experts[0][0].len())
            }));
            if sizes.len() > 1 {
                hidden = self.apply_mlp_layer(&format!("towers.{label_index}"), sizes.len() - 1, &hidden);
            }
            for (terms, x) in zip(&mut terms, hidden) {
                terms.extend(self.apply_weight(&format!("head.towers.{label_index}"), &x));
            }
        }
        terms
    }

    /// For each example and label, the sum of the terms that read the deep input.
    fn compute_deep_terms(&mut self) -> Vec<Vec<f64>> {
        let (config, example_indices) = (&self.case.config, 0..self.case.batch.example_count);
        let mut batch =
            Vec::from_iter(example_indices.clone().map(|index| self.look_up_embeddings(index).concat()));
        let values =
            Vec::from_iter(example_indices.map(|index| self.get_values(index, ValueConsumer::Projection)));
        if !values[0].is_empty() && !batch[0].is_empty() {
            let projected = self.apply_hidden_layer("projection", &values, true);
            zip(batch.iter_mut().flatten(), projected.concat()).for_each(|(x, extra)| *x += extra);
        }
        let mut cross_terms = vec![vec![0.0; self.count_labels()]; batch.len()];
        for (example_index, x) in batch.iter_mut().enumerate() {
            x.extend(self.get_values(example_index, ValueConsumer::Mlp));
            match config.kind {
                ModelKind::DcnV2 => cross_terms[example_index] = self.compute_cross_terms(x),
                ModelKind::Pnn => x.extend(self.compute_inner_products(example_index)),
                _ => {}
            }
        }
        if config.kind == ModelKind::Mmoe {
            return self.compute_mixture_terms(&batch);
        }
        for layer_index in 0..config.mlp_sizes.len() {
            batch = self.apply_mlp_layer(&format!("mlp.{layer_index}"), layer_index, &batch);
        }
        zip(cross_terms, batch)
            .map(|(terms, x)| add_vectors(terms, self.apply_weight("head.mlp", &x)))
            .collect()
    }

    /// Returns `[label_count, example_count]`.
    pub fn compute_logits(&mut self) -> Vec<f64> {
        use ModelKind::*;
        let kind = self.case.config.kind;
        let deep_terms = if matches!(kind, Lr | Fm) {
            vec![vec![0.0; self.count_labels()]; self.case.batch.example_count]
        } else {
            self.compute_deep_terms()
        };
        let compute_other_terms = |index, label_index| match kind {
            Lr | WideDeep => self.compute_linear_term(index, label_index),
            Fm | Deepfm | Din => {
                self.compute_linear_term(index, label_index)
                    + self.apply_head_weight(
                        "fm",
                        self.compute_inner_products(index).iter().sum(),
                        label_index,
                    )
            }
            Xdeepfm => {
                self.compute_linear_term(index, label_index) + self.compute_cin_term(index, label_index)
            }
            Autoint => {
                self.compute_linear_term(index, label_index) + self.compute_attention_term(index, label_index)
            }
            Dnn | Fnn | Pnn | DcnV2 | Mmoe => 0.0,
        };
        let mut logits = Vec::new();
        for (label_index, bias) in self.get_parameter("head.bias").iter().enumerate() {
            for (index, terms) in deep_terms.iter().enumerate() {
                logits.push(bias + compute_other_terms(index, label_index) + terms[label_index]);
            }
        }
        logits
    }
}
