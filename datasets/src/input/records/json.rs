//! Parses a line of JSON. A nested object's keys are joined with dots, and an array stays JSON text, which is one way
//! to write a list.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::record::{Record, iter_lines};
use crate::input::cells;
use crate::input::layout::TextHead;
use crate::input::limits::MAX_LINE_BYTES;

/// Each level is parsed once more, so this bounds the time for a line.
const MAX_DEPTH: usize = 16;
/// A key is repeated for every value below it, so this bounds the memory for a line.
const MAX_RECORD_BYTES: usize = 16 * MAX_LINE_BYTES;

/// Whether `head` starts with an object. Fails if it is JSON with other than one object on each line.
pub(super) fn is_json(head: TextHead) -> Result<bool> {
    let mut lines = iter_lines(head.text, head.newline).map(|(_, line)| line).peekable();
    let first_line = lines.peek().copied().unwrap_or_default();
    let tokens = Vec::from_iter(lines.flatten().copied().filter(|byte| !byte.is_ascii_whitespace()).take(3));
    let is_object = matches!(tokens[..], [b'{', b'"' | b'}', ..]);
    ensure!(
        tokens != br#"[{""# && !(is_object && first_line == b"{"),
        "it is JSON, but not one object on each line: save it as JSON lines, as `jq -c '.[]'` does with an array"
    );
    Ok(is_object)
}

pub(super) fn parse_line(line: &str, record: &mut Record) -> Result<(), String> {
    let parse_text = |text: &str, record: &mut Record| {
        ObjectVisitor { record, prefix: "", depth: 0, is_in_list: false }.parse_object(text)
    };
    let Err(error) = parse_text(line, record) else { return Ok(()) };
    record.clear_entries();
    parse_text(&replace_nan(line), record).map_err(|_| {
        format!(
            "invalid JSON in {}: {}",
            cells::format_cell(line.as_bytes()),
            error.to_string().replace("line 1 column", "byte")
        )
    })
}

/// Replaces the bare `NaN` that Python's `json` module writes with `null`.
fn replace_nan(line: &str) -> String {
    let (mut replaced, mut is_in_string) = (String::new(), false);
    for part in line.split_inclusive('"') {
        replaced += &if is_in_string { part.into() } else { part.replace("NaN", "null") };
        let backslash_count = part.trim_suffix('"').bytes().rev().take_while(|&byte| byte == b'\\').count();
        is_in_string ^= backslash_count % 2 == 0;
    }
    replaced
}

/// A string that is borrowed unless it has escapes.
#[derive(Deserialize)]
struct JsonString<'a>(#[serde(borrow)] Cow<'a, str>);

/// Adds an object's values to `record`.
struct ObjectVisitor<'a> {
    record: &'a mut Record,
    /// The keys of the enclosing objects, each followed by a dot.
    prefix: &'a str,
    depth: usize,
    /// Whether the object is in an array, so that each of its keys is a list.
    is_in_list: bool,
}

impl ObjectVisitor<'_> {
    fn parse_object(self, text: &str) -> serde_json::Result<()> {
        if self.depth > MAX_DEPTH {
            return Err(Error::custom(format!("objects are nested deeper than the limit of {MAX_DEPTH}")));
        }
        let mut deserializer = serde_json::Deserializer::from_str(text);
        deserializer.deserialize_map(self)?;
        deserializer.end()
    }

    /// `text` is the JSON of the value of `key`.
    fn add_value(&mut self, key: &str, text: &str) -> serde_json::Result<()> {
        let value: Cow<str> = match text.as_bytes() {
            b"null" => return Ok(()),
            [b'{', ..] => return self.add_objects(key, &[text], self.is_in_list),
            [b'[', rest @ ..] if rest.trim_ascii_start().starts_with(b"{") => {
                let elements: Vec<Option<&RawValue>> = serde_json::from_str(text)?;
                return self.add_objects(
                    key,
                    &Vec::from_iter(elements.into_iter().flatten().map(RawValue::get)),
                    true,
                );
            }
            // Writing it again leaves only the escapes that are needed, and none for letters such as ü.
            [b'[', ..] if text.contains('\\') => {
                serde_json::from_str::<serde_json::Value>(text)?.to_string().into()
            }
            [b'"', ..] if text.contains('\\') => serde_json::from_str::<String>(text)?.into(),
            [b'"', ..] => text[1..text.len() - 1].into(),
            _ => text.into(),
        };
        self.record.push_entry(&[self.prefix, key], &value, self.is_in_list);
        if self.record.count_bytes() > MAX_RECORD_BYTES {
            return Err(Error::custom(format!(
                "its dotted keys are longer than the limit of {} MiB",
                MAX_RECORD_BYTES >> 20
            )));
        }
        Ok(())
    }

    fn add_objects(&mut self, key: &str, objects: &[&str], is_in_list: bool) -> serde_json::Result<()> {
        let (prefix, depth) = (&[self.prefix, key, "."].concat(), self.depth + 1);
        objects.iter().try_for_each(|text| {
            ObjectVisitor { record: self.record, prefix, depth, is_in_list }.parse_object(text)
        })
    }
}

impl<'de> Visitor<'de> for ObjectVisitor<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<Map: MapAccess<'de>>(mut self, mut map: Map) -> Result<(), Map::Error> {
        while let Some((JsonString(key), value)) = map.next_entry::<_, &RawValue>()? {
            self.add_value(key.trim(), value.get()).map_err(Error::custom)?;
        }
        Ok(())
    }
}
