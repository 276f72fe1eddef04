//! A model that many threads call at once.

use anyhow::Result;
use ferrofm_config::Precision;
use ferrofm_core::{MicroBatch, ScratchPool};
use ferrofm_models::Graph;

use crate::batch::{BatchSums, Gradients, LossOptions};
use crate::device::Device;
use crate::model::{Model, Workspace};

/// A [`Model`] with one [`Workspace`] for each concurrent call.
pub struct ModelRunner {
    model: Model,
    device: Device,
    label_count: usize,
    workspaces: ScratchPool<Workspace>,
}

impl ModelRunner {
    pub const GPU_SCORING_BATCH_SIZE: usize = 1 << 13;

    pub fn new(graph: &Graph, device: Device, precision: Precision) -> Result<Self> {
        Ok(Self {
            model: Model::new(graph, device, precision)?,
            device,
            label_count: graph.input_spec.labels.len(),
            workspaces: ScratchPool::default(),
        })
    }

    /// The examples per call of [`Self::compute_logits`]: few enough for a CPU's cache, or enough to fill a GPU.
    pub fn get_scoring_batch_size(&self) -> usize {
        if self.device.is_cuda() { Self::GPU_SCORING_BATCH_SIZE } else { 512 }
    }

    /// See [`Model::load_weights`].
    pub fn load_weights(&mut self, fill_weights: impl FnOnce(&mut [f32])) -> Result<()> {
        self.model.load_weights(fill_weights)
    }

    /// See [`Model::compute_gradients`].
    pub fn compute_gradients(
        &self,
        batch: &MicroBatch,
        rows: &[f32],
        options: &LossOptions,
        gradients: Gradients,
    ) -> Result<BatchSums> {
        self.model.compute_gradients(&mut self.workspaces.take_value(), batch, rows, options, gradients)
    }

    /// Returns `[label_count, example_count]`. See [`Model::compute_logits`].
    pub fn compute_logits(&self, batch: &MicroBatch, rows: &[f32]) -> Result<Vec<f32>> {
        let mut logits = vec![0.0; self.label_count * batch.example_count];
        self.model.compute_logits(&mut self.workspaces.take_value(), batch, rows, &mut logits)?;
        Ok(logits)
    }
}
