//! Fork-join parallelism on the Rayon pool of the calling thread. Outside a pool the work runs sequentially, so
//! Rayon's global pool is never started.

use rayon::prelude::*;

/// The number of floats that one task of an element-wise loop takes.
pub const TASK_LEN: usize = 1 << 16;

pub fn join_tasks<A: Send, B: Send>(
    run_first: impl FnOnce() -> A + Send,
    run_second: impl FnOnce() -> B + Send,
) -> (A, B) {
    match rayon::current_thread_index() {
        Some(_) => rayon::join(run_first, run_second),
        None => (run_first(), run_second()),
    }
}

/// Returns the results in the order of `tasks`.
pub fn map_tasks<T: Send, R: Send>(
    tasks: impl IntoIterator<Item = T>,
    run_task: impl Fn(T) -> R + Send + Sync,
) -> Vec<R> {
    let tasks = Vec::from_iter(tasks);
    match rayon::current_thread_index() {
        Some(_) if tasks.len() > 1 => tasks.into_par_iter().map(run_task).collect(),
        _ => tasks.into_iter().map(run_task).collect(),
    }
}

pub fn run_tasks<T: Send>(tasks: impl IntoIterator<Item = T>, run_task: impl Fn(T) + Send + Sync) {
    map_tasks(tasks, run_task);
}

/// Adds `values` to `sums`, element by element.
pub fn add_values(sums: &mut [f32], values: &[f32]) {
    run_tasks(sums.chunks_mut(TASK_LEN).zip(values.chunks(TASK_LEN)), |(sums, values)| {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value),
        );
    });
}

/// Panics unless the slices have one length.
pub fn copy_values<T: Copy + Send + Sync>(target: &mut [T], source: &[T]) {
    assert_eq!(target.len(), source.len());
    let chunk_len = TASK_LEN * size_of::<f32>() / size_of::<T>();
    run_tasks(target.chunks_mut(chunk_len).zip(source.chunks(chunk_len)), |(target, source)| {
        target.copy_from_slice(source)
    });
}
