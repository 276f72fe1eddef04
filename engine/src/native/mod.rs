//! The engine for x86-64 CPUs. It takes the examples in tiles that stay in cache.

mod batch_norm;
mod bf16;
mod kernels;
mod lookup;
mod map;
mod matmul;
mod matrix;
mod memory;
mod pairs;
mod row_gradients;
mod rows;
mod simd;
mod training;
mod weights;

use std::iter::zip;

use ferrofm_core::ScratchPool;
use ferrofm_models::Program;
use ferrofm_models::program::BufferKind;

use crate::batch::Inputs;
use crate::tiles::{CPU_TILE_SIZE, split_range};
use bf16::Bf16;
use kernels::{KernelResources, NativeContext, Temporaries};
use lookup::TileLookup;
use memory::{NativeMemory, Slice};
pub use simd::Isa;
use simd::{AlignedBuffer, LINE_LEN};
use training::SumRange;
use weights::PackedWeights;

pub struct NativeEngine {
    resources: KernelResources,
    dense_len: usize,
    /// By buffer index: the weights, and what is derived from them. The others are empty.
    shared_buffers: Vec<AlignedBuffer>,
    sum_ranges: Vec<SumRange>,
    tile_scratch: ScratchPool<TileScratch>,
    /// By buffer index: the sums over some of a micro-batch's tiles.
    partial_sums: ScratchPool<Vec<AlignedBuffer>>,
    padded_row_gradients: ScratchPool<AlignedBuffer>,
}

/// What one micro-batch keeps until its last tile is done.
#[derive(Default)]
pub struct NativeWorkspace {
    /// By buffer index: the gradients of what is derived from the weights.
    sums: Vec<AlignedBuffer>,
    /// One matrix for each tile.
    input_gradients: AlignedBuffer,
}

/// What one thread needs for one tile at a time.
#[derive(Default)]
struct TileScratch {
    /// By buffer index.
    buffers: Vec<AlignedBuffer>,
    temporaries: Temporaries,
}

impl NativeEngine {
    pub fn new(program: Program, dense_len: usize, isa: Isa, bf16: Option<Bf16>) -> Self {
        Self {
            dense_len,
            shared_buffers: vec![AlignedBuffer::default(); program.buffers.len()],
            sum_ranges: training::list_sum_ranges(&program),
            tile_scratch: ScratchPool::default(),
            partial_sums: ScratchPool::default(),
            padded_row_gradients: ScratchPool::default(),
            resources: KernelResources {
                packed_weights: PackedWeights::new(&program),
                panels: ScratchPool::default(),
                program,
                isa,
                bf16,
            },
        }
    }

    pub fn load_weights(&mut self, fill_weights: impl FnOnce(&mut [f32])) {
        fill_weights(self.shared_buffers[Program::WEIGHTS_INDEX].get_prefix(self.dense_len));
        let (program, scratch) = (&self.resources.program, &mut *self.tile_scratch.take_value());
        let slices = zip(&program.buffers, &mut self.shared_buffers).map(|(spec, buffer)| match spec.kind {
            BufferKind::Weights | BufferKind::Derived => Slice::Exclusive(buffer.get_prefix(spec.len)),
            BufferKind::WeightGradients | BufferKind::Scratch { .. } => Slice::Shared(&[]),
        });
        let mut context =
            NativeContext::new(&self.resources, NativeMemory::new(slices), &mut scratch.temporaries);
        context.is_parallel = true;
        context.run_instructions(&program.on_load);
        if let Some(bf16) = self.resources.bf16 {
            self.resources.packed_weights.round_weights(bf16, &self.shared_buffers);
        }
    }

    /// Returns a context for tiles of at most `tile_size` examples, with the program's first `buffer_count` buffers.
    /// `sums` has, by buffer index, those that are written and not per example.
    fn create_context<'a>(
        &'a self,
        scratch: &'a mut TileScratch,
        tile_size: usize,
        buffer_count: usize,
        sums: &'a mut [&mut [f32]],
    ) -> NativeContext<'a> {
        let (specs, mut sums) = (&self.resources.program.buffers, sums.iter_mut());
        scratch.buffers.resize_with(specs.len(), AlignedBuffer::default);
        let buffers = zip(&specs[..buffer_count], zip(&self.shared_buffers, &mut scratch.buffers));
        let slices = buffers.map(|(spec, (shared, own))| match (spec.kind, sums.next()) {
            (BufferKind::Weights | BufferKind::Derived, _) => Slice::Shared(shared),
            (BufferKind::Scratch { is_per_example: true }, _) => {
                Slice::Exclusive(own.get_prefix(spec.count_floats(tile_size.next_multiple_of(LINE_LEN))))
            }
            (_, sum) => Slice::Exclusive(sum.map_or(&mut [], |sum| sum)),
        });
        NativeContext::new(&self.resources, NativeMemory::new(slices), &mut scratch.temporaries)
    }

    pub fn compute_logits(&self, inputs: &Inputs, logits: &mut [f32]) {
        let (program, tile_size) = (&self.resources.program, inputs.example_count.min(CPU_TILE_SIZE));
        let scratch = &mut *self.tile_scratch.take_value();
        let mut context = self.create_context(scratch, tile_size, program.forward_buffer_count, &mut []);
        for tile in split_range(inputs.example_count, tile_size) {
            context.load_tile(&TileLookup::new(program.input_shape, inputs, tile.clone()));
            context.run_instructions(&program.inference);
            for (logits, &tensor) in zip(logits.chunks_exact_mut(inputs.example_count), &program.logits) {
                logits[tile.clone()].copy_from_slice(&context.memory.read_tensor(tensor)[..tile.len()]);
            }
        }
    }
}
