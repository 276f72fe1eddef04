//! The statistics that a dataset stores about its splits and columns.

use serde::{Deserialize, Serialize};

/// A table row learns nothing that generalises from a value that occurs this often or less.
pub(crate) const MAX_RARE_COUNT: u64 = 2;
/// A column is useless if at least this percentage of its values has no trained table row.
pub(crate) const MIN_USELESS_PERCENTAGE: u64 = 90;
/// With fewer cells, any column could appear useless.
const MIN_JUDGED_CELL_COUNT: u64 = 100;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct SplitStatistics {
    #[serde(rename = "rows")]
    pub row_count: u64,
    #[serde(rename = "positives")]
    pub positive_count: u64,
    #[serde(rename = "weight")]
    pub total_weight: f64,
    pub positive_weight: f64,
    /// The number of rows with at least one category that the training split lacks.
    #[serde(rename = "rows_with_unseen")]
    pub unseen_row_count: u64,
}

impl SplitStatistics {
    pub fn add(&mut self, other: &Self) {
        self.row_count += other.row_count;
        self.positive_count += other.positive_count;
        self.total_weight += other.total_weight;
        self.positive_weight += other.positive_weight;
        self.unseen_row_count += other.unseen_row_count;
    }
}

/// The statistics of a list or a history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ListStatistics {
    /// The number of entries in train, valid and test.
    pub entry_counts: [u64; 3],
    /// The number of training rows whose list is empty.
    pub empty_count: u64,
    /// The length of the longest list of any split.
    pub max_len: usize,
}

impl ListStatistics {
    pub(crate) fn add(&mut self, other: &Self) {
        self.entry_counts = std::array::from_fn(|split| self.entry_counts[split] + other.entry_counts[split]);
        self.empty_count += other.empty_count;
        self.max_len = self.max_len.max(other.max_len);
    }
}

/// The statistics of a numeric column over the training rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NumberStatistics {
    #[serde(rename = "missing")]
    pub missing_count: u64,
    pub min: f32,
    pub max: f32,
    /// The mean of the values that are present, followed by their standard deviation.
    pub mean: f64,
    #[serde(rename = "deviation")]
    pub std_dev: f64,
    /// The same two moments of `sign(x) ln(1 + |x|)`.
    pub log_mean: f64,
    #[serde(rename = "log_deviation")]
    pub log_std_dev: f64,
    /// Increasing values that divide the column into bins of about equal size.
    pub quantiles: Vec<f32>,
    #[serde(default)]
    pub has_only_integers: bool,
}

/// The statistics of a vocabulary. A *cell* is also an entry of a list, or of a history that shares the vocabulary.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CategoryStatistics {
    /// The number of distinct values in the training rows.
    #[serde(rename = "distinct")]
    pub distinct_count: u32,
    /// The number of missing cells in the training rows.
    #[serde(rename = "missing")]
    pub missing_count: u64,
    /// The number of cells whose value training lacks, in train (always 0), valid and test.
    #[serde(rename = "unseen")]
    pub unseen_counts: [u64; 3],
    /// How the training rows spell a missing cell.
    #[serde(default)]
    pub missing_spelling: String,
    /// The words such as `NA` that are categories here.
    #[serde(default)]
    pub literal_words: Vec<String>,
}

/// How many of a column's values occur how often: pairs of `(count, value_count)`, by decreasing count.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CountHistogram(pub Vec<(u64, u32)>);

impl CountHistogram {
    /// Adds a value that occurs `count` times, which is no more than any value before it.
    pub fn push(&mut self, count: u64) {
        match self.0.last_mut() {
            Some((last_count, value_count)) if *last_count == count => *value_count += 1,
            _ => self.0.push((count, 1)),
        }
    }

    /// The number of cells whose value is not among the `kept_count` most frequent.
    pub fn count_cells_after(&self, kept_count: u32) -> u64 {
        let mut remaining_capacity = kept_count;
        let count_dropped_cells = |&(count, value_count): &(u64, u32)| {
            let dropped_count = value_count.saturating_sub(remaining_capacity);
            remaining_capacity = remaining_capacity.saturating_sub(value_count);
            count * u64::from(dropped_count)
        };
        self.0.iter().map(count_dropped_cells).sum()
    }

    /// Whether the column would be useless if only its `kept_count` most frequent values had table rows.
    pub fn is_useless_with(&self, kept_count: u32) -> bool {
        let cell_count = self.count_cells_after(0);
        cell_count >= MIN_JUDGED_CELL_COUNT
            && 100 * self.count_cells_after(kept_count) >= MIN_USELESS_PERCENTAGE * cell_count
    }

    /// Whether nearly every cell has a rare value.
    pub fn is_mostly_rare(&self) -> bool {
        self.is_useless_with(self.count_values_with_min_count(MAX_RARE_COUNT + 1))
    }

    pub fn count_values_with_min_count(&self, min_count: u64) -> u32 {
        self.0.iter().take_while(|(count, _)| *count >= min_count).map(|(_, value_count)| value_count).sum()
    }
}
