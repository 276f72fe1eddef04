//! The content of `dataset.json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::paths::{self, COUNTS_FILE, ROW_GROUPS_PER_FILE, UNSEEN_DIRECTORY, VOCABULARIES_DIRECTORY};
use super::provenance::Provenance;
use super::schema::{DatasetSplit, Schema};
use super::statistics::{CategoryStatistics, ListStatistics, NumberStatistics, SplitStatistics};

pub(crate) const FORMAT_VERSION: u32 = 2;
pub(crate) const MAX_ROW_GROUP_SIZE: u64 = 1 << 13;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub format: u32,
    pub fingerprint: String,
    pub schema: Schema,
    /// The number of rows in every row group but a split's last.
    #[serde(rename = "group_rows")]
    pub row_group_size: u64,
    /// Train, valid and test.
    #[serde(rename = "parts")]
    pub splits: [SplitStatistics; 3],
    pub numeric: Vec<NumberStatistics>,
    pub categorical: Vec<CategoryStatistics>,
    /// The lists, then the histories.
    #[serde(default)]
    pub lists: Vec<ListStatistics>,
    /// With several labels, each one's statistics over the rows that have it, in train, valid and test.
    #[serde(default)]
    pub labels: Vec<[SplitStatistics; 3]>,
    #[serde(rename = "skipped_rows")]
    pub skipped_row_count: u64,
    /// The inputs and options, to recognise a repeat of the conversion.
    #[serde(rename = "origin")]
    pub provenance: Provenance,
    /// The checksum of every other file of the dataset, by its relative path.
    #[serde(default)]
    pub checksums: BTreeMap<String, String>,
}

impl Manifest {
    pub fn is_consistent(&self) -> bool {
        let Self { schema, row_group_size, splits, .. } = self;
        (1..=MAX_ROW_GROUP_SIZE).contains(row_group_size)
            && splits[0].row_count > 0
            && splits.iter().all(|split| {
                split.positive_count <= split.row_count && split.row_count / row_group_size < u32::MAX.into()
            })
            && (self.numeric.len(), self.categorical.len())
                == (schema.numeric.len(), schema.categorical.len())
            && self.lists.len() == schema.iter_list_names().count()
            && self.labels.len().max(1) == schema.count_labels()
            && schema.is_consistent()
    }

    /// The row files, in the order of their splits.
    pub fn list_row_files(&self) -> Vec<String> {
        let count_files = |split: DatasetSplit| {
            self.splits[split as usize].row_count.div_ceil(self.row_group_size * ROW_GROUPS_PER_FILE)
        };
        DatasetSplit::ALL
            .into_iter()
            .flat_map(|split| {
                (0..count_files(split)).map(move |index| paths::get_row_file_path(split, index))
            })
            .collect()
    }

    /// The files of a categorical column's values, in id order.
    pub fn list_vocabulary_files(&self, column_index: usize) -> Vec<String> {
        let has_unseen =
            self.categorical[column_index].unseen_counts.iter().any(|&cell_count| cell_count > 0);
        let directories = [VOCABULARIES_DIRECTORY].into_iter().chain(has_unseen.then_some(UNSEEN_DIRECTORY));
        directories.map(|directory| paths::get_vocabulary_path(directory, column_index)).collect()
    }

    /// Every file but the manifest.
    pub fn list_files(&self) -> Vec<String> {
        let vocabularies =
            (0..self.categorical.len()).flat_map(|column_index| self.list_vocabulary_files(column_index));
        self.list_row_files().into_iter().chain(vocabularies).chain([COUNTS_FILE.into()]).collect()
    }
}
