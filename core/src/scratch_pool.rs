//! Reusable scratch memory for tasks that may run on any thread.

use std::ops::{Deref, DerefMut};

use parking_lot::Mutex;

const FREE_LIST_COUNT: usize = 256;

/// It never blocks, because a Rayon thread that holds a value may run another task while it waits. Each thread of a
/// Rayon pool has a free list of its own, so a value stays in one core's cache.
pub struct ScratchPool<T> {
    free_lists: Vec<Mutex<Vec<T>>>,
}

/// Returns its value to the pool when it is dropped.
pub struct ScratchGuard<'a, T: Default> {
    value: T,
    free_list: &'a Mutex<Vec<T>>,
}

impl<T> Default for ScratchPool<T> {
    fn default() -> Self {
        Self { free_lists: (0..FREE_LIST_COUNT).map(|_| Mutex::default()).collect() }
    }
}

impl<T: Default> ScratchPool<T> {
    /// Returns a value as an earlier task left it, or a new one.
    pub fn take_value(&self) -> ScratchGuard<'_, T> {
        let free_list = &self.free_lists[rayon::current_thread_index().unwrap_or(0) % FREE_LIST_COUNT];
        let value = free_list.lock().pop();
        ScratchGuard { value: value.unwrap_or_default(), free_list }
    }
}

impl<T: Default> Deref for ScratchGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Default> DerefMut for ScratchGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: Default> Drop for ScratchGuard<'_, T> {
    fn drop(&mut self) {
        self.free_list.lock().push(std::mem::take(&mut self.value));
    }
}

#[test]
fn values_are_reused_but_never_shared() {
    let pool = ScratchPool::<u32>::default();
    *pool.take_value() = 7;
    let (reused, created) = (pool.take_value(), pool.take_value());
    assert_eq!((*reused, *created), (7, 0));
}
