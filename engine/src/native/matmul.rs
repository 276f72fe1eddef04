//! The matrix product.
//!
//! Each element is a chain of fused multiply-adds in order of depth, split at indices that follow from the
//! depth alone. So its bits depend on neither the vector width, the host's caches nor the thread count.
//!
//! The kernel works on 32-bit *words*. A word is one float32, or two bfloat16 that are adjacent in depth.

use std::array::from_fn;
use std::ops::Range;

use ferrofm_core::ScratchPool;
use ferrofm_core::parallel::run_tasks;
use pulp::Simd;

use super::bf16::Bf16;
use super::matrix::{MatrixOutput, MatrixView};
use super::simd::{AlignedBuffer, Isa, LINE_LEN, VectorOps, prefetch_line, vectorized};
use crate::tiles::split_range;

/// The longest chain of multiply-adds, in words.
const MAX_DEPTH: usize = 256;
/// A task of a parallel product has at least this many multiply-adds.
const MIN_TASK_MULTIPLY_ADD_COUNT: usize = 1 << 21;
/// The same for its rows, because each task packs the right operand again.
const MIN_TASK_ROW_COUNT: usize = 24;

/// How words are multiplied.
pub trait Arithmetic: Copy {
    type Simd: VectorOps;
    /// The number of values in a word.
    const WORD_DEPTH: usize;

    fn get_simd(self) -> Self::Simd;

    fn multiply_add(self, left: Vector<Self>, right: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;

    /// Writes the words of `right` to `panel`, which has 16 spare rows. The lanes past the last column are never
    /// stored, so they may hold anything.
    fn pack_panel<const VECTOR_COUNT: usize>(
        self,
        right: MatrixView,
        panel: &mut [[Vector<Self>; VECTOR_COUNT]],
    );
}

pub type Vector<A> = <<A as Arithmetic>::Simd as Simd>::f32s;

/// The left operand of a product, which decides its arithmetic.
#[derive(Clone, Copy)]
pub struct LeftMatrix<'a> {
    pub words: MatrixView<'a>,
    pub bf16: Option<Bf16>,
}

impl<'a> LeftMatrix<'a> {
    /// With `bf16`, it rounds `values` into `buffer`.
    pub fn new(values: MatrixView<'a>, bf16: Option<Bf16>, buffer: &'a mut AlignedBuffer) -> Self {
        Self { words: bf16.map_or(values, |bf16| bf16.pack_rows(values, buffer)), bf16 }
    }

    #[inline(always)]
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        Self { words: self.words.slice_block(rows, 0..self.words.column_count), ..self }
    }

    /// `depth` is in values, and starts at an even index.
    #[inline(always)]
    pub fn slice_depth(self, depth: Range<usize>) -> Self {
        let word_depth = self.bf16.map_or(1, |_| Bf16::WORD_DEPTH);
        let columns = depth.start / word_depth..depth.end.div_ceil(word_depth);
        Self { words: self.words.slice_block(0..self.words.row_count, columns), ..self }
    }
}

#[inline(never)]
pub fn multiply_matrices(
    isa: Isa,
    left: LeftMatrix,
    right: MatrixView,
    output: MatrixOutput,
    panel: &mut AlignedBuffer,
) {
    let panel = panel.get_prefix((MAX_DEPTH + LINE_LEN) * 4 * LINE_LEN);
    match left.bf16 {
        Some(bf16) => vectorized!(@run bf16, bf16, multiply_blocks(bf16, left.words, right, output, panel)),
        None => vectorized!(isa, |simd| multiply_blocks(Fp32(simd), left.words, right, output, panel)),
    }
}

/// Gives the bits of [`multiply_matrices`], with the rows of a large product divided among threads.
pub fn multiply_in_parallel(
    isa: Isa,
    left: LeftMatrix,
    right: MatrixView,
    MatrixOutput { data, row_stride, should_add }: MatrixOutput,
    panels: &ScratchPool<AlignedBuffer>,
) {
    let task_row_count = MIN_TASK_MULTIPLY_ADD_COUNT
        .div_ceil(right.row_count * right.column_count)
        .next_multiple_of(MIN_TASK_ROW_COUNT);
    let tasks =
        split_range(left.words.row_count, task_row_count).zip(data.chunks_mut(task_row_count * row_stride));
    run_tasks(tasks, |(rows, data)| {
        let output = MatrixOutput { data, row_stride, should_add };
        multiply_matrices(isa, left.slice_rows(rows), right, output, &mut panels.take_value());
    });
}

#[inline(always)]
fn multiply_blocks<A: Arithmetic>(
    arithmetic: A,
    left: MatrixView,
    right: MatrixView,
    output: MatrixOutput,
    panel: &mut [f32],
) {
    assert_eq!(left.column_count, right.row_count.div_ceil(A::WORD_DEPTH));
    let (panel, lane_count) = (bytemuck::cast_slice_mut(panel), A::Simd::F32_LANES);
    // Six rows of this many vectors take three quarters of the registers.
    let max_vector_count = A::Simd::REGISTER_COUNT / 8;
    for words in
        split_range(left.column_count, left.column_count.div_ceil(left.column_count.div_ceil(MAX_DEPTH)))
    {
        let left = left.slice_block(0..left.row_count, words.clone());
        let depth = words.start * A::WORD_DEPTH..right.row_count.min(words.end * A::WORD_DEPTH);
        for columns in split_range(right.column_count, max_vector_count * lane_count) {
            let data = &mut output.data[columns.start..];
            let output = MatrixOutput {
                data,
                row_stride: output.row_stride,
                should_add: output.should_add || depth.start > 0,
            };
            let right = right.slice_block(depth.clone(), columns);
            match right.column_count.div_ceil(lane_count) {
                4 if max_vector_count == 4 => multiply_strip::<A, 4>(arithmetic, left, right, output, panel),
                3 if max_vector_count == 4 => multiply_strip::<A, 3>(arithmetic, left, right, output, panel),
                2 => multiply_strip::<A, 2>(arithmetic, left, right, output, panel),
                _ => multiply_strip::<A, 1>(arithmetic, left, right, output, panel),
            }
        }
    }
}

/// Multiplies by a right side that is `VECTOR_COUNT` vectors wide.
#[inline(always)]
fn multiply_strip<A: Arithmetic, const VECTOR_COUNT: usize>(
    arithmetic: A,
    left: MatrixView,
    right: MatrixView,
    mut output: MatrixOutput,
    panel: &mut [Vector<A>],
) {
    let panel = panel.as_chunks_mut::<VECTOR_COUNT>().0;
    arithmetic.pack_panel(right, panel);
    let (panel, column_count) = (&panel[..left.column_count], right.column_count);
    let mut row = 0;
    while row < left.row_count {
        row += match left.row_count - row {
            1 => multiply_tile::<A, 1, VECTOR_COUNT>(arithmetic, left, row, panel, column_count, &mut output),
            2 | 3 => {
                multiply_tile::<A, 2, VECTOR_COUNT>(arithmetic, left, row, panel, column_count, &mut output)
            }
            4 | 5 | 8 => {
                multiply_tile::<A, 4, VECTOR_COUNT>(arithmetic, left, row, panel, column_count, &mut output)
            }
            _ => multiply_tile::<A, 6, VECTOR_COUNT>(arithmetic, left, row, panel, column_count, &mut output),
        };
    }
}

/// Computes `ROW_COUNT` rows from `first_row` on in registers, and returns `ROW_COUNT`.
#[inline(always)]
fn multiply_tile<A: Arithmetic, const ROW_COUNT: usize, const VECTOR_COUNT: usize>(
    arithmetic: A,
    left: MatrixView,
    first_row: usize,
    panel: &[[Vector<A>; VECTOR_COUNT]],
    column_count: usize,
    output: &mut MatrixOutput,
) -> usize {
    let (simd, lane_count) = (arithmetic.get_simd(), A::Simd::F32_LANES);
    let last_offset = (ROW_COUNT - 1) * left.row_stride + (panel.len() - 1) * left.column_stride;
    let data = &left.data[first_row * left.row_stride..][..=last_offset];
    for row in first_row..first_row + ROW_COUNT {
        for index in 0..VECTOR_COUNT {
            prefetch_line(output.data, row * output.row_stride + index * lane_count);
        }
    }
    let mut sums = [[simd.splat_f32s(0.0); VECTOR_COUNT]; ROW_COUNT];
    for (depth, vectors) in panel.iter().enumerate() {
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the index is at most `last_offset`, as `row < ROW_COUNT` and `depth < panel.len()`.
            let factor = unsafe { *data.get_unchecked(row * left.row_stride + depth * left.column_stride) };
            for (sum, &vector) in sums.iter_mut().zip(vectors) {
                *sum = arithmetic.multiply_add(simd.splat_f32s(factor), vector, *sum);
            }
        }
    }
    for (row, sums) in sums.iter().enumerate() {
        let target = &mut output.data[(first_row + row) * output.row_stride..][..column_count];
        for (index, &sum) in sums.iter().enumerate() {
            let target = &mut target[index * lane_count..];
            simd.store_vector(
                target,
                if output.should_add { simd.add_f32s(simd.load_vector(target), sum) } else { sum },
            );
        }
    }
    ROW_COUNT
}

#[derive(Clone, Copy)]
struct Fp32<S>(S);

impl<S: VectorOps> Arithmetic for Fp32<S> {
    type Simd = S;
    const WORD_DEPTH: usize = 1;

    #[inline(always)]
    fn get_simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, left: S::f32s, right: S::f32s, sum: S::f32s) -> S::f32s {
        self.0.mul_add_f32s(left, right, sum)
    }

    #[inline(always)]
    fn pack_panel<const VECTOR_COUNT: usize>(self, right: MatrixView, panel: &mut [[S::f32s; VECTOR_COUNT]]) {
        let (simd, lane_count) = (self.0, S::F32_LANES);
        if right.column_stride == 1 {
            for (row, vectors) in panel[..right.row_count].iter_mut().enumerate() {
                let source = &right.data[row * right.row_stride..][..right.column_count];
                for (index, vector) in vectors.iter_mut().enumerate() {
                    *vector = simd.load_vector(&source[index * lane_count..]);
                }
            }
            return;
        }
        for (index, columns) in split_range(right.column_count, lane_count).enumerate() {
            let offsets = from_fn(|lane| (columns.start + lane).min(columns.end - 1) * right.column_stride);
            for row in (0..right.row_count).step_by(lane_count) {
                let square = simd.load_transposed(&right.data[row..], offsets);
                for (lane, vectors) in panel[row..][..lane_count].iter_mut().enumerate() {
                    vectors[index] = square[lane];
                }
            }
        }
    }
}
