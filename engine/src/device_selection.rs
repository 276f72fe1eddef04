//! Estimates whether a GPU is faster than the CPU for some work.
//!
//! The estimate is a function of the job and not of the host, so that all workers with a GPU choose alike.

use ferrofm_config::{Config, Precision};
use ferrofm_models::program::{Instruction, Kernel};
use ferrofm_models::{Graph, compile_graph};

use crate::device::DeviceChoice;
use crate::gpu::runtime::is_gpu_expected;

/// The CPU is taken to have this many cores, or one for each micro-batch if that is fewer.
const CPU_CORE_COUNT: u32 = 8;
const CORE_MULTIPLY_ADDS_PER_SECOND: f64 = 40e9;
/// To read, look up and update one field of one example.
const CORE_SECONDS_PER_LOOKUP: f64 = 60e-9;
/// To create a context, load cuBLAS and compile the kernels.
const GPU_START_SECONDS: f64 = 3.0;
/// A step's launches take this long even if they do no work.
const GPU_MIN_STEP_SECONDS: f64 = 100e-6;
/// How many cores' work a GPU does beyond that.
const GPU_CORE_EQUIVALENT: f64 = 200.0;
/// Scoring is bound by parsing, unless the model takes more multiply-adds than this for an example.
const MIN_GPU_SCORING_MULTIPLY_ADDS: usize = 2_000_000;

#[derive(Clone, Copy)]
pub enum Work {
    Training {
        step_count: u64,
    },
    /// Of an unknown number of raw rows.
    Scoring,
}

/// For one example.
fn count_multiply_adds(instructions: &[Instruction]) -> usize {
    let count_for_instruction = |Instruction { kernel, output, .. }: &Instruction| match kernel {
        Kernel::MatMul { right, .. } => output.len() * right.tensor.count_rows(),
        Kernel::PairMatMul { pairs, .. } => output.len() * pairs.count_pairs(),
        _ => output.len(),
    };
    instructions.iter().map(count_for_instruction).sum()
}

impl Work {
    fn is_faster_on_gpu(self, graph: &Graph, config: &Config) -> bool {
        let (multiply_add_count, train) =
            (count_multiply_adds(&compile_graph(graph).inference), &config.train);
        let Self::Training { step_count } = self else {
            return multiply_add_count > MIN_GPU_SCORING_MULTIPLY_ADDS;
        };
        // The backward pass takes twice as many as the forward pass.
        let example_seconds = 3.0 * multiply_add_count as f64 / CORE_MULTIPLY_ADDS_PER_SECOND
            + graph.input_spec.count_fields() as f64 * CORE_SECONDS_PER_LOOKUP;
        let core_seconds = example_seconds * f64::from(train.batch_size);
        let cpu_step_seconds = core_seconds / f64::from(train.micro_batch_count.min(CPU_CORE_COUNT));
        let gpu_step_seconds = GPU_MIN_STEP_SECONDS + core_seconds / GPU_CORE_EQUIVALENT;
        // Only a GPU has tf32.
        train.precision == Precision::Tf32
            || step_count as f64 * (cpu_step_seconds - gpu_step_seconds) > GPU_START_SECONDS
    }
}

impl DeviceChoice {
    /// Whether opening it gives a CUDA device, or fails.
    pub fn expects_gpu(self) -> bool {
        self != Self::Cpu && (self != Self::Auto || is_gpu_expected())
    }

    /// Replaces `Auto` with `Cpu` if a GPU would be slower. `config` is the one that the CPU would use.
    pub fn resolve_for_work(self, work: Work, graph: &Graph, config: &Config) -> Self {
        if self != Self::Auto || !is_gpu_expected() || work.is_faster_on_gpu(graph, config) {
            return self;
        }
        tracing::info!(
            "this work is too small to gain from the GPU, so it uses the CPU: option `device` cuda overrides that"
        );
        Self::Cpu
    }
}

#[test]
fn only_large_work_is_faster_on_a_gpu() {
    use ferrofm_config::ModelKind;
    let is_faster = |work: Work, kind, batch_size, precision| {
        let mut config = Config::default();
        (config.model.kind, config.model.cin_sizes) = (kind, vec![200; 3]);
        (config.train.batch_size, config.train.precision) = (batch_size, precision);
        let spec = ferrofm_core::InputSpec::from_shape(&[1; 39], config.model.get_table_dim(), 0);
        work.is_faster_on_gpu(&Graph::new(&config.model, &spec).unwrap(), &config)
    };
    let [short, long] = [100, 50_000].map(|step_count| Work::Training { step_count });
    assert!(is_faster(long, ModelKind::Deepfm, 2048, Precision::Fp32));
    assert!(!is_faster(short, ModelKind::Deepfm, 2048, Precision::Fp32));
    assert!(is_faster(short, ModelKind::Deepfm, 2048, Precision::Tf32));
    assert!(!is_faster(long, ModelKind::Lr, 32, Precision::Fp32));
    assert!(is_faster(Work::Scoring, ModelKind::Xdeepfm, 1, Precision::Fp32));
    assert!(!is_faster(Work::Scoring, ModelKind::Deepfm, 1, Precision::Fp32));
}
