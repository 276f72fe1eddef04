//! Writes each workload's weights, micro-batch, logits and gradients on every device to a directory, as safetensors,
//! for checks/pytorch_parity.py.

#[path = "../tests/engine/case.rs"]
mod case;

use std::path::PathBuf;

use anyhow::{Context, Result};
use bytemuck::cast_slice;
use case::{Case, StepResult, Workload, create_log_spec, list_workloads};
use ferrofm_config::{ModelConfig, ModelKind};
use ferrofm_engine::{Device, Workspace};
use ferrofm_models::Graph;
use safetensors::tensor::{Dtype, TensorView};

const EXAMPLE_COUNT: usize = 50;
const TABLE_ROW_COUNT: u32 = 20;

fn list_cases() -> Result<Vec<(String, Case)>> {
    let mut cases = Vec::new();
    for Workload { name, field_count, value_count, config, .. } in list_workloads() {
        cases.push((
            name.into(),
            Case::new(&config, field_count, value_count, EXAMPLE_COUNT, TABLE_ROW_COUNT),
        ));
    }
    for kind in [ModelKind::Deepfm, ModelKind::Din, ModelKind::Mmoe] {
        let config =
            ModelConfig { kind, embedding_dim: 16, mlp_sizes: vec![128, 64], ..ModelConfig::default() };
        let graph = Graph::new(&config, &create_log_spec(&config, TABLE_ROW_COUNT, 3))?;
        let name = format!("{} with lists and three labels", kind.as_str());
        cases.push((name, Case::from_graph(&config, graph, EXAMPLE_COUNT)));
    }
    Ok(cases)
}

/// For field `K`: `inverse_indices/K`, and for a list `list_offsets/K`. `history_fields` has the field index of each
/// history that has a scorer, and then that of its candidate.
fn list_integer_tensors(case: &Case) -> Vec<(String, Vec<u32>)> {
    let scorers = case.graph.history_scorers.iter();
    let history_fields =
        scorers.flat_map(|scorer| [scorer.field_index as u32, scorer.candidate_field_index as u32]);
    let mut tensors = vec![("history_fields".into(), history_fields.collect())];
    for (field_index, field) in case.batch.fields.iter().enumerate() {
        tensors.push((format!("inverse_indices/{field_index}"), field.inverse_indices.clone()));
        tensors.push((format!("list_offsets/{field_index}"), field.list_offsets.clone()));
    }
    tensors
}

fn main() -> Result<()> {
    let directory = PathBuf::from(std::env::args_os().nth(1).context("usage: gradients DIRECTORY")?);
    for (name, case) in list_cases()? {
        let (spec, integer_tensors) = (&case.graph.input_spec, list_integer_tensors(&case));
        let table_shape = vec![case.batch.ids.len(), case.graph.get_row_width()];
        for device in Device::list_available()? {
            let (model, mut result) = (case.create_model(device), StepResult::default());
            case.compute_gradients(&model, &mut Workspace::default(), &mut result);
            let logits = case.compute_logits(&model, &mut Workspace::default());
            let mut float_tensors: Vec<(String, Vec<usize>, &[f32])> = vec![
                ("values".into(), vec![EXAMPLE_COUNT, spec.count_values()], &case.batch.values),
                ("labels".into(), vec![spec.labels.len(), EXAMPLE_COUNT], &case.batch.labels),
                ("sample_weights".into(), vec![EXAMPLE_COUNT], &case.batch.weights),
                ("logit_offset".into(), vec![], std::slice::from_ref(&case.options.logit_offset)),
                ("logits".into(), vec![spec.labels.len(), EXAMPLE_COUNT], &logits),
                ("weight/table".into(), table_shape.clone(), &case.rows),
                ("gradient/table".into(), table_shape.clone(), &result.row_gradients),
            ];
            for (prefix, dense) in [("weight", &case.dense), ("gradient", &result.dense_gradients)] {
                for parameter in &case.graph.layout.parameters {
                    float_tensors.push((
                        format!("{prefix}/{}", parameter.name),
                        parameter.shape.clone(),
                        &dense[parameter.range.clone()],
                    ));
                }
            }
            let mut tensors = Vec::new();
            for (name, data) in &integer_tensors {
                tensors
                    .push((name.clone(), TensorView::new(Dtype::I32, vec![data.len()], cast_slice(data))?));
            }
            for (name, shape, data) in float_tensors {
                tensors.push((name, TensorView::new(Dtype::F32, shape, cast_slice(data))?));
            }
            safetensors::serialize_to_file(
                tensors,
                None,
                &directory.join(format!("{name} on {device}.safetensors")),
            )?;
        }
    }
    Ok(())
}
