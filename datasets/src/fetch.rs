//! Reads row groups before they are needed, which hides the latency of a bucket.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use ferrofm_core::error::ErrorKind;
use ferrofm_storage::{Location, StorageTask};
use parking_lot::Mutex;

use crate::dataset::Dataset;
use crate::format::column::{Column, Columns};
use crate::format::paths::{self, ROW_GROUPS_PER_FILE};
use crate::format::row_reader::{FooterCache, RowGroupRequest, StoredRowGroup, estimate_footer_bytes};
use crate::format::schema::DatasetSplit;

/// The limit on the cached footers of one dataset. A row group of any further file takes two requests.
const MAX_FOOTER_CACHE_BYTES: u64 = 128 << 20;

/// A split, and the index of a row group in it.
pub type RowGroupId = (DatasetSplit, u32);
/// By the path of the file.
pub(crate) type FooterCaches = Mutex<HashMap<String, FooterCache>>;

/// The read of one row group. From a bucket it runs in the background, until it is dropped.
#[must_use]
pub struct RowGroupFetch {
    pub(crate) id: RowGroupId,
    file: Location,
    task: StorageTask<StoredRowGroup>,
}

impl Dataset {
    /// Starts reading a row group. Any error is reported when it is decoded.
    pub fn fetch_row_group(&self, split: DatasetSplit, row_group_index: u32) -> RowGroupFetch {
        let path = paths::get_row_file_path(split, u64::from(row_group_index) / ROW_GROUPS_PER_FILE);
        let file = self.location().join(&path);
        let task = match self.create_request(split, row_group_index, path) {
            Ok(request) => file.start_task(|file| request.fetch_row_group(file)),
            Err(error) => StorageTask::from_result(Err(error)),
        };
        RowGroupFetch { id: (split, row_group_index), file, task }
    }

    fn create_request(
        &self,
        split: DatasetSplit,
        row_group_index: u32,
        path: String,
    ) -> Result<RowGroupRequest> {
        let row_group_count = self.get_row_group_count(split);
        ensure!(
            row_group_index < row_group_count,
            ErrorKind::Usage.make_error(format!(
                "the {split} split of {} has {row_group_count} row groups, \
                 so index {row_group_index} is out of range",
                self.location()
            ))
        );
        let file_checksum = self.get_checksum(&path)?.into();
        let (footer_bytes, mut caches) =
            (estimate_footer_bytes(self.get_schema()), self.footer_caches.lock());
        // The page cache holds the footers of local files.
        let has_capacity =
            self.location().is_in_bucket() && caches.len() as u64 * footer_bytes < MAX_FOOTER_CACHE_BYTES;
        let footer_cache = match has_capacity {
            true => caches.entry(path).or_default().clone(),
            false => caches.get(&path).cloned().unwrap_or_default(),
        };
        let index_in_file = (u64::from(row_group_index) % ROW_GROUPS_PER_FILE) as usize;
        Ok(RowGroupRequest { index_in_file, file_checksum, footer_bytes, footer_cache })
    }

    /// Waits for `fetch`, and decodes it into `columns`, with the ids as they are stored.
    pub(crate) fn decode_stored_row_group(&self, fetch: RowGroupFetch, columns: &mut Columns) -> Result<()> {
        let RowGroupFetch { id: (split, row_group_index), file, task } = fetch;
        columns.resize(self.get_schema().count_columns(), Column::default());
        task.wait()?.decode_columns(&file, columns)?;
        let (row_group_index, row_group_size) = (u64::from(row_group_index), self.manifest.row_group_size);
        let expected_count = row_group_size.min(self.get_row_count(split) - row_group_index * row_group_size);
        let (actual_count, index_in_file) =
            (columns[0].count_rows() as u64, row_group_index % ROW_GROUPS_PER_FILE);
        ensure!(
            actual_count == expected_count,
            ErrorKind::CorruptStorage.make_error(format!(
                "{file} belongs to another dataset: \
                 row group {index_in_file} has {actual_count} rows, expected {expected_count}"
            ))
        );
        Ok(())
    }
}

/// The fetches of the row groups that a reader expects to need next.
#[derive(Default)]
pub struct RowGroupPrefetcher(
    /// Never locked. The mutex makes an owner `Sync`, which a fetch is not.
    Mutex<HashMap<RowGroupId, RowGroupFetch>>,
);

impl RowGroupPrefetcher {
    /// Fetches those of `ids` that it lacks, and cancels all others, so `ids` bounds its memory. It does nothing
    /// for a local dataset.
    pub fn prefetch_row_groups(&mut self, dataset: &Dataset, ids: impl Iterator<Item = RowGroupId>) {
        if !dataset.location().is_in_bucket() {
            return;
        }
        let fetches = self.0.get_mut();
        let mut previous = std::mem::take(fetches);
        for id @ (split, index) in ids {
            let take_or_start =
                || previous.remove(&id).unwrap_or_else(|| dataset.fetch_row_group(split, index));
            fetches.entry(id).or_insert_with(take_or_start);
        }
    }

    /// Removes and returns the fetch of `id`, or starts one.
    pub fn take_fetch(&mut self, dataset: &Dataset, id: RowGroupId) -> RowGroupFetch {
        self.0.get_mut().remove(&id).unwrap_or_else(|| dataset.fetch_row_group(id.0, id.1))
    }
}
