//! Parses a block's lists or vectors, from text or from a Parquet list column.

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Int64Type};
use arrow_array::{Array, ArrayRef, ListArray};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::DataType;
use foldhash::HashMap;

use super::cells;
use super::limits::MAX_LIST_LEN;
use super::list_text::split_list;
use crate::dictionary::{Dictionary, StringPool};
use crate::format::column::Column;
use crate::format::schema::ColumnRole;

/// A list or a vector for each code of a block's column.
#[derive(Default)]
pub(crate) struct ParsedLists {
    /// A list's entries are indices into `entry_strings`. A vector's are the bits of its numbers, or none if it is
    /// missing.
    pub lists: Column,
    pub entry_strings: StringPool,
    /// The code of each invalid list and its problem, by increasing code.
    pub problems: Vec<(usize, String)>,
}

impl ParsedLists {
    /// Parses `raw_strings` for a `role` that is a list or a vector.
    pub fn from_text(raw_strings: &StringPool, role: ColumnRole, decimal_comma: bool) -> Self {
        let (mut parsed, mut dictionary) = (Self::default(), Dictionary::default());
        for text in raw_strings.iter() {
            let (entries, mut entry_result) = (&mut parsed.lists.cells, Ok(()));
            let result = match role {
                ColumnRole::Vector { separator, .. } => {
                    split_list(text, separator, |entry| match cells::parse_number(entry, decimal_comma) {
                        Ok(number) => entries.push(number.to_bits()),
                        Err(_) => entry_result = Err("has an entry that is not a finite number"),
                    })
                }
                ColumnRole::List { separator } => split_list(text, separator, |entry| {
                    if !entry.is_empty() {
                        entries.push(dictionary.insert(entry));
                    }
                }),
                _ => Ok(()),
            };
            parsed.finish_list(role, result.and(entry_result), || cells::format_cell(text));
        }
        parsed.set_entry_strings(dictionary.strings());
        parsed
    }

    /// Returns a list for each row, or `None` unless both `array` and `role` are lists or vectors.
    pub fn from_array(array: &ArrayRef, role: Option<ColumnRole>) -> Result<Option<Self>> {
        let (Some(array), Some(role @ (ColumnRole::List { .. } | ColumnRole::Vector { .. }))) =
            (array.as_list_opt::<i32>(), role)
        else {
            return Ok(None);
        };
        let (values, mut parsed) = (array.values(), Self::default());
        let cast_values = |data_type| {
            cast_with_options(values, data_type, &CastOptions { safe: false, ..CastOptions::default() })
        };
        if let ColumnRole::Vector { .. } = role {
            let numbers = cast_values(&DataType::Float32)?;
            let numbers = numbers.as_primitive::<Float32Type>();
            parsed.append_lists(array, role, |index| {
                let number = Some(numbers.value(index)).filter(|x| numbers.is_valid(index) && !x.is_nan());
                Some(number.map_or(f32::NAN, |number| number.clamp(f32::MIN, f32::MAX) + 0.0).to_bits())
            });
            return Ok(Some(parsed));
        }

        let (mut dictionary, mut strings) = (Dictionary::default(), StringPool::default());
        let mut insert_text = |text: &[u8]| (!text.is_empty()).then(|| dictionary.insert(text));
        match values.data_type() {
            // Integers are de-duplicated first, so that each is formatted once.
            data_type if data_type.is_integer() && *data_type != DataType::UInt64 => {
                let integers = cast_values(&DataType::Int64)?;
                let integers = integers.as_primitive::<Int64Type>();
                // Each integer's code plus 1, or 0. Ids are usually small, and those index an array.
                let (mut small_codes, mut other_codes) = (vec![0; integers.len()], HashMap::default());
                parsed.append_lists(array, role, |index| {
                    let integer = integers.is_valid(index).then(|| integers.value(index))?;
                    let code = match small_codes.get_mut(integer as usize) {
                        Some(code) => code,
                        None => other_codes.entry(integer).or_insert(0),
                    };
                    if *code == 0 {
                        strings.push(integer.to_string().as_bytes());
                        *code = strings.len() as u32;
                    }
                    Some(*code - 1)
                });
            }
            data_type @ (DataType::Utf8 | DataType::Binary) => {
                let texts = cast_values(&DataType::Binary)?;
                let texts = texts.as_binary::<i32>();
                parsed.append_lists(array, role, |index| {
                    let text = texts.is_valid(index).then(|| texts.value(index))?;
                    match data_type {
                        DataType::Binary => insert_text(cells::format_binary(text).trim_ascii()),
                        _ => insert_text(text.trim_ascii()),
                    }
                });
                strings = dictionary.into_strings();
            }
            _ => {
                let formatter = ArrayFormatter::try_new(values, &FormatOptions::new())?;
                let (mut text, mut result) = (String::new(), Ok(()));
                parsed.append_lists(array, role, |index| {
                    text.clear();
                    _ = formatter.value(index).write(&mut text).map_err(|error| result = Err(error));
                    insert_text(if text == "NaN" { b"" } else { text.as_bytes() })
                });
                result?;
                strings = dictionary.into_strings();
            }
        }
        parsed.set_entry_strings(&strings);
        Ok(Some(parsed))
    }

    /// `encode_entry` takes an index into the values of `array`, and returns `None` to leave that entry out.
    fn append_lists(
        &mut self,
        array: &ListArray,
        role: ColumnRole,
        mut encode_entry: impl FnMut(usize) -> Option<u32>,
    ) {
        self.lists.cells.reserve(array.values().len());
        for (row, &[start, end]) in array.value_offsets().array_windows().enumerate() {
            if array.is_valid(row) {
                self.lists.cells.extend((start as usize..end as usize).filter_map(&mut encode_entry));
            }
            self.finish_list(role, Ok(()), || "the list".into());
        }
    }

    /// Ends the current list, and records the problem of `result` or of the list's length.
    #[inline]
    fn finish_list(&mut self, role: ColumnRole, result: Result<(), &str>, format_cell: impl Fn() -> String) {
        self.lists.finish_list();
        let code = self.lists.count_rows() - 1;
        let problem = match (result, role, self.lists.get_row(code).len()) {
            (Err(problem), ..) => problem.into(),
            (_, ColumnRole::Vector { len, .. }, actual) if actual != len && actual != 0 => {
                format!("has {actual} numbers, expected {len}")
            }
            (_, _, actual) if actual > MAX_LIST_LEN => {
                format!("has {actual} entries, and the limit is {MAX_LIST_LEN}")
            }
            _ => return,
        };
        self.problems.push((code, format!("{} {problem}", format_cell())));
    }

    /// Stores the canonical spelling of each of `raw_strings`.
    fn set_entry_strings(&mut self, raw_strings: &StringPool) {
        let mut entry_problems = Vec::new();
        for (entry, text) in (0u32..).zip(raw_strings.iter()) {
            let category =
                cells::parse_category(text).map_err(|problem| entry_problems.push((entry, problem)));
            self.entry_strings.push(&category.unwrap_or_default());
        }
        if entry_problems.is_empty() {
            return;
        }
        for (code, list) in self.lists.iter_rows().enumerate() {
            let find_problem = |entry| entry_problems.binary_search_by_key(entry, |(entry, _)| *entry).ok();
            if let Some((entry, problem)) =
                list.iter().find_map(find_problem).map(|index| entry_problems[index])
            {
                let text = cells::format_cell(raw_strings.get(entry as usize));
                self.problems.push((code, format!("the entry {text} {problem}")));
            }
        }
        self.problems.sort_by_key(|(code, _)| *code);
        self.problems.dedup_by_key(|(code, _)| *code);
    }
}
