//! Parses lines of words with colons, after an optional label: `index:value` (libsvm), `field:index:value` (libffm)
//! and `name:value`.

use super::record::{Record, RecordSyntax, iter_lines};
use crate::input::layout::{ExpectedInput, TextHead};
use crate::input::{cells, names};

const LABEL_KEY: &str = "label";
/// The key of libsvm's query id, as in `qid:7`.
const QUERY_KEY: &str = "qid";
/// A field's indices have the key `field3`, and their values `field3_value`.
const FIELD_PREFIX: &str = "field";
pub(super) const VALUE_SUFFIX: &str = "_value";
/// The key of the one list of a libsvm line.
const LIST_KEY: &str = "features";
const SAMPLE_LINE_COUNT: usize = 200;
/// Lines of libsvm that are all longer than this are one list, since each position would be a column.
const MAX_POSITION_COUNT: usize = 1024;

/// Whether `key` is one that a numbered field, or libsvm's list, is given.
pub(super) fn is_generated_key(key: &str) -> bool {
    key.trim_suffix(VALUE_SUFFIX) == LIST_KEY || parse_field_number(key).is_some()
}

fn parse_field_number(key: &str) -> Option<usize> {
    key.trim_suffix(VALUE_SUFFIX).strip_prefix(FIELD_PREFIX)?.parse().ok()
}

/// The syntax that the first line and most others have.
pub(super) fn detect_syntax(head: TextHead, expected: ExpectedInput) -> Option<RecordSyntax> {
    let lines = iter_lines(head.text, head.newline).take(SAMPLE_LINE_COUNT);
    let lines = Vec::from_iter(lines.map_while(|(_, line)| str::from_utf8(line).ok()));
    let syntaxes = [RecordSyntax::Libffm, RecordSyntax::Libsvm { entry_count: None }, RecordSyntax::Slots];
    let mut record = Record::default();
    let syntax = syntaxes.into_iter().find(|&syntax| {
        let mut is_valid =
            |line: &&&str| !is_delimited(line) && record.parse_line(line.as_bytes(), syntax).is_ok();
        let has_pair = |line: &&&str| line.contains(':') && line.split_ascii_whitespace().nth(1).is_some();
        let valid_lines = Vec::from_iter(lines.iter().filter(&mut is_valid));
        lines.first().is_some_and(|line| is_valid(&line))
            && 2 * valid_lines.len() > lines.len()
            && (valid_lines.iter().any(has_pair)
                || valid_lines.iter().any(|line| has_expected_key(line, expected)))
    })?;
    // Cells such as `user:5` may have colons too, so the option decides, or else the first file.
    let lacks_expected_keys =
        !expected.columns.is_empty() && !lines.iter().any(|line| has_expected_key(line, expected));
    if expected.format.separator.is_some() || syntax == RecordSyntax::Slots && lacks_expected_keys {
        return None;
    }
    let RecordSyntax::Libsvm { .. } = syntax else { return Some(syntax) };
    let entry_count = match expected.columns {
        [] => Some(split_line(lines[0], syntax).1.filter(|word| parse_query_id(word).is_none()).count()),
        columns => columns.iter().filter_map(|name| parse_field_number(name)).max(),
    };
    let entry_count = entry_count.filter(|count| (1..=MAX_POSITION_COUNT).contains(count));
    Some(RecordSyntax::Libsvm { entry_count })
}

fn has_expected_key(line: &str, expected: ExpectedInput) -> bool {
    let mut pairs = line.split_ascii_whitespace().filter_map(|word| word.split_once(':'));
    pairs.any(|(name, _)| names::find_index(expected.columns, name).is_some())
}

/// Whether `line` is more likely a row of a table with times, addresses or `::` in it.
fn is_delimited(line: &str) -> bool {
    let first_word = line.split_ascii_whitespace().next().unwrap_or_default();
    first_word.contains([',', ';', '|']) || first_word.contains("::")
}

/// Returns the label, if the line starts with a word without a colon, and the other words.
fn split_line(line: &str, syntax: RecordSyntax) -> (Option<&str>, impl Iterator<Item = &str>) {
    let line = if syntax.has_numbered_fields() { line.split('#').next().unwrap_or(line) } else { line };
    let mut words = line.split_ascii_whitespace().peekable();
    (words.next_if(|word| !word.contains(':')), words)
}

fn parse_query_id(word: &str) -> Option<&str> {
    word.strip_prefix(QUERY_KEY)?.strip_prefix(':')
}

/// Splits `index:rest`.
fn split_index(word: &str) -> Option<(&str, &str)> {
    let (index, rest) = word.split_at(word.bytes().take_while(u8::is_ascii_digit).count());
    rest.strip_prefix(':').filter(|_| !index.is_empty()).map(|rest| (index, rest))
}

/// Splits `index:value`.
fn split_entry(word: &str) -> Option<(&str, &str)> {
    split_index(word).filter(|(_, value)| fast_float2::parse::<f64, _>(value).is_ok())
}

pub(super) fn parse_line(line: &str, syntax: RecordSyntax, record: &mut Record) -> Result<(), String> {
    let (label, words) = split_line(line, syntax);
    if let Some(label) = label {
        record.push_entry(&[LABEL_KEY], label, false);
    }
    let (mut position, mut position_buffer) = (0usize, core::fmt::NumBuffer::new());
    for word in words {
        let describe_mismatch =
            |pattern| format!("expected {pattern}, found {}", cells::format_cell(word.as_bytes()));
        let (key, (index, value), is_in_list) = match syntax {
            RecordSyntax::Libffm => {
                let entry = split_index(word).and_then(|(field, rest)| Some((field, split_entry(rest)?)));
                let (field, entry) = entry.ok_or_else(|| describe_mismatch("field:index:value"))?;
                ([FIELD_PREFIX, field], entry, false)
            }
            RecordSyntax::Libsvm { .. } if let Some(query_id) = parse_query_id(word) => {
                record.push_entry(&[QUERY_KEY], query_id, false);
                continue;
            }
            RecordSyntax::Libsvm { entry_count } => {
                let entry = split_entry(word).ok_or_else(|| describe_mismatch("index:value"))?;
                position += 1;
                match entry_count {
                    Some(_) => ([FIELD_PREFIX, position.format_into(&mut position_buffer)], entry, false),
                    None => ([LIST_KEY, ""], entry, true),
                }
            }
            RecordSyntax::Slots | RecordSyntax::Json => {
                let is_name = |name: &str| !name.is_empty() && !name.contains([',', ';', '|', '"']);
                let pair =
                    word.split_once(':').filter(|(name, value)| is_name(name) && !value.starts_with("//"));
                let (name, value) = pair.ok_or_else(|| describe_mismatch("name:value"))?;
                record.push_entry(&[name], value, false);
                continue;
            }
        };
        record.push_entry(&key, index, is_in_list);
        record.push_entry(&[key[0], key[1], VALUE_SUFFIX], value, is_in_list);
    }
    match syntax {
        RecordSyntax::Libsvm { entry_count: Some(count) } if count != position => Err(format!(
            "expected {count} entries, as on every line of the first training file, found {position}"
        )),
        _ => Ok(()),
    }
}
