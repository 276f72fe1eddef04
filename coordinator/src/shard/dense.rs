//! A shard's range of the dense parameters, and their Adam optimiser.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ferrofm_config::DenseConfig;
use ferrofm_core::parallel::run_tasks;
use ferrofm_core::reduction_tree::split_subtree;
use ferrofm_core::{MicroBatchRange, ShardSpec};
use ferrofm_models::{Graph, ParameterKind};
use ferrofm_optimizers::AdamStep;
use ferrofm_proto::packed::iter_floats;

/// The number of parameters that are summed and updated together, within the L1 cache.
const TILE_LEN: usize = 1024;
/// Fewer parameters than this are not worth a task of their own.
const TASK_LEN: usize = 8 * TILE_LEN;

/// The weights, first moments and second moments. Responses, snapshots and the undo log share them
/// copy-on-write.
pub type DenseState = [Arc<Vec<f32>>; 3];

pub struct DenseShard {
    /// This shard's range of the dense vector.
    pub range: Range<usize>,
    pub state: DenseState,
    /// An earlier state, whose memory is reused if an update cannot be in place.
    spare_state: DenseState,
    /// Each parameter's range of the dense vector, and how it is updated.
    parameters: Vec<(Range<usize>, ParameterKind)>,
    config: DenseConfig,
}

/// The dense gradient of one subtree of the reduction tree.
pub struct SubtreeSum {
    pub micro_batches: MicroBatchRange,
    /// Finite float32, for the shard's range.
    pub values: Bytes,
}

impl DenseShard {
    /// `initial_weights` is the entire dense vector.
    pub fn new(graph: &Graph, config: &DenseConfig, shard: ShardSpec, initial_weights: &[f32]) -> Self {
        let range = shard.get_dense_range(graph.layout.dense_len);
        let state = [initial_weights[range.clone()].to_vec(), vec![0.0; range.len()], vec![0.0; range.len()]];
        let parameters =
            graph.layout.parameters.iter().map(|parameter| (parameter.range.clone(), parameter.kind));
        Self {
            range,
            state: state.map(Arc::new),
            spare_state: DenseState::default(),
            parameters: parameters.collect(),
            config: config.clone(),
        }
    }

    /// Copies the part of `saved_state` that overlaps this shard. It starts at `saved_offset` in the dense
    /// vector.
    pub fn restore_state(&mut self, saved_offset: usize, saved_state: [&[u8]; 3]) {
        for (values, saved) in self.state.iter_mut().zip(saved_state) {
            let destination =
                Arc::make_mut(values).iter_mut().skip(saved_offset.saturating_sub(self.range.start));
            let source = iter_floats(saved).skip(self.range.start.saturating_sub(saved_offset));
            destination.zip(source).for_each(|(value, saved)| *value = saved);
        }
    }

    /// Applies the Adam update that follows `update_count` earlier ones. `subtrees` partition the step's
    /// micro-batches in order, and `lr_factor` is the schedule's factor.
    pub fn apply_gradients(
        &mut self,
        subtrees: &[&SubtreeSum],
        example_count: u32,
        update_count: u64,
        lr_factor: f64,
    ) {
        let adam = AdamStep::new(&self.config, update_count, lr_factor, example_count);
        let sources = [0, 1, 2].map(|index| self.detach_values(index));
        let (parameters, shard_offset, weight_decay) =
            (&self.parameters, self.range.start, self.config.weight_decay as f32);
        let [weights, first_moments, second_moments] =
            self.state.each_mut().map(|values| Arc::make_mut(values).chunks_mut(TASK_LEN));
        let tasks = (0..).step_by(TASK_LEN).zip(weights.zip(first_moments).zip(second_moments));
        run_tasks(tasks, |(task_offset, ((weights, first_moments), second_moments))| {
            let mut state = [weights, first_moments, second_moments];
            let mut gradient_sums = [0.0; TILE_LEN];
            for tile_start in (0..state[0].len()).step_by(TILE_LEN) {
                let (offset, len) = (task_offset + tile_start, TILE_LEN.min(state[0].len() - tile_start));
                let mut tile = state.each_mut().map(|values| &mut values[tile_start..][..len]);
                for (values, source) in tile.iter_mut().zip(&sources) {
                    source.iter().for_each(|source| values.copy_from_slice(&source[offset..][..len]));
                }
                sum_subtrees(subtrees, offset, &mut gradient_sums[..len]);
                let (start, end) = (shard_offset + offset, shard_offset + offset + len);
                for (range, kind) in
                    parameters.iter().filter(|(range, _)| range.start < end && start < range.end)
                {
                    let overlap = range.start.max(start) - start..range.end.min(end) - start;
                    let values = tile.each_mut().map(|values| &mut values[overlap.clone()]);
                    update_parameter(adam, *kind, values, &gradient_sums[overlap], weight_decay);
                }
            }
        });
    }

    /// If `state[index]` is shared, replaces it with memory that is not, and returns the values that the caller must
    /// copy there. Copying them tile by tile during the update saves a pass over memory.
    fn detach_values(&mut self, index: usize) -> Option<Arc<Vec<f32>>> {
        let (values, spare) = (&mut self.state[index], &mut self.spare_state[index]);
        if Arc::get_mut(values).is_some() {
            return None;
        }
        if Arc::get_mut(spare).is_none_or(|spare| spare.len() != values.len()) {
            *spare = Arc::new(vec![0.0; values.len()]);
        }
        std::mem::swap(values, spare);
        Some(spare.clone())
    }
}

fn update_parameter(
    adam: AdamStep,
    kind: ParameterKind,
    [weights, first_moments, second_moments]: [&mut [f32]; 3],
    gradient_sums: &[f32],
    weight_decay: f32,
) {
    if kind == ParameterKind::Statistic {
        return adam.update_running_averages(weights, gradient_sums);
    }
    let weight_decay = if kind == ParameterKind::Weight { weight_decay } else { 0.0 };
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || adam.update_weights(weights, first_moments, second_moments, gradient_sums, weight_decay),
    );
}

/// Fills `sums` with the sum of the `subtrees`' values from `offset` on, added in the order of the reduction
/// tree.
fn sum_subtrees(subtrees: &[&SubtreeSum], offset: usize, sums: &mut [f32]) {
    let get_bytes = |subtree: &SubtreeSum| 4 * offset..subtree.values.len().min(4 * (offset + TILE_LEN));
    let [first, .., last] = subtrees else {
        return bytemuck::cast_slice_mut(sums).copy_from_slice(&subtrees[0].values[get_bytes(subtrees[0])]);
    };
    let (left_range, _) = split_subtree((first.micro_batches.start..last.micro_batches.end).into());
    let (left, right) =
        subtrees.split_at(subtrees.partition_point(|subtree| subtree.micro_batches.start < left_range.end));
    sum_subtrees(left, offset, sums);
    let mut add_bytes = |bytes: &[u8]| {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || sums.iter_mut().zip(iter_floats(bytes)).for_each(|(sum, value)| *sum += value),
        );
    };
    if let [leaf] = right {
        return add_bytes(&leaf.values[get_bytes(leaf)]);
    }
    let mut right_sums = [0.0; TILE_LEN];
    sum_subtrees(right, offset, &mut right_sums[..get_bytes(first).len() / 4]);
    add_bytes(bytemuck::cast_slice(&right_sums));
}
