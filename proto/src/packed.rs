//! Tensors as little-endian bytes. A buffer from the network has no alignment, so it is read as byte arrays.

use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use ferrofm_config::WireDtype;
use ferrofm_core::parallel::{TASK_LEN, map_tasks};
use half::bf16;

const _: () = assert!(cfg!(target_endian = "little"), "packed tensors are little-endian");

/// An unaligned `f32` or `u32`.
pub type Word = [u8; 4];

pub fn as_words(bytes: &[u8]) -> &[Word] {
    bytes.as_chunks().0
}

pub fn iter_floats(bytes: &[u8]) -> impl ExactSizeIterator<Item = f32> {
    as_words(bytes).iter().map(|word| f32::from_le_bytes(*word))
}

pub fn iter_integers(bytes: &[u8]) -> impl ExactSizeIterator<Item = u32> {
    as_words(bytes).iter().map(|word| u32::from_le_bytes(*word))
}

/// Returns the bytes of `values` without copying them.
pub fn pack_values<T: Pod + Send + Sync>(values: impl Into<Arc<Vec<T>>>) -> Bytes {
    struct Owner<T>(Arc<Vec<T>>);
    impl<T: Pod> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }
    Bytes::from_owner(Owner(values.into()))
}

/// Packed float32 that can be read as a slice.
pub struct AlignedFloats(Bytes);

impl From<Bytes> for AlignedFloats {
    /// Copies `bytes` only if they are not aligned.
    fn from(bytes: Bytes) -> Self {
        match bytemuck::try_cast_slice::<_, f32>(&bytes) {
            Ok(_) => Self(bytes),
            Err(_) => Self(pack_values(Vec::from_iter(iter_floats(&bytes)))),
        }
    }
}

impl Deref for AlignedFloats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

/// Converts packed float32 to `dtype`.
pub fn encode_wire_dtype(dtype: WireDtype, bytes: Bytes) -> Bytes {
    match dtype {
        WireDtype::Fp32 => bytes,
        WireDtype::Bf16 => pack_values(iter_floats(&bytes).map(bf16::from_f32).collect::<Vec<_>>()),
    }
}

/// Converts packed `dtype` to float32. Returns `None` unless `bytes` holds exactly `value_count` values.
pub fn decode_wire_dtype(dtype: WireDtype, bytes: Bytes, value_count: usize) -> Option<Bytes> {
    match dtype {
        WireDtype::Fp32 => (bytes.len() == 4 * value_count).then_some(bytes),
        // A bfloat16 is the high half of a float32.
        WireDtype::Bf16 => (bytes.len() == 2 * value_count).then(|| {
            pack_values(
                bytes.as_chunks().0.iter().map(|&[low, high]| [0, 0, low, high]).collect::<Vec<Word>>(),
            )
        }),
    }
}

/// Whether every packed float32 in `bytes` is finite.
pub fn is_all_finite(bytes: &[u8]) -> bool {
    const EXPONENT_MASK: u32 = 0x7F80_0000;
    const EXPONENT_ONE: u32 = 1 << 23;
    // Infinity and NaN have an exponent of all ones, so adding one carries into the sign bit. The loop has no
    // early exit, so that it is vectorised.
    let find_carries = |bytes| {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                iter_integers(bytes)
                    .fold(0, |carries, bits| carries | ((bits & EXPONENT_MASK) + EXPONENT_ONE))
            },
        )
    };
    map_tasks(bytes.chunks(4 * TASK_LEN), find_carries).iter().all(|carries| carries >> 31 == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detects_each_kind_of_non_finite_value() {
        assert!(is_all_finite(&pack_values(vec![0.0, -1.0, f32::MAX, f32::MIN, 1e-45])));
        for non_finite in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(!is_all_finite(&pack_values(vec![1.0, non_finite, 2.0])));
        }
    }

    #[test]
    fn bf16_rounds_to_nearest_and_checks_the_length() {
        let encoded = encode_wire_dtype(WireDtype::Bf16, pack_values(vec![1.0f32, -2.5, 1.005]));
        assert!(decode_wire_dtype(WireDtype::Bf16, encoded.clone(), 2).is_none());
        let decoded = decode_wire_dtype(WireDtype::Bf16, encoded, 3).unwrap();
        assert_eq!(Vec::from_iter(iter_floats(&decoded)), [1.0, -2.5, 1.007_812_5]);
    }
}
