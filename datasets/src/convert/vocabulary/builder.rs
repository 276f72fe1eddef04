//! Builds one categorical column's vocabulary by hash-partitioned aggregation: its values, ranked by their
//! count in the training rows.
//!
//! Values of equal count are ordered by a hash. Each *partition* is a range of those hashes, small enough to
//! be counted and sorted in the CPU cache. The vocabulary is then the concatenation of the partitions' *runs*
//! of equal count, by decreasing count.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter::repeat;
use std::path::Path;

use anyhow::Result;
use ferrofm_storage::Location;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::missing::MissingSpellings;
use super::spill_partition::{SpillPartition, ValueBatch};
use crate::convert::split::SplitRows;
use crate::dictionary::{StringCounter, StringPool};
use crate::format::paths;
use crate::format::schema::{FIRST_ID, MISSING_ID, Schema};
use crate::format::statistics::CountHistogram;
use crate::format::vocabulary;
use crate::input::cells::{self, MISSING_SPELLINGS};
use crate::parallel;
use crate::spill_file::{Extent, SpillFile};

/// The target size of a partition's staged strings, if memory allows.
const PARTITION_BYTES: u64 = 1 << 20;
/// Counting and sorting a partition takes up to this multiple of the size of its strings.
const SORTING_FACTOR: u64 = 8;
const MIN_BATCH_BYTES: u64 = 1 << 12;
const MAX_BATCH_BYTES: u64 = 1 << 17;
/// The size of the strings that are counted in memory before any is spilled to a partition. For most columns
/// that is all of them.
const PREAGGREGATION_BYTES: usize = 1 << 19;

/// The path and the checksum of each of a column's vocabulary files.
type FileChecksums = Vec<(String, String)>;

pub(in crate::convert) struct ColumnVocabulary {
    /// For each stored column that has this vocabulary, and then for each block, the extent in the id file that
    /// holds the id of each code.
    pub id_extents: BTreeMap<usize, Vec<Extent>>,
    pub histogram: CountHistogram,
    pub missing_count: u64,
    pub missing_spellings: MissingSpellings,
    pub file_checksums: FileChecksums,
    /// The hash of all the values, in id order.
    pub value_hash: u64,
}

pub(super) struct VocabularyBuilder<'a> {
    pub rows: &'a SplitRows,
    pub schema: &'a Schema,
    /// The bytes of memory that one column may take.
    pub memory_budget: u64,
    pub spill_directory: &'a Path,
    pub id_file: &'a SpillFile,
    pub output_directory: Option<&'a Location>,
    pub has_typed_nulls: bool,
}

/// Records where each value was sent, as a *link*. With `n` partitions, a link below `n` is the index of the
/// partition that the value was spilled to, `n` means missing, and `n + 1 + code` is the pre-aggregated value
/// with that code.
struct PartitionMap {
    /// For each stored column and block, the extent in the id file that holds its codes' links, which their ids
    /// later overwrite.
    blocks: BTreeMap<usize, Vec<Extent>>,
    /// The links of the pre-aggregated values, which were spilled last.
    preaggregated_links: Vec<u32>,
    missing_count: u64,
    missing_spellings: MissingSpellings,
}

/// The rank of each value that was spilled to a partition, in spill order.
struct IdAssignments {
    /// For each batch, each value's run index and its index in that run.
    spilled_positions: Vec<Extent>,
    loaded_positions: Vec<[u32; 2]>,
    runs: Vec<CountRun>,
}

/// A partition's values that have the same count.
struct CountRun {
    count: u64,
    len: u32,
    /// Known once the vocabulary is written.
    first_id: u32,
}

impl VocabularyBuilder<'_> {
    /// `text_bytes` is the size of the staged strings of the column and its histories, and up to `thread_count` threads sort its
    /// partitions.
    pub fn build_vocabulary(
        &self,
        column_index: usize,
        text_bytes: u64,
        thread_count: usize,
    ) -> Result<ColumnVocabulary> {
        // Half of the budget is for the partitions' current batches, whose capacity may be twice their size,
        // and half is for sorting.
        let cache_sized_count =
            (text_bytes / PARTITION_BYTES).min(self.memory_budget / 4 / (4 * MIN_BATCH_BYTES));
        let partition_count = cache_sized_count.max(2 * SORTING_FACTOR * text_bytes / self.memory_budget) + 1;
        let batch_bytes = (self.memory_budget / 4 / partition_count).clamp(MIN_BATCH_BYTES, MAX_BATCH_BYTES);
        let spill = SpillFile::create_anonymous(self.spill_directory)?;
        let create_partition = || SpillPartition::new(&spill, 1 << batch_bytes.ilog2());

        let mut partitions = Vec::from_iter((0..partition_count).map(|_| create_partition()));
        let partition_map = self.partition_values(column_index, &mut partitions)?;
        let thread_count = thread_count
            .min((self.memory_budget / 2 * partition_count / (SORTING_FACTOR * text_bytes + 1)) as usize);
        let results = parallel::map_to_vec(thread_count, partitions.into_iter(), |values| {
            aggregate_partition(values, create_partition(), &spill)
        })?;
        let (sorted_partitions, mut assignments): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        let (histogram, value_hash, file_checksums) =
            self.write_vocabularies(column_index, sorted_partitions, &mut assignments)?;
        self.assign_ids(&partition_map, &mut assignments, &spill)?;
        let PartitionMap { blocks: id_extents, missing_count, missing_spellings, .. } = partition_map;
        Ok(ColumnVocabulary {
            id_extents,
            histogram,
            missing_count,
            missing_spellings,
            file_checksums,
            value_hash,
        })
    }

    /// Spills each block's values, with their training row counts, to their partitions.
    fn partition_values(
        &self,
        column_index: usize,
        partitions: &mut [SpillPartition],
    ) -> Result<PartitionMap> {
        let missing_link = partitions.len() as u32;
        let mut spill_value = |strings: &StringPool, index: usize, count: u64| {
            // The high half of the product maps the hash to `0..partitions.len()`, and preserves the order of
            // hashes.
            let partition_index =
                ((u128::from(strings.compute_stable_hash(index)) * u128::from(missing_link)) >> 64) as usize;
            partitions[partition_index].push(strings, index, count).map(|()| partition_index as u32)
        };
        let (mut preaggregated, mut should_preaggregate) = (StringCounter::default(), true);
        // These take the first codes. Which of them are categories is known only once they are counted.
        MISSING_SPELLINGS.iter().for_each(|spelling| _ = preaggregated.add_string(spelling.as_bytes(), 0));
        let (mut blocks, stored_indices) =
            (BTreeMap::<_, Vec<_>>::new(), self.schema.list_vocabulary_columns(column_index));
        for (&stored_index, block) in
            stored_indices.iter().flat_map(|index| repeat(index).zip(&self.rows.blocks))
        {
            let staged_column = block.staged.read_column(stored_index)?;
            let (strings, mut links) =
                (&staged_column.strings, vec![missing_link; staged_column.strings.len()]);
            let counts = match staged_column.codes.is_list() {
                true => self.rows.count_training_entries_per_code(block, &staged_column)?,
                false => self.rows.count_training_rows_per_code(block, &staged_column)?.collect(),
            };
            for ((code, link), count) in links.iter_mut().enumerate().zip(counts) {
                let Some(count) = count else { continue };
                if (should_preaggregate || cells::is_missing(strings.get(code)))
                    && let Some(preaggregated_code) =
                        preaggregated.add_within_limit(PREAGGREGATION_BYTES, strings, code, count)
                {
                    *link = missing_link + 1 + preaggregated_code;
                } else {
                    *link = spill_value(strings, code, count)?;
                }
            }
            // If most values miss the pre-aggregation table, probing it costs more than it saves.
            should_preaggregate &=
                2 * links.iter().filter(|&&link| link < missing_link).count() <= links.len();
            blocks.entry(stored_index).or_default().push(self.id_file.append_array(&links)?);
        }
        // A list has no null entries, so every word in it is a category.
        let has_typed_nulls = self.has_typed_nulls || stored_indices[0] >= self.schema.get_list_offset();
        let (missing_spellings, mut missing_count) =
            (MissingSpellings::from_counts(&preaggregated.counts, has_typed_nulls), 0);
        let links = preaggregated.counts.iter().enumerate().map(|(code, &count)| {
            if MISSING_SPELLINGS.get(code).is_none_or(|spelling| missing_spellings.literal.contains(spelling))
            {
                return spill_value(preaggregated.values.strings(), code, count);
            }
            missing_count += count;
            Ok(missing_link)
        });
        let preaggregated_links = links.collect::<Result<_>>()?;
        Ok(PartitionMap { blocks, preaggregated_links, missing_count, missing_spellings })
    }

    /// Writes the values that training has and those that it lacks, and sets the `first_id` of each run.
    fn write_vocabularies(
        &self,
        column_index: usize,
        sorted_partitions: Vec<SpillPartition>,
        assignments: &mut [IdAssignments],
    ) -> Result<(CountHistogram, u64, FileChecksums)> {
        let runs = assignments.iter_mut().enumerate();
        let mut runs = Vec::from_iter(runs.flat_map(|(partition_index, assignments)| {
            assignments.runs.iter_mut().map(move |run| (partition_index, run))
        }));
        // The sort is stable, so runs of one count stay in the order of their hashes.
        runs.sort_by_key(|(_, run)| Reverse(run.count));
        let seen_count = runs.partition_point(|(_, run)| run.count > 0);
        let (seen_runs, unseen_runs) = runs.split_at_mut(seen_count);

        let mut cursors = Vec::from_iter(
            sorted_partitions
                .into_iter()
                .map(|partition| (partition.into_batches(), ValueBatch::default(), 0)),
        );
        let (mut histogram, mut value_hash, mut next_id) = (CountHistogram::default(), 0, FIRST_ID);
        let mut file_checksums = Vec::new();
        for (directory, runs) in
            [(paths::VOCABULARIES_DIRECTORY, seen_runs), (paths::UNSEEN_DIRECTORY, unseen_runs)]
        {
            if directory == paths::UNSEEN_DIRECTORY && runs.is_empty() {
                continue;
            }
            let mut writer = vocabulary::VocabularyWriter::new(next_id, self.spill_directory)?;
            for (partition_index, CountRun { count, len, first_id }) in runs {
                let (batches, batch, next_index) = &mut cursors[*partition_index];
                for _ in 0..*len {
                    if *next_index == batch.counts.len() {
                        (*batch, *next_index) = (batches.next().transpose()?.unwrap_or_default(), 0);
                    }
                    let value = batch.strings.get(*next_index);
                    *next_index += 1;
                    writer.push(value, *count)?;
                    value_hash = xxh3_64_with_seed(value, value_hash);
                    if *count > 0 {
                        histogram.push(*count);
                    }
                }
                *first_id = next_id;
                next_id += *len;
            }
            let name = paths::get_vocabulary_path(directory, column_index);
            let file_checksum = writer.finish_file(
                self.output_directory.map(|output_directory| output_directory.join(&name)).as_ref(),
            )?;
            file_checksums.push((name, file_checksum));
        }
        Ok((histogram, value_hash, file_checksums))
    }

    /// Replaces the links with ids, in the reverse of the order in which the values were spilled.
    fn assign_ids(
        &self,
        partition_map: &PartitionMap,
        assignments: &mut [IdAssignments],
        spill: &SpillFile,
    ) -> Result<()> {
        let mut resolve_links = |links: &mut [u32], known_ids: &[u32]| {
            for link in links.iter_mut().rev() {
                *link = match (*link as usize).checked_sub(assignments.len()) {
                    Some(index) => known_ids[index],
                    None => assignments[*link as usize].pop_id(spill)?,
                };
            }
            anyhow::Ok(())
        };
        let mut known_ids = [&[MISSING_ID], &partition_map.preaggregated_links[..]].concat();
        resolve_links(&mut known_ids[1..], &[MISSING_ID])?;
        for &extent in partition_map.blocks.values().flatten().rev() {
            let mut links = self.id_file.read_array(extent)?;
            resolve_links(&mut links, &known_ids)?;
            self.id_file.overwrite_array(extent, &links)?;
        }
        Ok(())
    }
}

/// Sums a partition's counts, and pushes its distinct values to `sorted` by decreasing count, then by hash.
fn aggregate_partition<'a>(
    partition: SpillPartition,
    mut sorted: SpillPartition<'a>,
    spill: &SpillFile,
) -> Result<(SpillPartition<'a>, IdAssignments)> {
    let (mut counter, mut batches) = (StringCounter::default(), Vec::new());
    for batch in partition.into_batches() {
        let ValueBatch { strings, counts } = batch?;
        let counts = counts.into_iter().enumerate();
        batches.push(Vec::from_iter(
            counts.map(|(index, count)| counter.add_pooled_string(&strings, index, count)),
        ));
    }

    let values = counter.values.into_strings();
    // The count is inverted, so that an ascending sort puts the most frequent value first.
    let make_sort_entry =
        |(code, count): (usize, u64)| ([!count, values.compute_stable_hash(code)], code as u32);
    let mut sort_entries: Vec<_> = counter.counts.into_iter().enumerate().map(make_sort_entry).collect();
    sort_entries.sort_unstable_by_key(|([inverted_count, hash], _)| {
        u128::from(*inverted_count) << 64 | u128::from(*hash)
    });
    for equal_hashes in sort_entries.chunk_by_mut(|a, b| a.0 == b.0).filter(|equal| equal.len() > 1) {
        equal_hashes.sort_by_key(|&(_, code)| values.get(code as usize));
    }

    let (mut runs, mut positions) = (Vec::new(), vec![[0; 2]; sort_entries.len()]);
    for run in sort_entries.chunk_by(|a, b| a.0[0] == b.0[0]) {
        let count = !run[0].0[0];
        for (&(_, code), index_in_run) in run.iter().zip(0..) {
            positions[code as usize] = [runs.len() as u32, index_in_run];
            sorted.push(&values, code as usize, count)?;
        }
        runs.push(CountRun { count, len: run.len() as u32, first_id: 0 });
    }
    let spill_positions = |codes: Vec<u32>| {
        spill.append_array(&Vec::from_iter(codes.iter().map(|&code| positions[code as usize])))
    };
    let spilled_positions = batches.into_iter().map(spill_positions).collect::<Result<_>>()?;
    Ok((sorted, IdAssignments { spilled_positions, loaded_positions: Vec::new(), runs }))
}

impl IdAssignments {
    /// The id of the last spilled value whose id has not been taken.
    #[inline]
    fn pop_id(&mut self, spill: &SpillFile) -> Result<u32> {
        if let Some(batch) = self.spilled_positions.pop_if(|_| self.loaded_positions.is_empty()) {
            self.loaded_positions = spill.read_array(batch)?;
        }
        let [run, index_in_run] = self.loaded_positions.pop().expect("each spilled value has a position");
        Ok(self.runs[run as usize].first_id + index_in_run)
    }
}
