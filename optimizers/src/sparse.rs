//! The optimisers of table rows, and the lazy L2 regularisation that they share.
//!
//! A row's *record* is its parameters, then its version, then the optimiser's state. `s` is the sum of the
//! squared gradients, starting from 1:
//!
//! | Optimiser   | State                                                     |
//! |-------------|-----------------------------------------------------------|
//! | row-adagrad | `s`                                                       |
//! | adagrad     | `s` for each parameter                                    |
//! | adam        | `s`, `β1ⁿ`, `β2ⁿ`, the first moments, the second moments  |
//!
//! The version is a `u32`: one more than the step of the row's last update, or 0. The regularisation
//! multiplies every row at every step by `exp(-λ · batch_size · learning_rate / √s)`. Since `s` changes only
//! in an update, the decay between two updates is a single factor, which reads compute and only updates
//! store.

use ferrofm_config::{Config, SparseOptimizer};
use ferrofm_core::TableSpec;
use ferrofm_core::math::compute_exp;
use ferrofm_core::random::Seed;

use crate::dense::{BETA1, BETA2, EPSILON};
use crate::lr_schedule::LearningRateSchedule;

/// Adam's learning rate has a different scale than Adagrad's. Its decay uses this one, so that `λ` means the
/// same.
const ADAM_DECAY_LEARNING_RATE: f64 = 0.03;
/// `s`, `β1ⁿ` and `β2ⁿ`.
const ADAM_SCALAR_COUNT: usize = 3;

/// The most rows whose decays are computed together.
pub const BLOCK_ROW_COUNT: usize = 64;

/// A row's decay since its last update: the factor, or for `adagrad` its exponent before the division by `√s`.
#[derive(Clone, Copy)]
pub struct PendingDecay(f32);

/// The optimiser of one table.
#[derive(Clone, Copy)]
pub struct RowOptimizer {
    pub kind: SparseOptimizer,
    /// The number of parameters in a row.
    pub row_width: usize,
    /// The number of floats in a record.
    pub record_len: usize,
    learning_rate: f64,
    /// `λ · batch_size · learning_rate`
    pub decay_rate: f64,
    init_bound: f32,
}

impl RowOptimizer {
    pub fn new(config: &Config, table: &TableSpec) -> Self {
        let (row_width, sparse) = (table.get_row_width(), &config.sparse);
        let (state_len, decay_learning_rate) = match sparse.optimizer {
            SparseOptimizer::RowAdagrad => (1, sparse.learning_rate),
            SparseOptimizer::Adagrad => (row_width, sparse.learning_rate),
            SparseOptimizer::Adam => (ADAM_SCALAR_COUNT + 2 * row_width, ADAM_DECAY_LEARNING_RATE),
        };
        Self {
            kind: sparse.optimizer,
            row_width,
            record_len: row_width + 1 + state_len,
            learning_rate: sparse.learning_rate,
            decay_rate: sparse.l2_regularization * f64::from(config.train.batch_size) * decay_learning_rate,
            init_bound: sparse.init_bound as f32,
        }
    }

    /// Calls `run_kernel`, which should be `#[inline(always)]`, compiled for the host's vector instructions.
    /// For the embedding dimensions 0, 8, 10 and 16 the row width is a constant, so that loops over a row are
    /// unrolled. Neither reorders or fuses any floating-point operation.
    #[inline(always)]
    pub fn dispatch_kernel(self, run_kernel: impl FnOnce(Self)) {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || match self.row_width {
                1 => run_kernel(Self { row_width: 1, ..self }),
                9 => run_kernel(Self { row_width: 9, ..self }),
                11 => run_kernel(Self { row_width: 11, ..self }),
                17 => run_kernel(Self { row_width: 17, ..self }),
                _ => run_kernel(self),
            },
        );
    }

    /// Fills the zeroed `record` with its initial values. The first-order weight stays 0.
    #[inline]
    pub fn initialize_record(&self, record: &mut [f32], seed: Seed) {
        let (weights, state) = self.split_record(record);
        for (index, weight) in weights.iter_mut().enumerate().skip(1) {
            *weight = seed.fold_in(index as u64).sample_uniform(self.init_bound);
        }
        match self.kind {
            SparseOptimizer::RowAdagrad | SparseOptimizer::Adagrad => state.fill(1.0),
            SparseOptimizer::Adam => state[..ADAM_SCALAR_COUNT].fill(1.0),
        }
    }

    /// Returns the parameters and the optimiser's state.
    #[inline(always)]
    fn split_record<'a>(&self, record: &'a mut [f32]) -> (&'a mut [f32], &'a mut [f32]) {
        let (weights, version_and_state) = record.split_at_mut(self.row_width);
        (weights, &mut version_and_state[1..])
    }

    #[inline]
    pub fn get_row_version(&self, record: &[f32]) -> u32 {
        record[self.row_width].to_bits()
    }

    /// The decay of each of `records` at the schedule's current step. It takes a block, so that the roots and
    /// exponentials are vectorised.
    #[inline(always)]
    pub fn compute_decays<'a>(
        &self,
        records: impl ExactSizeIterator<Item = &'a [f32]>,
        schedule: &LearningRateSchedule,
    ) -> [PendingDecay; BLOCK_ROW_COUNT] {
        let (mut decays, mut square_sums) = ([PendingDecay(0.0); BLOCK_ROW_COUNT], [1.0; BLOCK_ROW_COUNT]);
        let vector_count = records.len().div_ceil(16);
        for (record, (decay, square_sum)) in records.zip(decays.iter_mut().zip(&mut square_sums)) {
            let last_step = self.get_row_version(record).saturating_sub(1);
            decay.0 = (-self.decay_rate * schedule.sum_factors_since(last_step as usize)) as f32;
            *square_sum = record[self.row_width + 1];
        }
        if self.kind != SparseOptimizer::Adagrad {
            let vectors = decays.as_chunks_mut::<16>().0.iter_mut().zip(square_sums.as_chunks::<16>().0);
            for (decays, square_sums) in vectors.take(vector_count) {
                for (decay, square_sum) in decays.iter_mut().zip(square_sums) {
                    decay.0 = compute_exp(decay.0 / square_sum.sqrt());
                }
            }
        }
        decays
    }

    #[inline(always)]
    fn decay_weights(&self, weights: &mut [f32], PendingDecay(decay): PendingDecay, state: &[f32]) {
        if self.kind == SparseOptimizer::Adagrad {
            for (weight, square_sum) in weights.iter_mut().zip(state) {
                *weight *= compute_exp(decay / square_sum.sqrt());
            }
        } else {
            weights.iter_mut().for_each(|weight| *weight *= decay);
        }
    }

    /// Writes the parameters of `record`, after its `decay`, to `row`.
    #[inline(always)]
    pub fn read_row(&self, record: &[f32], decay: PendingDecay, row: &mut [f32]) {
        row.copy_from_slice(&record[..self.row_width]);
        self.decay_weights(row, decay, &record[self.row_width + 1..]);
    }

    /// Stores in `record` its parameters after its `decay`, and `new_version`.
    #[inline(always)]
    pub fn apply_pending_decay(&self, record: &mut [f32], decay: PendingDecay, new_version: u32) {
        let (weights, state) = self.split_record(record);
        self.decay_weights(weights, decay, state);
        record[self.row_width] = f32::from_bits(new_version);
    }

    pub fn scale_learning_rate(&self, lr_factor: f64) -> f32 {
        (self.learning_rate * lr_factor) as f32
    }

    /// Updates `record`, which has no pending decay. `gradients` are summed over the batch.
    #[inline(always)]
    pub fn apply_gradient(&self, record: &mut [f32], gradients: &[f32], learning_rate: f32) {
        let (weights, state) = self.split_record(record);
        let compute_mean_square =
            || gradients.iter().map(|gradient| gradient * gradient).sum::<f32>() / self.row_width as f32;
        match self.kind {
            SparseOptimizer::RowAdagrad => {
                state[0] += compute_mean_square();
                let step_size = learning_rate / state[0].sqrt();
                weights
                    .iter_mut()
                    .zip(gradients)
                    .for_each(|(weight, gradient)| *weight -= step_size * gradient);
            }
            SparseOptimizer::Adagrad => {
                for ((weight, square_sum), gradient) in weights.iter_mut().zip(state).zip(gradients) {
                    *square_sum += gradient * gradient;
                    *weight -= learning_rate * gradient / square_sum.sqrt();
                }
            }
            SparseOptimizer::Adam => {
                let (scalars, moments) = state.split_at_mut(ADAM_SCALAR_COUNT);
                scalars[0] += compute_mean_square();
                // The floor is too small to change `1 - βⁿ`, and keeps the powers from becoming slow
                // subnormals.
                scalars[1] = (scalars[1] * BETA1).max(1e-20);
                scalars[2] = (scalars[2] * BETA2).max(1e-20);
                let (step_size, second_moment_correction) =
                    (learning_rate / (1.0 - scalars[1]), 1.0 / (1.0 - scalars[2]));
                let (first_moments, second_moments) = moments.split_at_mut(self.row_width);
                for (((weight, first), second), gradient) in
                    weights.iter_mut().zip(first_moments).zip(second_moments).zip(gradients)
                {
                    *first = BETA1 * *first + (1.0 - BETA1) * gradient;
                    *second = BETA2 * *second + (1.0 - BETA2) * gradient * gradient;
                    *weight -= step_size * *first / ((*second * second_moment_correction).sqrt() + EPSILON);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ferrofm_core::random::Purpose;

    use super::*;

    /// The reference is each optimiser in float64, with the decay applied at every step.
    #[test]
    fn lazy_decay_matches_eager_decay() {
        for kind in [SparseOptimizer::RowAdagrad, SparseOptimizer::Adagrad, SparseOptimizer::Adam] {
            let mut config = Config::default();
            (config.sparse.optimizer, config.sparse.learning_rate) = (kind, 0.02);
            (config.sparse.l2_regularization, config.sparse.init_bound) = (5e-3, 0.5);
            let optimizer = RowOptimizer::new(
                &config,
                &TableSpec { name: "table".into(), row_count: 1, embedding_dim: 3 },
            );
            let mut schedule = LearningRateSchedule::new(&config.train, 200, vec![150]);
            let seed = Seed::new(1, Purpose::Tests);
            let mut record = vec![0.0; optimizer.record_len];
            optimizer.initialize_record(&mut record, seed);
            let mut weights: Vec<f64> = record[..4].iter().map(|&weight| weight.into()).collect();
            let (mut square_sums, mut first_moments, mut second_moments) = ([1.0f64; 4], [0.0; 4], [0.0; 4]);
            let mut update_count = 0;
            for step in 0..200 {
                schedule.set_current_step(step);
                let mut row = [0.0; 4];
                let [decay, ..] = optimizer.compute_decays([&record[..]].into_iter(), &schedule);
                optimizer.read_row(&record, decay, &mut row);
                for (lazy, eager) in row.iter().zip(&weights) {
                    assert!(
                        (f64::from(*lazy) - eager).abs() < 1e-6,
                        "{kind:?} at step {step}: {lazy}, expected {eager}"
                    );
                }
                let lr_factor = schedule.get_factor(step);
                if seed.fold_in(step).sample_index(5) == 0 {
                    let gradients =
                        [0, 1, 2, 3].map(|index| seed.fold_in(step).fold_in(index).sample_uniform(2.0));
                    optimizer.apply_pending_decay(&mut record, decay, step as u32 + 1);
                    optimizer.apply_gradient(
                        &mut record,
                        &gradients,
                        optimizer.scale_learning_rate(lr_factor),
                    );
                    let gradients = gradients.map(f64::from);
                    let mean_square = gradients.iter().map(|gradient| gradient * gradient).sum::<f64>() / 4.0;
                    update_count += 1;
                    for (index, gradient) in gradients.into_iter().enumerate() {
                        square_sums[index] +=
                            if kind == SparseOptimizer::Adagrad { gradient * gradient } else { mean_square };
                        first_moments[index] = 0.9 * first_moments[index] + 0.1 * gradient;
                        second_moments[index] = 0.999 * second_moments[index] + 0.001 * gradient * gradient;
                        let first = first_moments[index] / (1.0 - 0.9f64.powi(update_count));
                        let second = second_moments[index] / (1.0 - 0.999f64.powi(update_count));
                        let direction = match kind {
                            SparseOptimizer::Adam => first / (second.sqrt() + 1e-8),
                            _ => gradient / square_sums[index].sqrt(),
                        };
                        weights[index] -= 0.02 * lr_factor * direction;
                    }
                }
                let learning_rate = if kind == SparseOptimizer::Adam { 0.03 } else { 0.02 } * lr_factor;
                for (weight, square_sum) in weights.iter_mut().zip(square_sums) {
                    *weight *= (-5e-3 * 256.0 * learning_rate / square_sum.sqrt()).exp();
                }
            }
        }
    }
}
