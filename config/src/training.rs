//! The `[train]`, `[dense]` and `[sparse]` sections: the training loop and the optimisers.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The maximum number of micro-batches per step.
pub const MAX_MICRO_BATCH_COUNT: u32 = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrainConfig {
    pub seed: u64,
    #[serde(rename = "epochs")]
    pub epoch_count: u32,
    /// The job ends after this many steps, if that is sooner; 0 is no limit.
    pub max_steps: u64,
    /// Examples per step, over all micro-batches.
    #[serde(rename = "batch")]
    pub batch_size: u32,
    #[serde(rename = "lanes")]
    pub micro_batch_count: u32,
    #[serde(rename = "schedule")]
    pub lr_schedule: LrSchedule,
    pub warmup_steps: u64,
    pub validations_per_epoch: u32,
    /// The job stops after this many validations in a row without improvement; 0 is never.
    #[serde(rename = "patience")]
    pub early_stopping_rounds: u32,
    /// The largest norm of a micro-batch's mean gradient; 0 is no clipping.
    #[serde(rename = "clip")]
    pub max_grad_norm: f64,
    pub precision: Precision,
    /// The type in which rows, weights and sparse gradients travel between workers and shards.
    #[serde(rename = "wire")]
    pub wire_dtype: WireDtype,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LrSchedule {
    Constant,
    /// Falls to zero at the last step.
    Linear,
    /// Decays tenfold after each validation that does not improve.
    Plateau,
}

/// The arithmetic of matrix products.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Precision {
    Fp32,
    Tf32,
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WireDtype {
    Fp32,
    Bf16,
}

/// Adam, for everything but the tables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DenseConfig {
    #[serde(rename = "rate")]
    pub learning_rate: f64,
    /// An L2 penalty on the weights, added to their mean gradient.
    pub weight_decay: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SparseConfig {
    pub optimizer: SparseOptimizer,
    #[serde(rename = "rate")]
    pub learning_rate: f64,
    /// The coefficient of the lazy L2 regularisation, `λ`.
    #[serde(rename = "penalty")]
    pub l2_regularization: f64,
    /// A row's embedding starts uniform within plus or minus this.
    #[serde(rename = "init")]
    pub init_bound: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SparseOptimizer {
    RowAdagrad,
    Adagrad,
    Adam,
}

impl Default for TrainConfig {
    fn default() -> Self {
        Self {
            seed: 0,
            epoch_count: 1,
            max_steps: 0,
            batch_size: 256,
            micro_batch_count: 2,
            lr_schedule: LrSchedule::Linear,
            warmup_steps: 0,
            validations_per_epoch: 1,
            early_stopping_rounds: 0,
            max_grad_norm: 0.0,
            precision: Precision::Fp32,
            wire_dtype: WireDtype::Fp32,
        }
    }
}

impl Default for DenseConfig {
    fn default() -> Self {
        Self { learning_rate: 1e-3, weight_decay: 0.0 }
    }
}

impl Default for SparseConfig {
    fn default() -> Self {
        Self {
            optimizer: SparseOptimizer::RowAdagrad,
            learning_rate: 0.03,
            l2_regularization: 1e-4,
            init_bound: 0.01,
        }
    }
}

impl TrainConfig {
    /// The number of steps in a job that does not stop early.
    pub fn count_steps(&self, steps_per_epoch: u64) -> u64 {
        let max_step_count = Some(self.max_steps).filter(|&count| count > 0).unwrap_or(u64::MAX);
        max_step_count.min(steps_per_epoch * u64::from(self.epoch_count))
    }

    pub(crate) fn check_values(&self) -> Result<()> {
        ensure!(
            (1..=10_000).contains(&self.epoch_count),
            "train.epochs must be from 1 to 10,000; it is {}",
            self.epoch_count
        );
        ensure!(
            (1..=1 << 20).contains(&self.batch_size),
            "train.batch must be from 1 to 1,048,576; it is {}",
            self.batch_size
        );
        ensure!(
            (1..=MAX_MICRO_BATCH_COUNT).contains(&self.micro_batch_count),
            "train.lanes must be from 1 to {MAX_MICRO_BATCH_COUNT}; it is {}",
            self.micro_batch_count
        );
        ensure!(
            self.micro_batch_count <= self.batch_size,
            "train.lanes ({}) exceeds train.batch ({})",
            self.micro_batch_count,
            self.batch_size
        );
        ensure!(
            (1..=1000).contains(&self.validations_per_epoch),
            "train.validations_per_epoch must be from 1 to 1,000; it is {}",
            self.validations_per_epoch
        );
        check_non_negative("train.clip", self.max_grad_norm)
    }
}

impl DenseConfig {
    pub(crate) fn check_values(&self) -> Result<()> {
        check_non_negative("dense.rate", self.learning_rate)?;
        check_non_negative("dense.weight_decay", self.weight_decay)
    }
}

impl SparseConfig {
    pub(crate) fn check_values(&self) -> Result<()> {
        check_non_negative("sparse.rate", self.learning_rate)?;
        check_non_negative("sparse.penalty", self.l2_regularization)?;
        check_non_negative("sparse.init", self.init_bound)
    }
}

fn check_non_negative(key: &str, value: f64) -> Result<()> {
    ensure!((value as f32).is_finite() && value >= 0.0, "{key} must be a number, 0 or more; it is {value}");
    Ok(())
}
