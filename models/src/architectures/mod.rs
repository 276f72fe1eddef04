//! The registry of architectures.
//!
//! To add one, write a file with its `build_logits` and any options of its own, add a name to [`ModelKind`], and add
//! an arm to [`get_architecture`]. Its layout, gradients, kernels and ONNX graph follow from what it builds.

mod autoint;
mod dcn_v2;
mod deepfm;
mod din;
mod dnn;
mod fm;
mod lr;
mod mmoe;
mod pnn;
mod wide_deep;
mod xdeepfm;

use anyhow::{Result, ensure};
use ferrofm_core::InputSpec;
use ferrofm_core::error::{ErrorKind, WithKind};

use crate::builder::GraphBuilder;
use crate::config::{ModelConfig, ModelKind, ModelOption};
use crate::graph::Graph;
use crate::tensor::Tensor;

/// Returns `[labels]`, per example.
type BuildLogits = fn(&mut GraphBuilder, &ModelConfig) -> Result<Tensor>;

/// The function that builds an architecture, and the options that only it has.
fn get_architecture(kind: ModelKind) -> (BuildLogits, &'static [ModelOption]) {
    match kind {
        ModelKind::Deepfm => (deepfm::build_logits, &[]),
        ModelKind::Xdeepfm => (xdeepfm::build_logits, &[]),
        ModelKind::Lr => (lr::build_logits, &[]),
        ModelKind::Fm => (fm::build_logits, &[]),
        ModelKind::Dnn | ModelKind::Fnn => (dnn::build_logits, &[]),
        ModelKind::WideDeep => (wide_deep::build_logits, &[]),
        ModelKind::Pnn => (pnn::build_logits, &[]),
        ModelKind::DcnV2 => (dcn_v2::build_logits, &[]),
        ModelKind::Autoint => (autoint::build_logits, autoint::OPTIONS),
        ModelKind::Din => (din::build_logits, din::OPTIONS),
        ModelKind::Mmoe => (mmoe::build_logits, mmoe::OPTIONS),
    }
}

/// The options of all architectures.
pub fn list_model_options() -> impl Iterator<Item = &'static ModelOption> {
    ModelKind::ALL.iter().flat_map(|&kind| get_architecture(kind).1)
}

impl Graph {
    /// Builds the architecture that `config` names. A block that would have no input is left out.
    pub fn new(config: &ModelConfig, input_spec: &InputSpec) -> Result<Self> {
        let build_graph = || {
            config.check_shared_options()?;
            for key in config.options.keys() {
                ensure!(
                    list_model_options().any(|option| option.key == key),
                    "there is no setting `model.{key}`"
                );
            }
            let mut graph = GraphBuilder::new(input_spec)?;
            let logits = get_architecture(config.kind).0(&mut graph, config)?;
            graph.into_graph(&Vec::from_iter(
                (0..logits.len()).map(|index| logits.slice_rows(index..index + 1)),
            ))
        };
        build_graph().with_kind(ErrorKind::Usage)
    }
}

impl ModelConfig {
    /// Checks the options of the blocks that the model has, by building it for one field. The others have no effect.
    pub fn check_values(&self) -> Result<()> {
        Graph::new(self, &InputSpec::from_shape(&[1], self.get_table_dim(), 0)).map(drop)
    }

    /// Sets each of the architecture's own options that is absent to its default, so that a run stores them all.
    pub fn fill_default_options(&mut self) {
        for option in get_architecture(self.kind).1 {
            self.options.entry(option.key.into()).or_insert(option.default);
        }
    }
}
