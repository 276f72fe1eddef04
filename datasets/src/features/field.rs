//! A field: an input that looks up an embedding table.

use std::collections::BTreeSet;

use ferrofm_config::FeatureConfig;
use serde::{Deserialize, Serialize};

use crate::dataset::Dataset;
use crate::format::schema::{DatasetSplit, FIRST_ID, MISSING_ID};
use crate::format::statistics::{CountHistogram, MIN_USELESS_PERCENTAGE};

/// Values that occur more often than this do not resemble unseen ones, so they are never remapped to the OOV
/// row.
const MAX_OOV_SAMPLE_COUNT: u64 = 3;

/// In each epoch, one in this many of a field's least frequent ids is remapped to the OOV row, to train that
/// row.
pub const OOV_SAMPLE_DIVISOR: u64 = 4;

/// In an epoch, an id from `first_id` on becomes [`OOV_ID`](crate::OOV_ID) if `Seed::new(seed, Purpose::OovRow)`,
/// folded with the epoch, `column_index` and the id in that order, has a `sample_index(OOV_SAMPLE_DIVISOR)` of 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OovRule {
    pub first_id: u32,
    /// The field's index among the schema's categorical columns.
    pub column_index: u32,
}

/// An input with an embedding table, which the histories of its column share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    /// The name of the column that it reads.
    pub name: String,
    /// The number of table rows, including those for missing and OOV values.
    #[serde(rename = "rows")]
    pub row_count: u32,
    /// Its index among the schema's categorical columns or, for buckets, its numeric columns.
    #[serde(rename = "column")]
    pub column_index: usize,
    pub kind: FieldKind,
}

impl Field {
    /// The number of values that have a table row of their own.
    pub(crate) fn count_kept_values(&self) -> usize {
        (self.row_count - FIRST_ID) as usize
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FieldKind {
    Category {
        /// Set if no training value maps to the OOV row. A sample of the ids from this one up then trains
        /// that row.
        #[serde(rename = "stand_ins_from")]
        first_oov_sample_id: Option<u32>,
        /// The expected fraction of new cells that map to the OOV row.
        #[serde(rename = "rare_rate")]
        oov_rate: f64,
        /// The words such as `NA` that are categories here, and not missing.
        #[serde(default)]
        literal_words: Vec<String>,
    },
    /// The id is [`FIRST_ID`] plus the number of edges that are at most the value, or [`MISSING_ID`].
    Bucket { edges: Vec<f32> },
}

impl FieldKind {
    pub(crate) fn get_literal_words(&self) -> &[String] {
        match self {
            Self::Category { literal_words, .. } => literal_words,
            Self::Bucket { .. } => &[],
        }
    }
}

#[inline]
pub(crate) fn find_bucket_id(edges: &[f32], number: f32) -> u32 {
    let id = FIRST_ID + edges.partition_point(|&edge| edge <= number) as u32;
    std::hint::select_unpredictable(number.is_nan(), MISSING_ID, id)
}

/// Applies the `min_count` and `max_ids` of `config` to a categorical column whose counts are `histogram`.
pub(super) fn fit_categorical_field(
    dataset: &Dataset,
    column_index: usize,
    histogram: &CountHistogram,
    config: &FeatureConfig,
    parent_literal_words: &[String],
) -> Field {
    let max_id_count = if config.max_ids == 0 { u32::MAX } else { config.max_ids };
    let kept_count = histogram.count_values_with_min_count(config.min_count.max(1)).min(max_id_count);
    // The conversion has warned of a column whose values are rare whatever the thresholds.
    if histogram.is_useless_with(kept_count) && !histogram.is_mostly_rare() {
        tracing::warn!(
            "column {}: {MIN_USELESS_PERCENTAGE}% or more of the values share the out-of-vocabulary row, so the \
             model learns almost nothing from them. Lower option `min_count`, or raise option `max_ids`",
            dataset.get_schema().categorical[column_index]
        );
    }
    let least_frequent = histogram.0.last().filter(|(count, _)| {
        *count <= MAX_OOV_SAMPLE_COUNT && kept_count == histogram.count_values_with_min_count(1)
    });
    let literal_words =
        parent_literal_words.iter().chain(&dataset.get_category_statistics()[column_index].literal_words);
    let kind = FieldKind::Category {
        literal_words: BTreeSet::from_iter(literal_words.cloned()).into_iter().collect(),
        first_oov_sample_id: least_frequent.map(|(_, value_count)| FIRST_ID + kept_count - value_count),
        oov_rate: estimate_oov_rate(dataset, column_index, histogram, kept_count),
    };
    Field {
        name: dataset.get_schema().categorical[column_index].clone(),
        row_count: FIRST_ID + kept_count,
        column_index,
        kind,
    }
}

/// The fraction of training cells outside the `kept_count` most frequent values, plus the fraction of unseen
/// cells in validation. Without validation rows, the values that occur once estimate the latter
/// (Good-Turing).
fn estimate_oov_rate(
    dataset: &Dataset,
    column_index: usize,
    histogram: &CountHistogram,
    kept_count: u32,
) -> f64 {
    let statistics = &dataset.get_category_statistics()[column_index];
    let dropped_cell_count = histogram.count_cells_after(kept_count);
    let cell_count = statistics.missing_count + histogram.count_cells_after(0);
    let singleton_count = histogram.count_cells_after(histogram.count_values_with_min_count(2));
    let unseen_rate = match dataset.count_cells(column_index, DatasetSplit::Valid) {
        0 => singleton_count as f64 / cell_count.max(1) as f64,
        valid_count => statistics.unseen_counts[DatasetSplit::Valid as usize] as f64 / valid_count as f64,
    };
    // Values that occur once are in both terms: if held out of the training rows, each would be unseen.
    let dropped_singleton_rate = dropped_cell_count.min(singleton_count) as f64 / cell_count.max(1) as f64;
    (unseen_rate + dropped_cell_count as f64 / cell_count.max(1) as f64
        - dropped_singleton_rate.min(unseen_rate))
    .min(1.0)
}
