//! Assigns each column a role, from the user's declarations and from the first rows.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Error, Result, bail, ensure};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::Location;

use super::composite::{self, CompositeRole, is_formatted_number};
use super::sample::{ColumnSample, sample_columns};
use crate::convert::options::ColumnRoles;
use crate::format::schema::{HistoryColumn, Schema, TimeColumn, TimePart, VectorColumn};
use crate::input::file::{DeclaredRole, InputFile};
use crate::input::limits::{MAX_LABEL_COUNT, MAX_LIST_LEN, MAX_VECTOR_ELEMENT_COUNT};
use crate::input::{cells, names, partition};

const LABEL_NAMES: [&str; 6] = ["label", "click", "clicked", "is_click", "target", "y"];
/// The 39 features of Kaggle's test set, and its optional row id.
const MAX_UNLABELLED_CRITEO_COLUMN_COUNT: usize = 40;
/// A longer integer may not fit a float64 exactly, so it is an identifier.
const MAX_EXACT_DIGIT_COUNT: usize = 15;

#[derive(Clone, Copy, PartialEq)]
enum AssignedRole {
    Label,
    Weight,
    Numeric,
    Categorical,
    Composite(CompositeRole),
    History,
    Ignored,
}

/// Columns of integers, which may be counts or categories. The user must declare which.
#[derive(Debug, thiserror::Error)]
#[error(
    "a column of integers may be a count or a category, so say which each of these is: {}",
    guesses.concat().join(", ")
)]
pub struct AmbiguousColumnsError {
    /// The columns that are probably counts, categories and row numbers, in that order.
    pub guesses: [Vec<String>; 3],
}

impl AmbiguousColumnsError {
    /// The guesses as options, such as ``option `numeric` age,price``, with their values quoted for a shell.
    pub fn format_options(&self) -> String {
        let options = ["numeric", "categorical", "ignore"].into_iter().zip(&self.guesses);
        let options = options.filter(|(_, columns)| !columns.is_empty());
        Vec::from_iter(options.map(|(option_name, columns)| names::format_option(option_name, columns)))
            .join(" ")
    }
}

/// `input` is the first of the `training_files` that has columns. The schema of a `parent` run says how its dates
/// and lists are written, which one day's rows may not show.
pub(super) fn assign_roles(
    input: &InputFile,
    training_files: &[Location],
    declared_roles: &ColumnRoles,
    parent: Option<&Schema>,
    decimal_comma: bool,
) -> Result<Schema> {
    let mut names = input.names.clone();
    let mut roles = resolve_declared_roles(input, declared_roles).with_kind(ErrorKind::Usage)?;
    let criteo_columns = names::list_criteo_numeric_names().map(|name| (name, AssignedRole::Numeric));
    let criteo_columns = criteo_columns
        .chain(names::list_criteo_categorical_names().map(|name| (name, AssignedRole::Categorical)));
    let criteo_columns: Option<Vec<_>> =
        criteo_columns.map(|(name, role)| Some((names::find_index(&names, &name)?, name, role))).collect();
    let is_criteo = criteo_columns.is_some();
    for (index, name, role) in criteo_columns.into_iter().flatten() {
        names[index] = name;
        roles[index].get_or_insert(role);
    }
    if !roles.contains(&Some(AssignedRole::Label)) {
        let mut label_indices = LABEL_NAMES.iter().filter_map(|label| names::find_index(&names, label));
        let index = label_indices
            .find(|&index| roles[index].is_none())
            .ok_or_else(|| make_missing_label_error(input, is_criteo))?;
        roles[index] = Some(AssignedRole::Label);
    }
    let find_declared = |name: &String| names::find_index(&input.names, name);
    let other_label_indices = Vec::from_iter(declared_roles.other_labels.iter().filter_map(find_declared));
    let is_main_label =
        |&index: &usize| roles[index] == Some(AssignedRole::Label) && !other_label_indices.contains(&index);
    let label_index = (0..roles.len()).find(is_main_label).unwrap_or_default();
    let group_index = declared_roles.group.as_ref().and_then(find_declared);
    let input_format = input.find_negative_label(training_files, label_index)?;
    for (name, role) in names.iter().zip(&mut roles).skip(input.get_file_column_names().len()) {
        if is_criteo || !partition::is_varying_column(name, training_files) {
            role.get_or_insert(AssignedRole::Ignored);
        }
    }
    // An unnamed column is an index whatever it holds, and may be empty throughout.
    for (name, role) in names.iter().zip(&mut roles) {
        let simplified_name = simplify_name(name);
        if simplified_name.is_empty()
            || simplified_name.starts_with("unnamed:")
            || simplified_name.starts_with("indexlevel")
        {
            role.get_or_insert(AssignedRole::Ignored);
        }
    }
    for (index, role) in roles.iter_mut().enumerate() {
        *role = role.or(match input.get_declared_role(index) {
            Some(DeclaredRole::Numeric) => Some(AssignedRole::Numeric),
            Some(DeclaredRole::Categorical) => Some(AssignedRole::Categorical),
            // The sample tells a list from a vector.
            Some(DeclaredRole::List) | None => None,
        });
    }
    let needs_sample = |&index: &usize| {
        matches!(roles[index], None | Some(AssignedRole::Composite(_) | AssignedRole::History))
    };
    let sampled_indices = Vec::from_iter((0..roles.len()).filter(needs_sample));
    let mut samples = BTreeMap::new();
    if !sampled_indices.is_empty() {
        let columns = sample_columns(input, training_files, &sampled_indices, label_index, decimal_comma)?;
        samples.extend(sampled_indices.into_iter().zip(columns));
        infer_roles(input, &samples, &mut roles, group_index, decimal_comma)?;
    }

    // Sorted, so that the order of a file's columns does not change the model.
    let mut sorted_indices = Vec::from_iter(0..names.len());
    sorted_indices.sort_by_cached_key(|&index| {
        (names::get_natural_sort_key(&names[index].to_lowercase()), names[index].clone())
    });
    let list_indices =
        |role| sorted_indices.iter().copied().filter(|&index| roles[index] == Some(role)).collect::<Vec<_>>();
    let list_names = |role| Vec::from_iter(list_indices(role).into_iter().map(|index| names[index].clone()));
    let label = &names[label_index];
    let logical_types = list_indices(AssignedRole::Categorical).into_iter();
    let logical_types =
        logical_types.filter_map(|index| Some((names[index].clone(), input.get_logical_type(index)?)));
    let mut schema = Schema {
        logical_types: logical_types.collect(),
        label: if is_criteo && names::is_same_name(label, "label") { "label".into() } else { label.clone() },
        other_labels: other_label_indices.iter().map(|&index| names[index].clone()).collect(),
        weight: list_names(AssignedRole::Weight).pop(),
        group: group_index.map(|index| names[index].clone()),
        numeric: list_names(AssignedRole::Numeric),
        categorical: list_names(AssignedRole::Categorical),
        lists: list_names(AssignedRole::Composite(CompositeRole::List)),
        source_columns: input.get_file_column_names().to_vec(),
        decimal_comma,
        input_format,
        ..Schema::default()
    };
    for &index in &sorted_indices {
        let (name, Some(sample)) = (names[index].clone(), samples.get(&index)) else { continue };
        match roles[index] {
            Some(AssignedRole::Composite(CompositeRole::Time)) => {
                let mut parent_times = parent.into_iter().flat_map(|parent| &parent.times);
                let parent_time = parent_times.find(|time| names::is_same_name(&time.name, &name));
                let date_format = match parent_time.and_then(|time| time.date_format) {
                    None => composite::find_date_format(input, index, sample, label_index, decimal_comma)?,
                    parent_format => parent_format,
                };
                schema.times.push(TimeColumn { name, date_format });
                continue;
            }
            Some(AssignedRole::Composite(CompositeRole::Vector)) => {
                schema.vectors.push(VectorColumn { name, len: composite::find_vector_len(sample) })
            }
            Some(AssignedRole::Composite(CompositeRole::List)) => {}
            Some(AssignedRole::History) => {
                let mut histories = declared_roles.history.iter();
                let item = histories.find(|(history, _)| find_declared(history) == Some(index));
                let item_index = item.and_then(|(_, item)| find_declared(item)).unwrap_or(index);
                ensure!(
                    roles[item_index] == Some(AssignedRole::Categorical),
                    ErrorKind::Usage.make_error(format!(
                        "the history `{name}` shares the table of column `{}`, which must be categorical",
                        names[item_index]
                    ))
                );
                schema.histories.push(HistoryColumn { name, item: names[item_index].clone() });
            }
            _ => continue,
        }
        let separator =
            composite::find_separator(sample).or_else(|| parent?.separators.get(&names[index]).copied());
        schema.separators.extend(separator.map(|separator| (names[index].clone(), separator)));
    }
    add_derived_columns(&mut schema).with_context(|| input.file.to_string())?;
    ensure!(
        schema.numeric.len() + schema.categorical.len() > 0,
        "{}: no column is left to learn from",
        input.file
    );
    log_roles(&schema, list_names(AssignedRole::Ignored));
    Ok(schema)
}

/// Appends the elements of vectors to the numeric columns, and the parts of times and the lists to the categorical
/// ones.
fn add_derived_columns(schema: &mut Schema) -> Result<()> {
    let mut derived_names = [const { Vec::new() }; 2];
    for VectorColumn { name, len } in &schema.vectors {
        ensure!(*len > 0, "the vector `{name}` has no numbers in any training row");
        ensure!(
            *len <= MAX_LIST_LEN,
            "the vector `{name}` has {len} numbers, and the limit is {MAX_LIST_LEN}"
        );
        derived_names[0].extend((0..*len).map(|index| format!("{name}[{index}]")));
    }
    let element_count = derived_names[0].len();
    ensure!(
        element_count <= MAX_VECTOR_ELEMENT_COUNT,
        "the vectors have {element_count} numbers together, and the limit is {MAX_VECTOR_ELEMENT_COUNT}"
    );
    for time in &schema.times {
        derived_names[1].extend(TimePart::ALL.map(|part| format!("{}.{}", time.name, part.name)));
    }
    let own_names = HashSet::<&String>::from_iter(schema.numeric.iter().chain(&schema.categorical));
    if let Some(name) = derived_names.iter().flatten().find(|name| own_names.contains(name)) {
        bail!(
            "column `{name}` has the name of a part of another column: rename it, or give it to option `ignore`"
        );
    }
    let [element_names, part_names] = derived_names;
    schema.numeric.extend(element_names);
    schema.categorical.extend(part_names.into_iter().chain(schema.lists.clone()));
    Ok(())
}

fn log_roles(schema: &Schema, ignored_names: Vec<String>) {
    let histories = schema.histories.iter().map(|HistoryColumn { name, item }| format!("{name} (of {item})"));
    let vectors = schema.vectors.iter().map(|VectorColumn { name, len }| format!("{name} ({len} numbers)"));
    let ignored_names =
        ignored_names.into_iter().map(|name| if name.is_empty() { "(unnamed)".into() } else { name });
    let roles: [(&str, Vec<String>); _] = [
        ("label", schema.iter_labels().cloned().collect()),
        ("weight", schema.weight.iter().cloned().collect()),
        ("group", schema.group.iter().cloned().collect()),
        ("numeric", schema.get_scalar_names().to_vec()),
        ("categorical", schema.get_category_names().to_vec()),
        ("list", schema.lists.clone()),
        ("history", histories.collect()),
        ("vector", vectors.collect()),
        ("time", schema.times.iter().map(|time| time.name.clone()).collect()),
        ("ignored", ignored_names.collect()),
    ];
    for (role, columns) in roles.iter().filter(|(_, columns)| !columns.is_empty()) {
        tracing::info!("{role}: {}", names::format_names(columns));
    }
}

fn resolve_declared_roles(
    input: &InputFile,
    declared_roles: &ColumnRoles,
) -> Result<Vec<Option<AssignedRole>>> {
    let mut roles = vec![None; input.names.len()];
    let (label_names, history_names) = (
        Vec::from_iter(declared_roles.label.iter().chain(&declared_roles.other_labels).cloned()),
        Vec::from_iter(declared_roles.history.keys().cloned()),
    );
    for (role, columns) in [
        (AssignedRole::Label, &label_names[..]),
        (AssignedRole::Weight, declared_roles.weight.as_slice()),
        (AssignedRole::Numeric, &declared_roles.numeric),
        (AssignedRole::Categorical, &declared_roles.categorical),
        (AssignedRole::Composite(CompositeRole::List), &declared_roles.list),
        (AssignedRole::History, &history_names),
        (AssignedRole::Composite(CompositeRole::Vector), &declared_roles.vector),
        (AssignedRole::Composite(CompositeRole::Time), &declared_roles.time),
        (AssignedRole::Ignored, &declared_roles.ignore),
    ] {
        for name in columns {
            let index = names::require_index(&input.names, name).with_context(|| input.file.to_string())?;
            let matching_indices = (0..roles.len()).filter(|&other| input.names[other] == input.names[index]);
            for index in matching_indices {
                let previous_role = roles[index].replace(role);
                // `ignore` overrides a feature's role, so that it can be added to a command that declared
                // one.
                let is_override = role == AssignedRole::Ignored
                    && !matches!(previous_role, Some(AssignedRole::Label | AssignedRole::Weight));
                ensure!(
                    is_override || previous_role.is_none_or(|previous_role| previous_role == role),
                    "column `{name}` is given two roles"
                );
            }
        }
    }
    for (history, item) in &declared_roles.history {
        if roles[input.find_column(history)?] == Some(AssignedRole::History) {
            roles[input.find_column(item)?].get_or_insert(AssignedRole::Categorical);
        }
    }
    for name in declared_roles.allow_leak.iter().chain(&declared_roles.group) {
        input.find_column(name)?;
    }
    if !declared_roles.other_labels.is_empty() {
        let label_indices: HashSet<_> =
            label_names.iter().map(|name| input.find_column(name)).collect::<Result<_>>()?;
        let label_count = label_names.len();
        ensure!(
            declared_roles.label.is_some(),
            "there are other labels, so name the main one with option `label`"
        );
        ensure!(label_indices.len() == label_count, "a label is named twice in {}", label_names.join(","));
        ensure!(
            label_count <= MAX_LABEL_COUNT,
            "there are {label_count} labels, and the limit is {MAX_LABEL_COUNT}"
        );
    }
    Ok(roles)
}

fn make_missing_label_error(input: &InputFile, is_criteo: bool) -> Error {
    let (file, column_count) = (&input.file, input.get_file_column_names().len());
    if is_criteo && column_count <= MAX_UNLABELLED_CRITEO_COLUMN_COUNT {
        ErrorKind::InvalidData.make_error(format!(
            "{file} has Criteo's columns but no label, like Kaggle's test set: it can be predicted, not trained on"
        ))
    } else if column_count == 1 {
        ErrorKind::InvalidData.make_error(format!(
            "{file} has one column: give the text between its cells with option `separator`"
        ))
    } else {
        ErrorKind::Usage.make_error(format!(
            "{file}: say which column is the label, with option `label`. The columns are {}",
            names::format_names(&input.names)
        ))
    }
}

fn simplify_name(name: &str) -> String {
    name.to_lowercase().replace(['_', ' ', '-'], "")
}

/// `samples` has an entry at the index of each column that has no role yet.
fn infer_roles(
    input: &InputFile,
    samples: &BTreeMap<usize, ColumnSample>,
    roles: &mut [Option<AssignedRole>],
    group_index: Option<usize>,
    decimal_comma: bool,
) -> Result<()> {
    let mut guesses = [const { Vec::new() }; 3];
    for (&index, sample) in samples {
        let (name, role @ None) = (&input.names[index], &mut roles[index]) else { continue };
        let cells = Vec::from_iter(sample.values.iter());
        let is_unique =
            || cells.len() == sample.row_count && cells.iter().collect::<HashSet<_>>().len() == cells.len();
        let simplified_name = simplify_name(name);
        let is_row_id = ["id", "rowid", "index", "idx", "row", "level0"].contains(&simplified_name.as_str())
            && is_unique();
        let is_mostly =
            |predicate: &dyn Fn(&[u8]) -> bool| composite::is_mostly(&cells, |cell| predicate(cell));
        let is_number = |cell: &[u8]| cells::parse_number(cell, decimal_comma).is_ok();
        let is_digits = |cell: &[u8]| cell.iter().all(u8::is_ascii_digit);
        let is_identifier = |cell: &&[u8]| {
            is_digits(cell) && (cell.len() > MAX_EXACT_DIGIT_COUNT || !cells::is_plain_integer(cell))
        };
        let is_fraction =
            |cell: &&[u8]| cells::parse_number(cell, decimal_comma).is_ok_and(|number| number.fract() != 0.0);

        if is_row_id {
            *role = Some(AssignedRole::Ignored);
        } else if let Some(composite_role) = composite::infer_composite_role(name, sample) {
            *role = Some(AssignedRole::Composite(composite_role));
        } else if is_mostly(&|cell| is_number(cell) || is_formatted_number(cell))
            && let Some(cell) = cells.iter().find(|cell| !is_number(cell) && is_formatted_number(cell))
        {
            bail!(
                "{}: column {name} holds formatted numbers such as {}. If a comma is their decimal mark, add \
                 option `decimal_comma`. Otherwise save them as plain numbers, or give the column to \
                 option `categorical`, option `list` or option `ignore`",
                input.file,
                cells::format_cell(cell)
            );
        } else if !is_mostly(&is_number) || cells.iter().any(is_identifier) {
            *role = Some(AssignedRole::Categorical);
        } else if cells.iter().any(is_fraction) {
            *role = Some(AssignedRole::Numeric);
        } else if Some(index) == group_index {
            *role = Some(AssignedRole::Categorical);
        } else {
            guesses[guess_integer_role(&simplified_name, &cells)].push(name.clone());
        }
    }
    if guesses.iter().all(Vec::is_empty) {
        Ok(())
    } else {
        Err(AmbiguousColumnsError { guesses }).with_kind(ErrorKind::Usage)
    }
}

/// Returns an index into [`AmbiguousColumnsError::guesses`]: 0 for a count, 1 for a category, 2 for a row
/// number.
fn guess_integer_role(name: &str, cells: &[&[u8]]) -> usize {
    let numbers: Vec<f64> = cells.iter().filter_map(|cell| fast_float2::parse(cell).ok()).collect();
    let count_words =
        ["count", "num", "total", "age", "year", "price", "amount", "seconds", "days", "clicks", "views"];
    if numbers.len() > 2 && numbers.is_sorted_by(|a, b| a + 1.0 == *b) || name.contains("timestamp") {
        2
    } else if name.ends_with("id") {
        1
    } else {
        usize::from(!count_words.iter().any(|word| name.contains(word)) && !name.starts_with("int"))
    }
}
