//! Encodes columns of rows as a [`MicroBatch`]: transformed values, and ids de-duplicated per embedding
//! table.

use std::hint::select_unpredictable;
use std::ops::Range;

use bytemuck::cast_slice;
use ferrofm_core::{FieldLookup, InputSpec, MicroBatch};
use foldhash::fast::RandomState;
use hashbrown::HashMap;

use crate::features::Features;
use crate::features::field::{Field, FieldKind, find_bucket_id};
use crate::format::column::{Column, Columns};
use crate::format::schema::{MISSING_ID, decode_label};

/// The ids of a table with at most this many rows index an array, which is faster than hashing them.
const MAX_ARRAY_ROW_COUNT: u32 = 1 << 16;
const ABSENT_INDEX: u32 = u32::MAX;

/// Holds the assignment of fields to tables, and the buffers that encoding reuses.
pub(crate) struct BatchEncoder {
    /// For each table, the indices of the fields that look it up.
    table_fields: Vec<Vec<usize>>,
    /// For each id that the current table has so far, its index in [`MicroBatch::ids`].
    id_indices: HashMap<u32, u32, RandomState>,
    /// The same for a small table, by id. Every entry is [`ABSENT_INDEX`] between two tables.
    id_index_array: Vec<u32>,
    /// A field's ids, where they are not a column's cells.
    derived_ids: Vec<u32>,
    transformed_values: Vec<f32>,
}

impl BatchEncoder {
    pub fn new(features: &Features) -> Self {
        // The embedding dimension has no effect on a micro-batch.
        Self::from_spec(&features.build_input_spec(0))
    }

    /// The fields of `spec` are those of [`Features::fields`], and then the histories.
    fn from_spec(spec: &InputSpec) -> Self {
        let mut table_fields = vec![Vec::new(); spec.tables.len()];
        for (field_index, (_, table_index)) in spec.iter_fields().enumerate() {
            table_fields[table_index].push(field_index);
        }
        Self {
            table_fields,
            id_indices: HashMap::default(),
            id_index_array: vec![ABSENT_INDEX; MAX_ARRAY_ROW_COUNT as usize],
            derived_ids: Vec::new(),
            transformed_values: Vec::new(),
        }
    }

    /// Encodes every row of `columns`, in micro-batches of at most `max_example_count` examples.
    pub fn encode_batches(
        &mut self,
        features: &Features,
        columns: &Columns,
        max_example_count: usize,
    ) -> Vec<MicroBatch> {
        let (row_count, batch_size) = (columns[0].count_rows(), max_example_count.max(1));
        let batches = (0..row_count).step_by(batch_size).map(|start| {
            let mut batch = MicroBatch::default();
            self.encode_batch(
                features,
                columns,
                start..row_count.min(start.saturating_add(batch_size)),
                &mut batch,
            );
            batch
        });
        batches.collect()
    }

    /// Overwrites `batch` with the `rows` of `columns`.
    pub fn encode_batch(
        &mut self,
        features: &Features,
        columns: &Columns,
        rows: Range<usize>,
        batch: &mut MicroBatch,
    ) {
        let (schema, example_count) = (features.schema(), rows.len());
        let get_cells = |column_index: usize| columns[column_index].get_cells(rows.clone());
        let get_numbers = |numeric_index: usize| {
            cast_slice::<u32, f32>(get_cells(schema.get_numeric_offset() + numeric_index))
        };

        batch.example_count = example_count;
        batch.labels.clear();
        for label_index in 0..schema.count_labels() {
            batch.labels.extend(get_cells(label_index).iter().copied().map(decode_label));
        }
        batch.weights.clear();
        batch.weights.extend_from_slice(cast_slice(schema.get_weight_index().map_or_default(get_cells)));
        batch.group_ids.clear();
        batch.group_ids.extend_from_slice(schema.get_group_index().map_or_default(get_cells));

        let value_count = features.get_value_count();
        batch.values.resize(example_count * value_count, 0.0);
        for (value_index, transform) in features.value_transforms().iter().enumerate() {
            transform.transform_column(get_numbers(transform.column_index), &mut self.transformed_values);
            for (example, &value) in batch.values.chunks_exact_mut(value_count).zip(&self.transformed_values)
            {
                example[value_index] = value;
            }
        }

        batch.fields.resize_with(features.fields().len() + schema.histories.len(), FieldLookup::default);
        batch.ids.clear();
        batch.table_offsets.clear();
        batch.table_offsets.push(0);
        for field_indices in &self.table_fields {
            let table_start = batch.ids.len();
            // The first field of a table is the one that owns it.
            let is_small = features.fields()[field_indices[0]].row_count <= MAX_ARRAY_ROW_COUNT;
            for &field_index in field_indices {
                let lookup = &mut batch.fields[field_index];
                let column_index = match features.fields().get(field_index) {
                    Some(field) => schema.get_categorical_offset() + field.column_index,
                    None => schema.get_history_offset() + field_index - features.fields().len(),
                };
                let ids = match features.fields().get(field_index) {
                    Some(Field { kind: FieldKind::Bucket { edges }, column_index, .. }) => {
                        let numbers = get_numbers(*column_index);
                        self.derived_ids.clear();
                        self.derived_ids.extend(numbers.iter().map(|&number| find_bucket_id(edges, number)));
                        &self.derived_ids
                    }
                    _ if column_index >= schema.get_list_offset() => {
                        let offsets = &mut lookup.list_offsets;
                        select_list_ids(&columns[column_index], rows.clone(), offsets, &mut self.derived_ids)
                    }
                    _ => get_cells(column_index),
                };
                if is_small {
                    deduplicate_with_array(ids, &mut self.id_index_array, &mut batch.ids, lookup);
                } else {
                    deduplicate_with_map(ids, &mut self.id_indices, &mut batch.ids, lookup);
                }
            }
            if is_small {
                batch.ids[table_start..]
                    .iter()
                    .for_each(|&id| self.id_index_array[id as usize] = ABSENT_INDEX);
            } else {
                self.id_indices.clear();
            }
            batch.table_offsets.push(batch.ids.len() as u32);
        }
    }
}

/// Returns the ids in the `rows` of `lists` that are not missing, and sets the rows' `offsets` in them.
fn select_list_ids<'a>(
    lists: &'a Column,
    rows: Range<usize>,
    offsets: &mut Vec<u32>,
    buffer: &'a mut Vec<u32>,
) -> &'a [u32] {
    offsets.clear();
    offsets.push(0);
    let ids = lists.get_cells(rows.clone());
    if !ids.contains(&MISSING_ID) {
        offsets.extend(rows.clone().map(|row| lists.get_cell_range(rows.start..row + 1).len() as u32));
        return ids;
    }
    buffer.clear();
    for row in rows {
        buffer.extend(lists.get_row(row).iter().filter(|&&id| id != MISSING_ID));
        offsets.push(buffer.len() as u32);
    }
    buffer
}

/// Appends to `distinct_ids` each of `ids` that `id_indices` lacks, and sets the inverse indices of `lookup`.
fn deduplicate_with_map(
    ids: &[u32],
    id_indices: &mut HashMap<u32, u32, RandomState>,
    distinct_ids: &mut Vec<u32>,
    lookup: &mut FieldLookup,
) {
    // A load factor of at most a half keeps the probes short.
    id_indices.reserve(2 * ids.len());
    lookup.inverse_indices.clear();
    lookup.inverse_indices.extend(ids.iter().map(|&id| {
        *id_indices.entry(id).or_insert_with(|| {
            distinct_ids.push(id);
            (distinct_ids.len() - 1) as u32
        })
    }));
}

/// As [`deduplicate_with_map`]. Whether an id is new cannot be predicted, so nothing branches on it.
fn deduplicate_with_array(
    ids: &[u32],
    id_indices: &mut [u32],
    distinct_ids: &mut Vec<u32>,
    lookup: &mut FieldLookup,
) {
    let mut distinct_count = distinct_ids.len();
    distinct_ids.resize(distinct_count + ids.len(), 0);
    lookup.inverse_indices.resize(ids.len(), 0);
    for (&id, inverse_index) in ids.iter().zip(&mut lookup.inverse_indices) {
        let index = &mut id_indices[id as usize];
        let is_new = *index == ABSENT_INDEX;
        *index = select_unpredictable(is_new, distinct_count as u32, *index);
        (*inverse_index, distinct_ids[distinct_count]) = (*index, id);
        distinct_count += usize::from(is_new);
    }
    distinct_ids.truncate(distinct_count);
}

#[cfg(test)]
mod tests {
    use ferrofm_core::FeatureKind;
    use serde_json::json;

    use super::*;

    #[test]
    fn fields_that_share_a_table_are_deduplicated_together() {
        check_deduplication(10);
        check_deduplication(MAX_ARRAY_ROW_COUNT + 1);
    }

    fn check_deduplication(row_count: u32) {
        let names = ["item", "site", "last_item"];
        let kind = json!({"category": {"stand_ins_from": null, "rare_rate": 0.0}});
        let fields = [0, 1, 2]
            .map(|index| json!({"name": names[index], "rows": row_count, "column": index, "kind": kind}));
        let schema =
            json!({"label": "y", "numeric": [], "categorical": names, "source": [], "decimal_comma": false});
        let features = json!({"dataset": "", "schema": schema, "fields": fields, "values": []});
        let features: Features = serde_json::from_value(features).unwrap();
        let columns =
            [[0, 1, 0], [5, 7, 5], [7, 7, 2], [7, 9, 5]].map(|cells| cells.to_vec().into()).to_vec();
        let encode_with = |mut encoder: BatchEncoder| {
            let batch = encoder.encode_batches(&features, &columns, 3).remove(0);
            let inverse_indices = Vec::from_iter(batch.fields.into_iter().map(|field| field.inverse_indices));
            (batch.ids, batch.table_offsets, inverse_indices)
        };

        let mut spec = InputSpec::new("y");
        let (site_table, item_table) = (spec.add_table("site", 10, 4), spec.add_table("item", 10, 4));
        for (name, table_index) in names.into_iter().zip([item_table, site_table, item_table]) {
            spec.add_feature(name, FeatureKind::Id { table_index });
        }
        let (ids, table_offsets, inverse_indices) = encode_with(BatchEncoder::from_spec(&spec));
        assert_eq!((ids, table_offsets), (vec![7, 2, 5, 7, 9], vec![0, 2, 5]));
        assert_eq!(inverse_indices, [[2, 3, 2], [0, 0, 1], [3, 4, 2]]);

        let (ids, table_offsets, _) = encode_with(BatchEncoder::new(&features));
        assert_eq!((ids, table_offsets), (vec![5, 7, 7, 2, 7, 9, 5], vec![0, 2, 4, 7]));
    }
}
