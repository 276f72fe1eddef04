//! Tests the crate through its public interface, from raw files to micro-batches.

mod batches;
mod conversion;
mod decoded_rows;
mod error_kinds;
mod input_formats;
mod input_options;
mod invalid_input;
mod labels;
mod lists;
mod multiple_files;
mod properties;
mod record_formats;
mod roles;
mod scoring;
mod times;
mod vectors;
mod warm_start;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use ferrofm_config::FeatureConfig;
use ferrofm_core::MicroBatch;
use ferrofm_core::error::format_error_chain;
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_datasets::*;
use ferrofm_storage::Location;

/// A temporary directory for a test's inputs and datasets.
struct TestDirectory {
    root: tempfile::TempDir,
    output_count: AtomicU32,
}

impl TestDirectory {
    fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), output_count: AtomicU32::new(0) }
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.get_path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    /// A new location that does not exist yet.
    fn allocate_location(&self) -> Location {
        Location::from_path(
            self.get_path(&format!("out{}", self.output_count.fetch_add(1, Ordering::Relaxed))),
        )
        .unwrap()
    }

    fn convert_inputs(&self, options: &ConvertOptions) -> Result<Dataset> {
        convert_dataset(options, &self.allocate_location(), &ConvertResources::default(), &())
    }

    /// Converts one file that has this `content`, with the default options as `adjust_options` changes them.
    fn convert_content(
        &self,
        content: impl AsRef<[u8]>,
        adjust_options: impl FnOnce(&mut ConvertOptions),
    ) -> Result<Dataset> {
        let mut options = build_options(&[self.write_file("input", content)]);
        adjust_options(&mut options);
        self.convert_inputs(&options)
    }

    /// Converts all the rows for training.
    fn convert_unsplit(&self, content: impl AsRef<[u8]>) -> Dataset {
        self.convert_content(content, |options| options.split = Some(SplitStrategy::None)).unwrap()
    }

    fn get_conversion_error(
        &self,
        content: impl AsRef<[u8]>,
        adjust_options: impl FnOnce(&mut ConvertOptions),
    ) -> String {
        get_error_message(self.convert_content(content, adjust_options))
    }
}

fn build_options(inputs: &[String]) -> ConvertOptions {
    ConvertOptions { inputs: inputs.to_vec(), ..ConvertOptions::default() }
}

fn get_error_message<T>(result: Result<T>) -> String {
    format_error_chain(&result.err().expect("an error"))
}

#[track_caller]
fn assert_contains(message: &str, fragments: &[&str]) {
    fragments
        .iter()
        .for_each(|fragment| assert!(message.contains(fragment), "`{fragment}` is not in: {message}"));
}

fn split_names(text: &str) -> Vec<String> {
    text.split(',').filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

/// Generated rows in Kaggle's layout.
fn generate_criteo_rows(row_count: u64) -> String {
    let mut text = Vec::new();
    generate_rows(row_count, 1, &mut text, drop).unwrap();
    String::from_utf8(text).unwrap()
}

fn format_criteo_header(delimiter: &str) -> String {
    let features = (1..=13).map(|n| format!("I{n}")).chain((1..=26).map(|n| format!("C{n}")));
    ["label".to_owned()].into_iter().chain(features).collect::<Vec<_>>().join(delimiter) + "\n"
}

fn compress_gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut compressed = Vec::new();
    let mut encoder = flate2::read::GzEncoder::new(content.as_ref(), flate2::Compression::fast());
    std::io::copy(&mut encoder, &mut compressed).unwrap();
    compressed
}

fn fit_features(dataset: &Dataset) -> Features {
    Features::fit_to_dataset(dataset, &FeatureConfig::default()).unwrap()
}

/// The first categorical column's values, in id order.
fn read_first_vocabulary(dataset: &Dataset) -> Vec<String> {
    read_kept_values(&fit_features(dataset), &dataset.location().join("vocabularies"))
}

/// The values that have a table row in the first field.
fn read_kept_values(features: &Features, vocabularies: &Location) -> Vec<String> {
    let mut values = Vec::new();
    let record_value = |value: &str, _| {
        values.push(value.to_owned());
        Ok(())
    };
    features.visit_vocabulary(vocabularies, 0, record_value).unwrap();
    values
}

#[derive(Clone, Debug, PartialEq)]
struct Example {
    label: f32,
    weight: Option<f32>,
    ids: Vec<u32>,
    values: Vec<f32>,
}

/// Unpacks micro-batches, and asserts the invariants of [`MicroBatch`].
fn unpack_examples(batches: &[MicroBatch]) -> Vec<Example> {
    let mut examples = Vec::new();
    for batch in batches {
        let (field_count, value_count) =
            (batch.table_offsets.len() - 1, batch.values.len() / batch.example_count.max(1));
        let mut distinct_ids = vec![Vec::new(); field_count];
        for row in 0..batch.example_count {
            let inverse_indices =
                Vec::from_iter(batch.fields[..field_count].iter().map(|field| field.inverse_indices[row]));
            let ids: Vec<_> =
                inverse_indices.iter().map(|&inverse_index| batch.ids[inverse_index as usize]).collect();
            for (field_index, &inverse_index) in inverse_indices.iter().enumerate() {
                assert!(
                    (batch.table_offsets[field_index]..batch.table_offsets[field_index + 1])
                        .contains(&inverse_index)
                );
                if !distinct_ids[field_index].contains(&ids[field_index]) {
                    distinct_ids[field_index].push(ids[field_index]);
                }
            }
            let (weight, values) =
                (batch.weights.get(row).copied(), batch.values[row * value_count..][..value_count].to_vec());
            examples.push(Example { label: batch.labels[row], weight, ids, values });
        }
        assert_eq!(distinct_ids.concat(), batch.ids);
        assert!(batch.values.iter().all(|value| value.is_finite()));
    }
    examples
}

fn read_batches(dataset: &Dataset, features: &Features, split: DatasetSplit) -> Vec<MicroBatch> {
    let row_groups = (0..dataset.get_row_group_count(split)).map(|row_group_index| {
        dataset
            .read_row_group_batches(features, dataset.fetch_row_group(split, row_group_index), 100)
            .unwrap()
    });
    row_groups.flatten().collect()
}

fn read_examples(dataset: &Dataset, features: &Features, split: DatasetSplit) -> Vec<Example> {
    unpack_examples(&read_batches(dataset, features, split))
}

/// Encodes a raw file for a model of `dataset`, in micro-batches of the size that [`read_batches`] gives.
fn score_batches(dataset: &Dataset, input: String, requires_labels: bool) -> Result<Vec<MicroBatch>> {
    let options = ScoreOptions {
        requires_labels,
        kept_columns: Vec::new(),
        max_bad_row_share: None,
        max_example_count: 100,
    };
    let (vocabularies, mut batches) = (dataset.location().join("vocabularies"), Vec::new());
    score_inputs(&[input], &fit_features(dataset), &vocabularies, &options, Ok, |block| {
        batches.extend(block.batches);
        Ok(())
    })?;
    Ok(batches)
}

/// A reproducible number in `0..count`.
fn sample_index(row: u64, column: u64, count: u64) -> u64 {
    Seed::new(row, Purpose::Tests).fold_in(column).sample_index(count)
}

/// A CSV file with these `header` names, whose `row_count` rows `list_cells` gives.
fn format_csv(header: &str, row_count: u64, list_cells: impl Fn(u64) -> Vec<String>) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header.split(',')).unwrap();
    (0..row_count).for_each(|row| writer.write_record(list_cells(row)).unwrap());
    writer.into_inner().unwrap()
}

/// A CSV file with a label, and a column `x` whose cells `format_cell` gives.
fn format_column(row_count: u64, format_cell: impl Fn(u64) -> String) -> Vec<u8> {
    format_csv("label,x", row_count, |row| vec![sample_index(row, 99, 2).to_string(), format_cell(row)])
}

/// The file of [`format_column`] as Parquet, in which `x` is `array`.
fn encode_parquet_column(array: impl arrow_array::Array + 'static) -> Vec<u8> {
    let labels = (0..array.len() as u64).map(|row| sample_index(row, 99, 2));
    let labels = arrow_array::UInt64Array::from_iter_values(labels);
    input_formats::encode_parquet(vec![("label".into(), Arc::new(labels)), ("x".into(), Arc::new(array))])
}

/// Rows `0..row_count` whose weight is their number plus one, so that an example identifies its row.
fn generate_numbered_rows(row_count: u64, is_positive: impl Fn(u64) -> bool) -> String {
    let format_row = |row: u64| format!("{},{},k{}\n", u8::from(is_positive(row)), row + 1, row * 7919 % 13);
    "label,w,key\n".to_owned() + &(0..row_count).map(format_row).collect::<String>()
}

fn get_row_numbers(examples: &[Example]) -> Vec<u64> {
    examples.iter().map(|example| example.weight.unwrap() as u64 - 1).collect()
}

fn convert_numbered_rows(directory: &TestDirectory, text: &str, split: &str) -> Dataset {
    let adjust_options = |options: &mut ConvertOptions| {
        options.split = Some(split.parse().unwrap());
        options.roles.weight = Some("w".into());
    };
    directory.convert_content(text, adjust_options).unwrap()
}
