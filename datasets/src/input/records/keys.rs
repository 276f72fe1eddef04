//! Finds the keys that lines use, and which of them are columns.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use hashbrown::HashMap;

use super::pairs::{self, VALUE_SUFFIX};
use super::record::{Record, RecordSyntax, iter_lines};
use crate::input::file::DeclaredRole;
use crate::input::limits::MAX_COLUMN_COUNT;
use crate::input::stream::ByteStream;
use crate::input::text::{TextChunk, TextChunkReader};
use crate::parallel::map_in_order;

const SCAN_CHUNK_BYTES: usize = 1 << 20;

struct KeyUsage {
    key: String,
    first_value: String,
    has_other_values: bool,
    is_list: bool,
    /// The number of the last record that had the key.
    last_record_number: u64,
}

pub(super) struct KeyCounter {
    syntax: RecordSyntax,
    newline: u8,
    /// In order of first appearance.
    usages: Vec<KeyUsage>,
    usage_indices: HashMap<String, usize>,
    record_count: u64,
    /// Whether a line of libsvm has another number of entries than the syntax has positions.
    pub is_ragged: bool,
}

impl KeyCounter {
    pub fn new(syntax: RecordSyntax, newline: u8) -> Self {
        Self {
            syntax,
            newline,
            usages: Vec::new(),
            usage_indices: HashMap::new(),
            record_count: 0,
            is_ragged: false,
        }
    }

    /// Counts the keys of all of `stream`, or until it proves ragged.
    pub fn from_stream(
        stream: ByteStream,
        syntax: RecordSyntax,
        newline: u8,
        thread_count: usize,
    ) -> Result<Self> {
        let mut chunks = TextChunkReader::for_lines(stream, newline, SCAN_CHUNK_BYTES, usize::MAX)?;
        let (mut total, is_ragged) = (Self::new(syntax, newline), AtomicBool::new(false));
        let chunks = std::iter::from_fn(|| chunks.read_next_chunk().transpose());
        let count_chunk = |(): &mut (), chunk: TextChunk| {
            let mut counter = Self::new(syntax, newline);
            counter.add_lines(&chunk.text).map(|()| counter)
        };
        map_in_order(
            thread_count,
            chunks.take_while(|_| !is_ragged.load(Ordering::Relaxed)),
            count_chunk,
            |counter| {
                is_ragged.fetch_or(counter.is_ragged, Ordering::Relaxed);
                counter.usages.into_iter().try_for_each(|usage| total.merge_usage(usage))
            },
        )?;
        Ok(Self { is_ragged: is_ragged.into_inner(), ..total })
    }

    /// Malformed lines are left out here, and reported when the rows are read.
    pub fn add_lines(&mut self, text: &[u8]) -> Result<()> {
        let mut record = Record::default();
        for (_, line) in iter_lines(text, self.newline) {
            if record.parse_line(line, self.syntax).is_ok() {
                self.add_record(&record)?;
            } else if let RecordSyntax::Libsvm { entry_count: Some(_) } = self.syntax {
                self.is_ragged |= record.parse_line(line, RecordSyntax::Libsvm { entry_count: None }).is_ok();
            }
        }
        Ok(())
    }

    fn add_record(&mut self, record: &Record) -> Result<()> {
        self.record_count += 1;
        for index in 0..record.count_entries() {
            let (key, value, is_list) =
                (record.get_key(index), record.get_value(index), record.is_list_entry(index));
            if let Some(&usage_index) = self.usage_indices.get(key) {
                let usage = &mut self.usages[usage_index];
                usage.has_other_values = usage.has_other_values || value != usage.first_value;
                usage.is_list |= is_list || usage.last_record_number == self.record_count;
                usage.last_record_number = self.record_count;
                continue;
            }
            self.merge_usage(KeyUsage {
                key: key.into(),
                first_value: value.into(),
                has_other_values: false,
                is_list,
                last_record_number: self.record_count,
            })?;
        }
        Ok(())
    }

    /// Adds the usage of a key in later records.
    fn merge_usage(&mut self, later: KeyUsage) -> Result<()> {
        if let Some(&usage_index) = self.usage_indices.get(&later.key) {
            let usage = &mut self.usages[usage_index];
            usage.has_other_values |= later.has_other_values || later.first_value != usage.first_value;
            usage.is_list |= later.is_list;
            return Ok(());
        }
        // A numbered field has two keys, of which often only one is a column.
        let max_key_count = MAX_COLUMN_COUNT << usize::from(self.syntax.has_numbered_fields());
        ensure!(
            self.usages.len() < max_key_count,
            "it has more keys than the limit of {MAX_COLUMN_COUNT} columns, such as `{}`",
            later.key
        );
        self.usage_indices.insert(later.key.clone(), self.usages.len());
        self.usages.push(later);
        Ok(())
    }

    /// The usage of the values that go with a numbered field's indices.
    fn find_values(&self, field: &KeyUsage) -> Option<&KeyUsage> {
        let key = self.syntax.has_numbered_fields().then(|| format!("{}{VALUE_SUFFIX}", field.key))?;
        Some(&self.usages[*self.usage_indices.get(&key)?])
    }

    pub fn warn_of_dropped_values(&self) {
        for field in self.usages.iter().filter(|field| field.is_list) {
            if self.find_values(field).is_some_and(|values| values.has_other_values) {
                tracing::warn!(
                    "column {} is a list of indices, and the values that go with them are not used",
                    field.key
                );
            }
        }
    }

    /// The keys that are columns, each with the role that the syntax gives it. Of a numbered field, the indices and
    /// the values are each a column if they vary.
    pub fn select_columns(&self) -> Vec<(String, Option<DeclaredRole>)> {
        let select_column = |usage: &KeyUsage| {
            let role = match self.find_values(usage) {
                None if self.syntax.has_numbered_fields() && pairs::is_generated_key(&usage.key) => {
                    Some((usage.has_other_values && !usage.is_list).then_some(DeclaredRole::Numeric)?)
                }
                _ if usage.is_list => Some(DeclaredRole::List),
                Some(values) => Some(
                    (usage.has_other_values || !values.has_other_values)
                        .then_some(DeclaredRole::Categorical)?,
                ),
                None => None,
            };
            Some((usage.key.clone(), role))
        };
        self.usages.iter().filter_map(select_column).collect()
    }
}
