//! The memory that a worker needs.

use ferrofm_config::Config;
use ferrofm_core::JobResources;
use ferrofm_core::memory::MemoryUse;
use ferrofm_datasets::{Dataset, DatasetSplit, Features, MicroBatchReader};
use ferrofm_engine::{Device, Model, count_parts};
use ferrofm_models::Graph;

/// For a worker that computes `micro_batch_count` micro-batches of each step, on the threads of `resources`.
pub fn estimate_memory(
    config: &Config,
    graph: &Graph,
    dataset: &Dataset,
    features: &Features,
    device: Device,
    micro_batch_count: u32,
    resources: &JobResources,
) -> [MemoryUse; 2] {
    let example_count = u64::from(config.train.batch_size)
        .min(dataset.get_row_count(DatasetSplit::Train))
        .div_ceil(config.train.micro_batch_count.into());
    // Each field looks up at most one distinct row per example.
    let tables = graph.input_spec.iter_fields().map(|(_, table_index)| &graph.input_spec.tables[table_index]);
    let row_value_count: u64 =
        tables.map(|table| example_count.min(table.row_count.into()) * table.get_row_width() as u64).sum();
    // The pulled rows, and their gradients.
    let row_bytes = 2 * 4 * row_value_count;
    let micro_batch_bytes = MicroBatchReader::estimate_memory(dataset, features, example_count) + row_bytes;

    let part_count = count_parts(example_count as usize) as u64 * u64::from(micro_batch_count);
    let thread_count = (resources.thread_pool().current_num_threads() as u64).min(part_count);
    // A thread holds a dense gradient for each level of the reduction tree.
    let gradient_bytes = 4 * graph.layout.dense_len as u64 * u64::from(part_count.bit_width());
    let thread_bytes = Model::estimate_workspace_memory(graph, device, example_count) + gradient_bytes;
    // A micro-batch that is being computed keeps the gradients of all its inputs.
    let input_bytes =
        4 * example_count * graph.nodes[0].output.len() as u64 * thread_count.min(micro_batch_count.into());
    [
        MemoryUse {
            bytes: u64::from(micro_batch_count) * micro_batch_bytes,
            description: "the micro-batches: lower option `batch`, option `lanes` or model.width",
        },
        MemoryUse {
            bytes: thread_count * thread_bytes + input_bytes + 4 * graph.layout.dense_len as u64,
            description: "the model's activations and gradients: lower model.width, the layers' sizes or option `batch`",
        },
    ]
}
