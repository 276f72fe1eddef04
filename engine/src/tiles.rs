//! Splitting work into pieces that fit in a cache.

use std::ops::Range;

use ferrofm_models::Program;

/// The number of examples that the native engine takes through a program together.
pub const CPU_TILE_SIZE: usize = 128;

/// Splits `0..len` into ranges of `size`. The last may be shorter.
#[inline(always)]
pub fn split_range(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(size)).map(move |index| index * size..len.min((index + 1) * size))
}

/// The examples per tile in training. Batch norm needs the whole micro-batch at once.
pub fn get_training_tile_size(program: &Program, example_count: usize, max_tile_size: usize) -> usize {
    if program.has_batch_norm { example_count } else { example_count.min(max_tile_size) }
}

/// The tiles that one thread takes in a row. Each such part costs a pass over the dense gradient, so parts grow once a
/// micro-batch has enough of them.
pub fn count_tiles_per_part(example_count: usize) -> usize {
    match example_count {
        ..2048 => 1,
        2048..16_384 => 2,
        _ => 4,
    }
}

/// The number of threads that a training micro-batch keeps busy on a CPU, if it has no batch norm.
pub fn count_parts(example_count: usize) -> usize {
    example_count.div_ceil(CPU_TILE_SIZE * count_tiles_per_part(example_count))
}
