//! Finds a job's dataset, configuration and directory: those of the run that it resumes, or new ones.

use std::collections::BTreeMap;

use anyhow::Result;
use ferrofm_config::{Config, DefaultsContext};
use ferrofm_core::InputSpec;
use ferrofm_datasets::{
    ConvertOptions, Dataset, DatasetSplit, EmbeddingFile, OutputExistsError, Schema, convert_dataset,
    count_steps_per_epoch,
};
use ferrofm_engine::{DeviceChoice, Work};
use ferrofm_models::Graph;
use ferrofm_run::paths::DATASET_DIRECTORY;
use ferrofm_run::{
    InitialState, ModelManifest, RunMetadata, RunMismatchError, Summary, has_initial_state, is_unstarted,
    read_summary, remove_run_files,
};
use ferrofm_storage::Location;
use ferrofm_worker::WorkerOptions;

use super::options::TrainJob;
use super::replacement::{locate_pending_run, resume_replacement};
use crate::conversion::{describe_splits, suggest_overwrite};
use crate::error::ensure_usage;

pub struct JobSetup<'a> {
    job: &'a TrainJob,
    /// The worker in this process, if there is one.
    local_worker: Option<WorkerOptions>,
    parent: Option<ParentModel>,
    /// By column, of the files of `init_tables`.
    table_checksums: BTreeMap<String, String>,
}

/// The model that `init_from` names.
struct ParentModel {
    config: Config,
    schema: Schema,
    sha256: String,
}

pub struct PreparedRun {
    /// The job's output, or the pending run inside it.
    pub location: Location,
    pub dataset: Dataset,
    pub config: Config,
    /// With the device that this run uses, in place of `auto`.
    pub local_worker: Option<WorkerOptions>,
}

impl<'a> JobSetup<'a> {
    /// Rejects invalid settings before a conversion that may take minutes.
    pub fn new(job: &'a TrainJob, local_worker: Option<WorkerOptions>) -> Result<Self> {
        let output = &job.output;
        ensure_usage!(!job.data.inputs.is_empty(), "the job has no input");
        for input in &job.data.inputs {
            ensure_usage!(
                !output.is_same_file(&output.parse_related(input)?),
                "option `out` is the input {input}: give a directory inside it or beside it"
            );
        }
        ensure_usage!(
            job.init_from.as_ref().is_none_or(|parent| !parent.is_same_file(output)),
            "option `init_from` and option `out` are both {output}: choose another option `out`"
        );
        resume_replacement(output)?;
        let parent = job.init_from.as_ref().map(|parent| read_parent_model(parent, output)).transpose()?;
        let table_checksums = job
            .init_tables
            .iter()
            .map(|(column, file)| Ok((column.clone(), read_table_checksum(column, file, output)?)));
        let setup =
            Self { job, local_worker, parent, table_checksums: table_checksums.collect::<Result<_>>()? };

        let config =
            setup.resolve_config(DefaultsContext { train_row_count: u64::MAX, ..Default::default() })?;
        match local_worker {
            // Starting a GPU takes longer than a small job, which will not use it.
            Some(WorkerOptions { device: DeviceChoice::Auto, .. }) if DeviceChoice::Auto.expects_gpu() => {}
            Some(options) => _ = options.open_device()?.resolve_precision(config.train.precision)?,
            None => ensure_usage!(
                job.settings.has_key("train.lanes"),
                "a coordinator needs option `lanes`: one micro-batch for each worker that should be able to compute at once"
            ),
        }
        Ok(setup)
    }

    /// The summary of this same job, if it has finished and the dataset that it names has since been deleted.
    pub fn find_summary_without_dataset(&self) -> Result<Option<Summary>> {
        let (Some(stored), [input]) = (RunMetadata::read(&self.job.output)?, &self.job.data.inputs[..])
        else {
            return Ok(None);
        };
        let dataset = self.job.output.parse_related(input)?;
        let is_same_job = stored.dataset_location == Some(dataset.to_string())
            && stored.settings_json == serde_json::to_string(&self.job.settings)?
            && stored.init_tables == self.table_checksums
            && stored.init_from.as_ref() == self.parent.as_ref().map(|parent| &parent.sha256);
        if is_same_job && !dataset.exists()? { read_summary(&self.job.output) } else { Ok(None) }
    }

    /// Creates the run, or checks that the existing one is this job's. It writes nothing to a finished run.
    pub fn prepare_run(&self) -> Result<PreparedRun> {
        let TrainJob { output, overwrite, .. } = self.job;
        let pending = locate_pending_run(output);
        // A run that never began holds no result, so a corrected job replaces it in place.
        let is_disposable = is_unstarted(output)? || *overwrite && RunMetadata::read(output)?.is_none();
        let (location, dataset) = match self.open_dataset(output, is_disposable) {
            Err(error) if error.is::<OutputExistsError>() && *overwrite => {
                (&pending, self.open_dataset(&pending, true)?)
            }
            dataset => (output, dataset.map_err(suggest_overwrite)?),
        };
        if let Some(parent) = &self.parent {
            dataset.get_schema().check_continuation(&parent.schema, &self.job.data.roles.ignore)?;
        }
        describe_splits(&dataset).iter().for_each(|line| tracing::info!("{line}"));
        let may_replace = is_disposable || location.is_same_file(&pending);
        let (location, metadata) = match self.prepare_metadata(location, &dataset, may_replace) {
            Err(error) if error.is::<RunMismatchError>() && *overwrite => {
                (&pending, self.prepare_metadata(&pending, &dataset, true)?)
            }
            metadata => (location, metadata?),
        };
        let mut local_worker = self.local_worker;
        if let (Some(WorkerOptions { device: device @ DeviceChoice::Auto, .. }), Some(stored)) =
            (&mut local_worker, &metadata.device)
        {
            *device = stored.parse()?;
        }
        Ok(PreparedRun { location: location.clone(), dataset, config: metadata.config, local_worker })
    }

    /// Opens the job's input if that is a dataset, and otherwise converts it into `run`, unless that is already done.
    fn open_dataset(&self, run: &Location, may_replace: bool) -> Result<Dataset> {
        let TrainJob { data, convert_resources, observer, .. } = self.job;
        if let [input] = &data.inputs[..]
            && Dataset::is_at(&run.parse_related(input)?)?
        {
            let dataset = Dataset::open(&run.parse_related(input)?)?;
            let mut plain_options = ConvertOptions {
                inputs: data.inputs.clone(),
                overwrite: data.overwrite,
                ..ConvertOptions::default()
            };
            // A continued run may name the parent's columns that the dataset lacks.
            let is_dropped =
                |name: &&String| self.parent.is_some() && !dataset.get_schema().has_feature(name);
            plain_options.roles.ignore.extend(data.roles.ignore.iter().filter(is_dropped).cloned());
            ensure_usage!(
                *data == plain_options,
                "{input} is converted already, so its split and its columns' roles are fixed: drop those options, or give the raw files"
            );
            return Ok(dataset);
        }
        let run_conversion = |overwrite| {
            let parent_schema = self.parent.as_ref().map(|parent| parent.schema.clone());
            let options = ConvertOptions { overwrite, parent_schema, ..data.clone() };
            convert_dataset(&options, &run.join(DATASET_DIRECTORY), convert_resources, &**observer)
        };
        match run_conversion(false) {
            Err(error) if may_replace && error.is::<OutputExistsError>() => run_conversion(true),
            dataset => dataset,
        }
    }

    fn prepare_metadata(&self, run: &Location, dataset: &Dataset, may_replace: bool) -> Result<RunMetadata> {
        let (settings_json, stored) = (serde_json::to_string(&self.job.settings)?, RunMetadata::read(run)?);
        let (config, device) = match &stored {
            Some(stored)
                if stored.settings_json == settings_json
                    && stored.fingerprint == dataset.get_fingerprint() =>
            {
                (stored.config.clone(), stored.device.clone())
            }
            _ => self.choose_config_and_device(dataset)?,
        };
        let metadata = RunMetadata {
            settings_json,
            config,
            device,
            fingerprint: dataset.get_fingerprint().into(),
            init_from: self.parent.as_ref().map(|parent| parent.sha256.clone()),
            init_tables: self.table_checksums.clone(),
            dataset_location: Some(dataset.location().to_string()),
            init_from_location: self.job.init_from.as_ref().map(Location::to_string),
        };
        if may_replace && stored.is_some_and(|stored| stored.check_match(run, &metadata).is_err()) {
            remove_run_files(run, ferrofm_report::OUTPUT_NAMES)?;
        }
        metadata.create_or_validate_run(run, ferrofm_report::OUTPUT_NAMES)
    }

    /// For a new run. The device is that of the worker in this process, and it decides a default.
    fn choose_config_and_device(&self, dataset: &Dataset) -> Result<(Config, Option<String>)> {
        let context = DefaultsContext {
            train_row_count: dataset.get_row_count(DatasetSplit::Train),
            positive_rate: dataset.get_positive_rate(DatasetSplit::Train),
            has_gpu: false,
            has_histories: !dataset.get_schema().histories.is_empty(),
        };
        let config = self.resolve_config(context)?;
        let Some(mut options) = self.local_worker else { return Ok((config, None)) };
        if options.device == DeviceChoice::Auto && options.device.expects_gpu() {
            // The features are not fitted yet, so every column counts as a field.
            let schema = dataset.get_schema();
            let row_counts = vec![1; schema.numeric.len() + schema.categorical.len()];
            let graph = Graph::new(
                &config.model,
                &InputSpec::from_shape(&row_counts, config.model.get_table_dim(), 0),
            )?;
            let step_count = config.train.count_steps(count_steps_per_epoch(dataset, &config));
            options = options.resolve_device(Work::Training { step_count }, &graph, &config);
        }
        Ok(match options.device {
            device if !device.expects_gpu() => (config, Some("cpu".into())),
            device => {
                let name = if device == DeviceChoice::CudaEmulated { "cuda-emulated" } else { "cuda" };
                (self.resolve_config(DefaultsContext { has_gpu: true, ..context })?, Some(name.into()))
            }
        })
    }

    fn resolve_config(&self, context: DefaultsContext) -> Result<Config> {
        match &self.parent {
            Some(parent) => self.job.settings.resolve_warm_start_config(&parent.config, context),
            None => self.job.settings.resolve_config(context),
        }
    }
}

/// Once the run at `output` has copied the rows of `file`, its own metadata substitutes for a deleted file.
fn read_table_checksum(column: &str, file: &Location, output: &Location) -> Result<String> {
    if !file.exists()?
        && has_initial_state(output)?
        && let Some(checksum) =
            RunMetadata::read(output)?.and_then(|mut stored| stored.init_tables.remove(column))
    {
        return Ok(checksum);
    }
    Ok(EmbeddingFile::open(file)?.compute_checksum())
}

/// Once the run at `output` has copied its initial state, its own metadata substitutes for a deleted parent run.
fn read_parent_model(parent: &Location, output: &Location) -> Result<ParentModel> {
    let error = match ModelManifest::read(parent) {
        Ok(ModelManifest { config, features, sha256, .. }) => {
            return Ok(ParentModel { config, schema: features.schema().clone(), sha256 });
        }
        Err(error) => error,
    };
    for run in [&locate_pending_run(output), output] {
        if let Some(RunMetadata { config, init_from: Some(sha256), init_from_location, .. }) =
            RunMetadata::read(run)?
            && init_from_location.is_none_or(|location| location == parent.to_string())
            && let Some(InitialState { features, .. }) = InitialState::read(run)?
        {
            return Ok(ParentModel { config, schema: features.schema().clone(), sha256 });
        }
    }
    Err(error)
}
