//! Writes the Parquet files that hold a dataset's rows.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::cast_slice;
use bytes::Bytes;
use parquet::basic::{Encoding, LogicalType, Repetition, Type as PhysicalType};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue};
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::types::{SchemaDescriptor, Type};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::column::Column;
use super::page;
use super::schema::{ColumnRole, Schema};

/// The footer's key for the row groups' checksums.
pub(crate) const CHECKSUMS_KEY: &str = "ferrofm.checksums";
/// Capacity reserved for a page's header, or for its entry in the footer unless the column's name is very
/// long.
const METADATA_BYTES: usize = 256;

/// Extends a row group's checksum by the `rows` of `column`.
pub(super) fn hash_rows(previous_hash: u64, column: &Column, rows: Range<usize>) -> u64 {
    let hash = xxh3_64_with_seed(cast_slice(column.get_cells(rows.clone())), previous_hash);
    if !column.is_list() {
        return hash;
    }
    let lengths = Vec::from_iter(rows.map(|row| column.get_row(row).len() as u32));
    xxh3_64_with_seed(cast_slice(&lengths), hash)
}

fn build_field(name: &str, role: ColumnRole) -> parquet::errors::Result<Arc<Type>> {
    let build_primitive = |name, physical_type, repetition| {
        Type::primitive_type_builder(name, physical_type).with_repetition(repetition).build().map(Arc::new)
    };
    match role {
        ColumnRole::Weight | ColumnRole::Numeric => {
            build_primitive(name, PhysicalType::FLOAT, Repetition::OPTIONAL)
        }
        ColumnRole::List { .. } => {
            let element = build_primitive("element", PhysicalType::INT32, Repetition::REQUIRED)?;
            let entries = Type::group_type_builder("list").with_repetition(Repetition::REPEATED);
            let list = Type::group_type_builder(name)
                .with_repetition(Repetition::REQUIRED)
                .with_logical_type(Some(LogicalType::List))
                .with_fields(vec![Arc::new(entries.with_fields(vec![element]).build()?)]);
            list.build().map(Arc::new)
        }
        _ => build_primitive(name, PhysicalType::INT32, Repetition::REQUIRED),
    }
}

/// Builds a file one complete column at a time. Each column of a row group is one page.
pub(crate) struct RowFileWriter {
    schema: SchemaDescriptor,
    row_group_size: usize,
    next_column_index: usize,
    row_groups: Vec<EncodedRowGroup>,
}

#[derive(Clone, Default)]
struct EncodedRowGroup {
    pages: Vec<(Bytes, ColumnChunkMetaData)>,
    row_count: usize,
    checksum: u64,
}

impl RowFileWriter {
    pub fn new(schema: &Schema, row_count: usize, row_group_size: usize) -> Result<Self> {
        let fields = schema.iter_columns().map(|(name, role)| build_field(name, role));
        let fields = fields.collect::<Result<_, _>>()?;
        Ok(Self {
            schema: SchemaDescriptor::new(Arc::new(
                Type::group_type_builder("rows").with_fields(fields).build()?,
            )),
            row_group_size,
            next_column_index: 0,
            row_groups: vec![EncodedRowGroup::default(); row_count.div_ceil(row_group_size)],
        })
    }

    pub fn write_column(&mut self, column: &Column) -> Result<()> {
        let descriptor = self.schema.column(self.next_column_index);
        self.next_column_index += 1;
        for (first_row, row_group) in (0..).step_by(self.row_group_size).zip(&mut self.row_groups) {
            let rows = first_row..column.count_rows().min(first_row + self.row_group_size);
            let cells = column.get_cells(rows.clone());
            row_group.row_count = rows.len();
            row_group.checksum = hash_rows(row_group.checksum, column, rows.clone());
            let (encoding, values) = match descriptor.physical_type() {
                _ if cells.is_empty() => (Encoding::PLAIN, Vec::new()),
                PhysicalType::INT32 => (Encoding::DELTA_BINARY_PACKED, page::encode_integers(cells)),
                _ => (Encoding::PLAIN, page::encode_floats(cells)),
            };
            let (content, level_count) = if column.is_list() {
                let (levels, level_count) =
                    page::encode_list_levels(&column.list_offsets[rows.start..=rows.end]);
                ([levels, values].concat(), level_count)
            } else {
                (values, cells.len())
            };
            let size = content.len();
            let page = Page::DataPage {
                buf: content.into(),
                num_values: level_count as u32,
                encoding,
                def_level_encoding: Encoding::RLE,
                rep_level_encoding: Encoding::RLE,
                statistics: None,
            };
            let mut bytes = TrackedWrite::new(Vec::with_capacity(size + METADATA_BYTES));
            let page = SerializedPageWriter::new(&mut bytes).write_page(CompressedPage::new(page, size))?;
            let column_chunk = ColumnChunkMetaData::builder(descriptor.clone())
                .set_encodings(vec![Encoding::RLE, encoding])
                .set_num_values(level_count as i64)
                .set_data_page_offset(0)
                .set_total_compressed_size(page.compressed_size as i64)
                .set_total_uncompressed_size(page.uncompressed_size as i64);
            row_group.pages.push((bytes.into_inner()?.into(), column_chunk.build()?));
        }
        Ok(())
    }

    /// Returns the content of the Parquet file, and the checksum of each of its row groups.
    pub fn finish_file(self) -> Result<(Vec<u8>, Vec<u64>)> {
        let pages = self.row_groups.iter().flat_map(|row_group| &row_group.pages);
        let content = Vec::with_capacity(pages.map(|(page, _)| page.len() + METADATA_BYTES).sum());
        let mut file = SerializedFileWriter::new(content, self.schema.root_schema_ptr(), Arc::default())?;
        let checksums = Vec::from_iter(self.row_groups.iter().map(|row_group| row_group.checksum));
        for EncodedRowGroup { pages, row_count, .. } in self.row_groups {
            let mut row_group = file.next_row_group()?;
            for (page, metadata) in pages {
                let column_chunk = ColumnCloseResult {
                    bytes_written: metadata.compressed_size() as u64,
                    rows_written: row_count as u64,
                    metadata,
                    bloom_filter: None,
                    column_index: None,
                    offset_index: None,
                };
                row_group.append_column(&page, column_chunk)?;
            }
            row_group.close()?;
        }
        file.append_key_value_metadata(KeyValue::new(
            CHECKSUMS_KEY.into(),
            serde_json::to_string(&checksums)?,
        ));
        Ok((file.into_inner()?, checksums))
    }
}

#[cfg(test)]
mod tests {
    use ferrofm_core::random::{Purpose, Seed};
    use ferrofm_storage::Location;

    use super::*;
    use crate::format::checksum::hash_row_groups;
    use crate::format::column::Columns;
    use crate::format::row_reader::{FooterCache, RowGroupRequest};

    #[test]
    fn parquet_crate_reads_pages_of_every_length_and_bit_width() {
        let list_names = |prefix, count| Vec::from_iter((0..count).map(|number| format!("{prefix}{number}")));
        let schema = Schema {
            label: "label".into(),
            numeric: list_names("x", 3),
            categorical: [list_names("c", 32), list_names("list", 3)].concat(),
            lists: list_names("list", 3),
            ..Schema::default()
        };
        let directory = tempfile::tempdir().unwrap();
        let file = Location::from_path(directory.path().join("rows")).unwrap();
        for row_count in [1, 2, 7, 8, 9, 32, 33, 34, 128, 129, 130, 257, 1000, 8192] {
            let generate_column = |column: u64| {
                let generate_cell = |seed: Seed| match column {
                    0 => seed.sample_index(2) as u32,
                    // Never, sometimes and always missing.
                    1..=3 if seed.sample_index(2) + 1 < column => f32::NAN.to_bits(),
                    1..=3 => seed.sample_uniform(1e9).to_bits(),
                    _ => seed.sample_index(1 << (column - 4)) as u32,
                };
                Vec::from_iter(
                    (0..row_count).map(|row| generate_cell(Seed::new(row, Purpose::Tests).fold_in(column))),
                )
            };
            // Always empty, short and long.
            let generate_lists = |max_len: u64| {
                let sample_len = |row| Seed::new(row, Purpose::Tests).sample_index(max_len + 1) as u32;
                let mut lists = Column::from_list_lengths(&Vec::from_iter((0..row_count).map(sample_len)));
                lists.cells.iter_mut().zip(0..).for_each(|(cell, index)| *cell = index * 7 % 1000);
                lists
            };
            let columns = (0..schema.get_list_offset() as u64).map(generate_column).map(Column::from);
            let columns = Columns::from_iter(columns.chain([0, 2, 100].map(generate_lists)));
            let mut writer = RowFileWriter::new(&schema, row_count as usize, 8192).unwrap();
            columns.iter().for_each(|cells| writer.write_column(cells).unwrap());
            let (content, checksums) = writer.finish_file().unwrap();
            file.write(content).unwrap();
            let mut actual = vec![Column::default(); schema.count_columns()];
            // The footer is larger than `footer_bytes` for the small row counts, and smaller for the others.
            let request = RowGroupRequest {
                index_in_file: 0,
                file_checksum: hash_row_groups(&checksums),
                footer_bytes: 8 * row_count,
                footer_cache: FooterCache::default(),
            };
            let row_group = file.start_task(|file| request.fetch_row_group(file)).wait().unwrap();
            row_group.decode_columns(&file, &mut actual).unwrap();
            assert!(actual == columns, "{row_count} rows");
        }
    }
}
