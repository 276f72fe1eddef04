//! What all the stages of a conversion share.

use std::path::{Path, PathBuf};

use ferrofm_storage::Location;

use super::options::{ConvertOptions, ConvertProgress, ConvertResources};
use crate::format::manifest::MAX_ROW_GROUP_SIZE;
use crate::format::paths::ROW_GROUPS_PER_FILE;
use crate::format::provenance::Provenance;
use crate::format::schema::Schema;

/// Keeps a row group small enough for each micro-batch reader to hold, however many columns there are.
const MAX_ROW_GROUP_CELL_COUNT: u64 = 1 << 19;

#[derive(Clone, Copy)]
pub(super) struct RowFileLayout {
    /// The mean, with the entries of lists.
    pub cells_per_row: u64,
    /// The number of rows in a full row group: a power of two.
    pub row_group_size: u64,
    /// The number of rows in a full row file: a power of two.
    pub rows_per_file: u64,
}

pub(super) struct ConvertContext<'a> {
    pub options: &'a ConvertOptions,
    pub resources: &'a ConvertResources,
    pub progress: &'a dyn ConvertProgress,
    pub schema: Schema,
    /// Where the dataset's files are written. Without it, the conversion only computes their manifest.
    pub draft_directory: Option<Location>,
    pub staging_directory: Option<PathBuf>,
    /// Holds the anonymous files if there is no staging directory.
    pub temporary_directory: PathBuf,
    /// Whether the inputs exceed the memory limit. If so, their text and the output are evicted from the page
    /// cache, which the intermediate files need more.
    pub exceeds_memory_limit: bool,
}

impl<'a> ConvertContext<'a> {
    /// A context without a draft directory or a staging directory.
    pub fn new(
        options: &'a ConvertOptions,
        resources: &'a ConvertResources,
        progress: &'a dyn ConvertProgress,
        schema: Schema,
        provenance: &Provenance,
    ) -> Self {
        Self {
            options,
            resources,
            progress,
            schema,
            draft_directory: None,
            staging_directory: None,
            temporary_directory: resources.scratch_directory.clone().unwrap_or_else(std::env::temp_dir),
            exceeds_memory_limit: provenance.count_input_bytes() > resources.memory_limit,
        }
    }

    pub fn get_spill_directory(&self) -> &Path {
        self.staging_directory.as_ref().unwrap_or(&self.temporary_directory)
    }

    /// The layout of the row files, whose `row_count` rows have `entry_count` entries in their lists.
    pub fn plan_row_files(&self, row_count: u64, entry_count: u64) -> RowFileLayout {
        let cells_per_row = self.schema.count_columns() as u64 + entry_count / row_count;
        let row_group_size =
            1 << (MAX_ROW_GROUP_CELL_COUNT / cells_per_row).clamp(1, MAX_ROW_GROUP_SIZE).ilog2();
        RowFileLayout { cells_per_row, row_group_size, rows_per_file: row_group_size * ROW_GROUPS_PER_FILE }
    }
}
