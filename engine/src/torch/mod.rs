//! The engine for CPUs that have no kernels of their own. It calls libtorch, without autograd.

mod batch_norm;
mod kernels;
mod lookup;
mod memory;
mod pairs;
pub mod runtime;

use std::iter::zip;

use ferrofm_models::Program;
use ferrofm_models::program::{BufferKind, Instruction, Kernel};
use parking_lot::Mutex;
use tch::Tensor;
use tch::kind::FLOAT_CPU;

use crate::batch::{Gradients, Inputs, Targets};
use crate::dropout;
use crate::tiles::{get_training_tile_size, split_range};
use kernels::TorchContext;
use lookup::TorchBatch;
use memory::{TorchMemory, TorchResult};
use runtime::use_single_thread;

/// A tile takes about 32 MiB.
const MAX_TILE_FLOAT_COUNT: usize = 1 << 23;

pub struct TorchEngine {
    program: Program,
    max_tile_size: usize,
    /// A tensor is not `Sync`, so each call takes handles of its own.
    shared: Mutex<SharedTensors>,
}

#[derive(Default)]
struct SharedTensors {
    /// By buffer index: the weights, and what is derived from them. The others are undefined.
    buffers: Vec<Tensor>,
    index_lists: Vec<Tensor>,
}

#[derive(Default)]
pub struct TorchWorkspace {
    /// By buffer index.
    buffers: Vec<Tensor>,
}

impl TorchEngine {
    pub fn new(program: Program) -> TorchResult<Self> {
        let mut shared = SharedTensors::default();
        for buffer in &program.buffers {
            let is_derived = buffer.kind == BufferKind::Derived;
            shared.buffers.push(if is_derived {
                Tensor::f_empty([buffer.len as i64], FLOAT_CPU)?
            } else {
                Tensor::new()
            });
        }
        for indices in &program.index_lists {
            shared
                .index_lists
                .push(Tensor::f_from_slice(&Vec::from_iter(indices.iter().copied().map(i64::from)))?);
        }
        let max_tile_size = (MAX_TILE_FLOAT_COUNT / count_example_floats(&program) + 1).next_multiple_of(128);
        Ok(Self { program, max_tile_size, shared: Mutex::new(shared) })
    }

    pub fn load_weights(&mut self, fill_weights: impl FnOnce(&mut [f32])) -> TorchResult<()> {
        let mut weights = vec![0.0; self.program.buffers[Program::WEIGHTS_INDEX].len];
        fill_weights(&mut weights);
        self.shared.get_mut().buffers[Program::WEIGHTS_INDEX] = Tensor::f_from_slice(&weights)?;
        self.create_context().run_instructions(&self.program.on_load)
    }

    /// A context that has the shared buffers only.
    fn create_context(&self) -> TorchContext {
        use_single_thread();
        let shared = self.shared.lock();
        let clone_handles = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(Tensor::shallow_clone));
        TorchContext {
            memory: TorchMemory { buffers: clone_handles(&shared.buffers), column_count: 0 },
            index_lists: clone_handles(&shared.index_lists),
            unit_keys: Tensor::new(),
            example_keys: Tensor::new(),
        }
    }

    /// A context that also has the first `buffer_count` of a workspace's buffers, grown to hold `tile_size` examples.
    fn bind_workspace(
        &self,
        buffers: &mut Vec<Tensor>,
        buffer_count: usize,
        tile_size: usize,
    ) -> TorchResult<TorchContext> {
        let mut context = self.create_context();
        buffers.resize_with(self.program.buffers.len(), Tensor::new);
        for (spec, (own, bound)) in
            zip(&self.program.buffers[..buffer_count], zip(buffers, &mut context.memory.buffers))
        {
            if let BufferKind::WeightGradients | BufferKind::Scratch { .. } = spec.kind {
                let len = spec.count_floats(tile_size);
                if !own.defined() || own.numel() < len {
                    *own = Tensor::f_empty([len as i64], FLOAT_CPU)?;
                }
                *bound = own.shallow_clone();
            }
        }
        Ok(context)
    }

    pub fn compute_gradients(
        &self,
        workspace: &mut TorchWorkspace,
        inputs: &Inputs,
        targets: &Targets,
        gradients: Gradients,
    ) -> TorchResult<f64> {
        let (program, training, example_count) =
            (&self.program, &self.program.training, inputs.example_count);
        let tile_size = get_training_tile_size(program, example_count, self.max_tile_size);
        let mut context = self.bind_workspace(&mut workspace.buffers, program.buffers.len(), tile_size)?;
        let batch = TorchBatch::new(program.input_shape, inputs)?;
        let [unit_keys, example_keys] =
            dropout::generate_keys(targets.options.dropout_seed, program.dropout_unit_count, example_count);
        context.unit_keys = Tensor::f_from_slice(&unit_keys)?;
        let (mut row_gradients, mut total_loss) = (batch.rows.f_zeros_like()?, 0.0);

        context.run_instructions(&training.prologue)?;
        for tile in split_range(example_count, tile_size) {
            context.memory.column_count = tile.len();
            context.example_keys = Tensor::f_from_slice(example_keys.get(tile.clone()).unwrap_or_default())?;
            batch.gather_inputs(&tile, &context.memory.view_matrix(program.inputs)?)?;
            context.run_instructions(&training.forward)?;
            for label_index in 0..program.logits.len() {
                let mut values = vec![0.0; tile.len()];
                context
                    .memory
                    .view_matrix(program.logits[label_index])?
                    .f_copy_data(&mut values, tile.len())?;
                for (example_index, value) in tile.clone().zip(&mut values) {
                    let loss;
                    (loss, *value) = targets.compute_loss(label_index, example_index, *value);
                    total_loss += loss;
                }
                _ = context
                    .memory
                    .view_matrix(training.logit_gradients[label_index])?
                    .f_add_(&Tensor::f_from_slice(&values)?)?;
            }
            context.run_instructions(&training.backward)?;
            batch.accumulate_gradients(
                &tile,
                &context.memory.view_matrix(training.input_gradients)?,
                &mut row_gradients,
            )?;
        }
        context.run_instructions(&training.epilogue)?;

        context.memory.buffers[Program::WEIGHT_GRADIENTS_INDEX]
            .f_copy_data(gradients.dense, gradients.dense.len())?;
        row_gradients.f_copy_data(gradients.rows, gradients.rows.len())?;
        Ok(total_loss)
    }

    pub fn compute_logits(
        &self,
        workspace: &mut TorchWorkspace,
        inputs: &Inputs,
        logits: &mut [f32],
    ) -> TorchResult<()> {
        let (program, tile_size) = (&self.program, inputs.example_count.min(self.max_tile_size));
        let mut context =
            self.bind_workspace(&mut workspace.buffers, program.forward_buffer_count, tile_size)?;
        let batch = TorchBatch::new(program.input_shape, inputs)?;
        for tile in split_range(inputs.example_count, tile_size) {
            context.memory.column_count = tile.len();
            batch.gather_inputs(&tile, &context.memory.view_matrix(program.inputs)?)?;
            context.run_instructions(&program.inference)?;
            for (logits, &tensor) in zip(logits.chunks_exact_mut(inputs.example_count), &program.logits) {
                context.memory.view_matrix(tensor)?.f_copy_data(&mut logits[tile.clone()], tile.len())?;
            }
        }
        Ok(())
    }
}

/// The floats that one example takes in training: its buffers, and three of the largest intermediate of a kernel.
fn count_example_floats(program: &Program) -> usize {
    let count_intermediate_floats = |Instruction { kernel, output, .. }: &Instruction| match kernel {
        Kernel::PairMatMul { pairs, .. } => pairs.count_pairs() * (output.len() / output.count_rows()),
        _ => output.len(),
    };
    let buffers =
        program.buffers.iter().filter(|buffer| buffer.kind == BufferKind::Scratch { is_per_example: true });
    buffers.map(|buffer| buffer.len).sum::<usize>()
        + 3 * program.inference.iter().map(count_intermediate_floats).max().unwrap_or(0)
}
