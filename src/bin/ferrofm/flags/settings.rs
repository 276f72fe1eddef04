//! The flags that set keys of the configuration.

use std::path::PathBuf;

use anyhow::{Context, Result};
use ferrofm::{ModelKind, Settings, get_preset};

use super::common::parse_fraction;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Settings (flags override --config, which overrides --preset; defaults follow the data's size)"
)]
pub struct SettingFlags {
    /// A named configuration: see `ferrofm presets`.
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,

    /// A configuration file, in the form that `ferrofm presets NAME` prints.
    #[arg(long, value_name = "FILE.toml")]
    config: Option<PathBuf>,

    #[arg(long, value_name = "NAME", help = describe_models())]
    model: Option<String>,

    /// Passes over the training rows.
    #[arg(long = "epochs", value_name = "N")]
    epoch_count: Option<u64>,

    /// End after this many steps, if that is sooner.
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,

    /// The batch size: examples per step, over all micro-batches.
    #[arg(long = "batch", value_name = "N")]
    batch_size: Option<u64>,

    /// Micro-batches per step: the maximum number of workers that can compute at once. It affects the result.
    #[arg(long = "lanes", value_name = "N")]
    micro_batch_count: Option<u64>,

    /// Decides the initial weights, the order of the rows and dropout.
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Categories seen fewer times than this share the out-of-vocabulary row.
    #[arg(long, value_name = "N")]
    min_count: Option<u64>,

    /// Give only this many of each field's most frequent categories a row of their own.
    #[arg(long, value_name = "N")]
    max_ids: Option<u64>,

    /// The negative sampling rate: train on this fraction of the negative rows. Probabilities are corrected for it.
    #[arg(long = "keep-negatives", value_name = "SHARE", value_parser = parse_fraction)]
    negative_sampling_rate: Option<f64>,

    /// The arithmetic of matrix products: fp32, bf16, or on a GPU tf32.
    #[arg(long, value_name = "NAME")]
    precision: Option<String>,

    /// Any key of the configuration file, as in `--set sparse.rate=0.05`.
    #[arg(long = "set", value_name = "KEY=VALUE")]
    assignments: Vec<String>,
}

fn describe_models() -> String {
    let names = Vec::from_iter(ModelKind::ALL.iter().map(|kind| kind.as_str()));
    format!("One of {} [default: {}]", names.join(", "), ferrofm::Config::default().model.kind.as_str())
}

impl SettingFlags {
    pub fn read_settings(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        if let Some(name) = &self.preset {
            settings.add_toml(get_preset(name)?)?;
        }
        if let Some(path) = &self.config {
            let result = ferrofm_datasets::read_text(path)
                .map_err(Into::into)
                .and_then(|text| settings.add_toml(&text));
            result.with_context(|| format!("cannot use {}", path.display()))?;
        }
        let flag_values = serde_json::json!({
            "model.kind": self.model,
            "train.epochs": self.epoch_count,
            "train.max_steps": self.max_steps,
            "train.batch": self.batch_size,
            "train.lanes": self.micro_batch_count,
            "train.seed": self.seed,
            "train.precision": self.precision,
            "features.min_count": self.min_count,
            "features.max_ids": self.max_ids,
            "features.keep_negatives": self.negative_sampling_rate,
        });
        for (key, value) in
            flag_values.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
        {
            settings.set_value(key, value)?;
        }
        self.assignments.iter().try_for_each(|assignment| settings.add_assignment(assignment))?;
        Ok(settings)
    }
}
