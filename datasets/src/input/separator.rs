//! Chooses the text between the cells of a line.
//!
//! The scanner splits at one byte. So a longer separator, such as `::`, is replaced by [`SUBSTITUTE`] as the file is
//! read, and restored where a quoted cell contains it.

use std::borrow::Cow;
use std::io::{self, Cursor, Read};

use csv::ByteRecord;
use memchr::memmem;

use super::stream::ByteStream;

/// UTF-8 has no such byte.
pub(super) const SUBSTITUTE: u8 = 0xFF;
/// On a tie the last wins: a tab is the least likely to be part of a cell.
const COMMON_SEPARATORS: [&str; 4] = [",", "|", ";", "\t"];
/// Tried if no common separator fits. The last is Hive's.
const RARE_SEPARATORS: [&str; 3] = [" ", "::", "\x01"];
const SAMPLE_RECORD_COUNT: usize = 200;
const READ_BYTES: u64 = 1 << 16;

/// A file's first records, as one separator splits them.
pub(super) struct SplitSample<'a> {
    pub separator: &'a str,
    /// The text, with a long separator replaced. The records' positions refer to it.
    pub text: Cow<'a, [u8]>,
    pub records: Vec<ByteRecord>,
    /// The most common number of cells, and the number of records that have it.
    pub column_count: usize,
    modal_record_count: usize,
}

impl<'a> SplitSample<'a> {
    fn new(head: &'a [u8], separator: &'a str) -> Self {
        let text = match separator.len() {
            1 => head.into(),
            _ => Cow::Owned(replace_all(head, separator.as_bytes(), &[SUBSTITUTE])),
        };
        // Spark escapes a quote with a backslash. On a tie that reading wins, since it is the last.
        let escapes = [None].into_iter().chain(memmem::find(head, br#"\""#).map(|_| Some(b'\\')));
        let readings = escapes.map(|escape| parse_records(&text, get_delimiter(separator), escape));
        let records = readings.max_by_key(|records| find_modal_column_count(records).0).unwrap_or_default();
        let (modal_record_count, column_count) = find_modal_column_count(&records);
        Self { separator, text, records, column_count, modal_record_count }
    }

    /// The best of `separators` that gives more than one column.
    fn find_best(head: &'a [u8], separators: &[&'a str]) -> Option<Self> {
        let samples = separators.iter().map(|separator| Self::new(head, separator));
        samples.filter(|sample| sample.column_count > 1).max_by_key(|sample| sample.modal_record_count)
    }

    /// Whether nine tenths of the records, not counting a title, have the same number of cells.
    fn is_regular(&self) -> bool {
        10 * self.modal_record_count >= 9 * self.records.len().saturating_sub(1)
    }
}

/// Splits `head` by the `given` separator, or else by the one that fits best. `expected_count` is the number of
/// columns of the first training file, or 0 for that file itself.
pub(super) fn choose_separator<'a>(
    head: &'a [u8],
    given: Option<&'a str>,
    expected_count: usize,
) -> SplitSample<'a> {
    let detect_separator = || {
        let common = SplitSample::find_best(head, &COMMON_SEPARATORS);
        // Without its label, a table of two columns has one, and its cells may contain spaces.
        let is_settled = common.as_ref().map_or(expected_count == 2, |sample| {
            // `a::b` can be split at a common separator only inside its cells, and then the header has none.
            sample.is_regular() && sample.records.iter().take(2).all(|record| record.len() > 1)
        });
        let rare = (!is_settled).then(|| SplitSample::find_best(head, &RARE_SEPARATORS)).flatten();
        let common_count = common.as_ref().map_or(0, |sample| sample.modal_record_count);
        rare.filter(|sample| sample.is_regular() && sample.modal_record_count > common_count).or(common)
    };
    match given.map(|separator| SplitSample::new(head, separator)) {
        // A later file, or one that is scored, need not have the separator of the first.
        Some(sample) if sample.column_count < expected_count => {
            detect_separator().filter(|other| other.column_count > sample.column_count).unwrap_or(sample)
        }
        Some(sample) => sample,
        None => detect_separator()
            .unwrap_or_else(|| SplitSample { column_count: 1, ..SplitSample::new(head, ",") }),
    }
}

/// The byte at which the scanner splits a line.
pub(super) fn get_delimiter(separator: &str) -> u8 {
    if let &[byte] = separator.as_bytes() { byte } else { SUBSTITUTE }
}

fn parse_records(text: &[u8], delimiter: u8, escape: Option<u8>) -> Vec<ByteRecord> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).escape(escape).has_headers(false).flexible(true);
    let records = builder.from_reader(text).into_byte_records().map_while(Result::ok);
    records.filter(|record| !record.as_slice().trim_ascii().is_empty()).take(SAMPLE_RECORD_COUNT).collect()
}

/// Returns the number of records that have the most common column count, and that column count.
fn find_modal_column_count(records: &[ByteRecord]) -> (usize, usize) {
    let mut column_counts: Vec<_> = records.iter().map(ByteRecord::len).collect();
    column_counts.sort_unstable();
    column_counts.chunk_by(usize::eq).map(|run| (run.len(), run[0])).max().unwrap_or_default()
}

fn replace_all(text: &[u8], pattern: &[u8], replacement: &[u8]) -> Vec<u8> {
    let mut replaced = Vec::with_capacity(text.len());
    let rest = append_through_last_match(text, pattern, replacement, &mut replaced);
    replaced.extend_from_slice(rest);
    replaced
}

/// Appends `text` to `output` up to the end of the last `pattern`, with each replaced. Returns the rest of `text`.
fn append_through_last_match<'a>(
    text: &'a [u8],
    pattern: &[u8],
    replacement: &[u8],
    output: &mut Vec<u8>,
) -> &'a [u8] {
    let mut start = 0;
    for offset in memmem::find_iter(text, pattern) {
        output.extend_from_slice(&text[start..offset]);
        output.extend_from_slice(replacement);
        start = offset + pattern.len();
    }
    &text[start..]
}

/// A cell as the file spells it.
pub(super) fn restore_separator<'a>(cell: &'a [u8], separator: &str) -> Cow<'a, [u8]> {
    match separator.len() > 1 && cell.contains(&SUBSTITUTE) {
        true => replace_all(cell, &[SUBSTITUTE], separator.as_bytes()).into(),
        false => cell.into(),
    }
}

/// Returns `stream` with [`get_delimiter`]'s byte in place of each `separator`.
pub(super) fn substitute_separator(stream: ByteStream, separator: &str) -> ByteStream {
    match separator.len() {
        1 => stream,
        _ => Box::new(SubstitutingReader {
            stream,
            separator: separator.into(),
            input: Vec::new(),
            output: Cursor::default(),
        }),
    }
}

struct SubstitutingReader {
    stream: ByteStream,
    separator: Vec<u8>,
    /// Between reads, the bytes that may be the start of a separator.
    input: Vec<u8>,
    output: Cursor<Vec<u8>>,
}

impl Read for SubstitutingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.output.position() == self.output.get_ref().len() as u64 {
            let requested_len = READ_BYTES + self.separator.len() as u64;
            let read_len = self.stream.by_ref().take(requested_len).read_to_end(&mut self.input)?;
            self.output.set_position(0);
            let output = self.output.get_mut();
            output.clear();
            let rest = append_through_last_match(&self.input, &self.separator, &[SUBSTITUTE], output);
            let is_last = (read_len as u64) < requested_len;
            let held_len = if is_last { 0 } else { rest.len().min(self.separator.len() - 1) };
            output.extend_from_slice(&rest[..rest.len() - held_len]);
            self.input.drain(..self.input.len() - held_len);
        }
        self.output.read(buffer)
    }
}

#[test]
fn separator_is_replaced_across_reads() {
    for padding_len in 0..7 {
        let text = "x".repeat(padding_len) + &"a<->b<-".repeat(30_000);
        let mut replaced = Vec::new();
        substitute_separator(Box::new(Cursor::new(text.clone())), "<->").read_to_end(&mut replaced).unwrap();
        assert!(replaced == replace_all(text.as_bytes(), b"<->", &[SUBSTITUTE]));
        assert!(restore_separator(&replaced, "<->") == text.as_bytes());
    }
}
