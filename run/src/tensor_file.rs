//! The checksummed safetensors files that checkpoints and saved models consist of.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_core::{ShardIndex, ShardSpec, WatchGuard, Watchdog};
use ferrofm_storage::{Location, StorageTask, prefetch_tasks};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use crate::claim::Claim;

/// The dense parameters and their Adam state.
const DENSE_TENSOR_NAMES: [&str; 3] = ["weights", "first_moments", "second_moments"];

/// Table rows are written to a file once they reach this size.
pub const ROW_FILE_BYTES: usize = 32 << 20;

/// The number of files that are in transfer to or from a bucket while the caller works on another.
const MAX_TRANSFER_COUNT: usize = 4;

/// A manifest's entry for one file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorFile {
    /// Relative to the run.
    pub path: String,
    #[serde(rename = "bytes")]
    pub byte_count: u64,
    pub xxh3: String,
    /// The shard that wrote it.
    #[serde(rename = "shard")]
    pub shard_index: u32,
    #[serde(rename = "shards")]
    pub shard_count: u32,
    /// Whether it holds dense parameters. Otherwise it holds table rows.
    #[serde(rename = "dense")]
    pub is_dense: bool,
}

/// Some rows of one table. A row's *record* is its parameters followed by its optimiser state.
#[derive(Default)]
pub struct RowRecords {
    pub ids: Vec<u32>,
    /// `[ids.len(), record_len]`
    pub records: Vec<f32>,
}

impl RowRecords {
    #[inline]
    pub fn push(&mut self, id: u32, record: &[f32]) {
        self.ids.push(id);
        self.records.extend_from_slice(record);
    }

    pub fn clear(&mut self) {
        self.ids.clear();
        self.records.clear();
    }
}

/// The files of one run, by relative path.
pub trait FileStore: Send + Sync {
    /// Returns `None` if the file is missing. Storage that does not respond is an error.
    fn read_file(&self, path: &str) -> Result<Option<Bytes>>;

    fn write_file(&self, path: &str, content: Bytes) -> Result<()>;

    /// [`Self::read_file`], in the background if the store can.
    fn start_read(&self, path: &str) -> StorageTask<Option<Bytes>> {
        StorageTask::from_result(self.read_file(path))
    }

    /// [`Self::write_file`], in the background if the store can.
    fn start_write(&self, path: &str, content: Bytes) -> StorageTask<()> {
        StorageTask::from_result(self.write_file(path, content))
    }

    /// Whether its transfers run in the background.
    fn is_concurrent(&self) -> bool {
        false
    }
}

/// The directory of a claimed run. Each write first checks the claim.
pub struct ClaimedStore {
    pub claim: Claim,
    pub watchdog: Watchdog,
}

impl FileStore for ClaimedStore {
    fn read_file(&self, path: &str) -> Result<Option<Bytes>> {
        self.start_read(path).wait()
    }

    fn write_file(&self, path: &str, content: Bytes) -> Result<()> {
        self.start_write(path, content).wait()
    }

    fn start_read(&self, path: &str) -> StorageTask<Option<Bytes>> {
        start_run_read(&self.claim.run, path, &self.watchdog)
    }

    fn start_write(&self, path: &str, content: Bytes) -> StorageTask<()> {
        let _guard = watch_local_storage(&self.claim.run, &self.watchdog, "writing to the run");
        match self.claim.check_ownership() {
            Ok(()) => self.claim.run.join(path).start_write(content),
            error => StorageTask::from_result(error),
        }
    }

    fn is_concurrent(&self) -> bool {
        self.claim.run.is_in_bucket()
    }
}

/// Watches an operation on a local `run`. A bucket's requests have timeouts of their own, which a slow transfer
/// or a series of outages does not exceed, though it may exceed the watchdog's.
pub fn watch_local_storage<'a>(
    run: &Location,
    watchdog: &'a Watchdog,
    name: &'static str,
) -> Option<WatchGuard<'a>> {
    (!run.is_in_bucket()).then(|| watchdog.watch_operation(name))
}

fn start_run_read(run: &Location, path: &str, watchdog: &Watchdog) -> StorageTask<Option<Bytes>> {
    let task = run.join(path).start_read();
    match watch_local_storage(run, watchdog, "reading from the run") {
        Some(_guard) => StorageTask::from_result(task.wait()),
        None => task,
    }
}

fn get_transfer_count(store: &dyn FileStore) -> usize {
    if store.is_concurrent() { MAX_TRANSFER_COUNT } else { 0 }
}

/// Yields each of `files` with its content, which is `None` if it is missing or fails its checksum.
pub fn read_tensor_files(
    store: &dyn FileStore,
    files: Vec<TensorFile>,
) -> impl Iterator<Item = Result<(TensorFile, Option<Bytes>)>> {
    let reads = files.into_iter().map(|file| (store.start_read(&file.path), file));
    prefetch_tasks(reads, get_transfer_count(store)).map(|(read, file)| {
        let content = read.wait()?.filter(|content| file.has_checksum_of(content));
        Ok((file, content))
    })
}

pub(crate) fn compute_checksum(content: &[u8]) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(content))
}

pub(crate) fn create_float_view<'a>(shape: &[usize], values: &'a [f32]) -> Result<TensorView<'a>> {
    Ok(TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values))?)
}

impl TensorFile {
    pub fn get_shard_spec(&self) -> ShardSpec {
        ShardSpec { index: ShardIndex(self.shard_index), count: self.shard_count }
    }

    /// Returns the file's content, or `None` if it is missing or fails its checksum.
    pub fn read_from_run(&self, run: &Location, watchdog: &Watchdog) -> Result<Option<Bytes>> {
        Ok(start_run_read(run, &self.path, watchdog).wait()?.filter(|content| self.has_checksum_of(content)))
    }

    fn has_checksum_of(&self, content: &[u8]) -> bool {
        compute_checksum(content) == self.xxh3
    }

    /// Returns the packed weights, first moments and second moments in `content`, each of `expected_len`
    /// elements.
    pub fn decode_dense<'a>(&self, content: &'a [u8], expected_len: usize) -> Result<[&'a [u8]; 3]> {
        self.decode_tensors(content, |tensors| {
            let mut state = [&[][..]; 3];
            for (data, name) in state.iter_mut().zip(DENSE_TENSOR_NAMES) {
                *data = tensors.tensor(name)?.data();
                check_element_count(name, data, expected_len)?;
            }
            Ok(state)
        })
    }

    /// Returns each table's packed ids and records in `content`. `record_lens` has each table's floats per
    /// record.
    pub fn decode_rows<'a>(
        &self,
        content: &'a [u8],
        record_lens: impl Iterator<Item = usize>,
    ) -> Result<Vec<(&'a [u8], &'a [u8])>> {
        self.decode_tensors(content, |tensors| {
            // A table that has no rows in the file has no tensors.
            let get_data = |name: &str| tensors.tensor(name).map_or(&[][..], |tensor| tensor.data());
            let decode_table = |(table_index, record_len)| {
                let records_name = format!("records.{table_index}");
                let (ids, records) = (get_data(&format!("ids.{table_index}")), get_data(&records_name));
                check_element_count(&records_name, records, ids.len() / 4 * record_len)?;
                Ok((ids, records))
            };
            record_lens.enumerate().map(decode_table).collect()
        })
    }

    /// Parses `content` for `decode`, and reports any error as corruption of this file.
    pub(crate) fn decode_tensors<'a, T>(
        &self,
        content: &'a [u8],
        decode: impl FnOnce(&SafeTensors<'a>) -> Result<T>,
    ) -> Result<T> {
        let decoded =
            SafeTensors::deserialize(content).map_err(Into::into).and_then(|tensors| decode(&tensors));
        decoded.with_context(|| format!("cannot use {}", self.path)).with_kind(ErrorKind::CorruptStorage)
    }
}

fn check_element_count(name: &str, data: &[u8], expected_count: usize) -> Result<()> {
    ensure!(
        data.len() == 4 * expected_count,
        "tensor {name} has {} elements, expected {expected_count}",
        data.len() / 4
    );
    Ok(())
}

/// Writes one shard's files into a directory of the run.
pub struct TensorFileWriter {
    store: Arc<dyn FileStore>,
    directory: String,
    shard: ShardSpec,
    files: Vec<TensorFile>,
    pending_writes: VecDeque<StorageTask<()>>,
}

impl TensorFileWriter {
    pub fn new(store: Arc<dyn FileStore>, directory: &str, shard: ShardSpec) -> Self {
        Self { store, directory: directory.into(), shard, files: Vec::new(), pending_writes: VecDeque::new() }
    }

    /// Waits for the writes in progress, and returns all files so far.
    pub fn flush_files(&mut self) -> Result<&[TensorFile]> {
        self.wait_for_writes(0)?;
        Ok(&self.files)
    }

    fn wait_for_writes(&mut self, max_pending_count: usize) -> Result<()> {
        let excess_count = self.pending_writes.len().saturating_sub(max_pending_count);
        self.pending_writes.drain(..excess_count).try_for_each(StorageTask::wait)
    }

    /// `state` is the weights, the first moments and the second moments.
    pub fn write_dense(&mut self, state: [&[f32]; 3]) -> Result<()> {
        let mut tensors = Vec::new();
        for (name, values) in DENSE_TENSOR_NAMES.into_iter().zip(state) {
            tensors.push((name.into(), create_float_view(&[values.len()], values)?));
        }
        self.write_tensors(tensors, true)
    }

    /// `tables` has an entry for every table. Writes nothing if all are empty.
    pub fn write_rows(&mut self, tables: &[RowRecords]) -> Result<()> {
        let mut tensors = Vec::new();
        for (table_index, RowRecords { ids, records }) in tables.iter().enumerate() {
            if let Some(record_len) = records.len().checked_div(ids.len()) {
                let ids_view = TensorView::new(Dtype::U32, vec![ids.len()], bytemuck::cast_slice(ids))?;
                tensors.push((format!("ids.{table_index}"), ids_view));
                tensors.push((
                    format!("records.{table_index}"),
                    create_float_view(&[ids.len(), record_len], records)?,
                ));
            }
        }
        if tensors.is_empty() { Ok(()) } else { self.write_tensors(tensors, false) }
    }

    pub(crate) fn write_tensors(&mut self, tensors: Vec<(String, TensorView)>, is_dense: bool) -> Result<()> {
        let content = safetensors::serialize(tensors, None)?;
        let (prefix, shard_index) = (if is_dense { "dense" } else { "rows" }, self.shard.index.0);
        let file = TensorFile {
            path: format!("{}/{prefix}-{shard_index:03}-{:05}.safetensors", self.directory, self.files.len()),
            byte_count: content.len() as u64,
            xxh3: compute_checksum(&content),
            shard_index,
            shard_count: self.shard.count,
            is_dense,
        };
        self.pending_writes.push_back(self.store.start_write(&file.path, content.into()));
        self.files.push(file);
        self.wait_for_writes(get_transfer_count(&*self.store))
    }
}
