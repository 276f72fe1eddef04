//! Recognises lists, vectors and times in a column's sample, and finds how they are written.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use anyhow::{Result, bail};

use super::sample::ColumnSample;
use crate::format::schema::DateFormat;
use crate::input::cells;
use crate::input::file::InputFile;
use crate::input::list_text::{SEPARATORS, split_list};
use crate::input::time::{AMBIGUOUS_DATE_PROBLEM, MICROSECONDS_PER_SECOND, parse_instant};

/// The Unix seconds of September 2001, from which they have ten digits, and of 2040. Other numbers are not
/// inferred to be times.
const UNIX_SECONDS_RANGE: std::ops::Range<i64> = 1_000_000_000..2_208_988_800;
const DATE_ORDERS: [DateFormat; 2] = [DateFormat::DayFirst, DateFormat::MonthFirst];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CompositeRole {
    List,
    Vector,
    Time,
}

/// Whether all but a tenth of `items` satisfy `predicate`, and there are some. The others' rows are later
/// reported as malformed.
pub(super) fn is_mostly<T>(items: &[T], predicate: impl Fn(&T) -> bool) -> bool {
    !items.is_empty() && items.iter().filter(|item| !predicate(item)).nth(items.len() / 10).is_none()
}

/// Whether `cell` is like `3,5`, `1 200`, `1,234.50`, `12%`, `$5` or `(7)`, and not an address, a version or
/// a list.
pub(super) fn is_formatted_number(cell: &[u8]) -> bool {
    let text = String::from_utf8_lossy(cell);
    let digits = text.trim_matches(|c: char| "$€£%()+-− \u{a0}".contains(c));
    let groups: Vec<_> = digits.split([',', '.', ' ', '\'', '\u{a0}', '\u{202f}']).collect();
    groups.iter().all(|group| !group.is_empty() && group.bytes().all(|byte| byte.is_ascii_digit()))
        && groups.iter().skip(1).rev().skip(1).all(|group| group.len() == 3)
}

pub(super) fn infer_composite_role(name: &str, sample: &ColumnSample) -> Option<CompositeRole> {
    if is_time(name, &Vec::from_iter(sample.values.iter())) {
        return Some(CompositeRole::Time);
    }
    let (cells, separator) = (list_complete_cells(sample), find_separator(sample));
    let is_bracketed = is_mostly(&cells, |cell| is_bracketed_list(cell));
    // `3,5` and `1,234,567` are numbers, unless more than one cell in a hundred shows that the column has lists.
    let is_number = |cell: &[u8]| is_formatted_number(cell) || cells::parse_number(cell, true).is_ok();
    let has_separator =
        separator.is_some() && cells.iter().filter(|cell| !is_number(cell)).count() > cells.len() / 100;
    if !(sample.has_list_type || is_bracketed || has_separator) {
        return None;
    }
    let lists = split_cells(&cells, separator);
    let is_list = match separator {
        _ if sample.has_list_type => true,
        // `[deleted]` is a word.
        None => lists.iter().any(|list| list.len() != 1),
        Some(' ') => false,
        Some(separator) => has_interchangeable_entries(&lists, separator),
    };
    if is_vector(&lists) { Some(CompositeRole::Vector) } else { is_list.then_some(CompositeRole::List) }
}

/// False for nested lists, and for text such as `[new] shoes [red]`.
fn is_bracketed_list(cell: &[u8]) -> bool {
    let [b'[', content @ .., b']'] = cell else { return false };
    (matches!(content, [b'"' | b'\'', ..]) || !content.contains(&b']'))
        && split_list(cell, None, |_| ()).is_ok()
}

fn list_complete_cells(sample: &ColumnSample) -> Vec<&[u8]> {
    sample.values.iter().take(sample.complete_count).collect()
}

type Entries = Vec<Vec<u8>>;

/// Leaves out the malformed cells.
fn split_cells(cells: &[&[u8]], separator: Option<char>) -> Vec<Entries> {
    let split_cell = |cell: &&[u8]| {
        let mut entries = Vec::new();
        split_list(cell, separator, |entry| entries.push(entry.to_vec())).ok().map(|()| entries)
    };
    cells.iter().filter_map(split_cell).collect()
}

/// The character between the entries, unless the cells have brackets or one entry each.
pub(super) fn find_separator(sample: &ColumnSample) -> Option<char> {
    let cells = list_complete_cells(sample);
    let has_brackets = |cell: &&[u8]| matches!(cell, [b'[', .., b']'] | [b'(', .., b')'] | [b'{', .., b'}']);
    if is_mostly(&cells, has_brackets) {
        return None;
    }
    let count_cells_with = |separator: u8| cells.iter().filter(|cell| cell.contains(&separator)).count();
    let counts = SEPARATORS.map(count_cells_with);
    let min_count = (counts.into_iter().max()? / 4).max(1);
    let separator = SEPARATORS.into_iter().zip(counts).find(|&(_, count)| count >= min_count);
    separator.map(|(separator, _)| separator).or((count_cells_with(b' ') > 0).then_some(b' ')).map(char::from)
}

/// Whether text that contains `separator` is a list. The parts of `Portland, OR` or `Home|Kitchen` each keep their
/// position, and those of a sentence do not recur. The entries of a list recur in different positions.
fn has_interchangeable_entries(lists: &[Entries], separator: char) -> bool {
    let has_enough_separators = lists.iter().filter(|list| list.len() > 1).count() > lists.len() / 50;
    let has_one_length = lists.iter().all(|list| list.len() == lists[0].len());
    // A pair such as `JFK|LAX` is ordered.
    if !has_enough_separators || has_one_length && lists[0].len() == 2 {
        return false;
    }
    let distinct_lists = HashSet::<&Entries>::from_iter(lists);
    let iter_entries = || distinct_lists.iter().filter(|list| list.len() > 1).flat_map(|list| list.iter());
    // For each entry, one of its indices, and whether it has another.
    let mut positions = HashMap::new();
    for (index, entry) in distinct_lists.iter().flat_map(|list| list.iter().enumerate()) {
        let (known_index, has_other_index) = positions.entry(entry).or_insert((index, false));
        *has_other_index |= *known_index != index;
    }
    // The ids of a large catalogue need not recur within the sample.
    let is_id = |entry: &Vec<u8>| {
        entry.iter().any(u8::is_ascii_digit)
            && entry.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte))
    };
    let are_distinct_ids = !has_one_length
        && (separator != ',' || lists.iter().any(|list| list.len() > 3))
        && 2 * positions.len() > iter_entries().count()
        && iter_entries().all(is_id);
    are_distinct_ids
        || 2 * iter_entries().filter(|entry| positions[entry].1).count() >= iter_entries().count()
}

/// Whether the lists that are not empty hold equally many numbers, at least two, and some with a fraction.
fn is_vector(lists: &[Entries]) -> bool {
    let lists = Vec::from_iter(lists.iter().filter(|list| !list.is_empty()));
    let len = find_commonest_len(lists.iter().copied());
    let parse_entry = |entry: &Vec<u8>| cells::parse_number(entry, false);
    len > 1
        && is_mostly(&lists, |list| list.len() == len && list.iter().all(|entry| parse_entry(entry).is_ok()))
        && lists
            .iter()
            .copied()
            .flatten()
            .any(|entry| parse_entry(entry).is_ok_and(|x| x.fract().abs() > 0.0))
}

/// 0 if every list is empty.
fn find_commonest_len<'a>(lists: impl Iterator<Item = &'a Entries>) -> usize {
    let mut lengths = Vec::from_iter(lists.map(Vec::len).filter(|&len| len > 0));
    lengths.sort_unstable();
    lengths.chunk_by(usize::eq).max_by_key(|run| run.len()).map_or(0, |run| run[0])
}

/// 0 if the sample has no numbers.
pub(super) fn find_vector_len(sample: &ColumnSample) -> usize {
    find_commonest_len(split_cells(&list_complete_cells(sample), find_separator(sample)).iter())
}

fn is_time(name: &str, cells: &[&[u8]]) -> bool {
    let parse_cell =
        |cell: &[u8]| DATE_ORDERS.into_iter().find_map(|order| parse_instant(cell, Some(order)).ok());
    if !is_mostly(cells, |cell| parse_cell(cell).is_some()) {
        return false;
    }
    let instants = Vec::from_iter(cells.iter().filter_map(|cell| parse_cell(cell).flatten()));
    let seconds = Vec::from_iter(instants.iter().map(|instant| instant.div_euclid(MICROSECONDS_PER_SECOND)));
    let is_number = |cell: &&[u8]| cells::parse_number(cell, false).is_ok();
    // A date without a time of day is a category, such as a release date.
    if seconds.iter().all(|second| second % 86_400 == 0) {
        return false;
    }
    if !cells.iter().all(is_number) {
        return !is_mostly(cells, is_number);
    }
    // Ten digits may also be an id or a telephone number, so the name or the order must indicate a time.
    let lower_name = name.to_lowercase();
    let mut words = lower_name.split(|c: char| !c.is_alphabetic());
    let has_time_name = words.any(|word| {
        ["at", "ts", "epoch", "when", "created", "date"].contains(&word) || word.contains("time")
    }) || name.ends_with("At");
    let is_row_number = seconds.is_sorted_by(|a, b| a + 1 == *b);
    let is_ordered =
        seconds.len() >= 100 && seconds.is_sorted() && !is_row_number && !lower_name.ends_with("id");
    is_mostly(&seconds, |second| UNIX_SECONDS_RANGE.contains(second)) && (has_time_name || is_ordered)
}

/// The format of the column at `column_index`, if its cells need one. For dates such as `03/04/2024`, the first that
/// has only one reading decides, and the file is read on to find it.
pub(super) fn find_date_format(
    input: &InputFile,
    column_index: usize,
    sample: &ColumnSample,
    label_index: usize,
    decimal_comma: bool,
) -> Result<Option<DateFormat>> {
    let is_date_in = |format, cell: &[u8]| cell.len() >= 8 && parse_instant(cell, Some(format)).is_ok();
    for format in [DateFormat::Digits, DateFormat::ShortYearDigits] {
        let is_date = |cell: &&[u8]| cell.iter().all(u8::is_ascii_digit) && is_date_in(format, cell);
        if is_mostly(&Vec::from_iter(sample.values.iter()), is_date) {
            return Ok(Some(format));
        }
    }
    let needs_order = |cell: &&[u8]| parse_instant(cell, None) == Err(AMBIGUOUS_DATE_PROBLEM);
    let Some(ambiguous_cell) = sample.values.iter().find(needs_order) else { return Ok(None) };
    let find_only_order =
        |cell: &[u8]| match DATE_ORDERS.map(|order| parse_instant(cell, Some(order)).is_ok()) {
            [true, false] => Some(DateFormat::DayFirst),
            [false, true] => Some(DateFormat::MonthFirst),
            _ => None,
        };
    let mut order = sample.values.iter().find_map(find_only_order);
    if order.is_none() {
        input.visit_blocks(&[column_index], label_index, decimal_comma, |columns| {
            order = columns[0].strings.iter().find_map(find_only_order);
            if order.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
    }
    if order.is_none() {
        let (file, name, cell) =
            (&input.file, &input.names[column_index], cells::format_cell(ambiguous_cell));
        bail!("{file}: in column {name}, {cell} {AMBIGUOUS_DATE_PROBLEM}");
    }
    Ok(order)
}
