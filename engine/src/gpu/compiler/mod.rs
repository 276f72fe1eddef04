//! Compiles a program to fused kernels and matrix products, for any number of examples.
//!
//! `instructions` translates the program to a [`dataflow`] graph, `schedule` groups that into launches, and `source`
//! writes the kernels. No part knows any architecture.

mod buffers;
mod dataflow;
mod definitions;
mod instructions;
mod matmul;
mod schedule;
mod source;

use ferrofm_config::Precision;
use ferrofm_models::program::{InputShape, WriteMode};
use ferrofm_models::{Graph, Program, compile_graph};

use super::abi::{BLOCK_SIZE, Params};
use super::runtime::{Dtype, MatMul, Matrix, Module, Operation};
use dataflow::{Node, NodeIndex, NodeKind, Shape, Size, StoredMatrix, format_read, mask_padding};
pub use definitions::ResidentDefinitions;
use instructions::Translator;
use schedule::{Schedule, Stage};
use source::{Task, format_kernel_name};

/// The number of blocks that share a sum of squares.
const PARTIAL_COUNT: usize = BLOCK_SIZE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Its result is the dense gradient. It also leaves the rows' gradients and the sums: see `gradients.cu`.
    Training,
    /// Its result is the logits, `[labels, columns]`.
    Inference,
}

pub struct Plan {
    pub source: String,
    pub kernel_names: Vec<String>,
    /// The contents of [`Params::constants`].
    pub constants: Vec<i32>,
    pub input_shape: InputShape,
    pub label_count: usize,
    pub has_shared_table: bool,
    nodes: Vec<Node>,
    schedule: Schedule,
    result_index: NodeIndex,
    allows_tf32: bool,
}

impl Plan {
    pub fn new(
        graph: &Graph,
        precision: Precision,
        pass: Pass,
        resident: Option<&ResidentDefinitions>,
    ) -> Self {
        let program = compile_graph(graph);
        let mut translator =
            Translator::new(&program, if precision == Precision::Bf16 { Dtype::Bf16 } else { Dtype::F32 });
        let InputShape { field_count, value_count, .. } = program.input_shape;
        let inputs = translator.buffers.dataflow.add_task(
            buffers::get_output_shape(program.inputs),
            Size::new(field_count + value_count, true),
            "gather_inputs(p, block, output)",
        );
        translator.buffers.write_node(program.inputs, WriteMode::Assign, inputs);
        translator.translate_instructions(&program.on_load);
        let (outputs, accessors) = match pass {
            Pass::Training => add_training_pass(&mut translator, &program),
            Pass::Inference => (vec![add_inference_pass(&mut translator, &program)], String::new()),
        };

        let nodes = translator.buffers.dataflow.nodes;
        let schedule = schedule::schedule_nodes(&nodes, &outputs);
        let source = definitions::format_definitions(graph, &program, pass, resident)
            + &source::format_schedule(&nodes, &schedule)
            + &accessors;
        let kernel_names =
            source.lines().filter_map(|line| line.strip_prefix("KERNEL(")?.strip_suffix(") {"));
        Self {
            kernel_names: kernel_names.map(Into::into).collect(),
            source,
            constants: translator.constants,
            input_shape: program.input_shape,
            label_count: program.logits.len(),
            has_shared_table: definitions::has_shared_table(graph),
            nodes,
            schedule,
            result_index: outputs[0],
            allows_tf32: precision == Precision::Tf32,
        }
    }

    /// The rows of a micro-batch's matrix: its keys, values, labels and weights.
    pub fn count_matrix_rows(&self) -> usize {
        self.input_shape.field_count + self.input_shape.value_count + self.label_count + 1
    }

    pub fn count_scratch_bytes(&self, column_count: usize) -> usize {
        self.schedule.scratch_bytes.evaluate(column_count)
    }

    /// Kernels index a node's elements with 32 bits.
    pub fn get_max_column_count(&self) -> usize {
        let lens =
            self.nodes.iter().filter(|node| node.is_stored).map(|node| node.shape.get_size().per_column);
        i32::MAX as usize / lens.fold(self.count_matrix_rows(), usize::max)
    }

    /// The offset of the pass's result in the scratch memory, and its length, in floats.
    pub fn locate_result(&self, column_count: usize) -> (usize, usize) {
        let len = self.nodes[self.result_index].shape.get_size().evaluate(column_count);
        (self.schedule.offsets[self.result_index].evaluate(column_count) / size_of::<f32>(), len)
    }

    pub fn list_operations(&self, module: &Module, params: Params) -> Vec<Operation> {
        let column_count = params.get_column_count();
        let locate_matrix = |StoredMatrix { node_index, offset, shape, is_transposed }| {
            let Node { ref kind, shape: Shape { is_per_example, .. }, dtype, .. } = self.nodes[node_index];
            let [offset, row_len] =
                [offset, shape[1]].map(|len| Size::new(len, is_per_example).evaluate(column_count));
            let start = match kind {
                NodeKind::Weights => params.weights,
                _ => params.scratch + self.schedule.offsets[node_index].evaluate(column_count) as u64,
            };
            Matrix {
                address: start + (offset * dtype.count_bytes()) as u64,
                dtype,
                shape: [shape[0], row_len],
                is_transposed,
            }
        };
        let create_operation = |(stage_index, stage): (usize, &Stage)| match *stage {
            Stage::Kernel(ref node_indices) => {
                let block_counts = node_indices
                    .iter()
                    .map(|&index| Task::new(&self.nodes[index]).count_blocks(column_count));
                module.create_launch(&format_kernel_name(stage_index), block_counts.sum(), params)
            }
            Stage::MatMul(node_index) => {
                let NodeKind::MatMul { left, right, output_shape } = self.nodes[node_index].kind else {
                    unreachable!("the stage is a matrix product")
                };
                let output =
                    StoredMatrix { node_index, offset: 0, shape: output_shape, is_transposed: false };
                let [left, right, output] = [left, right, output].map(locate_matrix);
                Operation::MatMul(MatMul { left, right, output, allows_tf32: self.allows_tf32 })
            }
        };
        self.schedule.stages.iter().enumerate().map(create_operation).collect()
    }
}

/// The expression for the logit of the label `i`.
fn format_logit(translator: &Translator, program: &Program) -> String {
    let logits = program.logits.iter().enumerate().rev();
    logits.fold("0.0f".to_owned(), |rest, (label_index, &logits)| {
        format!("(i == {label_index} ? {} : {rest})", translator.buffers.read_element(logits, "0"))
    })
}

fn add_inference_pass(translator: &mut Translator, program: &Program) -> NodeIndex {
    translator.translate_instructions(&program.inference);
    let (shape, logit) =
        (Shape { len: program.logits.len(), is_per_example: true }, format_logit(translator, program));
    translator.buffers.dataflow.add_stored_map(shape, Dtype::F32, &logit)
}

/// Returns the outputs, the dense gradient first, and the definitions through which hand-written kernels find them.
fn add_training_pass(translator: &mut Translator, program: &Program) -> (Vec<NodeIndex>, String) {
    let (training, label_count) = (&program.training, program.logits.len());
    translator.translate_instructions(&training.prologue);
    translator.translate_instructions(&training.forward);

    let (shape, logit) =
        (Shape { len: label_count, is_per_example: true }, format_logit(translator, program));
    let main_logit = translator.buffers.read_element(program.logits[0], "0");
    let dataflow = &mut translator.buffers.dataflow;
    let gradient = mask_padding(&format!("compute_loss_gradient(p, i, e, {logit})"));
    let derivatives = dataflow.add_stored_map(shape, Dtype::F32, &gradient);
    let loss_sum = dataflow.add_example_sum(1, &format!("compute_main_loss(p, e, {main_logit})"));
    let weight_sum = dataflow.add_example_sum(1, "get_main_weight(p, e)");
    for (label_index, &gradient) in training.logit_gradients.iter().enumerate() {
        translator.buffers.write_expression(
            gradient,
            WriteMode::Add,
            &format_read(derivatives, &label_index.to_string()),
        );
    }
    translator.translate_instructions(&training.backward);
    translator.translate_instructions(&training.epilogue);

    let input_gradient = translator.buffers.read_element(training.input_gradients, "i");
    let dense_gradient = format_read(translator.buffers.get_version(Program::WEIGHT_GRADIENTS_INDEX), "i");
    let dataflow = &mut translator.buffers.dataflow;
    let dense_shape =
        Shape { len: program.buffers[Program::WEIGHT_GRADIENTS_INDEX].len, is_per_example: false };
    let dense = dataflow.add_stored_map(dense_shape, Dtype::F32, &dense_gradient);
    let InputShape { field_count, row_width, .. } = program.input_shape;
    let quad_count = field_count * row_width.div_ceil(4);
    let lookups = dataflow.add_task(
        Shape { len: 4 * quad_count, is_per_example: true },
        Size::new(field_count, true),
        &format!("transpose_gradients(p, block, output, [&](u32 i, int e) {{ return {input_gradient}; }})"),
    );

    // These work in place, so each names its predecessor in a comment.
    let nothing = Shape { len: 0, is_per_example: false };
    let summed = ["1", "CHUNK_LEN"].into_iter().fold(lookups, |predecessor, stride| {
        let call = format!(
            "sum_gradients<{stride}>(p, block, node_{lookups}_data(p)) /* after node_{predecessor} */"
        );
        dataflow.add_task(nothing, Size::new(quad_count, true), &call)
    });
    let [row_partials, dense_partials] = [
        format!("sum_row_squares(p, block, output, node_{lookups}_data(p)) /* after node_{summed} */"),
        format!("sum_dense_squares(p, block, output, node_{dense}_data(p))"),
    ]
    .map(|call| {
        let shape = Shape { len: PARTIAL_COUNT, is_per_example: false };
        dataflow.add_task(shape, Size::new(PARTIAL_COUNT * BLOCK_SIZE, false), &call)
    });
    let call = format!(
        "finish_batch(p, block, *node_{loss_sum}_data(p), *node_{weight_sum}_data(p), node_{row_partials}_data(p), \
         node_{dense_partials}_data(p))"
    );
    let finished = dataflow.add_task(nothing, Size::new(BLOCK_SIZE, false), &call);
    let accessors = format!(
        "DEVICE float* get_lookup_gradients(const Params& p) {{ return node_{lookups}_data(p); }}\n\
         DEVICE float* get_dense_gradient(const Params& p) {{ return node_{dense}_data(p); }}\n"
    );
    (vec![dense, lookups, finished], accessors)
}
