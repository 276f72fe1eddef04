//! Decides whether a table's first line is a header, and names its columns.

use anyhow::{Result, bail, ensure};
use csv::ByteRecord;
use ferrofm_core::error::ErrorKind;

use super::cells::{self, is_label_or_number};
use super::layout::ExpectedInput;
use super::names::{self, CRITEO_NUMERIC_COUNT};

/// What Spark, DuckDB and Polars put before a column's number in a table without names, with the first number.
const POSITIONAL_PREFIXES: [(&str, usize); 6] =
    [("", 0), ("_c", 0), ("_", 1), ("column", 0), ("column_", 0), ("column_", 1)];

/// A table's header, if it has one, and its first rows.
pub(super) struct TableSample {
    pub header: Option<Vec<String>>,
    pub rows: Vec<Vec<Vec<u8>>>,
}

/// Whether `header` is one that a library generates for a table without one, such as `0,1,2` or `_c0,_c1,_c2`.
pub(super) fn is_positional(header: &[String]) -> bool {
    POSITIONAL_PREFIXES.iter().any(|&(prefix, first_number)| {
        let numbers = header.iter().map(|name| name.strip_prefix(prefix)?.parse::<usize>().ok());
        numbers.eq((first_number..).take(header.len()).map(Some))
    })
}

/// Whether the cells of `first_line` are names. `rows` are the lines after it.
pub(super) fn is_header(first_line: &[String], rows: &[ByteRecord], expected: ExpectedInput) -> bool {
    let given_names = &expected.format.column_names;
    let has_number = first_line.iter().any(|cell| is_label_or_number(cell.as_bytes()));
    // Whether `predicate` holds for most cells below a cell of the first line for which it does not.
    let has_contrast = |predicate: &dyn Fn(&[u8]) -> bool| {
        first_line.iter().map(String::as_bytes).enumerate().any(|(index, first_cell)| {
            let column = rows.iter().filter_map(|row| row.get(index));
            !cells::is_missing(first_cell)
                && !predicate(first_cell)
                && 2 * column.filter(|cell| predicate(cell)).count() > rows.len()
        })
    };
    // A short row of integers may be `0,1,2` by chance.
    let is_generated = is_positional(first_line)
        && (!has_number
            || first_line.len() > 3
            || has_contrast(&|cell| !cells::is_plain_integer(cell) && !cells::is_missing(cell)));
    is_generated
        || is_mostly_known(first_line, expected.columns)
        || match given_names.is_empty() {
            true => !has_number || names::find_index(first_line, expected.label).is_some(),
            false => {
                is_mostly_known(first_line, given_names) || !has_number && has_contrast(&is_label_or_number)
            }
        }
}

fn is_mostly_known(header: &[String], known_names: &[String]) -> bool {
    2 * header.iter().filter(|name| names::find_index(known_names, name).is_some()).count() > header.len()
}

impl TableSample {
    /// The columns' names. A table without a header has the given names, or is Criteo's, or has the expected
    /// columns, or else gets the names `column1`, `column2` and so on.
    pub fn name_columns(&self, column_count: usize, expected: ExpectedInput) -> Result<Vec<String>> {
        let (given_names, is_first_file) = (&expected.format.column_names, expected.columns.is_empty());
        if let Some(header) = &self.header {
            // Naming a generated name as the label asks for the generated names.
            let is_requested = is_first_file && names::find_index(header, expected.label).is_some();
            if !is_positional(header) || is_requested {
                ensure!(
                    given_names.is_empty() || !is_first_file || is_mostly_known(header, given_names),
                    ErrorKind::Usage.make_error(format!(
                        "option `names` is for a table without names, and this one has its own: {}",
                        names::format_names(header)
                    ))
                );
                return Ok(header.clone());
            }
        }
        // A delimiter at the end of each line adds an empty column.
        let has_empty_last_column =
            !self.rows.is_empty() && self.rows.iter().all(|row| row[column_count - 1].is_empty());
        let fit_names = |names: &[String]| {
            let features = names.iter().filter(|name| !names::is_same_name(name, expected.label)).cloned();
            match column_count {
                _ if column_count == names.len() => Some(names.to_vec()),
                _ if column_count == features.clone().count() => Some(features.collect()),
                _ if column_count == names.len() + 1 && !names.is_empty() && has_empty_last_column => {
                    Some([names, &[String::new()]].concat())
                }
                _ => None,
            }
        };
        if !given_names.is_empty() {
            let Some(names) = fit_names(given_names) else {
                bail!("it has {column_count} columns, and option `names` has {}", given_names.len())
            };
            return Ok(names);
        }
        // Criteo's table has 13 numeric and 26 categorical columns, after a label or not.
        let list_criteo_features =
            || names::list_criteo_numeric_names().chain(names::list_criteo_categorical_names());
        let list_criteo_columns = || std::iter::once("label".to_owned()).chain(list_criteo_features());
        Ok(match column_count {
            39 if self.is_criteo_from(0) => list_criteo_features().collect(),
            40 if self.is_criteo_from(1) => list_criteo_columns().collect(),
            41 if has_empty_last_column && self.is_criteo_from(1) => {
                list_criteo_columns().chain([String::new()]).collect()
            }
            _ => fit_names(expected.columns)
                .unwrap_or_else(|| (1..=column_count).map(|number| format!("column{number}")).collect()),
        })
    }

    /// Whether the columns from `first_index` on look like Criteo's features.
    fn is_criteo_from(&self, first_index: usize) -> bool {
        let is_criteo_row = |row: &&Vec<Vec<u8>>| {
            let (numbers, tokens) = row[first_index..].split_at(CRITEO_NUMERIC_COUNT);
            let is_token = |cell: &[u8]| cell.len() <= 8 && cell.iter().all(u8::is_ascii_hexdigit);
            numbers
                .iter()
                .all(|cell| cells::is_missing(cells::trim_cell(cell)) || cell.iter().any(u8::is_ascii_digit))
                && tokens.iter().all(|cell| {
                    cells::parse_category(cell).is_ok_and(|cell| cells::is_missing(&cell) || is_token(&cell))
                })
        };
        let has_letter = |row: &Vec<Vec<u8>>| {
            row[first_index + CRITEO_NUMERIC_COUNT..].concat().iter().any(u8::is_ascii_alphabetic)
        };
        2 * self.rows.iter().filter(is_criteo_row).count() >= self.rows.len()
            && self.rows.iter().any(has_letter)
    }
}
