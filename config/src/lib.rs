//! A job's configuration. [`Settings`] are what the user asks for; with the defaults for a dataset's size, they
//! resolve to a [`Config`].
//!
//! ```
//! use ferrofm_config::{DefaultsContext, ModelKind, Settings, get_preset};
//!
//! let mut settings = Settings::default();
//! settings.add_toml(get_preset("xdeepfm-small")?)?;
//! settings.set_value("train.epochs", 2)?;
//!
//! let config = settings.resolve_config(DefaultsContext { train_row_count: 100_000, positive_rate: 0.25, ..Default::default() })?;
//! assert_eq!((config.model.kind, config.train.epoch_count, config.features.min_count), (ModelKind::Xdeepfm, 2, 10));
//! # anyhow::Ok(())
//! ```
#![forbid(unsafe_code)]

mod config;
mod defaults;
mod features;
mod settings;
mod training;

pub use config::Config;
pub use defaults::DefaultsContext;
pub use features::*;
pub use ferrofm_models::{Activation, FirstOrder, Head, ModelConfig, ModelKind, ValueConsumer};
pub use settings::{PRESETS, Settings, get_preset};
pub use training::*;

/// No reported probability is closer than this to 0 or 1, where the logloss can be infinite.
pub const MIN_PROBABILITY: f32 = 1e-7;
