//! The weights of a history's entries: the softmax of the scores that a [`HistoryScorer`] gives them.
//!
//! The scorer is a graph like any other, whose examples are the entries, so a CPU engine runs it.

use std::iter::{repeat_n, zip};
use std::ops::Range;

use anyhow::Result;
use ferrofm_config::Precision;
use ferrofm_core::MicroBatch;
use ferrofm_core::math::compute_exp;
use ferrofm_models::ParameterLayout;
use ferrofm_models::graph::HistoryScorer;

use super::weighted_sums::WeightedLists;
use crate::backend::{Engine, EngineWorkspace};
use crate::batch::{Gradients, Inputs, Loss, LossOptions, Targets};
use crate::device::{Device, DeviceChoice};

pub struct Attention {
    field_index: usize,
    candidate_field_index: usize,
    /// The scorer's part of the model's flat vector.
    dense_range: Range<usize>,
    engine: Engine,
}

#[derive(Default)]
pub struct AttentionWorkspace {
    engine: EngineWorkspace,
    entries: EntryInputs,
    row_gradients: Vec<f32>,
}

/// What the scorer reads for each entry, besides the entry's own row.
#[derive(Default)]
struct EntryInputs {
    candidate_indices: Vec<u32>,
    recencies: Vec<f32>,
    /// The recencies of the longest list so far. Those of any other list are a suffix of them.
    longest_recencies: Vec<f32>,
}

impl Attention {
    pub fn new(scorer: &HistoryScorer, layout: &ParameterLayout, device: Device) -> Result<Self> {
        let host = if device.is_cuda() { Device::open(DeviceChoice::Cpu)? } else { device };
        Ok(Self {
            field_index: scorer.field_index,
            candidate_field_index: scorer.candidate_field_index,
            dense_range: scorer.get_dense_range(layout),
            engine: Engine::new(&scorer.graph, host, Precision::Fp32)?,
        })
    }

    /// `weights` is the model's whole flat vector.
    pub fn load_weights(&mut self, weights: &[f32]) -> Result<()> {
        self.engine
            .load_weights(|own_weights| own_weights.copy_from_slice(&weights[self.dense_range.clone()]))
    }

    fn build_inputs<'a>(
        &self,
        entries: &'a mut EntryInputs,
        batch: &'a MicroBatch,
        rows: &'a [f32],
    ) -> Inputs<'a> {
        let EntryInputs { candidate_indices, recencies, longest_recencies } = entries;
        let (history, candidates) =
            (&batch.fields[self.field_index], &batch.fields[self.candidate_field_index]);
        candidate_indices.clear();
        recencies.clear();
        for (range, &candidate_index) in zip(history.iter_list_ranges(), &candidates.inverse_indices) {
            if longest_recencies.len() < range.len() {
                *longest_recencies =
                    (1..=range.len()).rev().map(|rank| (rank as f32).sqrt().recip()).collect();
            }
            candidate_indices.extend(repeat_n(candidate_index, range.len()));
            recencies.extend_from_slice(&longest_recencies[longest_recencies.len() - range.len()..]);
        }
        let inverse_indices = vec![candidate_indices, &history.inverse_indices[..]];
        Inputs { example_count: recencies.len(), rows, inverse_indices, values: recencies }
    }

    /// Sets `weights` to the weight of each entry.
    pub fn compute_weights(
        &self,
        workspace: &mut AttentionWorkspace,
        batch: &MicroBatch,
        rows: &[f32],
        weights: &mut Vec<f32>,
    ) -> Result<()> {
        let inputs = self.build_inputs(&mut workspace.entries, batch, rows);
        weights.resize(inputs.example_count, 0.0);
        if !weights.is_empty() {
            self.engine.compute_logits(&mut workspace.engine, &inputs, weights)?;
        }
        batch.fields[self.field_index]
            .iter_list_ranges()
            .for_each(|range| apply_softmax(&mut weights[range]));
        Ok(())
    }

    /// Adds to the rows' gradients, and writes the scorer's part of the dense gradient. It computes the scorer's forward
    /// pass again, which takes less memory than keeping its activations.
    pub fn backpropagate_scores(
        &self,
        workspace: &mut AttentionWorkspace,
        batch: &MicroBatch,
        rows: &[f32],
        score_gradients: &[f32],
        options: &LossOptions,
        gradients: &mut Gradients,
    ) -> Result<()> {
        let dense = &mut gradients.dense[self.dense_range.clone()];
        if score_gradients.is_empty() {
            dense.fill(0.0);
            return Ok(());
        }
        let inputs = self.build_inputs(&mut workspace.entries, batch, rows);
        let targets = Targets {
            loss: Loss::Linear,
            example_count: inputs.example_count,
            labels: score_gradients,
            weights: &[],
            options: *options,
        };
        workspace.row_gradients.resize(rows.len(), 0.0);
        let own_gradients = Gradients { rows: &mut workspace.row_gradients, dense };
        self.engine.compute_gradients(&mut workspace.engine, &inputs, &targets, own_gradients)?;
        zip(&mut *gradients.rows, &workspace.row_gradients).for_each(|(sum, term)| *sum += term);
        Ok(())
    }
}

fn apply_softmax(scores: &mut [f32]) {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = compute_exp(*score - max));
    let scale = scores.iter().sum::<f32>().recip();
    scores.iter_mut().for_each(|score| *score *= scale);
}

/// Returns the gradient of each entry's score, where the weights of `lists` are the softmax of the scores.
pub fn backpropagate_softmax(lists: WeightedLists, rows: &[f32], pooled_gradients: &[f32]) -> Vec<f32> {
    let mut all_gradients = lists.backpropagate_to_weights(rows, pooled_gradients);
    for range in lists.lookup.iter_list_ranges() {
        let (weights, gradients) = (&lists.weights[range.clone()], &mut all_gradients[range]);
        let mean: f32 = zip(weights, &*gradients).map(|(weight, gradient)| weight * gradient).sum();
        zip(weights, gradients).for_each(|(weight, gradient)| *gradient = weight * (*gradient - mean));
    }
    all_gradients
}
