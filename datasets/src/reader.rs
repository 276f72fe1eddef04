//! Reads a dataset as micro-batches: shuffled for training, and in stored order for evaluation.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use ferrofm_config::Config;
use ferrofm_core::MicroBatch;
use ferrofm_core::error::ErrorKind;
use ferrofm_core::random::{Purpose, Seed};

use crate::batch::BatchEncoder;
use crate::dataset::Dataset;
use crate::features::Features;
use crate::features::field::{FieldKind, OOV_SAMPLE_DIVISOR, OovRule, find_bucket_id};
use crate::fetch::{RowGroupFetch, RowGroupPrefetcher};
use crate::format::column::{Column, Columns};
use crate::format::schema::{DatasetSplit, OOV_ID, decode_label};
use crate::sampler::{RowSampler, Window};

/// The number of row groups that a reader fetches from a bucket ahead of the one that it reads.
const PREFETCH_DEPTH: usize = 8;

/// Reads one micro-batch of each step: a pure function of the dataset, the configuration, the micro-batch
/// index and the step.
pub struct MicroBatchReader {
    dataset: Arc<Dataset>,
    features: Arc<Features>,
    seed: u64,
    sampler: RowSampler,
    prefetcher: RowGroupPrefetcher,
    /// The window whose shuffled rows `window_columns` holds.
    loaded_window: Option<Window>,
    window_columns: Columns,
    examples: Columns,
    encoder: BatchEncoder,
}

impl MicroBatchReader {
    pub fn new(
        dataset: Arc<Dataset>,
        features: Arc<Features>,
        config: &Config,
        micro_batch_index: u32,
    ) -> Self {
        Self {
            seed: config.train.seed,
            sampler: RowSampler::new(&dataset, config, micro_batch_index),
            prefetcher: RowGroupPrefetcher::default(),
            loaded_window: None,
            window_columns: Columns::new(),
            examples: vec![Column::default(); dataset.get_schema().count_columns()],
            encoder: BatchEncoder::new(&features),
            dataset,
            features,
        }
    }

    /// Estimates the bytes that a reader and two of its micro-batches of `example_count` examples take.
    pub fn estimate_memory(dataset: &Dataset, features: &Features, example_count: u64) -> u64 {
        let window_count = if dataset.location().is_in_bucket() { 1 + PREFETCH_DEPTH as u64 } else { 1 };
        let window_row_count =
            (window_count * dataset.manifest.row_group_size).min(dataset.get_row_count(DatasetSplit::Train));
        let entry_count = dataset.count_entries_per_row();
        let cells_per_row = dataset.get_schema().count_columns() as u64 + entry_count;
        let words_per_example =
            (2 * features.fields().len() + features.get_value_count()) as u64 + 2 * entry_count;
        // A word is 4 bytes. The hash table that de-duplicates ids takes up to 16 words per id.
        4 * ((window_row_count + example_count) * cells_per_row
            + example_count * (2 * words_per_example + 16 * (1 + entry_count)))
    }

    /// Overwrites `batch`, which may end up empty. `step` counts from 0 across epochs.
    pub fn read_batch(&mut self, step: u64, batch: &mut MicroBatch) -> Result<()> {
        let Range { start, end } = self.sampler.get_positions(step);
        let row_count = self.dataset.get_row_count(DatasetSplit::Train);
        ensure!(
            end <= row_count,
            ErrorKind::Usage.make_error(format!(
                "invalid micro-batch index: it maps to rows {start}..{end} of {row_count}"
            ))
        );
        self.examples.iter_mut().for_each(Column::clear);
        for (window, offsets) in self.sampler.list_windows(step) {
            if self.loaded_window != Some(window) {
                self.load_window(window)?;
            }
            self.append_examples(window, offsets);
        }
        self.encoder.encode_batch(&self.features, &self.examples, 0..self.examples[0].count_rows(), batch);
        self.features.normalize_weights(&mut batch.weights);
        Ok(())
    }

    /// Appends the rows at `offsets` in the loaded `window` to the examples, except the negatives that sampling
    /// drops.
    fn append_examples(&mut self, window: Window, offsets: Range<usize>) {
        let (columns, labels) =
            (self.examples.iter_mut().zip(&self.window_columns), &self.window_columns[0].cells);
        match self.sampler.sample_negatives(window, offsets.clone(), |offset| labels[offset] == 1) {
            Some(kept_offsets) => {
                columns.for_each(|(target, source)| target.append_rows(source, kept_offsets.iter().copied()))
            }
            None => columns.for_each(|(target, source)| target.append_row_range(source, offsets.clone())),
        }
    }

    fn load_window(&mut self, window: Window) -> Result<()> {
        self.loaded_window = None;
        let fetch = self.prefetcher.take_fetch(&self.dataset, (DatasetSplit::Train, window.row_group_index));
        let next_indices = self.sampler.iter_row_groups_after(window).take(PREFETCH_DEPTH);
        self.prefetcher
            .prefetch_row_groups(&self.dataset, next_indices.map(|index| (DatasetSplit::Train, index)));
        read_row_group(&self.dataset, &self.features, fetch, &mut self.window_columns)?;
        let (row_order, mut shuffled) = (self.sampler.shuffle_rows(window), Column::default());
        for column in &mut self.window_columns {
            shuffled.clear();
            shuffled.append_rows(column, row_order.iter().map(|&row| row as usize));
            std::mem::swap(column, &mut shuffled);
        }
        self.remap_rare_ids_to_oov(Seed::new(self.seed, Purpose::OovRow).fold_in(window.epoch));
        self.loaded_window = Some(window);
        Ok(())
    }

    /// Provides examples for the OOV row of each field in which every training value has a table row of its
    /// own.
    fn remap_rare_ids_to_oov(&mut self, seed: Seed) {
        for OovRule { first_id, column_index } in self.features.list_oov_rules().into_iter().flatten() {
            let seed = seed.fold_in(column_index.into());
            for stored_index in self.features.schema().list_vocabulary_columns(column_index as usize) {
                for id in &mut self.window_columns[stored_index].cells {
                    let is_remapped = (*id >= first_id)
                        & (seed.fold_in((*id).into()).sample_index(OOV_SAMPLE_DIVISOR) == 0);
                    *id = select_unpredictable(is_remapped, OOV_ID, *id);
                }
            }
        }
    }
}

/// One row group in stored order, for a device that assembles its own micro-batches.
pub struct DecodedRowGroup {
    pub row_count: usize,
    /// `[field_count + value_count + label_count + 1, row_count]`: each field's table ids, without any [`OovRule`] applied.
    /// Then, as the bits of `f32`, each transformed value, each label and the weight.
    pub words: Vec<u32>,
}

impl Dataset {
    /// Encodes one row group in stored order, which for validation and test rows is the input order.
    pub fn read_row_group_batches(
        &self,
        features: &Features,
        fetch: RowGroupFetch,
        max_example_count: usize,
    ) -> Result<Vec<MicroBatch>> {
        let mut columns = Columns::new();
        read_row_group(self, features, fetch, &mut columns)?;
        Ok(BatchEncoder::new(features).encode_batches(features, &columns, max_example_count))
    }

    /// Weights are 1 without a weight column. Those of the training split are normalised as in training.
    /// Fails for a dataset with lists.
    pub fn decode_row_group(&self, features: &Features, fetch: RowGroupFetch) -> Result<DecodedRowGroup> {
        ensure!(
            features.schema().iter_list_names().next().is_none(),
            ErrorKind::Usage.make_error("a dataset with lists has no fixed number of ids per row")
        );
        let ((split, _), mut columns) = (fetch.id, Columns::new());
        read_row_group(self, features, fetch, &mut columns)?;
        let mut columns = Vec::from_iter(columns.into_iter().map(|column| column.cells));
        let (schema, row_count) = (features.schema(), columns[0].len());
        let get_numbers = |numeric_index: usize| {
            cast_slice::<u32, f32>(&columns[schema.get_numeric_offset() + numeric_index])
        };

        let words_per_row = features.fields().len() + features.get_value_count() + schema.count_labels() + 1;
        let mut words = Vec::with_capacity(words_per_row * row_count);
        for field in features.fields() {
            match &field.kind {
                FieldKind::Category { .. } => {
                    words.extend_from_slice(&columns[schema.get_categorical_offset() + field.column_index])
                }
                FieldKind::Bucket { edges } => words.extend(
                    get_numbers(field.column_index).iter().map(|&number| find_bucket_id(edges, number)),
                ),
            }
        }
        let mut values = Vec::new();
        for transform in features.value_transforms() {
            transform.transform_column(get_numbers(transform.column_index), &mut values);
            words.extend_from_slice(cast_slice(&values));
        }
        for labels in &columns[..schema.count_labels()] {
            words.extend(labels.iter().map(|&label| decode_label(label).to_bits()));
        }
        if let Some(weight_index) = schema.get_weight_index() {
            if split == DatasetSplit::Train {
                features.normalize_weights(bytemuck::cast_slice_mut(&mut columns[weight_index]));
            }
            words.extend_from_slice(&columns[weight_index]);
        } else {
            words.resize(words.len() + row_count, 1f32.to_bits());
        }
        Ok(DecodedRowGroup { row_count, words })
    }
}

/// Reads a row group into `columns`, with its stored ids mapped to the table ids of `features`.
fn read_row_group(
    dataset: &Dataset,
    features: &Features,
    fetch: RowGroupFetch,
    columns: &mut Columns,
) -> Result<()> {
    let (actual, expected) = (dataset.get_fingerprint(), &features.dataset_fingerprint);
    ensure!(
        actual == expected,
        ErrorKind::Usage.make_error(format!(
            "{} is not the dataset that the run started with: \
             its fingerprint is {actual}, expected {expected}",
            dataset.location()
        ))
    );
    dataset.decode_stored_row_group(fetch, columns)?;
    features.map_to_table_ids(dataset, &mut columns[dataset.get_schema().get_categorical_offset()..])
}
