//! The forward and the backward pass of one micro-batch, on any number of threads.
//!
//! The tiles are divided into *parts*, by the example count alone. A part runs on one thread and has dense gradients
//! of its own, which are added in a fixed binary tree. So the bits do not depend on the threads.

use std::iter::zip;
use std::ops::Range;

use ferrofm_core::parallel::{add_values, join_tasks};
use ferrofm_models::Program;
use ferrofm_models::program::{BufferKind, Instruction};

use super::lookup::TileLookup;
use super::memory::get_float_range;
use super::row_gradients::InputGradients;
use super::simd::{AlignedBuffer, LINE_LEN};
use super::{NativeEngine, NativeWorkspace};
use crate::batch::{Gradients, Inputs, Targets};
use crate::dropout;
use crate::tiles::{CPU_TILE_SIZE, count_tiles_per_part, get_training_tile_size};

/// Floats to which every tile adds: a buffer's index, and a range of it.
pub type SumRange = (usize, Range<usize>);

/// The ranges are disjoint. They leave out the parameters whose gradients only the epilogue writes.
pub fn list_sum_ranges(program: &Program) -> Vec<SumRange> {
    let outputs = program.training.backward.iter().map(|instruction| instruction.output);
    let sums = outputs.filter(|output| !output.is_per_example);
    let mut ranges = Vec::from_iter(sums.map(|sum| (sum.buffer_index, get_float_range(sum, 0))));
    ranges.sort_by_key(|(buffer_index, range)| (*buffer_index, range.start));
    ranges.dedup_by(|(next_index, next), (buffer_index, range)| {
        let is_joined = next_index == buffer_index && next.start <= range.end;
        if is_joined {
            range.end = range.end.max(next.end);
        }
        is_joined
    });
    ranges
}

/// What the parts of a micro-batch share.
struct TrainingPass<'a> {
    engine: &'a NativeEngine,
    inputs: &'a Inputs<'a>,
    targets: &'a Targets<'a>,
    tile_size: usize,
    tiles_per_part: usize,
    unit_keys: Vec<i32>,
    example_keys: Vec<i32>,
}

impl NativeEngine {
    pub fn compute_gradients(
        &self,
        workspace: &mut NativeWorkspace,
        inputs: &Inputs,
        targets: &Targets,
        gradients: Gradients,
    ) -> f64 {
        let (program, example_count) = (&self.resources.program, inputs.example_count);
        let tile_size = get_training_tile_size(program, example_count, CPU_TILE_SIZE);
        let [unit_keys, mut example_keys] =
            dropout::generate_keys(targets.options.dropout_seed, program.dropout_unit_count, example_count);
        // The padding repeats the last example, with its dropout masks.
        example_keys
            .resize(example_count.next_multiple_of(LINE_LEN), example_keys.last().copied().unwrap_or(0));
        let tiles_per_part = count_tiles_per_part(example_count);
        let pass = TrainingPass {
            engine: self,
            inputs,
            targets,
            tile_size,
            tiles_per_part,
            unit_keys,
            example_keys,
        };

        let matrix_len = program.inputs.len() * tile_size.next_multiple_of(LINE_LEN);
        let matrices = workspace.input_gradients.get_prefix(matrix_len * example_count.div_ceil(tile_size));
        let sums = &mut self.bind_sums(&mut workspace.sums, Some(gradients.dense));
        self.run_without_examples(&program.training.prologue, sums);
        let total_loss = pass.run_tiles(0, &mut Vec::from_iter(matrices.chunks_mut(matrix_len)), sums);
        let matrices = matrices.chunks(matrix_len).collect();
        let input_gradients = InputGradients { shape: program.input_shape, inputs, tile_size, matrices };
        input_gradients.sum_by_row(self.resources.isa, &self.padded_row_gradients, gradients.rows);
        self.run_without_examples(&program.training.epilogue, sums);
        total_loss
    }

    /// By buffer index: the buffers that are written and not per example, with unspecified values. The others are
    /// empty. `dense_gradients` takes the place of its buffer.
    fn bind_sums<'a>(
        &self,
        buffers: &'a mut Vec<AlignedBuffer>,
        mut dense_gradients: Option<&'a mut [f32]>,
    ) -> Vec<&'a mut [f32]> {
        let specs = &self.resources.program.buffers;
        buffers.resize_with(specs.len(), AlignedBuffer::default);
        let slices = zip(specs, buffers).map(|(spec, buffer)| match spec.kind {
            BufferKind::WeightGradients => {
                dense_gradients.take().unwrap_or_else(|| buffer.get_prefix(spec.len))
            }
            BufferKind::Scratch { is_per_example: false } => buffer.get_prefix(spec.len),
            _ => &mut [],
        });
        slices.collect()
    }

    fn run_without_examples(&self, instructions: &[Instruction], sums: &mut [&mut [f32]]) {
        let scratch = &mut *self.tile_scratch.take_value();
        let mut context = self.create_context(scratch, 0, sums.len(), sums);
        context.is_parallel = true;
        context.run_instructions(instructions);
    }
}

impl TrainingPass<'_> {
    /// Runs one tile for each of `matrices`, from `first_tile_index` on, and writes its input gradients there. Adds
    /// to `sums`, and returns the loss.
    fn run_tiles(
        &self,
        first_tile_index: usize,
        matrices: &mut [&mut [f32]],
        sums: &mut [&mut [f32]],
    ) -> f64 {
        let (engine, part_count) = (self.engine, matrices.len().div_ceil(self.tiles_per_part));
        if part_count == 1 {
            return self.run_part(first_tile_index, matrices, sums);
        }
        let left_tile_count = part_count.div_ceil(2) * self.tiles_per_part;
        let (left, right) = matrices.split_at_mut(left_tile_count);
        let run_right = || {
            let mut buffers = engine.partial_sums.take_value();
            let right_sums = &mut engine.bind_sums(&mut buffers, None);
            engine.sum_ranges.iter().for_each(|(index, range)| right_sums[*index][range.clone()].fill(0.0));
            (self.run_tiles(first_tile_index + left_tile_count, right, right_sums), buffers)
        };
        let (left_loss, (right_loss, right_sums)) =
            join_tasks(|| self.run_tiles(first_tile_index, left, sums), run_right);
        for (index, range) in &engine.sum_ranges {
            add_values(&mut sums[*index][range.clone()], &right_sums[*index][range.clone()]);
        }
        left_loss + right_loss
    }

    fn run_part(&self, first_tile_index: usize, matrices: &mut [&mut [f32]], sums: &mut [&mut [f32]]) -> f64 {
        let Self { engine, inputs, targets, tile_size, .. } = *self;
        let (program, scratch) = (&engine.resources.program, &mut *engine.tile_scratch.take_value());
        let (training, mut context) =
            (&program.training, engine.create_context(scratch, tile_size, sums.len(), sums));
        (context.unit_keys, context.is_parallel) = (&self.unit_keys, tile_size > CPU_TILE_SIZE);
        let mut total_loss = 0.0;
        for (tile_index, matrix) in zip(first_tile_index.., matrices) {
            let tile = tile_index * tile_size..inputs.example_count.min((tile_index + 1) * tile_size);
            context.load_tile(&TileLookup::new(program.input_shape, inputs, tile.clone()));
            context.memory.bind_buffer(training.input_gradients.buffer_index, matrix);
            context.example_keys = &self.example_keys[tile.start..];
            context.run_instructions(&training.forward);
            for label_index in 0..program.logits.len() {
                let logits = context.memory.read_tensor(program.logits[label_index]);
                let mut logit_gradients = context.memory.write_tensor(training.logit_gradients[label_index]);
                for ((example_index, &logit), gradient) in
                    tile.clone().zip(&*logits).zip(&mut *logit_gradients)
                {
                    let (loss, derivative) = targets.compute_loss(label_index, example_index, logit);
                    total_loss += loss;
                    *gradient += derivative;
                }
            }
            context.run_instructions(&training.backward);
        }
        total_loss
    }
}
