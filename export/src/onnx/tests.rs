//! The structure of the files. checks/onnx_parity.py checks their results with the programs that read them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use ferrofm_config::{FeatureConfig, ModelConfig, ModelKind};
use ferrofm_datasets::{
    ColumnRoles, ConvertOptions, ConvertResources, Features, SplitStrategy, convert_dataset,
};
use ferrofm_models::Graph;
use ferrofm_storage::Location;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use prost::Message;
use safetensors::SafeTensors;

use super::proto::{GraphProto, ModelProto};
use super::{OnnxOptions, write_onnx};
use crate::{TrainedModel, write_safetensors};

/// Calls `check_model` with a model whose columns have names that the graph could use for something else, and with an
/// empty directory.
fn with_model(kind: ModelKind, check_model: impl FnOnce(&TrainedModel, &Path)) {
    let directory = tempfile::tempdir().unwrap();
    let input = directory.path().join("rows.csv");
    let rows =
        (0..60).map(|index| format!("{},{}.5,a{},b{}\n", index / 7 % 2, index % 9, index % 3, index % 2));
    fs::write(&input, "label,probability,/table.0,city\n".to_owned() + &String::from_iter(rows)).unwrap();
    let roles = ColumnRoles { numeric: vec!["probability".into()], ..Default::default() };
    let options = ConvertOptions {
        inputs: vec![input.display().to_string()],
        split: Some(SplitStrategy::None),
        roles,
        ..Default::default()
    };
    let location = Location::from_path(directory.path().join("dataset")).unwrap();
    let dataset = convert_dataset(&options, &location, &ConvertResources::default(), &()).unwrap();

    let config =
        &ModelConfig { kind, embedding_dim: 2, mlp_sizes: vec![3], batch_norm: true, ..Default::default() };
    let features = &Features::fit_to_dataset(&dataset, &FeatureConfig::default()).unwrap();
    let graph = &Graph::new(config, &features.build_input_spec(config.get_table_dim())).unwrap();
    let tables = graph.input_spec.tables.iter().map(|table| {
        let values = (0..table.row_count as usize * table.get_row_width()).map(|index| index as f32);
        Vec::from_iter(values.flat_map(f32::to_le_bytes))
    });
    let (dense, tables) = (&graph.layout.create_initial_weights(1, &[0.5]), Vec::from_iter(tables));
    let tables = &Vec::from_iter(tables.iter().map(|table| table.chunks(24).collect()));
    let model = TrainedModel {
        config,
        graph,
        features,
        dense,
        tables,
        vocabularies: &location.join("vocabularies"),
        sha256: "hash",
    };
    check_model(&model, tempfile::tempdir().unwrap().path());
}

fn export_onnx(model: &TrainedModel, options: OnnxOptions, directory: &Path) -> GraphProto {
    write_onnx(model, &options, directory, "model.onnx").unwrap();
    let content = fs::read(directory.join("model.onnx")).unwrap();
    let decoded = ModelProto::decode(&content[..]).unwrap();
    assert!(decoded.encode_to_vec() == content, "the streamed encoding differs from prost's");
    decoded.graph.unwrap()
}

#[test]
fn every_model_defines_each_onnx_name_once_and_before_its_use() {
    for &kind in ModelKind::ALL {
        with_model(kind, |model, directory| {
            let graph = export_onnx(model, OnnxOptions::default(), directory);
            let input_names = Vec::from_iter(graph.input.iter().map(|input| input.name.as_str()));
            assert_eq!(input_names, ["probability_", "/table.0", "city"]);
            let mut defined_names = BTreeSet::from_iter(input_names);
            assert!(graph.initializer.iter().all(|tensor| defined_names.insert(&tensor.name)), "{kind:?}");
            for node in &graph.node {
                assert!(
                    node.input.iter().all(|name| defined_names.contains(name.as_str())),
                    "{kind:?}: {node:?}"
                );
                assert!(defined_names.insert(&node.output), "{kind:?}: {node:?}");
            }
            assert_eq!(graph.node.last().unwrap().output, "probability");
        });
    }
}

#[test]
fn external_data_holds_the_same_weights_at_aligned_offsets() {
    with_model(ModelKind::Xdeepfm, |model, directory| {
        let internal = export_onnx(model, OnnxOptions::default(), directory).initializer;
        assert!(!directory.join("model.onnx.data").exists());
        let external =
            export_onnx(model, OnnxOptions { has_external_data: true, takes_ids: false }, directory)
                .initializer;
        let data = fs::read(directory.join("model.onnx.data")).unwrap();
        let weights = Vec::from_iter(external.iter().zip(&internal).filter(|(tensor, _)| tensor.is_external));
        assert_eq!(weights.len(), model.graph.layout.parameters.len() + model.tables.len());
        for (tensor, expected) in weights {
            let [offset, len] =
                [1, 2].map(|index| tensor.external_data[index].value.parse::<usize>().unwrap());
            assert_eq!(
                (offset % 65_536, &data[offset..offset + len]),
                (0, &expected.raw_data[..]),
                "{}",
                tensor.name
            );
        }
    });
}

#[test]
fn safetensors_export_has_every_parameter_and_vocabulary_entry() {
    with_model(ModelKind::Deepfm, |model, directory| {
        write_safetensors(model, directory).unwrap();
        let bytes = fs::read(directory.join("model.safetensors")).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(tensors.len(), model.graph.layout.parameters.len() + 2);
        for parameter in &model.graph.layout.parameters {
            let tensor = tensors.tensor(&parameter.name).unwrap();
            assert_eq!(
                (tensor.shape(), tensor.data()),
                (&parameter.shape[..], bytemuck::cast_slice(&model.dense[parameter.range.clone()]))
            );
        }
        assert!(safetensors::serialize(tensors.tensors(), None).unwrap() == bytes);
        assert_eq!(tensors.tensor("table.0").unwrap().data(), model.tables[0].concat());
        // Three categories, and the rows for missing and out-of-vocabulary values.
        assert_eq!(tensors.tensor("table.0").unwrap().shape(), [5, 3]);

        let reader = ParquetRecordBatchReader::try_new(
            fs::File::open(directory.join("vocabularies.parquet")).unwrap(),
            100,
        );
        assert_eq!(reader.unwrap().map(|batch| batch.unwrap().num_rows()).sum::<usize>(), 3 + 2);
    });
}
