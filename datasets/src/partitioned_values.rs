//! Vocabulary entries in partitions that each fit in memory, and that spill to one temporary file.

use anyhow::Result;
use bytes::{Buf, BufMut, Bytes};

use crate::spill_file::{Extent, SpillFile};

/// The memory that processing one partition should take.
pub(crate) const PARTITION_BYTES: usize = 8 << 20;
/// The minimum size of a partition's write buffer.
const MIN_BUFFER_BYTES: usize = 16 << 10;

pub(crate) struct ValueRecord {
    /// The entry's index in the sequence that was partitioned.
    pub index: u64,
    pub count: u64,
    pub value: Bytes,
}

pub(crate) fn encode_record(buffer: &mut Vec<u8>, index: u64, count: u64, value: &[u8]) {
    buffer.put_u64_le(index);
    buffer.put_u64_le(count);
    buffer.put_u32_le(value.len() as u32);
    buffer.put_slice(value);
}

pub(crate) fn decode_records(mut buffer: Bytes) -> impl Iterator<Item = ValueRecord> {
    std::iter::from_fn(move || {
        let (index, count, len) = (buffer.try_get_u64_le().ok()?, buffer.get_u64_le(), buffer.get_u32_le());
        Some(ValueRecord { index, count, value: buffer.split_to(len as usize) })
    })
}

#[derive(Clone, Default)]
struct Partition {
    spilled_extents: Vec<Extent>,
    buffer: Vec<u8>,
}

pub(crate) struct PartitionedValues {
    /// Created by the first spill.
    file: Option<SpillFile>,
    partitions: Vec<Partition>,
    buffer_bytes: usize,
}

impl PartitionedValues {
    pub fn new(partition_count: usize) -> Self {
        Self {
            file: None,
            partitions: vec![Partition::default(); partition_count],
            buffer_bytes: (PARTITION_BYTES / partition_count).max(MIN_BUFFER_BYTES),
        }
    }

    pub fn count_partitions(&self) -> usize {
        self.partitions.len()
    }

    pub fn push(&mut self, partition_index: usize, index: u64, count: u64, value: &[u8]) -> Result<()> {
        let Partition { spilled_extents, buffer } = &mut self.partitions[partition_index];
        encode_record(buffer, index, count, value);
        if buffer.len() >= self.buffer_bytes {
            let file = self.file.take().map_or_else(SpillFile::create_temporary, Ok)?;
            spilled_extents.push(self.file.insert(file).append_array(buffer)?);
            buffer.clear();
        }
        Ok(())
    }

    /// A partition's records, in the order in which they were pushed.
    pub fn iter_records(&self, partition_index: usize) -> impl Iterator<Item = Result<ValueRecord>> {
        let Partition { spilled_extents, buffer } = &self.partitions[partition_index];
        let spilled_chunks = self.file.iter().flat_map(move |file| {
            spilled_extents.iter().map(|&extent| file.read_array::<u8>(extent).map(Bytes::from))
        });
        let chunks = spilled_chunks.chain(std::iter::once_with(|| Ok(Bytes::copy_from_slice(buffer))));
        chunks.flat_map(|chunk| {
            let (chunk, error) =
                chunk.map_or_else(|error| (Bytes::new(), Some(error)), |chunk| (chunk, None));
            decode_records(chunk).map(Ok).chain(error.map(Err))
        })
    }
}
