//! Reads text whose lines name their own cells: JSON lines, libsvm, libffm and `slot:value` pairs.
//!
//! Each line is parsed into a [`Record`] of keys and values. A key is a column, a key that a line lacks is a missing
//! cell, and one that it repeats is a list.

mod json;
mod keys;
mod pairs;
mod record;

use anyhow::{Result, ensure};
use ferrofm_core::error::ErrorKind;
use hashbrown::HashMap;

use super::block::{BadRow, BlockBuilder, RowBlock};
use super::file::DeclaredRole;
use super::layout::{ExpectedInput, TextHead};
use super::limits::MAX_COLUMN_COUNT;
use super::names;
use super::stream::ByteStream;
use super::text::{TextChunk, TextChunkReader};
use keys::KeyCounter;
pub(super) use record::RecordSyntax;
use record::{Record, iter_lines};

pub(super) struct RecordTable {
    syntax: RecordSyntax,
    newline: u8,
    /// Each column's key, and the role that the syntax gives it.
    columns: Vec<(String, Option<DeclaredRole>)>,
    column_indices: HashMap<String, usize>,
    /// The number of leading columns whose keys were found. The others are only expected.
    found_count: usize,
}

impl RecordTable {
    /// Finds the columns. For the first training file that takes a pass over a stream from `open_stream`, since a key
    /// may first occur on any line. Another file has the keys in its `head`, and the expected columns.
    pub fn open(
        mut syntax: RecordSyntax,
        head: TextHead,
        expected: ExpectedInput,
        open_stream: impl Fn() -> Result<ByteStream>,
    ) -> Result<Self> {
        let is_first_file = expected.columns.is_empty();
        ensure!(
            !is_first_file || expected.format.column_names.is_empty(),
            ErrorKind::Usage
                .make_error(format!("option `names` is for a table without names, and this is {syntax}"))
        );
        let mut counter = KeyCounter::new(syntax, head.newline);
        if is_first_file {
            let scan_file =
                |syntax| KeyCounter::from_stream(open_stream()?, syntax, head.newline, expected.thread_count);
            counter = scan_file(syntax)?;
            if counter.is_ragged {
                syntax = RecordSyntax::Libsvm { entry_count: None };
                counter = scan_file(syntax)?;
            }
            tracing::info!("format: {syntax}");
            counter.warn_of_dropped_values();
        } else {
            counter.add_lines(head.text)?;
        }

        let mut columns = counter.select_columns();
        let keys = Vec::from_iter(columns.iter().map(|(key, _)| key.clone()));
        let features = expected.columns.iter().filter(|name| !names::is_same_name(name, expected.label));
        let (present, absent): (Vec<_>, Vec<_>) =
            features.partition(|name| names::find_index(&keys, name).is_some());
        // A file that shares no key with training is another table, and not one of missing cells.
        if !present.is_empty()
            || syntax.has_numbered_fields() && absent.iter().all(|name| pairs::is_generated_key(name))
        {
            columns.extend(absent.into_iter().map(|name| (name.clone(), None)));
        }
        ensure!(!columns.is_empty(), "no line of it is valid {syntax} with a value");
        ensure!(
            columns.len() <= MAX_COLUMN_COUNT,
            "it has {} columns, and the limit is {MAX_COLUMN_COUNT}",
            columns.len()
        );
        let column_indices =
            columns.iter().enumerate().map(|(index, (key, _))| (key.clone(), index)).collect();
        Ok(Self { syntax, newline: head.newline, columns, column_indices, found_count: keys.len() })
    }

    pub fn list_column_names(&self) -> Vec<String> {
        self.columns.iter().map(|(key, _)| key.clone()).collect()
    }

    pub fn is_only_expected(&self, column_index: usize) -> bool {
        (self.found_count..self.columns.len()).contains(&column_index)
    }

    pub fn get_declared_role(&self, column_index: usize) -> Option<DeclaredRole> {
        self.columns.get(column_index)?.1
    }

    /// A block has a cell for every column, so lines that name few of the `column_count` make for smaller chunks.
    pub fn open_chunk_reader(
        &self,
        stream: ByteStream,
        block_bytes: usize,
        column_count: usize,
    ) -> Result<TextChunkReader> {
        TextChunkReader::for_lines(stream, self.newline, block_bytes, block_bytes / (2 * column_count.max(1)))
    }

    /// Extracts the columns at `column_indices` from `chunk`.
    pub fn split_chunk(
        &self,
        chunk: &TextChunk,
        column_indices: &[usize],
        builder: &mut BlockBuilder,
    ) -> RowBlock {
        let (mut block, mut record, mut list_text) = (RowBlock::default(), Record::default(), Vec::new());
        // For each column, the indices of the current record's entries.
        let mut entry_indices = vec![Vec::new(); self.columns.len()];
        for (line_index, line) in iter_lines(&chunk.text, self.newline) {
            let line_number = chunk.first_line_number + line_index as u64;
            if let Err(problem) = record.parse_line(line, self.syntax) {
                block.reject_row(BadRow { line_number, column_index: None, problem });
                continue;
            }
            block.line_numbers.push(line_number);
            entry_indices.iter_mut().for_each(Vec::clear);
            for index in 0..record.count_entries() {
                if let Some(&column_index) = self.column_indices.get(record.get_key(index)) {
                    entry_indices[column_index].push(index);
                }
            }
            for (&column_index, keys) in column_indices.iter().zip(&mut builder.columns) {
                let is_list = self.get_declared_role(column_index) == Some(DeclaredRole::List);
                match entry_indices[column_index][..] {
                    [] => keys.push(b""),
                    [index] if !is_list && !record.is_list_entry(index) => {
                        keys.push(record.get_value(index).as_bytes())
                    }
                    ref indices => {
                        list_text.clear();
                        let values = Vec::from_iter(indices.iter().map(|&index| record.get_value(index)));
                        serde_json::to_writer(&mut list_text, &values).expect("writing to a Vec cannot fail");
                        keys.push(&list_text);
                    }
                }
            }
        }
        block.columns = (0..column_indices.len()).map(|index| builder.finish_column(index)).collect();
        block
    }
}
