//! Collects predictions and computes their exact metrics.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ferrofm_core::error::ErrorKind;
use ferrofm_core::{JobResources, MicroBatch};
use rayon::slice::ParallelSliceMut;

use crate::metrics::{Metrics, compute_constant_logloss, compute_probability};

const CALIBRATION_BIN_COUNT: usize = 20;

/// A model's outputs for some examples, with their targets.
pub struct Predictions<'a> {
    pub example_count: usize,
    /// `[label_count, example_count]`
    pub logits: &'a [f32],
    /// `[label_count, example_count]`. A row whose label is NaN is left out of that label's metrics.
    pub labels: &'a [f32],
    /// Empty if every weight is 1.
    pub weights: &'a [f32],
    /// Empty if the input has no group column.
    pub group_ids: &'a [u32],
}

impl<'a> Predictions<'a> {
    pub fn from_batch(batch: &'a MicroBatch, logits: &'a [f32]) -> Self {
        let MicroBatch { example_count, labels, weights, group_ids, .. } = batch;
        Self { example_count: *example_count, logits, labels, weights, group_ids }
    }
}

/// Holds 8 bytes per row and label, and 4 more per row with groups. The order of the rows does not affect the
/// metrics.
#[derive(Clone, Default)]
pub struct PredictionAccumulator {
    /// The rows of each label, in the order of `group_ids`.
    rows_by_label: Vec<Vec<PackedPrediction>>,
    group_ids: Vec<u32>,
}

impl PredictionAccumulator {
    pub fn add_predictions(&mut self, predictions: &Predictions) -> Result<()> {
        let &Predictions { example_count, logits, labels, weights, group_ids } = predictions;
        ensure!(
            logits.len() == labels.len()
                && logits.len().is_multiple_of(example_count)
                && [weights.len(), group_ids.len()].iter().all(|&len| len == 0 || len == example_count),
            "{example_count} examples have {} logits, {} labels, {} weights and {} group ids",
            logits.len(),
            labels.len(),
            weights.len(),
            group_ids.len()
        );
        if example_count == 0 {
            return Ok(());
        }
        let columns = logits.chunks_exact(example_count).zip(labels.chunks_exact(example_count));
        for (rows, (logits, labels)) in self.get_label_rows(columns.len()).iter_mut().zip(columns) {
            let weights = weights.iter().copied().chain(std::iter::repeat(1.0));
            let examples = logits.iter().zip(labels).zip(weights);
            rows.extend(
                examples.map(|((&logit, &label), weight)| PackedPrediction::new(logit, label, weight)),
            );
        }
        self.group_ids.extend_from_slice(group_ids);
        Ok(())
    }

    pub fn append(&mut self, other: Self) {
        for (rows, other_rows) in
            self.get_label_rows(other.rows_by_label.len()).iter_mut().zip(other.rows_by_label)
        {
            rows.extend(other_rows);
        }
        self.group_ids.extend(other.group_ids);
    }

    /// Returns the rows of at least `label_count` labels.
    fn get_label_rows(&mut self, label_count: usize) -> &mut [Vec<PackedPrediction>] {
        self.rows_by_label.resize(label_count.max(self.rows_by_label.len()), Vec::new());
        &mut self.rows_by_label
    }

    /// `label_names` are the labels of the input specification. The rows are sorted on the job's thread pool.
    pub fn compute_metrics(self, label_names: &[String], resources: &JobResources) -> Result<Metrics> {
        let Self { rows_by_label, group_ids } = self;
        let row_count = rows_by_label.first().ok_or_else(make_no_rows_error)?.len();
        ensure!(
            rows_by_label.len() == label_names.len()
                && rows_by_label.iter().all(|rows| rows.len() == row_count),
            "expected a prediction of each of the {} labels for all {row_count} rows",
            label_names.len()
        );
        ensure!(
            group_ids.is_empty() || group_ids.len() == row_count,
            "only {} of {row_count} rows have a group id",
            group_ids.len()
        );
        let label_metrics: Vec<_> = resources.thread_pool().install(|| {
            rows_by_label
                .into_iter()
                .map(|rows| compute_label_metrics(rows, &group_ids))
                .collect::<Result<_>>()
        })?;
        let mut metrics = label_metrics[0].clone().ok_or_else(make_no_rows_error)?;
        if label_metrics.len() > 1 {
            let named_metrics = label_names.iter().cloned().zip(label_metrics);
            metrics.labels = named_metrics.filter_map(|(name, metrics)| Some((name, metrics?))).collect();
        }
        Ok(metrics)
    }
}

fn make_no_rows_error() -> anyhow::Error {
    ErrorKind::InvalidData.make_error("there are no rows to score")
}

/// `None` if no row has the label and a weight.
fn compute_label_metrics(mut rows: Vec<PackedPrediction>, group_ids: &[u32]) -> Result<Option<Metrics>> {
    let group_auc = compute_group_auc(&rows, group_ids);
    rows.retain(|&row| row != PackedPrediction::UNLABELLED);
    rows.par_sort_unstable();
    let total = WeightSums::from_rows(&rows);
    if total.get_weight() == 0.0 {
        return Ok(None);
    }
    ensure!(
        total.predicted.is_finite(),
        "the model predicts NaN: lower the learning rates, or set train.clip"
    );
    let (mut loss_sum, mut correct_weight) = (0.0, 0.0);
    for (probability, WeightSums { positive, negative, .. }) in iter_tied_rows(&rows) {
        loss_sum -= positive * libm::log(probability) + negative * libm::log(1.0 - probability);
        correct_weight += if probability > 0.5 { positive } else { negative };
    }
    let (positive_rate, logloss) = (total.positive / total.get_weight(), loss_sum / total.get_weight());
    let bins = rows.chunks(rows.len().div_ceil(CALIBRATION_BIN_COUNT)).map(WeightSums::from_rows);
    let bins = bins.filter(|bin| bin.get_weight() > 0.0);
    Ok(Some(Metrics {
        row_count: rows.len() as u64,
        auc: compute_auc(&rows, &total),
        group_auc,
        logloss,
        normalized_entropy: total
            .has_both_classes()
            .then(|| logloss / compute_constant_logloss(positive_rate, positive_rate)),
        accuracy: correct_weight / total.get_weight(),
        predicted_over_observed: (total.positive > 0.0).then(|| total.predicted / total.positive),
        calibration: bins
            .map(|bin| (bin.predicted / bin.get_weight(), bin.positive / bin.get_weight()))
            .collect(),
        labels: BTreeMap::new(),
    }))
}

/// Each distinct probability of `sorted_rows`, with the sums of the rows that have it.
fn iter_tied_rows(sorted_rows: &[PackedPrediction]) -> impl Iterator<Item = (f64, WeightSums)> {
    let ties =
        sorted_rows.chunk_by(|left, right| left.get_probability_bits() == right.get_probability_bits());
    ties.map(|rows| (rows[0].get_probability(), WeightSums::from_rows(rows)))
}

/// The weighted share of positive-negative pairs that are ranked correctly, where a tie counts half.
fn compute_auc(sorted_rows: &[PackedPrediction], total: &WeightSums) -> Option<f64> {
    let (mut lower_negative_weight, mut concordant_weight) = (0.0, 0.0);
    for (_, WeightSums { positive, negative, .. }) in iter_tied_rows(sorted_rows) {
        concordant_weight += positive * (lower_negative_weight + negative / 2.0);
        lower_negative_weight += negative;
    }
    total.has_both_classes().then(|| concordant_weight / (total.positive * total.negative))
}

/// See [`Metrics::group_auc`]. `group_ids` is empty, or has the group of each of `rows`.
fn compute_group_auc(rows: &[PackedPrediction], group_ids: &[u32]) -> Option<f64> {
    let mut grouped_rows = Vec::from_iter(group_ids.iter().copied().zip(rows.iter().copied()));
    grouped_rows.retain(|&(_, row)| row != PackedPrediction::UNLABELLED);
    grouped_rows.par_sort_unstable();
    let (mut weighted_auc_sum, mut row_count, mut group_rows) = (0.0, 0, Vec::new());
    for group in grouped_rows.chunk_by(|left, right| left.0 == right.0) {
        group_rows.clear();
        group_rows.extend(group.iter().map(|&(_, row)| row));
        if let Some(auc) = compute_auc(&group_rows, &WeightSums::from_rows(&group_rows)) {
            weighted_auc_sum += auc * group.len() as f64;
            row_count += group.len();
        }
    }
    (row_count > 0).then(|| weighted_auc_sum / row_count as f64)
}

/// From the high bits: the probability (32 bits), the label (1 bit) and the weight without its sign (31
/// bits). The bits of non-negative floats are ordered like their values, so these sort by probability.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PackedPrediction(u64);

impl PackedPrediction {
    /// No other row has these bits, which are those of a weight that is NaN.
    const UNLABELLED: Self = Self(u64::MAX);

    fn new(logit: f32, label: f32, weight: f32) -> Self {
        if label.is_nan() {
            return Self::UNLABELLED;
        }
        let probability_bits = u64::from(compute_probability(logit).to_bits());
        Self(probability_bits << 32 | u64::from(label > 0.5) << 31 | u64::from(weight.abs().to_bits()))
    }

    fn get_probability_bits(self) -> u32 {
        (self.0 >> 32) as u32
    }

    fn get_probability(self) -> f64 {
        f32::from_bits(self.get_probability_bits()).into()
    }

    fn is_positive(self) -> bool {
        self.0 >> 31 & 1 == 1
    }

    fn get_weight(self) -> f64 {
        f32::from_bits(self.0 as u32).abs().into()
    }
}

/// The weights of the positive and the negative rows, and the weighted sum of the probabilities.
#[derive(Default)]
struct WeightSums {
    positive: f64,
    negative: f64,
    predicted: f64,
}

impl WeightSums {
    fn from_rows(rows: &[PackedPrediction]) -> Self {
        let mut sums = Self::default();
        for row in rows {
            *if row.is_positive() { &mut sums.positive } else { &mut sums.negative } += row.get_weight();
            sums.predicted += row.get_weight() * row.get_probability();
        }
        sums
    }

    fn get_weight(&self) -> f64 {
        self.positive + self.negative
    }

    fn has_both_classes(&self) -> bool {
        self.positive > 0.0 && self.negative > 0.0
    }
}
