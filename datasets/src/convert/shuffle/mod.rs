//! The third stage: an external shuffle, which sends every row to its index in an output file.
//!
//! Training rows are permuted over all the training files. Each task takes some consecutive staged blocks and
//! partitions their rows into a [`ShuffleBlock`] for each output file, which is spilled until that file is
//! written.

pub(super) mod spill;

use std::collections::BTreeMap;
use std::iter::repeat;
use std::ops::Range;

use anyhow::Result;
use ferrofm_core::random::{Purpose, Seed};

use super::context::{ConvertContext, RowFileLayout};
use super::options::ConvertStage;
use super::split::{SplitBlock, SplitRows};
use super::vocabulary::builder::ColumnVocabulary;
use crate::format::column::Column;
use crate::format::schema::{DatasetSplit, Schema};
use crate::parallel;
use crate::permutation::Permutation;
use crate::spill_file::{Extent, SpillFile};
use spill::{ShuffleBlock, ShuffleSpill, scatter_cells};

/// The target mean row count of a shuffle block, if memory allows, so that it packs well and amortises a
/// system call.
const TARGET_BLOCK_ROW_COUNT: usize = 1024;
/// With several spills, the disk space of each is freed as soon as its output files are written.
const MAX_SPILL_COUNT: usize = 16;
const MIN_THREAD_BYTES: u64 = 40 << 20;
/// Keeps the offsets of a task's list entries within 32 bits.
const MAX_TASK_BYTES: u64 = 16 << 30;

struct RowPartitioner<'a> {
    rows: &'a SplitRows,
    schema: &'a Schema,
    /// The [`ColumnVocabulary::id_extents`] of all vocabularies.
    id_extents: BTreeMap<&'a usize, &'a Vec<Extent>>,
    id_file: SpillFile,
    /// The number of output files of each split.
    file_counts: [usize; 3],
    /// A power of two.
    rows_per_file: u64,
}

/// Partitions all rows by output file. Returns the spills in the order of their files: train, valid, then
/// test.
pub(super) fn shuffle_rows(
    context: &ConvertContext,
    rows: &SplitRows,
    RowFileLayout { rows_per_file, .. }: RowFileLayout,
    vocabularies: &[ColumnVocabulary],
    id_file: SpillFile,
) -> Result<Vec<ShuffleSpill>> {
    let ConvertContext { resources, progress, schema, .. } = context;
    progress.begin_stage(ConvertStage::Writing, 2 * rows.row_counts.iter().sum::<u64>());
    let file_counts = rows.row_counts.map(|row_count| row_count.div_ceil(rows_per_file) as usize);
    let id_extents = vocabularies.iter().flat_map(|vocabulary| &vocabulary.id_extents).collect();
    let partitioner = RowPartitioner { rows, schema, id_extents, id_file, file_counts, rows_per_file };

    let file_count = partitioner.count_files();
    let files_per_spill = file_count.div_ceil(MAX_SPILL_COUNT);
    let create_spill = |first_file_index| {
        ShuffleSpill::new(files_per_spill.min(file_count - first_file_index), context.get_spill_directory())
    };
    let spills: Vec<_> = (0..file_count).step_by(files_per_spill).map(create_spill).collect::<Result<_>>()?;
    let thread_count = resources.count_threads_for_memory(MIN_THREAD_BYTES);
    let tasks = partitioner.plan_tasks(resources.memory_limit / 3 / thread_count as u64);
    parallel::map_to_vec(thread_count, tasks.into_iter(), |block_range| {
        let row_count =
            rows.blocks[block_range.clone()].iter().map(|block| block.staged.row_count as u64).sum();
        let shuffle_blocks = partitioner.partition_rows(block_range)?;
        for (spill, blocks) in spills.iter().zip(shuffle_blocks.chunks(files_per_spill)) {
            spill.append_blocks(blocks)?;
        }
        progress.add_progress(row_count);
        Ok(())
    })?;
    Ok(spills)
}

impl RowPartitioner<'_> {
    fn count_files(&self) -> usize {
        self.file_counts.iter().sum()
    }

    /// The range of staged blocks of each task, whose rows should take at most `memory_budget` bytes
    /// unpacked.
    fn plan_tasks(&self, memory_budget: u64) -> Vec<Range<usize>> {
        // A row has a 4-byte cell in each column, and in each of four working arrays. An entry of a list is held
        // sorted and packed.
        let bytes_per_row = 4 * (self.schema.count_columns() + 4);
        let (max_row_count, max_bytes) =
            (TARGET_BLOCK_ROW_COUNT * self.count_files(), memory_budget.min(MAX_TASK_BYTES) as usize);
        let (mut tasks, mut row_count, mut byte_count) = (Vec::<Range<usize>>::new(), 0, 0);
        for (block_index, SplitBlock { staged, .. }) in self.rows.blocks.iter().enumerate() {
            let block_bytes = bytes_per_row * staged.row_count + 8 * staged.entry_count;
            (row_count, byte_count) = (row_count + staged.row_count, byte_count + block_bytes);
            match tasks.last_mut() {
                Some(task) if row_count <= max_row_count && byte_count <= max_bytes => task.end += 1,
                _ => {
                    tasks.push(block_index..block_index + 1);
                    (row_count, byte_count) = (staged.row_count, block_bytes);
                }
            }
        }
        tasks
    }

    /// Returns the index of each row's output file, and the row's index in that file.
    fn compute_destinations(&self, block_range: Range<usize>) -> Result<(Vec<u32>, Vec<u32>)> {
        let [train_file_count, valid_file_count, _] = self.file_counts.map(|count| count as u64);
        let file_offsets = [0, train_file_count, train_file_count + valid_file_count];
        let permutation = Permutation::new(self.rows.row_counts[0], Seed::new(0, Purpose::Shuffle));
        let (file_shift, row_mask) = (self.rows_per_file.ilog2(), self.rows_per_file - 1);
        let mut destinations = <(Vec<_>, Vec<_>)>::default();
        for block in &self.rows.blocks[block_range] {
            let mut next_indices = block.split_offsets;
            destinations.extend(self.rows.read_splits(block)?.into_iter().map(usize::from).map(|split| {
                let index = next_indices[split];
                next_indices[split] += 1;
                let index = if split == DatasetSplit::Train as usize {
                    permutation.permute_index(index)
                } else {
                    index
                };
                ((file_offsets[split] + (index >> file_shift)) as u32, (index & row_mask) as u32)
            }));
        }
        Ok(destinations)
    }

    /// Returns a shuffle block for each output file.
    fn partition_rows(&self, block_range: Range<usize>) -> Result<Vec<ShuffleBlock>> {
        // A counting sort by file, which gives each row its index in `sorted_cells`.
        let (file_indices, row_indices) = self.compute_destinations(block_range.clone())?;
        let mut offsets = vec![0; self.count_files() + 1];
        file_indices.iter().for_each(|&file_index| offsets[file_index as usize + 1] += 1);
        (1..offsets.len()).for_each(|index| offsets[index] += offsets[index - 1]);
        let mut next_offsets = offsets.clone();
        let sorted_indices: Vec<u32> = Vec::from_iter(file_indices.into_iter().map(|file_index| {
            let next_offset = &mut next_offsets[file_index as usize];
            *next_offset += 1;
            *next_offset - 1
        }));

        let (mut sorted_cells, column_count) = (vec![0; sorted_indices.len()], self.schema.count_columns());
        let file_ranges = offsets.array_windows().map(|&[start, end]| start as usize..end as usize);
        scatter_cells(&sorted_indices, &row_indices, &mut sorted_cells);
        let mut shuffle_blocks = Vec::from_iter(
            file_ranges.clone().map(|range| ShuffleBlock::new(&sorted_cells[range], column_count)),
        );
        for column_index in 0..self.schema.get_list_offset() {
            let mut remaining_indices = &sorted_indices[..];
            for block_index in block_range.clone() {
                let (codes, dictionary) = self.read_column(block_index, column_index)?;
                decode_and_scatter_cells(remaining_indices, &codes.cells, &dictionary, &mut sorted_cells);
                remaining_indices = &remaining_indices[codes.count_rows()..];
            }
            for (block, range) in shuffle_blocks.iter_mut().zip(file_ranges.clone()) {
                block.push_column(&sorted_cells[range]);
            }
        }
        for column_index in self.schema.get_list_offset()..column_count {
            let lists =
                self.sort_lists(block_range.clone(), column_index, &sorted_indices, &mut sorted_cells)?;
            for (block, range) in shuffle_blocks.iter_mut().zip(file_ranges.clone()) {
                block.push_column(&sorted_cells[range.clone()]);
                block.push_column(lists.get_cells(range));
            }
        }
        Ok(shuffle_blocks)
    }

    /// Returns a column's lists of ids with each row at its one of `sorted_indices`, and sets their `lengths`.
    fn sort_lists(
        &self,
        block_range: Range<usize>,
        column_index: usize,
        sorted_indices: &[u32],
        lengths: &mut [u32],
    ) -> Result<Column> {
        let blocks: Vec<_> = block_range
            .map(|block_index| self.read_column(block_index, column_index))
            .collect::<Result<_>>()?;
        let iter_rows = || {
            let rows =
                blocks.iter().flat_map(|(codes, dictionary)| codes.iter_rows().zip(repeat(dictionary)));
            rows.zip(sorted_indices.iter().map(|&index| index as usize))
        };
        iter_rows().for_each(|((codes, _), index)| lengths[index] = codes.len() as u32);
        let mut lists = Column::from_list_lengths(lengths);
        for ((codes, dictionary), index) in iter_rows() {
            lists
                .get_row_mut(index)
                .iter_mut()
                .zip(codes)
                .for_each(|(id, &code)| *id = dictionary[code as usize]);
        }
        Ok(lists)
    }

    /// Returns each row's code or codes, and each code's cell.
    fn read_column(&self, block_index: usize, column_index: usize) -> Result<(Column, Vec<u32>)> {
        let staged = &self.rows.blocks[block_index].staged;
        // The vocabulary stage has verified the feature columns, but has not read those before them.
        let column = if column_index < self.schema.get_numeric_offset() {
            staged.read_column(column_index)?
        } else {
            staged.read_column_without_strings(column_index)?
        };
        let dictionary = match self.id_extents.get(&column_index) {
            Some(extents) => self.id_file.read_array(extents[block_index])?,
            None => column.cells,
        };
        Ok((column.codes, dictionary))
    }
}

/// Sets `output[indices[i]]` to `dictionary[codes[i]]`.
fn decode_and_scatter_cells(indices: &[u32], codes: &[u32], dictionary: &[u32], output: &mut [u32]) {
    indices.iter().zip(codes).for_each(|(&index, &code)| output[index as usize] = dictionary[code as usize]);
}
