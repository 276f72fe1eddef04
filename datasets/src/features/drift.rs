//! Warns of a scored column whose distribution differs from training, which usually means a broken export.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::field::{Field, FieldKind};
use super::numeric::compute_signed_log;
use crate::dataset::Dataset;
use crate::format::column::{Column, Columns};
use crate::format::schema::{DatasetSplit, MISSING_ID, OOV_ID, Schema};

/// The maximum number of rows sampled from a block.
const SAMPLE_ROW_COUNT: usize = 256;
/// The minimum number of values from which a column's scale is estimated.
const MIN_NUMBER_COUNT: u64 = 100;

/// The distribution of a numeric or categorical column over the training rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ColumnProfile {
    missing_rate: f64,
    /// The mean of a numeric column's `sign(x) ln(1 + |x|)`, followed by its standard deviation.
    log_mean: f64,
    #[serde(rename = "log_deviation")]
    log_std_dev: f64,
    pub has_only_integers: bool,
}

/// One profile for each stored column from the first numeric one. An empty list counts as missing.
pub(super) fn build_profiles(dataset: &Dataset) -> Vec<ColumnProfile> {
    let get_rate = |cell_count: u64| cell_count as f64 / dataset.get_row_count(DatasetSplit::Train) as f64;
    let numeric = dataset.get_number_statistics().iter().map(|column| ColumnProfile {
        missing_rate: get_rate(column.missing_count),
        log_mean: column.log_mean,
        log_std_dev: column.log_std_dev,
        has_only_integers: column.has_only_integers,
    });
    let single_id_count = dataset.get_schema().categorical.len() - dataset.get_schema().lists.len();
    let missing_counts =
        dataset.get_category_statistics()[..single_id_count].iter().map(|column| column.missing_count);
    let missing_counts =
        missing_counts.chain(dataset.get_list_statistics().iter().map(|list| list.empty_count));
    let build_profile =
        |missing_count| ColumnProfile { missing_rate: get_rate(missing_count), ..Default::default() };
    numeric.chain(missing_counts.map(build_profile)).collect()
}

/// Sums over a sample of one column of the rows that are scored.
#[derive(Clone, Copy, Default)]
pub(crate) struct ColumnSums {
    row_count: u64,
    missing_count: u64,
    id_count: u64,
    oov_count: u64,
    log_sum: f64,
    log_square_sum: f64,
}

impl ColumnSums {
    pub fn add(&mut self, other: &Self) {
        self.row_count += other.row_count;
        self.missing_count += other.missing_count;
        self.id_count += other.id_count;
        self.oov_count += other.oov_count;
        self.log_sum += other.log_sum;
        self.log_square_sum += other.log_square_sum;
    }

    fn has_other_scale(&self, profile: &ColumnProfile) -> bool {
        let number_count = self.row_count - self.missing_count;
        let mean = self.log_sum / number_count as f64;
        let std_dev = (self.log_square_sum / number_count as f64 - mean * mean).max(0.0).sqrt();
        // A constant column is normal, as when one user is scored against many items.
        let has_collapsed = std_dev > 1e-6 * mean.abs() && 20.0 * std_dev < profile.log_std_dev;
        let tolerance = 3.0 * profile.log_std_dev + 1e-6 * profile.log_mean.abs();
        number_count >= MIN_NUMBER_COUNT
            && (has_collapsed || std_dev > tolerance || (mean - profile.log_mean).abs() > tolerance)
    }
}

/// The rate of `cell_count` in `total_count`, if it exceeds `expected_rate` by more than sampling noise and normal
/// drift explain.
fn find_excess_rate(cell_count: u64, total_count: u64, expected_rate: f64) -> Option<f64> {
    let total_count = total_count.max(1) as f64;
    let margin = (0.1 + expected_rate).min((1.0 - expected_rate) / 2.0) + 2.0 / total_count.sqrt();
    Some(cell_count as f64 / total_count).filter(|&rate| rate > expected_rate + margin)
}

/// One entry for each stored column from the first numeric one.
pub(crate) fn sum_sampled_rows(schema: &Schema, columns: &Columns) -> Vec<ColumnSums> {
    let stride = columns[0].count_rows().div_ceil(SAMPLE_ROW_COUNT).max(1);
    let sum_column = |(column_index, column): (usize, &Column)| {
        let mut sums = ColumnSums::default();
        for cells in (0..column.count_rows()).step_by(stride).map(|row| column.get_row(row)) {
            sums.row_count += 1;
            if column_index >= schema.get_categorical_offset() {
                sums.missing_count += u64::from(cells.iter().all(|&id| id == MISSING_ID));
                sums.id_count += cells.len() as u64;
                sums.oov_count += cells.iter().filter(|&&id| id == OOV_ID).count() as u64;
            } else if f32::from_bits(cells[0]).is_nan() {
                sums.missing_count += 1;
            } else {
                let log = f64::from(compute_signed_log(f32::from_bits(cells[0])));
                sums.log_sum += log;
                sums.log_square_sum += log * log;
            }
        }
        sums
    };
    columns.iter().enumerate().skip(schema.get_numeric_offset()).map(sum_column).collect()
}

pub(crate) fn warn_of_drift(
    schema: &Schema,
    profiles: &[ColumnProfile],
    categorical_fields: &[Field],
    sums: &[ColumnSums],
) {
    // A vector or a time is several stored columns, and gets one warning.
    let mut warned_names = HashSet::new();
    let mut log_warning = |name: &str, finding: &str| {
        if warned_names.insert(name.to_owned()) {
            tracing::warn!(
                "column {name}: {finding}. Is it the same column, written the same way, as in training?"
            );
        }
    };
    let numeric_count = schema.numeric.len();
    let names = schema.iter_input_names().skip(schema.get_numeric_offset());
    for (column_index, ((name, sums), profile)) in names.zip(sums).zip(profiles).enumerate() {
        if let Some(rate) = find_excess_rate(sums.missing_count, sums.row_count, profile.missing_rate) {
            let [actual, expected] = [rate, profile.missing_rate].map(|rate| 100.0 * rate);
            log_warning(
                name,
                &format!("{actual:.0}% of the cells are missing, against {expected:.0}% in training"),
            );
        }
        if column_index < numeric_count && sums.has_other_scale(profile) {
            log_warning(name, "its numbers are on another scale than in training");
        }
    }
    let mut vocabulary_sums = vec![ColumnSums::default(); categorical_fields.len()];
    for (index, sums) in schema.iter_vocabulary_indices().zip(&sums[numeric_count..]) {
        vocabulary_sums[index].add(sums);
    }
    for (field, sums) in categorical_fields.iter().zip(vocabulary_sums) {
        if let FieldKind::Category { oov_rate, .. } = field.kind
            && let Some(rate) = find_excess_rate(sums.oov_count, sums.id_count, oov_rate)
        {
            let [actual, expected] = [rate, oov_rate].map(|rate| 100.0 * rate);
            log_warning(
                &field.name,
                &format!(
                    "{actual:.0}% of the values are unseen or rare, against {expected:.0}% in validation"
                ),
            );
        }
    }
}
