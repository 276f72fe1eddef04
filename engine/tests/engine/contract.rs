//! What the trainer relies on besides the right numbers.

use ferrofm_config::{ModelConfig, ModelKind, Precision, ValueConsumer};
use ferrofm_core::error::ErrorKind;
use ferrofm_core::{InputSpec, JobResources, Watchdog};
use ferrofm_engine::{Device, DeviceChoice, Gradients, Model, Workspace};
use ferrofm_models::graph::{LinearInput, Node, Op};
use ferrofm_models::{Graph, ParameterKind};

use crate::case::create_log_spec;
use crate::{Case, DEVICES, StepResult, create_tiny_config, predict_logits, run_step};

fn to_bits(result: &StepResult) -> (u64, Vec<u32>) {
    (
        result.loss.to_bits(),
        result.dense_gradients.iter().chain(&result.row_gradients).map(|value| value.to_bits()).collect(),
    )
}

fn create_cases() -> impl Iterator<Item = Case> {
    ModelKind::ALL.iter().zip([false, true].into_iter().cycle()).map(|(&kind, batch_norm)| {
        let config = ModelConfig {
            embedding_dim: 9,
            mlp_sizes: vec![70, 21],
            dropout_rates: vec![0.1],
            batch_norm,
            ..create_tiny_config(kind)
        };
        create_case(&config, 203, 11)
    })
}

fn create_case(config: &ModelConfig, example_count: usize, row_count: u32) -> Case {
    let spec = match config.kind {
        ModelKind::Din | ModelKind::Mmoe => create_log_spec(config, row_count, 3),
        _ => InputSpec::from_shape(&[row_count; 31], config.get_table_dim(), 3),
    };
    Case::from_graph(config, Graph::new(config, &spec).unwrap(), example_count)
}

#[test]
fn bits_do_not_depend_on_thread_address_or_earlier_calls() {
    for case in create_cases() {
        let mut nan_case = create_case(&case.config, 333, 20);
        nan_case.rows.fill(f32::NAN);
        for &device in &*DEVICES {
            let (expected, model) = (to_bits(&run_step(&case, device)), case.create_model(device));
            let run_misaligned_step = |offset: usize| {
                let mut workspace = Workspace::default();
                nan_case.compute_gradients(&model, &mut workspace, &mut StepResult::default());
                let rows = [&vec![0.0; offset][..], &case.rows].concat();
                let (mut row_gradients, mut dense_gradients) =
                    (vec![1.0; rows.len()], vec![1.0; case.dense.len() + offset]);
                let gradients =
                    Gradients { rows: &mut row_gradients[offset..], dense: &mut dense_gradients[offset..] };
                let loss = model
                    .compute_gradients(&mut workspace, &case.batch, &rows[offset..], &case.options, gradients)
                    .unwrap()
                    .loss_sum;
                to_bits(&StepResult {
                    loss,
                    row_gradients: row_gradients.split_off(offset),
                    dense_gradients: dense_gradients.split_off(offset),
                })
            };
            std::thread::scope(|scope| {
                for thread in [1, 2, 3].map(|offset| scope.spawn(move || run_misaligned_step(offset))) {
                    assert!(thread.join().unwrap() == expected, "{device}, {:?}", case.config.kind);
                }
            });
        }
    }
}

#[test]
fn equal_platforms_give_equal_bits() {
    for case in create_cases() {
        let results =
            Vec::from_iter(DEVICES.iter().map(|&device| {
                (device.describe_platform(Precision::Fp32), to_bits(&run_step(&case, device)))
            }));
        for (platform, bits) in &results {
            assert!(results.iter().all(|other| other.0 != *platform || other.1 == *bits), "{platform}");
        }
    }
}

#[test]
fn non_finite_input_reaches_loss_or_gradients() {
    for (kind, value) in ModelKind::ALL.iter().flat_map(|&kind| [(kind, f32::NAN), (kind, f32::INFINITY)]) {
        let mut case = Case::new(&create_tiny_config(kind), 3, 2, 5, 3);
        case.batch.values[3] = value;
        for &device in &*DEVICES {
            let StepResult { loss, dense_gradients, .. } = run_step(&case, device);
            assert!(
                !loss.is_finite() || dense_gradients.iter().any(|value| !value.is_finite()),
                "{device}, {kind:?}"
            );
        }
    }
}

#[test]
fn weight_sum_counts_only_the_examples_that_have_the_main_label() {
    let mut case = create_case(&create_tiny_config(ModelKind::Mmoe), 3, 3);
    case.batch.weights = vec![1.0, 2.0, 4.0];
    case.batch.labels[..3].copy_from_slice(&[0.0, f32::NAN, 1.0]);
    for &device in &*DEVICES {
        let gradients = Gradients { rows: &mut case.rows.clone(), dense: &mut case.dense.clone() };
        let model = case.create_model(device);
        let sums = model.compute_gradients(
            &mut Workspace::default(),
            &case.batch,
            &case.rows,
            &case.options,
            gradients,
        );
        assert_eq!(sums.unwrap().weight_sum, 5.0, "{device}");
    }
}

#[test]
fn empty_batch_gives_zeros() {
    let case =
        Case::new(&ModelConfig { batch_norm: true, ..create_tiny_config(ModelKind::Deepfm) }, 3, 2, 0, 3);
    for &device in &*DEVICES {
        let (loss, gradients) = to_bits(&run_step(&case, device));
        assert!(loss == 0 && gradients.iter().all(|&bits| bits == 0), "{device}");
    }
}

#[test]
fn models_compute_in_the_default_floating_point_mode() {
    // Flushing subnormals to zero would need a mode in which the behaviour of Rust code is undefined.
    let mut case = Case::new(&create_tiny_config(ModelKind::Lr), 2, 0, 4, 3);
    case.dense.fill(0.0);
    case.rows.fill(1e-40);
    for &device in DEVICES.iter().filter(|device| !device.is_cuda()) {
        assert_eq!(predict_logits(&case, device), [2.0 * 1e-40; 4], "{device}");
    }
}

#[test]
fn folded_cin_costs_less_than_unfolded() {
    for (sizes, field_count) in
        [(vec![12, 12], 240), (vec![12, 12, 12], 240), (vec![200, 200, 200], 39), (vec![64, 64], 8)]
    {
        let config = ModelConfig { cin_sizes: sizes.clone(), ..create_tiny_config(ModelKind::Xdeepfm) };
        let graph = Case::new(&config, field_count, 0, 0, 1).graph;
        let count_multiplications = |node: &Node| match node.op {
            Op::Linear { weight, input: LinearInput::Products(_), .. } => weight.len(),
            _ => 0,
        };
        let input_sizes = [field_count].into_iter().chain(sizes.iter().copied());
        let unfolded_cost: usize =
            input_sizes.zip(&sizes).map(|(input_size, size)| input_size * field_count * size).sum();
        assert!(
            graph.nodes.iter().map(count_multiplications).sum::<usize>() < unfolded_cost,
            "{sizes:?}, {field_count}"
        );
    }
}

#[test]
fn dropout_masks_units_independently_at_its_rate() {
    // Both hidden units are 1. An example's loss is 20 if the first is kept and the second dropped, and otherwise 0.
    let config =
        ModelConfig { mlp_sizes: vec![2], dropout_rates: vec![0.25], ..create_tiny_config(ModelKind::Dnn) };
    let mut case = Case::new(&config, 0, 1, 20_000, 1);
    let [bias_range, head_range] = ["mlp.0.bias", "head.mlp.weight"]
        .map(|name| case.graph.layout.find_parameter(name).unwrap().range.clone());
    case.dense.fill(0.0);
    case.dense[bias_range].fill(1.0);
    case.dense[head_range].copy_from_slice(&[30.0, -30.0]);
    (case.batch.weights, case.options.logit_offset) = (Vec::new(), -20.0);
    case.batch.labels.fill(0.0);
    for &device in &*DEVICES {
        let fraction = run_step(&case, device).loss / 20.0 / 20_000.0;
        assert!((fraction - 0.75 * 0.25).abs() < 0.01, "{device}: {fraction}");
    }
}

#[test]
fn new_model_predicts_each_labels_positive_rate() {
    for &kind in ModelKind::ALL {
        let config = create_tiny_config(kind);
        let mut case =
            Case::from_graph(&config, Graph::new(&config, &create_log_spec(&config, 3, 2)).unwrap(), 1);
        case.dense = case.graph.layout.create_initial_weights(1, &[0.2, 0.9]);
        case.rows.fill(0.0);
        case.batch.values.fill(0.0);
        let logits = predict_logits(&case, DEVICES[0]);
        assert!(
            (logits[0] - 0.25f32.ln()).abs() + (logits[1] - 9f32.ln()).abs() < 1e-6,
            "{kind:?}: {logits:?}"
        );
    }
}

#[test]
fn low_precision_is_close_to_fp32_where_the_device_has_it() {
    let create_config = |kind, mlp_sizes| ModelConfig { mlp_sizes, ..create_tiny_config(kind) };
    // Odd depths, partial vectors, several chains and several blocks of pairs, each with a transposed operand too.
    let cases = [
        Case::new(&create_config(ModelKind::Xdeepfm, vec![64, 64]), 16, 16, 128, 3),
        Case::new(
            &ModelConfig { cin_sizes: vec![7, 9, 5, 3], ..create_config(ModelKind::Xdeepfm, vec![531, 33]) },
            21,
            2,
            150,
            5,
        ),
        Case::new(
            &ModelConfig { batch_norm: true, ..create_config(ModelKind::DcnV2, vec![17, 3]) },
            5,
            0,
            601,
            5,
        ),
    ];
    let combinations =
        DEVICES.iter().flat_map(|device| [(device, Precision::Bf16), (device, Precision::Tf32)]);
    for (case, (&device, precision)) in
        cases.iter().flat_map(|case| std::iter::repeat(case).zip(combinations.clone()))
    {
        if precision == Precision::Tf32 && !device.is_cuda() {
            let result = Model::new(&case.graph, device, precision);
            assert!(result.is_err_and(|error| error.to_string().contains("needs a CUDA device")));
            continue;
        }
        let (exact, mut rounded) = (run_step(case, device), StepResult::default());
        let mut model = Model::new(&case.graph, device, precision).unwrap();
        case.load_weights(&mut model);
        case.compute_gradients(&model, &mut Workspace::default(), &mut rounded);
        assert_eq!(run_step(case, device), exact, "{precision:?} has changed another model's precision");
        if device.resolve_precision(precision).unwrap() == Precision::Fp32 {
            assert_eq!(rounded, exact, "{device}");
            continue;
        }
        let weights =
            case.graph.layout.parameters.iter().filter(|parameter| parameter.kind == ParameterKind::Weight);
        let dense_pairs = weights.map(|weight| {
            (&rounded.dense_gradients[weight.range.clone()], &exact.dense_gradients[weight.range.clone()])
        });
        assert_ne!(rounded.row_gradients, exact.row_gradients, "{device}, {precision:?}");
        for (rounded, exact) in dense_pairs.chain([(&rounded.row_gradients[..], &exact.row_gradients[..])]) {
            let error: f32 = rounded.iter().zip(exact).map(|(rounded, exact)| (rounded - exact).abs()).sum();
            let magnitude: f32 = exact.iter().map(|exact| exact.abs()).sum();
            assert!(error <= 0.1 * magnitude, "{device}, {precision:?}: {error} of {magnitude}");
        }
    }
}

#[test]
fn bits_do_not_depend_on_the_thread_count() {
    let config = ModelConfig {
        mlp_sizes: vec![200, 21],
        dropout_rates: vec![0.1],
        ..create_tiny_config(ModelKind::Xdeepfm)
    };
    // Parts of two tiles, and the products of batch norm's one tile, are divided among the threads.
    for batch_norm in [false, true] {
        let case = Case::new(&ModelConfig { batch_norm, ..config.clone() }, 9, 3, 4500, 300);
        for (&device, precision) in DEVICES
            .iter()
            .filter(|device| !device.is_cuda())
            .flat_map(|device| [(device, Precision::Fp32), (device, Precision::Bf16)])
        {
            let compute_bits = || {
                let (mut model, mut result) =
                    (Model::new(&case.graph, device, precision).unwrap(), StepResult::default());
                case.load_weights(&mut model);
                case.compute_gradients(&model, &mut Workspace::default(), &mut result);
                to_bits(&result)
            };
            let expected = compute_bits();
            for thread_count in [2, 5] {
                let resources = JobResources::new(thread_count, Watchdog::default()).unwrap();
                assert!(resources.thread_pool().install(compute_bits) == expected, "{device}, {precision:?}");
            }
        }
    }
}

#[test]
fn invalid_configuration_is_a_usage_error_that_names_the_key() {
    let assert_rejected = |config: ModelConfig, field_count, expected: &str| {
        let error = Graph::new(&config, &InputSpec::from_shape(&vec![1; field_count], 3, 2)).unwrap_err();
        assert!(
            error.to_string().contains(expected) && ErrorKind::from(&error) == ErrorKind::Usage,
            "{error}"
        );
    };
    let create_base = || create_tiny_config(ModelKind::Xdeepfm);
    assert_rejected(ModelConfig { mlp_sizes: vec![], ..create_base() }, 3, "model.mlp must list");
    assert_rejected(ModelConfig { dropout_rates: vec![0.1; 3], ..create_base() }, 3, "has 3 rates");
    assert_rejected(ModelConfig { dropout_rates: vec![f64::NAN], ..create_base() }, 3, "below 1");
    assert_rejected(
        ModelConfig { cin_sizes: vec![3, 4], cin_split_half: true, ..create_base() },
        3,
        "even number",
    );
    assert_rejected(ModelConfig { cin_sizes: vec![1024; 3], ..create_base() }, 200, "dense parameters");
    assert_rejected(
        ModelConfig { value_consumers: vec![ValueConsumer::Projection], ..create_base() },
        0,
        "no input",
    );
    assert_rejected(ModelConfig { options: [("depth".into(), 1)].into(), ..create_base() }, 3, "model.depth");
}

#[test]
fn invalid_batch_or_device_is_an_error() {
    let mut case = Case::new(&create_tiny_config(ModelKind::Xdeepfm), 3, 2, 1, 3);
    case.batch.fields[2].inverse_indices[0] = 9;
    for &device in &*DEVICES {
        let error = case
            .create_model(device)
            .compute_logits(&mut Workspace::default(), &case.batch, &case.rows, &mut [0.0])
            .unwrap_err();
        assert_eq!(error.to_string(), "`field_2` reads row 9 of 9 distinct rows");
    }
    let error = format!("{:#}", Device::open("cuda:99".parse().unwrap()).unwrap_err());
    assert!(error.contains("NVIDIA driver") || error.contains("numbered from 0"), "{error}");
    assert!("gpu".parse::<DeviceChoice>().is_err());
}

#[test]
fn platform_names_the_loaded_libtorch() {
    let memory_maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let directory = memory_maps
        .lines()
        .find_map(|line| line[line.find('/')?..].strip_suffix("lib/libtorch_cpu.so"))
        .unwrap();
    let header = std::fs::read_to_string(format!("{directory}include/torch/headeronly/version.h")).unwrap();
    let platform = DEVICES.last().unwrap().describe_platform(Precision::Fp32);
    assert!(header.contains(&format!("\"{}\"", platform.split_once("libtorch ").unwrap().1)), "{platform}");
}
