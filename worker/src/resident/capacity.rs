//! Divides the device's memory among the tables, the row groups and the loaded micro-batches.

use anyhow::{Result, bail, ensure};
use ferrofm_datasets::{DatasetSplit, OOV_ID, OOV_SAMPLE_DIVISOR};
use ferrofm_engine::{FieldSpec, ResidentLayout, ResidentModel};

use super::create_samplers;
use crate::job::WorkerJob;

/// About this many look-ups are loaded and sorted at once, which hides the cost of the sort's launches.
const TARGET_LOOKUP_COUNT: usize = 1 << 23;
/// The host prepares at most this many micro-batches before the device starts on them.
const MAX_LOADED_BATCH_COUNT: usize = 256;
/// The share of the free memory that may be used. The rest is for cuBLAS, the driver and other processes.
const USABLE_PERCENT: usize = 85;
/// The largest key is reserved.
const MAX_KEY_COUNT: usize = u32::MAX as usize - 1;

pub struct Capacity {
    pub layout: ResidentLayout,
    /// The most steps that are loaded at once.
    pub chunk_step_count: u64,
    /// Whether the device holds only some of the tables' rows.
    pub is_cached: bool,
}

impl Capacity {
    /// `max_table_bytes` is the user's limit. Fails if even one step does not fit, or if the device cannot read the inputs.
    pub fn new(job: &WorkerJob, free_bytes: usize, max_table_bytes: Option<u64>) -> Result<Self> {
        let WorkerJob { spec, config, graph, dataset, features, .. } = job;
        ensure!(
            !graph.input_spec.has_lists() && graph.input_spec.labels.len() == 1,
            "only a model with one label and no lists or histories can keep its parameters on a device"
        );
        let (tables, row_group_size, samplers) =
            (&graph.input_spec.tables, dataset.get_row_group_size(), create_samplers(job));
        let step_example_count: usize =
            samplers.iter().map(|sampler| sampler.get_max_example_count().max(1)).sum();
        let mut chunk_step_count = (TARGET_LOOKUP_COUNT / (step_example_count * tables.len().max(1)))
            .min(MAX_LOADED_BATCH_COUNT / samplers.len())
            .max(1);
        let chunk_example_count = chunk_step_count * step_example_count;
        // A second copy is for the engine that works with the shards, and for the columns' padding.
        let working_bytes =
            2 * ResidentModel::estimate_memory(graph, config, spec.step_count, chunk_example_count);

        // In each epoch that it touches, a micro-batch index can begin and end within a row group.
        let epoch_count = samplers[0].get_epoch(chunk_step_count as u64) as usize + 2;
        let row_group_count = [DatasetSplit::Train, DatasetSplit::Valid]
            .map(|split| dataset.get_row_group_count(split) as usize);
        let row_group_count = row_group_count.iter().sum::<usize>();
        let min_row_group_count =
            row_group_count.min(chunk_example_count / row_group_size + 3 * epoch_count * samplers.len());
        let row_group_bytes = 4 * row_group_size * (tables.len() + graph.input_spec.count_values() + 2);
        let spare_bytes = (free_bytes / 100 * USABLE_PERCENT)
            .saturating_sub(working_bytes + min_row_group_count * row_group_bytes);

        let record_bytes = 4 * ResidentModel::get_record_len(graph, config);
        let table_row_count = graph.input_spec.count_table_rows() as usize;
        // A step of several micro-batches takes one more word for each row.
        let row_capacity = (spare_bytes / (record_bytes + 4))
            .min(max_table_bytes.map_or(usize::MAX, |bytes| bytes as usize / record_bytes))
            .min(table_row_count.min(MAX_KEY_COUNT));
        let step_row_count: usize =
            tables.iter().map(|table| step_example_count.min(table.row_count as usize)).sum();
        if spare_bytes == 0 || row_capacity < step_row_count {
            bail!(
                "a step needs {} KiB for its table rows and {} MiB more, and the device has {} MiB free: \
                 raise option `device_memory` if it is given, or lower option `batch`",
                (step_row_count * record_bytes).div_ceil(1 << 10),
                (working_bytes + min_row_group_count * row_group_bytes) >> 20,
                free_bytes >> 20
            );
        }
        let is_cached = row_capacity < table_row_count;
        if is_cached {
            chunk_step_count = chunk_step_count.min(row_capacity / step_row_count);
        }
        // Holding only a part of the dataset would gain little, since an epoch reads each row group once.
        let extra_bytes = (row_group_count - min_row_group_count) * row_group_bytes;
        let has_whole_dataset = extra_bytes <= spare_bytes - row_capacity * (record_bytes + 4)
            && row_group_count * row_group_size <= MAX_KEY_COUNT;

        let mut first_key = 0;
        let fields = tables.iter().zip(features.list_oov_rules()).map(|(table, rule)| {
            let next_key = if is_cached { 0 } else { first_key + table.row_count };
            FieldSpec {
                first_key: std::mem::replace(&mut first_key, next_key),
                first_oov_sample_id: rule.map_or(u32::MAX, |rule| rule.first_id),
                oov_column_index: rule.map_or(0, |rule| rule.column_index),
            }
        });
        let layout = ResidentLayout {
            row_capacity,
            fields: fields.collect(),
            row_group_capacity: if has_whole_dataset { row_group_count } else { min_row_group_count },
            row_group_size,
            oov_id: OOV_ID,
            oov_sample_divisor: OOV_SAMPLE_DIVISOR,
            step_count: spec.step_count,
            prior_dense_step_count: spec.prior_dense_step_count,
        };
        Ok(Self { layout, chunk_step_count: chunk_step_count as u64, is_cached })
    }
}
