//! A resident model on seeded data, and what its steps ask of the device.

use ferrofm_config::{Config, Precision};
use ferrofm_core::InputSpec;
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_engine::{
    Device, DeviceChoice, FieldSpec, LossOptions, OperationCounts, ResidentBatch, ResidentLayout,
    ResidentModel,
};
use ferrofm_models::Graph;
use ferrofm_optimizers::LearningRateSchedule;

use crate::case::{Workload, list_workloads};

const TABLE_ROW_COUNT: usize = 10;
const STEP_COUNT: u64 = 100;

struct ResidentCase {
    model: ResidentModel,
    schedule: LearningRateSchedule,
    step: u64,
    example_count: u32,
}

impl ResidentCase {
    /// Slot 0 has ordinary rows, and in slot 1 every weight is NaN.
    fn new(workload_name: &str, precision: Precision, example_count: usize) -> Self {
        let workload = list_workloads().into_iter().find(|workload| workload.name == workload_name);
        let Workload { field_count, value_count, config: model_config, .. } = workload.unwrap();
        let mut config = Config { model: model_config, ..Config::default() };
        (config.train.precision, config.train.micro_batch_count) = (precision, 1);
        let spec = InputSpec::from_shape(
            &vec![TABLE_ROW_COUNT as u32; field_count],
            config.model.get_table_dim(),
            value_count,
        );
        let graph = Graph::new(&config.model, &spec).unwrap();
        let create_field = |index| FieldSpec {
            first_key: (index * TABLE_ROW_COUNT) as u32,
            first_oov_sample_id: u32::MAX,
            oov_column_index: 0,
        };
        let layout = ResidentLayout {
            row_capacity: field_count * TABLE_ROW_COUNT,
            fields: (0..field_count).map(create_field).collect(),
            row_group_capacity: 2,
            row_group_size: example_count,
            oov_id: 0,
            oov_sample_divisor: 1,
            step_count: STEP_COUNT,
            prior_dense_step_count: 0,
        };
        let mut model =
            ResidentModel::new(&graph, &config, Device::open(DeviceChoice::CudaEmulated).unwrap(), layout)
                .unwrap();

        let zeros = vec![0.0; graph.layout.dense_len];
        model
            .write_dense_state(&[graph.layout.create_initial_weights(0, &[0.5]), zeros.clone(), zeros])
            .unwrap();
        let (seed, mut record) =
            (Seed::new(0, Purpose::Tests), vec![0.0; ResidentModel::get_record_len(&graph, &config)]);
        ferrofm_optimizers::RowOptimizer::new(&config, &spec.tables[0]).initialize_record(&mut record, seed);
        model.write_records(0, &record.repeat(field_count * TABLE_ROW_COUNT)).unwrap();
        for (slot, weight) in [1.0, f32::NAN].into_iter().enumerate() {
            let ids = (0..field_count * example_count)
                .map(|index| seed.fold_in(index as u64).sample_index(TABLE_ROW_COUNT as u64));
            let mut words = Vec::from_iter(ids.map(|id| id as u32));
            words.resize((field_count + value_count + 1) * example_count, 0);
            words.resize(words.len() + example_count, weight.to_bits());
            model.write_row_group(slot, &words).unwrap();
        }
        let schedule = LearningRateSchedule::new(&config.train, STEP_COUNT, Vec::new());
        Self { model, schedule, step: 0, example_count: example_count as u32 }
    }

    /// Runs one step on each of `slots`, and returns what that asked of the device.
    fn train_steps(&mut self, slots: &[u32]) -> OperationCounts {
        let (before, seed) = (self.model.get_operation_counts(), Seed::new(0, Purpose::Tests));
        let batches = Vec::from_iter((self.step..).zip(slots).map(|(step, slot)| ResidentBatch {
            step,
            micro_batch_index: 0,
            options: LossOptions { logit_offset: 0.0, dropout_seed: seed },
            oov_seed: seed,
            sources: (slot * self.example_count..(slot + 1) * self.example_count).collect(),
        }));
        self.step += slots.len() as u64;
        self.schedule.set_current_step(self.step);
        self.model.load_batches(&batches, &self.schedule).unwrap();
        self.model.train_loaded_batches().unwrap();
        self.model.get_operation_counts() - before
    }
}

#[test]
fn a_step_of_deepfm_large_is_one_graph_of_at_most_30_launches() {
    for precision in [Precision::Fp32, Precision::Bf16] {
        let mut case = ResidentCase::new("deepfm-large", precision, 4096);
        // The first steps allocate the buffers, and capture and check the graph.
        case.train_steps(&[0, 0]);
        let [two_steps, one_step] = [&[0, 0][..], &[0]].map(|slots| case.train_steps(slots));
        assert_eq!((two_steps.allocation_count, two_steps.synchronization_count), (0, 0));
        // The difference leaves out the upload and the sort, which all loaded steps share.
        let step = two_steps - one_step;
        println!("{precision:?}: {step:?} for a step, and {:?} for loading", one_step - step);
        assert!(step.launch_count <= 30, "{step:?}");
        assert_eq!(
            step,
            OperationCounts { launch_count: step.launch_count, graph_count: 1, ..Default::default() }
        );

        let losses = Vec::from_iter(
            case.model.take_results().unwrap().iter().map(|result| result.unwrap().1.loss_sum),
        );
        assert!(losses.len() == 5 && losses.is_sorted_by(|earlier, later| earlier > later), "{losses:?}");
    }
}

#[test]
fn a_non_finite_micro_batch_is_skipped_and_changes_nothing() {
    let mut case = ResidentCase::new("deepfm-small", Precision::Fp32, 50);
    case.train_steps(&[0]);
    let dense_state = case.model.read_dense_state().unwrap();
    case.train_steps(&[1]);
    let example_counts = Vec::from_iter(
        case.model.take_results().unwrap().iter().map(|result| result.map(|(count, _)| count)),
    );
    assert_eq!(example_counts, [Some(50), None]);
    assert_eq!(case.model.read_dense_state().unwrap(), dense_state);
    let changed_counts =
        [0, 1].map(|step| case.model.read_changed_records(0..TABLE_ROW_COUNT, step).unwrap().0.len());
    assert!(changed_counts[0] > 0 && changed_counts[1] == 0, "{changed_counts:?}");
}
