//! One table as Parquet, by value instead of by id: `value`, `vector`, and optionally `first_order_weight`.

use std::collections::HashMap;
use std::fs::File;
use std::iter::once;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::builder::{ArrayBuilder, Float32Builder, ListBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::types::Float32Type;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::DataType;
use bytes::Bytes;
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::Location;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::Features;
use super::field::FieldKind;
use crate::dataset::Dataset;
use crate::decoder_panic::catch_decoder_panic;
use crate::format::checksum::hash_bytes;
use crate::format::paths::VOCABULARIES_DIRECTORY;
use crate::format::schema::FIRST_ID;
use crate::input::cells::{format_cell, parse_category};

const VALUE_COLUMN: &str = "value";
const VECTOR_COLUMN: &str = "vector";
const WEIGHT_COLUMN: &str = "first_order_weight";
const BATCH_ROW_COUNT: usize = 1 << 12;
const MAX_ROW_GROUP_BYTES: usize = 16 << 20;

/// A file of values and vectors that initialises a table.
pub struct EmbeddingFile {
    location: Location,
    content: Bytes,
}

impl EmbeddingFile {
    pub fn open(location: &Location) -> Result<Self> {
        let content = location.read_if_present()?.with_context(|| format!("{location} does not exist"));
        Ok(Self { location: location.clone(), content: content.with_kind(ErrorKind::Usage)? })
    }

    pub fn compute_checksum(&self) -> String {
        hash_bytes(&self.content)
    }

    /// Calls `visit(id, row)` for each value of the file that has a row in the table at `table_index`. `row` is the
    /// first-order weight and then an embedding of `embedding_dim`.
    pub fn visit_rows(
        &self,
        features: &Features,
        dataset: &Dataset,
        table_index: usize,
        embedding_dim: usize,
        mut visit: impl FnMut(u32, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let vocabularies = match &features.merged_directory {
            Some(directory) => dataset.location().parse_related(directory)?,
            None => dataset.location().join(VOCABULARIES_DIRECTORY),
        };
        // An id becomes `None` once the file has given its row.
        let mut ids = HashMap::new();
        features.visit_table_values(&vocabularies, table_index, |value, id| {
            ids.insert(value.as_bytes().to_vec(), Some(id));
            Ok(())
        })?;
        let mut batches = self.tag_error(catch_decoder_panic(|| {
            let builder = ParquetRecordBatchReaderBuilder::try_new(self.content.clone())?;
            Ok(builder.with_batch_size(BATCH_ROW_COUNT).build()?)
        }))?;
        while let Some(batch) = self.tag_error(catch_decoder_panic(|| Ok(batches.next().transpose()?)))? {
            let (batch_ids, rows) = self.tag_error(match_rows(&batch, &mut ids, embedding_dim))?;
            batch_ids
                .into_iter()
                .zip(rows.chunks_exact(1 + embedding_dim))
                .try_for_each(|(id, row)| visit(id, row))?;
        }
        Ok(())
    }

    fn tag_error<T>(&self, result: Result<T>) -> Result<T> {
        let result =
            result.with_context(|| format!("cannot use {} as a Parquet file of vectors", self.location));
        result.with_kind(ErrorKind::InvalidData)
    }
}

fn cast_column(batch: &RecordBatch, name: &str, data_type: &DataType) -> Result<ArrayRef> {
    let column = batch.column_by_name(name).with_context(|| {
        format!(
            "it has no column `{name}`: expected `{VALUE_COLUMN}`, and `{VECTOR_COLUMN}` as a list of floats"
        )
    })?;
    arrow_cast::cast(column, data_type)
        .with_context(|| format!("its column `{name}` is {}", column.data_type()))
}

/// Returns the ids of those values of `batch` that are in `ids`, and their table rows.
fn match_rows(
    batch: &RecordBatch,
    ids: &mut HashMap<Vec<u8>, Option<u32>>,
    embedding_dim: usize,
) -> Result<(Vec<u32>, Vec<f32>)> {
    let values = cast_column(batch, VALUE_COLUMN, &DataType::Utf8)?;
    let vectors = cast_column(batch, VECTOR_COLUMN, &DataType::new_list(DataType::Float32, true))?;
    let weights =
        batch.column_by_name(WEIGHT_COLUMN).map(|_| cast_column(batch, WEIGHT_COLUMN, &DataType::Float32));
    let (vectors, weights) = (vectors.as_list::<i32>(), weights.transpose()?);
    let (mut batch_ids, mut rows) = (Vec::new(), Vec::new());
    for (row_index, value) in values.as_string::<i32>().iter().enumerate() {
        let Some(text) = value.filter(|_| vectors.is_valid(row_index)).map(str::as_bytes) else { continue };
        let Some(id) = parse_category(text).ok().and_then(|value| ids.get_mut(&*value)) else { continue };
        batch_ids.push(id.take().with_context(|| format!("it has the value {} twice", format_cell(text)))?);
        let vector = vectors.value(row_index);
        ensure!(
            vector.len() == embedding_dim,
            "the vector of {} has {} elements, expected the model's {embedding_dim}: set model.width to match",
            format_cell(text),
            vector.len()
        );
        let weight = weights.as_ref().filter(|weights| weights.is_valid(row_index));
        let weight = weight.map_or(0.0, |weights| weights.as_primitive::<Float32Type>().value(row_index));
        for element in once(Some(weight)).chain(vector.as_primitive::<Float32Type>()) {
            let element = element.filter(|element| element.is_finite());
            rows.push(
                element
                    .with_context(|| format!("the row of {} is not all finite numbers", format_cell(text)))?,
            );
        }
    }
    Ok((batch_ids, rows))
}

/// The rows that are not yet written.
#[derive(Default)]
struct BatchBuilder {
    values: StringBuilder,
    vectors: ListBuilder<Float32Builder>,
    weights: Float32Builder,
}

impl BatchBuilder {
    fn finish_batch(&mut self) -> Result<RecordBatch> {
        Ok(RecordBatch::try_from_iter([
            (VALUE_COLUMN, Arc::new(self.values.finish()) as ArrayRef),
            (VECTOR_COLUMN, Arc::new(self.vectors.finish())),
            (WEIGHT_COLUMN, Arc::new(self.weights.finish())),
        ])?)
    }
}

impl Features {
    /// The index of the table of `column`.
    pub fn find_table(&self, column: &str) -> Result<usize> {
        self.fields.iter().position(|field| field.name == column).ok_or_else(|| {
            let names =
                Vec::from_iter(self.fields.iter().map(|field| format!("`{}`", field.name))).join(", ");
            ErrorKind::Usage.make_error(format!("the model has no table `{column}`; its tables are: {names}"))
        })
    }

    /// Calls `visit(value, id)` in id order for each row but those of missing and out-of-vocabulary values. The value of
    /// a bucket is its lower edge.
    fn visit_table_values(
        &self,
        vocabularies: &Location,
        table_index: usize,
        mut visit: impl FnMut(&str, u32) -> Result<()>,
    ) -> Result<()> {
        let FieldKind::Bucket { edges } = &self.fields[table_index].kind else {
            return self.visit_vocabulary(vocabularies, table_index, visit);
        };
        let lower_edges = once(&f32::NEG_INFINITY).chain(edges);
        lower_edges.zip(FIRST_ID..).try_for_each(|(edge, id)| visit(&edge.to_string(), id))
    }

    /// Writes the table at `table_index` as an [`EmbeddingFile`]. `gather_row(id, row)` appends a table row to `row`.
    pub fn write_embedding_file(
        &self,
        vocabularies: &Location,
        table_index: usize,
        gather_row: impl Fn(u32, &mut Vec<f32>),
        file: File,
    ) -> Result<()> {
        let (mut builder, mut row) = (BatchBuilder::default(), Vec::new());
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(false)
            .set_max_row_group_bytes(Some(MAX_ROW_GROUP_BYTES));
        let mut writer =
            ArrowWriter::try_new(file, builder.finish_batch()?.schema(), Some(properties.build()))?;
        self.visit_table_values(vocabularies, table_index, |value, id| {
            row.clear();
            gather_row(id, &mut row);
            builder.values.append_value(value);
            builder.weights.append_value(row[0]);
            builder.vectors.values().append_slice(&row[1..]);
            builder.vectors.append(true);
            if builder.values.len() == BATCH_ROW_COUNT {
                writer.write(&builder.finish_batch()?)?;
            }
            Ok(())
        })?;
        writer.write(&builder.finish_batch()?)?;
        Ok(writer.close().map(drop)?)
    }
}
