//! Finds the code of a value in a vocabulary that may not fit in memory.
//!
//! A vocabulary is ordered by decreasing count. Its first values, which most lookups hit, are in a
//! [`Dictionary`]. Those beyond the memory budget are in a hash table in a temporary file.

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use crate::dictionary::{Dictionary, StringPool, strip_padding};
use crate::partitioned_values::{PARTITION_BYTES, PartitionedValues, decode_records, encode_record};
use crate::spill_file::{Extent, SpillFile};

/// A lookup reads one bucket, which this keeps below 2 KiB on average.
const BUCKETS_PER_PARTITION: usize = PARTITION_BYTES / 2048;

/// The code of a value is its index in the vocabulary. A value that is listed twice has the lower code.
pub(crate) struct VocabularyIndex {
    dictionary: Dictionary,
    overflow: Option<FileHashTable>,
}

impl VocabularyIndex {
    /// The code of the string at `index` of `strings`.
    #[inline]
    pub fn find_code(&self, strings: &StringPool, index: usize) -> Result<Option<u32>> {
        match (self.dictionary.find_code(strings, index), &self.overflow) {
            (None, Some(overflow)) => overflow.find_code(strings.get(index)),
            (code, _) => Ok(code),
        }
    }
}

pub(crate) struct VocabularyIndexBuilder {
    dictionary: Dictionary,
    max_dictionary_bytes: usize,
    overflow: PartitionedValues,
    value_count: u32,
}

impl VocabularyIndexBuilder {
    /// The values beyond `max_dictionary_bytes` are sorted in `partition_count` partitions.
    pub fn new(max_dictionary_bytes: usize, partition_count: usize) -> Self {
        let overflow = PartitionedValues::new(partition_count);
        Self { dictionary: Dictionary::default(), max_dictionary_bytes, overflow, value_count: 0 }
    }

    pub fn push(&mut self, value: &[u8]) -> Result<()> {
        let code = self.value_count;
        self.value_count += 1;
        if self.dictionary.count_bytes() >= self.max_dictionary_bytes {
            let value = strip_padding(value);
            let bucket_index = find_bucket(value, self.overflow.count_partitions() * BUCKETS_PER_PARTITION);
            return self.overflow.push(bucket_index / BUCKETS_PER_PARTITION, code.into(), 0, value);
        }
        if self.dictionary.insert(value) != code {
            // A less frequent spelling of an earlier value. A placeholder takes its code, and matches no cell
            // because it is not UTF-8.
            self.dictionary.insert(&[b"\xff", code.to_string().as_bytes()].concat());
        }
        Ok(())
    }

    pub fn build_index(self) -> Result<VocabularyIndex> {
        let has_overflow = self.dictionary.len() < self.value_count as usize;
        let overflow = has_overflow.then(|| FileHashTable::from_partitions(&self.overflow)).transpose()?;
        Ok(VocabularyIndex { dictionary: self.dictionary, overflow })
    }
}

fn find_bucket(value: &[u8], bucket_count: usize) -> usize {
    (xxh3_64(value) % bucket_count as u64) as usize
}

/// Records grouped by bucket, and within a bucket in order of their codes.
struct FileHashTable {
    file: SpillFile,
    /// The offset of each bucket in `file`, and then the file's length.
    bucket_offsets: Vec<u64>,
}

impl FileHashTable {
    fn from_partitions(values: &PartitionedValues) -> Result<Self> {
        let bucket_count = values.count_partitions() * BUCKETS_PER_PARTITION;
        let (file, mut bucket_offsets) = (SpillFile::create_temporary()?, vec![0]);
        for partition_index in 0..values.count_partitions() {
            let mut buckets = vec![Vec::new(); BUCKETS_PER_PARTITION];
            for record in values.iter_records(partition_index) {
                let record = record?;
                let bucket = &mut buckets[find_bucket(&record.value, bucket_count) % BUCKETS_PER_PARTITION];
                encode_record(bucket, record.index, record.count, &record.value);
            }
            let mut offset = file.append_array(&buckets.concat())?.start;
            for bucket in buckets {
                offset += bucket.len() as u64;
                bucket_offsets.push(offset);
            }
        }
        Ok(Self { file, bucket_offsets })
    }

    fn find_code(&self, value: &[u8]) -> Result<Option<u32>> {
        let index = find_bucket(value, self.bucket_offsets.len() - 1);
        let (start, end) = (self.bucket_offsets[index], self.bucket_offsets[index + 1]);
        let bucket = self.file.read_array::<u8>(Extent { start, len: end - start })?.into();
        Ok(decode_records(bucket).find(|record| record.value == value).map(|record| record.index as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_do_not_depend_on_memory_budget() {
        // Inline and long values, each listed twice, and the second time with padding if it is inline.
        let format_value = |number: usize| format!("{number:x>width$}", width = number % 20).into_bytes();
        let distinct_count = 3000;
        let mut queries = StringPool::default();
        (0..distinct_count + 100).for_each(|number| queries.push(&format_value(number)));
        for (max_dictionary_bytes, partition_count) in [(usize::MAX, 1), (10_000, 1), (0, 3)] {
            let mut builder = VocabularyIndexBuilder::new(max_dictionary_bytes, partition_count);
            for value in (0..distinct_count).map(format_value) {
                let padding = vec![0; 8usize.saturating_sub(value.len())];
                builder.push(&[&value[..], &padding].concat()).unwrap();
                builder.push(&value).unwrap();
            }
            let index = builder.build_index().unwrap();
            assert_eq!(index.overflow.is_some(), max_dictionary_bytes < usize::MAX);
            for number in 0..queries.len() {
                let expected_code = (number < distinct_count).then_some(2 * number as u32);
                assert_eq!(index.find_code(&queries, number).unwrap(), expected_code);
            }
        }
    }
}
