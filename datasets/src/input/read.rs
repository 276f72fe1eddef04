//! Reads the rows of an input file as parsed blocks.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::{Location, tag_storage_error};

use super::block::{BadRow, BlockBuilder, BlockColumn, RowBlock};
use super::file::{FileFormat, InputFile};
use super::limits::MAX_BLOCK_ROW_COUNT;
use super::parquet::{self, PendingBatch};
use super::separator::{restore_separator, substitute_separator};
use super::stream::ByteStream;
use super::summary::ReadSummary;
use super::text::{CellSplitter, TextChunk, TextChunkReader};
use super::thousands::PointUsage;
use crate::format::schema::{ColumnRole, LogicalType};
use crate::parallel::map_in_order;

/// A lower bound on the bytes of a cell as text, since Parquet's encoded size may be far smaller.
const MIN_CELL_BYTES: usize = 6;

/// What to read from an input, and how.
pub(crate) struct ReadRequest<'a> {
    /// Each column's index in the file, and its role. A column without a role is read exactly as written.
    pub columns: Vec<(usize, Option<ColumnRole>)>,
    /// Indices into `columns` of the categories that have a logical type in training, each with that type.
    pub logical_types: Vec<(usize, LogicalType)>,
    pub decimal_comma: bool,
    pub skip_bad_rows: bool,
    pub thread_count: usize,
    /// The approximate size of a block's text.
    pub block_bytes: usize,
    /// Called with each increment of the file's bytes that has been read.
    pub report_progress: &'a (dyn Fn(u64) + Sync),
}

enum RawBlock {
    Text(TextChunk),
    Parquet { first_row: u64, batch: PendingBatch },
}

type RawBlocks<'a> = Box<dyn Iterator<Item = Result<RawBlock>> + Send + 'a>;

/// A thread's buffers.
#[derive(Default)]
struct BlockParser {
    splitter: CellSplitter,
    builder: BlockBuilder,
}

impl InputFile {
    /// Parses the file on several threads, calls `map` on each block there, and `sink` in the file's order.
    pub fn read_blocks<T>(
        &self,
        request: &ReadRequest,
        map: impl Fn(RowBlock) -> Result<T> + Sync,
        mut sink: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<ReadSummary> {
        let mut summary = ReadSummary {
            point_usages: vec![PointUsage::default(); request.columns.len()],
            may_group_thousands: match self.format {
                FileFormat::Text { layout, .. } => layout.delimiter == b';' || request.decimal_comma,
                _ => false,
            },
            is_parquet: matches!(self.format, FileFormat::Parquet(_)),
            ..ReadSummary::default()
        };
        let parse_and_map = |parser: &mut BlockParser, raw_block| {
            let mut block = self.parse_block(parser, raw_block, request).with_kind(ErrorKind::InvalidData)?;
            let bad_row = block.first_bad_row.as_ref().map(|row| self.describe_bad_row(row));
            if let (Some(bad_row), false) = (&bad_row, request.skip_bad_rows) {
                bail!(
                    ErrorKind::InvalidData
                        .make_error(format!("{bad_row} (option `skip_bad_rows` leaves such rows out)"))
                );
            }
            let point_usages = Vec::from_iter(
                block.columns.iter_mut().map(|column| std::mem::take(&mut column.point_usage)),
            );
            Ok((
                block.count_rows() as u64,
                block.skipped_row_count,
                bad_row,
                point_usages,
                block.seen_negative_labels,
                map(block)?,
            ))
        };
        let mut seen_negative_labels = [0; 2];
        let read_result = map_in_order(
            request.thread_count,
            self.read_raw_blocks(request).map_err(tag_storage_error).with_kind(ErrorKind::InvalidData)?,
            parse_and_map,
            |(row_count, skipped_count, bad_row, point_usages, block_negative_labels, output)| {
                summary.row_count += row_count;
                summary.skipped_row_count += skipped_count;
                summary.first_bad_row = summary.first_bad_row.take().or(bad_row);
                summary
                    .point_usages
                    .iter_mut()
                    .zip(&point_usages)
                    .for_each(|(total, usage)| total.merge_usage(usage));
                check_negative_labels(&self.file, &mut seen_negative_labels, block_negative_labels)?;
                sink(output)
            },
        );
        // This is checked first, because a changed file explains any other error.
        ensure!(
            self.file.read_version()? == self.version,
            ErrorKind::InvalidData.make_error(format!("{} changed while it was read", self.file))
        );
        read_result?;
        if let Some(first) = &summary.first_bad_row {
            tracing::warn!("bad rows skipped: {}. The first: {first}", summary.skipped_row_count);
        } else if summary.row_count == 0 {
            tracing::warn!("{} has no rows", self.file);
        }
        Ok(summary)
    }

    /// The indices of the columns to read. The first column substitutes for a partition column, so that at
    /// least one column supplies the row count.
    fn list_file_column_indices(&self, request: &ReadRequest) -> Vec<usize> {
        let file_column_count = self.get_file_column_names().len();
        request
            .columns
            .iter()
            .map(|&(column_index, _)| if column_index < file_column_count { column_index } else { 0 })
            .collect()
    }

    /// Passes `visit` the unparsed `column_indices` of each block, until it breaks. Only rows that are well
    /// formed and have a valid label in the column at `label_index` are included.
    pub fn visit_blocks(
        &self,
        column_indices: &[usize],
        label_index: usize,
        decimal_comma: bool,
        mut visit: impl FnMut(&[BlockColumn]) -> ControlFlow<()>,
    ) -> Result<()> {
        let columns = column_indices.iter().map(|&index| (index, None));
        let columns = columns.chain([(label_index, Some(ColumnRole::Label))]).collect();
        self.visit_columns(columns, decimal_comma, |block| visit(&block[..column_indices.len()]))
    }

    /// Passes `visit` the `columns` of each block's valid rows, until it breaks.
    pub(super) fn visit_columns(
        &self,
        columns: Vec<(usize, Option<ColumnRole>)>,
        decimal_comma: bool,
        mut visit: impl FnMut(&[BlockColumn]) -> ControlFlow<()>,
    ) -> Result<()> {
        let request = ReadRequest {
            columns,
            logical_types: Vec::new(),
            decimal_comma,
            skip_bad_rows: true,
            thread_count: 1,
            block_bytes: 1 << 20,
            report_progress: &drop,
        };
        let mut parser = BlockParser::default();
        for raw_block in self.read_raw_blocks(&request)? {
            let mut block = self.parse_block(&mut parser, raw_block?, &request)?;
            block
                .columns
                .iter_mut()
                .filter(|column| column.typed_values.is_some())
                .for_each(parquet::clamp_infinities);
            if visit(&block.columns).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Opens the text at its start. Also returns the counter of the stored bytes that have been read.
    fn open_text_stream(&self) -> Result<(ByteStream, Arc<AtomicU64>)> {
        if let Some(detection_stream) = self.detection_stream.lock().take() {
            return Ok(detection_stream);
        }
        let consumed_bytes = Arc::<AtomicU64>::default();
        Ok((self.reopen_text(consumed_bytes.clone())?, consumed_bytes))
    }

    fn read_raw_blocks<'a>(&'a self, request: &'a ReadRequest) -> Result<RawBlocks<'a>> {
        let describe_failure = || format!("cannot read {}", self.file);
        let read_text =
            |open_reader: &dyn Fn(ByteStream) -> Result<TextChunkReader>| -> Result<RawBlocks<'a>> {
                let (stream, consumed_bytes) = self.open_text_stream()?;
                let mut chunks = open_reader(stream).with_context(describe_failure)?;
                Ok(Box::new(std::iter::from_fn(move || {
                    let chunk = chunks.read_next_chunk().transpose();
                    (request.report_progress)(consumed_bytes.swap(0, Ordering::Relaxed));
                    chunk.map(|chunk| chunk.map(RawBlock::Text))
                })))
            };
        let raw_blocks: RawBlocks = match &self.format {
            FileFormat::Blank => Box::new(std::iter::empty()),
            FileFormat::Text { layout, separator } => read_text(&|stream| {
                TextChunkReader::new(substitute_separator(stream, separator), *layout, request.block_bytes)
            })?,
            FileFormat::Records(table) => read_text(&|stream| {
                table.open_chunk_reader(stream, request.block_bytes, request.columns.len())
            })?,
            FileFormat::Parquet(table) => {
                let columns = self.list_file_column_indices(request);
                let row_bytes = table.get_max_row_bytes(&columns).max(MIN_CELL_BYTES * columns.len()).max(1);
                let batch_size = (request.block_bytes / row_bytes).clamp(1, MAX_BLOCK_ROW_COUNT - 1);
                let mut batches = table
                    .open_batch_reader(&columns, batch_size, request.thread_count)
                    .with_context(describe_failure)?;
                let bytes_per_row =
                    self.file.read_size()?.unwrap_or_default() as f64 / table.count_rows().max(1) as f64;
                let mut next_row = 1;
                Box::new(std::iter::from_fn(move || batches.read_next_batch().transpose()).map(
                    move |batch| {
                        let (batch, first_row) = (batch?, next_row);
                        next_row += batch.count_rows() as u64;
                        (request.report_progress)((batch.count_rows() as f64 * bytes_per_row) as u64);
                        Ok(RawBlock::Parquet { first_row, batch })
                    },
                ))
            }
        };
        Ok(Box::new(raw_blocks.map(move |raw_block| {
            raw_block
                .map_err(tag_storage_error)
                .with_context(describe_failure)
                .with_kind(ErrorKind::InvalidData)
        })))
    }

    fn parse_block(
        &self,
        parser: &mut BlockParser,
        raw_block: RawBlock,
        request: &ReadRequest,
    ) -> Result<RowBlock> {
        let mut block = match raw_block {
            RawBlock::Text(chunk) => self.split_chunk(parser, &chunk, request),
            RawBlock::Parquet { first_row, batch } => {
                let line_numbers = (first_row..).take(batch.count_rows()).collect();
                let columns = batch.decode_columns().and_then(|arrays| {
                    let mut columns =
                        parquet::encode_columns(&arrays, &request.columns, &mut parser.builder)?;
                    for ((column, array), &(index, role)) in
                        columns.iter_mut().zip(arrays).zip(&request.columns)
                    {
                        if let (FileFormat::Parquet(table), None, true) =
                            (&self.format, role, index < self.get_file_column_names().len())
                        {
                            column.typed_values = Some((table.get_declared_field(index), array));
                        }
                    }
                    Ok(columns)
                });
                RowBlock {
                    columns: columns.with_context(|| format!("cannot read {}", self.file))?,
                    line_numbers,
                    ..RowBlock::default()
                }
            }
        };
        for (column, (column_index, _)) in block.columns.iter_mut().zip(&request.columns) {
            if let Some(partition_index) = column_index.checked_sub(self.get_file_column_names().len()) {
                column.fill_with_text(self.partition_values[partition_index].as_bytes());
            }
        }
        for (column, &(index, role)) in block.columns.iter_mut().zip(&request.columns) {
            if role == Some(ColumnRole::Numeric) && matches!(self.format, FileFormat::Parquet(_)) {
                parquet::clamp_infinities(column);
            } else if role == Some(ColumnRole::Numeric) {
                column.strings.iter().for_each(|cell| column.point_usage.add_cell(cell));
            } else if let Some(logical_type) = self.get_logical_type(index)
                && (role == Some(ColumnRole::Categorical) || logical_type == LogicalType::Uuid)
            {
                column.normalize_strings(logical_type);
            }
        }
        block.parse_cells(&request.columns, request.decimal_comma, &self.input_format);
        request
            .logical_types
            .iter()
            .for_each(|&(index, logical_type)| block.columns[index].normalize_strings(logical_type));
        Ok(block)
    }

    fn split_chunk(&self, parser: &mut BlockParser, chunk: &TextChunk, request: &ReadRequest) -> RowBlock {
        let column_indices = self.list_file_column_indices(request);
        parser.builder.columns.resize_with(column_indices.len(), Default::default);
        if let FileFormat::Records(table) = &self.format {
            return table.split_chunk(chunk, &column_indices, &mut parser.builder);
        }
        // Without a label, a row of empty cells is an example whose values are all missing.
        let skip_empty = request.columns.iter().any(|(_, role)| role.is_some_and(ColumnRole::is_label));
        let mut block = parser.splitter.split_chunk(chunk, &column_indices, skip_empty, &mut parser.builder);
        if let FileFormat::Text { separator, .. } = &self.format
            && separator.len() > 1
        {
            block
                .columns
                .iter_mut()
                .for_each(|column| column.map_strings(|cell| restore_separator(cell, separator)));
            if let Some(row) = &mut block.first_bad_row {
                row.problem = row.problem.replace(char::REPLACEMENT_CHARACTER, separator);
            }
        }
        block
    }

    fn describe_bad_row(&self, row: &BadRow) -> String {
        let unit = if matches!(self.format, FileFormat::Parquet(_)) { "row" } else { "line" };
        let column = row
            .column_index
            .map(|column_index| format!(", column {} ({})", column_index + 1, self.names[column_index]));
        let problem = self.input_format.add_label_words(&row.problem);
        format!("{}, {unit} {}{}: {problem}", self.file, row.line_number, column.unwrap_or_default())
    }
}

/// Rejects a label column that has both -1 and 0, which more likely means three classes than two spellings.
fn check_negative_labels(
    file: &Location,
    seen_negative_labels: &mut [u64; 2],
    block_negative_labels: [u64; 2],
) -> Result<()> {
    *seen_negative_labels = [
        seen_negative_labels[0] | block_negative_labels[0],
        seen_negative_labels[1] | block_negative_labels[1],
    ];
    ensure!(
        seen_negative_labels[0] & seen_negative_labels[1] == 0,
        ErrorKind::InvalidData.make_error(format!(
            "{file}: a label column holds both -1 and 0. Labels are 0 or 1, or -1 or 1; of several, a missing one is empty"
        ))
    );
    Ok(())
}
