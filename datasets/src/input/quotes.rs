//! Distinguishes a quote that opens a multi-line cell from a literal one, as in the query `"red shoes`.
//!
//! Both leave a newline inside quotes. The quote is literal if the lines that it would join are valid rows by
//! themselves.

use memchr::memchr;

use super::cells::is_label_or_number;
use super::layout::TextLayout;
use super::scan::Scanner;

/// The number of lines after a quote's own line that are examined to classify it.
const LOOKAHEAD_LINES: usize = 8;

enum QuoteMeaning {
    OpensCell,
    /// The range of the cell that the quote is part of.
    Literal(std::ops::Range<usize>),
    Ambiguous,
    NeedsMoreLines,
}

/// Text in which every literal quote has been escaped.
pub(super) struct EscapedText {
    pub text: Vec<u8>,
    /// The length of the prefix of `text` whose quotes are classified. It starts with a row.
    pub classified_len: usize,
}

/// `text` starts with a row, and `is_last` says whether the file ends with it. The error is the offset in
/// `text` of an ambiguous line.
pub(super) fn escape_literal_quotes(
    text: &[u8],
    layout: &TextLayout,
    is_last: bool,
) -> Result<EscapedText, usize> {
    let (mut escaped, mut copied_len, mut offset) = (Vec::with_capacity(text.len() + 64), 0, 0);
    while let Some(row) = Scanner::<true>::new(layout).find_multiline_row(&text[offset..]) {
        let (start, rest) = (offset + row.start, &text[offset + row.start..]);
        match (classify_quote(rest, layout, is_last), row.end) {
            (QuoteMeaning::OpensCell, Some(end)) => offset += end,
            (QuoteMeaning::OpensCell | QuoteMeaning::NeedsMoreLines, _) => {
                let classified_len = escaped.len() + start - copied_len;
                escaped.extend_from_slice(&text[copied_len..]);
                return Ok(EscapedText { text: escaped, classified_len });
            }
            (QuoteMeaning::Ambiguous, _) => return Err(start),
            (QuoteMeaning::Literal(cell), _) => {
                escaped.extend_from_slice(&text[copied_len..start + cell.start]);
                escaped.push(b'"');
                for &byte in &rest[cell.clone()] {
                    escaped.extend(std::iter::repeat_n(byte, 1 + usize::from(byte == b'"')));
                }
                escaped.push(b'"');
                copied_len = start + cell.end;
                offset = start + memchr(layout.newline, rest).map_or(rest.len(), |newline| newline + 1);
            }
        }
    }
    escaped.extend_from_slice(&text[copied_len..]);
    Ok(EscapedText { classified_len: escaped.len(), text: escaped })
}

/// `text` starts with a line that ends inside quotes.
fn classify_quote(text: &[u8], layout: &TextLayout, is_last: bool) -> QuoteMeaning {
    let mut lines =
        text.split_inclusive(|&byte| byte == layout.newline).filter(|line| line.ends_with(&[layout.newline]));
    let first_line = lines.next().unwrap_or_default();
    let (cells, open_cell) = split_line(first_line, layout.delimiter);
    let Some(open_cell) = open_cell.filter(|_| cells.len() == layout.column_count && layout.column_count > 1)
    else {
        return QuoteMeaning::OpensCell;
    };
    let numeric_column_indices =
        Vec::from_iter((0..cells.len()).filter(|&column| is_label_or_number(cells[column])));
    let is_row = |line: &[u8]| {
        let (cells, _) = split_line(line, layout.delimiter);
        let has_number = |&column: &usize| is_label_or_number(cells[column]);
        cells.len() == layout.column_count
            && (numeric_column_indices.is_empty() || numeric_column_indices.iter().any(has_number))
    };

    // Whether the cell that the quote would open ends, within the lookahead, as a CSV writer ends one.
    let (mut line_count, mut row_count, mut is_well_formed) = (0, 0, None);
    for line in lines.filter(|line| !line.trim_ascii().is_empty()).take(LOOKAHEAD_LINES) {
        line_count += 1;
        row_count += usize::from(is_row(line));
        if let Some(quote) = find_closing_quote(line) {
            is_well_formed = Some([layout.delimiter, layout.newline, b'\r'].contains(&line[quote + 1]));
            break;
        }
    }
    match is_well_formed {
        None if line_count < LOOKAHEAD_LINES && !is_last => QuoteMeaning::NeedsMoreLines,
        // The quote is literal only if at least three quarters of the following lines are valid rows.
        _ if line_count == 0 || 4 * row_count < 3 * line_count => QuoteMeaning::OpensCell,
        // Free text has commas, semicolons and even bars, but not a row's count of tabs in each line.
        Some(true) if layout.delimiter != b'\t' && numeric_column_indices.is_empty() => {
            QuoteMeaning::OpensCell
        }
        Some(true) if layout.delimiter != b'\t' => QuoteMeaning::Ambiguous,
        _ => QuoteMeaning::Literal(open_cell),
    }
}

/// Splits one line into cells, treating a quote that the line does not close as literal. Also returns the
/// range of that quote's cell.
fn split_line(line: &[u8], delimiter: u8) -> (Vec<&[u8]>, Option<std::ops::Range<usize>>) {
    let line = line.trim_suffix(b"\n").trim_suffix(b"\r");
    let (mut cells, mut open_cell, mut start) = (Vec::new(), None, 0);
    while start <= line.len() {
        let closing_quote = line[start..].strip_prefix(b"\"").map(find_closing_quote);
        let unquoted_from = start + closing_quote.flatten().map_or(0, |quote| quote + 1);
        let end = memchr(delimiter, &line[unquoted_from..]).map_or(line.len(), |index| unquoted_from + index);
        if closing_quote == Some(None) {
            open_cell.get_or_insert(start..end);
        }
        cells.push(line[start..end].strip_circumfix(b"\"", b"\"").unwrap_or(&line[start..end]));
        start = end + 1;
    }
    (cells, open_cell)
}

/// The first quote that is not doubled, in text that starts inside quotes.
fn find_closing_quote(text: &[u8]) -> Option<usize> {
    let mut offset = 0;
    loop {
        offset += memchr(b'"', &text[offset..])?;
        if text.get(offset + 1) != Some(&b'"') {
            return Some(offset);
        }
        offset += 2;
    }
}
