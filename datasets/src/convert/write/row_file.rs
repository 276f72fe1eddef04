//! Writes one row file, and summarises its rows.

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use crate::convert::context::{ConvertContext, RowFileLayout};
use crate::convert::shuffle::spill::PartitionReader;
use crate::convert::vocabulary::builder::ColumnVocabulary;
use crate::format::column::Column;
use crate::format::paths;
use crate::format::rows::RowFileWriter;
use crate::format::schema::{DatasetSplit, FIRST_ID, MISSING_LABEL};
use crate::format::statistics::{ListStatistics, SplitStatistics};

pub(super) struct RowFileSummary {
    /// Relative to the dataset.
    pub path: String,
    pub split: DatasetSplit,
    /// Over all rows. A missing main label counts as negative.
    pub statistics: SplitStatistics,
    /// For each label, over the rows that have it.
    pub label_statistics: Vec<SplitStatistics>,
    /// For each list and history.
    pub list_statistics: Vec<ListStatistics>,
    /// For each vocabulary, the number of cells whose value training lacks.
    pub unseen_counts: Vec<u64>,
    pub row_group_checksums: Vec<u64>,
    /// Some rows of each class as columns, for the leak check. A list is replaced by its hash.
    pub sample: Vec<Vec<u32>>,
}

/// Writes the rows of `reader`, and samples up to `sample_size` rows of each class.
pub(super) fn write_row_file(
    context: &ConvertContext,
    layout: RowFileLayout,
    vocabularies: &[ColumnVocabulary],
    (split, file_index): (DatasetSplit, u64),
    mut reader: PartitionReader,
    sample_size: usize,
) -> Result<RowFileSummary> {
    let (schema, row_count) = (&context.schema, reader.count_rows());
    let mut writer = RowFileWriter::new(schema, row_count, layout.row_group_size as usize)?;
    let (mut labels_and_weight, mut sample, mut sampled_rows) = (Vec::new(), Vec::new(), Vec::new());
    let (mut unseen_counts, mut has_unseen) = (vec![0; vocabularies.len()], vec![false; row_count]);
    let (mut list_statistics, mut vocabulary_indices) = (Vec::new(), schema.iter_vocabulary_indices());
    for column_index in 0..schema.count_columns() {
        let is_list = column_index >= schema.get_list_offset();
        let column = if is_list { reader.read_next_lists() } else { reader.read_next_column() };
        writer.write_column(column)?;
        if column_index < schema.get_numeric_offset() {
            labels_and_weight.push(column.cells.clone());
        }
        if column_index == 0 {
            let select_rows =
                |label| (0..row_count).filter(move |&row| column.cells[row] == label).take(sample_size);
            sampled_rows.extend(select_rows(0).chain(select_rows(1)));
        }
        let get_sample_cell = |&row: &usize| match is_list {
            true => xxh3_64(bytemuck::cast_slice(column.get_row(row))) as u32,
            false => column.cells[row],
        };
        sample.push(sampled_rows.iter().map(get_sample_cell).collect());
        list_statistics.extend(is_list.then(|| measure_lists(column, split)));
        if split != DatasetSplit::Train
            && column_index >= schema.get_categorical_offset()
            && let Some(index) = vocabulary_indices.next()
        {
            unseen_counts[index] += mark_unseen_rows(column, &vocabularies[index], &mut has_unseen);
        }
    }
    drop(reader);

    let (content, row_group_checksums) = writer.finish_file()?;
    let path = paths::get_row_file_path(split, file_index);
    if let Some(file) = context.draft_directory.as_ref().map(|directory| directory.join(&path)) {
        file.write_from(&content[..])?;
        if context.exceeds_memory_limit {
            file.evict_from_page_cache(content.len() as u64);
        }
    }
    context.progress.add_progress(row_count as u64);
    let weights = schema.get_weight_index().map(|index| &labels_and_weight[index][..]);
    let mut statistics = count_labels(&labels_and_weight[0], weights, |_| true);
    statistics.unseen_row_count = has_unseen.iter().filter(|&&is_marked| is_marked).count() as u64;
    let labels = labels_and_weight[..schema.count_labels()].iter();
    let label_statistics =
        labels.map(|labels| count_labels(labels, weights, |label| label != MISSING_LABEL)).collect();
    Ok(RowFileSummary {
        path,
        split,
        statistics,
        label_statistics,
        list_statistics,
        unseen_counts,
        row_group_checksums,
        sample,
    })
}

fn count_labels(
    labels: &[u32],
    weights: Option<&[u32]>,
    is_included: impl Fn(u32) -> bool,
) -> SplitStatistics {
    let mut statistics = SplitStatistics::default();
    for (row, &label) in labels.iter().enumerate().filter(|&(_, &label)| is_included(label)) {
        let weight = weights.map_or(1.0, |weights| f32::from_bits(weights[row]).into());
        statistics.row_count += 1;
        statistics.positive_count += u64::from(label == 1);
        statistics.total_weight += weight;
        statistics.positive_weight += weight * f64::from(label == 1);
    }
    statistics
}

fn measure_lists(lists: &Column, split: DatasetSplit) -> ListStatistics {
    let mut statistics = ListStatistics::default();
    statistics.entry_counts[split as usize] = lists.cells.len() as u64;
    for list in lists.iter_rows() {
        statistics.empty_count += u64::from(list.is_empty() && split == DatasetSplit::Train);
        statistics.max_len = statistics.max_len.max(list.len());
    }
    statistics
}

/// Sets `has_unseen` for each row that has the id of a value which training lacks, and returns the number of
/// such ids.
fn mark_unseen_rows(ids: &Column, vocabulary: &ColumnVocabulary, has_unseen: &mut [bool]) -> u64 {
    let first_unseen_id = FIRST_ID + vocabulary.histogram.count_values_with_min_count(1);
    let is_unseen = |id: &u32| *id >= first_unseen_id;
    has_unseen
        .iter_mut()
        .zip(ids.iter_rows())
        .for_each(|(is_marked, ids)| *is_marked |= ids.iter().any(is_unseen));
    ids.cells.iter().filter(|id| is_unseen(id)).count() as u64
}
