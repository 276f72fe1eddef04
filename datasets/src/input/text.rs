//! Reads delimited text: one thread divides it into chunks of complete rows, and many split those into cells.

use std::cell::LazyCell;
use std::io::{self, Read};

use anyhow::{Result, anyhow, bail};
use memchr::{memchr, memchr_iter, memrchr};

use super::block::{BadRow, BlockBuilder, RowBlock};
use super::layout::TextLayout;
use super::limits::{MAX_BLOCK_ROW_COUNT, MAX_LINE_BYTES};
use super::quotes::{self, EscapedText};
use super::scan::{RowEnd, Scanner};
use super::stream::{ByteStream, describe_read_error};
use super::{cells, escapes};

/// The number of cells that are scanned before they are copied to their columns: few enough for their text to
/// stay in the cache.
const TILE_CELL_COUNT: usize = 1 << 12;
/// Extra bytes in a chunk's buffer, so that appending a final newline does not reallocate it.
const SPARE_CAPACITY: usize = 64;

pub(crate) struct TextChunk {
    pub(super) text: Vec<u8>,
    pub(super) first_line_number: u64,
    has_quotes: bool,
    layout: TextLayout,
}

pub(super) struct TextChunkReader {
    stream: ByteStream,
    layout: TextLayout,
    chunk_bytes: usize,
    max_line_count: usize,
    /// Whether quotes may enclose a newline.
    has_quoting: bool,
    /// Read, but not yet part of a chunk.
    pending_text: Vec<u8>,
    line_number: u64,
}

impl TextChunkReader {
    pub fn new(mut stream: ByteStream, layout: TextLayout, chunk_bytes: usize) -> Result<Self> {
        io::copy(&mut stream.by_ref().take(layout.preamble_bytes), &mut io::sink())
            .map_err(describe_read_error)?;
        Ok(Self {
            stream,
            layout,
            chunk_bytes,
            max_line_count: MAX_BLOCK_ROW_COUNT,
            has_quoting: true,
            pending_text: Vec::new(),
            line_number: layout.preamble_line_count + 1,
        })
    }

    /// Reads text in which every line is a row, whatever its quotes.
    pub fn for_lines(
        stream: ByteStream,
        newline: u8,
        chunk_bytes: usize,
        max_line_count: usize,
    ) -> Result<Self> {
        let layout = TextLayout {
            delimiter: newline,
            newline,
            preamble_bytes: 0,
            preamble_line_count: 0,
            column_count: 1,
        };
        let max_line_count = max_line_count.clamp(1, MAX_BLOCK_ROW_COUNT);
        Ok(Self { max_line_count, has_quoting: false, ..Self::new(stream, layout, chunk_bytes)? })
    }

    pub fn read_next_chunk(&mut self) -> Result<Option<TextChunk>> {
        let (mut text, mut target_len, newline) =
            (std::mem::take(&mut self.pending_text), self.chunk_bytes, self.layout.newline);
        loop {
            let requested_len = target_len.saturating_sub(text.len()).max(1);
            text.reserve_exact(requested_len + SPARE_CAPACITY);
            let read_result = self.stream.by_ref().take(requested_len as u64).read_to_end(&mut text);
            let is_last = read_result.map_err(describe_read_error)? < requested_len;
            if is_last && text.last().is_some_and(|&last| last != newline) {
                text.push(newline);
            }
            let has_quotes = self.has_quoting && memchr(b'"', &text).is_some();
            let mut end = match has_quotes {
                true => escapes::rewrite_escaped_quotes(&mut text, &self.layout, is_last),
                false => text.len(),
            };
            let mut line_count = memchr_iter(newline, &text[..end]).count();
            if line_count > self.max_line_count {
                end = memchr_iter(newline, &text).nth(self.max_line_count - 1).map_or(end, |last| last + 1);
                // The lines are short, so read less next time rather than carry most of each read over.
                (line_count, self.chunk_bytes) = (self.max_line_count, self.chunk_bytes.min(end));
            }
            let (mut last_row_end, has_quoted_newline) = match has_quotes {
                true => Scanner::<true>::new(&self.layout).find_last_newline(&text[..end]),
                false => (memrchr(newline, &text[..end]), false),
            };
            if has_quoted_newline {
                let classified_len;
                (end, classified_len) = self.escape_literal_quotes(&mut text, end, is_last)?;
                last_row_end =
                    Scanner::<true>::new(&self.layout).find_last_newline(&text[..classified_len]).0;
            }
            if let Some(last) = last_row_end {
                let first_line_number = self.line_number;
                self.line_number += (line_count - memchr_iter(newline, &text[last + 1..end]).count()) as u64;
                self.pending_text = Vec::with_capacity(self.chunk_bytes + SPARE_CAPACITY);
                self.pending_text.extend_from_slice(&text[last + 1..]);
                text.truncate(last + 1);
                return Ok(Some(TextChunk { text, first_line_number, has_quotes, layout: self.layout }));
            } else if text.is_empty() {
                return Ok(None);
            } else if has_quotes && (is_last || text.len() > MAX_LINE_BYTES && text.contains(&newline)) {
                bail!("line {}: a quote opens a cell and is never closed", self.line_number);
            } else if text.len() > MAX_LINE_BYTES {
                bail!("line {} is longer than the limit of {} MiB", self.line_number, MAX_LINE_BYTES >> 20);
            }
            target_len = 2 * text.len();
        }
    }

    /// Escapes the literal quotes in `text[..end]`. Returns the new `end`, and the length of the prefix whose
    /// quotes are classified.
    fn escape_literal_quotes(&self, text: &mut Vec<u8>, end: usize, is_last: bool) -> Result<(usize, usize)> {
        let escaped = quotes::escape_literal_quotes(&text[..end], &self.layout, is_last && end == text.len());
        let EscapedText { text: mut escaped, classified_len } = escaped.map_err(|offset| {
            let line_number = self.line_number + memchr_iter(self.layout.newline, &text[..offset]).count() as u64;
            anyhow!(
                "line {line_number}: a quote opens a cell of several lines, but each of them also reads as a row. Save \
                 the file as Parquet or, if the quote is text, with its cell quoted"
            )
        })?;
        let escaped_end = escaped.len();
        escaped.extend_from_slice(&text[end..]);
        *text = escaped;
        Ok((escaped_end, classified_len))
    }
}

/// A thread's buffers for splitting chunks.
#[derive(Default)]
pub(super) struct CellSplitter {
    /// `[row_count, column_count + 1]`: the offset of each cell, then the offset at which another would
    /// start.
    cell_offsets: Vec<u32>,
    unquote_buffer: Vec<u8>,
}

impl CellSplitter {
    /// Extracts the columns at `column_indices` from `chunk`. Rows of empty cells are dropped if
    /// `skip_empty`.
    pub fn split_chunk<'a>(
        &mut self,
        chunk: &'a TextChunk,
        column_indices: &[usize],
        skip_empty: bool,
        builder: &mut BlockBuilder,
    ) -> RowBlock {
        let TextChunk { text, layout, .. } = chunk;
        let mut block = RowBlock::default();
        let mut csv_reader = LazyCell::new(|| {
            let terminator = csv_core::Terminator::Any(layout.newline);
            csv_core::ReaderBuilder::new().delimiter(layout.delimiter).terminator(terminator).build()
        });
        let (mut offset, mut line_number) = (0, chunk.first_line_number);
        while offset < text.len() {
            self.cell_offsets.clear();
            let mut are_all_simple = true;
            while offset < text.len() && self.cell_offsets.len() < TILE_CELL_COUNT {
                let row_start_index = self.cell_offsets.len();
                let RowEnd { next_row_offset, is_simple } = match chunk.has_quotes {
                    true => Scanner::<true>::new(layout).scan_row(text, offset, &mut self.cell_offsets),
                    false => Scanner::<false>::new(layout).scan_row(text, offset, &mut self.cell_offsets),
                };
                let (row, cell_count) =
                    (&text[offset..next_row_offset], self.cell_offsets.len() - row_start_index - 1);
                let is_filler =
                    |byte: &u8| *byte == layout.delimiter || *byte == b'"' || byte.is_ascii_whitespace();
                let is_blank = row.iter().all(is_filler) && (skip_empty || cell_count != layout.column_count);
                let line_count = if is_simple { 1 } else { memchr_iter(layout.newline, row).count() as u64 };
                if cell_count == layout.column_count && row.len() <= MAX_LINE_BYTES && !is_blank {
                    block.line_numbers.push(line_number);
                } else {
                    self.cell_offsets.truncate(row_start_index);
                    if !is_blank {
                        block.reject_row(BadRow {
                            line_number,
                            column_index: None,
                            problem: describe_malformed_row(row, cell_count, layout.column_count),
                        });
                        // A misplaced quote may have joined many rows.
                        block.skipped_row_count += line_count - 1;
                    }
                }
                line_number += line_count;
                (offset, are_all_simple) = (next_row_offset, are_all_simple && is_simple);
            }
            for (&column_index, keys) in column_indices.iter().zip(&mut builder.columns) {
                let rows = self.cell_offsets.chunks_exact(layout.column_count + 1);
                let cells = rows
                    .map(|row| (&text[..], row[column_index] as usize, row[column_index + 1] as usize - 1));
                let strip_quotes = |(text, start, end): (&'a [u8], usize, usize)| {
                    let quote = usize::from(text[start] == b'"');
                    (text, start + quote, end - quote)
                };
                match (chunk.has_quotes, are_all_simple) {
                    (false, _) => keys.extend(cells),
                    (true, true) => keys.extend(cells.map(strip_quotes)),
                    (true, false) => cells.for_each(|(text, start, end)| {
                        keys.push(unquote_cell(&text[start..end], &mut csv_reader, &mut self.unquote_buffer))
                    }),
                }
            }
        }
        block.columns = (0..column_indices.len()).map(|index| builder.finish_column(index)).collect();
        block
    }
}

fn unquote_cell<'a>(cell: &'a [u8], reader: &mut csv_core::Reader, buffer: &'a mut Vec<u8>) -> &'a [u8] {
    match cell {
        [b'"', content @ .., b'"'] if !content.contains(&b'"') => content,
        [b'"', ..] => {
            buffer.resize(cell.len(), 0);
            reader.reset();
            let (_, _, written_len) = reader.read_field(cell, buffer);
            &buffer[..written_len]
        }
        _ => cell,
    }
}

#[cold]
fn describe_malformed_row(row: &[u8], cell_count: usize, expected_count: usize) -> String {
    match row.len() {
        ..=MAX_LINE_BYTES => {
            format!(
                "expected {expected_count} cells, found {cell_count}, in {}",
                cells::format_cell(row.trim_ascii_end())
            )
        }
        _ => format!("the line is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 400,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn cells_and_line_numbers_match_csv_reader(
            rows in proptest::collection::vec(
                r#"k,(("[ab,]{0,70}"|[ab]{0,70}),("[ab]{0,9}"|[ab]{0,9})\r?|[ab,"\n]{0,9}a{0,60}[a,"]{0,5})"#,
                1..40,
            ),
            chunk_bytes in 1..600usize,
        ) {
            // The last line closes any quote that is open, and opens none.
            let text = rows.join("\n") + "\nk,a,a\"\n";
            let mut reader = csv::ReaderBuilder::new();
            reader.has_headers(false).flexible(true);
            let expected = reader.from_reader(text.as_bytes()).into_records().map(Result::unwrap);
            let expected = Vec::from_iter(expected.filter(|row| row.len() == 3).map(|row| {
                let remainder = &text[row.position().unwrap().byte() as usize..];
                let start = text.len() - remainder.trim_start().len();
                (text[..start].matches('\n').count() as u64 + 1, Vec::from_iter(row.iter().map(Vec::from)))
            }));

            let layout = TextLayout {
                delimiter: b',',
                newline: b'\n',
                preamble_bytes: 0,
                preamble_line_count: 0,
                column_count: 3,
            };
            // No line has this many cells, so every quote means what it does to a CSV reader.
            let chunk_layout = TextLayout { column_count: 1000, ..layout };
            let mut chunks =
                TextChunkReader::new(Box::new(io::Cursor::new(text)), chunk_layout, chunk_bytes).unwrap();
            let (mut actual, mut builder) = (Vec::new(), BlockBuilder::default());
            builder.columns.resize_with(3, Default::default);
            while let Some(chunk) = chunks.read_next_chunk().unwrap() {
                let block = CellSplitter::default().split_chunk(
                    &TextChunk { layout, ..chunk },
                    &[0, 1, 2],
                    false,
                    &mut builder,
                );
                let get_cells =
                    |row| Vec::from_iter(block.columns.iter().map(|column| column.get_text(row).to_vec()));
                actual.extend(
                    block
                        .line_numbers
                        .iter()
                        .enumerate()
                        .map(|(row, &line_number)| (line_number, get_cells(row))),
                );
            }
            prop_assert_eq!(actual, expected);
        }
    }
}
