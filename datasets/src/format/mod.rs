//! The stored format of a dataset. `docs/data.md` describes it for other readers.

pub(crate) mod checksum;
pub(crate) mod column;
pub(crate) mod input_format;
pub(crate) mod manifest;
pub(crate) mod migration;
mod page;
pub(crate) mod paths;
pub(crate) mod provenance;
pub(crate) mod row_reader;
pub(crate) mod rows;
pub(crate) mod schema;
pub(crate) mod statistics;
pub(crate) mod vocabulary;
