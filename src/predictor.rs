//! Scores raw files with a finished run's model.

use std::io::{Seek, Write};
use std::iter::zip;
use std::mem::take;

use anyhow::Context;
use ferrofm_config::Precision;
use ferrofm_core::{JobResources, MicroBatch, Watchdog};
use ferrofm_datasets::{InputFormat, ScoreBlock, ScoreOptions, expand_inputs, score_inputs};
use ferrofm_engine::{Device, DeviceChoice, ModelRunner, Work};
use ferrofm_run::paths::{DATASET_DIRECTORY, MODEL_DIRECTORY};
use ferrofm_run::{Metrics, PredictionAccumulator, Predictions, SavedModel, compute_probability};
use ferrofm_storage::{Location, MappedFile};

use crate::error::{Result, ensure_usage};
use crate::predictions::{
    OutputColumns, ParquetOutput, Probabilities, build_record_batch, format_csv_header, format_csv_rows,
};

/// A loaded model, which any number of threads may call at once.
///
/// Each method takes paths, globs or `s3://` URLs of any format that conversion reads, and matches columns by name.
pub struct Predictor {
    run: Location,
    saved: SavedModel,
    model: ModelRunner,
    probability_names: Vec<String>,
    resources: JobResources,
    report_progress: Box<dyn Fn(u64) + Send + Sync>,
}

#[derive(Clone, Debug)]
pub struct Evaluation {
    pub metrics: Metrics,
    pub skipped_row_count: u64,
}

impl Predictor {
    pub fn open(run: &Location, device: DeviceChoice) -> Result<Self> {
        let resources = JobResources::new(0, Watchdog::default())?;
        let saved = SavedModel::open(run, &resources)?;
        saved.mapped_files.iter().try_for_each(MappedFile::advise_random_access)?;
        let device =
            Device::open(device.resolve_for_work(Work::Scoring, &saved.graph, &saved.manifest.config))?;
        // A model that was trained in a lower precision runs anywhere in full precision.
        let precision =
            if device.is_cuda() { saved.manifest.config.train.precision } else { Precision::Fp32 };
        tracing::info!("device {device}: {}", device.describe_platform(precision));
        let mut model = ModelRunner::new(&saved.graph, device, precision)?;
        model.load_weights(|weights| weights.copy_from_slice(&saved.dense))?;
        let probability_names = saved.graph.input_spec.list_output_names();
        Ok(Self {
            run: run.clone(),
            saved,
            model,
            probability_names,
            resources,
            report_progress: Box::new(drop),
        })
    }

    /// Calls `report_progress` with the number of rows in each block that is scored.
    pub fn with_progress(self, report_progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { report_progress: Box::new(report_progress), ..self }
    }

    /// Reads inputs with each option that `format` has, in place of the one that training had.
    pub fn with_input_format(mut self, format: InputFormat) -> Self {
        self.saved.manifest.features.override_input_format(format);
        self
    }

    /// The click probability of each row, in input order.
    /// The names of the model's labels. The first is the main one.
    pub fn get_label_names(&self) -> &[String] {
        &self.saved.graph.input_spec.labels
    }

    /// The probability of the main label for each row, in input order.
    pub fn predict_probabilities(&self, inputs: &[String]) -> Result<Vec<f32>> {
        Ok(self.predict_all_labels(inputs)?.swap_remove(0))
    }

    /// For each of [`Self::get_label_names`], the probability of each row, in input order.
    pub fn predict_all_labels(&self, inputs: &[String]) -> Result<Vec<Vec<f32>>> {
        let mut probabilities = vec![Vec::new(); self.probability_names.len()];
        self.predict_blocks(
            inputs,
            &[],
            |_, block_probabilities| Ok(block_probabilities),
            |block_probabilities| {
                zip(&mut probabilities, block_probabilities).for_each(|(column, part)| column.extend(part));
                Ok(())
            },
        )?;
        Ok(probabilities)
    }

    /// Scores labelled rows. With `max_bad_row_share`, malformed rows are skipped, up to that fraction of all.
    pub fn compute_metrics(&self, inputs: &[String], max_bad_row_share: Option<f64>) -> Result<Evaluation> {
        let options = ScoreOptions { requires_labels: true, max_bad_row_share, ..self.create_options(&[]) };
        let accumulate_block = |block: ScoreBlock| {
            let mut accumulator = PredictionAccumulator::default();
            for batch in &block.batches {
                accumulator.add_predictions(&Predictions::from_batch(batch, &self.compute_logits(batch)?))?;
            }
            Ok(accumulator)
        };
        let mut total = PredictionAccumulator::default();
        let SavedModel { manifest, vocabularies, graph, .. } = &self.saved;
        let scored_rows = score_inputs(
            inputs,
            &manifest.features,
            vocabularies,
            &options,
            accumulate_block,
            |accumulator| {
                total.append(accumulator);
                Ok(())
            },
        )?;
        let metrics = total.compute_metrics(&graph.input_spec.labels, &self.resources)?;
        Ok(Evaluation { metrics, skipped_row_count: scored_rows.skipped_row_count })
    }

    /// Writes `kept_columns` and a `probability` for each row, in input order; with several labels, a
    /// `probability_NAME` for each. A cell that a spreadsheet would run as a formula gets a leading apostrophe.
    pub fn write_csv(
        &self,
        inputs: &[String],
        kept_columns: &[String],
        mut writer: impl Write + Send,
    ) -> Result<()> {
        // Held back until the first rows, so that an unreadable input leaves no output.
        let mut header = format_csv_header(self.get_output_columns(kept_columns))?;
        self.predict_blocks(inputs, kept_columns, format_csv_rows, |text| {
            writer.write_all(&take(&mut header))?;
            Ok(writer.write_all(&text)?)
        })?;
        Ok(writer.write_all(&header).map_err(anyhow::Error::from)?)
    }

    /// As [`Self::write_csv`], to a `.csv` or `.parquet` file that appears only when it is complete. Without
    /// `overwrite`, it replaces only an earlier output of this method.
    pub fn write_file(
        &self,
        inputs: &[String],
        kept_columns: &[String],
        output: &Location,
        overwrite: bool,
    ) -> Result<()> {
        self.check_output(inputs, output, overwrite)?;
        let name = output.file_name().to_lowercase();
        ensure_usage!(
            name.ends_with(".csv") || name.ends_with(".parquet"),
            "option `out` must end in .csv or .parquet"
        );
        let mut file = tempfile::tempfile().context("cannot create a temporary file")?;
        if name.ends_with(".csv") {
            self.write_csv(inputs, kept_columns, &file)?;
        } else {
            let (mut parquet, columns) = (ParquetOutput::new(&file), self.get_output_columns(kept_columns));
            let build_batch = |block, probabilities| build_record_batch(columns, block, probabilities);
            self.predict_blocks(inputs, kept_columns, build_batch, |batch| parquet.write_batch(&batch))?;
            parquet.finish_file(columns)?;
        }
        file.rewind().context("cannot read a temporary file")?;
        Ok(output.write_tagged(file)?)
    }

    fn get_output_columns<'a>(&'a self, kept_names: &'a [String]) -> OutputColumns<'a> {
        OutputColumns { kept_names, probability_names: &self.probability_names }
    }

    fn check_output(&self, inputs: &[String], output: &Location, overwrite: bool) -> Result<()> {
        let is_input = expand_inputs(inputs)?.iter().any(|input| input.is_same_file(output));
        ensure_usage!(!is_input, "{output} is an input: choose another option `out`");
        for directory in [MODEL_DIRECTORY, DATASET_DIRECTORY] {
            ensure_usage!(
                !self.run.join(directory).contains(output),
                "{output} is inside the run's own {directory}: choose another option `out`"
            );
        }
        ensure_usage!(
            overwrite || output.read_size()?.is_none() || output.is_tagged()?,
            "{output} exists, and is not known as an earlier output of predict: choose another option `out`, or give option `overwrite`"
        );
        Ok(())
    }

    fn create_options(&self, kept_columns: &[String]) -> ScoreOptions {
        let max_example_count = self.model.get_scoring_batch_size();
        ScoreOptions {
            requires_labels: false,
            kept_columns: kept_columns.into(),
            max_bad_row_share: None,
            max_example_count,
        }
    }

    /// Passes each block and its probabilities to `map_block` in parallel, and the results to `consume_result` in order.
    fn predict_blocks<T: Send>(
        &self,
        inputs: &[String],
        kept_columns: &[String],
        map_block: impl Fn(ScoreBlock, Probabilities) -> anyhow::Result<T> + Sync,
        consume_result: impl FnMut(T) -> anyhow::Result<()> + Send,
    ) -> Result<()> {
        for name in &self.probability_names {
            ensure_usage!(!kept_columns.contains(name), "cannot keep `{name}`: the output has that name");
        }
        let predict_block = |block: ScoreBlock| {
            let mut probabilities = vec![Vec::new(); self.probability_names.len()];
            for batch in &block.batches {
                let logits = self.compute_logits(batch)?;
                for (column, logits) in zip(&mut probabilities, logits.chunks(batch.example_count.max(1))) {
                    column.extend(logits.iter().copied().map(compute_probability));
                }
            }
            map_block(block, probabilities)
        };
        let (saved, options) = (&self.saved, self.create_options(kept_columns));
        score_inputs(
            inputs,
            &saved.manifest.features,
            &saved.vocabularies,
            &options,
            predict_block,
            consume_result,
        )?;
        Ok(())
    }

    fn compute_logits(&self, batch: &MicroBatch) -> anyhow::Result<Vec<f32>> {
        let logits = self.model.compute_logits(batch, &self.look_up_rows(batch))?;
        (self.report_progress)(batch.example_count as u64);
        Ok(logits)
    }

    fn look_up_rows(&self, batch: &MicroBatch) -> Vec<f32> {
        let mut rows = Vec::with_capacity(batch.ids.len() * self.saved.graph.get_row_width());
        for (table_index, table) in self.saved.tables.iter().enumerate() {
            table.gather_rows(&batch.ids[batch.get_table_range(table_index)], &mut rows);
        }
        rows
    }
}
