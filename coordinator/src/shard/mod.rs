//! A parameter shard: its rows of the embedding tables, its range of the dense parameters, and their
//! optimisers.
//!
//! `step` applies gradients and answers pulls, and `table` updates one table's rows. `state_transfer` serves a
//! worker that applies steps itself. `handle` executes the coordinator's commands, and `member` and `service`
//! connect a shard to the coordinator and to the workers.

mod coalesce;
mod dense;
mod handle;
mod job;
mod member;
mod parallelism;
mod prefetch;
mod push_timer;
mod request;
mod row_set;
mod row_update;
mod service;
mod snapshot;
mod state_transfer;
mod step;
mod table;

pub use handle::{CommandResult, ShardHandle, SnapshotProgress, SnapshotWriter};
pub use job::{ShardJob, estimate_memory};
pub use member::ShardMember;
pub use push_timer::Clock;
pub use service::{create_local_connector, create_service};
pub use step::{ReplyCallback, Shard};
