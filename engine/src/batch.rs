//! What goes into an engine and what comes out, and the loss.

use anyhow::{Result, ensure};
use ferrofm_core::random::Seed;
use ferrofm_core::{InputSpec, MicroBatch};

/// What the loss needs besides the micro-batch.
#[derive(Clone, Copy)]
pub struct LossOptions {
    /// Added to the logit in the loss: the correction for negative sampling.
    pub logit_offset: f32,
    /// The dropout masks are a pure function of this.
    pub dropout_seed: Seed,
}

/// The gradients of the loss summed over the examples. Every element is overwritten.
pub struct Gradients<'a> {
    /// Shaped like the micro-batch's table rows.
    pub rows: &'a mut [f32],
    /// Shaped like the dense weights. A statistic gets the micro-batch's own value times its example count.
    pub dense: &'a mut [f32],
}

/// Sums over the examples of a training micro-batch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BatchSums {
    /// The weighted logloss of the main label. The gradients are those of every label's.
    pub loss_sum: f64,
    /// Of the examples that have the main label.
    pub weight_sum: f64,
    /// The squared norm of the trainable parameters' gradients, if the engine has it. It is not finite if any gradient
    /// or statistic is not. A GPU's order of addition differs from a host's, so its value is the one to clip by.
    pub square_sum: Option<f32>,
}

/// One or more examples, in which every field reads exactly one row. No slice needs any alignment.
pub struct Inputs<'a> {
    pub example_count: usize,
    /// `[distinct rows, row_width]`
    pub rows: &'a [f32],
    /// For each field, the index in `rows` of each example's row.
    pub inverse_indices: Vec<&'a [u32]>,
    /// `[example_count, value_count]`
    pub values: &'a [f32],
}

impl<'a> Inputs<'a> {
    /// The inverse indices of a list remain to be replaced.
    pub fn from_batch(batch: &'a MicroBatch, rows: &'a [f32]) -> Self {
        let inverse_indices = batch.fields.iter().map(|lookup| &lookup.inverse_indices[..]).collect();
        Self { example_count: batch.example_count, rows, inverse_indices, values: &batch.values }
    }
}

#[derive(Clone, Copy)]
pub enum Loss {
    /// A label that is NaN is missing, and adds nothing.
    Logloss,
    /// The sum of each output times its label, for a graph whose outputs' gradients are known.
    Linear,
}

pub struct Targets<'a> {
    pub loss: Loss,
    pub example_count: usize,
    /// `[label_count, example_count]`
    pub labels: &'a [f32],
    /// Empty if every weight is 1.
    pub weights: &'a [f32],
    pub options: LossOptions,
}

impl Targets<'_> {
    /// For an engine that sums only the loss.
    pub fn complete_sums(&self, loss_sum: f64) -> BatchSums {
        let labelled = (0..self.example_count).filter(|&index| !self.labels[index].is_nan());
        let weight_sum = labelled.fold(0.0, |sum, index| sum + f64::from(self.get_weight(index)));
        BatchSums { loss_sum, weight_sum, square_sum: None }
    }

    fn get_weight(&self, example_index: usize) -> f32 {
        self.weights.get(example_index).copied().unwrap_or(1.0)
    }

    /// An output's term of [`BatchSums::loss_sum`], and the derivative of the loss by that output. `libm` rounds
    /// identically on every host. `compute_loss_gradient` in `gpu/kernels/lookup.cu` is the same for a GPU.
    #[inline]
    pub fn compute_loss(&self, label_index: usize, example_index: usize, logit: f32) -> (f64, f32) {
        let label = self.labels[label_index * self.example_count + example_index];
        if let Loss::Linear = self.loss {
            return (0.0, label);
        } else if label.is_nan() {
            return (0.0, 0.0);
        }
        let (weight, logit) = (self.get_weight(example_index), logit + self.options.logit_offset);
        let odds = libm::expf(-logit.abs());
        let derivative = weight * (if logit < 0.0 { odds } else { 1.0 } / (1.0 + odds) - label);
        if label_index > 0 {
            return (0.0, derivative);
        }
        let loss = logit.max(0.0) - logit * label + libm::log1pf(odds);
        (f64::from(weight) * f64::from(loss), derivative)
    }
}

pub fn check_len(description: &str, len: usize, expected_len: usize) -> Result<()> {
    ensure!(len == expected_len, "expected {expected_len} {description}, got {len}");
    Ok(())
}

/// Checks that `batch` has the shapes of `spec`, and reads only rows that `rows` has.
pub fn check_batch(spec: &InputSpec, batch: &MicroBatch, rows: &[f32], row_width: usize) -> Result<()> {
    check_len("fields", batch.fields.len(), spec.count_fields())?;
    check_len("values", batch.values.len(), batch.example_count * spec.count_values())?;
    check_len("table parameters", rows.len(), batch.ids.len() * row_width)?;
    for ((feature, _), lookup) in spec.iter_fields().zip(&batch.fields) {
        let (name, offsets, indices) = (&feature.name, &lookup.list_offsets, &lookup.inverse_indices);
        if feature.kind.is_list() {
            check_len("list offsets", offsets.len(), batch.example_count + 1)?;
            ensure!(
                offsets[0] == 0 && offsets.is_sorted(),
                "the list offsets of `{name}` do not increase from 0"
            );
            check_len("list entries", indices.len(), offsets[batch.example_count] as usize)?;
        } else {
            check_len("list offsets", offsets.len(), 0)?;
            check_len("inverse indices", indices.len(), batch.example_count)?;
        }
        let max_index = indices.iter().fold(0, |max, &index| index.max(max));
        ensure!(
            indices.is_empty() || (max_index as usize) < batch.ids.len(),
            "`{name}` reads row {max_index} of {} distinct rows",
            batch.ids.len()
        );
    }
    Ok(())
}
