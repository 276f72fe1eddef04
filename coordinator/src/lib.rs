//! The scheduler, the member registry, and the parameter shards with their optimisers. This crate has no
//! libtorch.
//!
//! [`scheduler`] decides what happens next, and [`shard::Shard`] applies steps. Both are plain synchronous
//! code. [`Driver`], [`MemberRegistry`] and [`shard::ShardMember`] connect them to threads, sockets and
//! storage.
//!
//! ```
//! use std::time::Duration;
//!
//! use ferrofm_coordinator::scheduler::{Action, Event, MemberId, Scheduler, SchedulerConfig};
//! use ferrofm_proto::{RegisterRequest, command, member_event, register_request::Role};
//! use ferrofm_run::{JobState, Plan};
//!
//! let plan = Plan { step_count: 100, steps_per_epoch: 100, ..Plan::default() };
//! let (checkpoint_interval, timeout) = (Duration::from_mins(5), Duration::from_mins(10));
//! let config = SchedulerConfig { shard_count: 1, label_count: 1, checkpoint_interval, timeout, generation: 1 };
//! let mut scheduler = Scheduler::new(plan, config, Default::default(), Vec::new(), 0.0);
//! assert_eq!(scheduler.get_state(), JobState::WaitingForShards);
//!
//! // Once its only shard has registered, the scheduler tells it to load step 0.
//! let request = RegisterRequest { name: String::new(), role: Some(Role::Shard(Default::default())) };
//! let event = Event::FromMember(MemberId(1), member_event::Kind::Register(request).into());
//! let actions = scheduler.handle_event(event, 0.0)?;
//! assert!(matches!(actions[..], [Action::SendCommand(MemberId(1), command::Kind::LoadCheckpoint(_))]));
//! # anyhow::Ok(())
//! ```

mod claimed_run;
mod conversions;
mod driver;
mod initial_tables;
mod metrics_collector;
mod model_export;
mod registry;
pub mod scheduler;
pub mod shard;
mod warm_start;

pub use claimed_run::ClaimedRun;
pub use driver::{Driver, ReportWriter};
pub use metrics_collector::MetricsCollector;
pub use model_export::pull_model;
pub use registry::{LocalMember, MemberRegistry};
