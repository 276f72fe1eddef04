//! One shard's rows of one embedding table.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use ferrofm_core::ShardSpec;
use ferrofm_core::parallel::run_tasks;
use ferrofm_core::random::Seed;
use ferrofm_optimizers::{BLOCK_ROW_COUNT, LearningRateSchedule, RowOptimizer};
use ferrofm_proto::packed::Word;
use ferrofm_run::tensor_file::RowRecords;
use memmap2::MmapMut;
use rayon::ThreadPool;

use super::parallelism::run_row_work;
use super::prefetch::prefetch_record;
use super::row_set::RowSet;
use super::row_update::{TableUpdate, UpdateTask};

/// The number of rows that one task initialises.
const INIT_TASK_ROW_COUNT: usize = 1 << 14;

pub struct EmbeddingTableShard {
    pub optimizer: RowOptimizer,
    pub row_count: usize,
    shard: ShardSpec,
    /// The records, as float32 `[row_count, optimizer.record_len]`.
    memory: MmapMut,
    /// They hold the previous records of the rows that the last step updated.
    update_tasks: Vec<UpdateTask>,
    /// The previous records of the rows that have been written for the last or the next commit. Its ids are
    /// distinct row indices.
    undo_log: RowRecords,
    /// The rows that [`Self::write_records`] has added to `undo_log`.
    written_rows: RowSet,
    snapshot: Option<TableSnapshot>,
}

/// A copy of the table at one step, made incrementally while training continues. A row is copied when the
/// scan reaches it or just before its first update, whichever comes first.
struct TableSnapshot {
    /// The versions of the rows that belong in the snapshot.
    versions: RangeInclusive<u32>,
    scanned_row_count: usize,
    /// The rows that have changed ahead of the scan, which skips them. A version cannot show that, because a
    /// write may keep it and a rollback restores it.
    changed_rows: RowSet,
    copied_rows: RowRecords,
}

impl TableSnapshot {
    /// Takes the `record` of a row that is being overwritten, and its `version`.
    #[inline(always)]
    fn preserve_record(&mut self, shard: ShardSpec, row_index: usize, record: &[f32], version: u32) {
        if row_index >= self.scanned_row_count
            && self.changed_rows.insert(row_index)
            && self.versions.contains(&version)
        {
            self.copied_rows.push(shard.get_row_id(row_index), record);
        }
    }
}

impl EmbeddingTableShard {
    /// The part that `shard` holds of a table with `table_row_count` rows, with its seeded initial values.
    pub fn new(
        optimizer: RowOptimizer,
        shard: ShardSpec,
        table_row_count: u32,
        seed: Seed,
        pool: &ThreadPool,
    ) -> Result<Self> {
        let row_count = shard.count_rows(table_row_count);
        let byte_count = row_count * optimizer.record_len * 4;
        let mut memory = MmapMut::map_anon(byte_count).with_context(|| {
            format!(
                "no memory for a table of {} MiB: add shards, or raise option `min_count`",
                byte_count >> 20
            )
        })?;
        // Lookups are random, so with small pages nearly all would miss the TLB. This is only a hint, and may
        // fail.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let tasks = bytemuck::cast_slice_mut::<_, f32>(&mut memory)
            .chunks_mut(INIT_TASK_ROW_COUNT * optimizer.record_len);
        let initialize_records = |(task_index, records): (usize, &mut [f32])| {
            for (row_index, record) in
                (task_index * INIT_TASK_ROW_COUNT..).zip(records.chunks_exact_mut(optimizer.record_len))
            {
                optimizer.initialize_record(record, seed.fold_in(shard.get_row_id(row_index).into()));
            }
        };
        run_row_work(pool, row_count, || run_tasks(tasks.enumerate(), initialize_records));
        let (update_tasks, undo_log, written_rows) = Default::default();
        Ok(Self { optimizer, row_count, shard, memory, update_tasks, undo_log, written_rows, snapshot: None })
    }

    pub fn count_bytes(&self) -> usize {
        self.row_count * self.optimizer.record_len * 4
    }

    /// Writes the current parameters at `row_indices` to `rows`, `[row_indices.len(), row_width]`.
    pub fn read_rows(&self, row_indices: &[Word], schedule: &LearningRateSchedule, rows: &mut [f32]) {
        self.optimizer.dispatch_kernel(
            #[inline(always)]
            |optimizer| self.run_read_kernel(optimizer, row_indices, schedule, rows),
        );
    }

    #[inline(always)]
    fn run_read_kernel(
        &self,
        optimizer: RowOptimizer,
        row_indices: &[Word],
        schedule: &LearningRateSchedule,
        rows: &mut [f32],
    ) {
        let RowOptimizer { row_width, record_len, .. } = optimizer;
        let records = bytemuck::cast_slice::<_, f32>(&self.memory);
        let get_record =
            |row_index: &Word| &records[u32::from_le_bytes(*row_index) as usize * record_len..][..record_len];
        for (row_indices, rows) in
            row_indices.chunks(BLOCK_ROW_COUNT).zip(rows.chunks_mut(BLOCK_ROW_COUNT * row_width))
        {
            row_indices.iter().for_each(|row_index| prefetch_record(get_record(row_index)));
            let decays = optimizer.compute_decays(row_indices.iter().map(get_record), schedule);
            for ((row_index, &decay), row) in
                row_indices.iter().zip(&decays).zip(rows.chunks_exact_mut(row_width))
            {
                optimizer.read_row(get_record(row_index), decay, row);
            }
        }
    }

    pub fn apply_gradients(&mut self, update: TableUpdate) {
        self.clear_undo_log();
        let Self { optimizer, shard, memory, update_tasks, snapshot, .. } = self;
        // A single shard is never ahead of another, so it is never rolled back.
        let should_log = shard.count > 1 || snapshot.is_some();
        update.update_records(*optimizer, bytemuck::cast_slice_mut(memory), update_tasks, should_log);
        if let Some(snapshot) = snapshot {
            for RowRecords { ids, records } in update_tasks.iter().map(|task| &task.previous_records) {
                for (&row_index, record) in ids.iter().zip(records.chunks_exact(optimizer.record_len)) {
                    snapshot.preserve_record(
                        *shard,
                        row_index as usize,
                        record,
                        optimizer.get_row_version(record),
                    );
                }
            }
        }
    }

    fn write_record(&mut self, row_index: usize, record: &[u8]) {
        let record_bytes = self.optimizer.record_len * 4;
        self.memory[row_index * record_bytes..][..record_bytes].copy_from_slice(record);
    }

    /// Copies the records at `row_indices` to `output`, `[row_indices.len(), record_len]`.
    pub fn read_records(&self, row_indices: &[Word], output: &mut [f32]) {
        let (records, record_len) = (bytemuck::cast_slice::<_, f32>(&self.memory), self.optimizer.record_len);
        let get_record =
            |row_index: &Word| &records[u32::from_le_bytes(*row_index) as usize * record_len..][..record_len];
        for (row_indices, output) in
            row_indices.chunks(BLOCK_ROW_COUNT).zip(output.chunks_mut(BLOCK_ROW_COUNT * record_len))
        {
            row_indices.iter().for_each(|row_index| prefetch_record(get_record(row_index)));
            for (row_index, record) in row_indices.iter().zip(output.chunks_exact_mut(record_len)) {
                record.copy_from_slice(get_record(row_index));
            }
        }
    }

    /// Overwrites the records at `row_indices` with `new_records`, `[row_indices.len(), record_len]`. The undo
    /// log gets each row once, so it is never larger than the table.
    pub fn write_records(&mut self, row_indices: &[Word], new_records: &[Word]) {
        let Self { optimizer, shard, undo_log, written_rows, snapshot, .. } = self;
        let (records, record_len) =
            (bytemuck::cast_slice_mut::<_, f32>(&mut self.memory), optimizer.record_len);
        for (row_indices, new_records) in
            row_indices.chunks(BLOCK_ROW_COUNT).zip(new_records.chunks(BLOCK_ROW_COUNT * record_len))
        {
            let row_indices = row_indices.iter().map(|row_index| u32::from_le_bytes(*row_index) as usize);
            row_indices
                .clone()
                .for_each(|row_index| prefetch_record(&records[row_index * record_len..][..record_len]));
            for (row_index, new_record) in row_indices.zip(new_records.chunks_exact(record_len)) {
                let record = &mut records[row_index * record_len..][..record_len];
                if written_rows.insert(row_index) {
                    undo_log.push(row_index as u32, record);
                }
                if let Some(snapshot) = snapshot {
                    snapshot.preserve_record(*shard, row_index, record, optimizer.get_row_version(record));
                }
                bytemuck::cast_slice_mut(record).copy_from_slice(new_record);
            }
        }
    }

    /// Keeps the log's memory for the next changes.
    pub fn clear_undo_log(&mut self) {
        self.update_tasks.iter_mut().for_each(|task| task.previous_records.clear());
        self.undo_log.clear();
        self.written_rows.clear();
    }

    pub fn free_undo_log(&mut self) {
        (self.update_tasks, self.undo_log, self.written_rows) = Default::default();
    }

    /// Restores the records of the undo log, and frees it.
    pub fn roll_back_rows(&mut self) {
        let step_logs = std::mem::take(&mut self.update_tasks).into_iter().map(|task| task.previous_records);
        for RowRecords { ids, records } in step_logs.chain([std::mem::take(&mut self.undo_log)]) {
            // In reverse, so that a row that a faulty worker has pushed twice gets its oldest record.
            for (&row_index, record) in ids.iter().zip(records.chunks_exact(self.optimizer.record_len)).rev()
            {
                self.write_record(row_index as usize, bytemuck::cast_slice(record));
            }
        }
        self.free_undo_log();
    }

    /// Stores the packed `record` of the row `id`, unless another shard holds that row.
    pub fn restore_record(&mut self, id: u32, record: &[u8]) -> Result<()> {
        if let Some(row_index) = self.shard.find_row_index(id) {
            ensure!(row_index < self.row_count, "id {id} is beyond the end of its table");
            self.write_record(row_index, record);
        }
        Ok(())
    }

    /// Starts a snapshot of the rows whose current version is in `versions`, and abandons any earlier one.
    pub fn begin_snapshot(&mut self, versions: RangeInclusive<u32>) {
        self.snapshot = Some(TableSnapshot {
            versions,
            scanned_row_count: 0,
            changed_rows: RowSet::default(),
            copied_rows: RowRecords::default(),
        });
    }

    /// Advances the snapshot's scan by about `byte_count` bytes. Returns false if it was complete already.
    pub fn scan_rows(&mut self, byte_count: usize) -> bool {
        let Some(TableSnapshot { versions, scanned_row_count, changed_rows, copied_rows }) =
            &mut self.snapshot
        else {
            return false;
        };
        let (start, record_len) = (*scanned_row_count, self.optimizer.record_len);
        let records = bytemuck::cast_slice::<_, f32>(&self.memory).chunks_exact(record_len);
        for (row_index, record) in records.enumerate().skip(start).take(byte_count.div_ceil(4 * record_len)) {
            if versions.contains(&self.optimizer.get_row_version(record)) && !changed_rows.contains(row_index)
            {
                copied_rows.push(self.shard.get_row_id(row_index), record);
            }
            *scanned_row_count += 1;
        }
        *scanned_row_count > start
    }

    pub fn count_copied_bytes(&self) -> usize {
        self.snapshot.as_ref().map_or(0, |snapshot| snapshot.copied_rows.records.len() * 4)
    }

    pub fn take_copied_rows(&mut self) -> RowRecords {
        self.snapshot.as_mut().map(|snapshot| std::mem::take(&mut snapshot.copied_rows)).unwrap_or_default()
    }
}
