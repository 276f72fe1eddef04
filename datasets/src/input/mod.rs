//! The reader of raw files, which conversion and scoring share.

pub(crate) mod block;
pub(crate) mod cells;
mod escapes;
pub(crate) mod file;
mod header;
mod labels;
pub(crate) mod layout;
pub(crate) mod limits;
pub(crate) mod list_text;
pub(crate) mod listing;
mod lists;
pub(crate) mod names;
mod parquet;
mod parquet_structs;
pub(crate) mod partition;
mod quotes;
pub(crate) mod read;
mod records;
mod scan;
mod separator;
pub(crate) mod stream;
pub(crate) mod summary;
mod text;
pub(crate) mod thousands;
pub(crate) mod time;
mod zip_member;
