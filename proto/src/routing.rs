//! Partitions a list of table rows among the shards, by `id % shard_count`.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use ferrofm_config::WireDtype;
use ferrofm_core::{ShardIndex, TableSpec};

use crate::messages::EmbeddingIndices;
use crate::packed::{AlignedFloats, encode_wire_dtype, iter_integers, pack_values};

/// Maps between the *row buffer* of a list of ids and each shard's part of it.
///
/// The row buffer has one row for each id, end to end in the order of the ids, each with its table's row
/// width.
#[derive(Default)]
pub struct ShardRouting {
    shards: Vec<ShardRows>,
    row_widths: Vec<usize>,
    buffer_len: usize,
}

/// The rows that one shard holds.
struct ShardRows {
    indices: EmbeddingIndices,
    /// The offset of each row in the row buffer. Empty for a single shard, whose part is the entire buffer.
    buffer_offsets: Vec<usize>,
    value_count: usize,
}

impl ShardRouting {
    /// `ids` are grouped by table. `table_offsets` has the offset of each of `tables` in `ids`, then the
    /// length.
    pub fn new(tables: &[TableSpec], ids: &[u32], table_offsets: &[u32], shard_count: usize) -> Self {
        assert_eq!(table_offsets.len(), tables.len() + 1, "expected one offset per table, then the length");
        Self::from_row_widths(
            tables.iter().map(TableSpec::get_row_width).collect(),
            ids,
            table_offsets,
            shard_count,
        )
    }

    pub(crate) fn from_row_widths(
        row_widths: Vec<usize>,
        ids: &[u32],
        table_offsets: &[u32],
        shard_count: usize,
    ) -> Self {
        let table_ids = table_offsets.windows(2).map(|pair| &ids[pair[0] as usize..pair[1] as usize]);
        let mut builders = Vec::new();
        if shard_count == 1 {
            let row_counts = table_ids.map(|ids| ids.len() as u32).collect();
            builders.push(ShardRowsBuilder {
                row_counts,
                row_indices: ids.to_vec(),
                buffer_offsets: Vec::new(),
            });
        } else {
            // An even share and a margin, so that the vectors rarely grow.
            let capacity = ids.len() / shard_count + ids.len() / 8;
            builders.resize_with(shard_count, || ShardRowsBuilder {
                row_counts: vec![0; row_widths.len()],
                row_indices: Vec::with_capacity(capacity),
                buffer_offsets: Vec::with_capacity(capacity),
            });
            let mut buffer_offset = 0;
            for (table_index, (ids, row_width)) in table_ids.zip(&row_widths).enumerate() {
                for id in ids {
                    let builder = &mut builders[(id % shard_count as u32) as usize];
                    builder.row_counts[table_index] += 1;
                    builder.row_indices.push(id / shard_count as u32);
                    builder.buffer_offsets.push(buffer_offset);
                    buffer_offset += row_width;
                }
            }
        }
        let shards = Vec::from_iter(builders.into_iter().map(|builder| builder.into_shard_rows(&row_widths)));
        Self { buffer_len: shards.iter().map(|shard| shard.value_count).sum(), shards, row_widths }
    }

    /// The routing of no rows.
    pub fn new_empty(tables: &[TableSpec], shard_count: usize) -> Self {
        Self::new(tables, &[], &vec![0; tables.len() + 1], shard_count)
    }

    pub fn get_shard_count(&self) -> usize {
        self.shards.len()
    }

    /// The rows to request from one shard. The result shares its bytes with `self`.
    pub fn get_indices(&self, shard_index: ShardIndex) -> EmbeddingIndices {
        self.shards[shard_index.to_usize()].indices.clone()
    }

    /// Splits `row_buffer` into each shard's indices and rows, with the rows in `dtype`.
    pub fn scatter_rows<'a>(
        &self,
        row_buffer: impl Into<Cow<'a, [f32]>>,
        dtype: WireDtype,
    ) -> Vec<(EmbeddingIndices, Bytes)> {
        let row_buffer = row_buffer.into();
        let encode_rows =
            |shard: &ShardRows, rows| (shard.indices.clone(), encode_wire_dtype(dtype, pack_values(rows)));
        if let [shard] = &self.shards[..] {
            return vec![encode_rows(shard, row_buffer.into_owned())];
        }
        let select_rows = |shard: &ShardRows| {
            let mut rows = Vec::with_capacity(shard.value_count);
            self.visit_rows(shard, |range| rows.extend_from_slice(&row_buffer[range]));
            encode_rows(shard, rows)
        };
        self.shards.iter().map(select_rows).collect()
    }

    /// Builds the row buffer. `get_shard_rows(shard_index, value_count)` returns that many packed float32.
    pub(crate) fn gather_rows<E>(
        &self,
        get_shard_rows: impl Fn(ShardIndex, usize) -> Result<Bytes, E>,
    ) -> Result<AlignedFloats, E> {
        if self.shards.len() == 1 {
            return get_shard_rows(ShardIndex(0), self.buffer_len).map(AlignedFloats::from);
        }
        let mut row_buffer = vec![0.0f32; self.buffer_len];
        let buffer_bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut row_buffer);
        for (index, shard) in (0..).zip(&self.shards) {
            let rows = get_shard_rows(ShardIndex(index), shard.value_count)?;
            let mut remaining = &rows[..];
            self.visit_rows(shard, |range| {
                let row;
                (row, remaining) = remaining.split_at(4 * range.len());
                buffer_bytes[4 * range.start..4 * range.end].copy_from_slice(row);
            });
        }
        Ok(pack_values(row_buffer).into())
    }

    /// Calls `visit_row` with the range in the row buffer of each row of `shard`, which is one of several.
    fn visit_rows(&self, shard: &ShardRows, mut visit_row: impl FnMut(Range<usize>)) {
        let mut remaining = &shard.buffer_offsets[..];
        for (row_count, &row_width) in iter_integers(&shard.indices.row_counts).zip(&self.row_widths) {
            let offsets;
            (offsets, remaining) = remaining.split_at(row_count as usize);
            offsets.iter().for_each(|&offset| visit_row(offset..offset + row_width));
        }
    }
}

struct ShardRowsBuilder {
    row_counts: Vec<u32>,
    row_indices: Vec<u32>,
    buffer_offsets: Vec<usize>,
}

impl ShardRowsBuilder {
    fn into_shard_rows(self, row_widths: &[usize]) -> ShardRows {
        let Self { row_counts, row_indices, buffer_offsets } = self;
        let value_count =
            row_counts.iter().zip(row_widths).map(|(&count, width)| count as usize * width).sum();
        let indices =
            EmbeddingIndices { row_counts: pack_values(row_counts), row_indices: pack_values(row_indices) };
        ShardRows { indices, buffer_offsets, value_count }
    }
}

#[cfg(test)]
mod tests {
    use ferrofm_core::InputSpec;

    use super::*;
    use crate::packed::iter_floats;

    #[test]
    fn scatter_and_gather_use_each_tables_row_width() {
        let mut spec = InputSpec::new("label");
        for embedding_dim in [0, 5, 2] {
            spec.add_table("table", 10, embedding_dim);
        }
        // Table 0 has the ids 3 and 4, table 1 has none, and table 2 has 6 and 1.
        let route_ids =
            |shard_count| ShardRouting::new(&spec.tables, &[3, 4, 6, 1], &[0, 2, 2, 4], shard_count);
        let row_buffer = vec![3.0, 4.0, 6.0, 6.1, 6.2, 1.0, 1.1, 1.2];

        let (indices, rows) = &route_ids(2).scatter_rows(row_buffer.clone(), WireDtype::Fp32)[1];
        assert_eq!(Vec::from_iter(iter_integers(&indices.row_counts)), [1, 0, 1]);
        assert_eq!(Vec::from_iter(iter_integers(&indices.row_indices)), [1, 0]);
        assert_eq!(Vec::from_iter(iter_floats(rows)), [3.0, 1.0, 1.1, 1.2]);

        for routing in (1..6).map(route_ids) {
            let scattered = routing.scatter_rows(row_buffer.clone(), WireDtype::Fp32);
            let gathered =
                routing.gather_rows(|shard_index, _| anyhow::Ok(scattered[shard_index.to_usize()].1.clone()));
            assert_eq!(*gathered.unwrap(), row_buffer);
        }
    }
}
