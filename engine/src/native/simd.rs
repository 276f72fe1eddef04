//! SIMD vectors and aligned memory.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable, cast};
use pulp::x86::{V3, V4};
use pulp::{MemMask, Simd};

use super::bf16::Bf16;

/// The floats in a cache line, and in the widest vector.
pub const LINE_LEN: usize = 16;

#[derive(Clone, Copy, Debug)]
pub enum Isa {
    Avx512(V4),
    Avx2(V3),
}

impl Isa {
    pub fn list_available() -> impl Iterator<Item = Self> {
        V4::try_new().map(Self::Avx512).into_iter().chain(V3::try_new().map(Self::Avx2))
    }

    pub fn find_bf16(self) -> Option<Bf16> {
        Bf16::try_new().filter(|_| matches!(self, Self::Avx512(_)))
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Avx512(_) => "AVX-512",
            Self::Avx2(_) => "AVX2",
        }
    }
}

/// Compiles `$body` for each instruction set, and runs one. Only what is inlined into it gets the wide vectors.
macro_rules! vectorized {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa {
            $crate::native::simd::Isa::Avx512(token) => vectorized!(@run token, $simd, $body),
            $crate::native::simd::Isa::Avx2(token) => vectorized!(@run token, $simd, $body),
        }
    };
    (@run $token:ident, $simd:pat_param, $body:expr) => {
        $token.vectorize($crate::native::simd::as_fn_once(#[inline(always)] move || { let $simd = $token; $body }))
    };
}
pub(super) use vectorized;

/// Makes a closure `FnOnce` and no more. Any other is called through a shim, which is not inlined.
#[inline(always)]
pub fn as_fn_once<T, F: FnOnce() -> T>(closure: F) -> F {
    closure
}

/// Prefetches the cache line of `floats[index]`. An index out of range has no effect.
#[inline(always)]
pub fn prefetch_line(floats: &[f32], index: usize) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch neither faults nor changes memory.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(floats.as_ptr().wrapping_add(index).cast()) };
}

pub trait VectorOps: Simd {
    /// Interleaves two vectors.
    fn interleave_vectors(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2];

    /// Transposes the square that the first `F32_LANES` vectors make.
    #[inline(always)]
    fn transpose_square(self, mut square: [Self::f32s; LINE_LEN]) -> [Self::f32s; LINE_LEN] {
        let half = Self::F32_LANES / 2;
        for _ in 0..Self::F32_LANES.ilog2() {
            let before = square;
            for row in 0..half {
                [square[2 * row], square[2 * row + 1]] =
                    self.interleave_vectors(before[row], before[row + half]);
            }
        }
        square
    }

    /// Loads a vector from each of the first `F32_LANES` offsets, as `load_vector` would, and transposes them.
    #[inline(always)]
    fn load_transposed(self, source: &[f32], offsets: [usize; LINE_LEN]) -> [Self::f32s; LINE_LEN] {
        let (mut square, lane_count) = ([self.splat_f32s(0.0); LINE_LEN], Self::F32_LANES);
        let offsets = &offsets[..lane_count];
        // One check for all the loads lets the square stay in registers.
        if offsets.iter().fold(0, |last, &offset| offset.max(last)).saturating_add(lane_count) <= source.len()
        {
            for (vector, &offset) in square.iter_mut().zip(offsets) {
                // SAFETY: a whole vector fits after the last of the offsets.
                *vector = unsafe { source.as_ptr().add(offset).cast::<Self::f32s>().read_unaligned() };
            }
            return self.transpose_square(square);
        }
        let mut partial = square;
        for (vector, &offset) in partial.iter_mut().zip(offsets) {
            *vector = self.load_vector(&source[offset..]);
        }
        self.transpose_square(partial)
    }

    /// The first floats of a slice, with zeros past its end.
    #[inline(always)]
    fn load_vector(self, source: &[f32]) -> Self::f32s {
        if let Some(floats) = source.get(..Self::F32_LANES) {
            return bytemuck::pod_read_unaligned(bytemuck::cast_slice(floats));
        }
        // A bare mask gives one instruction, where `partial_load_f32s` makes a call.
        let mask = MemMask::new(self.mask_between_m32s(0, source.len() as u32).mask());
        // SAFETY: the mask covers the slice and nothing more.
        unsafe { self.mask_load_ptr_f32s(mask, source.as_ptr()) }
    }

    /// Writes as much of a vector as the slice has room for.
    #[inline(always)]
    fn store_vector(self, target: &mut [f32], vector: Self::f32s) {
        if let Some(floats) = target.get_mut(..Self::F32_LANES) {
            return floats.copy_from_slice(bytemuck::cast_slice(&[vector]));
        }
        let mask = MemMask::new(self.mask_between_m32s(0, target.len() as u32).mask());
        // SAFETY: the mask covers the slice and nothing more.
        unsafe { self.mask_store_ptr_f32s(mask, target.as_mut_ptr(), vector) }
    }
}

impl VectorOps for V4 {
    #[inline(always)]
    fn interleave_vectors(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        const LOW: [i32; 16] = [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23];
        const HIGH: [i32; 16] = [8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31];
        let (a, b) = (cast(a), cast(b));
        let low = self.avx512f._mm512_permutex2var_ps(a, cast(LOW), b);
        cast([low, self.avx512f._mm512_permutex2var_ps(a, cast(HIGH), b)])
    }
}

impl VectorOps for V3 {
    #[inline(always)]
    fn interleave_vectors(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        let (a, b, avx) = (cast(a), cast(b), self.avx);
        let (low, high) = (avx._mm256_unpacklo_ps(a, b), avx._mm256_unpackhi_ps(a, b));
        cast([avx._mm256_permute2f128_ps::<0x20>(low, high), avx._mm256_permute2f128_ps::<0x31>(low, high)])
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; LINE_LEN]);

/// Floats that start on a cache line.
#[derive(Clone, Default)]
pub struct AlignedBuffer(Vec<CacheLine>);

impl AlignedBuffer {
    /// The first `len` floats, with unspecified values. The buffer grows if it is shorter.
    #[inline(always)]
    pub fn get_prefix(&mut self, len: usize) -> &mut [f32] {
        if self.len() < len {
            self.0 = bytemuck::zeroed_vec(len.div_ceil(LINE_LEN));
        }
        &mut self[..len]
    }

    pub fn get_zeroed(&mut self, len: usize) -> &mut [f32] {
        let floats = self.get_prefix(len);
        floats.fill(0.0);
        floats
    }
}

impl Deref for AlignedBuffer {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for AlignedBuffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
