//! Decides whether a shard's work runs on the job's thread pool or on the calling thread.

use rayon::ThreadPool;

/// For fewer rows than this, waking the pool from outside costs more than the work itself.
const MIN_PARALLEL_ROW_COUNT: usize = 1 << 14;

/// Runs work that costs about as much as updating `row_count` table rows. Its [tasks](ferrofm_core::parallel) run in
/// parallel if it is large, or if the caller is on the pool already.
pub fn run_row_work<T: Send>(pool: &ThreadPool, row_count: usize, run_work: impl FnOnce() -> T + Send) -> T {
    if row_count >= MIN_PARALLEL_ROW_COUNT { pool.install(run_work) } else { run_work() }
}
