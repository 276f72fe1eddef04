//! Parses the text of a cell. Each parser runs once per distinct string of a block, not once per row.

use std::borrow::Cow;

use chrono::{NaiveTime, Utc};
use uuid::Uuid;

use crate::format::schema::LogicalType;

/// The common spellings of a missing value. If a categorical column has several, the earliest in this list
/// means missing.
pub(crate) const MISSING_SPELLINGS: [&str; 14] =
    ["", "\\N", "NULL", "null", "Null", "<NA>", "#N/A", "NaN", "nan", "NAN", "N/A", "n/a", "None", "NA"];

/// Whether a trimmed cell is one of [`MISSING_SPELLINGS`].
#[inline]
pub(crate) fn is_missing(text: &[u8]) -> bool {
    text.len() <= 4
        && !text.first().is_some_and(u8::is_ascii_digit)
        && MISSING_SPELLINGS.iter().any(|spelling| spelling.as_bytes() == text)
}

/// Trims Unicode whitespace, since spreadsheets pad cells with no-break spaces as well as plain ones.
pub(crate) fn trim_cell(text: &[u8]) -> &[u8] {
    if text.is_ascii() {
        text.trim_ascii()
    } else {
        str::from_utf8(text).map_or(text, |text| text.trim().as_bytes())
    }
}

/// The canonical spelling of a category. Whether a word such as `NA` is missing depends on the rest of its
/// column.
pub(crate) fn parse_category(text: &[u8]) -> Result<Cow<'_, [u8]>, &'static str> {
    str::from_utf8(text).map_err(|_| "is not UTF-8 text: save the file as UTF-8")?;
    Ok(Cow::Borrowed(match trim_cell(text) {
        b"True" | b"TRUE" => b"true",
        b"False" | b"FALSE" => b"false",
        text @ [_, _, _, _, b'-', _, _, b'-', _, _, b' ' | b'T', _, _, b':', ..] => {
            return Ok(normalize_timestamp(text).map_or(text.into(), |spelling| spelling.into_bytes().into()));
        }
        text => strip_zero_fraction(text),
    }))
}

/// The spellings that pandas, Polars, Spark and DuckDB give to the category `value`, other than `value`
/// itself.
pub(crate) fn list_other_spellings(value: &str) -> Vec<String> {
    let time = match value.as_bytes() {
        b"true" => return vec!["True".into(), "TRUE".into()],
        b"false" => return vec!["False".into(), "FALSE".into()],
        text if is_plain_integer(text) => return vec![format!("{value}.0")],
        [_, _, _, _, b'-', _, _, b'-', _, _] => format!("{value} 00:00:00"),
        [_, _, _, _, b'-', _, _, b'-', _, _, b' ', ..] => value.to_owned(),
        _ => return Vec::new(),
    };
    let suffixes = ["", "Z", "+00", "+00:00", ".000", ".000Z", ".000000"];
    let spellings = [time.replacen(' ', "T", 1), time].into_iter();
    let spellings = spellings.flat_map(|time| suffixes.map(|suffix| format!("{time}{suffix}")));
    spellings
        .filter(|text| text != value && parse_category(text.as_bytes()) == Ok(value.as_bytes().into()))
        .collect()
}

impl LogicalType {
    /// The canonical spelling of a value of this type: `0.5` for `0.500`, and a UUID in lower case with
    /// dashes.
    pub(crate) fn normalize_text(self, text: &[u8]) -> Cow<'_, [u8]> {
        match self {
            Self::Decimal
                if text.contains(&b'.') && text.iter().all(|byte| b"-.0123456789".contains(byte)) =>
            {
                let text = &text[..text.iter().rposition(|&byte| byte != b'0').map_or(0, |last| last + 1)];
                text.trim_suffix(b".").into()
            }
            Self::Decimal => text.into(),
            Self::Uuid => {
                Uuid::try_parse_ascii(text).map_or(text.into(), |uuid| uuid.to_string().into_bytes().into())
            }
        }
    }
}

/// The canonical spelling of a vocabulary's `value`, in a column that may have a logical type.
pub(crate) fn normalize_value(value: &str, logical_type: Option<LogicalType>) -> Cow<'_, [u8]> {
    logical_type.map_or(value.as_bytes().into(), |logical_type| logical_type.normalize_text(value.as_bytes()))
}

/// The canonical spelling of a timestamp, in UTC. CSV writers differ in how they spell one. Like pandas, this
/// omits a time of midnight.
fn normalize_timestamp(text: &[u8]) -> Option<String> {
    let timestamp = arrow_cast::parse::string_to_datetime(&Utc, str::from_utf8(text).ok()?).ok()?.naive_utc();
    Some(if timestamp.time() == NaiveTime::MIN {
        timestamp.date().to_string()
    } else {
        timestamp.to_string()
    })
}

/// `588` for `588.0`, which is how pandas writes an integer column that has empty cells.
fn strip_zero_fraction(text: &[u8]) -> &[u8] {
    let zero_count = text.iter().rev().take_while(|&&byte| byte == b'0').count();
    match text[..text.len() - zero_count].strip_suffix(b".") {
        Some(integer_part) if zero_count > 0 && is_plain_integer(integer_part) => integer_part,
        _ => text,
    }
}

/// Whether `text` is an integer with no leading zero and no plus sign.
pub(crate) fn is_plain_integer(text: &[u8]) -> bool {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    matches!(digits, [b'0'] | [b'1'..=b'9', ..]) && digits.iter().all(u8::is_ascii_digit)
}

/// Returns NaN if the cell is missing. A number beyond the range of an `f32` is clamped to that range.
pub(crate) fn parse_number(text: &[u8], decimal_comma: bool) -> Result<f32, &'static str> {
    let mut text = Cow::Borrowed(trim_cell(text));
    if is_missing(&text) {
        return Ok(f32::NAN);
    }
    if decimal_comma && let Some(comma) = memchr::memchr(b',', &text) {
        text.to_mut()[comma] = b'.';
    }
    match fast_float2::parse::<f64, _>(&text) {
        Ok(number) if number.is_nan() => Ok(f32::NAN),
        // Adding zero turns -0 into 0.
        Ok(number) if number.is_finite() => Ok((number as f32).clamp(f32::MIN, f32::MAX) + 0.0),
        Ok(_) => Err("is not a finite number"),
        Err(_) if !decimal_comma && text.contains(&b',') => Err(
            "is not a number. If its comma is a decimal mark, convert with option `decimal_comma`; if it separates \
             thousands, save the file without separators",
        ),
        Err(_) => Err("is not a number"),
    }
}

/// Returns -1, 0 or 1.
pub(crate) fn parse_label(text: &[u8], decimal_comma: bool) -> Result<i8, &'static str> {
    let is_any_of =
        |words: [&str; 4]| words.iter().any(|word| trim_cell(text).eq_ignore_ascii_case(word.as_bytes()));
    match parse_number(text, decimal_comma) {
        Ok(label @ (-1.0 | 0.0 | 1.0)) => Ok(label as i8),
        _ if is_any_of(["true", "t", "yes", "y"]) => Ok(1),
        _ if is_any_of(["false", "f", "no", "n"]) => Ok(0),
        _ => Err("is not a label: 0 or 1, -1 or 1, true or false, yes or no"),
    }
}

/// Whether `cell` is a number, `true` or `false`, and so not a column's name, as `y` or `no` may be.
pub(super) fn is_label_or_number(cell: &[u8]) -> bool {
    ["true", "false"].iter().any(|word| trim_cell(cell).eq_ignore_ascii_case(word.as_bytes()))
        || parse_number(cell, true).is_ok_and(|number| !number.is_nan())
}

pub(crate) fn parse_weight(text: &[u8], decimal_comma: bool) -> Result<f32, &'static str> {
    let weight = parse_number(text, decimal_comma)?;
    if (0.0..f32::MAX).contains(&weight) { Ok(weight) } else { Err("is not a weight: a number, 0 or more") }
}

pub(crate) fn is_text(value: &[u8]) -> bool {
    value.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
        && str::from_utf8(value).is_ok()
}

/// Some writers store text as binary, so a value that is text stays, and any other becomes hexadecimal.
pub(crate) fn format_binary(value: &[u8]) -> Cow<'_, [u8]> {
    if is_text(value) { value.into() } else { hex::encode(value).into_bytes().into() }
}

/// Formats a cell for an error message.
pub(crate) fn format_cell(text: &[u8]) -> String {
    const MAX_SHOWN_BYTES: usize = 60;
    let prefix =
        String::from_utf8_lossy(&text[..text.len().min(MAX_SHOWN_BYTES)]).replace(char::is_control, " ");
    match text.len() {
        0 => "an empty cell".into(),
        1..=MAX_SHOWN_BYTES => format!("`{prefix}`"),
        _ => format!("`{prefix}...`"),
    }
}
