//! The checksums that tie each file to its dataset, and the fingerprint that ties a dataset to a run.

use std::fmt::Display;
use std::io::Read;

use anyhow::{Result, ensure};
use ferrofm_core::error::ErrorKind;
use ferrofm_storage::tag_storage_error;
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_128};

use super::schema::{ColumnRole, Schema};

/// Part of every fingerprint. It is independent of the format version, so the same rows keep their
/// fingerprint.
const FINGERPRINT_VERSION: u32 = 1;

pub(crate) fn hash_bytes(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

/// Equal to [`hash_bytes`] of all that `reader` yields.
pub(crate) fn hash_stream(reader: impl Read) -> Result<String> {
    let mut hasher = Xxh3::new();
    std::io::copy(&mut std::io::BufReader::with_capacity(1 << 16, reader), &mut hasher)
        .map_err(tag_storage_error)?;
    Ok(format!("{:016x}", hasher.digest()))
}

/// A row file is read a row group at a time, so its checksum is the hash of the row group checksums in its
/// footer.
pub(crate) fn hash_row_groups(group_checksums: &[u64]) -> String {
    hash_bytes(bytemuck::cast_slice(group_checksums))
}

pub(crate) fn verify_checksum(file: &impl Display, actual: &str, expected: &str) -> Result<()> {
    ensure!(
        actual == expected,
        ErrorKind::CorruptStorage.make_error(format!(
            "{file} is corrupt or belongs to another dataset: its checksum is {actual}, expected {expected}"
        ))
    );
    Ok(())
}

/// `vocabulary_hashes` has a hash of each categorical column's values, and `row_group_checksums` each file's
/// group checksums.
pub(crate) fn compute_fingerprint(
    schema: &Schema,
    row_counts: [u64; 3],
    vocabulary_hashes: &[u64],
    row_group_checksums: &[Vec<u64>],
) -> Result<String> {
    let items = schema.histories.iter().map(|history| (history.item.as_str(), ColumnRole::Categorical));
    let columns = schema.iter_columns().skip(1).chain(items);
    let columns =
        Vec::from_iter(columns.map(|(name, role)| (name.to_lowercase(), role.get_fingerprint_code())));
    let content = serde_json::to_vec(&(
        FINGERPRINT_VERSION,
        columns,
        row_counts,
        vocabulary_hashes,
        row_group_checksums,
    ))?;
    Ok(format!("{:032x}", xxh3_128(&content)))
}
