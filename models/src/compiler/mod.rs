//! Compiles a graph to a program: `forward` lowers each operation to kernels, and `gradient` differentiates it.

mod emitter;
mod forward;
mod gradient;

use crate::graph::{Graph, Node, Op};
use crate::program::{InputShape, Program, TrainingProgram};
use emitter::Emitter;
use forward::emit_forward;
use gradient::emit_gradient;

pub fn compile_graph(graph: &Graph) -> Program {
    let mut emitter = Emitter::new(graph);
    // The nodes that depend on the weights alone run once per step, and the others once per tile of examples.
    let (example_nodes, weight_nodes): (Vec<&Node>, Vec<&Node>) =
        graph.nodes.iter().partition(|node| node.output.is_per_example);
    let logits = || graph.outputs.iter().map(|output| output.logits);
    let inputs = graph.nodes[0].output;

    weight_nodes.iter().for_each(|node| emit_forward(&mut emitter, node, false));
    let on_load = emitter.take_instructions();

    example_nodes.iter().for_each(|node| emit_forward(&mut emitter, node, false));
    let (inference, forward_buffer_count) = (emitter.take_instructions(), emitter.buffers.len());

    // These gradients accumulate over all tiles.
    weight_nodes.iter().for_each(|node| _ = emitter.get_initialized_gradient(node.output));
    let prologue = emitter.take_instructions();

    example_nodes.iter().for_each(|node| emit_forward(&mut emitter, node, true));
    let logit_gradients = logits().map(|logits| emitter.get_initialized_gradient(logits)).collect();
    let forward = emitter.take_instructions();

    example_nodes.iter().rev().for_each(|node| emit_gradient(&mut emitter, node));
    let input_gradients = emitter.get_initialized_gradient(inputs);
    let backward = emitter.take_instructions();

    weight_nodes.iter().rev().for_each(|node| emit_gradient(&mut emitter, node));
    let epilogue = emitter.take_instructions();

    let spec = &graph.input_spec;
    Program {
        input_shape: InputShape {
            field_count: spec.count_fields(),
            row_width: graph.get_row_width(),
            value_count: spec.count_values(),
        },
        inputs: emitter.get_value(inputs),
        logits: logits().map(|logits| emitter.get_value(logits)).collect(),
        buffers: emitter.buffers,
        index_lists: emitter.index_lists,
        forward_buffer_count,
        on_load,
        inference,
        training: TrainingProgram { prologue, forward, logit_gradients, backward, input_gradients, epilogue },
        dropout_unit_count: graph.dropout_unit_count,
        has_batch_norm: graph.nodes.iter().any(|node| matches!(node.op, Op::BatchNormRelu { .. })),
    }
}
