//! Converts raw click logs to a Parquet dataset, and reads that as seeded micro-batches.
//!
//! Rows flow one way: [`convert_dataset`] parses raw files and writes a [`Dataset`], [`Features`] are fitted to its
//! training rows, and a [`MicroBatchReader`] encodes the rows as [`MicroBatch`](ferrofm_core::MicroBatch)es.
//! [`score_inputs`] encodes raw files directly, for a trained model. A GPU keeps each [`DecodedRowGroup`] on the
//! device instead, and gathers the rows that a [`RowSampler`] chooses.
//!
//! ```
//! use ferrofm_config::FeatureConfig;
//! use ferrofm_datasets::{ConvertOptions, ConvertResources, DatasetSplit, FIRST_ID, Features, convert_dataset};
//! use ferrofm_storage::Location;
//!
//! let directory = tempfile::tempdir()?;
//! let input = directory.path().join("clicks.csv");
//! std::fs::write(&input, "click,site,price\n1,news,0.5\n0,shop,2.5\n0,news,1.5\n")?;
//! let options = ConvertOptions { inputs: vec![input.display().to_string()], ..Default::default() };
//! let output = Location::from_path(directory.path().join("dataset"))?;
//! let dataset = convert_dataset(&options, &output, &ConvertResources::default(), &())?;
//!
//! let features = Features::fit_to_dataset(&dataset, &FeatureConfig::default())?;
//! let fetch = dataset.fetch_row_group(DatasetSplit::Train, 0);
//! let mut batch = dataset.read_row_group_batches(&features, fetch, 128)?.remove(0);
//! // The three examples look up two distinct sites.
//! batch.ids.sort_unstable();
//! assert_eq!((batch.example_count, batch.ids), (3, vec![FIRST_ID, FIRST_ID + 1]));
//! # anyhow::Ok(())
//! ```
#![forbid(unsafe_code)]

mod batch;
mod convert;
mod dataset;
mod decoder_panic;
mod dictionary;
mod dictionary_encoder;
mod features;
mod fetch;
mod format;
mod input;
mod parallel;
mod partitioned_values;
mod permutation;
mod reader;
mod sampler;
mod score;
mod spill_file;
mod synth;
mod vocabulary_index;

pub use convert::options::{
    ColumnRoles, ConvertOptions, ConvertProgress, ConvertResources, ConvertStage, SplitStrategy,
};
pub use convert::output_directory::list_dataset_files;
pub use convert::parse::roles::AmbiguousColumnsError;
pub use convert::{OutputExistsError, convert_dataset};
pub use dataset::Dataset;
pub use decoder_panic::is_panic_caught;
pub use features::Features;
pub use features::embedding_file::EmbeddingFile;
pub use features::field::{Field, FieldKind, OOV_SAMPLE_DIVISOR, OovRule};
pub use features::merge::TableSource;
pub use features::numeric::{NumericFunction, NumericTransform};
pub use fetch::{RowGroupFetch, RowGroupId, RowGroupPrefetcher};
pub use format::input_format::InputFormat;
pub use format::schema::{
    DatasetSplit, DateFormat, FIRST_ID, HistoryColumn, LogicalType, MISSING_ID, OOV_ID, Schema, TimeColumn,
    TimePart, VectorColumn,
};
pub use format::statistics::{CategoryStatistics, ListStatistics, NumberStatistics};
pub use input::listing::expand_inputs;
pub use input::names::ColumnNames;
pub use input::stream::read_text;
pub use reader::{DecodedRowGroup, MicroBatchReader};
pub use sampler::{RowSampler, count_steps_per_epoch};
pub use score::{KeptColumn, ScoreBlock, ScoreOptions, ScoredRows, score_inputs};
pub use synth::generate_rows;
