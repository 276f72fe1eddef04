//! Detects label leakage: a column that predicts the label by itself, such as the rating that the label was
//! derived from.

use anyhow::{Result, bail};
use ferrofm_core::error::ErrorKind;

use crate::format::schema::{ColumnRole, Schema};
use crate::input::names;

/// Each class is sampled separately, so that a rare one is in the sample.
pub(super) const SAMPLE_ROWS_PER_CLASS: usize = 1 << 13;
/// With fewer rows of either class, a column could predict the label by chance.
const MIN_CLASS_ROW_COUNT: u64 = 10;
/// A column leaks if predicting from it divides the errors of always predicting one class by at least this
/// factor.
const MIN_ERROR_REDUCTION: f64 = 50.0;
const SIGN_BIT: u32 = 1 << 31;

/// A distinct cell, and its numbers of negative and positive rows in the sample.
type ValueCounts = (u32, [usize; 2]);

/// `columns` holds a sample of the training rows, and `class_counts` the numbers of all negative and positive
/// ones.
pub(super) fn check_label_leaks(
    schema: &Schema,
    columns: &[Vec<u32>],
    class_counts: [u64; 2],
    allowed_columns: &[String],
) -> Result<()> {
    let (labels, minority_count) = (&columns[0], class_counts[0].min(class_counts[1]));
    if minority_count < MIN_CLASS_ROW_COUNT {
        return Ok(());
    }
    let count_sampled_rows = |class: usize| labels.iter().filter(|&&label| label as usize == class).count();
    let class_weights = [0, 1].map(|class| class_counts[class] as f64 / count_sampled_rows(class) as f64);
    let roles = schema.iter_columns().map(|(_, role)| role);
    let features = schema.iter_input_names().zip(roles).zip(columns).skip(schema.get_numeric_offset());
    let leaks = features.filter(|&((name, role), cells)| {
        let value_counts = count_classes_per_value(cells, labels, role);
        let threshold_error_count = if role == ColumnRole::Numeric {
            count_threshold_errors(&value_counts, class_weights)
        } else {
            f64::MAX
        };
        let error_count = count_per_value_errors(&value_counts, class_weights).min(threshold_error_count);
        error_count * MIN_ERROR_REDUCTION <= minority_count as f64
            && names::find_index(allowed_columns, name).is_none()
    });
    let mut leaks: Vec<_> = leaks.map(|((name, _), _)| name).collect();
    leaks.dedup();
    if leaks.is_empty() {
        return Ok(());
    }
    bail!(ErrorKind::InvalidData.make_error(format!(
        "column {} alone predicts the label, so a model would learn nothing else. Leave it out with {}, or \
         keep it with {} if it really is known before the label",
        leaks.join(","),
        names::format_option("ignore", &leaks),
        names::format_option("allow_leak", &leaks)
    )))
}

/// Counts the negative and positive rows of each distinct cell. Numbers come in increasing order, then
/// missing.
fn count_classes_per_value(cells: &[u32], labels: &[u32], role: ColumnRole) -> Vec<ValueCounts> {
    // Inverting a negative float's bits, and setting the sign bit of any other, gives integers in the floats'
    // order.
    let make_sortable =
        |cell: u32| if role == ColumnRole::Numeric && cell & SIGN_BIT != 0 { !cell } else { cell ^ SIGN_BIT };
    // A key is the sortable cell, followed by the label as the lowest bit.
    let mut sort_keys: Vec<_> = labels
        .iter()
        .zip(cells)
        .map(|(&label, &cell)| u64::from(make_sortable(cell)) << 1 | u64::from(label))
        .collect();
    sort_keys.sort_unstable();
    let runs = sort_keys.chunk_by(|a, b| a >> 1 == b >> 1).map(|run| {
        let negative_count = run.partition_point(|key| key & 1 == 0);
        ((run[0] >> 1) as u32 ^ SIGN_BIT, [negative_count, run.len() - negative_count])
    });
    runs.collect()
}

/// The number of training rows that a group's majority label mispredicts. `class_weights` scale the sampled
/// `counts` to all rows.
fn count_minority_rows(counts: [usize; 2], class_weights: [f64; 2]) -> f64 {
    (counts[0] as f64 * class_weights[0]).min(counts[1] as f64 * class_weights[1])
}

/// Counts the errors of predicting each value's majority label. The values that occur once form one group, as
/// they share one table row: so a unique time that only positives have is a leak, and a request id is not.
fn count_per_value_errors(value_counts: &[ValueCounts], class_weights: [f64; 2]) -> f64 {
    let (singletons, repeated): (Vec<_>, Vec<_>) =
        value_counts.iter().map(|&(_, counts)| counts).partition(|counts| counts[0] + counts[1] == 1);
    let singleton_counts = [0, 1].map(|class| singletons.iter().map(|counts| counts[class]).sum());
    repeated
        .into_iter()
        .chain([singleton_counts])
        .map(|counts| count_minority_rows(counts, class_weights))
        .sum()
}

/// Counts the errors of the best threshold, with missing values predicted as their majority label.
fn count_threshold_errors(value_counts: &[ValueCounts], class_weights: [f64; 2]) -> f64 {
    let (present, missing_error_count) = match value_counts.split_last() {
        Some((&(cell, counts), present)) if cell == f32::NAN.to_bits() => {
            (present, count_minority_rows(counts, class_weights))
        }
        _ => (value_counts, 0.0),
    };
    let total_counts = [0, 1].map(|label| present.iter().map(|(_, counts)| counts[label]).sum::<usize>());
    let mut counts_below = [0; 2];
    let error_counts = present.iter().map(|(_, counts)| {
        counts_below = [counts_below[0] + counts[0], counts_below[1] + counts[1]];
        count_minority_rows(counts_below, class_weights)
            + count_minority_rows(
                [total_counts[0] - counts_below[0], total_counts[1] - counts_below[1]],
                class_weights,
            )
    });
    error_counts.reduce(f64::min).unwrap_or_default() + missing_error_count
}
