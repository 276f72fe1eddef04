//! Flattens Parquet's structs: each member is a column with a dotted name, such as `item.price`.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, StructArray};
use arrow_schema::{DataType, Field, FieldRef, Fields};

/// The columns of a file that has these top-level `fields`, in order.
pub(super) fn flatten_fields(fields: &Fields) -> Vec<Field> {
    let flatten_field = |field: &FieldRef| match field.data_type() {
        DataType::Struct(members) => Vec::from_iter(flatten_fields(members).into_iter().map(|member| {
            let name = format!("{}.{}", field.name().trim(), member.name().trim());
            member.with_name(name).with_nullable(true)
        })),
        _ => vec![field.as_ref().clone()],
    };
    fields.iter().flat_map(flatten_field).collect()
}

/// The arrays of the columns in `arrays`. Each member of a null struct is null.
pub(super) fn flatten_arrays(arrays: &[ArrayRef]) -> Vec<ArrayRef> {
    let flatten_array = |array: &ArrayRef| {
        let Some(array) = array.as_struct_opt() else { return vec![array.clone()] };
        // The reader leaves the struct's nulls out of a required member only. `flatten` would panic on a member whose
        // type is null.
        let add_nulls = |(field, member): (&FieldRef, &ArrayRef)| match field.is_nullable() {
            true => vec![member.clone()],
            false => {
                StructArray::new([field.clone()].into(), vec![member.clone()], array.nulls().cloned())
                    .flatten()
                    .1
            }
        };
        flatten_arrays(&Vec::from_iter(array.fields().iter().zip(array.columns()).flat_map(add_nulls)))
    };
    arrays.iter().flat_map(flatten_array).collect()
}

/// Returns `fields` with each column's type replaced by `map_type`, which is called in the columns' order.
pub(super) fn map_column_types(fields: &Fields, map_type: &mut impl FnMut(&DataType) -> DataType) -> Fields {
    let map_field = |field: &FieldRef| {
        field.as_ref().clone().with_data_type(match field.data_type() {
            DataType::Struct(members) => DataType::Struct(map_column_types(members, map_type)),
            data_type => map_type(data_type),
        })
    };
    fields.iter().map(map_field).collect()
}

/// The Parquet leaves of each of the flattened `columns`: one, unless it is a map or a list of structs.
pub(super) fn list_leaf_ranges(columns: &[Field]) -> Vec<Range<usize>> {
    let mut leaf_count = 0;
    let take_leaves = |column: &Field| {
        let first_leaf = leaf_count;
        leaf_count += count_leaves(column.data_type());
        first_leaf..leaf_count
    };
    columns.iter().map(take_leaves).collect()
}

fn count_leaves(data_type: &DataType) -> usize {
    match data_type {
        DataType::Struct(members) => members.iter().map(|member| count_leaves(member.data_type())).sum(),
        DataType::List(element) | DataType::Map(element, _) => count_leaves(element.data_type()),
        _ => 1,
    }
}
