//! Splits a list that is written as text: `a|b`, `a,b`, `['a', 'b']`, `["a","b"]` or `[1 2]`.

use std::borrow::Cow;

use memchr::{memchr, memchr_iter};

use super::cells;

/// The characters that separate entries outside brackets. An earlier one is less likely to be part of an entry.
pub(crate) const SEPARATORS: [u8; 5] = *b"|^\t;,";
const MALFORMED_PROBLEM: &str = "is not a list: its quotes or brackets do not match";

/// Calls `visit` with each entry of a cell, trimmed; a null entry is empty. A missing cell has no entries.
/// Without a `separator`, a cell that has no brackets is split at the first of [`SEPARATORS`] that it contains.
#[inline]
pub(crate) fn split_list(
    text: &[u8],
    separator: Option<char>,
    mut visit: impl FnMut(&[u8]),
) -> Result<(), &'static str> {
    let text = cells::trim_cell(text);
    if cells::is_missing(text) {
        return Ok(());
    }
    // Where the column has a separator, `(a)|(b)` is two entries.
    let separator = separator.map(|separator| separator as u8);
    if let [b'[', content @ .., b']'] | [b'(', content @ .., b')'] | [b'{', content @ .., b'}'] = text
        && (separator.is_none() || text[0] == b'[' && !content.contains(&b']'))
    {
        return split_bracketed_list(content, visit);
    }
    let find_separator = || {
        let separator = SEPARATORS.into_iter().find(|separator| text.contains(separator));
        separator.unwrap_or(if has_only_numbers(text) { b' ' } else { SEPARATORS[0] })
    };
    let (separator, mut start) = (separator.unwrap_or_else(find_separator), 0);
    for end in memchr_iter(separator, text).chain([text.len()]) {
        if separator != b' ' || start < end {
            visit(text[start..end].trim_ascii());
        }
        start = end + 1;
    }
    Ok(())
}

fn has_only_numbers(text: &[u8]) -> bool {
    let mut words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.all(|word| word == b"..." || fast_float2::parse::<f64, _>(word).is_ok())
}

/// Reads what JSON, Python, NumPy, Spark, DuckDB and PostgreSQL write between the brackets.
fn split_bracketed_list(content: &[u8], mut visit: impl FnMut(&[u8])) -> Result<(), &'static str> {
    let has_space_separators = memchr(b',', content).is_none() && has_only_numbers(content);
    let mut rest = content.trim_ascii_start();
    while !rest.is_empty() {
        // NumPy 2 writes a scalar as `np.int64(3)` or `np.str_('a')`.
        let wrapper_end = rest.starts_with(b"np.").then(|| memchr(b'(', rest)).flatten();
        let closing: &[u8] = if wrapper_end.is_some() { b")" } else { b"" };
        rest = &rest[wrapper_end.map_or(0, |end| end + 1)..];
        if let [b'"' | b'\'', ..] = rest {
            let (entry, len) = parse_quoted_entry(rest).ok_or(MALFORMED_PROBLEM)?;
            visit(entry.trim_ascii());
            rest = rest[len..].trim_prefix(closing);
            if rest.first().is_some_and(|byte| *byte != b',' && !byte.is_ascii_whitespace()) {
                return Err(MALFORMED_PROBLEM);
            }
        } else {
            let is_separator =
                |byte: &u8| *byte == b',' || has_space_separators && byte.is_ascii_whitespace();
            let entry;
            (entry, rest) = rest.split_at(rest.iter().position(is_separator).unwrap_or(rest.len()));
            match entry.trim_ascii_end().trim_suffix(closing) {
                b"..." => return Err("is a list whose middle its writer left out: save the file as Parquet"),
                b"None" | b"null" | b"NULL" | b"nan" | b"NaN" | b"<NA>" => visit(b""),
                entry => visit(entry),
            }
        }
        rest = rest.trim_ascii_start().trim_prefix(b",").trim_ascii_start();
    }
    Ok(())
}

/// Returns the JSON or Python string at the start of `text`, and its length with the quotes.
fn parse_quoted_entry(text: &[u8]) -> Option<(Cow<'_, [u8]>, usize)> {
    let mut end = 1;
    while *text.get(end)? != text[0] {
        end += 1 + usize::from(text[end] == b'\\');
    }
    let content = &text[1..end];
    if !content.contains(&b'\\') {
        return Some((content.into(), end + 1));
    }
    // Python's escapes are JSON's, and `\'` and `\xNN`.
    let (mut json, mut bytes) = (vec![b'"'], content.iter().copied());
    while let Some(byte) = bytes.next() {
        match (byte, (byte == b'\\').then(|| bytes.next()).flatten()) {
            (_, Some(b'\'')) => json.push(b'\''),
            (_, Some(b'x')) => json.extend(br"\u00"),
            (_, Some(escaped)) | (escaped @ b'"', None) => json.extend([b'\\', escaped]),
            (_, None) => json.push(byte),
        }
    }
    json.push(b'"');
    let entry =
        serde_json::from_slice::<String>(&json).map_or(content.into(), |entry| entry.into_bytes().into());
    Some((entry, end + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split_text(text: &str, separator: Option<char>) -> Result<Vec<String>, &'static str> {
        let mut entries = Vec::new();
        split_list(text.as_bytes(), separator, |entry| {
            entries.push(String::from_utf8(entry.into()).unwrap())
        })?;
        Ok(entries)
    }

    #[test]
    fn every_writers_spelling_gives_the_same_entries() {
        let spellings = [
            "1|22",
            "1, 22",
            "1;22",
            "1  22",
            "[1,22]",
            "[ 1\n 22]",
            "['1' '22']",
            "['1', '22']",
            r#"["1","22"]"#,
            "{1,22}",
            "(1, 22,)",
            "[np.int64(1), np.int64(22)]",
            "[np.str_('1'), np.str_('22')]",
        ];
        for text in spellings {
            assert_eq!(split_text(text, None).unwrap(), ["1", "22"], "{text}");
        }
        for text in ["", "[]", "[ ]", "NULL", "nan"] {
            assert!(split_text(text, None).unwrap().is_empty(), "{text}");
        }
    }

    #[test]
    fn quotes_and_the_columns_separator_protect_other_characters() {
        let text = r#"["it's, b", 'a"\'\xe9', "\u00e9\\", None, 'None', Film Noir]"#;
        assert_eq!(split_text(text, None).unwrap(), ["it's, b", "a\"'é", "é\\", "", "None", "Film Noir"]);
        assert_eq!(split_text("Kids, Family", Some('|')).unwrap(), ["Kids, Family"]);
        assert_eq!(split_text("[a]|[b]", Some('|')).unwrap(), ["[a]", "[b]"]);
        assert_eq!(split_text("Film Noir", None).unwrap(), ["Film Noir"]);
        for text in ["['a, b]", "['a'b]", "[1 2 ... 8 9]"] {
            assert!(split_text(text, None).is_err(), "{text}");
        }
    }
}
