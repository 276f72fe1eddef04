//! The operands of a product in bfloat16, for AVX-512's dot product of pairs.
//!
//! Values are rounded to the nearest even, and products are summed in float32. The instructions treat subnormal
//! numbers as zero, whatever the floating-point mode.

use std::arch::x86_64::{__m512bh, __m512i, _mm512_cvtne2ps_pbh, _mm512_dpbf16_ps};
use std::mem::transmute;

use bytemuck::cast;
use pulp::x86::V4;
use pulp::{Simd, f32x16};

use super::matmul::Arithmetic;
use super::matrix::MatrixView;
use super::simd::{AlignedBuffer, LINE_LEN, VectorOps, vectorized};
use crate::tiles::split_range;

/// The values that fill one vector of words.
const BLOCK_DEPTH: usize = 2 * LINE_LEN;

pulp::simd_type!({
    /// Proof that the CPU has AVX-512 BF16. It lists all of [`V4`], so that the methods of that are inlined.
    pub struct Bf16 {
        fxsr: f!("fxsr"),
        popcnt: f!("popcnt"),
        avx2: f!("avx2"),
        bmi1: f!("bmi1"),
        bmi2: f!("bmi2"),
        fma: f!("fma"),
        lzcnt: f!("lzcnt"),
        avx512f: f!("avx512f"),
        avx512bw: f!("avx512bw"),
        avx512cd: f!("avx512cd"),
        avx512dq: f!("avx512dq"),
        avx512vl: f!("avx512vl"),
        avx512bf16: f!("avx512bf16"),
    }
});

impl Bf16 {
    /// The view of the words of a matrix with this shape, which [`Self::pack_rows`] has written to `words`.
    pub fn view_packed_rows(words: &[f32], row_count: usize, depth: usize) -> MatrixView<'_> {
        let column_count = depth.div_ceil(2);
        let row_stride = column_count.next_multiple_of(LINE_LEN);
        MatrixView { data: words, row_count, column_count, row_stride, column_stride: 1 }
    }

    /// Rounds the left operand of a product. Each row of words starts on a cache line.
    pub fn pack_rows<'a>(self, values: MatrixView, buffer: &'a mut AlignedBuffer) -> MatrixView<'a> {
        let (row_count, depth) = (values.row_count, values.column_count);
        let line_count = depth.div_ceil(BLOCK_DEPTH);
        let words = buffer.get_prefix(row_count * line_count * LINE_LEN);
        let lines: &mut [f32x16] = bytemuck::cast_slice_mut(words);
        vectorized!(@run self, bf16, for (rows, lines) in
            split_range(row_count, LINE_LEN).zip(lines.chunks_mut(LINE_LEN * line_count))
        {
            for (line_index, columns) in split_range(depth, BLOCK_DEPTH).enumerate() {
                let block = values.slice_block(rows.clone(), columns);
                // With a constant shape, the loads need no masks.
                let square = match (block.row_count, block.column_count) {
                    (LINE_LEN, BLOCK_DEPTH) => bf16.round_block(block.slice_block(0..LINE_LEN, 0..BLOCK_DEPTH)),
                    _ => bf16.round_block(block),
                };
                for (row, line) in lines.chunks_exact_mut(line_count).zip(square) {
                    row[line_index] = line;
                }
            }
        });
        Self::view_packed_rows(words, row_count, depth)
    }

    /// For at most 16 rows of 32 values: one vector for each row, with adjacent values paired.
    #[inline(always)]
    fn round_block(self, block: MatrixView) -> [f32x16; LINE_LEN] {
        match block.column_stride {
            1 => self.round_along_rows(block),
            _ => self.get_simd().transpose_square(self.round_across_rows(block.to_transposed())),
        }
    }

    /// For at most 16 contiguous rows of 32 values: one vector for each row, with adjacent values paired.
    #[inline(always)]
    fn round_along_rows(self, block: MatrixView) -> [f32x16; LINE_LEN] {
        let simd = self.get_simd();
        let mut square = [simd.splat_f32s(0.0); LINE_LEN];
        for (row, vector) in square.iter_mut().enumerate() {
            let values = &block.data[row.min(block.row_count - 1) * block.row_stride..][..block.column_count];
            let (low, high) = values.split_at(values.len().min(LINE_LEN));
            *vector = cast(self.round_vectors(simd.load_vector(low), simd.load_vector(high)));
        }
        square
    }

    /// For at most 32 contiguous rows of 16 values: one vector for each pair of rows.
    #[inline(always)]
    fn round_across_rows(self, block: MatrixView) -> [f32x16; LINE_LEN] {
        let mut square = [self.get_simd().splat_f32s(0.0); LINE_LEN];
        for (pair_index, vector) in square.iter_mut().enumerate() {
            let [even, odd] = Self::get_row_pair(block, pair_index);
            *vector = self.interleave_rows(even, odd);
        }
        square
    }

    /// A row past the last one is empty.
    #[inline(always)]
    fn get_row_pair(block: MatrixView<'_>, pair_index: usize) -> [&[f32]; 2] {
        let get_row = |row: usize| match row < block.row_count {
            true => &block.data[row * block.row_stride..][..block.column_count],
            false => &block.data[..0],
        };
        [get_row(2 * pair_index), get_row(2 * pair_index + 1)]
    }

    /// Pairs the first 16 values of two rows.
    #[inline(always)]
    fn interleave_rows(self, even: &[f32], odd: &[f32]) -> f32x16 {
        const ORDER: [u16; 32] = [
            0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13,
            29, 14, 30, 15, 31,
        ];
        let simd = self.get_simd();
        let halves = self.round_vectors(simd.load_vector(even), simd.load_vector(odd));
        cast(simd.avx512bw._mm512_permutexvar_epi16(cast(ORDER), halves))
    }

    /// The 32 values of `low` and then `high`, in bfloat16.
    #[inline(always)]
    fn round_vectors(self, low: f32x16, high: f32x16) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instruction, and any 64 bytes are valid in both types.
        unsafe { transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(cast(high), cast(low))) }
    }
}

impl Arithmetic for Bf16 {
    type Simd = V4;
    const WORD_DEPTH: usize = 2;

    #[inline(always)]
    fn get_simd(self) -> V4 {
        // SAFETY: `self` has the features of `V4` that AVX2 does not imply.
        unsafe { V4::new_unchecked() }
    }

    #[inline(always)]
    fn multiply_add(self, left: f32x16, right: f32x16, sum: f32x16) -> f32x16 {
        // SAFETY: `self` proves that the CPU has the instruction, and any 64 bytes are valid in both types.
        unsafe {
            let (left, right) = (transmute::<f32x16, __m512bh>(left), transmute::<f32x16, __m512bh>(right));
            cast(_mm512_dpbf16_ps(cast(sum), left, right))
        }
    }

    #[inline(always)]
    fn pack_panel<const VECTOR_COUNT: usize>(self, right: MatrixView, panel: &mut [[f32x16; VECTOR_COUNT]]) {
        if right.column_stride == 1 {
            for (pair_index, vectors) in panel[..right.row_count.div_ceil(2)].iter_mut().enumerate() {
                let [even, odd] = Self::get_row_pair(right, pair_index);
                for (index, vector) in vectors.iter_mut().enumerate() {
                    let start = index * LINE_LEN;
                    *vector = self.interleave_rows(&even[start..], &odd[start.min(odd.len())..]);
                }
            }
            return;
        }
        for (index, columns) in split_range(right.column_count, LINE_LEN).enumerate() {
            for rows in split_range(right.row_count, BLOCK_DEPTH) {
                let block = right.slice_block(rows.clone(), columns.clone()).to_transposed();
                let square = self.get_simd().transpose_square(match (block.row_count, block.column_count) {
                    (LINE_LEN, BLOCK_DEPTH) => {
                        self.round_along_rows(block.slice_block(0..LINE_LEN, 0..BLOCK_DEPTH))
                    }
                    _ => self.round_along_rows(block),
                });
                for (lane, vectors) in panel[rows.start / 2..][..LINE_LEN].iter_mut().enumerate() {
                    vectors[index] = square[lane];
                }
            }
        }
    }
}
