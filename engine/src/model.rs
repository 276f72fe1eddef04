//! A model on a device: one step's weights, shared by all the micro-batches of that step.

use anyhow::Result;
use ferrofm_config::Precision;
use ferrofm_core::{InputSpec, MicroBatch};
use ferrofm_models::program::BufferKind;
use ferrofm_models::{Graph, compile_graph};

use crate::backend::{Engine, EngineWorkspace};
use crate::batch::{BatchSums, Gradients, Inputs, Loss, LossOptions, Targets, check_batch, check_len};
use crate::device::Device;
use crate::pooling::{Pooling, PoolingWorkspace};
use crate::tiles::{CPU_TILE_SIZE, get_training_tile_size};

/// One call's scratch memory. It grows on demand, and its earlier contents never affect a result.
#[derive(Default)]
pub struct Workspace {
    engine: EngineWorkspace,
    pooling: PoolingWorkspace,
    /// The gradients of the rows that pooling gives the engine.
    pooled_gradients: Vec<f32>,
}

pub struct Model {
    input_spec: InputSpec,
    row_width: usize,
    dense_len: usize,
    engine: Engine,
    /// `None` if no field is a list.
    pooling: Option<Pooling>,
}

impl Model {
    /// The weights are zero until the first [`Self::load_weights`].
    pub fn new(graph: &Graph, device: Device, precision: Precision) -> Result<Self> {
        let precision = device.resolve_precision(precision)?;
        let mut model = Self {
            input_spec: graph.input_spec.clone(),
            row_width: graph.get_row_width(),
            dense_len: graph.layout.dense_len,
            engine: Engine::new(graph, device, precision)?,
            pooling: graph.input_spec.has_lists().then(|| Pooling::new(graph, device)).transpose()?,
        };
        model.load_weights(|weights| weights.fill(0.0))?;
        Ok(model)
    }

    /// About the bytes of host memory that one thread's [`Workspace`] takes to train on `example_count` examples.
    pub fn estimate_workspace_memory(graph: &Graph, device: Device, example_count: u64) -> u64 {
        if device.is_cuda() {
            return 0;
        }
        let program = compile_graph(graph);
        let tile_size = get_training_tile_size(&program, example_count as usize, CPU_TILE_SIZE);
        let buffers = program
            .buffers
            .iter()
            .filter(|buffer| !matches!(buffer.kind, BufferKind::Weights | BufferKind::WeightGradients));
        buffers.map(|buffer| (size_of::<f32>() * buffer.count_floats(tile_size)) as u64).sum()
    }

    /// Sets the dense weights. `fill_weights` writes the whole flat vector.
    pub fn load_weights(&mut self, fill_weights: impl FnOnce(&mut [f32])) -> Result<()> {
        let mut result = Ok(());
        self.engine.load_weights(|weights| {
            fill_weights(weights);
            result = self.pooling.as_mut().map_or(Ok(()), |pooling| pooling.load_weights(weights));
        })?;
        result
    }

    /// Runs the forward and the backward pass. `rows` has the table row of each of the batch's ids.
    pub fn compute_gradients(
        &self,
        workspace: &mut Workspace,
        batch: &MicroBatch,
        rows: &[f32],
        options: &LossOptions,
        gradients: Gradients,
    ) -> Result<BatchSums> {
        check_batch(&self.input_spec, batch, rows, self.row_width)?;
        check_len("labels", batch.labels.len(), self.input_spec.labels.len() * batch.example_count)?;
        if !batch.weights.is_empty() {
            check_len("weights", batch.weights.len(), batch.example_count)?;
        }
        check_len("row gradients", gradients.rows.len(), rows.len())?;
        check_len("dense gradients", gradients.dense.len(), self.dense_len)?;
        if batch.example_count == 0 {
            gradients.rows.fill(0.0);
            gradients.dense.fill(0.0);
            return Ok(BatchSums::default());
        }
        let MicroBatch { example_count, ref labels, ref weights, .. } = *batch;
        let targets = Targets { loss: Loss::Logloss, example_count, labels, weights, options: *options };
        let Workspace { engine: engine_workspace, pooling: pooling_workspace, pooled_gradients } = workspace;
        let Some(pooling) = &self.pooling else {
            return self.engine.compute_gradients(
                engine_workspace,
                &Inputs::from_batch(batch, rows),
                &targets,
                gradients,
            );
        };
        let inputs = pooling.pool_lists(pooling_workspace, batch, rows)?;
        pooled_gradients.resize(inputs.rows.len(), 0.0);
        let engine_gradients = Gradients { rows: pooled_gradients, dense: gradients.dense };
        let sums = self.engine.compute_gradients(engine_workspace, &inputs, &targets, engine_gradients)?;
        pooling.backpropagate_lists(pooling_workspace, batch, pooled_gradients, options, gradients)?;
        // The engine's norm is not that of the batch's own rows.
        Ok(BatchSums { square_sum: None, ..sums })
    }

    /// Writes `[label_count, example_count]` logits, with no dropout and with batch norm's running statistics.
    pub fn compute_logits(
        &self,
        workspace: &mut Workspace,
        batch: &MicroBatch,
        rows: &[f32],
        logits: &mut [f32],
    ) -> Result<()> {
        check_batch(&self.input_spec, batch, rows, self.row_width)?;
        check_len("logits", logits.len(), self.input_spec.labels.len() * batch.example_count)?;
        if batch.example_count == 0 {
            return Ok(());
        }
        let inputs = match &self.pooling {
            Some(pooling) => pooling.pool_lists(&mut workspace.pooling, batch, rows)?,
            None => Inputs::from_batch(batch, rows),
        };
        self.engine.compute_logits(&mut workspace.engine, &inputs, logits)
    }
}
