//! Reads the Parquet files that hold a dataset's rows.

use std::fmt::Display;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::cast_slice;
use bytes::{Buf, Bytes};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::{AsyncFile, Location};
use parquet::basic::Type as PhysicalType;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{FloatType, Int32Type};
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{FooterTail, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use super::checksum::{hash_row_groups, verify_checksum};
use super::column::{Column, Columns};
use super::paths::ROW_GROUPS_PER_FILE;
use super::rows::{CHECKSUMS_KEY, hash_rows};
use super::schema::Schema;
use crate::decoder_panic::catch_decoder_panic;

/// An upper bound on the footer's entry for one column of one row group, without the column's name.
const FOOTER_ENTRY_BYTES: u64 = 64;

/// A row group's bytes, which have been read but not decoded or verified.
pub(crate) struct StoredRowGroup {
    index_in_file: usize,
    metadata: RowGroupMetaData,
    checksum: Option<u64>,
    file_slice: FileSlice,
}

/// Holds the encoded footer of one file once it has been read.
pub(crate) type FooterCache = Arc<futures::lock::Mutex<Option<Bytes>>>;

/// An upper bound on the size of a row file's footer.
pub(crate) fn estimate_footer_bytes(schema: &Schema) -> u64 {
    let column_bytes = schema.iter_columns().map(|(name, _)| FOOTER_ENTRY_BYTES + name.len() as u64);
    (ROW_GROUPS_PER_FILE + 1) * (column_bytes.sum::<u64>() + 2 * FOOTER_ENTRY_BYTES)
}

/// Which row group of a file to read.
pub(crate) struct RowGroupRequest {
    pub index_in_file: usize,
    pub file_checksum: String,
    pub footer_bytes: u64,
    pub footer_cache: FooterCache,
}

impl RowGroupRequest {
    /// Reads the row group with one request, and the footer with another unless it is cached.
    pub async fn fetch_row_group(self, file: AsyncFile) -> Result<StoredRowGroup> {
        let Self { index_in_file, .. } = self;
        let footer = match &mut *self.footer_cache.lock().await {
            Some(footer) => footer.clone(),
            cached => cached.insert(read_footer(&file, self.footer_bytes).await?).clone(),
        };
        let (footer, checksums) = decode_footer(&file, &footer)?;
        verify_checksum(&file, &hash_row_groups(&checksums), &self.file_checksum)?;
        let read_bytes = async {
            let row_group_count = footer.num_row_groups();
            let metadata = footer.into_builder().take_row_groups().into_iter().nth(index_in_file);
            let metadata = metadata.with_context(|| {
                format!("it has {row_group_count} row groups, expected more than {index_in_file}")
            })?;
            let start = metadata.columns().first().context("it has no columns")?.data_page_offset() as u64;
            let bytes =
                file.read_range(start..start.saturating_add(metadata.compressed_size() as u64)).await?;
            let (checksum, file_slice) = (checksums.get(index_in_file).copied(), FileSlice { start, bytes });
            Ok(StoredRowGroup { index_in_file, metadata, checksum, file_slice })
        };
        tag_corruption(&file, read_bytes.await)
    }
}

impl StoredRowGroup {
    /// Decodes and verifies this row group of `file`.
    pub fn decode_columns(self, file: &Location, columns: &mut Columns) -> Result<()> {
        let Self { index_in_file, metadata, checksum, file_slice } = self;
        let decode_columns = || {
            ensure!(
                metadata.num_columns() == columns.len(),
                "it has {} columns, expected {}",
                metadata.num_columns(),
                columns.len()
            );
            catch_decoder_panic(|| decode_pages(&metadata, file_slice, columns))?;
            let actual =
                columns.iter().fold(0, |hash, column| hash_rows(hash, column, 0..column.count_rows()));
            ensure!(
                checksum == Some(actual),
                "it is corrupt: the checksum of row group {index_in_file} does not match"
            );
            Ok(())
        };
        tag_corruption(file, decode_columns())
    }
}

pub(crate) fn read_row_group_checksums(file: &Location, schema: &Schema) -> Result<Vec<u64>> {
    let footer_bytes = estimate_footer_bytes(schema);
    let footer = file.start_task(|file| async move { read_footer(&file, footer_bytes).await }).wait()?;
    decode_footer(file, &footer).map(|(_, checksums)| checksums)
}

fn tag_corruption<T>(file: &impl Display, result: Result<T>) -> Result<T> {
    result
        .with_context(|| format!("cannot read the dataset's file {file}"))
        .with_kind(ErrorKind::CorruptStorage)
}

/// Takes one request if the footer is smaller than `expected_bytes`.
async fn read_footer(file: &AsyncFile, expected_bytes: u64) -> Result<Bytes> {
    let (size, mut suffix) = tag_corruption(file, file.read_suffix(expected_bytes).await)?
        .with_context(|| format!("the dataset's file {file} is missing"))
        .with_kind(ErrorKind::CorruptStorage)?;
    let find_footer = async {
        let tail = suffix.split_off(suffix.len().checked_sub(FOOTER_SIZE).context("it is truncated")?);
        let (len, end) =
            (FooterTail::try_new(tail.as_ref().try_into()?)?.metadata_length(), size - FOOTER_SIZE as u64);
        match suffix.len().checked_sub(len) {
            Some(offset) => Ok(Bytes::copy_from_slice(&suffix[offset..])),
            None => file.read_range(end.checked_sub(len as u64).context("it is truncated")?..end).await,
        }
    };
    tag_corruption(file, find_footer.await)
}

/// Returns the file's metadata, and the checksum of each row group.
fn decode_footer(file: &impl Display, bytes: &[u8]) -> Result<(ParquetMetaData, Vec<u64>)> {
    let decode_metadata = || {
        let footer = catch_decoder_panic(|| Ok(ParquetMetaDataReader::decode_metadata(bytes)?))?;
        let mut entries = footer.file_metadata().key_value_metadata().into_iter().flatten();
        let checksums =
            entries.find(|entry| entry.key == CHECKSUMS_KEY).and_then(|entry| entry.value.as_ref());
        let checksums = serde_json::from_str(checksums.context("ferrofm did not write it")?)?;
        Ok((footer, checksums))
    };
    tag_corruption(file, decode_metadata())
}

fn decode_pages(metadata: &RowGroupMetaData, file_slice: FileSlice, columns: &mut Columns) -> Result<()> {
    let (row_count, file_slice) = (metadata.num_rows() as usize, Arc::new(file_slice));
    let (mut integers, mut present_values, mut levels) = (Vec::new(), Vec::new(), Vec::new());
    let mut repetition_levels = Vec::new();
    for (column_chunk, column) in metadata.columns().iter().zip(columns.iter_mut()) {
        let pages = Box::new(SerializedPageReader::new(file_slice.clone(), column_chunk, row_count, None)?);
        column.clear();
        let Column { cells, list_offsets } = column;
        levels.clear();
        if column_chunk.column_type() == PhysicalType::INT32 {
            integers.clear();
            repetition_levels.clear();
            let mut reader = ColumnReaderImpl::<Int32Type>::new(column_chunk.column_descr_ptr(), pages);
            reader.read_records(row_count, Some(&mut levels), Some(&mut repetition_levels), &mut integers)?;
            if column_chunk.column_descr().max_rep_level() > 0 {
                *list_offsets = compute_list_offsets(&repetition_levels, &levels);
                ensure!(list_offsets.last() == Some(&(integers.len() as u32)), "its lists are truncated");
            }
            cells.extend_from_slice(cast_slice(&integers));
        } else {
            present_values.clear();
            let mut reader = ColumnReaderImpl::<FloatType>::new(column_chunk.column_descr_ptr(), pages);
            reader.read_records(row_count, Some(&mut levels), None, &mut present_values)?;
            // Missing cells read an extra NaN at the end, so that the loop needs no branch.
            let missing_index = present_values.len();
            present_values.push(f32::NAN);
            let mut next_index = 0;
            cells.extend(levels.iter().map(|&level| {
                let index = std::hint::select_unpredictable(level == 1, next_index, missing_index);
                next_index += usize::from(level == 1);
                present_values[index].to_bits()
            }));
        }
    }
    Ok(())
}

/// A repetition level of 0 starts a list, and a definition level of 1 is an entry.
fn compute_list_offsets(repetition_levels: &[i16], definition_levels: &[i16]) -> Vec<u32> {
    let list_count = repetition_levels.iter().filter(|&&level| level == 0).count();
    let (mut offsets, mut list_index, mut entry_count) = (vec![0; list_count + 1], 0, 0);
    for (&repetition_level, &definition_level) in repetition_levels.iter().zip(definition_levels) {
        list_index += usize::from(repetition_level == 0);
        entry_count += u32::from(definition_level == 1);
        offsets[list_index] = entry_count;
    }
    offsets
}

/// A byte range of a file, addressed by offsets in the file.
struct FileSlice {
    start: u64,
    bytes: Bytes,
}

impl Length for FileSlice {
    fn len(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl ChunkReader for FileSlice {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(self.get_bytes(start, self.len().saturating_sub(start) as usize)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        self.bytes.get_bytes(start.wrapping_sub(self.start), length)
    }
}
