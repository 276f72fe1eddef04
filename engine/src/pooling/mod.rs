//! Pools each list into one more table row, so that an engine sees one id per field.
//!
//! A pooled row is a weighted sum of the rows of the list's entries: their mean, unless `attention` gives the weights.
//! This runs on the host for every device. Its time and memory follow the number of entries.

mod attention;
mod weighted_sums;

use std::iter::{repeat_n, zip};

use anyhow::Result;
use ferrofm_core::MicroBatch;
use ferrofm_models::Graph;

use crate::batch::{Gradients, Inputs, LossOptions};
use crate::device::Device;
use attention::{Attention, AttentionWorkspace};
use weighted_sums::WeightedLists;

pub struct Pooling {
    row_width: usize,
    lists: Vec<ListField>,
}

struct ListField {
    field_index: usize,
    attention: Option<Attention>,
}

#[derive(Default)]
pub struct PoolingWorkspace {
    /// The batch's rows, then for each list field the pooled row of each example.
    rows: Vec<f32>,
    /// The indices of the pooled rows in `rows`.
    pooled_indices: Vec<u32>,
    /// For each list field, the weight of each entry.
    entry_weights: Vec<Vec<f32>>,
    attention: AttentionWorkspace,
}

impl Pooling {
    pub fn new(graph: &Graph, device: Device) -> Result<Self> {
        let mut lists = Vec::new();
        for (field_index, (feature, _)) in graph.input_spec.iter_fields().enumerate() {
            if feature.kind.is_list() {
                let scorer = graph.history_scorers.iter().find(|scorer| scorer.field_index == field_index);
                let attention =
                    scorer.map(|scorer| Attention::new(scorer, &graph.layout, device)).transpose()?;
                lists.push(ListField { field_index, attention });
            }
        }
        Ok(Self { row_width: graph.get_row_width(), lists })
    }

    /// `weights` is the model's whole flat vector.
    pub fn load_weights(&mut self, weights: &[f32]) -> Result<()> {
        let mut attentions = self.lists.iter_mut().filter_map(|list| list.attention.as_mut());
        attentions.try_for_each(|attention| attention.load_weights(weights))
    }

    /// `batch` has one or more examples.
    pub fn pool_lists<'a>(
        &self,
        workspace: &'a mut PoolingWorkspace,
        batch: &'a MicroBatch,
        rows: &[f32],
    ) -> Result<Inputs<'a>> {
        let (row_width, example_count) = (self.row_width, batch.example_count);
        let pooled_count = self.lists.len() * example_count;
        workspace.rows.resize(rows.len() + pooled_count * row_width, 0.0);
        let (copied_rows, pooled_rows) = workspace.rows.split_at_mut(rows.len());
        copied_rows.copy_from_slice(rows);
        workspace.pooled_indices.clear();
        workspace.pooled_indices.extend(batch.ids.len() as u32..(batch.ids.len() + pooled_count) as u32);
        workspace.entry_weights.resize_with(self.lists.len(), Vec::new);

        let outputs =
            zip(&mut workspace.entry_weights, pooled_rows.chunks_exact_mut(example_count * row_width));
        for (list, (weights, pooled_rows)) in zip(&self.lists, outputs) {
            let lookup = &batch.fields[list.field_index];
            if let Some(attention) = &list.attention {
                attention.compute_weights(&mut workspace.attention, batch, rows, weights)?;
            } else {
                weights.clear();
                for len in lookup.iter_list_ranges().map(|range| range.len()) {
                    weights.extend(repeat_n((len as f32).recip(), len));
                }
            }
            WeightedLists { lookup, weights, row_width }.sum_rows(rows, pooled_rows);
        }
        let mut inputs = Inputs::from_batch(batch, &workspace.rows);
        for (list, indices) in zip(&self.lists, workspace.pooled_indices.chunks_exact(example_count)) {
            inputs.inverse_indices[list.field_index] = indices;
        }
        Ok(inputs)
    }

    /// `input_gradients` are those of the rows that [`Self::pool_lists`] last returned with this `workspace`. Writes the
    /// gradients of the batch's own rows, and the scorers' part of the dense gradient.
    pub fn backpropagate_lists(
        &self,
        workspace: &mut PoolingWorkspace,
        batch: &MicroBatch,
        input_gradients: &[f32],
        options: &LossOptions,
        mut gradients: Gradients,
    ) -> Result<()> {
        let (direct_gradients, pooled_gradients) = input_gradients.split_at(gradients.rows.len());
        gradients.rows.copy_from_slice(direct_gradients);
        let rows = &workspace.rows[..direct_gradients.len()];
        let parts = zip(
            &workspace.entry_weights,
            pooled_gradients.chunks_exact(batch.example_count * self.row_width),
        );
        for (list, (weights, pooled_gradients)) in zip(&self.lists, parts) {
            let lists =
                WeightedLists { lookup: &batch.fields[list.field_index], weights, row_width: self.row_width };
            lists.backpropagate_to_rows(pooled_gradients, gradients.rows);
            if let Some(attention) = &list.attention {
                let score_gradients = attention::backpropagate_softmax(lists, rows, pooled_gradients);
                attention.backpropagate_scores(
                    &mut workspace.attention,
                    batch,
                    rows,
                    &score_gradients,
                    options,
                    &mut gradients,
                )?;
            }
        }
        Ok(())
    }
}
