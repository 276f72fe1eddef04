//! A converted dataset, open for reading.

use anyhow::{Context, Result, ensure};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::Location;
use serde::Deserialize;

use crate::fetch::FooterCaches;
use crate::format::checksum::{hash_bytes, hash_stream, verify_checksum};
use crate::format::manifest::{FORMAT_VERSION, Manifest};
use crate::format::migration::migrate_from_format_1;
use crate::format::paths::{COUNTS_FILE, MANIFEST_FILE};
use crate::format::schema::{DatasetSplit, Schema};
use crate::format::statistics::{
    CategoryStatistics, CountHistogram, ListStatistics, NumberStatistics, SplitStatistics,
};
use crate::parallel;

pub struct Dataset {
    location: Location,
    pub(crate) manifest: Manifest,
    pub(crate) footer_caches: FooterCaches,
}

impl Dataset {
    /// Whether `location` holds a complete dataset.
    pub fn is_at(location: &Location) -> Result<bool> {
        Ok(location.join(MANIFEST_FILE).read_size()?.is_some())
    }

    pub fn open(location: &Location) -> Result<Self> {
        let bytes = location.join(MANIFEST_FILE).read_if_present()?.with_context(|| {
            format!("{location} is not a finished dataset: it has no {MANIFEST_FILE}. Converting raw files creates one")
        });
        let manifest = load_manifest(location, &bytes.with_kind(ErrorKind::InvalidData)?)
            .with_kind(ErrorKind::CorruptStorage)?;
        Ok(Self { location: location.clone(), manifest, footer_caches: FooterCaches::default() })
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    /// A hash of the rows, the vocabularies and the split. It does not depend on the inputs' formats or
    /// paths.
    pub fn get_fingerprint(&self) -> &str {
        &self.manifest.fingerprint
    }

    pub fn get_schema(&self) -> &Schema {
        &self.manifest.schema
    }

    pub(crate) fn get_split_statistics(&self, split: DatasetSplit) -> &SplitStatistics {
        &self.manifest.splits[split as usize]
    }

    pub fn get_row_count(&self, split: DatasetSplit) -> u64 {
        self.get_split_statistics(split).row_count
    }

    /// For each label, its statistics in each split over the rows that have it.
    pub(crate) fn get_label_statistics(&self) -> &[[SplitStatistics; 3]] {
        match &self.manifest.labels[..] {
            [] => std::slice::from_ref(&self.manifest.splits),
            labels => labels,
        }
    }

    /// The main label's entry of [`Self::get_positive_rates`].
    pub fn get_positive_rate(&self, split: DatasetSplit) -> f64 {
        self.get_positive_rates(split)[0]
    }

    /// For each label, the fraction of positives among the rows that have it, weighted if there are weights; 0 if
    /// there are none.
    pub fn get_positive_rates(&self, split: DatasetSplit) -> Vec<f64> {
        let get_rate = |splits: &[SplitStatistics; 3]| {
            let SplitStatistics { positive_weight, total_weight, .. } = splits[split as usize];
            if total_weight > 0.0 { positive_weight / total_weight } else { 0.0 }
        };
        self.get_label_statistics().iter().map(get_rate).collect()
    }

    /// For each label, the number of rows that have it.
    pub fn get_labelled_row_counts(&self, split: DatasetSplit) -> Vec<u64> {
        self.get_label_statistics().iter().map(|splits| splits[split as usize].row_count).collect()
    }

    /// The mean weight of the training rows: 1 without a weight column.
    pub fn get_mean_weight(&self) -> f64 {
        let statistics = self.get_split_statistics(DatasetSplit::Train);
        statistics.total_weight / statistics.row_count as f64
    }

    /// The fraction of rows that hold a category which the training split lacks.
    pub fn get_unseen_rate(&self, split: DatasetSplit) -> f64 {
        self.get_split_statistics(split).unseen_row_count as f64 / self.get_row_count(split).max(1) as f64
    }

    /// The number of malformed rows that the conversion skipped.
    pub fn get_skipped_row_count(&self) -> u64 {
        self.manifest.skipped_row_count
    }

    /// One entry for each of the schema's numeric columns.
    pub fn get_number_statistics(&self) -> &[NumberStatistics] {
        &self.manifest.numeric
    }

    /// One entry for each of the schema's categorical columns.
    pub fn get_category_statistics(&self) -> &[CategoryStatistics] {
        &self.manifest.categorical
    }

    /// One entry for each of the schema's lists, and then for each history.
    pub fn get_list_statistics(&self) -> &[ListStatistics] {
        &self.manifest.lists
    }

    /// The number of cells and list entries in `split` that the vocabulary at `vocabulary_index` encodes.
    pub fn count_cells(&self, vocabulary_index: usize, split: DatasetSplit) -> u64 {
        let schema = self.get_schema();
        let count_column_cells =
            |column_index: usize| match column_index.checked_sub(schema.get_list_offset()) {
                Some(list_index) => self.manifest.lists[list_index].entry_counts[split as usize],
                None => self.get_row_count(split),
            };
        schema.list_vocabulary_columns(vocabulary_index).into_iter().map(count_column_cells).sum()
    }

    /// The mean number of entries in all lists of a training row, rounded up.
    pub fn count_entries_per_row(&self) -> u64 {
        let entry_counts =
            self.manifest.lists.iter().map(|list| list.entry_counts[DatasetSplit::Train as usize]);
        entry_counts.sum::<u64>().div_ceil(self.get_row_count(DatasetSplit::Train))
    }

    /// One entry for each of the schema's categorical columns.
    pub(crate) fn read_count_histograms(&self) -> Result<Vec<CountHistogram>> {
        let file = self.location.join(COUNTS_FILE);
        let bytes = file.read().with_kind(ErrorKind::CorruptStorage)?;
        verify_checksum(&file, &hash_bytes(&bytes), self.get_checksum(COUNTS_FILE)?)?;
        serde_json::from_slice(&bytes)
            .with_context(|| format!("{file} is corrupt"))
            .with_kind(ErrorKind::CorruptStorage)
    }

    /// The expected checksum of the file at the relative `path`.
    pub(crate) fn get_checksum(&self, path: &str) -> Result<&str> {
        let checksum = self.manifest.checksums.get(path).map(String::as_str);
        checksum
            .with_context(|| format!("{} has no checksum for {path}", self.location.join(MANIFEST_FILE)))
            .with_kind(ErrorKind::CorruptStorage)
    }

    /// Verifies the files that training reads late or not at all. A row file is verified as it is read.
    pub fn verify_vocabularies(&self) -> Result<()> {
        let column_indices = 0..self.manifest.categorical.len();
        let paths =
            Vec::from_iter(column_indices.flat_map(|index| self.manifest.list_vocabulary_files(index)));
        let verify_file = |path: String| {
            let file = self.location.join(&path);
            verify_checksum(
                &file,
                &file.open_reader().and_then(hash_stream).with_kind(ErrorKind::CorruptStorage)?,
                self.get_checksum(&path)?,
            )
        };
        parallel::map_to_vec(parallel::IO_THREAD_COUNT, paths.into_iter(), verify_file)?;
        self.read_count_histograms().map(drop)
    }

    /// The number of row groups, which are the unit in which a split is assigned to workers.
    pub fn get_row_group_count(&self, split: DatasetSplit) -> u32 {
        self.get_row_count(split).div_ceil(self.manifest.row_group_size) as u32
    }

    /// The number of rows in every row group but a split's last.
    pub fn get_row_group_size(&self) -> usize {
        self.manifest.row_group_size as usize
    }
}

/// Parses and validates the manifest `bytes` of the dataset at `location`, and migrates an older format.
fn load_manifest(location: &Location, bytes: &[u8]) -> Result<Manifest> {
    #[derive(Deserialize)]
    struct VersionHeader {
        format: u32,
    }
    let describe_corruption =
        || format!("{} is corrupt, or ferrofm did not write it", location.join(MANIFEST_FILE));
    let VersionHeader { format } = serde_json::from_slice(bytes).with_context(describe_corruption)?;
    ensure!(
        (1..=FORMAT_VERSION).contains(&format),
        "{location} has dataset format {format}, and this ferrofm reads up to format {FORMAT_VERSION}: \
         upgrade it, or convert again"
    );
    let mut manifest: Manifest = serde_json::from_slice(bytes).with_context(describe_corruption)?;
    ensure!(manifest.is_consistent(), describe_corruption());
    if format == 1 {
        migrate_from_format_1(&mut manifest, location)?;
    }
    Ok(manifest)
}
