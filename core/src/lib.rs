//! What every ferrofm crate shares: the input specification, the micro-batch, error kinds and seeded random
//! numbers.
//!
//! ```
//! use ferrofm_core::{FeatureKind, InputSpec};
//!
//! // The candidate item and the user's history look up one table.
//! let mut spec = InputSpec::new("click");
//! spec.add_id_feature("item", 1000, 16);
//! spec.add_history_feature("history", 0);
//! spec.add_feature("price", FeatureKind::Number);
//! assert_eq!((spec.count_fields(), spec.count_values(), spec.tables[0].get_row_width()), (2, 1, 17));
//! ```
#![forbid(unsafe_code)]

mod batch;
pub mod error;
mod ids;
mod input_spec;
pub mod math;
pub mod memory;
pub mod parallel;
pub mod random;
pub mod reduction_tree;
mod resources;
mod scratch_pool;
mod watchdog;

pub use batch::{FieldLookup, MicroBatch};
pub use ids::{FencingToken, MicroBatchIndex, MicroBatchRange, ShardIndex, ShardSpec, get_partition_range};
pub use input_spec::{FeatureKind, FeatureSpec, InputSpec, TableSpec};
pub use resources::JobResources;
pub use scratch_pool::{ScratchGuard, ScratchPool};
pub use watchdog::{WatchGuard, Watchdog};
