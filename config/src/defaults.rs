//! The defaults, which follow the size of the data. `docs/models.md` has the measurements behind them.

use anyhow::{Result, ensure};
use ferrofm_core::error::ErrorKind;
use ferrofm_models::{ModelConfig, ModelKind, ValueConsumer};

use crate::config::Config;
use crate::settings::Settings;
use crate::training::{LrSchedule, SparseOptimizer, TrainConfig};

/// The dense learning rate grows with this power of the batch size.
const DENSE_RATE_EXPONENT: f64 = 0.75;
const MAX_SCALED_DENSE_RATE: f64 = 0.015;
/// The time constant of Adam's second moment, by which its estimate is reliable.
const MAX_WARMUP_STEP_COUNT: u64 = 1000;

/// All that defaults may depend on. The host's core count is not here, so that hosts agree on the model.
#[derive(Clone, Copy, Default)]
pub struct DefaultsContext {
    pub train_row_count: u64,
    pub positive_rate: f64,
    pub has_gpu: bool,
    pub has_histories: bool,
}

impl Settings {
    /// These settings, with defaults for the rest.
    pub fn resolve_config(&self, context: DefaultsContext) -> Result<Config> {
        // Downsampled data overfits like data of its reduced size.
        let negative_sampling_rate = self.apply_to(&Config::default())?.features.negative_sampling_rate;
        let dropped_fraction = (1.0 - negative_sampling_rate) * (1.0 - context.positive_rate);
        let row_count = (context.train_row_count as f64 * (1.0 - dropped_fraction)) as u64;
        let mut defaults = get_defaults_for_size(row_count);
        // Some defaults follow from other settings.
        adapt_to_model(&mut defaults, self.apply_to(&Config::default())?.model.kind, context.has_histories);
        let requested = self.apply_to(&defaults)?;
        if requested.train.batch_size > defaults.train.batch_size && !self.has_key("dense.rate") {
            scale_to_batch_size(&mut defaults, requested.train.batch_size);
            defaults.train.warmup_steps = count_warmup_steps(&requested.train, row_count);
        }
        defaults.train.micro_batch_count = get_default_micro_batch_count(&requested, context.has_gpu);
        if requested.train.lr_schedule == LrSchedule::Plateau {
            defaults.train.validations_per_epoch = 1;
        }
        defaults.train.early_stopping_rounds =
            self.apply_to(&defaults)?.train.validations_per_epoch.saturating_mul(3);
        if requested.sparse.optimizer == SparseOptimizer::Adam {
            defaults.sparse.learning_rate = 2e-3;
        }
        let mut config = self.apply_to(&defaults)?;
        config.model.fill_default_options();
        config.check_values()?;
        ensure!(
            config.model.kind != ModelKind::Fnn,
            ErrorKind::Usage.make_error(
                "an fnn starts from a trained fm: train with option `model` fm, then with option `model` fnn \
                 option `init_from` that run"
            )
        );
        Ok(config)
    }

    /// These settings for a run that starts from the model of a run with the configuration `parent`.
    pub fn resolve_warm_start_config(&self, parent: &Config, context: DefaultsContext) -> Result<Config> {
        let mut inherited = parent.clone();
        inherited.train.max_steps = 0;
        let requested = self.apply_to(&inherited)?;
        if requested.train.batch_size != parent.train.batch_size {
            scale_to_batch_size(&mut inherited, requested.train.batch_size);
            inherited.train.micro_batch_count = get_default_micro_batch_count(&requested, context.has_gpu);
        }
        // A trained model learns all that it can from new rows in one epoch.
        if requested.model.kind == parent.model.kind {
            inherited.train.epoch_count = 1;
        }
        if parent.train.warmup_steps > 0 || requested.train.batch_size > parent.train.batch_size {
            inherited.train.warmup_steps =
                count_warmup_steps(&self.apply_to(&inherited)?.train, context.train_row_count);
        }
        let config = self.apply_to(&inherited)?;
        config.check_values()?;

        // The requested configuration, with the parent's value for every setting that must not change.
        let mut allowed = config.clone();
        if (parent.model.kind, config.model.kind) == (ModelKind::Fm, ModelKind::Fnn) {
            allowed.model.embedding_dim = parent.model.embedding_dim;
        } else {
            allowed.model =
                ModelConfig { dropout_rates: config.model.dropout_rates.clone(), ..parent.model.clone() };
        }
        (allowed.features.value_transform, allowed.features.buckets) =
            (parent.features.value_transform, parent.features.buckets);
        allowed.sparse.optimizer = parent.sparse.optimizer;
        let differences = allowed.list_differences(&config);
        ensure!(
            differences.is_empty(),
            ErrorKind::Usage.make_error(format!(
                "option `init_from` keeps the earlier model's shape, but {}",
                differences.join("; ")
            ))
        );
        Ok(config)
    }
}

fn adapt_to_model(Config { model, dense, sparse, .. }: &mut Config, kind: ModelKind, has_histories: bool) {
    // No linear or fm term carries the gradient past the layers, which without batch norm learn slowly from small
    // embeddings.
    if kind == ModelKind::Mmoe {
        (model.mlp_sizes, model.batch_norm, dense.learning_rate) = (vec![128, 64], true, 3e-3);
    }
    // A history's signal is all in how its embeddings interact with the candidate's, and pooling divides each entry's
    // gradient by the history's length. Larger steps need a larger L2 coefficient.
    if has_histories {
        (dense.learning_rate, sparse.learning_rate) = (5e-3, 0.2);
        sparse.l2_regularization *= 2.0;
    }
}

fn get_defaults_for_size(row_count: u64) -> Config {
    let mut config = Config::default();
    let Config { model, features, train, sparse, .. } = &mut config;
    (model.embedding_dim, model.dropout_rates) = (16, vec![0.1]);
    (train.batch_size, train.epoch_count, train.validations_per_epoch, features.min_count) = match row_count {
        ..20_000 => (64, 4, 1, 3),
        20_000..60_000 => (128, 3, 1, 3),
        60_000..2_000_000 => (256, 3, 1, 10),
        2_000_000..20_000_000 => (1024, 2, 2, 10),
        _ => (2048, 2, 4, 10),
    };
    // More data has interactions to learn, and larger initial embeddings learn them sooner.
    (sparse.learning_rate, sparse.init_bound) = if row_count < 300_000 { (0.03, 0.01) } else { (0.05, 0.05) };
    // The best L2 coefficient falls a little more slowly than the data grows. The fit is good to two digits.
    sparse.l2_regularization =
        round_to_two_digits((1.1 * libm::pow(row_count.max(1) as f64, -0.7)).min(2e-3));
    config
}

/// Adapts the dense learning rate of `config` from its own batch size to `batch_size`. The tables need nothing: Adagrad
/// steps along a row's summed gradient, and the L2 decay of a step is proportional to the batch size.
fn scale_to_batch_size(config: &mut Config, batch_size: u32) {
    let (learning_rate, ratio) =
        (config.dense.learning_rate, f64::from(batch_size) / f64::from(config.train.batch_size));
    let scaled_rate = round_to_two_digits(learning_rate * libm::pow(ratio, DENSE_RATE_EXPONENT));
    config.dense.learning_rate = scaled_rate.min(MAX_SCALED_DENSE_RATE.max(learning_rate));
}

/// A tenth of the steps over `row_count` rows, up to a limit.
fn count_warmup_steps(train: &TrainConfig, row_count: u64) -> u64 {
    let steps_per_epoch = row_count.div_ceil(train.batch_size.max(1).into()).min(u32::MAX.into());
    (train.count_steps(steps_per_epoch) / 10).min(MAX_WARMUP_STEP_COUNT)
}

fn round_to_two_digits(value: f64) -> f64 {
    format!("{value:.1e}").parse().unwrap_or(value)
}

/// One for a GPU. For a CPU two or more, so that reading them is parallel too. Large ones have fewer distinct rows per
/// example, but with batch norm a micro-batch must fit in a cache.
fn get_default_micro_batch_count(Config { model, train, .. }: &Config, has_gpu: bool) -> u32 {
    let has_batch_norm = model.batch_norm || model.value_consumers.contains(&ValueConsumer::Projection);
    let max_size = match train.batch_size {
        _ if !has_batch_norm => 2048,
        ..=512 => 128,
        513..=2048 => 256,
        _ => 512,
    };
    if has_gpu { 1 } else { train.batch_size.div_ceil(max_size).max(2).min(train.batch_size.max(1)) }
}

#[test]
fn dense_rate_and_warmup_follow_a_larger_batch_unless_the_rate_is_given() {
    let context = DefaultsContext { train_row_count: 4_500_000, positive_rate: 0.25, ..Default::default() };
    let parse_settings = |assignments: &str| {
        let mut settings = Settings::default();
        assignments.split_whitespace().for_each(|text| settings.add_assignment(text).unwrap());
        settings
    };
    let extract_values =
        |Config { dense, train, .. }| (dense.learning_rate, train.warmup_steps, train.micro_batch_count);
    for (assignments, expected) in [
        ("", (1e-3, 0, 2)),
        ("train.batch=512", (1e-3, 0, 2)),
        ("train.batch=8192", (4.8e-3, 110, 4)),
        ("train.batch=8192 train.max_steps=50 model.batch_norm=true", (4.8e-3, 5, 16)),
        ("train.batch=8192 dense.rate=0.002", (2e-3, 0, 4)),
        ("train.batch=1048576", (MAX_SCALED_DENSE_RATE, 1, 512)),
    ] {
        let config = parse_settings(assignments).resolve_config(context).unwrap();
        assert_eq!(extract_values(config), expected, "{assignments}");
    }
    let parent = Settings::default().resolve_config(context).unwrap();
    let child = parse_settings("train.batch=8192").resolve_warm_start_config(&parent, context).unwrap();
    assert_eq!(extract_values(child), (4.8e-3, 55, 4));
}

#[test]
fn histories_and_mmoe_change_the_defaults_but_not_given_settings() {
    let context = DefaultsContext { train_row_count: 127_000, has_histories: true, ..Default::default() };
    let mut settings = Settings::default();
    settings.add_toml("model.kind = 'mmoe'\ndense.rate = 0.002").unwrap();
    let Config { model, dense, sparse, .. } = settings.resolve_config(context).unwrap();
    assert_eq!((model.mlp_sizes, model.batch_norm), (vec![128, 64], true));
    assert_eq!((dense.learning_rate, sparse.learning_rate, sparse.l2_regularization), (0.002, 0.2, 5.8e-4));
}

#[test]
fn negative_sampling_takes_the_defaults_of_the_remaining_rows() {
    let mut downsampled = Settings::default();
    downsampled.set_value("features.keep_negatives", 0.1).unwrap();
    let create_context =
        |train_row_count| DefaultsContext { train_row_count, positive_rate: 0.03, ..Default::default() };
    let expected = Settings::default().resolve_config(create_context(127_000)).unwrap();
    assert_eq!(downsampled.resolve_config(create_context(1_000_000)).unwrap().sparse, expected.sparse);
    assert_eq!(
        (expected.sparse.l2_regularization, expected.train.batch_size, expected.train.micro_batch_count),
        (2.9e-4, 256, 2)
    );
}
