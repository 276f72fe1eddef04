//! One worker reads the shards' state, writes it back and commits many steps at once.

use std::ops::Deref;

use std::sync::Arc;

use ferrofm_coordinator::shard::{CommandResult, ShardHandle, ShardJob, SnapshotProgress};
use ferrofm_core::{FencingToken, ShardIndex};
use ferrofm_optimizers::RowOptimizer;
use ferrofm_proto::member::Cancellation;
use ferrofm_proto::packed::pack_values;
use ferrofm_proto::push_pull_request::StateOperation;
use ferrofm_proto::shards::{PullResponses, ShardError, ShardGroup};
use ferrofm_proto::state::StateClient;
use ferrofm_proto::{
    Fence, Fenced, LoadCheckpoint, PushPullRequest, RecordRead, RecordWrite, SaveCheckpoint, StepCommit,
    StepStatistics, TrainSteps, command, member_event,
};
use ferrofm_run::tensor_file::FileStore;
use tonic::Code;

use crate::fixture::*;

/// The bits of each table's records, and of the dense state.
#[derive(Debug, PartialEq)]
struct State {
    tables: [Vec<u32>; 2],
    dense: [Vec<u32>; 3],
}

/// Shards, with the coordinator's fencing token and step.
struct Fixture {
    job: ShardJob,
    handles: Vec<ShardHandle>,
    shards: ShardGroup,
    cancellation: Cancellation,
    store: Arc<dyn FileStore>,
    fencing_token: u64,
    step: u64,
}

fn to_bits(values: impl Deref<Target = [f32]>) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn create_statistics(step_count: u64) -> Vec<StepStatistics> {
    (0..step_count).map(|step| StepStatistics { loss_sum: step as f64, ..Default::default() }).collect()
}

impl Fixture {
    /// The shards have applied `step` ordinary steps. `seed` selects the optimiser.
    fn new(seed: u64, shard_count: u32, step: u64) -> Self {
        let mut job = create_synthetic_job(seed, 2, &create_resources(2));
        job.config.sparse.l2_regularization = 1e-3;
        let handles = load_shards(&job, shard_count);
        let (shards, store) = (connect_shards(&handles), Arc::new(MemoryStore::default()));
        let cancellation = Cancellation::default();
        let mut fixture =
            Self { job, handles, shards, cancellation, store, fencing_token: FENCING_TOKEN, step: 0 };
        if step > 0 {
            fixture.train_until(step);
        }
        fixture
    }

    fn get_optimizer(&self, table_index: usize) -> RowOptimizer {
        RowOptimizer::new(&self.job.config, &self.job.graph.input_spec.tables[table_index])
    }

    fn create_client(&self, table_index: usize) -> StateClient<'_> {
        StateClient {
            shards: &self.shards,
            cancellation: &self.cancellation,
            fencing_token: FencingToken(self.fencing_token),
            step: self.step,
            record_len: self.get_optimizer(table_index).record_len,
        }
    }

    fn train_until(&mut self, end_step: u64) {
        let assignment = TrainSteps {
            fencing_token: self.fencing_token,
            start_step: self.step,
            ..create_assignment(&self.job, self.handles.len() as u32, end_step)
        };
        let mut trainer = create_trainer(&self.job, SyntheticModel::new(&self.job));
        trainer.start_assignment(&assignment, |index| SyntheticSource::new(&self.job, index)).unwrap();
        trainer.run_steps(&self.shards, &self.cancellation, drop).unwrap();
        self.step = end_step;
    }

    fn execute_command(&self, handle: &ShardHandle, command: command::Kind) -> CommandResult {
        handle.execute_command(command, &self.job, &self.store).unwrap()
    }

    fn fence_shards(&mut self, first_step: u64, should_roll_back: bool) -> Vec<Fenced> {
        self.fencing_token += 1;
        let fence = Fence {
            fencing_token: self.fencing_token,
            first_step,
            should_roll_back,
            lr_decay_steps: Vec::new(),
        };
        let fence_shard = |handle| {
            let CommandResult::SendEvent(event) =
                self.execute_command(handle, command::Kind::Fence(fence.clone()))
            else {
                panic!("expected an event");
            };
            let Some(member_event::Kind::Fenced(fenced)) = event.kind else { panic!("unexpected {event:?}") };
            Fenced { push_timings: None, ..fenced }
        };
        self.handles.iter().map(fence_shard).collect()
    }

    fn read_state(&self) -> State {
        let tables = [0, 1].map(|table_index| {
            let ids = Vec::from_iter(0..TABLE_ROW_COUNTS[table_index]);
            to_bits(self.create_client(table_index).read_records(table_index, &ids).unwrap())
        });
        let dense = self.create_client(0).read_dense_state(self.job.graph.layout.dense_len).unwrap();
        State { tables, dense: dense.map(to_bits) }
    }

    fn read_commit_token(&self) -> Option<u64> {
        self.create_client(0).read_commit_token().unwrap().map(|token| token.0)
    }

    /// Records of table 1 that hold `value` everywhere but in their version.
    fn create_records(&self, row_count: usize, value: f32, version: u32) -> Vec<f32> {
        let optimizer = self.get_optimizer(1);
        let mut record = vec![value; optimizer.record_len];
        record[optimizer.row_width] = f32::from_bits(version);
        record.repeat(row_count)
    }

    fn write_rows(&self, ids: &[u32], value: f32, version: u32) {
        self.create_client(1).write_records(1, ids, &self.create_records(ids.len(), value, version)).unwrap();
    }

    fn commit_steps(&mut self, step_count: u64) {
        let dense_state = [1.0, 2.0, 3.0].map(|value| vec![value; self.job.graph.layout.dense_len]);
        self.create_client(0).commit_steps(dense_state, &create_statistics(step_count)).unwrap();
        self.step += step_count;
    }

    /// A valid commit for the shard at index 0.
    fn create_first_commit(&self, step_count: u64) -> StepCommit {
        let range_len = self.job.graph.layout.dense_len / self.handles.len();
        StepCommit {
            dense_state: vec![pack_values(vec![1.0f32; range_len]); 3],
            statistics: create_statistics(step_count),
        }
    }

    /// A request to the shard at index 0.
    fn create_request(&self, state_operation: StateOperation) -> PushPullRequest {
        let request = PushPullRequest::new(FencingToken(self.fencing_token), ShardIndex(0), self.step);
        PushPullRequest { state_operation: Some(state_operation), ..request }
    }
}

#[test]
fn committed_state_continues_like_the_steps_that_produced_it() {
    for (seed, shard_count) in [(0, 1), (1, 3), (2, 1), (2, 3)] {
        let (mut source, mut target) = (Fixture::new(seed, 2, 7), Fixture::new(seed, shard_count, 2));
        for (table_index, row_count) in TABLE_ROW_COUNTS.into_iter().enumerate() {
            for ids in Vec::from_iter((0..row_count).rev()).chunks(17) {
                let records = source.create_client(table_index).read_records(table_index, ids).unwrap();
                let client = target.create_client(table_index);
                client.write_records(table_index, ids, &vec![0.0; records.len()]).unwrap();
                client.write_records(table_index, ids, &records).unwrap();
                assert_eq!(to_bits(client.read_records(table_index, ids).unwrap()), to_bits(records));
            }
        }
        let dense_state =
            source.create_client(0).read_dense_state(source.job.graph.layout.dense_len).unwrap();
        target.create_client(0).commit_steps(dense_state, &create_statistics(5)).unwrap();
        for fenced in target.fence_shards(2, false) {
            assert_eq!(fenced, Fenced { step: 7, statistics: create_statistics(5), push_timings: None });
        }
        target.step = 7;
        assert_eq!(target.read_state(), source.read_state());
        source.train_until(STEP_COUNT);
        target.train_until(STEP_COUNT);
        assert_eq!(target.read_state(), source.read_state());
    }
}

#[test]
fn large_read_returns_records_in_the_order_of_the_ids() {
    let fixture = Fixture::new(2, 3, 4);
    let (client, ids) = (fixture.create_client(1), [39, 0, 7, 7, 20]);
    let expected = to_bits(client.read_records(1, &ids).unwrap()).repeat(20_000);
    assert!(to_bits(client.read_records(1, &ids.repeat(20_000)).unwrap()) == expected);
    assert!(client.read_records(1, &[]).unwrap().is_empty());
}

#[test]
fn fence_discards_only_the_uncommitted_writes() {
    for shard_count in [1, 3] {
        let mut fixture = Fixture::new(0, shard_count, 2);
        fixture.write_rows(&[1, 2], 0.5, 3);
        fixture.commit_steps(2);
        let expected_state = fixture.read_state();
        fixture.write_rows(&[2, 3, 39, 2], 1.5, 5);
        fixture.write_rows(&[3, 4], 2.5, 6);
        assert_ne!(fixture.read_state(), expected_state);
        assert!(fixture.fence_shards(2, false).iter().all(|fenced| fenced.step == 4));
        assert_eq!(fixture.read_state(), expected_state);
    }
}

#[test]
fn commit_that_reached_one_shard_is_rolled_back() {
    // Without writes, the rollback must not apply the undo log of the step before the commit.
    for ids in [&[0, 1, 2, 3, 39, 0][..], &[]] {
        let (mut fixture, mut expected) = (Fixture::new(2, 3, 3), Fixture::new(2, 1, 3));
        if !ids.is_empty() {
            fixture.write_rows(ids, 0.5, 8);
        }
        let request = fixture.create_request(StateOperation::CommitSteps(fixture.create_first_commit(5)));
        call_shard(&fixture.handles[0], request).unwrap();
        let responses = fixture.fence_shards(0, false);
        assert_eq!(Vec::from_iter(responses.iter().map(|fenced| fenced.step)), [8, 3, 3]);
        assert_eq!(fixture.fence_shards(3, true), vec![Fenced { step: 3, ..Fenced::default() }; 3]);
        assert_eq!((fixture.read_state(), fixture.read_commit_token()), (expected.read_state(), None));
        fixture.train_until(STEP_COUNT);
        expected.train_until(STEP_COUNT);
        assert_eq!(fixture.read_state(), expected.read_state());
        assert_eq!(fixture.fence_shards(3, false)[0], expected.fence_shards(3, false)[0]);
    }
}

#[test]
fn snapshot_is_exact_during_writes_and_rollbacks() {
    let mut fixture = Fixture::new(1, 1, 3);
    let expected_state = fixture.read_state();
    let save_snapshot = |fixture: &mut Fixture, directory: &str, change_state: fn(&mut Fixture)| {
        let save = SaveCheckpoint {
            fencing_token: fixture.fencing_token,
            directory: directory.into(),
            base_step: None,
        };
        let command = command::Kind::SaveCheckpoint(save);
        let CommandResult::WriteSnapshot(mut writer) = fixture.execute_command(&fixture.handles[0], command)
        else {
            panic!("expected a snapshot");
        };
        change_state(fixture);
        loop {
            match writer.write_next_part() {
                SnapshotProgress::Incomplete => {}
                SnapshotProgress::Abandoned => panic!("the snapshot was abandoned"),
                SnapshotProgress::Finished(event) => match event.kind {
                    Some(member_event::Kind::CheckpointSaved(saved)) => return saved.files,
                    kind => panic!("unexpected {kind:?}"),
                },
            }
        }
    };
    let expected_files = save_snapshot(&mut fixture, "idle", |_| ());
    // Under the same fencing token, the second command would be a repetition of the first.
    fixture.fence_shards(3, false);
    let files = save_snapshot(&mut fixture, "busy", |fixture| {
        fixture.write_rows(&[1, 2, 3], 0.5, 4);
        fixture.fence_shards(3, false);
        fixture.write_rows(&[3, 4, 5], 1.5, 5);
        fixture.commit_steps(2);
        fixture.fence_shards(3, true);
        fixture.step = 3;
        // These versions are in the snapshot's range.
        fixture.write_rows(&[5, 6], 2.5, 3);
        fixture.write_rows(&[6, 7], 3.5, 2);
        fixture.commit_steps(1);
        fixture.train_until(8);
    });
    // No row is in the snapshot twice.
    assert!(files.iter().map(|file| file.byte_count).eq(expected_files.iter().map(|file| file.byte_count)));

    let load = LoadCheckpoint {
        fencing_token: fixture.fencing_token,
        shard_count: 1,
        step: 3,
        files,
        ..Default::default()
    };
    fixture.execute_command(&fixture.handles[0], command::Kind::LoadCheckpoint(load));
    fixture.step = 3;
    assert_eq!(fixture.read_state(), expected_state);
}

#[test]
fn commit_token_lasts_until_the_state_changes_otherwise() {
    let clear_token: [fn(&mut Fixture); 4] = [
        |fixture| fixture.train_until(3),
        |fixture| {
            fixture.write_rows(&[1], 0.5, 3);
            assert_eq!(fixture.read_commit_token(), Some(FENCING_TOKEN));
            fixture.fence_shards(2, false);
        },
        |fixture| {
            fixture.fence_shards(0, true);
            fixture.step = 0;
        },
        // Only one shard is loaded, so the shards disagree.
        |fixture| {
            let (fencing_token, step) = (fixture.fencing_token, fixture.step);
            let load =
                LoadCheckpoint { fencing_token, shard_index: 1, shard_count: 2, step, ..Default::default() };
            fixture.execute_command(&fixture.handles[1], command::Kind::LoadCheckpoint(load));
        },
    ];
    for (index, clear_token) in clear_token.into_iter().enumerate() {
        let mut fixture = Fixture::new(0, 2, 0);
        assert_eq!(fixture.read_commit_token(), None);
        fixture.commit_steps(2);
        fixture.fence_shards(0, false);
        assert_eq!(fixture.read_commit_token(), Some(FENCING_TOKEN));
        clear_token(&mut fixture);
        assert_eq!(fixture.read_commit_token(), None, "case {index}");

        let stale_client =
            StateClient { fencing_token: FencingToken(FENCING_TOKEN), ..fixture.create_client(0) };
        assert!(ShardError::find_retryable(&stale_client.read_commit_token().unwrap_err()).unwrap().is_stale);
    }
}

#[test]
fn invalid_state_operations_are_rejected_and_change_nothing() {
    let mut fixture = Fixture::new(0, 1, 2);
    fixture.write_rows(&[1], 0.5, 4);
    let expected_state = fixture.read_state();
    let create_read = |table_index, row_indices| {
        fixture.create_request(StateOperation::ReadRecords(RecordRead { table_index, row_indices }))
    };
    let create_write = |table_index, row_indices: &[u32], row_count, version| {
        let (row_indices, records) =
            (pack_values(row_indices.to_vec()), pack_values(fixture.create_records(row_count, 1.5, version)));
        fixture.create_request(StateOperation::WriteRecords(RecordWrite {
            table_index,
            row_indices,
            records,
        }))
    };
    let create_commit = |step_count, inject_fault: fn(&mut StepCommit)| {
        let mut commit = fixture.create_first_commit(step_count);
        inject_fault(&mut commit);
        fixture.create_request(StateOperation::CommitSteps(commit))
    };
    let valid_write = create_write(1, &[0, 39], 2, 3);
    let invalid_requests = [
        create_read(2, pack_values(vec![0u32])),
        create_read(0, pack_values(vec![5u32])),
        create_read(0, pack_values(vec![0u8; 3])),
        create_write(2, &[0], 1, 3),
        create_write(1, &[0, 40], 2, 3),
        create_write(1, &[0, 1], 1, 3),
        create_write(1, &[0], 1, STEP_COUNT as u32 + 1),
        create_commit(0, |_| ()),
        // The uncommitted record has version 4.
        create_commit(1, |_| ()),
        create_commit(STEP_COUNT - 1, |_| ()),
        create_commit(2, |commit| commit.dense_state.truncate(2)),
        create_commit(2, |commit| commit.dense_state[2].truncate(4)),
        create_commit(2, |commit| commit.statistics[1].loss_sum = f64::NAN),
        create_commit(2, |commit| commit.statistics[0].weight_sum = f64::INFINITY),
        create_commit(2, |commit| commit.statistics[0].skipped_count = 3),
        PushPullRequest { should_pull_dense: true, ..valid_write.clone() },
        // An ordinary pull would see the uncommitted record.
        PushPullRequest { should_pull_dense: true, state_operation: None, ..valid_write.clone() },
    ];
    let cases = invalid_requests.into_iter().map(|request| (Code::InvalidArgument, request)).chain([
        (Code::Aborted, PushPullRequest { fencing_token: 0, ..valid_write.clone() }),
        (Code::OutOfRange, PushPullRequest { step: 3, ..valid_write }),
    ]);
    for (index, (expected_code, request)) in cases.enumerate() {
        assert_eq!(
            call_shard(&fixture.handles[0], request).unwrap_err().code(),
            expected_code,
            "case {index}"
        );
        assert_eq!(fixture.read_state(), expected_state, "case {index}");
    }
    assert!(fixture.create_client(1).write_records(1, &[0], &[0.0]).is_err());
    fixture.commit_steps(2);
}

#[test]
fn state_operations_are_rejected_while_a_step_has_pending_pushes() {
    let fixture = Fixture::new(0, 1, 0);
    let (job, handle) = (&fixture.job, &fixture.handles[0]);
    let mut trainer = create_trainer(job, SyntheticModel::new(job));
    let assignment = TrainSteps { end_micro_batch_index: 1, ..create_assignment(job, 1, 1) };
    trainer.start_assignment(&assignment, |index| SyntheticSource::new(job, index)).unwrap();
    let response = call_shard(handle, trainer.take_request(ShardIndex(0))).unwrap();
    trainer.compute_step(PullResponses(vec![response])).unwrap();
    handle.handle_request(trainer.take_request(ShardIndex(0)), Box::new(drop));
    let commit = fixture.create_request(StateOperation::CommitSteps(fixture.create_first_commit(1)));
    assert_eq!(call_shard(handle, commit).unwrap_err().code(), Code::InvalidArgument);
}
