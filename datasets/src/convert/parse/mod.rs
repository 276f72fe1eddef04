//! The first stage: parses each input file into a staged file, unless an earlier attempt has left one.

mod composite;
pub(super) mod duplicates;
mod inherit;
pub(crate) mod roles;
mod sample;
pub(super) mod staged_file;
mod validate;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, bail};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::Location;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::context::ConvertContext;
use super::options::{ConvertOptions, ConvertStage};
use crate::format::provenance::{Provenance, SourceFile};
use crate::format::schema::{ColumnRole, Schema};
use crate::input::file::InputFile;
use crate::input::layout::ExpectedInput;
use crate::input::names;
use crate::input::read::ReadRequest;
use crate::parallel;
use crate::spill_file::SpillFile;
use staged_file::{StagedFile, StagedStorage};

/// A thread holds a block as text, as keys and as codes, which together take up to this multiple of the text.
const BLOCK_MEMORY_FACTOR: u64 = 10;
const MIN_BLOCK_BYTES: u64 = 4 << 10;
const MAX_BLOCK_BYTES: u64 = 8 << 20;

pub(super) struct InputFiles<'a> {
    /// One for each source of the provenance.
    pub files: &'a [Location],
    /// The first file that has columns, which schema inference has opened, and its index in `files`.
    first_input: InputFile,
    first_index: usize,
}

/// Determines the schema from the first training file that has columns.
pub(super) fn infer_schema<'a>(
    files: &'a [Location],
    provenance: &Provenance,
    options: &ConvertOptions,
    thread_count: usize,
) -> Result<(InputFiles<'a>, Schema)> {
    let training_files = &files[..provenance.count_training_sources()];
    let (options, parent) = (&inherit::inherit_input_options(options), options.parent_schema.as_ref());
    let label =
        options.roles.label.as_ref().or(parent.map(|parent| &parent.label)).map_or("label", String::as_str);
    let expected =
        ExpectedInput { thread_count, ..ExpectedInput::for_training(&[], label, &options.input_format) };
    for (first_index, file) in training_files.iter().enumerate() {
        let mut first_input = InputFile::open(file, expected)?;
        if !first_input.is_blank() {
            let roles = inherit::inherit_roles(options, &first_input.names);
            let schema =
                roles::assign_roles(&first_input, training_files, &roles, parent, options.decimal_comma)
                    .with_kind(ErrorKind::InvalidData)?;
            parent.map_or(Ok(()), |parent| schema.check_continuation(parent, &options.roles.ignore))?;
            first_input.input_format = schema.input_format.clone();
            return Ok((InputFiles { files, first_input, first_index }, schema));
        }
    }
    bail!(
        ErrorKind::InvalidData.make_error(format!(
            "{} is empty",
            training_files.first().map_or("the input", Location::file_name)
        ))
    )
}

/// Returns a staged file for each source. That of a training file which duplicates a held-out file has no
/// rows.
pub(super) fn parse_inputs(
    context: &ConvertContext,
    inputs: InputFiles,
    provenance: &Provenance,
) -> Result<Vec<StagedFile>> {
    let mut staged_files = stage_files(context, inputs, provenance)?;
    validate::check_staged_files(context, &staged_files, &provenance.sources)?;
    let (column_count, thread_count) = (context.schema.count_columns(), context.resources.thread_count);
    for index in
        duplicates::find_held_out_copies(&staged_files, &provenance.sources, column_count, thread_count)?
    {
        staged_files[index].index = Default::default();
    }
    Ok(staged_files)
}

fn stage_files(
    context: &ConvertContext,
    inputs: InputFiles,
    provenance: &Provenance,
) -> Result<Vec<StagedFile>> {
    let ConvertContext { options, resources, progress, schema, .. } = context;
    let InputFiles { files, first_input, first_index } = inputs;
    // The time of a split by time is staged after the stored columns.
    let split_time = options.find_split_time(schema)?;
    let split_time = split_time.map(|time| (time.name.as_str(), ColumnRole::Instant(time.date_format)));
    let total_bytes = provenance.count_input_bytes();
    progress.begin_stage(ConvertStage::Parsing, total_bytes);
    // One thread decompresses each file, so several files are read concurrently. Their readers get up to half
    // of the memory, and the rest should hold the blocks of at least two threads.
    let (memory_limit, reader_bytes) = (resources.memory_limit, first_input.estimate_reader_memory());
    let max_thread_count = parallel::count_io_threads(&first_input.file, resources.thread_count);
    let reader_count =
        max_thread_count.min((memory_limit / (2 * reader_bytes)) as usize).clamp(1, files.len());
    let block_memory = memory_limit - (reader_count as u64 * reader_bytes).min(memory_limit / 2);
    let block_bytes = (block_memory / (2 * BLOCK_MEMORY_FACTOR)).clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES);
    let block_count =
        max_thread_count.min((block_memory / (BLOCK_MEMORY_FACTOR * block_bytes)) as usize).max(1);
    let (reader_count, thread_count) =
        (reader_count.min(block_count), resources.thread_count.clamp(1, block_count));

    let paths =
        provenance.sources.iter().enumerate().map(|(index, source)| get_staged_path(context, index, source));
    let paths: Vec<_> = paths.collect::<Result<_>>()?;
    remove_stale_staged_files(context, &paths)?;
    // One file serves all inputs, since there may be more of them than a process may hold open.
    let anonymous_file = match context.staging_directory {
        Some(_) => None,
        None => Some(Arc::new(SpillFile::create_anonymous(&context.temporary_directory)?)),
    };

    let (mut first_input, warned_columns) = (Some(first_input), Mutex::new(Vec::new()));
    let tasks = (0..files.len()).map(move |index| (index, first_input.take_if(|_| index == first_index)));
    parallel::map_to_vec(reader_count, tasks, |(index, open_input)| {
        let (source, path) = (&provenance.sources[index], &paths[index]);
        if let Some(staged_file) = StagedFile::open_complete(path).filter(|_| anonymous_file.is_none()) {
            tracing::info!("reusing {}, which an earlier attempt read in full", source.path);
            progress.add_progress(source.identity.size);
            return Ok(staged_file);
        }
        let expected =
            ExpectedInput::for_training(&schema.source_columns, &schema.label, &schema.input_format);
        let input = open_input.map_or_else(|| InputFile::open(&files[index], expected), Ok)?;
        warn_of_extra_columns(schema, &input, &mut warned_columns.lock());
        let consumed_bytes = AtomicU64::new(0);
        let report_progress = |byte_count| {
            progress.add_progress(byte_count);
            if context.exceeds_memory_limit {
                input.evict_from_page_cache(
                    consumed_bytes.fetch_add(byte_count, Ordering::Relaxed) + byte_count,
                );
            }
        };
        let columns = schema.iter_input_columns().chain(split_time).filter(|_| !input.is_blank());
        let proportional_thread_count =
            (thread_count as u64 * source.identity.size).div_ceil(total_bytes.max(1));
        let request = ReadRequest {
            columns: columns
                .map(|(name, role)| {
                    Ok((input.find_column(name).with_kind(ErrorKind::InvalidData)?, Some(role)))
                })
                .collect::<Result<_>>()?,
            logical_types: schema.list_logical_types(schema.iter_input_columns().count(), |index| {
                schema.logical_types.get(&schema.categorical[index]).copied()
            }),
            decimal_comma: schema.decimal_comma,
            skip_bad_rows: options.max_bad_row_share.is_some(),
            thread_count: (thread_count / reader_count).max(proportional_thread_count as usize).max(1),
            block_bytes: block_bytes as usize,
            report_progress: &report_progress,
        };
        let storage = anonymous_file
            .clone()
            .map_or_else(|| StagedStorage::Named(path.as_path().into()), StagedStorage::Anonymous);
        StagedFile::from_input(&input, &request, storage)
    })
}

/// The file's name is a hash of everything that determines its content.
fn get_staged_path(context: &ConvertContext, source_index: usize, source: &SourceFile) -> Result<PathBuf> {
    let skip_bad_rows = context.options.max_bad_row_share.is_some();
    let split_time = context.options.find_split_time(&context.schema)?;
    let cache_key = (
        env!("CARGO_PKG_VERSION"),
        source_index,
        &source.identity,
        &context.schema,
        skip_bad_rows,
        split_time,
    );
    Ok(context
        .get_spill_directory()
        .join(format!("{:016x}.blocks", xxh3_64(&serde_json::to_vec(&cache_key)?))))
}

/// Removes the files that an earlier attempt staged for other inputs or options.
fn remove_stale_staged_files(context: &ConvertContext, current_paths: &[PathBuf]) -> Result<()> {
    let Some(directory) = &context.staging_directory else { return Ok(()) };
    let current_stems: HashSet<_> = current_paths.iter().map(|path| path.file_stem()).collect();
    for entry in std::fs::read_dir(directory)? {
        let path = entry?.path();
        if !current_stems.contains(&path.file_stem()) {
            std::fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn warn_of_extra_columns(schema: &Schema, input: &InputFile, warned_columns: &mut Vec<String>) {
    for name in input.get_file_column_names() {
        if names::find_index(&schema.source_columns, name).is_none() && !warned_columns.contains(name) {
            tracing::warn!("{}: column `{name}` is ignored, since the first file lacks it", input.file);
            warned_columns.push(name.clone());
        }
    }
}
