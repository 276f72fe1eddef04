//! The charts of a job's status: logloss, AUC, calibration and throughput.

use ferrofm_run::{JobStatus, JournalEntry, JournalEntryKind, LossPoint, Metrics, Progress};

use crate::chart::{BLUE, Chart, GRAY, GREEN, ORANGE, RED, Series};

/// Training curves are averaged to at most this many points, because single batches are mostly noise.
const MAX_CURVE_POINT_COUNT: usize = 120;
/// The height of recovery markers as a fraction of the peak throughput, which separates them from the
/// checkpoint markers at 0.
const RECOVERY_MARKER_HEIGHT: f64 = 0.08;

/// Omits the series and the charts that have no points.
pub fn build_charts(status: &JobStatus) -> Vec<Chart> {
    let progress = &status.progress;
    let mut charts = vec![
        build_logloss_chart(progress),
        build_auc_chart(progress),
        build_calibration_chart(progress),
        build_throughput_chart(status),
    ];
    charts.iter_mut().for_each(|chart| chart.series.retain(|series| !series.points.is_empty()));
    charts.retain(|chart| !chart.series.is_empty());
    charts
}

fn build_logloss_chart(progress: &Progress) -> Chart {
    let valid_points =
        progress.validations.iter().map(|validation| (validation.step as f64, validation.metrics.logloss));
    Chart {
        title: "Logloss",
        x_label: "step",
        series: vec![
            Series::new_line("training", BLUE, downsample_curve(progress, |point| point.loss)),
            Series::new_line("validation", ORANGE, valid_points),
        ],
    }
}

fn build_auc_chart(progress: &Progress) -> Chart {
    let list_points = |get_auc: fn(&Metrics) -> Option<f64>| {
        let validations = progress.validations.iter();
        validations
            .filter_map(move |validation| Some((validation.step as f64, get_auc(&validation.metrics)?)))
    };
    Chart {
        title: "AUC",
        x_label: "step",
        series: vec![
            Series::new_line("validation", ORANGE, list_points(|metrics| metrics.auc)),
            Series::new_line("validation, within groups", GREEN, list_points(|metrics| metrics.group_auc)),
        ],
    }
}

fn build_calibration_chart(progress: &Progress) -> Chart {
    let bins =
        progress.get_best_validation().map(|best| best.metrics.calibration.clone()).unwrap_or_default();
    let max_rate = bins.last().map(|&(predicted, observed)| predicted.max(observed));
    let diagonal = max_rate.into_iter().flat_map(|max_rate| [(0.0, 0.0), (max_rate, max_rate)]);
    Chart {
        title: "Observed click rate of the best model",
        x_label: "predicted click rate",
        series: vec![
            Series::new_line("perfectly calibrated", GRAY, diagonal),
            Series::new_line("validation", ORANGE, bins),
        ],
    }
}

fn build_throughput_chart(status: &JobStatus) -> Chart {
    let throughput = downsample_curve(&status.progress, |point| point.rows_per_second);
    let max_throughput = throughput.iter().map(|point| point.1).fold(1.0, f64::max);
    let (checkpoints, recoveries): (Vec<&JournalEntry>, Vec<_>) =
        status.journal.iter().partition(|entry| entry.kind == JournalEntryKind::Checkpoint);
    let checkpoint_points = checkpoints.iter().map(|entry| (entry.step as f64, 0.0));
    let recovery_points =
        recoveries.iter().map(|entry| (entry.step as f64, RECOVERY_MARKER_HEIGHT * max_throughput));
    Chart {
        title: "Throughput and timeline",
        x_label: "step",
        series: vec![
            Series::new_line("rows per second", BLUE, throughput),
            Series::new_scatter("checkpoint", GREEN, checkpoint_points),
            Series::new_scatter("recovery", RED, recovery_points),
        ],
    }
}

/// Returns the last step and the mean of `get_value` for each window of the loss curve. The windows are aligned
/// with the end of the curve, so that only the first one can be shorter and noisier.
fn downsample_curve(progress: &Progress, get_value: fn(&LossPoint) -> f64) -> Vec<(f64, f64)> {
    let curve = Vec::from_iter(progress.loss_curve.iter().cloned());
    let window_size = curve.len().div_ceil(MAX_CURVE_POINT_COUNT).max(1);
    let average_window = |window: &[LossPoint]| {
        (
            window[window.len() - 1].step as f64,
            window.iter().map(get_value).sum::<f64>() / window.len() as f64,
        )
    };
    curve.rchunks(window_size).rev().map(average_window).collect()
}
