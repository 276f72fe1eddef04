//! Samples the cells from which the columns' roles are inferred.

use std::ops::ControlFlow;

use anyhow::Result;
use arrow_array::cast::AsArray;
use ferrofm_storage::Location;

use crate::dictionary::StringPool;
use crate::input::block::BlockColumn;
use crate::input::cells;
use crate::input::file::{DeclaredRole, InputFile};

const SAMPLE_ROW_COUNT: usize = 10_000;
/// A column with fewer values in the first [`SAMPLE_ROW_COUNT`] rows is sampled further, through all training
/// files, until it has this many.
const MIN_VALUE_COUNT: usize = 100;
/// Once a sample's text has this size, further cells are truncated to [`MAX_CELL_BYTES`].
const MAX_COMPLETE_BYTES: usize = 1 << 18;
/// No number or time is longer, so the rest of a cell matters only if it is a list.
const MAX_CELL_BYTES: usize = 64;

#[derive(Clone, Default)]
pub(super) struct ColumnSample {
    /// The cells that are not missing, as categories.
    pub values: StringPool,
    /// The number of `values`, from the first, that are not truncated.
    pub complete_count: usize,
    pub row_count: usize,
    /// Whether a file has the column as a list of its format's own, such as a Parquet list.
    pub has_list_type: bool,
}

impl ColumnSample {
    /// Adds the column's rows until `is_complete`, and returns whether it is.
    fn add_rows(&mut self, column: &BlockColumn, is_complete: impl Fn(&Self) -> bool) -> bool {
        let values = Vec::from_iter(
            column.strings.iter().map(|text| cells::parse_category(text).unwrap_or(text.into())),
        );
        self.has_list_type |=
            column.typed_values.as_ref().is_some_and(|(_, array)| array.as_list_opt::<i32>().is_some());
        for &code in &column.codes {
            if is_complete(self) {
                break;
            }
            let value = &values[usize::from(code)];
            if !cells::is_missing(value) {
                let has_capacity = self.values.long_bytes.len() < MAX_COMPLETE_BYTES;
                self.values.push(if has_capacity {
                    value
                } else {
                    &value[..value.len().min(MAX_CELL_BYTES)]
                });
                self.complete_count += usize::from(has_capacity);
            }
            self.row_count += 1;
        }
        is_complete(self)
    }
}

/// Samples the columns at `column_indices` of `first_input`, the first of `training_files` that has columns.
pub(super) fn sample_columns(
    first_input: &InputFile,
    training_files: &[Location],
    column_indices: &[usize],
    label_index: usize,
    decimal_comma: bool,
) -> Result<Vec<ColumnSample>> {
    let read_samples = |input: &InputFile,
                        column_indices: &[usize],
                        label_index,
                        samples: &mut [&mut ColumnSample],
                        is_complete: fn(&ColumnSample) -> bool| {
        input.visit_blocks(column_indices, label_index, decimal_comma, |block| {
            let incomplete = samples
                .iter_mut()
                .zip(block)
                .filter_map(|(sample, column)| (!sample.add_rows(column, is_complete)).then_some(()));
            if incomplete.count() == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
    };
    let mut samples = vec![ColumnSample::default(); column_indices.len()];
    read_samples(first_input, column_indices, label_index, &mut Vec::from_iter(&mut samples), |sample| {
        sample.row_count == SAMPLE_ROW_COUNT
    })?;

    let has_enough_values = |sample: &ColumnSample| sample.values.len() >= MIN_VALUE_COUNT;
    samples
        .iter_mut()
        .filter(|sample| !has_enough_values(sample))
        .for_each(|sample| *sample = ColumnSample::default());
    for file in training_files {
        let (sparse_indices, mut sparse_samples): (Vec<usize>, Vec<_>) =
            column_indices.iter().zip(&mut samples).filter(|(_, sample)| !has_enough_values(sample)).unzip();
        if sparse_indices.is_empty() {
            break;
        }
        if file.is_same_file(&first_input.file) {
            read_samples(first_input, &sparse_indices, label_index, &mut sparse_samples, has_enough_values)?;
            continue;
        }
        let input = first_input.open_later_file(file, label_index)?;
        if !input.is_blank() {
            let find_column = |&index: &usize| input.find_column(&first_input.names[index]);
            let sparse_indices: Vec<_> = sparse_indices.iter().map(find_column).collect::<Result<_>>()?;
            read_samples(
                &input,
                &sparse_indices,
                find_column(&label_index)?,
                &mut sparse_samples,
                has_enough_values,
            )?;
        }
    }
    for (sample, &index) in samples.iter_mut().zip(column_indices) {
        sample.has_list_type |= first_input.get_declared_role(index) == Some(DeclaredRole::List);
    }
    Ok(samples)
}
