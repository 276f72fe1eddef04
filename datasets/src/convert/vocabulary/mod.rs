//! The second stage: builds each categorical column's vocabulary, and computes each numeric column's
//! statistics.

pub(super) mod builder;
mod missing;
mod numeric_statistics;
mod spill_partition;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use ferrofm_storage::Location;
use parking_lot::Mutex;

use super::context::ConvertContext;
use super::options::ConvertStage;
use super::parse::staged_file::StagedFile;
use super::split::SplitRows;
use crate::format::provenance::Provenance;
use crate::format::statistics::NumberStatistics;
use crate::parallel;
use crate::spill_file::SpillFile;
use builder::{ColumnVocabulary, VocabularyBuilder};

/// The memory that a thread needs for one column, beside the buffer of the output's storage.
const MIN_THREAD_BYTES: u64 = 36 << 20;

/// The results for the schema's categorical and numeric columns, in its order.
pub(super) struct ColumnSummaries {
    pub vocabularies: Vec<ColumnVocabulary>,
    pub number_statistics: Vec<NumberStatistics>,
}

/// Also returns the file that [`ColumnVocabulary::id_extents`] refer to.
pub(super) fn build_vocabularies(
    context: &ConvertContext,
    staged_files: &[StagedFile],
    rows: &SplitRows,
    provenance: &Provenance,
) -> Result<(ColumnSummaries, SpillFile)> {
    let ConvertContext { resources, progress, schema, draft_directory, .. } = context;
    let feature_indices = schema.get_numeric_offset()..schema.get_history_offset();
    progress.begin_stage(ConvertStage::BuildingVocabularies, feature_indices.len() as u64);
    let thread_count = resources.count_threads_for_memory(
        MIN_THREAD_BYTES + draft_directory.as_ref().map_or(0, Location::get_buffer_size),
    );
    let id_file = SpillFile::create_anonymous(context.get_spill_directory())?;
    let training_files = &staged_files[..provenance.count_training_sources()];
    let builder = VocabularyBuilder {
        rows,
        schema,
        // The other half of the limit is for the blocks that are read and the vocabularies that are written.
        memory_budget: resources.memory_limit / 2 / thread_count as u64,
        spill_directory: context.get_spill_directory(),
        id_file: &id_file,
        output_directory: draft_directory.as_ref(),
        has_typed_nulls: training_files.iter().any(|file| file.index.summary.is_parquet),
    };
    let count_text_bytes = |column_index: usize| -> u64 {
        let vocabulary_index = column_index.checked_sub(schema.get_categorical_offset());
        let stored_indices = vocabulary_index.map_or_default(|index| schema.list_vocabulary_columns(index));
        let sizes = staged_files.iter().map(|file| &file.index.text_bytes);
        sizes.flat_map(|sizes| stored_indices.iter().filter_map(|&index| sizes.get(index))).sum()
    };
    // The largest columns go first, so that no thread is left with a large one at the end.
    let mut tasks = Vec::from_iter(feature_indices.map(|index| (count_text_bytes(index), index)));
    tasks.sort_unstable_by_key(|&(text_bytes, _)| Reverse(text_bytes));
    let total_bytes: u64 = tasks.iter().map(|(text_bytes, _)| text_bytes).sum();
    let (vocabularies, number_statistics) = (Mutex::new(BTreeMap::new()), Mutex::new(BTreeMap::new()));
    parallel::map_to_vec(thread_count, tasks.into_iter(), |(text_bytes, column_index)| {
        if let Some(categorical_index) = column_index.checked_sub(schema.get_categorical_offset()) {
            let sort_thread_count = (resources.thread_count as u64 * text_bytes).div_ceil(total_bytes.max(1));
            let vocabulary =
                builder.build_vocabulary(categorical_index, text_bytes, sort_thread_count as usize)?;
            vocabularies.lock().insert(column_index, vocabulary);
        } else {
            let statistics = numeric_statistics::compute_number_statistics(rows, column_index)?;
            number_statistics.lock().insert(column_index, statistics);
        }
        progress.add_progress(1);
        Ok(())
    })?;
    let summaries = ColumnSummaries {
        vocabularies: vocabularies.into_inner().into_values().collect(),
        number_statistics: number_statistics.into_inner().into_values().collect(),
    };
    Ok((summaries, id_file))
}
