//! A sequence of values with counts, which is spilled to an intermediate file a batch at a time.

use anyhow::Result;

use crate::dictionary::StringPool;
use crate::spill_file::{Extent, SpillFile};

#[derive(Default)]
pub(super) struct ValueBatch {
    pub strings: StringPool,
    pub counts: Vec<u64>,
}

pub(super) struct SpillPartition<'a> {
    spill: &'a SpillFile,
    batch_bytes: usize,
    /// For each batch, its counts and the three arrays of its strings.
    spilled_batches: Vec<[Extent; 4]>,
    current_batch: ValueBatch,
}

impl ValueBatch {
    pub fn count_bytes(&self) -> usize {
        8 * self.counts.len() + self.strings.count_bytes()
    }
}

impl<'a> SpillPartition<'a> {
    pub fn new(spill: &'a SpillFile, batch_bytes: usize) -> Self {
        Self { spill, batch_bytes, spilled_batches: Vec::new(), current_batch: ValueBatch::default() }
    }

    #[inline]
    pub fn push(&mut self, strings: &StringPool, index: usize, count: u64) -> Result<()> {
        self.current_batch.strings.push_from(strings, index);
        self.current_batch.counts.push(count);
        if self.current_batch.count_bytes() < self.batch_bytes { Ok(()) } else { self.spill_batch() }
    }

    #[cold]
    fn spill_batch(&mut self) -> Result<()> {
        let (ValueBatch { strings: StringPool { keys, long_ends, long_bytes }, counts }, spill) =
            (&mut self.current_batch, self.spill);
        self.spilled_batches.push([
            spill.append_array(counts)?,
            spill.append_array(keys)?,
            spill.append_array(long_ends)?,
            spill.append_array(long_bytes)?,
        ]);
        [counts, keys, long_ends].into_iter().for_each(Vec::clear);
        long_bytes.clear();
        Ok(())
    }

    /// The batches, in the order in which their values were pushed. None is empty.
    pub fn into_batches(self) -> impl Iterator<Item = Result<ValueBatch>> + 'a {
        let spill = self.spill;
        let read_batch = move |[counts, keys, long_ends, long_bytes]: [Extent; 4]| {
            let strings = StringPool {
                keys: spill.read_array(keys)?,
                long_ends: spill.read_array(long_ends)?,
                long_bytes: spill.read_array(long_bytes)?,
            };
            Ok(ValueBatch { strings, counts: spill.read_array(counts)? })
        };
        self.spilled_batches
            .into_iter()
            .map(read_batch)
            .chain(Some(self.current_batch).filter(|current_batch| current_batch.count_bytes() > 0).map(Ok))
    }
}
