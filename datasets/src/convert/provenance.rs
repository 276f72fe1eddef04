//! Records a conversion's inputs and options, and compares them with those of a stored dataset.

use std::collections::HashSet;

use anyhow::{Context, Result};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::{FileVersion, Location, prefetch_tasks};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::options::{ConvertOptions, SplitStrategy};
use super::parse::duplicates::report_held_out_copies;
use crate::format::provenance::{FileIdentity, Provenance, SourceFile};
use crate::format::schema::DatasetSplit;
use crate::input::listing::{InputExpander, MissingInputError, covers_path};
use crate::input::partition::parse_partition_columns;
use crate::parallel;

/// A file of up to this many segments is hashed completely. Of a larger one, this many evenly spaced ones
/// are.
const MAX_SEGMENT_COUNT: u64 = 64;
const SEGMENT_BYTES: u64 = 1 << 18;
const SEGMENT_PREFETCH_DEPTH: usize = 16;

/// Returns an option's stored value, given the options and the effective split.
type OptionGetter = fn(&ConvertOptions, SplitStrategy) -> Value;

/// The options that `dataset.json` records. The keys are part of the format, and stay if an option is
/// renamed. The default of a new option must give the dataset that a conversion without that option gave.
const STORED_OPTIONS: &[(&str, OptionGetter)] = &[
    ("--split", |_, split| json!(split.to_string())),
    ("--split-seed", |options, split| {
        json!(matches!(split, SplitStrategy::Random(_)).then_some(options.split_seed))
    }),
    ("--label", |options, _| json!(options.roles.label)),
    ("--weight", |options, _| json!(options.roles.weight)),
    ("--numeric", |options, _| json!(options.roles.numeric)),
    ("--categorical", |options, _| json!(options.roles.categorical)),
    ("--other-labels", |options, _| json!(options.roles.other_labels)),
    ("--group", |options, _| json!(options.roles.group)),
    ("--list", |options, _| json!(options.roles.list)),
    ("--history", |options, _| {
        json!(Vec::from_iter(options.roles.history.iter().map(|(name, item)| format!("{name}={item}"))))
    }),
    ("--vector", |options, _| json!(options.roles.vector)),
    ("--time", |options, _| json!(options.roles.time)),
    ("--ignore", |options, _| json!(options.roles.ignore)),
    ("--decimal-comma", |options, _| json!(options.decimal_comma)),
    ("--separator", |options, _| json!(options.input_format.separator)),
    ("--names", |options, _| json!(options.input_format.column_names)),
    ("--positive", |options, _| json!(options.input_format.positive_label)),
    ("--skip-bad-rows", |options, _| json!(options.max_bad_row_share.is_some())),
];

/// Expands and identifies the inputs. An input that no longer exists keeps its identity in `stored`, if it is
/// there.
pub(super) fn resolve_inputs(
    options: &ConvertOptions,
    strategy: SplitStrategy,
    output: &Location,
    stored: Option<&Provenance>,
) -> Result<(Provenance, Vec<Location>)> {
    let mut files = Vec::new();
    for (split, inputs) in DatasetSplit::ALL.into_iter().zip([&options.inputs, &options.valid, &options.test])
    {
        let mut expander = InputExpander::for_output(output);
        for input in inputs {
            match (expander.expand_input(input), stored) {
                (Ok(expanded), _) => files.extend(expanded.into_iter().map(|file| (split, file, None))),
                (Err(error), Some(stored)) if error.is::<MissingInputError>() => {
                    let sources = find_sources(stored, input, split)?;
                    if sources.is_empty() {
                        return Err(error);
                    }
                    tracing::info!("{input} is gone: using its earlier conversion");
                    for source in sources {
                        files.push((
                            split,
                            output.parse_related(&source.path)?,
                            Some(source.identity.clone()),
                        ));
                    }
                }
                (Err(error), _) => return Err(error),
            }
        }
    }
    let mut sources =
        parallel::map_to_vec(parallel::IO_THREAD_COUNT, files.into_iter(), |(split, file, identity)| {
            let identity = identity.map_or_else(|| identify_file(&file), Ok)?;
            Ok((SourceFile { path: file.to_string(), split, identity }, file))
        })?;
    remove_held_out_files(&mut sources)?;
    let (sources, files) = sources.into_iter().unzip();
    Ok((Provenance { sources, options: record_options(options, strategy), has_fallback_split: false }, files))
}

/// Records that `strategy` replaced the default split.
pub(super) fn set_fallback_split(
    provenance: &mut Provenance,
    strategy: SplitStrategy,
    options: &ConvertOptions,
) {
    provenance.options = record_options(options, strategy);
    provenance.has_fallback_split = true;
}

/// Describes the first difference between the `stored` conversion and the `requested` one.
pub(super) fn describe_difference(stored: &Provenance, requested: &Provenance) -> Option<String> {
    // A dataset that lacks a key was converted before the option existed, and so with its default.
    let defaults = record_options(&ConvertOptions::default(), SplitStrategy::DEFAULT);
    for (key, requested_value) in &requested.options {
        let stored_value = stored.options.get(key).unwrap_or(&defaults[key]);
        if stored_value != requested_value {
            let [stored_value, requested_value] = [stored_value, requested_value]
                .map(|value| if value.is_null() { "not given".into() } else { value.to_string() });
            let option_name = key.trim_prefix("--").replace('-', "_");
            return Some(format!("option `{option_name}` was {stored_value}, and is now {requested_value}"));
        }
    }
    let (stored_count, requested_count) = (stored.sources.len(), requested.sources.len());
    if stored_count != requested_count {
        return Some(format!("the number of input files was {stored_count}, and is now {requested_count}"));
    }
    let get_key = |source: &SourceFile| (source.split, source.identity.get_content_key());
    let (old, new) =
        stored.sources.iter().zip(&requested.sources).find(|(old, new)| get_key(old) != get_key(new))?;
    Some(match (old.path == new.path, old.split == new.split) {
        (true, true) => format!("{} has changed since", new.path),
        (true, false) => format!("{} gave {} rows, and now gives {} rows", new.path, old.split, new.split),
        (false, _) => format!("it was made from {}, not {}", old.path, new.path),
    })
}

/// The path of a source that has another modification time, and so may have changed outside its hashed
/// segments.
pub(super) fn find_modified_source<'a>(stored: &Provenance, requested: &'a Provenance) -> Option<&'a str> {
    let mut pairs = stored.sources.iter().zip(&requested.sources);
    pairs.find(|(old, new)| old.identity != new.identity).map(|(_, new)| new.path.as_str())
}

/// The sources that `input` matched. A training input may have included files that were held out.
fn find_sources<'a>(stored: &'a Provenance, input: &str, split: DatasetSplit) -> Result<Vec<&'a SourceFile>> {
    let mut sources = Vec::new();
    for source in stored.sources.iter().filter(|source| split == DatasetSplit::Train || source.split == split)
    {
        sources.extend(covers_path(input, &source.path)?.then_some(source));
    }
    Ok(sources)
}

/// Removes the validation and test files, and any copies of them, from the training inputs.
fn remove_held_out_files(files: &mut Vec<(SourceFile, Location)>) -> Result<()> {
    let is_training = |(source, _): &(SourceFile, Location)| source.split == DatasetSplit::Train;
    let get_key = |(source, _): &(SourceFile, Location)| source.identity.get_content_key();
    let held_out_keys: HashSet<_> = files.iter().filter(|file| !is_training(file)).map(get_key).collect();
    let training_file_count = files.iter().filter(|file| is_training(file)).count();
    let copies = files.extract_if(.., |file| is_training(file) && held_out_keys.contains(&get_key(file)));
    report_held_out_copies(&Vec::from_iter(copies.map(|(source, _)| source.path)), training_file_count)
}

fn record_options(options: &ConvertOptions, strategy: SplitStrategy) -> Map<String, Value> {
    STORED_OPTIONS.iter().map(|&(key, get_value)| (key.to_owned(), get_value(options, strategy))).collect()
}

fn identify_file(file: &Location) -> Result<FileIdentity> {
    let FileVersion { size, modified, .. } = file
        .read_version()?
        .with_context(|| format!("cannot read {file}: no such file"))
        .with_kind(ErrorKind::InvalidData)?;
    let is_sampled = size > MAX_SEGMENT_COUNT * SEGMENT_BYTES;
    let start_segment_read = |index| {
        let start = if is_sampled {
            (size - SEGMENT_BYTES) * index / (MAX_SEGMENT_COUNT - 1)
        } else {
            index * SEGMENT_BYTES
        };
        file.start_range_read(start..size.min(start + SEGMENT_BYTES))
    };
    let (segments, mut hash) =
        ((0..size.div_ceil(SEGMENT_BYTES).min(MAX_SEGMENT_COUNT)).map(start_segment_read), 0);
    for segment in prefetch_tasks(segments, SEGMENT_PREFETCH_DEPTH) {
        hash = xxh3_64_with_seed(&segment.wait()?, hash);
    }
    for (name, value) in parse_partition_columns(file) {
        hash = xxh3_64_with_seed(format!("{name}={value}").as_bytes(), hash);
    }
    Ok(FileIdentity { size, hash: format!("{hash:016x}"), modified: is_sampled.then_some(modified) })
}
