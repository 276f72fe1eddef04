//! The quality metrics of a set of predictions.

use std::collections::BTreeMap;

use ferrofm_config::MIN_PROBABILITY;
use serde::{Deserialize, Serialize};

/// The sigmoid of `logit`, clamped so that its logloss is finite. It is the probability that is reported and
/// scored.
pub fn compute_probability(logit: f32) -> f32 {
    (1.0 / (1.0 + libm::expf(-logit))).clamp(MIN_PROBABILITY, 1.0 - MIN_PROBABILITY)
}

/// The logloss of always predicting `predicted_rate`, on rows of which `observed_rate` are positive.
pub(crate) fn compute_constant_logloss(predicted_rate: f64, observed_rate: f64) -> f64 {
    let predicted_rate = predicted_rate.clamp(MIN_PROBABILITY.into(), 1.0 - f64::from(MIN_PROBABILITY));
    -(observed_rate * libm::log(predicted_rate) + (1.0 - observed_rate) * libm::log(1.0 - predicted_rate))
}

/// The metrics of the main label, and with several labels those of each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    #[serde(rename = "rows")]
    pub row_count: u64,
    /// `None` if all rows are of one class, like the other metrics that need both classes.
    pub auc: Option<f64>,
    /// The mean AUC of the groups that have both classes, weighted by their row counts. `None` without such a
    /// group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group_auc: Option<f64>,
    pub logloss: f64,
    /// The logloss divided by that of always predicting the observed positive rate.
    pub normalized_entropy: Option<f64>,
    pub accuracy: f64,
    pub predicted_over_observed: Option<f64>,
    /// The mean predicted and observed positive rates, in bins of equal size sorted by prediction.
    pub calibration: Vec<(f64, f64)>,
    /// The metrics of each label by name. Empty if there is only one label. A label that no row has is absent.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, Metrics>,
}

impl Metrics {
    /// The scalar metrics with their JSON paths, such as `auc` and `labels.NAME.auc`. `group_auc` is listed only if it
    /// is present.
    pub fn list_values(&self) -> Vec<(String, Option<f64>)> {
        let mut values = vec![("auc", self.auc)];
        values.extend(self.group_auc.map(|group_auc| ("group_auc", Some(group_auc))));
        values.extend([
            ("logloss", Some(self.logloss)),
            ("normalized_entropy", self.normalized_entropy),
            ("accuracy", Some(self.accuracy)),
            ("predicted_over_observed", self.predicted_over_observed),
        ]);
        let label_values = self.labels.iter().flat_map(|(label, metrics)| {
            metrics
                .list_values()
                .into_iter()
                .map(move |(key, value)| (format!("labels.{label}.{key}"), value))
        });
        values.into_iter().map(|(key, value)| (key.into(), value)).chain(label_values).collect()
    }

    /// The score that selects the best model. Higher is better.
    pub fn get_selection_score(&self) -> f64 {
        self.auc.unwrap_or(0.0) - self.logloss
    }
}

impl std::fmt::Display for Metrics {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { logloss, row_count, .. } = self;
        match self.auc {
            Some(auc) => write!(formatter, "AUC {auc:.4}, logloss {logloss:.4}")?,
            None => write!(
                formatter,
                "logloss {logloss:.4}; no AUC, because all {row_count} rows have one label"
            )?,
        }
        self.group_auc.map_or(Ok(()), |group_auc| write!(formatter, ", group AUC {group_auc:.4}"))?;
        self.labels.iter().try_for_each(|(label, metrics)| write!(formatter, " | {label}: {metrics}"))
    }
}
