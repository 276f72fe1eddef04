//! The client side of the parameter server: one round trip to all shards.

use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use bytes::Bytes;
use crossbeam_channel::{Receiver, select_biased};
use ferrofm_config::WireDtype;
use ferrofm_core::error::ErrorKind;
use ferrofm_core::parallel::copy_values;
use ferrofm_core::{ShardIndex, ShardSpec};
use tonic::{Code, Status};

use crate::member::Cancellation;
use crate::messages::{PushPullRequest, PushPullResponse};
use crate::packed::{AlignedFloats, decode_wire_dtype};
use crate::routing::ShardRouting;

/// A stream to one shard: a gRPC call, or direct calls within the process.
pub struct ShardConnection {
    pub send_request: Box<dyn Fn(PushPullRequest) + Send + Sync>,
    pub responses: Receiver<Result<PushPullResponse, Status>>,
}

/// Opens a connection to a shard's address. A failure to connect arrives as the first response.
pub type ShardConnector = Arc<dyn Fn(&str) -> ShardConnection + Send + Sync>;

/// A failed call to a shard. Its kind is [`ErrorKind::Retryable`].
#[derive(Debug, thiserror::Error)]
#[error("shard {}: {message}", shard_index.0)]
pub struct ShardError {
    shard_index: ShardIndex,
    message: String,
    /// Whether the shard has moved on to a newer fencing token, or with a backup task to a later step. Neither is a
    /// fault.
    pub is_stale: bool,
}

impl ShardError {
    /// Returns the cause of `error` if the job can retry it. Other retryable errors, such as those of a
    /// bucket, have been retried by their own client already, and end the process.
    pub fn find_retryable(error: &Error) -> Option<&Self> {
        error.downcast_ref().filter(|_| ErrorKind::from(error) == ErrorKind::Retryable)
    }
}

fn make_shard_error(shard_index: ShardIndex, status: &Status) -> Error {
    let is_stale = matches!(status.code(), Code::Aborted | Code::OutOfRange);
    ErrorKind::Retryable.tag_error(ShardError { shard_index, message: status.message().into(), is_stale })
}

fn make_shape_error(shard_index: ShardIndex, expected_value_count: usize) -> Error {
    let message = format!("the response does not hold the expected {expected_value_count} values");
    make_shard_error(shard_index, &Status::internal(message))
}

/// Connections to all shards of a job. After an error, responses may not match requests, so it must be
/// replaced.
pub struct ShardGroup {
    addresses: Vec<String>,
    connections: Vec<ShardConnection>,
}

impl ShardGroup {
    pub fn connect(connector: &ShardConnector, addresses: &[String]) -> Self {
        Self {
            addresses: addresses.to_vec(),
            connections: addresses.iter().map(|address| connector(address)).collect(),
        }
    }

    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// Sends `build_request(shard_index)` to each shard, in shard order.
    pub fn send_requests(&self, mut build_request: impl FnMut(ShardIndex) -> PushPullRequest) {
        for (index, connection) in (0..).zip(&self.connections) {
            (connection.send_request)(build_request(ShardIndex(index)));
        }
    }

    pub fn has_all_responses(&self) -> bool {
        self.connections.iter().all(|connection| !connection.responses.is_empty())
    }

    /// Waits for one response from each shard. Fails with a [`ShardError`], or with
    /// [`ErrorKind::Interrupted`] once `cancellation` is cancelled.
    pub fn receive_responses(&self, cancellation: &Cancellation) -> Result<PullResponses> {
        let make_cancelled_error = || ErrorKind::Interrupted.make_error("the session was closed");
        ensure!(!cancellation.is_cancelled(), make_cancelled_error());
        let mut responses = Vec::with_capacity(self.connections.len());
        for (index, connection) in (0..).zip(&self.connections) {
            let response = select_biased! {
                recv(connection.responses) -> response => response,
                recv(cancellation.0) -> _ => return Err(make_cancelled_error()),
            };
            let response = response.unwrap_or_else(|_| Err(Status::unavailable("the stream ended")));
            responses.push(response.map_err(|status| make_shard_error(ShardIndex(index), &status))?);
        }
        Ok(PullResponses(responses))
    }
}

/// Every shard's response to one round trip, in shard order.
pub struct PullResponses(pub Vec<PushPullResponse>);

impl PullResponses {
    /// Concatenates the shards' ranges of the dense vector into `dense`.
    pub fn gather_dense(&mut self, dtype: WireDtype, dense: &mut [f32]) -> Result<()> {
        // A shard in this process updates its weights in place only if no response still references them.
        self.gather_ranges(dtype, dense, |response| std::mem::take(&mut response.dense))
    }

    /// Concatenates into `dense` the range of a dense vector that `take_range` takes from each response.
    pub(crate) fn gather_ranges(
        &mut self,
        dtype: WireDtype,
        dense: &mut [f32],
        take_range: impl Fn(&mut PushPullResponse) -> Bytes,
    ) -> Result<()> {
        for (shard, response) in ShardSpec::iter_all(self.0.len() as u32).zip(&mut self.0) {
            let range = shard.get_dense_range(dense.len());
            let bytes = decode_wire_dtype(dtype, take_range(response), range.len())
                .ok_or_else(|| make_shape_error(shard.index, range.len()))?;
            copy_values(bytemuck::cast_slice_mut(&mut dense[range]), &bytes);
        }
        Ok(())
    }

    /// Returns the row buffer for the requests' `row_pulls[pull_index]`, which were taken from `routing`.
    pub fn gather_rows(
        &self,
        pull_index: usize,
        routing: &ShardRouting,
        dtype: WireDtype,
    ) -> Result<AlignedFloats> {
        routing.gather_rows(|shard_index, value_count| {
            let rows = self.0[shard_index.to_usize()].rows.get(pull_index);
            rows.and_then(|rows| decode_wire_dtype(dtype, rows.clone(), value_count))
                .ok_or_else(|| make_shape_error(shard_index, value_count))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect_to_channel(responses: Receiver<Result<PushPullResponse, Status>>) -> ShardGroup {
        let connector: ShardConnector =
            Arc::new(move |_| ShardConnection { send_request: Box::new(drop), responses: responses.clone() });
        ShardGroup::connect(&connector, &[String::new()])
    }

    #[test]
    fn only_shard_errors_are_retried() {
        let (sender, responses) = crossbeam_channel::unbounded();
        let shards = connect_to_channel(responses);
        sender.send(Err(Status::aborted("stale token"))).unwrap();
        drop(sender);
        for (message, is_stale) in [("shard 0: stale token", true), ("shard 0: the stream ended", false)] {
            let error =
                shards.receive_responses(&Cancellation::default()).err().unwrap().context("cannot pull");
            let shard_error = ShardError::find_retryable(&error).unwrap();
            assert_eq!((shard_error.to_string().as_str(), shard_error.is_stale), (message, is_stale));
        }
        assert!(ShardError::find_retryable(&ErrorKind::Retryable.make_error("the bucket is down")).is_none());
    }

    #[test]
    fn cancellation_ends_the_wait_for_a_silent_shard() {
        let (shards, (canceller, cancellation)) =
            (connect_to_channel(crossbeam_channel::never()), Cancellation::new());
        let error = std::thread::scope(|scope| {
            scope.spawn(move || {
                std::thread::sleep(std::time::Duration::from_millis(20));
                drop(canceller);
            });
            shards.receive_responses(&cancellation).err().unwrap()
        });
        assert_eq!(ErrorKind::from(&error), ErrorKind::Interrupted);
    }
}
