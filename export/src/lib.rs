//! A trained model as ONNX or safetensors. docs/export.md describes the files.
//!
//! ```
//! use ferrofm_config::{FeatureConfig, ModelConfig};
//! use ferrofm_datasets::{ConvertOptions, ConvertResources, Features, convert_dataset, generate_rows};
//! use ferrofm_export::{OnnxOptions, TrainedModel, write_onnx};
//! use ferrofm_models::Graph;
//! use ferrofm_storage::Location;
//!
//! # let directory = tempfile::tempdir()?;
//! # let directory = directory.path();
//! # generate_rows(200, 1, &mut std::fs::File::create(directory.join("rows.tsv"))?, |_| ())?;
//! # let options = ConvertOptions { inputs: vec![directory.join("rows.tsv").display().to_string()], ..Default::default() };
//! # let location = Location::from_path(directory.join("dataset"))?;
//! # let dataset = convert_dataset(&options, &location, &ConvertResources::default(), &())?;
//! // A model of `dataset`, with its initial weights.
//! let (config, features) = (&ModelConfig::default(), &Features::fit_to_dataset(&dataset, &FeatureConfig::default())?);
//! let graph = &Graph::new(config, &features.build_input_spec(config.get_table_dim()))?;
//! let dense = &graph.layout.create_initial_weights(0, &[0.25]);
//! let tables = graph.input_spec.tables.iter().map(|table| vec![0; 4 * table.row_count as usize * table.get_row_width()]);
//! let (tables, vocabularies) = (Vec::from_iter(tables), &location.join("vocabularies"));
//! let tables = &Vec::from_iter(tables.iter().map(|table| vec![&table[..]]));
//! let model = TrainedModel { config, graph, features, dense, tables, vocabularies, sha256: "" };
//!
//! write_onnx(&model, &OnnxOptions::default(), directory, "model.onnx")?;
//! assert!(directory.join("model.onnx").metadata()?.len() > 4 * dense.len() as u64);
//! # anyhow::Ok(())
//! ```
#![forbid(unsafe_code)]

mod model;
mod onnx;
mod safetensors;

pub use model::TrainedModel;
pub use onnx::{OnnxOptions, get_external_data_name, write_onnx};
pub use safetensors::{SAFETENSORS_FILES, write_safetensors};
