//! The position of each dense parameter in the one flat vector that shards store and workers pull.
//!
//! The order of the parameters decides their initial values, the gradient norm, the checkpoints and the model's
//! hash. So it follows from their names alone, whatever the order in which blocks declare them.

use std::ops::Range;

use ferrofm_core::random::{Purpose, Seed};

/// In floats: each parameter starts on a 64-byte cache line.
pub(crate) const ALIGNMENT: usize = 16;

/// The order of the name prefixes that stored runs rely on. Other names follow them alphabetically.
const PREFIX_ORDER: [&str; 12] = [
    "linear.values",
    "linear.embeddings",
    "cin",
    "head.cin",
    "projection",
    "cross",
    "head.cross",
    "mlp",
    "head.mlp",
    "head.linear",
    "head.fm",
    "head.bias",
];
/// The order within one layer.
const SUFFIX_ORDER: [&str; 4] = ["weight", "bias", "running_mean", "running_var"];

#[derive(Clone, Debug, PartialEq)]
pub struct ParameterLayout {
    pub parameters: Vec<Parameter>,
    /// The length of the flat vector, including padding.
    pub dense_len: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    /// Its elements in the flat vector, row-major.
    pub range: Range<usize>,
    pub kind: ParameterKind,
    pub initializer: Initializer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Initializer {
    /// Uniform within `±1 / √fan_in`, as in PyTorch.
    Uniform,
    Constant(f32),
    /// For each label, the log-odds of its positive rate in the training rows.
    LogOdds,
}

/// How a shard updates a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParameterKind {
    /// Adam, with weight decay.
    Weight,
    /// Adam, without weight decay.
    Bias,
    /// A running average. Instead of a gradient, a micro-batch pushes its own value times its example count.
    Statistic,
}

impl ParameterLayout {
    /// Sorts `parameters` by name, and moves each one's range to its position in the flat vector.
    pub(crate) fn new(mut parameters: Vec<Parameter>) -> Self {
        parameters.sort_by_cached_key(|parameter| get_sort_key(&parameter.name));
        let mut dense_len = 0;
        for parameter in &mut parameters {
            parameter.range = dense_len..dense_len + parameter.range.len();
            dense_len = parameter.range.end.next_multiple_of(ALIGNMENT);
        }
        Self { parameters, dense_len }
    }

    pub fn find_parameter(&self, name: &str) -> Option<&Parameter> {
        self.parameters.iter().find(|parameter| parameter.name == name)
    }

    /// The flat vector before the first step, with which the model predicts about each label's positive rate.
    pub fn create_initial_weights(&self, seed: u64, positive_rates: &[f64]) -> Vec<f32> {
        let compute_log_odds = |label_index: usize| {
            let rate = positive_rates.get(label_index).filter(|rate| !rate.is_nan());
            let rate = rate.map_or(0.5, |rate| rate.clamp(1e-6, 1.0 - 1e-6));
            libm::log(rate / (1.0 - rate)) as f32
        };
        let mut dense = vec![0.0; self.dense_len];
        for (parameter_index, parameter) in (0..).zip(&self.parameters) {
            let seed = Seed::new(seed, Purpose::DenseWeights).fold_in(parameter_index);
            let bound = ((parameter.range.len() / parameter.shape[0]) as f32).sqrt().recip();
            for (element_index, value) in (0..).zip(&mut dense[parameter.range.clone()]) {
                *value = match parameter.initializer {
                    Initializer::Uniform => seed.fold_in(element_index).sample_uniform(bound),
                    Initializer::Constant(constant) => constant,
                    Initializer::LogOdds => compute_log_odds(element_index as usize),
                };
            }
        }
        dense
    }
}

/// Orders by prefix, then by the module path with layer indices as numbers, then by the last component.
fn get_sort_key(name: &str) -> impl Ord + use<> {
    let has_prefix = |prefix: &&str| format!("{name}.").starts_with(&format!("{prefix}."));
    let prefix_rank = PREFIX_ORDER.iter().position(has_prefix).unwrap_or(PREFIX_ORDER.len());
    let (module, suffix) = name.rsplit_once('.').unwrap_or(("", name));
    let path =
        Vec::from_iter(module.split('.').map(|part| part.parse::<usize>().map_err(|_| part.to_owned())));
    let suffix_rank = SUFFIX_ORDER.iter().position(|known| *known == suffix).unwrap_or(SUFFIX_ORDER.len());
    (prefix_rank, path, suffix_rank, suffix.to_owned())
}

#[test]
fn parameter_order_depends_on_names_only() {
    let expected = [
        "linear.values.weight",
        "cin.0.weight",
        "cin.0.bias",
        "head.cin.weight",
        "mlp.2.weight",
        "mlp.2.norm.weight",
        "mlp.2.norm.bias",
        "mlp.2.norm.running_mean",
        "mlp.2.norm.running_var",
        "mlp.10.weight",
        "head.mlp.weight",
        "head.linear.weight",
        "head.bias",
        "attention.0.key.weight",
        "head.attention.weight",
    ];
    let mut names = expected;
    names.sort_unstable();
    names.sort_by_key(|name| get_sort_key(name));
    assert_eq!(names, expected);
}
