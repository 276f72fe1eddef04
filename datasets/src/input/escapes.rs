//! Rewrites the quotes that Spark escapes with a backslash, as in `"a \"b\""`, to the doubled ones of RFC 4180.
//!
//! A backslash before a closing quote is also valid there, as in `"C:\"`. So each row is judged by itself: it is
//! rewritten if it is well formed only with the escapes.

use memchr::{memchr, memchr2, memmem};

use super::layout::TextLayout;

enum RowReading {
    /// The row has the layout's number of cells, and this many bytes, including its newline.
    WellFormed(usize),
    Malformed,
    /// The text ends inside the row.
    Incomplete,
}

/// Rewrites `text`, which starts with a row. Returns the length of the prefix that is final: the rest starts with a
/// row that may have escapes, and continues after `text`.
pub(super) fn rewrite_escaped_quotes(text: &mut Vec<u8>, layout: &TextLayout, is_last: bool) -> usize {
    if memmem::find(text, br#"\""#).is_none() {
        return text.len();
    }
    let (mut rewritten, mut rest) = (Vec::with_capacity(text.len()), &text[..]);
    while !rest.is_empty() {
        let row_start = rewritten.len();
        let standard = read_row(rest, layout, false, &mut rewritten);
        let row_len = match standard {
            RowReading::WellFormed(row_len) => row_len,
            _ => rest.len(),
        };
        rewritten.truncate(row_start);
        // The shorter reading wins, so that where `text` ends makes no difference.
        let copied_len = match (read_row(&rest[..row_len], layout, true, &mut rewritten), standard) {
            (RowReading::WellFormed(len), RowReading::WellFormed(_)) if len == row_len => row_len,
            (RowReading::WellFormed(len), _) => {
                rest = &rest[len..];
                continue;
            }
            (_, RowReading::WellFormed(_)) => row_len,
            (RowReading::Incomplete, _) | (_, RowReading::Incomplete) if !is_last => {
                rewritten.truncate(row_start);
                break;
            }
            _ => memchr(layout.newline, rest).map_or(rest.len(), |newline| newline + 1),
        };
        rewritten.truncate(row_start);
        rewritten.extend_from_slice(&rest[..copied_len]);
        rest = &rest[copied_len..];
    }
    let final_len = rewritten.len();
    rewritten.extend_from_slice(rest);
    *text = rewritten;
    final_len
}

/// Reads the row at the start of `text`, and appends its standard spelling to `output`.
fn read_row(text: &[u8], layout: &TextLayout, has_escapes: bool, output: &mut Vec<u8>) -> RowReading {
    let mut start = 0;
    for cell_count in 1..=layout.column_count {
        let rest = &text[start..];
        let quoted_len = match rest.first() {
            Some(b'"') => match copy_quoted_cell(rest, has_escapes, output) {
                Some(len) => len,
                None => return RowReading::Incomplete,
            },
            _ => 0,
        };
        let Some(tail_len) = memchr2(layout.delimiter, layout.newline, &rest[quoted_len..]) else {
            return RowReading::Incomplete;
        };
        let tail = &rest[quoted_len..][..=tail_len];
        output.extend_from_slice(tail);
        start += quoted_len + tail.len();
        let is_row_end = tail[tail_len] == layout.newline;
        if quoted_len > 0 && !tail[..tail_len].trim_ascii().is_empty()
            || is_row_end != (cell_count == layout.column_count)
        {
            return RowReading::Malformed;
        }
    }
    RowReading::WellFormed(start)
}

/// Appends the quoted cell at the start of `text` to `output`, and returns its length in `text`, if it ends there.
fn copy_quoted_cell(text: &[u8], has_escapes: bool, output: &mut Vec<u8>) -> Option<usize> {
    let (output_start, mut offset, mut has_escaped_quote) = (output.len(), 1, false);
    output.push(b'"');
    loop {
        let plain_len = memchr2(b'"', b'\\', &text[offset..])?;
        output.extend_from_slice(&text[offset..][..plain_len]);
        offset += plain_len;
        let (spelling, len): (&[u8], _) = match text[offset..] {
            [b'\\', b'"', ..] if has_escapes => {
                has_escaped_quote = true;
                (br#""""#, 2)
            }
            [b'\\', b'\\', ..] if has_escapes => (br"\", 2),
            [b'\\', ..] => (br"\", 1),
            [b'"', b'"', ..] => (br#""""#, 2),
            _ => break,
        };
        output.extend_from_slice(spelling);
        offset += len;
    }
    // A cell without an escaped quote has one meaning, whatever the other cells of its row hold.
    if !has_escaped_quote {
        output.truncate(output_start);
        output.extend_from_slice(&text[..offset]);
    }
    output.push(b'"');
    Some(offset + 1)
}
