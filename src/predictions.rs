//! Probabilities and kept columns as CSV or Parquet.

use std::borrow::Cow;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, Float32Array, RecordBatch};
use arrow_cast::cast;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use ferrofm_datasets::{KeptColumn, ScoreBlock};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

/// For each label, the probability of each row.
pub type Probabilities = Vec<Vec<f32>>;

/// The names of the output's columns.
#[derive(Clone, Copy)]
pub struct OutputColumns<'a> {
    pub kept_names: &'a [String],
    /// One for each label.
    pub probability_names: &'a [String],
}

/// Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula. A signed number is not one.
fn escape_formula(cell: &str) -> Cow<'_, str> {
    let text = cell.trim_start();
    let is_number = || text.parse::<f64>().is_ok_and(f64::is_finite);
    if text.starts_with(['=', '+', '-', '@']) && !is_number() {
        format!("'{cell}").into()
    } else {
        cell.into()
    }
}

pub fn format_csv_header(columns: OutputColumns) -> Result<Vec<u8>> {
    let mut text = csv::Writer::from_writer(Vec::new());
    columns.kept_names.iter().try_for_each(|name| text.write_field(&*escape_formula(name)))?;
    text.write_record(columns.probability_names)?;
    Ok(text.into_inner()?)
}

pub fn format_csv_rows(block: ScoreBlock, probabilities: Probabilities) -> Result<Vec<u8>> {
    let (mut text, mut row) = (csv::Writer::from_writer(Vec::new()), Vec::new());
    for row_index in 0..probabilities[0].len() {
        block
            .kept
            .iter()
            .try_for_each(|column| text.write_field(&*escape_formula(column.text.value(row_index))))?;
        row.clear();
        row.extend(probabilities.iter().map(|column| column[row_index]));
        text.serialize(&row)?;
    }
    Ok(text.into_inner()?)
}

fn build_schema(kept_fields: impl Iterator<Item = Field>, probability_names: &[String]) -> SchemaRef {
    let probability_fields = probability_names.iter().map(|name| Field::new(name, DataType::Float32, false));
    Arc::new(Schema::new(Vec::from_iter(kept_fields.chain(probability_fields))))
}

/// A column from Parquet keeps its type, and one from text is a string.
pub fn build_record_batch(
    OutputColumns { kept_names, probability_names }: OutputColumns,
    block: ScoreBlock,
    probabilities: Probabilities,
) -> Result<RecordBatch> {
    let convert_column = |(name, column): (&String, KeptColumn)| match column.typed_values {
        Some((field, values)) => Ok((
            field.as_ref().clone().with_name(name).with_nullable(true),
            cast(&values, field.data_type())?,
        )),
        None => anyhow::Ok((Field::new(name, DataType::Utf8, true), Arc::new(column.text) as ArrayRef)),
    };
    let (fields, mut columns): (Vec<_>, Vec<_>) =
        kept_names.iter().zip(block.kept).map(convert_column).collect::<Result<_>>()?;
    columns.extend(probabilities.into_iter().map(|column| Arc::new(Float32Array::from(column)) as ArrayRef));
    Ok(RecordBatch::try_new(build_schema(fields.into_iter(), probability_names), columns)?)
}

/// A Parquet file that takes its schema from its first batch.
pub struct ParquetOutput<'a> {
    file: &'a File,
    writer: Option<(ArrowWriter<&'a File>, SchemaRef)>,
}

impl<'a> ParquetOutput<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file, writer: None }
    }

    pub fn write_batch(&mut self, batch: &RecordBatch) -> Result<()> {
        let (writer, schema) = match &mut self.writer {
            Some(opened) => opened,
            unopened => {
                let properties = WriterProperties::builder()
                    .set_compression(Compression::SNAPPY)
                    .set_dictionary_enabled(false);
                unopened.insert((
                    ArrowWriter::try_new(self.file, batch.schema(), Some(properties.build()))?,
                    batch.schema(),
                ))
            }
        };
        let columns =
            batch.columns().iter().zip(schema.fields()).map(|(values, field)| cast_losslessly(values, field));
        Ok(writer.write(&RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)?)
    }

    pub fn finish_file(mut self, columns: OutputColumns) -> Result<()> {
        if self.writer.is_none() {
            let fields = columns.kept_names.iter().map(|name| Field::new(name, DataType::Utf8, true));
            self.write_batch(&RecordBatch::new_empty(build_schema(fields, columns.probability_names)))?;
        }
        self.writer.map(|(writer, _)| writer.close()).transpose()?;
        Ok(())
    }
}

fn cast_losslessly(values: &ArrayRef, field: &Field) -> Result<ArrayRef> {
    if values.data_type() == field.data_type() {
        return Ok(values.clone());
    }
    let is_lossless = |converted: &ArrayRef| {
        cast(converted, values.data_type()).is_ok_and(|restored| restored == values.clone())
    };
    cast(values, field.data_type()).ok().filter(is_lossless).with_context(|| {
        format!(
            "the kept column `{}` is {} in the first input and {} in a later one: predict them separately, or to CSV",
            field.name(),
            field.data_type(),
            values.data_type()
        )
    })
}
