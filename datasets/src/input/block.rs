//! A block of up to 65,535 parsed rows, with each column dictionary-encoded.

use std::borrow::Cow;

use arrow_array::ArrayRef;
use arrow_schema::FieldRef;
use xxhash_rust::xxh3::xxh3_64;

use super::lists::ParsedLists;
use super::thousands::PointUsage;
use super::{cells, time};
use crate::dictionary::{ColumnKeys, StringPool};
use crate::dictionary_encoder::DictionaryEncoder;
use crate::format::column::Column;
use crate::format::input_format::InputFormat;
use crate::format::schema::{ColumnRole, LogicalType, MISSING_LABEL};

#[derive(Default)]
pub(crate) struct BlockColumn {
    /// For each row, an index into `strings`, `cells` or `lists`.
    pub codes: Vec<u16>,
    /// The dictionary of a text column. Two entries may be equal, and an entry may be unused.
    pub strings: StringPool,
    /// The dictionary of a label, weight or numeric column, encoded as a dataset stores it.
    pub cells: Vec<u32>,
    /// The dictionary of a column of lists or vectors. Once it is parsed, `strings` has the lists' entry strings.
    pub(super) lists: Option<ParsedLists>,
    /// Set for a numeric column of a text file.
    pub point_usage: PointUsage,
    /// Set for a Parquet column without a role: its field as the file's writer declared it, and its values.
    pub typed_values: Option<(FieldRef, ArrayRef)>,
}

impl BlockColumn {
    /// A column in which each of `row_count` rows has one of `lists`, in order.
    pub(super) fn from_lists(lists: ParsedLists, row_count: usize) -> Self {
        Self { codes: (0..row_count as u16).collect(), lists: Some(lists), ..Self::default() }
    }

    pub fn get_text(&self, row: usize) -> &[u8] {
        self.strings.get(self.codes[row].into())
    }

    /// Sets every row to `text`.
    pub(super) fn fill_with_text(&mut self, text: &[u8]) {
        self.codes.fill(0);
        self.strings = StringPool::default();
        self.strings.push(text);
        (self.typed_values, self.lists) = (None, None);
    }

    pub(super) fn normalize_strings(&mut self, logical_type: LogicalType) {
        self.map_strings(|text| logical_type.normalize_text(text));
    }

    pub(super) fn map_strings(&mut self, map_text: impl Fn(&[u8]) -> Cow<[u8]>) {
        let raw_strings = std::mem::take(&mut self.strings);
        raw_strings.iter().for_each(|text| self.strings.push(&map_text(text)));
    }

    /// For each row, the entry of `table` at the row's code.
    pub fn gather_values<'a>(&'a self, table: &'a [u32]) -> impl Iterator<Item = u32> + 'a {
        self.codes.iter().map(|&code| table[usize::from(code)])
    }

    /// For a column of lists, each row's entries as indices into `strings`.
    pub fn gather_lists(&self) -> Option<Column> {
        let (lists, mut gathered) = (&self.lists.as_ref()?.lists, Column::from_list_lengths(&[]));
        gathered.cells.reserve(lists.cells.len());
        gathered.append_rows(lists, self.codes.iter().map(|&code| code.into()));
        Some(gathered)
    }

    /// Returns the code and the problem of each invalid list or vector, by increasing code.
    fn parse_lists(&mut self, role: ColumnRole, decimal_comma: bool) -> Vec<(usize, String)> {
        let lists =
            self.lists.get_or_insert_with(|| ParsedLists::from_text(&self.strings, role, decimal_comma));
        self.strings = std::mem::take(&mut lists.entry_strings);
        std::mem::take(&mut lists.problems)
    }

    /// The numbers at `index` of a column of vectors.
    fn extract_elements(&self, index: usize) -> Self {
        let vectors = self.lists.iter().flat_map(|parsed| parsed.lists.iter_rows());
        let cells = vectors.map(|vector| vector.get(index).copied().unwrap_or(f32::NAN.to_bits())).collect();
        Self { codes: self.codes.clone(), cells, ..Self::default() }
    }
}

/// A thread's buffers for the columns of a block.
#[derive(Default)]
pub(super) struct BlockBuilder {
    pub columns: Vec<ColumnKeys>,
    encoder: DictionaryEncoder,
}

impl BlockBuilder {
    pub fn finish_column(&mut self, column_index: usize) -> BlockColumn {
        let (codes, strings) = self.columns[column_index].finish_column(&mut self.encoder);
        BlockColumn { codes, strings, ..BlockColumn::default() }
    }
}

pub(super) struct BadRow {
    pub line_number: u64,
    /// The index in the file of the invalid cell's column, or `None` if the row itself is malformed.
    pub column_index: Option<usize>,
    pub problem: String,
}

#[derive(Default)]
pub(crate) struct RowBlock {
    pub columns: Vec<BlockColumn>,
    /// Each row's line in a text file, or its number in a Parquet file.
    pub(super) line_numbers: Vec<u64>,
    pub(super) first_bad_row: Option<BadRow>,
    pub skipped_row_count: u64,
    /// The label columns in which a negative was written as -1, and those in which it was 0, as a bit for each.
    pub seen_negative_labels: [u64; 2],
}

impl RowBlock {
    pub fn count_rows(&self) -> usize {
        self.line_numbers.len()
    }

    /// Replaces each column of vectors with a numeric column for each of its elements.
    pub fn expand_vectors(&mut self, requested_columns: &[(usize, Option<ColumnRole>)]) {
        for (column, (_, role)) in std::mem::take(&mut self.columns).into_iter().zip(requested_columns) {
            match role {
                Some(ColumnRole::Vector { len, .. }) => {
                    self.columns.extend((0..*len).map(|index| column.extract_elements(index)))
                }
                _ => self.columns.push(column),
            }
        }
    }

    pub(super) fn reject_row(&mut self, row: BadRow) {
        self.skipped_row_count += 1;
        if self.first_bad_row.as_ref().is_none_or(|first| row.line_number < first.line_number) {
            self.first_bad_row = Some(row);
        }
    }

    /// Parses each column as its role requires, and drops the rows that have an invalid cell. A column
    /// without a role is left unchanged.
    pub(super) fn parse_cells(
        &mut self,
        requested_columns: &[(usize, Option<ColumnRole>)],
        decimal_comma: bool,
        format: &InputFormat,
    ) {
        let mut is_dropped = vec![false; self.count_rows()];
        for (index, &(column_index, role)) in requested_columns.iter().enumerate() {
            let Some(role) = role else { continue };
            let mut column = std::mem::take(&mut self.columns[index]);
            let problems = match role {
                ColumnRole::List { .. } | ColumnRole::Vector { .. } => {
                    column.parse_lists(role, decimal_comma)
                }
                _ => self.parse_column(&mut column, index, role, decimal_comma, format),
            };
            let codes_to_check = if problems.is_empty() { &[] } else { &column.codes[..] };
            for (row, &code) in codes_to_check.iter().enumerate() {
                if let Ok(problem_index) =
                    problems.binary_search_by_key(&usize::from(code), |(code, _)| *code)
                    && !std::mem::replace(&mut is_dropped[row], true)
                {
                    self.reject_row(BadRow {
                        line_number: self.line_numbers[row],
                        column_index: Some(column_index),
                        problem: problems[problem_index].1.clone(),
                    });
                }
            }
            self.columns[index] = column;
        }
        if is_dropped.contains(&true) {
            drop_rows(&mut self.line_numbers, &is_dropped);
            self.columns.iter_mut().for_each(|column| drop_rows(&mut column.codes, &is_dropped));
        }
    }

    /// Parses the requested column at `index`. Returns the code and the problem of each invalid entry, by
    /// increasing code.
    fn parse_column(
        &mut self,
        column: &mut BlockColumn,
        index: usize,
        role: ColumnRole,
        decimal_comma: bool,
        format: &InputFormat,
    ) -> Vec<(usize, String)> {
        let (raw_strings, mut problems) = (std::mem::take(&mut column.strings), Vec::new());
        column.strings.keys.reserve(if role == ColumnRole::Categorical { raw_strings.len() } else { 0 });
        for code in 0..raw_strings.len() {
            let mut record_problem = |problem| {
                problems.push((code, format!("{} {problem}", cells::format_cell(raw_strings.get(code)))))
            };
            let cell = match role {
                ColumnRole::Categorical if is_canonical_token(raw_strings.keys[code]) => {
                    column.strings.push_from(&raw_strings, code);
                    continue;
                }
                ColumnRole::Categorical => {
                    column.strings.push(
                        &cells::parse_category(raw_strings.get(code))
                            .map_err(&mut record_problem)
                            .unwrap_or_default(),
                    );
                    continue;
                }
                ColumnRole::TimePart(part, date_format) => {
                    let instant = time::parse_instant(raw_strings.get(code), date_format);
                    let instant = instant.map_err(record_problem).unwrap_or_default();
                    let seconds = instant.map(|instant| instant.div_euclid(time::MICROSECONDS_PER_SECOND));
                    column.strings.push(
                        seconds.map_or_default(|seconds| part.compute_value(seconds).to_string()).as_bytes(),
                    );
                    continue;
                }
                ColumnRole::Instant(date_format) => {
                    let instant = time::parse_instant(raw_strings.get(code), date_format);
                    column
                        .cells
                        .extend(time::encode_sort_key(instant.map_err(record_problem).unwrap_or_default()));
                    continue;
                }
                ColumnRole::Group => {
                    cells::parse_category(raw_strings.get(code)).map(|name| xxh3_64(&name) as u32)
                }
                ColumnRole::List { .. } | ColumnRole::Vector { .. } => unreachable!("see `parse_lists`"),
                ColumnRole::Numeric => {
                    cells::parse_number(raw_strings.get(code), decimal_comma).map(f32::to_bits)
                }
                ColumnRole::Weight => {
                    cells::parse_weight(raw_strings.get(code), decimal_comma).map(f32::to_bits)
                }
                ColumnRole::OptionalLabel if cells::is_missing(cells::trim_cell(raw_strings.get(code))) => {
                    Ok(MISSING_LABEL)
                }
                ColumnRole::Label | ColumnRole::OptionalLabel => {
                    format.parse_label(raw_strings.get(code), decimal_comma).map(|label| {
                        self.seen_negative_labels[0] |= u64::from(label == -1).rotate_left(index as u32);
                        self.seen_negative_labels[1] |= u64::from(label == 0).rotate_left(index as u32);
                        u32::from(label == 1)
                    })
                }
            };
            column.cells.push(cell.map_err(record_problem).unwrap_or_default());
        }
        problems
    }
}

/// Whether the [`StringPool`] key `key` is a string that [`cells::parse_category`] returns unchanged.
///
/// This fast path tests all 8 bytes at once, and may return `false` for such a string. It requires every byte
/// to be ASCII from `0` up, which excludes whitespace, `.` and `-`, and with them padding, fractions and
/// dates. It excludes words such as `NULL` and `False` by requiring at least 6 bytes, or a digit at the end.
fn is_canonical_token(key: u64) -> bool {
    /// The top bit of each byte. It is clear in ASCII, and set in the top byte of a long string's key.
    const HIGH_BITS: u64 = u64::from_le_bytes([0x80; 8]);
    /// Adding this sets the top bit of exactly those ASCII bytes that are `0` or above, with no carry between
    /// bytes.
    const DIGIT_ZERO_BIAS: u64 = u64::from_le_bytes([0x80 - b'0'; 8]);
    /// One more than the length of `False`, the longest word that has another spelling.
    const MIN_WORD_LEN: u32 = 6;

    // The key is little-endian, so its unused bytes are the high ones. For the empty string, `% 8` keeps the
    // shifts in range, and `has_no_low_byte` is false.
    let padding_len = key.leading_zeros() / 8 % 8;
    let padding_bits = 8 * padding_len;
    let last_byte = (key << padding_bits).to_be_bytes()[0];
    let is_ascii = key & HIGH_BITS == 0;
    let has_no_low_byte = key.wrapping_add(DIGIT_ZERO_BIAS) & HIGH_BITS == HIGH_BITS >> padding_bits;
    is_ascii && has_no_low_byte && (8 - padding_len >= MIN_WORD_LEN || last_byte.is_ascii_digit())
}

fn drop_rows<T>(rows: &mut Vec<T>, is_dropped: &[bool]) {
    let mut is_dropped = is_dropped.iter();
    rows.retain(|_| is_dropped.next() == Some(&false));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn canonical_token_is_unchanged_by_parse_category() {
        let suffixes = ["", "0", "7", ".0", " ", "\t1", "é", "abcd"];
        let words = ["", "588", "u1", "NULL", "False", "TRUE", "<NA>", "\\N", "N/A", " a", "68fd"];
        let mut strings = StringPool::default();
        words.iter().for_each(|word| {
            suffixes.iter().for_each(|suffix| strings.push(format!("{word}{suffix}").as_bytes()))
        });
        let tokens = Vec::from_iter(
            (0..strings.len())
                .filter(|&index| is_canonical_token(strings.keys[index]))
                .map(|index| strings.get(index)),
        );
        tokens.iter().for_each(|&text| assert_eq!(cells::parse_category(text), Ok(text.into())));
        assert!(["588", "u1", "68fdabcd"].iter().all(|text| tokens.contains(&text.as_bytes())));
    }
}
