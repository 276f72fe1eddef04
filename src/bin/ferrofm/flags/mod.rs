//! Groups of flags that several subcommands share, and their translation to the library's options.

mod common;
mod convert;
mod input;
mod network;
mod settings;

pub use common::{
    BadRowFlags, ScoringFlags, TimeoutFlags, WorkerFlags, create_shard_count_parser, parse_positive_duration,
};
pub use convert::{ConvertFlags, reject_expanded_glob};
pub use network::{AccessFlags, MemberFlags};
pub use settings::SettingFlags;
