//! Model architectures as graphs, their gradients, and the compiler that lowers both to a list of instructions.
//! This crate does not link libtorch.
//!
//! An architecture (`architectures/`) composes [`blocks`] on a [`GraphBuilder`], and each block declares its own
//! parameters. The [`Graph`] that results has the [`ParameterLayout`], and compiles to the [`Program`] that an
//! engine runs.
//!
//! ```
//! use ferrofm_core::InputSpec;
//! use ferrofm_models::{Graph, ModelConfig, ModelKind, compile_graph};
//!
//! let config = ModelConfig { kind: ModelKind::Dnn, embedding_dim: 4, mlp_sizes: vec![8], ..Default::default() };
//! let graph = Graph::new(&config, &InputSpec::from_shape(&[100, 50], config.get_table_dim(), 3))?;
//! assert_eq!(graph.layout.find_parameter("mlp.0.weight").unwrap().shape, [8, 2 * 4 + 3]);
//!
//! let program = compile_graph(&graph);
//! assert!(program.training.backward.len() > program.training.forward.len());
//! # anyhow::Ok(())
//! ```
#![forbid(unsafe_code)]

mod architectures;
pub mod blocks;
mod builder;
mod compiler;
mod config;
pub mod graph;
mod layout;
pub mod program;
mod tensor;
mod transfer;

pub use architectures::list_model_options;
pub use builder::GraphBuilder;
pub use compiler::compile_graph;
pub use config::{Activation, FirstOrder, Head, ModelConfig, ModelKind, ModelOption, ValueConsumer};
pub use graph::Graph;
pub use layout::{Initializer, Parameter, ParameterKind, ParameterLayout};
pub use program::Program;
pub use tensor::{Axis, MAX_RANK, Tensor};
