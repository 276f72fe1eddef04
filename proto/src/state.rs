//! Transfers parameters and optimiser state, so that one worker can apply many steps itself and commit them.

use anyhow::{Result, ensure};
use ferrofm_config::WireDtype;
use ferrofm_core::{FencingToken, ShardIndex, ShardSpec};

use crate::member::Cancellation;
use crate::messages::push_pull_request::StateOperation;
use crate::messages::{
    CommitTokenRead, DenseStateRead, PushPullRequest, RecordRead, RecordWrite, StepCommit, StepStatistics,
};
use crate::packed::{AlignedFloats, pack_values};
use crate::routing::ShardRouting;
use crate::shards::{PullResponses, ShardGroup};

/// Each method is one round trip to all shards, so calls on one [`ShardGroup`] must not overlap. A call should
/// carry at most about 32 MiB of records.
#[derive(Clone, Copy)]
pub struct StateClient<'a> {
    pub shards: &'a ShardGroup,
    pub cancellation: &'a Cancellation,
    pub fencing_token: FencingToken,
    /// The shards' current step.
    pub step: u64,
    /// The number of floats in a record.
    pub record_len: usize,
}

impl StateClient<'_> {
    /// The fencing token of the commit that produced the shards' current state, if all shards agree. An
    /// ordinary step, a load, a rollback or a discarded write clears it. The call is cheap, and like any other
    /// it fails once the assignment is stale.
    pub fn read_commit_token(&self) -> Result<Option<FencingToken>> {
        let responses = self.call_shards(|_| StateOperation::ReadCommitToken(CommitTokenRead {}))?;
        let mut tokens = responses.0.iter().map(|response| response.commit_token);
        let first_token = tokens.next().flatten();
        Ok(first_token.filter(|_| tokens.all(|token| token == first_token)).map(FencingToken))
    }

    /// The weights, first moments and second moments.
    pub fn read_dense_state(&self, dense_len: usize) -> Result<[Vec<f32>; 3]> {
        let mut responses = self.call_shards(|_| StateOperation::ReadDenseState(DenseStateRead {}))?;
        let mut dense_state = std::array::from_fn(|_| vec![0.0; dense_len]);
        for (index, values) in dense_state.iter_mut().enumerate() {
            responses.gather_ranges(WireDtype::Fp32, values, |response| {
                response.dense_state.get(index).cloned().unwrap_or_default()
            })?;
        }
        Ok(dense_state)
    }

    /// The records of `ids`, `[ids.len(), record_len]`, with no decay applied. Uncommitted writes are visible.
    pub fn read_records(&self, table_index: usize, ids: &[u32]) -> Result<AlignedFloats> {
        let routing = self.route_ids(ids);
        let responses = self.call_shards(|shard_index| {
            let row_indices = routing.get_indices(shard_index).row_indices;
            StateOperation::ReadRecords(RecordRead { table_index: table_index as u32, row_indices })
        })?;
        responses.gather_rows(0, &routing, WireDtype::Fp32)
    }

    /// Overwrites the records of `ids`. A fence discards the write unless [`Self::commit_steps`] precedes it.
    /// A row may be written more than once.
    pub fn write_records(&self, table_index: usize, ids: &[u32], records: &[f32]) -> Result<()> {
        let expected_len = ids.len() * self.record_len;
        ensure!(
            records.len() == expected_len,
            "`records` has {} values, expected {expected_len}",
            records.len()
        );
        let shard_records = self.route_ids(ids).scatter_rows(records, WireDtype::Fp32);
        self.call_shards(|shard_index| {
            let (indices, records) = shard_records[shard_index.to_usize()].clone();
            StateOperation::WriteRecords(RecordWrite {
                table_index: table_index as u32,
                row_indices: indices.row_indices,
                records,
            })
        })
        .map(drop)
    }

    /// Commits the written records and `dense_state`, and advances every shard by `statistics.len()` steps,
    /// which must be at least 1. No written version may exceed the resulting step.
    pub fn commit_steps(&self, dense_state: [Vec<f32>; 3], statistics: &[StepStatistics]) -> Result<()> {
        let (dense_state, count) = (dense_state.map(pack_values), self.shards.addresses().len() as u32);
        self.call_shards(|index| {
            let ranges = dense_state.iter().map(|bytes| {
                let range = ShardSpec { index, count }.get_dense_range(bytes.len() / 4);
                bytes.slice(4 * range.start..4 * range.end)
            });
            StateOperation::CommitSteps(StepCommit {
                dense_state: ranges.collect(),
                statistics: statistics.to_vec(),
            })
        })
        .map(drop)
    }

    fn route_ids(&self, ids: &[u32]) -> ShardRouting {
        ShardRouting::from_row_widths(
            vec![self.record_len],
            ids,
            &[0, ids.len() as u32],
            self.shards.addresses().len(),
        )
    }

    fn call_shards(&self, build_operation: impl Fn(ShardIndex) -> StateOperation) -> Result<PullResponses> {
        self.shards.send_requests(|shard_index| PushPullRequest {
            state_operation: Some(build_operation(shard_index)),
            ..PushPullRequest::new(self.fencing_token, shard_index, self.step)
        });
        self.shards.receive_responses(self.cancellation)
    }
}
