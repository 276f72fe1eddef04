//! Assigns each staged row to the training, validation or test split.

use anyhow::{Result, ensure};
use ferrofm_core::error::ErrorKind;
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_storage::Location;

use super::context::ConvertContext;
use super::options::SplitStrategy;
use super::parse::staged_file::{StagedBlock, StagedColumn, StagedFile};
use super::provenance::set_fallback_split;
use super::time_order::TimeOrder;
use crate::format::provenance::Provenance;
use crate::format::schema::{DatasetSplit, MISSING_LABEL};
use crate::input::partition;
use crate::permutation::Permutation;
use crate::spill_file::{Extent, SpillFile};

/// Rows whose label changes at least this often do not count as sorted by label.
const MAX_LABEL_CHANGE_COUNT: u64 = 100;

pub(super) struct SplitBlock {
    pub staged: StagedBlock,
    /// The number of rows of each split in earlier blocks.
    pub split_offsets: [u64; 3],
    assignment: SplitAssignment,
}

enum SplitAssignment {
    Uniform(DatasetSplit),
    /// A byte for each row, in [`SplitRows::assignment_file`].
    PerRow(Extent),
}

/// All the staged rows in input order, each assigned to a split.
pub(super) struct SplitRows {
    pub blocks: Vec<SplitBlock>,
    pub row_counts: [u64; 3],
    assignment_file: SpillFile,
}

/// Splits the rows by `strategy`. If that is the default and the last rows are not representative, splits
/// them randomly instead, and records that in `provenance`.
pub(super) fn split_rows(
    context: &ConvertContext,
    staged_files: &[StagedFile],
    files: &[Location],
    provenance: &mut Provenance,
    mut strategy: SplitStrategy,
) -> Result<SplitRows> {
    let blocks: [Vec<_>; 3] = DatasetSplit::ALL.map(|split| {
        let split_files =
            staged_files.iter().zip(&provenance.sources).filter(|(_, source)| source.split == split);
        split_files.flat_map(|(file, _)| file.iter_blocks()).collect()
    });
    if let Some(fallback) = context.options.get_fallback_split() {
        let sort_key = match partition::find_group_column(&files[..provenance.count_training_sources()]) {
            None => is_sorted_by_label(&blocks[DatasetSplit::Train as usize])?.then(|| "label".into()),
            column => column,
        };
        if let Some(sort_key) = sort_key {
            tracing::warn!(
                "the rows are sorted by {sort_key}, so the split is {fallback}: the last rows would not be like \
                 the others. To hold those out all the same, give option `split` {strategy}"
            );
            set_fallback_split(provenance, fallback, context.options);
            strategy = fallback;
        }
    }
    SplitRows::new(context, blocks, strategy)
}

/// Whether the labels form a few long runs: fewer than [`MAX_LABEL_CHANGE_COUNT`], and fewer than a tenth of
/// the number expected of a random order.
fn is_sorted_by_label(blocks: &[StagedBlock]) -> Result<bool> {
    let (mut class_counts, mut change_count, mut previous_label) = ([0u64; 2], 0, None);
    for block in blocks {
        let StagedColumn { codes, cells, .. } = block.read_column(0)?;
        let labels = codes.cells.into_iter().map(|code| cells[code as usize]);
        for label in labels.filter(|&label| label != MISSING_LABEL) {
            class_counts[label as usize] += 1;
            change_count +=
                u64::from(previous_label.replace(label).is_some_and(|previous| previous != label));
        }
        if change_count >= MAX_LABEL_CHANGE_COUNT {
            return Ok(false);
        }
    }
    let [negative_count, positive_count] = class_counts.map(|count| count as f64);
    let expected_change_count = 2.0 * negative_count * positive_count / (negative_count + positive_count);
    Ok(10.0 * (change_count as f64) < expected_change_count)
}

impl SplitRows {
    /// `blocks` holds the blocks of the inputs, of the validation files and of the test files.
    fn new(context: &ConvertContext, blocks: [Vec<StagedBlock>; 3], strategy: SplitStrategy) -> Result<Self> {
        let row_count: u64 = blocks[0].iter().map(|block| block.row_count as u64).sum();
        ensure!(row_count > 0, ErrorKind::InvalidData.make_error("the input has no rows"));
        // The epsilon keeps a product that is an integer from being rounded down by floating-point error.
        let [_, valid_count, test_count] = strategy
            .get_percentages()
            .map(|percentage| (row_count as f64 * percentage / 100.0 + 1e-6) as u64);
        let (valid_offset, test_offset) = (row_count - valid_count - test_count, row_count - test_count);
        let get_split = |index: u64| {
            DatasetSplit::ALL[usize::from(index >= valid_offset) + usize::from(index >= test_offset)]
        };
        let permutation = matches!(strategy, SplitStrategy::Random(_))
            .then(|| Permutation::new(row_count, Seed::new(context.options.split_seed, Purpose::Split)));
        let mut time_order = matches!(strategy, SplitStrategy::Time(_))
            .then(|| TimeOrder::new(&blocks[0], context.schema.count_columns(), [valid_offset, test_offset]))
            .transpose()?;

        let assignment_file = SpillFile::create_anonymous(context.get_spill_directory())?;
        let mut rows = Self { blocks: Vec::new(), row_counts: [0; 3], assignment_file };
        let blocks = DatasetSplit::ALL.into_iter().zip(blocks);
        for (source_split, staged) in blocks.flat_map(|(split, blocks)| std::iter::repeat(split).zip(blocks))
        {
            let (split_offsets, first_index) = (rows.row_counts, rows.row_counts.iter().sum::<u64>());
            let row_indices = first_index..first_index + staged.row_count as u64;
            let assignment = if source_split != DatasetSplit::Train {
                SplitAssignment::Uniform(source_split)
            } else if permutation.is_none()
                && time_order.is_none()
                && get_split(first_index) == get_split(row_indices.end - 1)
            {
                SplitAssignment::Uniform(get_split(first_index))
            } else {
                let ranks = match (&mut time_order, permutation) {
                    (Some(time_order), _) => time_order.rank_rows(&staged)?,
                    (None, Some(permutation)) => {
                        row_indices.map(|index| permutation.permute_index(index)).collect()
                    }
                    (None, None) => row_indices.collect(),
                };
                let splits = Vec::from_iter(ranks.into_iter().map(|rank| get_split(rank) as u8));
                splits.iter().for_each(|&split| rows.row_counts[usize::from(split)] += 1);
                SplitAssignment::PerRow(rows.assignment_file.append_array(&splits)?)
            };
            if let SplitAssignment::Uniform(split) = assignment {
                rows.row_counts[split as usize] += staged.row_count as u64;
            }
            rows.blocks.push(SplitBlock { staged, split_offsets, assignment });
        }
        ensure!(
            rows.row_counts[0] > 0,
            ErrorKind::Usage.make_error(format!(
                "option `split` {strategy} leaves none of the {row_count} rows for training"
            ))
        );
        Ok(rows)
    }

    /// The number of entries in all lists.
    pub fn count_entries(&self) -> u64 {
        self.blocks.iter().map(|block| block.staged.entry_count as u64).sum()
    }

    /// Each row's [`DatasetSplit`], as a number.
    pub fn read_splits(&self, block: &SplitBlock) -> Result<Vec<u8>> {
        match block.assignment {
            SplitAssignment::Uniform(split) => Ok(vec![split as u8; block.staged.row_count]),
            SplitAssignment::PerRow(extent) => self.assignment_file.read_array(extent),
        }
    }

    /// For each code of the list `column`, its number of training entries, or `None` if no row of any split has it.
    pub fn count_training_entries_per_code(
        &self,
        block: &SplitBlock,
        column: &StagedColumn,
    ) -> Result<Vec<Option<u64>>> {
        // A counter holds all entries in its low 32 bits, and training entries in its high 32 bits.
        let (mut counters, mut first_row) = (vec![0u64; column.strings.len()], 0);
        for splits in self.read_splits(block)?.chunk_by(u8::eq) {
            let increment = 1 | u64::from(splits[0] == DatasetSplit::Train as u8) << 32;
            let codes = column.codes.get_cells(first_row..first_row + splits.len());
            codes.iter().for_each(|&code| counters[code as usize] += increment);
            first_row += splits.len();
        }
        Ok(counters.into_iter().map(|counter| (counter > 0).then_some(counter >> 32)).collect())
    }

    /// For each code of `column`, its number of training rows, or `None` if no row of any split has it.
    pub fn count_training_rows_per_code(
        &self,
        block: &SplitBlock,
        column: &StagedColumn,
    ) -> Result<impl Iterator<Item = Option<u64>> + use<>> {
        // A block has fewer than 2^16 rows, so a counter holds all rows in its low 16 bits and training rows
        // in its high 16 bits. Consecutive rows use four different counters, so that the increments of a
        // frequent code do not depend on each other.
        let mut counters = vec![[0u32; 4]; column.strings.len().max(column.cells.len())];
        let get_increment = |split: u8| 1 | u32::from(split == DatasetSplit::Train as u8) << 16;
        match block.assignment {
            SplitAssignment::Uniform(split) => {
                let ((quads, remainder), increment) =
                    (column.codes.cells.as_chunks::<4>(), get_increment(split as u8));
                for codes in quads {
                    (0..4).for_each(|index| counters[codes[index] as usize][index] += increment);
                }
                remainder.iter().for_each(|&code| counters[code as usize][0] += increment);
            }
            SplitAssignment::PerRow(_) => {
                for (row, (&code, split)) in
                    column.codes.cells.iter().zip(self.read_splits(block)?).enumerate()
                {
                    counters[code as usize][row % 4] += get_increment(split);
                }
            }
        }
        let sums = counters.into_iter().map(|quad| quad.iter().sum::<u32>());
        Ok(sums.map(|sum| (sum > 0).then_some(u64::from(sum >> 16))))
    }
}
