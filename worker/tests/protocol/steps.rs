//! What a worker pushes, and what the shards make of it.

use std::sync::Arc;

use anyhow::Result;
use ferrofm_config::WireDtype;
use ferrofm_coordinator::pull_model;
use ferrofm_coordinator::shard::ShardJob;
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::{FencingToken, FieldLookup, MicroBatch, MicroBatchIndex, ShardIndex};
use ferrofm_engine::{Device, DeviceChoice, ModelRunner};
use ferrofm_models::ParameterKind;
use ferrofm_proto::member::Cancellation;
use ferrofm_proto::packed::iter_floats;
use ferrofm_proto::routing::ShardRouting;
use ferrofm_proto::shards::{PullResponses, ShardGroup};
use ferrofm_proto::{GradientPush, PushPullRequest, StepStatistics, TrainSteps};
use ferrofm_run::ModelWriter;
use ferrofm_worker::BatchSource;

use crate::fixture::*;

/// Four examples per micro-batch for the input of [`create_job`], with two distinct ids in each table.
struct ExampleSource(MicroBatchIndex);

impl BatchSource for ExampleSource {
    fn read_batch(&mut self, step: u64, batch: &mut MicroBatch) -> Result<()> {
        let seed = Seed::new(step, Purpose::Tests).fold_in(self.0.0.into());
        let [first_id, second_id] =
            TABLE_ROW_COUNTS.map(|row_count| seed.sample_index(u64::from(row_count) - 1) as u32);
        let create_lookup =
            |indices: [u32; 4]| FieldLookup { inverse_indices: indices.into(), ..Default::default() };
        *batch = MicroBatch {
            example_count: 4,
            ids: vec![first_id, first_id + 1, second_id + 1, second_id],
            table_offsets: vec![0, 2, 4],
            fields: vec![create_lookup([0, 1, 1, 0]), create_lookup([2, 2, 3, 3])],
            values: (0..4).map(|index| seed.fold_in(index).sample_uniform(1.0)).collect(),
            labels: (4..8).map(|index| seed.fold_in(index).sample_index(2) as f32).collect(),
            ..MicroBatch::default()
        };
        Ok(())
    }
}

/// Trains the real model for `end_step` steps, with a worker for each range between consecutive `boundaries`.
fn train_and_hash(job: &ShardJob, boundaries: &[u32], shard_count: u32, end_step: u64) -> String {
    let handles = load_shards(job, shard_count);
    let run_worker = |start_micro_batch_index, end_micro_batch_index| {
        let model =
            ModelRunner::new(&job.graph, Device::open(DeviceChoice::Cpu)?, job.config.train.precision)?;
        let mut trainer = create_trainer(job, model);
        let assignment = TrainSteps {
            start_micro_batch_index,
            end_micro_batch_index,
            ..create_assignment(job, shard_count, end_step)
        };
        create_resources(2).thread_pool().install(|| {
            trainer.start_assignment(&assignment, ExampleSource)?;
            trainer.run_steps(&connect_shards(&handles), &Cancellation::default(), drop)
        })
    };
    std::thread::scope(|scope| {
        for &[start, end] in boundaries.array_windows() {
            scope.spawn(move || run_worker(start, end).unwrap());
        }
    });
    let writer =
        ModelWriter { graph: &job.graph, store: Arc::new(MemoryStore::default()), resources: &job.resources };
    pull_model(&connect_shards(&handles), FencingToken(FENCING_TOKEN), end_step, writer).unwrap().1
}

#[test]
fn real_model_has_the_same_hash_for_every_assignment_of_micro_batches() {
    let mut job = create_job(0, 5, &create_resources(1));
    (job.config.model.dropout_rates, job.config.train.max_grad_norm) = (vec![0.2], 0.5);
    job.graph = ferrofm_models::Graph::new(&job.config.model, &job.graph.input_spec).unwrap();
    let expected_hash = train_and_hash(&job, &[0, 5], 1, STEP_COUNT);
    assert_ne!(train_and_hash(&job, &[0, 5], 1, STEP_COUNT - 1), expected_hash);
    // Each bit of `mask` puts a boundary between two neighbouring micro-batches.
    for mask in 0..16 {
        let boundaries =
            Vec::from_iter((0..=5).filter(|&index| index % 5 == 0 || mask >> (index - 1) & 1 == 1));
        assert_eq!(
            train_and_hash(&job, &boundaries, 1 + mask % 3, STEP_COUNT),
            expected_hash,
            "{boundaries:?}"
        );
    }
}

/// Returns the push for step 0 to a single shard, which must accept it. Micro-batch 0 has `first_weight`.
fn compute_first_push(job: &ShardJob, first_weight: f32) -> GradientPush {
    let (shard, mut trainer) = (load_shards(job, 1).remove(0), create_trainer(job, SyntheticModel::new(job)));
    let create_source = |index| {
        let mut source = SyntheticSource::new(job, index);
        source.weight_override = (index == MicroBatchIndex(0)).then_some((0, first_weight));
        source
    };
    trainer.start_assignment(&create_assignment(job, 1, 1), create_source).unwrap();
    let response = call_shard(&shard, trainer.take_request(ShardIndex(0))).unwrap();
    trainer.compute_step(PullResponses(vec![response])).unwrap();
    let request = trainer.take_request(ShardIndex(0));
    call_shard(&shard, request.clone()).unwrap();
    assert_eq!(shard.get_step_and_table_bytes().0, 1);
    request.push.unwrap()
}

#[test]
fn micro_batch_with_non_finite_gradient_is_skipped_and_counted() {
    let job = create_synthetic_job(0, 2, &create_resources(1));
    let zero_weight_push = compute_first_push(&job, 0.0);
    for weight in [f32::NAN, f32::INFINITY] {
        let push = compute_first_push(&job, weight);
        let skipped = &push.micro_batches[0];
        assert_eq!(
            skipped.statistics,
            Some(StepStatistics { skipped_count: 1, ..StepStatistics::default() })
        );
        assert!(skipped.rows.is_empty() && skipped.indices.as_ref().unwrap().row_indices.is_empty());
        assert_eq!(push.micro_batches[1], zero_weight_push.micro_batches[1]);
        assert!(iter_floats(&push.dense_sums[0]).eq(iter_floats(&zero_weight_push.dense_sums[0])));
    }
}

#[test]
fn clipping_scales_gradients_to_the_maximum_norm_and_leaves_statistics() {
    let mut job = create_synthetic_job(0, 1, &create_resources(1));
    let split_push = |job: &ShardJob| {
        let push = compute_first_push(job, 1.0);
        let dense = Vec::from_iter(iter_floats(&push.dense_sums[0]));
        let (mut gradients, mut statistics) =
            (Vec::from_iter(iter_floats(&push.micro_batches[0].rows)), Vec::new());
        for parameter in &job.graph.layout.parameters {
            let values =
                if parameter.kind == ParameterKind::Statistic { &mut statistics } else { &mut gradients };
            values.extend(&dense[parameter.range.clone()]);
        }
        (gradients, statistics)
    };
    let (gradients, statistics) = split_push(&job);
    let norm = gradients.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();

    job.config.train.max_grad_norm = 1.01 * norm;
    assert_eq!(split_push(&job), (gradients.clone(), statistics.clone()));

    job.config.train.max_grad_norm = norm / 4.0;
    let (clipped_gradients, clipped_statistics) = split_push(&job);
    assert!(!statistics.is_empty() && clipped_statistics == statistics);
    for (clipped, original) in clipped_gradients.iter().zip(&gradients) {
        assert!(
            (4.0 * clipped - original).abs() <= 1e-5 * original.abs(),
            "{clipped} is not a quarter of {original}"
        );
    }
}

/// Returns every row at `step` as `[table_index][id]`, each pulled alone.
fn pull_each_row(job: &ShardJob, shards: &ShardGroup, step: u64) -> [Vec<Vec<f32>>; 2] {
    [0, 1].map(|table_index| {
        let pull_row = |id| {
            let table_offsets = [0, 1 - table_index as u32, 1];
            let routing = ShardRouting::new(
                &job.graph.input_spec.tables,
                &[id],
                &table_offsets,
                shards.addresses().len(),
            );
            shards.send_requests(|shard_index| PushPullRequest {
                row_pulls: vec![routing.get_indices(shard_index)],
                ..PushPullRequest::new(FencingToken(FENCING_TOKEN), shard_index, step)
            });
            shards
                .receive_responses(&Cancellation::default())
                .unwrap()
                .gather_rows(0, &routing, WireDtype::Fp32)
                .unwrap()
        };
        (0..TABLE_ROW_COUNTS[table_index]).map(pull_row).map(|row| row.to_vec()).collect()
    })
}

#[test]
fn each_row_gets_its_own_gradient_with_different_widths_and_a_shared_table() {
    // The seed selects Adagrad, whose first update of a parameter is `-learning_rate * g / sqrt(1 + g²)`.
    let mut job = create_synthetic_job(1, 1, &create_resources(1));
    job.config.sparse.l2_regularization = 0.0;
    let (learning_rate, mut batch) = (job.config.sparse.learning_rate as f32, MicroBatch::default());
    SyntheticSource::new(&job, MicroBatchIndex(0)).read_batch(0, &mut batch).unwrap();
    let noise_seed = Seed::new(job.config.train.seed, Purpose::Dropout).fold_in(0).fold_in(0);
    for shard_count in 1..=4 {
        let shards = connect_shards(&load_shards(&job, shard_count));
        let mut expected_rows = pull_each_row(&job, &shards, 0);
        assert_eq!(expected_rows.each_ref().map(|rows| rows[0].len()), [5, 2]);
        let mut buffer_offsets = 0..;
        for (table_index, id) in [0, 1, 1].into_iter().zip(&batch.ids) {
            for (value, offset) in
                expected_rows[table_index][*id as usize].iter_mut().zip(&mut buffer_offsets)
            {
                let gradient = 7.0 * *value + noise_seed.fold_in(offset).sample_uniform(1.0);
                *value -= learning_rate * gradient / (1.0 + gradient * gradient).sqrt();
            }
        }

        let mut trainer = create_trainer(&job, SyntheticModel::new(&job));
        trainer
            .start_assignment(&create_assignment(&job, shard_count, 1), |index| {
                SyntheticSource::new(&job, index)
            })
            .unwrap();
        trainer.run_steps(&shards, &Cancellation::default(), drop).unwrap();
        assert_eq!(pull_each_row(&job, &shards, 1), expected_rows, "{shard_count} shards");
    }
}

#[test]
fn assignment_beyond_the_job_is_rejected() {
    let job = create_synthetic_job(0, 2, &create_resources(1));
    let assignment = TrainSteps { end_micro_batch_index: 3, ..create_assignment(&job, 1, 4) };
    let result = create_trainer(&job, SyntheticModel::new(&job))
        .start_assignment(&assignment, |index| SyntheticSource::new(&job, index));
    assert_eq!(
        result.unwrap_err().to_string(),
        "invalid assignment: steps 0..4 of 12, micro-batches 0..3 of 2"
    );
}
