//! The last stage: writes the row files and the count histograms, and builds the manifest.

mod leak;
mod row_file;

use std::collections::BTreeMap;
use std::iter::zip;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ferrofm_core::error::ErrorKind;

use super::context::{ConvertContext, RowFileLayout};
use super::parse::staged_file::StagedFile;
use super::shuffle::spill::ShuffleSpill;
use super::vocabulary::ColumnSummaries;
use super::vocabulary::builder::ColumnVocabulary;
use crate::format::checksum::{compute_fingerprint, hash_bytes, hash_row_groups};
use crate::format::manifest::{FORMAT_VERSION, Manifest};
use crate::format::paths::COUNTS_FILE;
use crate::format::provenance::Provenance;
use crate::format::schema::DatasetSplit;
use crate::format::statistics::{CategoryStatistics, ListStatistics, SplitStatistics};
use crate::parallel;
use row_file::{RowFileSummary, write_row_file};

/// `row_counts` has the number of rows of each split.
pub(super) fn write_dataset(
    context: &ConvertContext,
    spills: Vec<ShuffleSpill>,
    row_counts: [u64; 3],
    layout: RowFileLayout,
    columns: ColumnSummaries,
    staged_files: &[StagedFile],
    provenance: Provenance,
) -> Result<Manifest> {
    let ColumnSummaries { vocabularies, number_statistics } = columns;
    let mut row_files = write_row_files(context, spills, row_counts, layout, &vocabularies)?;
    let mut splits = [SplitStatistics::default(); 3];
    let mut labels = vec![splits; context.schema.count_labels()];
    let mut lists = vec![ListStatistics::default(); context.schema.iter_list_names().count()];
    for file in &row_files {
        splits[file.split as usize].add(&file.statistics);
        zip(&mut labels, &file.label_statistics)
            .for_each(|(total, part)| total[file.split as usize].add(part));
        zip(&mut lists, &file.list_statistics).for_each(|(total, part)| total.add(part));
    }
    let train = &splits[DatasetSplit::Train as usize];
    for (name, [statistics, ..]) in zip(context.schema.iter_labels(), &labels) {
        ensure!(
            statistics.row_count > 0,
            ErrorKind::InvalidData.make_error(format!("the label {name} is missing in every training row"))
        );
    }
    check_sample_for_leaks(context, &mut row_files, &labels[0][DatasetSplit::Train as usize])?;
    ensure!(
        train.total_weight > 0.0,
        ErrorKind::InvalidData.make_error("every training row has the weight 0")
    );

    let histograms =
        serde_json::to_vec(&Vec::from_iter(vocabularies.iter().map(|column| &column.histogram)))?;
    let mut checksums = BTreeMap::from([(COUNTS_FILE.to_owned(), hash_bytes(&histograms))]);
    checksums.extend(vocabularies.iter().flat_map(|column| column.file_checksums.clone()));
    checksums
        .extend(row_files.iter().map(|file| (file.path.clone(), hash_row_groups(&file.row_group_checksums))));
    if let Some(directory) = &context.draft_directory {
        directory.join(COUNTS_FILE).write(histograms)?;
    }

    let value_hashes = Vec::from_iter(vocabularies.iter().map(|column| column.value_hash));
    let row_group_checksums = Vec::from_iter(row_files.iter().map(|file| file.row_group_checksums.clone()));
    Ok(Manifest {
        format: FORMAT_VERSION,
        fingerprint: compute_fingerprint(&context.schema, row_counts, &value_hashes, &row_group_checksums)?,
        schema: context.schema.clone(),
        row_group_size: layout.row_group_size,
        splits,
        numeric: number_statistics,
        categorical: collect_category_statistics(&vocabularies, &row_files),
        lists,
        labels: if labels.len() > 1 { labels } else { Vec::new() },
        skipped_row_count: staged_files.iter().map(|file| file.index.summary.skipped_row_count).sum(),
        checksums,
        provenance,
    })
}

fn write_row_files(
    context: &ConvertContext,
    spills: Vec<ShuffleSpill>,
    row_counts: [u64; 3],
    layout: RowFileLayout,
    vocabularies: &[ColumnVocabulary],
) -> Result<Vec<RowFileSummary>> {
    let (resources, rows_per_file) = (context.resources, layout.rows_per_file);
    let count_files = |split: DatasetSplit| row_counts[split as usize].div_ceil(rows_per_file);
    let list_files = |split| (0..count_files(split)).map(move |file_index| (split, file_index));
    let files = Vec::from_iter(DatasetSplit::ALL.into_iter().flat_map(list_files));
    // A file is in memory three times: as shuffle blocks, as pages and complete. One thread more than the
    // cores computes while another waits for the disk.
    let file_bytes = rows_per_file * 4 * (layout.cells_per_row + 1);
    let (directory, thread_count) = (context.draft_directory.as_ref(), resources.thread_count + 1);
    let thread_count =
        directory.map_or(thread_count, |directory| parallel::count_io_threads(directory, thread_count));
    let thread_count = thread_count.min((resources.memory_limit / (3 * file_bytes)) as usize);
    // A spill is dropped once the last of its partitions has been read.
    let partitions = spills
        .into_iter()
        .map(Arc::new)
        .flat_map(|spill| (0..spill.file_count).map(move |index| (spill.clone(), index)));
    let training_sample_size =
        leak::SAMPLE_ROWS_PER_CLASS.div_ceil(count_files(DatasetSplit::Train) as usize);
    parallel::map_to_vec(
        thread_count,
        partitions.zip(files),
        |((spill, index_in_spill), (split, file_index))| {
            let reader = spill.read_partition(index_in_spill)?;
            drop(spill);
            let sample_size = if split == DatasetSplit::Train { training_sample_size } else { 0 };
            write_row_file(context, layout, vocabularies, (split, file_index), reader, sample_size)
        },
    )
}

/// Takes the samples out of `row_files`. `train` has the statistics of the split that they were drawn from.
fn check_sample_for_leaks(
    context: &ConvertContext,
    row_files: &mut [RowFileSummary],
    train: &SplitStatistics,
) -> Result<()> {
    let mut sample = vec![Vec::new(); context.schema.count_columns()];
    for file in row_files {
        sample
            .iter_mut()
            .zip(std::mem::take(&mut file.sample))
            .for_each(|(column, cells)| column.extend(cells));
    }
    let class_counts = [train.row_count - train.positive_count, train.positive_count];
    leak::check_label_leaks(&context.schema, &sample, class_counts, &context.options.roles.allow_leak)
}

fn collect_category_statistics(
    vocabularies: &[ColumnVocabulary],
    row_files: &[RowFileSummary],
) -> Vec<CategoryStatistics> {
    let mut statistics = Vec::from_iter(vocabularies.iter().map(|column| CategoryStatistics {
        distinct_count: column.histogram.count_values_with_min_count(1),
        missing_count: column.missing_count,
        unseen_counts: [0; 3],
        missing_spelling: column.missing_spellings.missing.into(),
        literal_words: column.missing_spellings.literal.iter().map(|&word| word.into()).collect(),
    }));
    for file in row_files {
        for (column, unseen_count) in statistics.iter_mut().zip(&file.unseen_counts) {
            column.unseen_counts[file.split as usize] += unseen_count;
        }
    }
    statistics
}
