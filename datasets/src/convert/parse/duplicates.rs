//! Finds input files that have the same rows, whatever their names, compression and format.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use ferrofm_core::error::ErrorKind;
use xxhash_rust::xxh3::Xxh3;

use super::staged_file::StagedFile;
use crate::format::provenance::SourceFile;
use crate::format::schema::DatasetSplit;
use crate::input::names;
use crate::parallel;

/// Files with fewer rows can be equal by chance.
const MIN_ROW_COUNT: u64 = 32;

/// Rejects two equal files in one split. Returns the indices of the training files that equal a held-out
/// file.
pub(super) fn find_held_out_copies(
    files: &[StagedFile],
    sources: &[SourceFile],
    column_count: usize,
    thread_count: usize,
) -> Result<Vec<usize>> {
    let mut copies = Vec::new();
    for group in group_equal_files(files, column_count, thread_count)? {
        let is_held_out = sources[group[group.len() - 1]].split != DatasetSplit::Train;
        let (training_copies, other_indices): (Vec<_>, Vec<_>) =
            group.into_iter().partition(|&index| is_held_out && sources[index].split == DatasetSplit::Train);
        if let Some(&[first, second]) = other_indices
            .array_windows()
            .find(|&&[first, second]| sources[first].split == sources[second].split)
        {
            bail!(ErrorKind::InvalidData.make_error(format!(
                "{} and {} have the same rows, which would count twice: give only one",
                sources[first].path, sources[second].path
            )));
        }
        copies.extend(training_copies);
    }
    let training_indices = (0..files.len()).filter(|&index| sources[index].split == DatasetSplit::Train);
    report_held_out_copies(
        &Vec::from_iter(copies.iter().map(|&index| sources[index].path.clone())),
        training_indices.count(),
    )?;
    Ok(copies)
}

/// Logs the `copies` that are removed from the training files, and fails if no training file remains.
pub(in crate::convert) fn report_held_out_copies(
    copies: &[String],
    training_file_count: usize,
) -> Result<()> {
    if !copies.is_empty() {
        anyhow::ensure!(
            copies.len() < training_file_count,
            ErrorKind::Usage.make_error(
                "every input is also given to option `valid` or option `test`, so nothing is left to train on"
            )
        );
        tracing::info!(
            "left out of training, since option `valid` or option `test` has the same rows: {}",
            names::format_names(copies)
        );
    }
    Ok(())
}

/// Each group of two or more equal files, as ascending indices. Files that differ are usually distinguished
/// by their row count or their first column, so few columns are read.
fn group_equal_files(
    files: &[StagedFile],
    column_count: usize,
    thread_count: usize,
) -> Result<Vec<Vec<usize>>> {
    let group_by_key = |keyed_indices: Vec<(u128, usize)>| {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        keyed_indices.into_iter().for_each(|(key, index)| groups.entry(key).or_default().push(index));
        groups.retain(|_, group| group.len() > 1);
        groups
    };
    let row_counts = files.iter().map(|file| file.index.summary.row_count).zip(0..);
    let row_counts = row_counts.filter(|&(row_count, _)| row_count >= MIN_ROW_COUNT);
    let mut groups = group_by_key(row_counts.map(|(row_count, index)| (row_count.into(), index)).collect());
    for column_index in 0..column_count {
        let candidates = groups.iter().flat_map(|(&key, group)| group.iter().map(move |&index| (key, index)));
        let extend_key = |(key, index)| Ok((hash_column(&files[index], column_index, key)?, index));
        groups = group_by_key(parallel::map_to_vec(
            thread_count,
            Vec::from_iter(candidates).into_iter(),
            extend_key,
        )?);
    }
    Ok(groups.into_values().collect())
}

/// Hashes the column's cells in row order, so that the result does not depend on the blocks' sizes.
fn hash_column(file: &StagedFile, column_index: usize, previous_hash: u128) -> Result<u128> {
    let mut hasher = Xxh3::new();
    hasher.update(&previous_hash.to_le_bytes());
    for block in file.iter_blocks() {
        let column = block.read_column(column_index)?;
        let text_hashes = (0..column.strings.len()).map(|code| column.strings.compute_stable_hash(code));
        let values = Vec::from_iter(text_hashes.chain(column.cells.iter().map(|&cell| cell.into())));
        // A list is hashed as a polynomial in its entries, which for a single cell is that cell's value.
        let hash_row = |codes: &[u32]| {
            codes.iter().fold(0u64, |hash, &code| hash.wrapping_mul(31).wrapping_add(values[code as usize]))
        };
        hasher.update(bytemuck::cast_slice(&Vec::from_iter(column.codes.iter_rows().map(hash_row))));
    }
    Ok(hasher.digest128())
}
