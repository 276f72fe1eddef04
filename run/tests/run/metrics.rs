//! The accumulator against brute-force computations.

use anyhow::Result;
use ferrofm_core::error::ErrorKind;
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::{JobResources, Watchdog};
use ferrofm_run::{Metrics, PredictionAccumulator, Predictions};

const ROW_COUNT: usize = 200;

fn finish_accumulator(accumulator: PredictionAccumulator, label_names: &[&str]) -> Result<Metrics> {
    let label_names = Vec::from_iter(label_names.iter().map(ToString::to_string));
    accumulator.compute_metrics(&label_names, &JobResources::new(1, Watchdog::default())?)
}

pub fn compute_metrics(
    logits: &[f32],
    labels: &[f32],
    weights: &[f32],
    group_ids: &[u32],
) -> Result<Metrics> {
    let mut accumulator = PredictionAccumulator::default();
    accumulator.add_predictions(&Predictions {
        example_count: logits.len(),
        logits,
        labels,
        weights,
        group_ids,
    })?;
    finish_accumulator(accumulator, &["label"])
}

/// `ROW_COUNT` integers below `bound`.
fn sample_column(case: u64, column_index: u64, bound: u64) -> Vec<f32> {
    let seed = Seed::new(case, Purpose::Tests).fold_in(column_index);
    (0..ROW_COUNT as u64).map(|row_index| seed.fold_in(row_index).sample_index(bound) as f32).collect()
}

/// Compares every positive-negative pair of `row_indices`.
fn compute_pairwise_auc(
    row_indices: &[usize],
    logits: &[f32],
    labels: &[f32],
    weights: &[f32],
) -> Option<f64> {
    let (mut concordant_weight, mut total_weight) = (0.0, 0.0);
    for &positive in row_indices {
        for &negative in row_indices.iter().filter(|&&index| labels[positive] > labels[index]) {
            let weight = f64::from(weights[positive] * weights[negative]);
            total_weight += weight;
            concordant_weight +=
                weight * (f64::from(logits[positive].total_cmp(&logits[negative]) as i8) + 1.0) / 2.0;
        }
    }
    (total_weight > 0.0).then(|| concordant_weight / total_weight)
}

#[test]
fn auc_is_the_weighted_share_of_concordant_pairs_with_ties_counting_half() {
    for case in 0..20 {
        let (logits, labels, weights) =
            (sample_column(case, 0, 2 + case / 2), sample_column(case, 1, 2), sample_column(case, 2, 4));
        let expected =
            compute_pairwise_auc(&Vec::from_iter(0..ROW_COUNT), &logits, &labels, &weights).unwrap();
        assert!(
            (compute_metrics(&logits, &labels, &weights, &[]).unwrap().auc.unwrap() - expected).abs() < 1e-12
        );
    }
}

#[test]
fn group_auc_is_the_row_weighted_mean_over_groups_with_both_classes() {
    let mut single_class_group_count = 0;
    for case in 0..20 {
        let (logits, labels, weights) =
            (sample_column(case, 0, 2 + case / 2), sample_column(case, 1, 2), sample_column(case, 2, 4));
        let group_count = 1 + 4 * case;
        let group_ids = Vec::from_iter(sample_column(case, 3, group_count).into_iter().map(|id| id as u32));
        let (mut weighted_sum, mut row_count) = (0.0, 0.0);
        for group_id in 0..group_count as u32 {
            let row_indices = Vec::from_iter((0..ROW_COUNT).filter(|&index| group_ids[index] == group_id));
            match compute_pairwise_auc(&row_indices, &logits, &labels, &weights) {
                Some(auc) => {
                    (weighted_sum, row_count) =
                        (weighted_sum + auc * row_indices.len() as f64, row_count + row_indices.len() as f64)
                }
                None => single_class_group_count += usize::from(!row_indices.is_empty()),
            }
        }
        let metrics = compute_metrics(&logits, &labels, &weights, &group_ids).unwrap();
        assert!((metrics.group_auc.unwrap() - weighted_sum / row_count).abs() < 1e-12, "case {case}");
        assert_eq!(
            Metrics { group_auc: None, ..metrics },
            compute_metrics(&logits, &labels, &weights, &[]).unwrap()
        );
    }
    assert!(single_class_group_count > 100);
}

#[test]
fn each_label_has_its_own_metrics_in_any_order_of_batches() {
    let (logits, labels) =
        ([0, 1].map(|index| sample_column(0, index, 9)), [2, 3].map(|index| sample_column(0, index, 2)));
    let (weights, group_ids) =
        (sample_column(0, 4, 4), Vec::from_iter((0..ROW_COUNT as u32).map(|index| index % 7)));
    let mut accumulator = PredictionAccumulator::default();
    for range in [150..ROW_COUNT, 0..30, 30..30, 30..150] {
        let select_rows =
            |columns: &[Vec<f32>; 2]| columns.each_ref().map(|column| &column[range.clone()]).concat();
        let mut partial = PredictionAccumulator::default();
        let predictions = Predictions {
            example_count: range.len(),
            logits: &select_rows(&logits),
            labels: &select_rows(&labels),
            weights: &weights[range.clone()],
            group_ids: &group_ids[range.clone()],
        };
        partial.add_predictions(&predictions).unwrap();
        accumulator.append(partial);
    }
    let metrics = finish_accumulator(accumulator, &["click", "buy"]).unwrap();
    let [click, buy] =
        [0, 1].map(|index| compute_metrics(&logits[index], &labels[index], &weights, &group_ids).unwrap());
    assert_eq!(
        metrics,
        Metrics { labels: [("click".into(), click.clone()), ("buy".into(), buy)].into(), ..click }
    );
    assert_eq!(serde_json::from_str::<Metrics>(&serde_json::to_string(&metrics).unwrap()).unwrap(), metrics);
}

#[test]
fn rows_without_a_label_are_left_out_of_its_metrics() {
    let (logits, group_ids) =
        (sample_column(0, 0, 9), Vec::from_iter((0..ROW_COUNT as u32).map(|index| index % 7)));
    let [clicks, mut purchases] = [1, 2].map(|index| sample_column(0, index, 2));
    purchases[60..].fill(f32::NAN);
    let mut accumulator = PredictionAccumulator::default();
    let predictions = Predictions {
        example_count: ROW_COUNT,
        logits: &logits.repeat(3),
        labels: &[&clicks[..], &purchases, &[f32::NAN; ROW_COUNT]].concat(),
        weights: &[],
        group_ids: &group_ids,
    };
    accumulator.add_predictions(&predictions).unwrap();
    let metrics = finish_accumulator(accumulator, &["click", "buy", "absent"]).unwrap();
    let buy = compute_metrics(&logits[..60], &purchases[..60], &[], &group_ids[..60]).unwrap();
    assert_eq!(Vec::from_iter(metrics.labels.keys()), ["buy", "click"]);
    assert_eq!((metrics.row_count, &metrics.labels["buy"]), (ROW_COUNT as u64, &buy));
    assert!(metrics.list_values().contains(&("labels.buy.group_auc".into(), buy.group_auc)));
    assert!(metrics.to_string().contains(&format!(" | buy: {buy}")));
}

#[test]
fn json_omits_group_auc_and_labels_when_there_are_none() {
    for group_ids in [&[][..], &[1, 2]] {
        let json =
            serde_json::to_value(compute_metrics(&[0.0, 1.0], &[0.0, 1.0], &[], group_ids).unwrap()).unwrap();
        assert_eq!(
            Vec::from_iter(json.as_object().unwrap().keys()),
            [
                "rows",
                "auc",
                "logloss",
                "normalized_entropy",
                "accuracy",
                "predicted_over_observed",
                "calibration"
            ]
        );
    }
}

#[test]
fn predicting_the_positive_rate_is_calibrated_and_has_entropy_one() {
    let metrics = compute_metrics(&[-(3f32.ln()); 4], &[1.0, 0.0, 0.0, 0.0], &[], &[]).unwrap();
    assert!((metrics.logloss - 0.562_335).abs() < 1e-6);
    assert!((metrics.normalized_entropy.unwrap() - 1.0).abs() < 1e-6);
    assert!((metrics.predicted_over_observed.unwrap() - 1.0).abs() < 1e-6);
    assert_eq!((metrics.accuracy, metrics.auc), (0.75, Some(0.5)));
}

#[test]
fn single_class_has_a_logloss_and_explains_the_missing_auc() {
    let metrics = compute_metrics(&[0.0, 0.0], &[0.0, 0.0], &[], &[]).unwrap();
    assert_eq!(metrics.to_string(), "logloss 0.6931; no AUC, because all 2 rows have one label");
}

#[test]
fn nan_empty_input_and_mismatched_lengths_are_errors() {
    assert!(compute_metrics(&[f32::NAN], &[1.0], &[], &[]).unwrap_err().to_string().contains("NaN"));
    assert_eq!(ErrorKind::from(&compute_metrics(&[], &[], &[], &[]).unwrap_err()), ErrorKind::InvalidData);
    let error = compute_metrics(&[0.0, 1.0], &[0.0, 1.0], &[], &[1]).unwrap_err();
    assert_eq!(error.to_string(), "2 examples have 2 logits, 2 labels, 0 weights and 1 group ids");
}
