//! Opens a raw file, and detects its format and column names.

use std::io::{Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, bail, ensure};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::{FileVersion, Location, tag_storage_error};
use parking_lot::Mutex;

use super::block::BlockBuilder;
use super::header::{self, TableSample};
use super::layout::{self, ExpectedInput, TextHead, TextLayout};
use super::limits::MAX_LINE_BYTES;
use super::parquet::{self, ParquetTable, PendingBatch};
use super::records::{RecordSyntax, RecordTable};
use super::stream::{self, ByteStream, FileContent};
use super::{names, partition};
use crate::decoder_panic::CORRUPT_FILE_MESSAGE;
use crate::format::input_format::InputFormat;
use crate::format::schema::LogicalType;
use crate::parallel;

/// The number of Parquet rows from which columns without names are recognised.
const SAMPLE_ROW_COUNT: usize = 64;
/// The extensions of formats in which even a table without rows takes some bytes.
const NONEMPTY_EXTENSIONS: [&str; 11] =
    ["gz", "gzip", "tgz", "zst", "zstd", "tar", "zip", "parquet", "pq", "bz2", "xz"];

/// A raw file whose layout and column names are known.
pub(crate) struct InputFile {
    pub file: Location,
    /// The columns in the file, then the partition columns in its path. Empty for a blank file.
    pub names: Vec<String>,
    /// The value of each partition column.
    pub(super) partition_values: Vec<String>,
    pub input_format: InputFormat,
    /// The rows from which the layout of delimited text was detected.
    pub(super) first_rows: Vec<Vec<Vec<u8>>>,
    pub(super) version: Option<FileVersion>,
    pub(super) archive_member: &'static str,
    pub(super) format: FileFormat,
    /// The stream that layout detection opened, with its count of consumed bytes. The first read reuses it,
    /// since opening an archive can be slow.
    pub(super) detection_stream: Mutex<Option<(ByteStream, Arc<AtomicU64>)>>,
}

pub(super) enum FileFormat {
    Blank,
    Text { layout: TextLayout, separator: String },
    Records(RecordTable),
    Parquet(ParquetTable),
}

/// What a file's syntax says that a column holds, where its cells may not show it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DeclaredRole {
    Numeric,
    Categorical,
    List,
}

impl InputFile {
    pub fn open(file: &Location, expected: ExpectedInput) -> Result<Self> {
        if let Some(separator) = &expected.format.separator {
            ensure!(
                !separator.is_empty() && !separator.contains(['"', '\r', '\n']),
                ErrorKind::Usage
                    .make_error("option `separator` cannot be empty, or hold a quote or a newline")
            );
        }
        let mut input = Self {
            file: file.clone(),
            names: Vec::new(),
            partition_values: Vec::new(),
            input_format: expected.format.clone(),
            first_rows: Vec::new(),
            version: file.read_version()?,
            archive_member: expected.archive_member,
            format: FileFormat::Blank,
            detection_stream: Mutex::default(),
        };
        input
            .detect_format(expected)
            .map_err(tag_storage_error)
            .with_context(|| format!("cannot read {file}"))
            .with_kind(ErrorKind::InvalidData)?;
        if input.is_blank() {
            let extension =
                file.file_name().rsplit_once('.').map_or_default(|(_, extension)| extension.to_lowercase());
            ensure!(
                file.read_size()? != Some(0) || !NONEMPTY_EXTENSIONS.contains(&extension.as_str()),
                ErrorKind::InvalidData
                    .make_error(format!("cannot read {file}: it has 0 bytes, so {CORRUPT_FILE_MESSAGE}"))
            );
        }
        Ok(input)
    }

    /// Opens `files` as they are needed. Small files in a bucket are opened in groups, so that their requests overlap.
    pub fn open_files(files: &[Location], expected: ExpectedInput) -> impl Iterator<Item = Result<Self>> {
        let group_len = files.first().map_or(1, |file| parallel::count_io_threads(file, 1));
        files.chunks(group_len).flat_map(move |group| {
            // Opening a large Parquet file downloads all of it, so that waits until it is needed.
            let open_if_small = |file: &Location| {
                let is_small = file.is_in_bucket()
                    && file.read_size().is_ok_and(|size| size < Some(file.get_buffer_size()));
                Ok(is_small.then(|| Self::open(file, expected)))
            };
            let inputs = parallel::map_to_vec(group_len, group.iter(), open_if_small);
            let inputs = inputs.into_iter().flatten().zip(group);
            inputs.map(move |(input, file)| input.unwrap_or_else(|| Self::open(file, expected)))
        })
    }

    /// Opens another training file, with the columns of this first one as the expected ones.
    pub fn open_later_file(&self, file: &Location, label_index: usize) -> Result<Self> {
        let (columns, label) = (self.get_file_column_names(), &self.names[label_index]);
        Self::open(file, ExpectedInput::for_training(columns, label, &self.input_format))
    }

    fn detect_format(&mut self, expected: ExpectedInput) -> Result<()> {
        let consumed_bytes = Arc::<AtomicU64>::default();
        match stream::open_stream(&self.file, self.archive_member, consumed_bytes.clone())? {
            FileContent::Text(mut stream) => {
                let mut head = Vec::new();
                let head_len = stream.by_ref().take(2 * MAX_LINE_BYTES as u64).read_to_end(&mut head);
                let is_complete = head_len.map_err(stream::describe_read_error)? < 2 * MAX_LINE_BYTES;
                if let Some(head) = TextHead::new(&head, is_complete)? {
                    self.detect_text_format(head, expected)?;
                }
                *self.detection_stream.get_mut() =
                    Some((Box::new(Cursor::new(head).chain(stream)), consumed_bytes));
            }
            FileContent::Parquet => self.open_parquet(expected)?,
        }
        if self.is_blank() {
            return Ok(());
        }
        for (name, value) in partition::parse_partition_columns(&self.file) {
            if names::find_index(&self.names, &name).is_none() {
                self.names.push(name);
                self.partition_values.push(value);
            }
        }
        Ok(())
    }

    fn detect_text_format(&mut self, head: TextHead, expected: ExpectedInput) -> Result<()> {
        if let Some(syntax) = RecordSyntax::detect_syntax(head, expected)? {
            let table = RecordTable::open(syntax, head, expected, || self.reopen_text(Arc::default()))?;
            self.names = table.list_column_names();
            self.format = FileFormat::Records(table);
        } else if let Some((layout, separator, sample)) = layout::detect_layout(head, expected)? {
            self.names = sample.name_columns(layout.column_count, expected)?;
            (self.format, self.first_rows) = (FileFormat::Text { layout, separator }, sample.rows);
        }
        Ok(())
    }

    fn open_parquet(&mut self, expected: ExpectedInput) -> Result<()> {
        let table = ParquetTable::open(&self.file)?;
        let header = table.list_column_names();
        // Only columns without names are recognised by their cells.
        let sampled_columns = Vec::from_iter((0..header.len()).filter(|_| header::is_positional(&header)));
        let batch = table.open_batch_reader(&sampled_columns, SAMPLE_ROW_COUNT, 1)?.read_next_batch()?;
        let arrays = batch.map(PendingBatch::decode_columns).transpose()?.unwrap_or_default();
        let columns = parquet::encode_columns(&arrays, &[], &mut BlockBuilder::default())?;
        let rows = 0..arrays.first().map_or(0, |array| array.len());
        let rows = rows.map(|row| columns.iter().map(|column| column.get_text(row).to_vec()).collect());
        let column_count = header.len();
        self.names = TableSample { header: Some(header), rows: rows.collect() }
            .name_columns(column_count, expected)?;
        self.format = FileFormat::Parquet(table);
        Ok(())
    }

    /// Opens the text at its start. `consumed_bytes` counts the stored bytes that have been read.
    pub(super) fn reopen_text(&self, consumed_bytes: Arc<AtomicU64>) -> Result<ByteStream> {
        match stream::open_stream(&self.file, self.archive_member, consumed_bytes)? {
            FileContent::Text(stream) => Ok(stream),
            FileContent::Parquet => {
                bail!(ErrorKind::InvalidData.make_error(format!("{} changed while it was read", self.file)))
            }
        }
    }

    /// The columns that are in the file itself.
    pub fn get_file_column_names(&self) -> &[String] {
        &self.names[..self.names.len() - self.partition_values.len()]
    }

    pub fn is_blank(&self) -> bool {
        self.names.is_empty()
    }

    /// The index of the column called `name`, which must be unique.
    pub fn find_column(&self, name: &str) -> Result<usize> {
        let index = names::require_index(&self.names, name).with_context(|| self.file.to_string())?;
        let match_count = self.names.iter().filter(|other| **other == self.names[index]).count();
        ensure!(match_count == 1, "{}: {match_count} columns are named `{name}`", self.file);
        Ok(index)
    }

    /// Estimates the bytes that reading takes, excluding the blocks.
    pub fn estimate_reader_memory(&self) -> u64 {
        match self.format {
            // A column's page and its dictionary, which most writers keep to 1 MiB each.
            FileFormat::Parquet(_) => self.names.len() as u64 * (2 << 20),
            _ => 2 * MAX_LINE_BYTES as u64 + self.file.get_buffer_size(),
        }
    }

    /// Evicts the first `byte_count` bytes of a text file from the page cache. Parquet is not read
    /// sequentially.
    pub fn evict_from_page_cache(&self, byte_count: u64) {
        if !matches!(self.format, FileFormat::Parquet(_)) {
            self.file.evict_from_page_cache(byte_count);
        }
    }

    /// Whether the file shows the column `name`. Lines of keys and values also have the expected columns that their
    /// first lines do not show.
    pub fn shows_column(&self, name: &str) -> bool {
        names::find_index(&self.names, name).is_some_and(|index| match &self.format {
            FileFormat::Records(table) => !table.is_only_expected(index),
            _ => true,
        })
    }

    pub fn get_declared_role(&self, column_index: usize) -> Option<DeclaredRole> {
        let FileFormat::Records(table) = &self.format else { return None };
        table.get_declared_role(column_index)
    }

    /// The logical type that a Parquet file declares for the column at `column_index`.
    pub fn get_logical_type(&self, column_index: usize) -> Option<LogicalType> {
        let FileFormat::Parquet(table) = &self.format else { return None };
        table.get_logical_type(column_index)
    }
}
