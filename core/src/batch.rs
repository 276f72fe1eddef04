//! The encoded examples of one micro-batch, in the shapes of an [`InputSpec`](crate::InputSpec).

use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MicroBatch {
    pub example_count: usize,
    /// The distinct ids that the examples look up, table by table, each table's in order of first appearance.
    pub ids: Vec<u32>,
    /// The offset of each table in `ids`, then the length of `ids`.
    pub table_offsets: Vec<u32>,
    /// One for each field of the input specification.
    pub fields: Vec<FieldLookup>,
    /// `[example_count, value_count]`: the numbers and vectors, transformed and finite.
    pub values: Vec<f32>,
    /// `[label_count, example_count]`, or empty for rows without labels. A missing label is NaN.
    pub labels: Vec<f32>,
    /// Empty if every weight is 1.
    pub weights: Vec<f32>,
    /// The id of each example's group. Empty if the specification has no group column.
    pub group_ids: Vec<u32>,
}

/// The table rows that one field reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FieldLookup {
    /// For each id of each example, its index in [`MicroBatch::ids`].
    pub inverse_indices: Vec<u32>,
    /// For a list, the offset of each example in `inverse_indices`, then the length of that. Otherwise empty.
    pub list_offsets: Vec<u32>,
}

impl MicroBatch {
    /// The part of `ids` that belongs to a table.
    pub fn get_table_range(&self, table_index: usize) -> Range<usize> {
        self.table_offsets[table_index] as usize..self.table_offsets[table_index + 1] as usize
    }
}

impl FieldLookup {
    /// For a list, each example's range of `inverse_indices`.
    pub fn iter_list_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.list_offsets.array_windows().map(|&[start, end]| start as usize..end as usize)
    }

    /// The part of `inverse_indices` that belongs to an example.
    pub fn get_example_indices(&self, example_index: usize) -> &[u32] {
        match &self.list_offsets[..] {
            [] => &self.inverse_indices[example_index..=example_index],
            offsets => {
                &self.inverse_indices[offsets[example_index] as usize..offsets[example_index + 1] as usize]
            }
        }
    }
}
