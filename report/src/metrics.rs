//! The training and validation metrics by step, and their JSON lines.

use ferrofm_run::{Plan, Progress};
use serde_json::json;

/// The metrics of one split at one step.
pub struct MetricRecord {
    pub step: u64,
    pub split: &'static str,
    /// Unix time in seconds.
    pub time: f64,
    pub values: Vec<(String, f64)>,
}

/// Returns the records sorted by step and then by split. Undefined metrics are omitted.
pub fn collect_records(progress: &Progress) -> Vec<MetricRecord> {
    let train_records = progress.loss_curve.iter().map(|point| MetricRecord {
        step: point.step,
        split: "train",
        time: point.time,
        values: vec![("logloss".into(), point.loss), ("rows_per_second".into(), point.rows_per_second)],
    });
    let valid_records = progress.validations.iter().map(|validation| {
        let values = validation.metrics.list_values().into_iter();
        MetricRecord {
            step: validation.step,
            split: "valid",
            time: validation.time,
            values: values.filter_map(|(name, value)| Some((name, value?))).collect(),
        }
    });
    let mut records: Vec<_> = train_records.chain(valid_records).collect();
    records.sort_by_key(|record| (record.step, record.split));
    records
}

/// Formats each of `records` as a JSON object on a line of its own.
pub fn format_json_lines(records: &[MetricRecord], plan: &Plan) -> String {
    let mut text = String::new();
    for MetricRecord { step, split, time, values } in records {
        let mut object =
            json!({ "step": step, "epoch": plan.get_epoch(*step), "split": split, "time": time });
        for (name, value) in values {
            object[name] = (*value).into();
        }
        text += &format!("{object}\n");
    }
    text
}
