//! The parsed blocks of an input file, in an intermediate file that a later attempt can reuse.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytemuck::{cast_slice, pod_collect_to_vec};
use ferrofm_core::error::ErrorKind;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::convert::bit_packing;
use crate::dictionary::StringPool;
use crate::format::column::Column;
use crate::input::block::{BlockColumn, RowBlock};
use crate::input::file::InputFile;
use crate::input::read::ReadRequest;
use crate::input::summary::ReadSummary;
use crate::spill_file::{Extent, SpillFile};

/// A column is stored as its packed codes, its packed list lengths, its cells, and the three arrays of its
/// [`StringPool`].
const ARRAY_COUNT: usize = 6;
const ARRAY_COUNT_WITHOUT_STRINGS: usize = 3;

/// The location of a column in its block.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct ColumnEntry {
    /// The offset of each array from the block's start, then the end of the last.
    offsets: [u64; ARRAY_COUNT + 1],
    /// Staged files are not synced, so a power failure may leave holes in one that appears complete.
    checksum: u64,
}

/// The location of a block in its file. A block is a [`ColumnEntry`] for each column, and then the columns.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct BlockEntry {
    start: u64,
    #[serde(rename = "rows")]
    row_count: usize,
    entry_count: usize,
}

/// Written once a file is completely staged.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::convert) struct StagedIndex {
    blocks: Vec<BlockEntry>,
    /// For each column, the size of its blocks' strings.
    pub text_bytes: Vec<u64>,
    pub summary: ReadSummary,
}

#[derive(Clone)]
pub(in crate::convert) enum StagedStorage {
    /// Opened for each read, since there may be more input files than a process may hold open.
    Named(Arc<Path>),
    Anonymous(Arc<SpillFile>),
}

pub(in crate::convert) struct StagedBlock {
    storage: StagedStorage,
    start: u64,
    pub row_count: usize,
    /// The number of entries in all its lists.
    pub entry_count: usize,
}

/// A [`BlockColumn`] that has been read back.
pub(in crate::convert) struct StagedColumn {
    /// For each row, one index into `strings` or `cells`, or a list of them.
    pub codes: Column,
    pub strings: StringPool,
    pub cells: Vec<u32>,
}

pub(in crate::convert) struct StagedFile {
    storage: StagedStorage,
    pub index: StagedIndex,
}

fn get_index_path(path: &Path) -> PathBuf {
    path.with_extension("json")
}

/// Also returns the number of entries in the block's lists.
fn encode_block(block: &RowBlock) -> (Vec<u8>, usize) {
    let header_bytes = block.columns.len() * size_of::<ColumnEntry>();
    let mut bytes = Vec::with_capacity(header_bytes + 3 * block.count_rows() * block.columns.len());
    bytes.resize(header_bytes, 0);
    let mut entry_count = 0;
    let append_column = |column @ BlockColumn { codes, strings, cells, .. }: &BlockColumn| {
        let (mut offsets, mut packed_lengths) = ([bytes.len() as u64; ARRAY_COUNT + 1], Vec::new());
        if let Some(lists) = column.gather_lists() {
            bit_packing::pack_cells(&lists.cells, &mut bytes);
            let lengths = Vec::from_iter(lists.iter_rows().map(|list| list.len() as u32));
            bit_packing::pack_cells(&lengths, &mut packed_lengths);
            entry_count += lists.cells.len();
        } else {
            bit_packing::pack_cells(codes, &mut bytes);
        }
        let other_arrays = [
            &[],
            &packed_lengths[..],
            cast_slice(cells),
            cast_slice(&strings.keys),
            cast_slice(&strings.long_ends),
            &strings.long_bytes[..],
        ];
        for (array, end) in other_arrays.into_iter().zip(&mut offsets[1..]) {
            bytes.extend_from_slice(array);
            *end = bytes.len() as u64;
        }
        ColumnEntry { offsets, checksum: xxh3_64(&bytes[offsets[0] as usize..]) }
    };
    let entries: Vec<_> = block.columns.iter().map(append_column).collect();
    bytes[..header_bytes].copy_from_slice(cast_slice(&entries));
    (bytes, entry_count)
}

impl StagedFile {
    /// Opens the file at `path`, if an earlier attempt completed it.
    pub fn open_complete(path: &Path) -> Option<Self> {
        let index = serde_json::from_slice(&fs::read(get_index_path(path)).ok()?).ok()?;
        path.exists().then(|| Self { storage: StagedStorage::Named(path.into()), index })
    }

    pub fn from_input(input: &InputFile, request: &ReadRequest, storage: StagedStorage) -> Result<Self> {
        let file = match &storage {
            StagedStorage::Named(path) => {
                Arc::new(SpillFile::new(create_private_file(path)?, path.parent().unwrap_or(path)))
            }
            StagedStorage::Anonymous(file) => file.clone(),
        };
        let store_block = |mut block: RowBlock| {
            block.expand_vectors(&request.columns);
            let (bytes, entry_count) = encode_block(&block);
            let entry = BlockEntry {
                start: file.append_array(&bytes)?.start,
                row_count: block.count_rows(),
                entry_count,
            };
            Ok((entry, Vec::from_iter(block.columns.iter().map(|column| column.strings.count_bytes()))))
        };
        let mut index = StagedIndex::default();
        index.summary = input.read_blocks(request, store_block, |(entry, sizes)| {
            index.blocks.extend((entry.row_count > 0).then_some(entry));
            index.text_bytes.resize(sizes.len(), 0);
            index.text_bytes.iter_mut().zip(sizes).for_each(|(total, bytes)| *total += bytes as u64);
            Ok(())
        })?;
        if let StagedStorage::Named(path) = &storage {
            create_private_file(&get_index_path(path))?.write_all(&serde_json::to_vec(&index)?)?;
        }
        Ok(Self { storage, index })
    }

    pub fn iter_blocks(&self) -> impl Iterator<Item = StagedBlock> {
        self.index.blocks.iter().map(|&BlockEntry { start, row_count, entry_count }| StagedBlock {
            storage: self.storage.clone(),
            start,
            row_count,
            entry_count,
        })
    }
}

fn create_private_file(path: &Path) -> Result<File> {
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot write {}", path.display()))
}

impl StagedBlock {
    /// Reads a column and verifies its checksum.
    pub fn read_column(&self, column_index: usize) -> Result<StagedColumn> {
        match self.read_arrays(column_index, ARRAY_COUNT) {
            Ok((entry, bytes)) if xxh3_64(&bytes) == entry.checksum => Ok(self.decode_column(&entry, &bytes)),
            _ => {
                if let StagedStorage::Named(path) = &self.storage {
                    // Without its index the file is staged again. Another thread may have removed the index
                    // already.
                    let _ = fs::remove_file(get_index_path(path));
                }
                bail!(
                    ErrorKind::CorruptStorage
                        .make_error("an intermediate file is corrupt: run the conversion again")
                )
            }
        }
    }

    /// Reads the codes and cells of a column whose checksum has been verified before.
    pub fn read_column_without_strings(&self, column_index: usize) -> Result<StagedColumn> {
        self.read_arrays(column_index, ARRAY_COUNT_WITHOUT_STRINGS)
            .map(|(entry, bytes)| self.decode_column(&entry, &bytes))
    }

    /// Reads the column's entry, and its first `array_count` arrays.
    fn read_arrays(&self, column_index: usize, array_count: usize) -> Result<(ColumnEntry, Vec<u8>)> {
        let file = match &self.storage {
            StagedStorage::Named(path) => &File::open(path)?,
            StagedStorage::Anonymous(spill_file) => &spill_file.file,
        };
        let entry: ColumnEntry =
            Extent::from_array_element::<ColumnEntry>(self.start, column_index).read_array(file)?[0];
        let len = entry.offsets[array_count].saturating_sub(entry.offsets[0]);
        Ok((entry, Extent { start: self.start + entry.offsets[0], len }.read_array(file)?))
    }

    fn decode_column(&self, entry: &ColumnEntry, bytes: &[u8]) -> StagedColumn {
        let offsets = entry.offsets.map(|offset| bytes.len().min((offset - entry.offsets[0]) as usize));
        let [mut packed_codes, mut packed_lengths, cells, keys, long_ends, long_bytes] =
            std::array::from_fn(|array_index| &bytes[offsets[array_index]..offsets[array_index + 1]]);
        let mut codes = Column::from(vec![0; self.row_count]);
        if !packed_lengths.is_empty() {
            bit_packing::unpack_cells(&mut packed_lengths, &mut codes.cells);
            codes = Column::from_list_lengths(&codes.cells);
        }
        bit_packing::unpack_cells(&mut packed_codes, &mut codes.cells);
        let strings = StringPool {
            keys: pod_collect_to_vec(keys),
            long_ends: pod_collect_to_vec(long_ends),
            long_bytes: long_bytes.to_vec(),
        };
        StagedColumn { codes, strings, cells: pod_collect_to_vec(cells) }
    }
}
