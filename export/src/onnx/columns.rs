//! From raw column values to table ids and numeric values: vocabularies, times, buckets and numeric transforms.

use std::path::Path;

use anyhow::{Result, ensure};
use ferrofm_datasets::{
    FIRST_ID, FieldKind, MISSING_ID, NumericFunction, NumericTransform, OOV_ID, TimePart,
};
use prost::encoding::{WireType, encode_key, encode_varint};

use super::builder::{MAX_FILE_SIZE, OnnxBuilder, ValueId};
use super::proto::{self, Attribute, CellShape, DOUBLE, FLOAT, INT64, STRING};
use super::stream::{MessageStream, SpillBuffer};
use crate::model::TrainedModel;

/// The features of `n` examples, in the order of the input specification.
pub struct ColumnInputs {
    pub fields: Vec<FieldIds>,
    /// Each is `[n, its width]`.
    pub values: Vec<ValueId>,
}

#[derive(Clone, Copy)]
pub struct FieldIds {
    /// Rows of the field's table, as int64: `[n]`, or `[n, entries]` for a list.
    pub ids: ValueId,
    /// For a list, `[n, entries]` of bool: false for padding, which may be anywhere.
    pub is_present: Option<ValueId>,
}

/// Declares one input per column. Large vocabularies are encoded into unnamed files in `spill_directory`.
pub fn add_inputs<'a>(
    onnx: &mut OnnxBuilder<'a>,
    model: &'a TrainedModel,
    takes_ids: bool,
    spill_directory: &Path,
) -> Result<ColumnInputs> {
    let (features, schema) = (model.features, model.features.schema());
    let output_names = model.graph.input_spec.list_output_names();
    let declare_input = |onnx: &mut OnnxBuilder, column: &String, data_type, shape| {
        let mut name = column.clone();
        // An input cannot be nameless, or share an output's name.
        while name.is_empty()
            || output_names.contains(&name)
            || name != *column && schema.source_columns.contains(&name)
        {
            name.push('_');
        }
        onnx.add_input(&name, data_type, shape)
    };
    let mut vocabulary_bytes = 0;
    let mut add_id_input = |onnx: &mut OnnxBuilder<'a>, column, field_index: usize, shape| {
        let cells = declare_input(onnx, column, if takes_ids { INT64 } else { STRING }, shape);
        let ids = if takes_ids {
            replace_unknown_ids(onnx, cells, features.fields()[field_index].row_count)
        } else {
            let max_bytes = MAX_FILE_SIZE.saturating_sub(vocabulary_bytes);
            let attributes = encode_vocabulary(model, field_index, spill_directory, max_bytes)?;
            vocabulary_bytes += attributes.byte_count;
            onnx.add_op_with_streamed_attributes("LabelEncoder", &[cells], attributes)
        };
        let is_present =
            (shape == CellShape::List).then(|| onnx.apply_integers("Greater", ids, &[MISSING_ID.into()]));
        anyhow::Ok(FieldIds { ids, is_present })
    };

    let scalar_names = schema.get_scalar_names().iter();
    let numbers =
        Vec::from_iter(scalar_names.map(|column| declare_input(onnx, column, FLOAT, CellShape::Scalar)));
    let mut fields = Vec::new();
    for column in schema.get_category_names() {
        fields.push(add_id_input(onnx, column, fields.len(), CellShape::Scalar)?);
    }
    for time in &schema.times {
        let seconds = declare_input(onnx, &time.name, DOUBLE, CellShape::Scalar);
        for part in TimePart::ALL {
            let ids = add_time_part_ids(onnx, model, fields.len(), seconds, part)?;
            fields.push(FieldIds { ids, is_present: None });
        }
    }
    for column in &schema.lists {
        fields.push(add_id_input(onnx, column, fields.len(), CellShape::List)?);
    }
    for field in features.fields() {
        if let FieldKind::Bucket { edges } = &field.kind {
            let ids = add_bucket_ids(onnx, numbers[field.column_index], edges);
            fields.push(FieldIds { ids, is_present: None });
        }
    }
    for history in &schema.histories {
        fields.push(add_id_input(onnx, &history.name, schema.find_item_index(history), CellShape::List)?);
    }

    let mut values = Vec::new();
    let mut transforms = features.value_transforms();
    while let Some((transform, rest)) = transforms.split_first()
        && let Some(&number) = numbers.get(transform.column_index)
    {
        let transformed = add_numeric_transforms(onnx, number, &transforms[..1]);
        values.push(onnx.apply_integers("Unsqueeze", transformed, &[1]));
        transforms = rest;
    }
    for vector in &schema.vectors {
        let elements = declare_input(onnx, &vector.name, FLOAT, CellShape::Vector(vector.len));
        values.push(add_numeric_transforms(onnx, elements, &transforms[..vector.len]));
        transforms = &transforms[vector.len..];
    }
    Ok(ColumnInputs { fields, values })
}

/// The ids of the field at `field_index`, which is this `part` of the Unix time in `seconds`.
fn add_time_part_ids(
    onnx: &mut OnnxBuilder,
    model: &TrainedModel,
    field_index: usize,
    seconds: ValueId,
    part: TimePart,
) -> Result<ValueId> {
    let mut id_table = vec![i64::from(OOV_ID); part.value_count as usize];
    model.features.visit_vocabulary(model.vocabularies, field_index, |value, id| {
        if let Some(entry) = value.parse().ok().and_then(|index: usize| id_table.get_mut(index)) {
            *entry = id.into();
        }
        Ok(())
    })?;
    let period = onnx.add_integers(&[part.seconds_per_value]);
    let period = onnx.cast_value(period, DOUBLE);
    let quotient = onnx.add_op("Div", &[seconds, period]);
    let quotient = onnx.add_op("Floor", &[quotient]);
    let quotient = onnx.cast_value(quotient, INT64);
    let shifted = onnx.apply_integers("Add", quotient, &[part.epoch_value]);
    // The remainder has the divisor's sign, so it is an index whatever integer a NaN was cast to.
    let operands = [onnx.add_integers(&id_table), onnx.apply_integers("Mod", shifted, &[part.value_count])];
    let ids = onnx.add_op("Gather", &operands);
    Ok(replace_missing_ids(onnx, ids, seconds))
}

/// Gives the id of a missing cell wherever `x` is NaN.
fn replace_missing_ids(onnx: &mut OnnxBuilder, ids: ValueId, x: ValueId) -> ValueId {
    let (is_missing, missing) = (onnx.add_op("IsNaN", &[x]), onnx.add_integers(&[MISSING_ID.into()]));
    onnx.add_op("Where", &[is_missing, missing, ids])
}

/// Encodes the attributes of the `LabelEncoder` for the field at `field_index`. Fails once they exceed `max_bytes`.
fn encode_vocabulary(
    model: &TrainedModel,
    field_index: usize,
    spill_directory: &Path,
    max_bytes: usize,
) -> Result<MessageStream<'static>> {
    let (mut keys, mut ids) = (SpillBuffer::new(spill_directory), SpillBuffer::new(spill_directory));
    model.features.visit_spellings(model.vocabularies, field_index, |text, id| {
        keys.append_element(|buffer| {
            encode_key(proto::ATTRIBUTE_STRINGS_TAG, WireType::LengthDelimited, buffer);
            encode_varint(text.len() as u64, buffer);
            buffer.extend_from_slice(text.as_bytes());
        })?;
        ids.append_element(|buffer| encode_varint(id.into(), buffer))?;
        ensure!(
            keys.byte_count + ids.byte_count < max_bytes,
            "the vocabularies are too large for an ONNX graph, which cannot pass 2 GB. With option `ids` the \
             graph takes ids in place of text, and option `format` safetensors writes the vocabularies that give \
             them. A higher option `min_count` in training makes them smaller"
        );
        Ok(())
    })?;
    let (mut packed_ids, mut attributes) = (MessageStream::default(), MessageStream::default());
    packed_ids.append_field(proto::ATTRIBUTE_INTS_TAG, ids.into_stream()?);
    for attribute in [
        Attribute::encode_list("keys_strings", proto::STRINGS_ATTRIBUTE_KIND, keys.into_stream()?),
        Attribute::encode_list("values_int64s", proto::INTS_ATTRIBUTE_KIND, packed_ids),
        MessageStream::from_message(&Attribute::from_int("default_int64", OOV_ID.into())),
    ] {
        attributes.append_field(proto::NODE_ATTRIBUTE_TAG, attribute);
    }
    Ok(attributes)
}

/// An id outside the table is out of vocabulary.
fn replace_unknown_ids(onnx: &mut OnnxBuilder, id: ValueId, row_count: u32) -> ValueId {
    let bounds = [
        onnx.apply_integers("GreaterOrEqual", id, &[0]),
        onnx.apply_integers("Less", id, &[row_count.into()]),
    ];
    let (is_known, oov_id) = (onnx.add_op("And", &bounds), onnx.add_integers(&[OOV_ID.into()]));
    onnx.add_op("Where", &[is_known, id, oov_id])
}

fn add_bucket_ids(onnx: &mut OnnxBuilder, x: ValueId, edges: &[f32]) -> ValueId {
    // Every number is at or above the first of these edges, so the count is one too high.
    let edges = onnx.add_floats(&[&[f32::NEG_INFINITY], edges].concat());
    let column = onnx.apply_integers("Unsqueeze", x, &[1]);
    let is_above_edge = onnx.add_op("GreaterOrEqual", &[column, edges]);
    let is_above_edge = onnx.cast_value(is_above_edge, INT64);
    let axes = onnx.add_integers(&[1]);
    let count = onnx.add_op_with_attributes(
        "ReduceSum",
        &[is_above_edge, axes],
        vec![Attribute::from_int("keepdims", 0)],
    );
    let id = onnx.apply_integers("Add", count, &[i64::from(FIRST_ID) - 1]);
    replace_missing_ids(onnx, id, x)
}

/// Applies one transform to a number, or one to each element of a vector. They all have the same function.
fn add_numeric_transforms(onnx: &mut OnnxBuilder, raw: ValueId, transforms: &[NumericTransform]) -> ValueId {
    let add_parameters = |onnx: &mut OnnxBuilder, get_parameter: fn(&NumericTransform) -> f32| {
        onnx.add_floats(&Vec::from_iter(transforms.iter().map(get_parameter)))
    };
    let (is_missing, missing) =
        (onnx.add_op("IsNaN", &[raw]), add_parameters(onnx, |transform| transform.fill_value));
    let x = onnx.add_op("Where", &[is_missing, missing, raw]);
    // Infinity becomes the largest float32, as 1e300 does in a file.
    let x = onnx.clamp_value(x, f32::MIN, f32::MAX);
    let add_log1p = |onnx: &mut OnnxBuilder, x| {
        let shifted = onnx.apply_float("Add", x, 1.0);
        onnx.add_op("Log", &[shifted])
    };
    let mapped = match transforms[0].function {
        NumericFunction::Identity => x,
        NumericFunction::IsMissing => onnx.cast_value(is_missing, FLOAT),
        NumericFunction::SignedLog => {
            let magnitude = onnx.add_op("Abs", &[x]);
            let factors = [onnx.add_op("Sign", &[x]), add_log1p(onnx, magnitude)];
            onnx.add_op("Mul", &factors)
        }
        NumericFunction::KerasLog => {
            let operands =
                [onnx.apply_float("Greater", x, -1.0), add_log1p(onnx, x), onnx.add_floats(&[-1.0])];
            onnx.add_op("Where", &operands)
        }
    };
    let shift = add_parameters(onnx, |transform| transform.shift);
    let shifted = onnx.add_op("Sub", &[mapped, shift]);
    let scale = add_parameters(onnx, |transform| transform.scale);
    let scaled = onnx.add_op("Mul", &[shifted, scale]);
    onnx.clamp_value(scaled, -NumericTransform::LIMIT, NumericTransform::LIMIT)
}
