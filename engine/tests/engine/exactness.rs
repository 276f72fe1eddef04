//! Logits against the reference models, and gradients against their finite differences.

use std::iter::zip;

use ferrofm_config::{Activation, FirstOrder, Head, ModelConfig, ModelKind, ValueConsumer};
use ferrofm_core::FieldLookup;
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_models::{Graph, ParameterKind};

use crate::case::create_log_spec;
use crate::reference::{ReferenceModel, compute_dot, compute_loss};
use crate::{Case, DEVICES, create_tiny_config, predict_logits, run_step};

const DIFFERENCE_STEP: f64 = 1e-6;

fn concat_as_f64(dense: &[f32], rows: &[f32]) -> Vec<f64> {
    dense.iter().chain(rows).map(|&value| value.into()).collect()
}

/// Within 2e-5 of the largest expected value, plus 1e-6 for terms that cancel.
fn assert_close(description: &str, actual: &[f32], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len(), "{description}");
    let tolerance = 1e-6 + 2e-5 * expected.iter().fold(0.0, |max, value| value.abs().max(max));
    for (index, (&actual, expected)) in zip(actual, expected).enumerate() {
        assert!(
            (f64::from(actual) - expected).abs() <= tolerance,
            "{description}[{index}] is {actual}, expected {expected}"
        );
    }
}

/// An engine reports the loss of the main label alone.
fn assert_results(case: &Case, logits: &[f64], training_logits: &[f64], gradients: &[f64]) {
    let loss = compute_loss(case, &training_logits[..case.batch.example_count]);
    let (dense_gradients, row_gradients) = gradients.split_at(case.dense.len());
    for &device in &*DEVICES {
        let shape = (case.batch.fields.len(), case.graph.input_spec.count_values(), logits.len());
        let describe_check = |name: &str| format!("{device}, {shape:?}, {:?}: {name}", case.config);
        assert_close(&describe_check("logits"), &predict_logits(case, device), logits);
        let mut result = run_step(case, device);
        assert_close(&describe_check("loss"), &[result.loss as f32], &[loss]);
        assert_close(&describe_check("rows"), &result.row_gradients, row_gradients);
        for parameter in &case.graph.layout.parameters {
            let actual = &mut result.dense_gradients[parameter.range.clone()];
            assert_close(&describe_check(&parameter.name), actual, &dense_gradients[parameter.range.clone()]);
            actual.fill(0.0);
        }
        assert!(
            result.dense_gradients.iter().all(|&padding| padding == 0.0),
            "{}",
            describe_check("padding")
        );
    }
}

/// Checks every device against `compute_logits`, and against its finite difference for every parameter.
pub fn assert_matches_function(case: &Case, compute_logits: impl Fn(&mut ReferenceModel) -> Vec<f64>) {
    let mut parameters = concat_as_f64(&case.dense, &case.rows);
    let compute_difference = |index: usize| {
        let original = parameters[index];
        let [above, below] = [DIFFERENCE_STEP, -DIFFERENCE_STEP].map(|step| {
            parameters[index] = original + step;
            compute_loss(case, &compute_logits(&mut ReferenceModel::new(case, &parameters, true)))
        });
        parameters[index] = original;
        (above - below) / (2.0 * DIFFERENCE_STEP)
    };
    let mut gradients = Vec::from_iter((0..case.dense.len() + case.rows.len()).map(compute_difference));

    let mut reference = ReferenceModel::new(case, &parameters, true);
    let training_logits = compute_logits(&mut reference);
    for (name, values) in reference.statistics {
        let parameter = case.graph.layout.find_parameter(&name).unwrap();
        assert_eq!(parameter.kind, ParameterKind::Statistic);
        zip(parameter.range.clone(), values)
            .for_each(|(index, value)| gradients[index] = value * case.batch.example_count as f64);
    }
    assert_results(
        case,
        &compute_logits(&mut ReferenceModel::new(case, &parameters, false)),
        &training_logits,
        &gradients,
    );
}

fn assert_matches_reference(
    config: &ModelConfig,
    field_count: usize,
    value_count: usize,
    example_count: usize,
) {
    assert_matches_function(&Case::new(config, field_count, value_count, example_count, 3), |model| {
        model.compute_logits()
    });
}

#[test]
fn every_model_matches_its_reference() {
    for &kind in ModelKind::ALL {
        for (field_count, value_count, example_count) in [(4, 2, 9), (1, 0, 1), (0, 3, 17)] {
            assert_matches_reference(&create_tiny_config(kind), field_count, value_count, example_count);
        }
    }
}

fn create_log_case(config: &ModelConfig, label_count: usize, example_count: usize) -> Case {
    Case::from_graph(
        config,
        Graph::new(config, &create_log_spec(config, 4, label_count)).unwrap(),
        example_count,
    )
}

#[test]
fn every_model_reads_lists_histories_and_vectors_for_several_labels() {
    for &kind in ModelKind::ALL {
        let case = create_log_case(&create_tiny_config(kind), 3, 11);
        assert!(case.batch.fields[2].iter_list_ranges().any(|range| range.is_empty()), "no history is empty");
        assert!(case.batch.labels[..11].iter().any(|label| label.is_nan()), "no main label is missing");
        assert_matches_function(&case, |model| model.compute_logits());
    }
}

#[test]
fn options_match_their_reference_with_several_labels() {
    let [deepfm, mmoe] = [ModelKind::Deepfm, ModelKind::Mmoe].map(create_tiny_config);
    for config in [
        ModelConfig { head: Head::Concat, first_order: FirstOrder::Embeddings, ..deepfm },
        ModelConfig { mlp_sizes: vec![3], ..mmoe.clone() },
        ModelConfig { mlp_sizes: vec![3, 4, 2], dropout_rates: vec![0.3], batch_norm: true, ..mmoe },
    ] {
        assert_matches_function(&create_log_case(&config, 2, 18), |model| model.compute_logits());
    }
}

#[test]
fn attention_matches_its_reference_when_every_history_is_empty() {
    let mut case = create_log_case(&create_tiny_config(ModelKind::Din), 1, 3);
    case.batch.fields[2] = FieldLookup { inverse_indices: Vec::new(), list_offsets: vec![0; 4] };
    assert_matches_function(&case, |model| model.compute_logits());
}

#[test]
fn folded_cin_matches_its_reference_at_depths_1_to_4() {
    for depth in 1..=4 {
        for cin_activation in [Activation::None, Activation::Relu] {
            // An odd and an even number of fields pair up differently. With 40, only the top layer is folded.
            for (cin_split_half, field_count) in [(false, 3), (false, 4), (true, 3), (false, 40), (true, 40)]
            {
                let (cin_sizes, base) =
                    ([4, 6, 2, 3][..depth].to_vec(), create_tiny_config(ModelKind::Xdeepfm));
                let config =
                    ModelConfig { mlp_sizes: vec![1], cin_sizes, cin_activation, cin_split_half, ..base };
                assert_matches_reference(&config, field_count, 1, 5);
            }
        }
    }
}

#[test]
fn every_option_matches_its_reference() {
    let option_setters: [fn(&mut ModelConfig); 8] = [
        |config| config.batch_norm = true,
        |config| config.dropout_rates = vec![0.3],
        |config| (config.dropout_rates, config.batch_norm) = (vec![0.0, 0.5], true),
        |config| config.head = Head::Concat,
        |config| config.first_order = FirstOrder::Embeddings,
        |config| config.value_consumers = vec![ValueConsumer::Linear],
        |config| config.value_consumers = vec![ValueConsumer::Projection],
        |config| config.value_consumers = vec![ValueConsumer::Mlp, ValueConsumer::Projection],
    ];
    for set_option in option_setters {
        for kind in [ModelKind::Deepfm, ModelKind::Pnn, ModelKind::DcnV2] {
            let mut config = create_tiny_config(kind);
            set_option(&mut config);
            assert_matches_reference(&config, 3, 2, 18);
            assert_matches_reference(&config, 3, 2, 1);
        }
    }
}

/// These shapes span several tiles, blocks and chains of the kernels, each with a partial one at the end. They are too
/// large for a finite difference per parameter, so the devices must agree, and match one along a random direction.
#[test]
fn devices_agree_on_large_and_odd_shapes() {
    let create_config = |kind| ModelConfig {
        embedding_dim: 17,
        mlp_sizes: vec![67, 33],
        cin_sizes: vec![9, 14, 5],
        dropout_rates: vec![0.2],
        ..create_tiny_config(kind)
    };
    let cases = [
        Case::new(&create_config(ModelKind::Deepfm), 19, 5, 301, 4),
        Case::new(&create_config(ModelKind::Xdeepfm), 19, 5, 150, 40),
        Case::new(
            &ModelConfig { cin_sizes: vec![9, 14, 5, 3], ..create_config(ModelKind::Xdeepfm) },
            22,
            0,
            300,
            40,
        ),
        Case::new(&ModelConfig { batch_norm: true, ..create_config(ModelKind::DcnV2) }, 7, 3, 290, 9),
        Case::new(&create_config(ModelKind::Autoint), 13, 2, 200, 6),
        Case::new(&create_tiny_config(ModelKind::Pnn), 200, 1, 20, 2),
        create_log_case(&ModelConfig { embedding_dim: 37, ..create_config(ModelKind::Din) }, 2, 150),
        create_log_case(&create_config(ModelKind::Mmoe), 3, 150),
    ];
    for case in &cases {
        let parameters = concat_as_f64(&case.dense, &case.rows);
        let compute_training_loss = |parameters: &[f64]| {
            compute_loss(case, &ReferenceModel::new(case, parameters, true).compute_logits())
        };
        let result = run_step(case, DEVICES[DEVICES.len() - 1]);
        let gradients = concat_as_f64(&result.dense_gradients, &result.row_gradients);
        let logits = ReferenceModel::new(case, &parameters, false).compute_logits();
        assert_results(
            case,
            &logits,
            &ReferenceModel::new(case, &parameters, true).compute_logits(),
            &gradients,
        );

        let seed = Seed::new(1, Purpose::Tests);
        let mut direction = Vec::from_iter(
            (0..parameters.len() as u64).map(|index| f64::from(seed.fold_in(index).sample_uniform(0.01))),
        );
        let statistics = case
            .graph
            .layout
            .parameters
            .iter()
            .filter(|parameter| parameter.kind == ParameterKind::Statistic);
        statistics.for_each(|parameter| direction[parameter.range.clone()].fill(0.0));
        let [above, below] = [DIFFERENCE_STEP, -DIFFERENCE_STEP].map(|step| {
            compute_training_loss(&Vec::from_iter(
                zip(&parameters, &direction).map(|(value, change)| value + step * change),
            ))
        });
        let (actual, expected) =
            (compute_dot(&gradients, &direction), (above - below) / (2.0 * DIFFERENCE_STEP));
        let tolerance = 2e-5 * 0.01 * compute_dot(&gradients, &gradients).sqrt();
        assert!((actual - expected).abs() < tolerance, "{:?}: {actual}, expected {expected}", case.config);
    }
}
