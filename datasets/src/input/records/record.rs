//! The syntaxes of a line of keys and values, and the buffer that one is parsed into.

use std::fmt;

use anyhow::Result;

use super::{json, pairs};
use crate::input::layout::{ExpectedInput, TextHead};
use crate::input::limits::MAX_LINE_BYTES;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::input) enum RecordSyntax {
    Json,
    Slots,
    Libffm,
    /// With an `entry_count`, every line has that many entries, and each position is a field. Without one, a line's
    /// indices are one list.
    Libsvm {
        entry_count: Option<usize>,
    },
}

impl RecordSyntax {
    /// Returns `None` for delimited text.
    pub fn detect_syntax(head: TextHead, expected: ExpectedInput) -> Result<Option<Self>> {
        Ok(if json::is_json(head)? { Some(Self::Json) } else { pairs::detect_syntax(head, expected) })
    }

    pub(super) fn has_numbered_fields(self) -> bool {
        matches!(self, Self::Libffm | Self::Libsvm { .. })
    }
}

impl fmt::Display for RecordSyntax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Json => "JSON lines",
            Self::Slots => "name:value pairs",
            Self::Libffm => "libffm",
            Self::Libsvm { entry_count: Some(_) } => "libsvm with a field for each position",
            Self::Libsvm { entry_count: None } => "libsvm with one list of indices",
        })
    }
}

/// The lines of `text` that are not blank, comments or Markdown's fences, trimmed, each with its index.
pub(super) fn iter_lines(text: &[u8], newline: u8) -> impl Iterator<Item = (usize, &[u8])> {
    let mut start = 0;
    let ends = memchr::memchr_iter(newline, text).chain([text.len()]);
    let lines = ends.map(move |end| text[std::mem::replace(&mut start, end + 1)..end].trim_ascii());
    lines
        .enumerate()
        .filter(|(_, line)| !matches!(line, [] | [b'#', ..] | [b'/', b'/', ..] | [b'`', b'`', b'`', ..]))
}

/// The offsets in [`Record::text`] of a key and the value after it.
struct Entry {
    key_start: usize,
    value_start: usize,
    value_end: usize,
    is_in_list: bool,
}

/// The keys and values of one line, in order.
#[derive(Default)]
pub(super) struct Record {
    text: String,
    entries: Vec<Entry>,
}

impl Record {
    /// Replaces the entries with those of `line`. The error describes what is wrong with it.
    pub fn parse_line(&mut self, line: &[u8], syntax: RecordSyntax) -> Result<(), String> {
        self.text.clear();
        self.entries.clear();
        if line.len() > MAX_LINE_BYTES {
            return Err(format!("the line is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20));
        }
        let line = str::from_utf8(line).map_err(|_| "it is not UTF-8 text: save the file as UTF-8")?;
        // Concatenated files leave a byte-order mark at the start of a line.
        let line = line.trim_prefix('\u{feff}');
        match syntax {
            RecordSyntax::Json => json::parse_line(line, self),
            _ => pairs::parse_line(line, syntax, self),
        }
    }

    /// Adds an entry whose key is the concatenation of `key_parts`. If `is_in_list`, it is a list even by itself.
    pub fn push_entry(&mut self, key_parts: &[&str], value: &str, is_in_list: bool) {
        let key_start = self.text.len();
        key_parts.iter().for_each(|part| self.text.push_str(part));
        let value_start = self.text.len();
        self.text.push_str(value);
        self.entries.push(Entry { key_start, value_start, value_end: self.text.len(), is_in_list });
    }

    pub fn clear_entries(&mut self) {
        self.entries.clear();
    }

    pub fn count_bytes(&self) -> usize {
        self.text.len()
    }

    pub fn count_entries(&self) -> usize {
        self.entries.len()
    }

    pub fn get_key(&self, index: usize) -> &str {
        &self.text[self.entries[index].key_start..self.entries[index].value_start]
    }

    pub fn get_value(&self, index: usize) -> &str {
        &self.text[self.entries[index].value_start..self.entries[index].value_end]
    }

    pub fn is_list_entry(&self, index: usize) -> bool {
        self.entries[index].is_in_list
    }
}
