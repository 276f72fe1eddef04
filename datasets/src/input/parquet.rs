//! Reads Parquet input. Every value is formatted as the text that a CSV file would hold, so that both give
//! the same dataset.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BinaryViewArray, RecordBatch};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_schema::{DataType, Field, FieldRef, Schema, TimeUnit};
use ferrofm_storage::Location;
use parking_lot::{ArcMutexGuard, Mutex, RawMutex};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type as PhysicalType;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};

use super::block::{BlockBuilder, BlockColumn};
use super::cells;
use super::limits::MAX_COLUMN_COUNT;
use super::lists::ParsedLists;
use super::parquet_structs::{flatten_arrays, flatten_fields, list_leaf_ranges, map_column_types};
use super::stream::open_seekable;
use crate::decoder_panic::{CORRUPT_FILE_MESSAGE, catch_decoder_panic};
use crate::format::rows::CHECKSUMS_KEY;
use crate::format::schema::{ColumnRole, LogicalType};

const MAX_READER_COUNT: usize = 16;

pub(super) struct ParquetTable {
    file: File,
    metadata: ArrowReaderMetadata,
    columns: Vec<ParquetColumn>,
}

/// A top-level field that is not a struct, or such a member of one.
struct ParquetColumn {
    decoded_field: Field,
    /// With the type that the file's writer declared, which the decoded arrays can be cast to.
    declared_field: FieldRef,
    leaves: Range<usize>,
}

impl ParquetTable {
    pub fn open(location: &Location) -> Result<Self> {
        let file = open_seekable(location)?;
        // Without Arrow's own metadata, each kind of value has one representation.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let metadata = catch_decoder_panic(|| Ok(ArrowReaderMetadata::load(&file, options)?))?;
        let leaf_ranges = list_leaf_ranges(&flatten_fields(metadata.schema().fields()));
        let column_count = leaf_ranges.len();
        ensure!(
            column_count <= MAX_COLUMN_COUNT,
            "it has {column_count} columns, and the limit is {MAX_COLUMN_COUNT}"
        );
        let mut key_values = metadata.metadata().file_metadata().key_value_metadata().into_iter().flatten();
        ensure!(
            key_values.all(|entry| entry.key != CHECKSUMS_KEY),
            "it belongs to a converted dataset, and holds ids in place of the categories: give the raw files"
        );

        let is_int96 = |leaves: &Range<usize>| {
            let leaf = metadata.parquet_schema().columns().get(leaves.start);
            leaf.is_some_and(|leaf| leaf.physical_type() == PhysicalType::INT96)
        };
        let mut int96_flags = leaf_ranges.iter().map(is_int96);
        let decoded_fields = map_column_types(metadata.schema().fields(), &mut |data_type| {
            match (data_type, int96_flags.next()) {
                // Views refer to a page's bytes, where other arrays of text would copy them.
                (DataType::Utf8, _) => DataType::Utf8View,
                (DataType::Binary, _) => DataType::BinaryView,
                // Nanoseconds overflow in the year 2262.
                (DataType::Timestamp(..), Some(true)) => DataType::Timestamp(TimeUnit::Microsecond, None),
                (other, _) => other.clone(),
            }
        });
        let load_schema = |options| {
            catch_decoder_panic(|| Ok(ArrowReaderMetadata::try_new(metadata.metadata().clone(), options)?))
        };
        let declared = load_schema(ArrowReaderOptions::new()).unwrap_or_else(|_| metadata.clone());
        let fields =
            flatten_fields(&decoded_fields).into_iter().zip(flatten_fields(declared.schema().fields()));
        let columns = fields.zip(&leaf_ranges).map(|((decoded_field, declared), leaves)| {
            let is_castable = !is_int96(leaves)
                && arrow_cast::can_cast_types(decoded_field.data_type(), declared.data_type());
            let declared_field = Arc::new(if is_castable { declared } else { decoded_field.clone() });
            ParquetColumn { decoded_field, declared_field, leaves: leaves.clone() }
        });
        let columns = columns.collect();
        let metadata =
            load_schema(ArrowReaderOptions::new().with_schema(Schema::new(decoded_fields).into()))?;
        Ok(Self { file, metadata, columns })
    }

    pub fn get_declared_field(&self, column_index: usize) -> FieldRef {
        self.columns[column_index].declared_field.clone()
    }

    pub fn get_logical_type(&self, column_index: usize) -> Option<LogicalType> {
        let field = &self.columns.get(column_index)?.decoded_field;
        match field.extension_type_name() {
            Some("arrow.uuid") => Some(LogicalType::Uuid),
            _ => field.data_type().is_decimal().then_some(LogicalType::Decimal),
        }
    }

    /// The uncompressed bytes of a row's columns at `column_indices`, in the row group where they are largest
    /// on average.
    pub fn get_max_row_bytes(&self, column_indices: &[usize]) -> usize {
        let mut is_read = vec![false; self.metadata.parquet_schema().num_columns()];
        column_indices.iter().for_each(|&index| is_read[self.columns[index].leaves.clone()].fill(true));
        let get_row_bytes = |group: &RowGroupMetaData| {
            let chunks = group.columns().iter().enumerate().filter(|(leaf, _)| is_read[*leaf]);
            chunks
                .map(|(_, chunk)| estimate_decoded_bytes(chunk) / group.num_rows().max(1))
                .fold(0, i64::saturating_add)
        };
        self.metadata.metadata().row_groups().iter().map(get_row_bytes).max().unwrap_or(0) as usize
    }

    pub fn list_column_names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.decoded_field.name().trim().to_owned()).collect()
    }

    pub fn count_rows(&self) -> u64 {
        self.metadata.metadata().file_metadata().num_rows() as u64
    }

    /// Reads the columns at `column_indices` in batches of `batch_size` rows, which `thread_count` threads
    /// can decode concurrently.
    pub fn open_batch_reader(
        &self,
        column_indices: &[usize],
        batch_size: usize,
        thread_count: usize,
    ) -> Result<BatchReader> {
        let mut distinct_indices = column_indices.to_vec();
        distinct_indices.sort_unstable();
        distinct_indices.dedup();
        // More readers than threads keep the pipeline full although columns differ in cost. Each holds a file
        // open.
        let reader_count = (4 * thread_count).min(MAX_READER_COUNT).min(distinct_indices.len());
        let open_reader = |reader_index| {
            let columns = distinct_indices.iter().copied().skip(reader_index).step_by(reader_count);
            let leaves = columns.flat_map(|index| self.columns[index].leaves.clone());
            let mask = ProjectionMask::leaves(self.metadata.parquet_schema(), leaves);
            // Opened again, since a cloned handle would share its offset with the other readers.
            let file = File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?;
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone());
            Ok(Arc::new(Mutex::new(builder.with_projection(mask).with_batch_size(batch_size).build()?)))
        };
        let readers = (0..reader_count).map(open_reader).collect::<Result<_>>()?;
        let ranks =
            column_indices.iter().map(|index| distinct_indices.partition_point(|other| other < index));
        Ok(BatchReader {
            readers,
            sources: ranks.map(|rank| (rank % reader_count, rank / reader_count)).collect(),
        })
    }
}

/// The entries of a list may be dictionary-encoded in a few bits each.
fn estimate_decoded_bytes(chunk: &ColumnChunkMetaData) -> i64 {
    const MIN_ENTRY_BYTES: i64 = 4;
    let entry_count = if chunk.column_descr().max_rep_level() > 0 { chunk.num_values() } else { 0 };
    chunk.uncompressed_size().max(entry_count.saturating_mul(MIN_ENTRY_BYTES)).max(0)
}

/// A pipeline of readers, each for a subset of the columns. A batch takes its rows from each reader in turn,
/// and locks the next before it unlocks the previous. So threads decode their batches concurrently, and in
/// order.
#[derive(Clone)]
pub(super) struct BatchReader {
    readers: Arc<[Arc<Mutex<ParquetRecordBatchReader>>]>,
    /// For each requested column, the index of its reader and its index in that reader's batches.
    sources: Arc<[(usize, usize)]>,
}

/// A batch of which only the first reader's columns have been decoded.
pub(super) struct PendingBatch {
    batch_reader: BatchReader,
    first_columns: RecordBatch,
    reader: ArcMutexGuard<RawMutex, ParquetRecordBatchReader>,
}

impl BatchReader {
    /// Blocks until the previous batch has released the first reader.
    pub fn read_next_batch(&mut self) -> Result<Option<PendingBatch>> {
        let Some(mut reader) = self.readers.first().map(Mutex::lock_arc) else { return Ok(None) };
        let first_columns = catch_decoder_panic(|| Ok(reader.next().transpose()?))?;
        Ok(first_columns.map(|first_columns| PendingBatch {
            batch_reader: self.clone(),
            first_columns,
            reader,
        }))
    }
}

impl PendingBatch {
    pub fn count_rows(&self) -> usize {
        self.first_columns.num_rows()
    }

    pub fn decode_columns(self) -> Result<Vec<ArrayRef>> {
        let (row_count, mut batches, mut reader) = (self.count_rows(), vec![self.first_columns], self.reader);
        for next_reader in &self.batch_reader.readers[1..] {
            reader = next_reader.lock_arc();
            let batch = catch_decoder_panic(|| Ok(reader.next().transpose()?))?;
            batches.push(batch.filter(|batch| batch.num_rows() == row_count).context(CORRUPT_FILE_MESSAGE)?);
        }
        drop(reader);
        let arrays = Vec::from_iter(batches.iter().map(|batch| flatten_arrays(batch.columns())));
        Ok(self
            .batch_reader
            .sources
            .iter()
            .map(|&(reader_index, index)| arrays[reader_index][index].clone())
            .collect())
    }
}

/// An array without an entry in `requested_columns` has no role.
pub(super) fn encode_columns(
    arrays: &[ArrayRef],
    requested_columns: &[(usize, Option<ColumnRole>)],
    builder: &mut BlockBuilder,
) -> Result<Vec<BlockColumn>> {
    builder.columns.resize_with(1, Default::default);
    let encode_array = |(index, array): (usize, &ArrayRef)| {
        let role = requested_columns.get(index).and_then(|(_, role)| *role);
        match ParsedLists::from_array(array, role)? {
            Some(lists) => Ok(BlockColumn::from_lists(lists, array.len())),
            None => encode_column(array, builder),
        }
    };
    arrays.iter().enumerate().map(encode_array).collect()
}

/// Makes each infinity a number beyond the range of an `f32`, which is clamped when it is parsed.
pub(super) fn clamp_infinities(column: &mut BlockColumn) {
    if column.strings.iter().any(|text| text.ends_with(b"inf")) {
        column.map_strings(|text| match text {
            b"inf" => Cow::Borrowed(b"1e+300"),
            b"-inf" => Cow::Borrowed(b"-1e+300"),
            _ => text.into(),
        });
    }
}

fn encode_binary_as_text(array: &BinaryViewArray) -> ArrayRef {
    if array.iter().flatten().all(cells::is_text) {
        return Arc::new(array.clone());
    }
    Arc::new(BinaryViewArray::from_iter(array.iter().map(|value| value.map(cells::format_binary))))
}

fn encode_column(array: &ArrayRef, builder: &mut BlockBuilder) -> Result<BlockColumn> {
    let array = match array.data_type() {
        DataType::BinaryView => encode_binary_as_text(array.as_binary_view()),
        DataType::Utf8View => arrow_cast::cast(array, &DataType::BinaryView)?,
        // Formatting a named time zone needs a time zone database, and the UTC instant is sufficient.
        DataType::Timestamp(unit, Some(_)) => {
            let instant = array.to_data().into_builder().data_type(DataType::Timestamp(*unit, None));
            arrow_array::make_array(instant.build()?)
        }
        _ => array.clone(),
    };
    let nulls = array.logical_nulls();
    let is_valid = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
    let (keys, rows) = (&mut builder.columns[0], 0..array.len());
    if let Some(array) = array.as_binary_view_opt() {
        // A view has 16 bytes: a length of 4 bytes, then the text itself if that fits in the other 12.
        let views = array.views().inner().as_slice();
        keys.extend(array.views().iter().enumerate().map(|(row, &view)| {
            match view as u32 as usize * usize::from(is_valid(row)) {
                len @ ..=12 => (views, 16 * row + 4, 16 * row + 4 + len),
                len => (array.value(row), 0, len),
            }
        }));
        return Ok(builder.finish_column(0));
    }

    let (formatter, mut text) = (ArrayFormatter::try_new(&array, &FormatOptions::new())?, String::new());
    let format_value = |row: usize, text: &mut String| {
        text.clear();
        formatter.value(row).write(text)?;
        if !array.data_type().is_floating() {
            return Ok(());
        }
        // pandas and DuckDB write 1e+16 and 1e-07.
        if let Some((digits, exponent)) = text.split_once('e') {
            *text = format!("{digits}e{:+03}", exponent.parse::<i32>()?);
        } else if text == "NaN" {
            text.clear();
        }
        anyhow::Ok(())
    };
    let Some(value_bytes) = array.data_type().primitive_width() else {
        for row in rows {
            format_value(row, &mut text)?;
            keys.push(text.as_bytes());
        }
        return Ok(builder.finish_column(0));
    };

    // Fixed-width values are de-duplicated by their bytes, so that each is formatted once. Code 0 is for
    // nulls.
    let data = array.to_data();
    let offsets = rows.map(|row| (data.offset() + row) * value_bytes);
    let bytes = data.buffers()[0].as_slice();
    keys.extend(offsets.map(|offset| (bytes, offset, offset + value_bytes)));
    let mut column = builder.finish_column(0);
    let mut text_codes = vec![0; std::mem::take(&mut column.strings).len()];
    column.strings.push(b"");
    for (row, code) in column.codes.iter_mut().enumerate() {
        let (new_code, is_valid) = (&mut text_codes[usize::from(*code)], is_valid(row));
        if (*new_code == 0) & is_valid {
            *new_code = column.strings.len() as u16;
            format_value(row, &mut text)?;
            column.strings.push(text.as_bytes());
        }
        *code = *new_code * u16::from(is_valid);
    }
    Ok(column)
}
