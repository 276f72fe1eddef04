//! Copies a shard's state to and from the files of a checkpoint.

use anyhow::{Context, Result, ensure};
use ferrofm_core::FencingToken;
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_proto::SaveCheckpoint;
use ferrofm_proto::packed::iter_integers;
use ferrofm_run::tensor_file::{ROW_FILE_BYTES, RowRecords, TensorFile};

use super::dense::DenseState;
use super::step::Shard;
use super::table::EmbeddingTableShard;

/// The bytes scanned per call, which bounds how long a snapshot delays a step.
const SCAN_BYTES: usize = 1 << 20;

pub enum ScanResult {
    /// The copied rows do not fill a file yet.
    Incomplete,
    /// Each table's rows for one file.
    File { tables: Vec<RowRecords>, is_last: bool },
    /// The shard has been reloaded, or has begun another snapshot.
    Abandoned,
}

impl Shard {
    /// Starts a snapshot of the current state, and returns its dense part. [`Self::scan_snapshot`] yields the
    /// rows.
    pub(super) fn begin_snapshot(&mut self, save: &SaveCheckpoint) -> DenseState {
        let versions = save.base_step.map_or(0, |base_step| base_step as u32 + 1)..=self.step as u32;
        self.tables.iter_mut().for_each(|table| table.begin_snapshot(versions.clone()));
        (self.snapshot_token, self.snapshot_result) = (Some(save.get_fencing_token()), None);
        self.dense.state.clone()
    }

    pub(super) fn scan_snapshot(&mut self, fencing_token: FencingToken) -> ScanResult {
        if self.snapshot_token != Some(fencing_token) {
            return ScanResult::Abandoned;
        }
        let is_last = !self.tables.iter_mut().any(|table| table.scan_rows(SCAN_BYTES));
        if !is_last
            && self.tables.iter().map(EmbeddingTableShard::count_copied_bytes).sum::<usize>() < ROW_FILE_BYTES
        {
            return ScanResult::Incomplete;
        }
        ScanResult::File {
            tables: self.tables.iter_mut().map(EmbeddingTableShard::take_copied_rows).collect(),
            is_last,
        }
    }

    /// Whether `file` can hold any parameter of this shard.
    pub(super) fn is_file_relevant(&self, file: &TensorFile) -> bool {
        file.shard_count != self.spec.count || file.get_shard_spec() == self.spec
    }

    /// Copies this shard's parameters from the `content` of `file`, which was written with any shard count.
    pub(super) fn restore_file(&mut self, file: &TensorFile, content: &[u8]) -> Result<()> {
        let TensorFile { path, shard_index, shard_count, .. } = file;
        if file.is_dense {
            ensure!(
                shard_index < shard_count,
                ErrorKind::CorruptStorage
                    .make_error(format!("{path} is listed for shard {shard_index} of {shard_count}"))
            );
            let range = file.get_shard_spec().get_dense_range(self.dense_len);
            self.dense.restore_state(range.start, file.decode_dense(content, range.len())?);
            return Ok(());
        }
        let saved_tables =
            file.decode_rows(content, self.tables.iter().map(|table| table.optimizer.record_len))?;
        for (table, (ids, records)) in self.tables.iter_mut().zip(saved_tables) {
            let mut rows = iter_integers(ids).zip(records.chunks_exact(4 * table.optimizer.record_len));
            rows.try_for_each(|(id, record)| table.restore_record(id, record))
                .with_context(|| format!("cannot use {path}"))
                .with_kind(ErrorKind::CorruptStorage)?;
        }
        Ok(())
    }
}
