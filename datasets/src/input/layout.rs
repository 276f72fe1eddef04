//! Detects a text file's delimiter, title lines and header from its first lines.

use anyhow::{Result, bail, ensure};
use csv::ByteRecord;

use super::cells::{self, is_label_or_number};
use super::header::{self, TableSample};
use super::limits::{MAX_COLUMN_COUNT, MAX_LINE_BYTES};
use super::separator::{self, SplitSample};
use crate::format::input_format::InputFormat;

/// A zero byte within this many leading bytes marks a file as binary.
const BINARY_CHECK_BYTES: usize = 4096;

/// What is known about a file before it is opened.
#[derive(Clone, Copy)]
pub(crate) struct ExpectedInput<'a> {
    /// The member to read from an archive such as Kaggle's `dac.tar.gz`.
    pub archive_member: &'static str,
    /// The columns of the first training file, which a file without a header has too. Empty for that file itself.
    pub columns: &'a [String],
    pub label: &'a str,
    pub format: &'a InputFormat,
    /// For a format whose columns are found by reading all of the first file.
    pub thread_count: usize,
}

impl<'a> ExpectedInput<'a> {
    pub fn for_training(columns: &'a [String], label: &'a str, format: &'a InputFormat) -> Self {
        Self { archive_member: "train.txt", columns, label, format, thread_count: 1 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct TextLayout {
    pub delimiter: u8,
    /// `\n`, or `\r` in a file that has no `\n`.
    pub newline: u8,
    /// The size of the titles and the header, which precede the first row.
    pub preamble_bytes: u64,
    pub preamble_line_count: u64,
    pub column_count: usize,
}

/// The complete lines at the start of a text file.
#[derive(Clone, Copy)]
pub(super) struct TextHead<'a> {
    pub text: &'a [u8],
    pub newline: u8,
}

impl<'a> TextHead<'a> {
    /// `head` is the start of the file, or all of it if `is_complete`. Returns `None` for a blank file.
    pub fn new(head: &'a [u8], is_complete: bool) -> Result<Option<Self>> {
        let newline = if head.contains(&b'\n') { b'\n' } else { b'\r' };
        let text = match memchr::memrchr(newline, head) {
            _ if is_complete => head,
            Some(last) => &head[..=last],
            None => bail!("line 1 is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20),
        };
        ensure!(
            !text[..text.len().min(BINARY_CHECK_BYTES)].contains(&0),
            "it is not UTF-8 text, gzip, zstd, zip or Parquet"
        );
        Ok((!text.trim_ascii().is_empty()).then_some(Self { text, newline }))
    }
}

/// Returns the layout, the separator and the first rows, or `None` if the file has only empty cells.
pub(super) fn detect_layout(
    TextHead { text, newline }: TextHead,
    expected: ExpectedInput,
) -> Result<Option<(TextLayout, String, TableSample)>> {
    let SplitSample { separator, text: head, records, column_count, .. } =
        separator::choose_separator(text, expected.format.separator.as_deref(), expected.columns.len());
    ensure!(
        column_count <= MAX_COLUMN_COUNT,
        "it has {column_count} columns, and the limit is {MAX_COLUMN_COUNT}"
    );

    let count_nonempty_cells =
        |record: &ByteRecord| record.iter().filter(|cell| !cells::trim_cell(cell).is_empty()).count();
    let is_title = |record: &ByteRecord| match record.len() == column_count {
        true => {
            count_nonempty_cells(record) <= 2.min((column_count - 1) / 2)
                && !record.iter().any(is_label_or_number)
        }
        false => count_nonempty_cells(record) <= 1.max(column_count / 2) || record[0].starts_with(b"#"),
    };
    // Titles precede a table, so if every line looks like a title, the lines are sparse rows.
    let title_count = records.iter().position(|record| !is_title(record)).unwrap_or(0);
    let Some(first_record) = records.get(title_count) else { return Ok(None) };
    let header: Vec<_> = first_record
        .iter()
        .map(|cell| separator::restore_separator(cells::trim_cell(cell), separator))
        .map(|cell| String::from_utf8_lossy(&cell).into_owned())
        .collect();
    let is_header = header::is_header(&header, &records[title_count + 1..], expected);
    // Without a header, an irregular leading line that starts with a number is a malformed row, not a title.
    let is_malformed_row = |record: &ByteRecord| record.get(0).is_some_and(is_label_or_number);
    let skipped_count = if is_header {
        title_count + 1
    } else {
        records[..title_count].iter().take_while(|record| !is_malformed_row(record)).count()
    };

    let position = records.get(skipped_count).and_then(ByteRecord::position);
    let preamble_bytes = position.map_or(head.len(), |position| position.byte() as usize);
    let line_count = memchr::memchr_iter(newline, &head[..preamble_bytes]).count();
    let column_count = if is_header { header.len() } else { column_count };
    let rows = records[skipped_count..].iter().filter(|record| record.len() == column_count);
    let rows = rows.map(|record| record.iter().map(<[u8]>::to_vec).collect()).collect();
    let layout = TextLayout {
        delimiter: separator::get_delimiter(separator),
        newline,
        preamble_bytes: preamble_bytes as u64,
        preamble_line_count: line_count as u64,
        column_count,
    };
    Ok(Some((layout, separator.into(), TableSample { header: is_header.then_some(header), rows })))
}
