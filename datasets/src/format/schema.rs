//! The columns, splits and reserved ids of a dataset.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::repeat_n;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::input_format::InputFormat;

/// The id of a missing cell, in every field.
pub const MISSING_ID: u32 = 0;
/// The id that a field's out-of-vocabulary (OOV) values share. A dataset never stores it.
pub const OOV_ID: u32 = 1;
/// The id of a field's most frequent value, or of its lowest bucket.
pub const FIRST_ID: u32 = 2;
/// The cell of a missing label: -1 as an int32.
pub(crate) const MISSING_LABEL: u32 = u32::MAX;
/// The name of the stored column that holds the hash of each row's group.
const GROUP_COLUMN_NAME: &str = "_group";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DatasetSplit {
    Train,
    Valid,
    Test,
}

impl DatasetSplit {
    pub const ALL: [Self; 3] = [Self::Train, Self::Valid, Self::Test];
}

impl fmt::Display for DatasetSplit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["train", "valid", "test"][*self as usize])
    }
}

/// The columns' roles. Stored rows have the labels, any weight, any group, the numeric columns, the categorical
/// columns and then the histories. The features of each role are sorted by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    /// The main label.
    pub label: String,
    #[serde(default)]
    pub other_labels: Vec<String>,
    pub weight: Option<String>,
    /// The input column whose rows are ranked against each other. It may also be a feature.
    #[serde(default)]
    pub group: Option<String>,
    /// The stored columns of numbers: the input's own, then the elements of `vectors`.
    pub numeric: Vec<String>,
    /// The stored columns that have a vocabulary: the input's categories, the parts of `times`, then `lists`.
    pub categorical: Vec<String>,
    #[serde(default)]
    pub lists: Vec<String>,
    #[serde(default)]
    pub histories: Vec<HistoryColumn>,
    #[serde(default)]
    pub vectors: Vec<VectorColumn>,
    #[serde(default)]
    pub times: Vec<TimeColumn>,
    /// Every column of the first input, in order. A later file without a header gets these names.
    #[serde(rename = "source")]
    pub source_columns: Vec<String>,
    /// Whether `3,5` is a number.
    pub decimal_comma: bool,
    #[serde(default)]
    pub input_format: InputFormat,
    /// The categorical columns that the first input declared a type for.
    #[serde(default)]
    pub logical_types: BTreeMap<String, LogicalType>,
    /// The separator of each list, history or vector that the first input wrote as text without brackets.
    #[serde(default)]
    pub separators: BTreeMap<String, char>,
}

/// A list in time order whose values share the vocabulary of the categorical column `item`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryColumn {
    pub name: String,
    pub item: String,
}

/// Stored as the numeric columns `NAME[0]`, `NAME[1]` and so on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VectorColumn {
    pub name: String,
    pub len: usize,
}

/// Stored as a categorical column for each [`TimePart`], such as `NAME.hour`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimeColumn {
    pub name: String,
    /// Set if the first input has dates that a cell alone does not show how to read.
    pub date_format: Option<DateFormat>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DateFormat {
    /// `31/03/2024`
    DayFirst,
    /// `03/31/2024`
    MonthFirst,
    /// `20240331`, then any hour, minute and second: digits that could also be a Unix time.
    Digits,
    /// `24033118`, as the Avazu log writes an hour.
    ShortYearDigits,
}

/// A category that is derived from an instant, in UTC. Its values are the numbers `0..value_count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimePart {
    pub name: &'static str,
    pub seconds_per_value: i64,
    pub value_count: i64,
    /// The value at the start of 1970.
    pub epoch_value: i64,
}

impl TimePart {
    /// Weekday 0 is Monday.
    pub const ALL: [Self; 2] = [
        Self { name: "hour", seconds_per_value: 3600, value_count: 24, epoch_value: 0 },
        Self { name: "weekday", seconds_per_value: 86_400, value_count: 7, epoch_value: 3 },
    ];

    pub(crate) fn compute_value(self, unix_seconds: i64) -> i64 {
        (unix_seconds.div_euclid(self.seconds_per_value) + self.epoch_value).rem_euclid(self.value_count)
    }
}

/// A Parquet type whose values have several spellings in text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogicalType {
    Decimal,
    Uuid,
}

/// How a column is parsed. A stored column has none of `OptionalLabel`, `Vector`, `TimePart` and `Instant`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ColumnRole {
    Label,
    /// One of several labels, which may be missing.
    OptionalLabel,
    Weight,
    Group,
    Numeric,
    Vector {
        len: usize,
        separator: Option<char>,
    },
    Categorical,
    TimePart(&'static TimePart, Option<DateFormat>),
    /// The time by which rows are split.
    Instant(Option<DateFormat>),
    List {
        separator: Option<char>,
    },
}

impl ColumnRole {
    pub fn is_label(self) -> bool {
        matches!(self, Self::Label | Self::OptionalLabel)
    }

    /// Identifies a stored column's role in a fingerprint.
    pub fn get_fingerprint_code(self) -> u8 {
        match self {
            Self::Label | Self::OptionalLabel => 0,
            Self::Weight => 1,
            Self::Numeric | Self::Vector { .. } => 2,
            Self::Categorical | Self::TimePart(..) | Self::Instant(_) => 3,
            Self::List { .. } => 4,
            Self::Group => 5,
        }
    }
}

/// 0, 1, or NaN for a missing label.
pub(crate) fn decode_label(cell: u32) -> f32 {
    if cell == MISSING_LABEL { f32::NAN } else { cell as f32 }
}

fn attach_role<'a>(
    names: impl IntoIterator<Item = &'a String>,
    role: ColumnRole,
) -> impl Iterator<Item = (&'a str, ColumnRole)> {
    names.into_iter().map(move |name| (name.as_str(), role))
}

impl Schema {
    /// The main label, then the others.
    pub fn iter_labels(&self) -> impl Iterator<Item = &String> {
        [&self.label].into_iter().chain(&self.other_labels)
    }

    pub fn count_labels(&self) -> usize {
        1 + self.other_labels.len()
    }

    /// The numeric columns that are not elements of a vector.
    pub fn get_scalar_names(&self) -> &[String] {
        &self.numeric[..self.numeric.len() - self.vectors.iter().map(|vector| vector.len).sum::<usize>()]
    }

    /// The categorical columns that are neither parts of a time nor lists.
    pub fn get_category_names(&self) -> &[String] {
        let other_count = self.times.len() * TimePart::ALL.len() + self.lists.len();
        &self.categorical[..self.categorical.len() - other_count]
    }

    /// Each vector, with the indices of its elements in `numeric`.
    pub fn iter_vectors(&self) -> impl Iterator<Item = (&VectorColumn, Range<usize>)> {
        self.vectors.iter().scan(self.get_scalar_names().len(), |end, vector| {
            *end += vector.len;
            Some((vector, *end - vector.len..*end))
        })
    }

    /// The lists, then the histories.
    pub fn iter_list_names(&self) -> impl Iterator<Item = &String> {
        self.lists.iter().chain(self.histories.iter().map(|history| &history.name))
    }

    /// The index in `categorical` of the item of `history`.
    pub fn find_item_index(&self, history: &HistoryColumn) -> usize {
        self.categorical.iter().position(|name| *name == history.item).expect("an item is a category")
    }

    /// Whether the derived columns and the histories' items are among the stored columns.
    pub(crate) fn is_consistent(&self) -> bool {
        let element_count = self.vectors.iter().fold(0, |sum, vector| vector.len.saturating_add(sum));
        element_count <= self.numeric.len()
            && self.times.len() * TimePart::ALL.len() + self.lists.len() <= self.categorical.len()
            && self.histories.iter().all(|history| self.get_category_names().contains(&history.item))
    }

    /// The stored columns.
    pub(crate) fn iter_columns(&self) -> impl Iterator<Item = (&str, ColumnRole)> {
        let single_id_names = &self.categorical[..self.categorical.len() - self.lists.len()];
        attach_role(self.iter_labels(), ColumnRole::Label)
            .chain(attach_role(&self.weight, ColumnRole::Weight))
            .chain(self.group.as_ref().map(|_| (GROUP_COLUMN_NAME, ColumnRole::Group)))
            .chain(attach_role(&self.numeric, ColumnRole::Numeric))
            .chain(attach_role(single_id_names, ColumnRole::Categorical))
            .chain(attach_role(self.iter_list_names(), ColumnRole::List { separator: None }))
    }

    /// The input column from which each stored column is parsed. A vector occurs once for all its elements.
    pub(crate) fn iter_input_columns(&self) -> impl Iterator<Item = (&str, ColumnRole)> {
        let label_role =
            if self.other_labels.is_empty() { ColumnRole::Label } else { ColumnRole::OptionalLabel };
        let get_separator = |name: &String| self.separators.get(name).copied();
        let vectors = self.vectors.iter().map(move |VectorColumn { name, len }| {
            (name.as_str(), ColumnRole::Vector { len: *len, separator: get_separator(name) })
        });
        let time_parts = self.times.iter().flat_map(|TimeColumn { name, date_format }| {
            TimePart::ALL.iter().map(|part| (name.as_str(), ColumnRole::TimePart(part, *date_format)))
        });
        let lists = self
            .iter_list_names()
            .map(move |name| (name.as_str(), ColumnRole::List { separator: get_separator(name) }));
        attach_role(self.iter_labels(), label_role)
            .chain(attach_role(&self.weight, ColumnRole::Weight))
            .chain(attach_role(&self.group, ColumnRole::Group))
            .chain(attach_role(self.get_scalar_names(), ColumnRole::Numeric))
            .chain(vectors)
            .chain(attach_role(self.get_category_names(), ColumnRole::Categorical))
            .chain(time_parts)
            .chain(lists)
    }

    /// The name of the input column from which each stored column is parsed.
    pub fn iter_input_names(&self) -> impl Iterator<Item = &str> {
        self.iter_input_columns().flat_map(|(name, role)| match role {
            ColumnRole::Vector { len, .. } => repeat_n(name, len),
            _ => repeat_n(name, 1),
        })
    }

    /// For each categorical column and then each history, the index of its vocabulary in `categorical`.
    pub(crate) fn iter_vocabulary_indices(&self) -> impl Iterator<Item = usize> {
        (0..self.categorical.len()).chain(self.histories.iter().map(|history| self.find_item_index(history)))
    }

    /// The indices of the stored columns that share the vocabulary at `vocabulary_index`.
    pub(crate) fn list_vocabulary_columns(&self, vocabulary_index: usize) -> Vec<usize> {
        let histories = (self.get_history_offset()..).zip(&self.histories);
        let histories = histories.filter(|(_, history)| history.item == self.categorical[vocabulary_index]);
        let own_index = self.get_categorical_offset() + vocabulary_index;
        [own_index].into_iter().chain(histories.map(|(column_index, _)| column_index)).collect()
    }

    /// The index and type of each column that has a logical type, among `input_column_count` requested columns
    /// that end with the categorical columns and the histories. `get_type` takes a vocabulary's index.
    pub(crate) fn list_logical_types(
        &self,
        input_column_count: usize,
        get_type: impl Fn(usize) -> Option<LogicalType>,
    ) -> Vec<(usize, LogicalType)> {
        let first_index = input_column_count - self.categorical.len() - self.histories.len();
        let columns = (first_index..).zip(self.iter_vocabulary_indices());
        columns.filter_map(|(index, vocabulary_index)| Some((index, get_type(vocabulary_index)?))).collect()
    }

    /// The index of the weight in a stored row, if there is one.
    pub(crate) fn get_weight_index(&self) -> Option<usize> {
        self.weight.as_ref().map(|_| self.count_labels())
    }

    /// The index of the group in a stored row, if there is one.
    pub(crate) fn get_group_index(&self) -> Option<usize> {
        self.group.as_ref().map(|_| self.get_numeric_offset() - 1)
    }

    /// The index of the first numeric column in a stored row.
    pub(crate) fn get_numeric_offset(&self) -> usize {
        self.count_labels() + usize::from(self.weight.is_some()) + usize::from(self.group.is_some())
    }

    /// The index of the first categorical column in a stored row.
    pub(crate) fn get_categorical_offset(&self) -> usize {
        self.get_numeric_offset() + self.numeric.len()
    }

    /// The index of the first list in a stored row. Only lists and histories follow.
    pub(crate) fn get_list_offset(&self) -> usize {
        self.get_history_offset() - self.lists.len()
    }

    /// The index of the first history in a stored row.
    pub(crate) fn get_history_offset(&self) -> usize {
        self.get_categorical_offset() + self.categorical.len()
    }

    pub(crate) fn count_columns(&self) -> usize {
        self.get_history_offset() + self.histories.len()
    }
}
