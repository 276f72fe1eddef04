//! The weights as safetensors, the vocabularies as Parquet, and the rest as JSON.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::iter::repeat_n;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::builder::{Int64Builder, StringBuilder};
use arrow_array::{Array, ArrayRef, RecordBatch, StringArray};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::model::{NamedTensor, TrainedModel};

/// What [`write_safetensors`] writes. The weights are last.
pub const SAFETENSORS_FILES: [&str; 3] = ["model.json", "vocabularies.parquet", "model.safetensors"];

pub fn write_safetensors(model: &TrainedModel, directory: &Path) -> Result<()> {
    let [description, vocabularies, weights] = SAFETENSORS_FILES.map(|name| directory.join(name));
    let json = serde_json::json!({
        "model_sha256": model.sha256,
        "model": model.config,
        "inputs": model.graph.input_spec,
        "fields": model.features.fields(),
        "values": model.features.value_transforms(),
    });
    std::fs::write(description, serde_json::to_vec_pretty(&json)?)?;
    write_vocabularies(model, File::create(vocabularies)?)?;

    let parameters = model.graph.layout.parameters.iter().map(|parameter| model.get_parameter(parameter));
    let tables = (0..model.tables.len()).map(|index| model.get_table(index));
    write_tensors(parameters.chain(tables).collect(), File::create(weights)?)
}

/// Writes the bytes that [`safetensors::serialize`] would, which needs each tensor as one slice in memory.
fn write_tensors(mut tensors: Vec<NamedTensor>, file: File) -> Result<()> {
    tensors.sort_by(|left, right| left.name.cmp(&right.name));
    let mut end_offset = 0;
    let describe_tensor = |NamedTensor { name, shape, .. }: &NamedTensor| {
        let offset = end_offset;
        end_offset += 4 * shape.iter().product::<usize>();
        (
            name.clone(),
            TensorInfo { dtype: Dtype::F32, shape: shape.clone(), data_offsets: (offset, end_offset) },
        )
    };
    let mut header =
        serde_json::to_vec(&Metadata::new(None, tensors.iter().map(describe_tensor).collect())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut writer = BufWriter::new(file);
    writer.write_all(&(header.len() as u64).to_le_bytes())?;
    writer.write_all(&header)?;
    tensors.iter().flat_map(|tensor| &tensor.segments).try_for_each(|segment| writer.write_all(segment))?;
    Ok(writer.flush()?)
}

/// Writes the values that have a table row.
fn write_vocabularies(model: &TrainedModel, file: File) -> Result<()> {
    const BATCH_ROW_COUNT: usize = 1 << 12;
    const MAX_ROW_GROUP_BYTES: usize = 16 << 20;
    let finish_batch = |column: &str, values: &mut StringBuilder, ids: &mut Int64Builder| {
        let values = values.finish();
        RecordBatch::try_from_iter([
            ("column", Arc::new(StringArray::from_iter_values(repeat_n(column, values.len()))) as ArrayRef),
            ("value", Arc::new(values)),
            ("id", Arc::new(ids.finish())),
        ])
    };
    let (mut values, mut ids) = (StringBuilder::new(), Int64Builder::new());
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_bytes(Some(MAX_ROW_GROUP_BYTES));
    let schema = finish_batch("", &mut values, &mut ids)?.schema();
    let mut writer = ArrowWriter::try_new(file, schema, Some(properties.build()))?;
    for (field_index, column) in model.features.schema().categorical.iter().enumerate() {
        model.features.visit_vocabulary(model.vocabularies, field_index, |value, id| {
            values.append_value(value);
            ids.append_value(id.into());
            if ids.values_slice().len() == BATCH_ROW_COUNT {
                writer.write(&finish_batch(column, &mut values, &mut ids)?)?;
            }
            Ok(())
        })?;
        writer.write(&finish_batch(column, &mut values, &mut ids)?)?;
    }
    Ok(writer.close().map(drop)?)
}
