//! A seeded model and micro-batch. The benchmark and the PyTorch check use it too.

use ferrofm_config::{ModelConfig, ModelKind, Precision};
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::{FeatureKind, FieldLookup, InputSpec, MicroBatch};
use ferrofm_engine::{Device, Gradients, LossOptions, Model, Workspace};
use ferrofm_models::{Graph, ParameterKind};

#[allow(dead_code, reason = "the tests make shapes of their own")]
pub struct Workload {
    pub name: &'static str,
    pub field_count: usize,
    pub value_count: usize,
    /// In one micro-batch.
    pub example_count: usize,
    pub config: ModelConfig,
}

#[allow(dead_code, reason = "the tests make shapes of their own")]
pub fn list_workloads() -> Vec<Workload> {
    use ModelKind::*;
    let create_workload = |name,
                           kind,
                           [field_count, value_count, example_count, embedding_dim]: [usize; 4],
                           mlp: &[usize],
                           cin: &[usize]| {
        let config = ModelConfig {
            kind,
            embedding_dim,
            mlp_sizes: mlp.into(),
            cin_sizes: cin.into(),
            ..ModelConfig::default()
        };
        Workload { name, field_count, value_count, example_count, config }
    };
    vec![
        create_workload("deepfm-small", Deepfm, [26, 13, 128, 10], &[128; 2], &[]),
        create_workload("xdeepfm-small", Xdeepfm, [26, 13, 128, 8], &[128; 3], &[12; 3]),
        create_workload("deepfm-large", Deepfm, [39, 0, 512, 16], &[400; 3], &[]),
        create_workload("xdeepfm-large", Xdeepfm, [39, 0, 512, 10], &[400; 2], &[200; 3]),
        create_workload("autoint", Autoint, [26, 13, 128, 16], &[128; 2], &[]),
    ]
}

/// A recommendation log: two histories of an item, a list, a vector and `label_count` labels.
#[allow(dead_code, reason = "the benchmark has no lists")]
pub fn create_log_spec(config: &ModelConfig, row_count: u32, label_count: usize) -> InputSpec {
    let labels = (0..label_count).map(|index| format!("label_{index}")).collect();
    let mut spec = InputSpec { labels, ..InputSpec::new("") };
    spec.add_feature("image", FeatureKind::Vector { len: 3 });
    let table_index = spec.add_table("tag", row_count, config.get_table_dim());
    spec.add_feature("tags", FeatureKind::IdList { table_index });
    spec.add_id_feature("item", row_count, config.get_table_dim());
    ["viewed", "bought"].into_iter().for_each(|name| spec.add_history_feature(name, 2));
    spec
}

#[derive(Clone)]
pub struct Case {
    #[allow(dead_code, reason = "only the tests read it")]
    pub config: ModelConfig,
    pub graph: Graph,
    pub dense: Vec<f32>,
    /// Every row of every table.
    pub rows: Vec<f32>,
    pub batch: MicroBatch,
    pub options: LossOptions,
}

#[derive(Debug, Default, PartialEq)]
pub struct StepResult {
    pub loss: f64,
    pub row_gradients: Vec<f32>,
    pub dense_gradients: Vec<f32>,
}

impl Case {
    /// Each field has a table of `row_count` rows.
    pub fn new(
        config: &ModelConfig,
        field_count: usize,
        value_count: usize,
        example_count: usize,
        row_count: u32,
    ) -> Self {
        let spec = InputSpec::from_shape(&vec![row_count; field_count], config.get_table_dim(), value_count);
        Self::from_graph(config, Graph::new(config, &spec).unwrap(), example_count)
    }

    /// A table's first rows are the most frequent, and a list has 0 to 5 ids. No parameter is left at 0 or 1. With
    /// several labels, a fifth of each are missing.
    pub fn from_graph(config: &ModelConfig, graph: Graph, example_count: usize) -> Self {
        let (spec, seed) = (&graph.input_spec, Seed::new(7, Purpose::Tests));
        let draw_seeds =
            |stream: u64, len: usize| (0..len as u64).map(move |index| seed.fold_in(stream).fold_in(index));
        let mut dense = graph.layout.create_initial_weights(7, &[0.3]);
        for parameter in graph
            .layout
            .parameters
            .iter()
            .filter(|parameter| parameter.kind != ParameterKind::Weight || parameter.shape[0] == 1)
        {
            for index in parameter.range.clone() {
                dense[index] += seed.fold_in(0).fold_in(index as u64).sample_uniform(0.2);
            }
        }

        let ids = Vec::from_iter(spec.tables.iter().flat_map(|table| 0..table.row_count));
        let mut table_offsets = vec![0];
        spec.tables
            .iter()
            .for_each(|table| table_offsets.push(table_offsets[table_offsets.len() - 1] + table.row_count));
        let fields = (10..).zip(spec.iter_fields()).map(|(stream, (feature, table_index))| {
            let mut list_offsets = Vec::new();
            if feature.kind.is_list() {
                list_offsets.push(0);
                draw_seeds(1000 + stream, example_count).for_each(|draw| {
                    list_offsets.push(list_offsets[list_offsets.len() - 1] + draw.sample_index(6) as u32)
                });
            }
            let row_count = spec.tables[table_index].row_count as f32;
            let sample_row =
                |draw: Seed| table_offsets[table_index] + (draw.sample_fraction().powi(2) * row_count) as u32;
            let id_count = list_offsets.last().map_or(example_count, |&end| end as usize);
            FieldLookup {
                inverse_indices: draw_seeds(stream, id_count).map(sample_row).collect(),
                list_offsets,
            }
        });
        let batch = MicroBatch {
            example_count,
            fields: fields.collect(),
            ids,
            table_offsets,
            values: draw_seeds(3, example_count * spec.count_values())
                .map(|draw| draw.sample_uniform(1.0))
                .collect(),
            labels: draw_seeds(4, example_count * spec.labels.len())
                .map(|draw| match spec.labels.len() > 1 && draw.fold_in(0).sample_index(5) == 0 {
                    true => f32::NAN,
                    false => draw.sample_index(2) as f32,
                })
                .collect(),
            weights: draw_seeds(5, example_count).map(|draw| 0.5 + draw.sample_fraction()).collect(),
            group_ids: Vec::new(),
        };
        let bound = (spec.count_fields() as f32).sqrt().recip();
        let rows = draw_seeds(1, batch.ids.len() * (1 + config.get_table_dim()))
            .map(|draw| draw.sample_uniform(bound))
            .collect();
        let options = LossOptions { logit_offset: 0.25, dropout_seed: seed.fold_in(6) };
        Self { config: config.clone(), graph, dense, rows, batch, options }
    }

    pub fn create_model(&self, device: Device) -> Model {
        let mut model = Model::new(&self.graph, device, Precision::Fp32).unwrap();
        self.load_weights(&mut model);
        model
    }

    pub fn load_weights(&self, model: &mut Model) {
        model.load_weights(|weights| weights.copy_from_slice(&self.dense)).unwrap();
    }

    /// Where `result` has to grow, it starts as NaN.
    pub fn compute_gradients(&self, model: &Model, workspace: &mut Workspace, result: &mut StepResult) {
        result.row_gradients.resize(self.rows.len(), f32::NAN);
        result.dense_gradients.resize(self.dense.len(), f32::NAN);
        let gradients = Gradients { rows: &mut result.row_gradients, dense: &mut result.dense_gradients };
        result.loss = model
            .compute_gradients(workspace, &self.batch, &self.rows, &self.options, gradients)
            .unwrap()
            .loss_sum;
    }

    pub fn compute_logits(&self, model: &Model, workspace: &mut Workspace) -> Vec<f32> {
        let mut logits = vec![f32::NAN; self.batch.labels.len()];
        model.compute_logits(workspace, &self.batch, &self.rows, &mut logits).unwrap();
        logits
    }
}
