//! One micro-batch's part of a step: reading it, routing its ids, and computing its gradients.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytes::Bytes;
use ferrofm_config::{Config, TrainConfig};
use ferrofm_core::parallel::{TASK_LEN, add_values, map_tasks};
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::reduction_tree::split_subtree;
use ferrofm_core::{MicroBatch, MicroBatchIndex, TableSpec, Watchdog};
use ferrofm_engine::{BatchSums, Gradients, LossOptions};
use ferrofm_models::{Graph, ParameterKind};
use ferrofm_proto::routing::ShardRouting;
use ferrofm_proto::shards::PullResponses;
use ferrofm_proto::{EmbeddingIndices, StepStatistics, TrainSteps};

use crate::interfaces::{BatchSource, GradientModel};
use crate::profiler::{Activity, Profiler};

/// What is constant over all steps of a job.
#[derive(Clone)]
pub struct StepConfig {
    pub(crate) train: TrainConfig,
    pub(crate) step_count: u64,
    tables: Vec<TableSpec>,
    dense_len: usize,
    /// The ranges of the dense vector that have a gradient, in layout order. The others are batch-norm
    /// statistics.
    trainable_ranges: Vec<Range<usize>>,
    /// Negative sampling raises the odds in the training rows. This offset absorbs that, so the model stays
    /// calibrated.
    logit_offset: f32,
}

impl StepConfig {
    pub fn new(config: &Config, graph: &Graph, step_count: u64) -> Self {
        let trainable =
            graph.layout.parameters.iter().filter(|parameter| parameter.kind != ParameterKind::Statistic);
        Self {
            train: config.train.clone(),
            step_count,
            tables: graph.input_spec.tables.clone(),
            dense_len: graph.layout.dense_len,
            trainable_ranges: trainable.map(|parameter| parameter.range.clone()).collect(),
            logit_offset: -libm::log(config.features.negative_sampling_rate) as f32,
        }
    }

    pub(crate) fn get_loss_options(&self, step: u64, index: MicroBatchIndex) -> LossOptions {
        let dropout_seed = Seed::new(self.train.seed, Purpose::Dropout).fold_in(step).fold_in(index.0.into());
        LossOptions { logit_offset: self.logit_offset, dropout_seed }
    }

    pub(crate) fn check_assignment(&self, assignment: &TrainSteps) -> Result<()> {
        let (&TrainSteps { start_step, end_step, .. }, range) =
            (assignment, assignment.get_micro_batch_range());
        let (step_count, micro_batch_count) = (self.step_count, self.train.micro_batch_count);
        ensure!(
            start_step < end_step
                && end_step <= step_count
                && !range.is_empty()
                && range.end <= micro_batch_count,
            "invalid assignment: steps {start_step}..{end_step} of {step_count}, micro-batches {range} of {micro_batch_count}"
        );
        Ok(())
    }
}

/// From a micro-batch's example count and sums, or `None` if it is skipped.
pub fn to_statistics(result: Option<(u32, BatchSums)>) -> StepStatistics {
    let (example_count, BatchSums { loss_sum, weight_sum, .. }) = result.unwrap_or_default();
    StepStatistics { example_count, skipped_count: result.is_none().into(), weight_sum, loss_sum }
}

/// The double-buffered micro-batches of one index.
pub struct MicroBatchStream<Source> {
    pub index: MicroBatchIndex,
    pub source: Source,
    pub current: RoutedBatch,
    pub next: RoutedBatch,
}

/// A micro-batch whose ids have been partitioned among the shards.
#[derive(Default)]
pub struct RoutedBatch {
    /// `None` until a read has succeeded.
    step: Option<u64>,
    pub batch: MicroBatch,
    pub routing: ShardRouting,
}

/// What reading a micro-batch needs, besides its source.
#[derive(Clone, Copy)]
pub struct ReadContext<'a> {
    pub config: &'a StepConfig,
    pub watchdog: &'a Watchdog,
    pub step: u64,
    pub shard_count: usize,
}

impl RoutedBatch {
    fn is_loaded(&self, context: ReadContext) -> bool {
        self.step == Some(context.step) && self.routing.get_shard_count() == context.shard_count
    }

    /// Reads and routes the micro-batch of `context.step`, unless it holds that already.
    pub fn read_from_source(&mut self, source: &mut impl BatchSource, context: ReadContext) -> Result<()> {
        let ReadContext { config, watchdog, step, shard_count } = context;
        if !self.is_loaded(context) {
            let _guard = watchdog.watch_operation("reading the dataset");
            self.step = None;
            source.read_batch(step, &mut self.batch)?;
            self.routing =
                ShardRouting::new(&config.tables, &self.batch.ids, &self.batch.table_offsets, shard_count);
            self.step = Some(step);
        }
        Ok(())
    }
}

/// One micro-batch's statistics and row gradients.
pub struct SparseGradients {
    pub statistics: StepStatistics,
    /// For each shard, its row indices and their gradients in the wire dtype.
    pub shard_rows: Vec<(EmbeddingIndices, Bytes)>,
}

/// The gradients of one subtree of the reduction tree.
pub struct SubtreeGradients {
    /// One for each micro-batch, in index order.
    pub sparse: Vec<SparseGradients>,
    pub dense_sum: Vec<f32>,
}

/// What the micro-batches of one step share.
pub struct StepContext<'a, Model> {
    pub step: u64,
    pub model: &'a Model,
    pub responses: &'a PullResponses,
    /// The micro-batch to which the first row pull of `responses` belongs.
    pub first_index: MicroBatchIndex,
    /// For the micro-batches of the following step.
    pub read_ahead: ReadContext<'a>,
    pub profiler: &'a Profiler,
}

impl<Model: GradientModel> StepContext<'_, Model> {
    /// Computes `streams`, the leaves of one subtree, in parallel, and sums their dense gradients in the
    /// tree's order. Each stream then holds the micro-batch of the following step.
    pub fn compute_subtree_gradients(
        &self,
        streams: &mut [MicroBatchStream<impl BatchSource>],
    ) -> Result<SubtreeGradients> {
        if let [MicroBatchStream { index, source, current, next }] = streams {
            let is_prefetched = next.is_loaded(self.read_ahead);
            let read_next = || {
                let _span = self.profiler.start_span(Activity::ThreadRead);
                next.read_from_source(source, self.read_ahead)
            };
            let compute_gradients = || self.compute_gradients(*index, current);
            // A task with nothing to do would still wake a thread.
            let (gradients, read_result) = if is_prefetched {
                (compute_gradients(), Ok(()))
            } else {
                rayon::join(compute_gradients, read_next)
            };
            let (sparse, dense_sum) = read_result.and(gradients)?;
            std::mem::swap(current, next);
            return Ok(SubtreeGradients { sparse: vec![sparse], dense_sum });
        }
        let (left_range, _) = split_subtree((0..streams.len() as u32).into());
        let (left, right) = streams.split_at_mut(left_range.len());
        let (left, right) =
            rayon::join(|| self.compute_subtree_gradients(left), || self.compute_subtree_gradients(right));
        let (mut left, right) = (left?, right?);
        add_values(&mut left.dense_sum, &right.dense_sum);
        left.sparse.extend(right.sparse);
        Ok(left)
    }

    /// Runs the forward and backward passes of one micro-batch. Returns its row gradients and its dense
    /// gradient.
    fn compute_gradients(
        &self,
        index: MicroBatchIndex,
        routed: &RoutedBatch,
    ) -> Result<(SparseGradients, Vec<f32>)> {
        let _span = self.profiler.start_span(Activity::ThreadCompute);
        let (ReadContext { config, watchdog, shard_count, .. }, RoutedBatch { batch, routing, .. }) =
            (self.read_ahead, routed);
        let TrainConfig { wire_dtype, max_grad_norm, .. } = config.train;
        let rows =
            self.responses.gather_rows((index.0 - self.first_index.0) as usize, routing, wire_dtype)?;
        let (mut row_gradients, mut dense_gradient) = (vec![0.0; rows.len()], vec![0.0; config.dense_len]);
        let options = config.get_loss_options(self.step, index);
        let sums = {
            let _guard = watchdog.watch_operation("the model's computation");
            let gradients = Gradients { rows: &mut row_gradients, dense: &mut dense_gradient };
            self.model.compute_gradients(batch, &rows, &options, gradients)?
        };

        // A micro-batch with a non-finite gradient is skipped, but still pushes: the shards wait for every
        // index.
        let square_sum =
            sums.square_sum.unwrap_or_else(|| sum_squares(&row_gradients) + sum_squares(&dense_gradient));
        if !(sums.loss_sum.is_finite() && square_sum.is_finite()) {
            dense_gradient.fill(0.0);
            let statistics = to_statistics(None);
            let shard_rows =
                ShardRouting::new_empty(&config.tables, shard_count).scatter_rows(Vec::new(), wire_dtype);
            return Ok((SparseGradients { statistics, shard_rows }, dense_gradient));
        }
        if max_grad_norm > 0.0 {
            // The limit is on the mean gradient, and these are sums.
            let max_norm = max_grad_norm as f32 * batch.example_count as f32;
            clip_gradients(
                &mut row_gradients,
                &mut dense_gradient,
                &config.trainable_ranges,
                sums.square_sum,
                max_norm,
            );
        }
        let statistics = to_statistics(Some((batch.example_count as u32, sums)));
        Ok((
            SparseGradients { statistics, shard_rows: routing.scatter_rows(row_gradients, wire_dtype) },
            dense_gradient,
        ))
    }
}

/// Scales the gradients down to a joint L2 norm of at most `max_norm`. The batch-norm statistics in `dense`,
/// which are outside `trainable_ranges`, are neither counted nor scaled. `square_sum` is the squared
/// norm, if the engine has computed it.
fn clip_gradients(
    rows: &mut [f32],
    dense: &mut [f32],
    trainable_ranges: &[Range<usize>],
    square_sum: Option<f32>,
    max_norm: f32,
) {
    let sum_dense_squares =
        || trainable_ranges.iter().map(|range| sum_squares(&dense[range.clone()])).sum::<f32>();
    let norm = square_sum.unwrap_or_else(|| sum_squares(rows) + sum_dense_squares()).sqrt();
    if norm > max_norm {
        let scale_values = |values: &mut [f32]| values.iter_mut().for_each(|value| *value *= max_norm / norm);
        scale_values(rows);
        trainable_ranges.iter().for_each(|range| scale_values(&mut dense[range.clone()]));
    }
}

/// Adds in a fixed order: task by task, each with 32 partial sums so that the compiler can vectorise it.
fn sum_squares(values: &[f32]) -> f32 {
    let sum_task = |values: &[f32]| {
        let ((blocks, remainder), mut partial_sums) = (values.as_chunks::<32>(), [0.0; 32]);
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                for block in blocks {
                    partial_sums.iter_mut().zip(block).for_each(|(sum, value)| *sum += value * value);
                }
            },
        );
        partial_sums.iter().sum::<f32>() + remainder.iter().map(|value| value * value).sum::<f32>()
    };
    map_tasks(values.chunks(TASK_LEN), sum_task).iter().sum()
}
