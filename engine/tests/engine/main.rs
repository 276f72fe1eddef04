//! Each test has one body, and runs on every device present: a GPU, the emulated one, each instruction set's kernels, and libtorch's CPU.

mod case;
mod contract;
mod exactness;
mod learning;
mod operations;
mod reference;
mod resident;

use std::sync::LazyLock;

use case::{Case, StepResult};
use ferrofm_config::{ModelConfig, ModelKind};
use ferrofm_engine::{Device, Workspace};

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| Device::list_available().unwrap());

fn create_tiny_config(kind: ModelKind) -> ModelConfig {
    let mut config = ModelConfig {
        kind,
        embedding_dim: 3,
        mlp_sizes: vec![7, 5],
        cin_sizes: vec![4, 6, 3],
        ..ModelConfig::default()
    };
    config.options.extend((kind == ModelKind::Din).then(|| ("history_unit_count".into(), 5)));
    config.fill_default_options();
    config
}

fn run_step(case: &Case, device: Device) -> StepResult {
    let mut result = StepResult::default();
    case.compute_gradients(&case.create_model(device), &mut Workspace::default(), &mut result);
    result
}

fn predict_logits(case: &Case, device: Device) -> Vec<f32> {
    case.compute_logits(&case.create_model(device), &mut Workspace::default())
}
