//! The blocks that architectures are made of. Each declares its own parameters and checks its own options.
//!
//! A function named `add_…_term` returns one term of the logits, `[labels]` per example, or `None` if the block
//! would have no input. [`add_logits`] sums the terms.

mod cin;
mod fm;
mod head;
mod layers;
mod linear;
mod mlp;

pub use cin::add_cin_term;
pub use fm::add_fm_term;
pub use head::{add_head, add_logits};
pub use layers::{add_hidden_layer, add_layer_norm, add_linear_layer, add_projection, add_softmax};
pub use linear::add_linear_term;
pub use mlp::{add_deep_input, add_mlp_layer, add_mlp_term, check_mlp_options};
