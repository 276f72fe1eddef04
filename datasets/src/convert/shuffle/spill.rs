//! The spill files of the external shuffle, which hold rows between their partitioning and their output file.

use std::path::Path;

use anyhow::Result;
use bytemuck::cast_slice;
use parking_lot::Mutex;

use crate::convert::bit_packing::{pack_cells, unpack_cells};
use crate::format::column::Column;
use crate::spill_file::{Extent, SpillFile};

/// The shuffle blocks of consecutive output files. Dropping it frees their disk space.
pub(in crate::convert) struct ShuffleSpill {
    pub file_count: usize,
    spill: SpillFile,
    /// The offset of each task's segment. A segment is a [`ShuffleBlockEntry`] for each file, and then the
    /// blocks.
    segment_offsets: Mutex<Vec<u64>>,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct ShuffleBlockEntry {
    /// The block's offset from the start of its segment.
    start: u64,
    len: u64,
    row_count: u64,
}

/// Some rows of one output file, as bit-packed arrays: their indices in the file, and then each column.
/// A column of lists is two arrays: the lengths and the entries.
pub(super) struct ShuffleBlock {
    row_count: usize,
    bytes: Vec<u8>,
}

/// Reads all the shuffle blocks of one output file, a column at a time.
pub(in crate::convert) struct PartitionReader {
    /// Each block, with the number of its bytes that have been read.
    blocks: Vec<(ShuffleBlock, usize)>,
    row_indices: Vec<u32>,
    unordered_cells: Vec<u32>,
    column: Column,
    lists: Column,
}

impl ShuffleBlock {
    /// A block for rows of `column_count` cells, which go to `row_indices` in the output file.
    pub fn new(row_indices: &[u32], column_count: usize) -> Self {
        let mut block = Self {
            row_count: row_indices.len(),
            bytes: Vec::with_capacity(2 * row_indices.len() * (column_count + 1)),
        };
        block.push_column(row_indices);
        block
    }

    pub fn push_column(&mut self, cells: &[u32]) {
        pack_cells(cells, &mut self.bytes);
    }
}

impl ShuffleSpill {
    pub fn new(file_count: usize, spill_directory: &Path) -> Result<Self> {
        Ok(Self {
            file_count,
            spill: SpillFile::create_anonymous(spill_directory)?,
            segment_offsets: Mutex::default(),
        })
    }

    /// Appends a segment with a block for each file. The order of the segments does not affect the result.
    pub(super) fn append_blocks(&self, blocks: &[ShuffleBlock]) -> Result<()> {
        let mut end = (blocks.len() * size_of::<ShuffleBlockEntry>()) as u64;
        let entries = Vec::from_iter(blocks.iter().map(|block| {
            let len = block.bytes.len() as u64;
            end += len;
            ShuffleBlockEntry { start: end - len, len, row_count: block.row_count as u64 }
        }));
        let slices = std::iter::once(cast_slice(&entries)).chain(blocks.iter().map(|block| &block.bytes[..]));
        let segment = self.spill.append_array(&Vec::from_iter(slices).concat())?;
        self.segment_offsets.lock().push(segment.start);
        Ok(())
    }

    /// Reads the blocks of the file at `file_index` among this spill's files.
    pub fn read_partition(&self, file_index: usize) -> Result<PartitionReader> {
        let (segment_offsets, mut blocks) = (self.segment_offsets.lock().clone(), Vec::new());
        for segment_offset in segment_offsets {
            let ShuffleBlockEntry { start, len, row_count } = self
                .spill
                .read_array(Extent::from_array_element::<ShuffleBlockEntry>(segment_offset, file_index))?[0];
            let bytes = self.spill.read_array(Extent { start: segment_offset + start, len })?;
            blocks.extend(
                (row_count > 0).then_some((ShuffleBlock { row_count: row_count as usize, bytes }, 0)),
            );
        }
        let zeros = vec![0; blocks.iter().map(|(block, _)| block.row_count).sum()];
        let mut reader = PartitionReader {
            blocks,
            row_indices: zeros.clone(),
            unordered_cells: zeros.clone(),
            column: zeros.into(),
            lists: Column::default(),
        };
        reader.unpack_next_column();
        std::mem::swap(&mut reader.row_indices, &mut reader.unordered_cells);
        Ok(reader)
    }
}

impl PartitionReader {
    pub fn count_rows(&self) -> usize {
        self.row_indices.len()
    }

    /// The next column of the schema, with the rows in their final order.
    pub fn read_next_column(&mut self) -> &Column {
        self.unpack_next_column();
        scatter_cells(&self.row_indices, &self.unordered_cells, &mut self.column.cells);
        &self.column
    }

    /// As [`Self::read_next_column`], for a column of lists.
    pub fn read_next_lists(&mut self) -> &Column {
        self.lists = Column::from_list_lengths(&self.read_next_column().cells);
        let mut row_offset = 0;
        for (ShuffleBlock { row_count, bytes }, consumed_len) in &mut self.blocks {
            let rows = row_offset..row_offset + *row_count;
            let (mut unread, mut block_lists) =
                (&bytes[*consumed_len..], Column::from_list_lengths(&self.unordered_cells[rows.clone()]));
            unpack_cells(&mut unread, &mut block_lists.cells);
            for (list, &row) in block_lists.iter_rows().zip(&self.row_indices[rows.clone()]) {
                self.lists.get_row_mut(row as usize).copy_from_slice(list);
            }
            (row_offset, *consumed_len) = (rows.end, bytes.len() - unread.len());
        }
        &self.lists
    }

    fn unpack_next_column(&mut self) {
        let mut row_offset = 0;
        for (ShuffleBlock { row_count, bytes }, consumed_len) in &mut self.blocks {
            let mut unread = &bytes[*consumed_len..];
            unpack_cells(&mut unread, &mut self.unordered_cells[row_offset..][..*row_count]);
            (row_offset, *consumed_len) = (row_offset + *row_count, bytes.len() - unread.len());
        }
    }
}

/// Sets `output[indices[i]]` to `cells[i]`.
pub(super) fn scatter_cells(indices: &[u32], cells: &[u32], output: &mut [u32]) {
    indices.iter().zip(cells).for_each(|(&index, &cell)| output[index as usize] = cell);
}
