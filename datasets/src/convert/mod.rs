//! Converts raw files to a dataset in bounded memory. [`run_stages`] lists the stages.

mod bit_packing;
mod context;
pub(crate) mod options;
pub(crate) mod output_directory;
pub(crate) mod parse;
mod provenance;
mod shuffle;
mod split;
mod time_order;
mod vocabulary;
mod warnings;
mod write;

use std::time::Instant;

use anyhow::{Result, bail};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::Location;

use crate::dataset::Dataset;
use crate::format::manifest::Manifest;
use crate::format::provenance::Provenance;
use crate::format::schema::DatasetSplit;
use context::ConvertContext;
use options::{ConvertOptions, ConvertProgress, ConvertResources, SplitStrategy};
use output_directory::OutputDirectory;
use parse::InputFiles;

/// The output directory holds the result of a different conversion.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OutputExistsError(String);

/// Converts into the directory `output`, or opens the dataset there if the same conversion produced it.
pub fn convert_dataset(
    options: &ConvertOptions,
    output: &Location,
    resources: &ConvertResources,
    progress: &dyn ConvertProgress,
) -> Result<Dataset> {
    let strategy = options.resolve_split_strategy()?;
    if !options.overwrite && Dataset::is_at(output)? {
        return open_repeated_conversion(options, strategy, output, resources, progress);
    }
    let (provenance, files) = provenance::resolve_inputs(options, strategy, output, None)?;
    if let Some(file) = files.iter().find(|file| output.contains(file)) {
        bail!(ErrorKind::Usage.make_error(format!(
            "the input {file} lies inside the output directory: give a new or empty one"
        )));
    }

    let start_time = Instant::now();
    let (inputs, schema) = parse::infer_schema(&files, &provenance, options, resources.thread_count)?;
    let mut directory = OutputDirectory::lock(output, resources.scratch_directory.as_ref())?;
    let context = ConvertContext {
        draft_directory: Some(directory.draft_directory.clone()),
        staging_directory: directory.staging_directory.clone(),
        ..ConvertContext::new(options, resources, progress, schema, &provenance)
    };
    let manifest = run_stages(&context, inputs, provenance, strategy);
    // A lost lock explains any other error.
    let dataset = directory
        .check_lock()
        .and(manifest)
        .and_then(|manifest| directory.publish_dataset(&manifest, options.overwrite));
    // An error of the cleanup is ignored, since the first error is the one to report.
    let dataset = dataset.inspect_err(|_| _ = directory.clean_up_after_error())?;
    log_summary(&dataset, start_time).map(|()| dataset)
}

fn run_stages(
    context: &ConvertContext,
    inputs: InputFiles,
    mut provenance: Provenance,
    strategy: SplitStrategy,
) -> Result<Manifest> {
    let files = inputs.files;
    let staged_files = parse::parse_inputs(context, inputs, &provenance)?;
    let rows = split::split_rows(context, &staged_files, files, &mut provenance, strategy)?;
    let (columns, id_file) = vocabulary::build_vocabularies(context, &staged_files, &rows, &provenance)?;
    let layout = context.plan_row_files(rows.row_counts.iter().sum(), rows.count_entries());
    let spills = shuffle::shuffle_rows(context, &rows, layout, &columns.vocabularies, id_file)?;
    write::write_dataset(context, spills, rows.row_counts, layout, columns, &staged_files, provenance)
}

/// Opens the dataset at `output`, provided that the same conversion produced it.
fn open_repeated_conversion(
    options: &ConvertOptions,
    mut strategy: SplitStrategy,
    output: &Location,
    resources: &ConvertResources,
    progress: &dyn ConvertProgress,
) -> Result<Dataset> {
    let dataset = Dataset::open(output)?;
    let stored = &dataset.manifest.provenance;
    let (mut requested, files) = provenance::resolve_inputs(options, strategy, output, Some(stored))?;
    if let Some(fallback) = options.get_fallback_split().filter(|_| stored.has_fallback_split) {
        strategy = fallback;
        provenance::set_fallback_split(&mut requested, strategy, options);
    }
    let mut difference = provenance::describe_difference(stored, &requested);
    // A file that was downloaded again, as on a replaced machine, must not keep its run from resuming.
    if let (None, Some(path)) = (&difference, provenance::find_modified_source(stored, &requested)) {
        tracing::info!("{path} has another modification time: checking that its rows are the same");
        let options = ConvertOptions { split: Some(strategy), ..options.clone() };
        let (inputs, schema) = parse::infer_schema(&files, &requested, &options, resources.thread_count)?;
        let context = ConvertContext::new(&options, resources, progress, schema, &requested);
        let manifest = run_stages(&context, inputs, requested.clone(), strategy)?;
        difference =
            (manifest.fingerprint != dataset.get_fingerprint()).then(|| format!("{path} has changed since"));
    }
    match difference {
        Some(difference) => {
            Err(OutputExistsError(format!("{output} holds a different dataset: {difference}")))
                .with_kind(ErrorKind::Usage)
        }
        None => Ok(dataset),
    }
}

/// Logs the throughput, and warns of labels and columns that are unfit for training.
fn log_summary(dataset: &Dataset, start_time: Instant) -> Result<()> {
    let row_count: u64 = DatasetSplit::ALL.iter().map(|&split| dataset.get_row_count(split)).sum();
    let seconds = start_time.elapsed().as_secs_f64();
    tracing::info!("converted {row_count} rows in {seconds:.2} s ({:.0} rows/s)", row_count as f64 / seconds);
    warnings::warn_of_constant_labels(dataset);
    warnings::warn_of_unfit_vocabularies(dataset)
}
