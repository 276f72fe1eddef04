//! Prefetches table records, whose look-ups are random. A block's records are prefetched together, so that their cache
//! misses overlap.

/// Prefetches the first and the last cache line of `record`.
#[inline(always)]
pub fn prefetch_record(record: &[f32]) {
    #[cfg(target_arch = "x86_64")]
    for value in [&record[0], &record[record.len() - 1]] {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE, and a prefetch neither faults nor changes memory.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast()) };
    }
}
