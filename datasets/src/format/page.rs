//! Encodes the content of a version 1 Parquet data page.
//!
//! With the `parquet` crate's column writer instead, converting 3 million Criteo-shaped rows takes 18% more
//! CPU time.

use bitpacking::{BitPacker, BitPacker1x};
use integer_encoding::VarInt;

const MISSING_BITS: u32 = f32::NAN.to_bits();
const MINIBLOCK_LEN: usize = BitPacker1x::BLOCK_LEN;
const MINIBLOCKS_PER_BLOCK: usize = 4;
const BLOCK_LEN: usize = MINIBLOCK_LEN * MINIBLOCKS_PER_BLOCK;

/// Appends a ULEB128 varint, zigzag-encoded if `number` is signed, as Parquet specifies.
fn push_varint(page: &mut Vec<u8>, number: impl VarInt) {
    let mut bytes = [0; 10];
    let len = number.encode_var(&mut bytes);
    page.extend_from_slice(&bytes[..len]);
}

/// Appends a run of `len` equal levels, each of one bit.
fn push_level_run(levels: &mut Vec<u8>, level: bool, len: usize) {
    if len > 0 {
        push_varint(levels, len << 1);
        levels.push(level.into());
    }
}

/// Encodes the repetition and then the definition levels of required lists of required values, and returns
/// them with their number. `offsets` has each list's start, then the end of the last.
pub(super) fn encode_list_levels(offsets: &[u32]) -> (Vec<u8>, usize) {
    let (mut repetition_levels, mut definition_levels, mut level_count) = (Vec::new(), Vec::new(), 0);
    let lengths = Vec::from_iter(offsets.array_windows().map(|&[start, end]| (end - start) as usize));
    // An empty list has one level of each kind, and no value.
    for lengths in lengths.chunk_by(|a, b| (*a == 0) == (*b == 0)) {
        let run_len = lengths.iter().map(|&len| len.max(1)).sum();
        push_level_run(&mut definition_levels, lengths[0] > 0, run_len);
        level_count += run_len;
    }
    for lengths in lengths.chunk_by(|len, _| *len <= 1) {
        push_level_run(&mut repetition_levels, false, lengths.len());
        push_level_run(&mut repetition_levels, true, lengths[lengths.len() - 1].saturating_sub(1));
    }
    let mut page = Vec::new();
    for levels in [repetition_levels, definition_levels] {
        page.extend((levels.len() as u32).to_le_bytes());
        page.extend(levels);
    }
    (page, level_count)
}

/// Encodes one or more required int32 values as `DELTA_BINARY_PACKED`.
pub(super) fn encode_integers(cells: &[u32]) -> Vec<u8> {
    let mut page = Vec::with_capacity(4 * cells.len());
    [BLOCK_LEN, MINIBLOCKS_PER_BLOCK, cells.len()]
        .into_iter()
        .for_each(|number| push_varint(&mut page, number));
    push_varint(&mut page, cells[0] as i32);
    let (packer, mut packed) = (BitPacker1x::new(), [0; 4 * MINIBLOCK_LEN]);
    for (cells, previous) in cells[1..].chunks(BLOCK_LEN).zip(cells.chunks(BLOCK_LEN)) {
        let mut padded_deltas = [0; BLOCK_LEN];
        let deltas = &mut padded_deltas[..cells.len()];
        let mut min_delta = i32::MAX;
        for (delta, (cell, previous)) in deltas.iter_mut().zip(cells.iter().zip(previous)) {
            *delta = cell.wrapping_sub(*previous);
            min_delta = min_delta.min(*delta as i32);
        }
        deltas.iter_mut().for_each(|delta| *delta = delta.wrapping_sub(min_delta as u32));
        push_varint(&mut page, min_delta);
        // A miniblock that is all padding has bit width 0 and takes no bytes, as the format requires.
        let miniblocks = padded_deltas.as_chunks::<MINIBLOCK_LEN>().0;
        let bit_widths: [u8; MINIBLOCKS_PER_BLOCK] =
            std::array::from_fn(|index| packer.num_bits(&miniblocks[index]));
        page.extend(bit_widths);
        for (miniblock, bit_width) in miniblocks.iter().zip(bit_widths) {
            let len = packer.compress(miniblock, &mut packed, bit_width);
            page.extend_from_slice(&packed[..len]);
        }
    }
    page
}

/// Encodes optional floats, given as bits: one run of definition levels, then the present values as `PLAIN`.
pub(super) fn encode_floats(cells: &[u32]) -> Vec<u8> {
    let (mut present_values, mut present_count) = (vec![0; cells.len()], 0);
    let mut pack_levels = |octet: &[u32]| {
        octet.iter().zip(0..8).fold(0u8, |level_bits, (&cell, bit)| {
            present_values[present_count] = cell;
            present_count += usize::from(cell != MISSING_BITS);
            level_bits | u8::from(cell != MISSING_BITS) << bit
        })
    };
    let (octets, remainder) = cells.as_chunks::<8>();
    let mut level_bits: Vec<_> = octets.iter().map(|octet| pack_levels(octet)).collect();
    level_bits.extend((!remainder.is_empty()).then(|| pack_levels(remainder)));
    // A run's header is its length shifted left by one. The lowest bit is 1 for bit-packed levels, and 0 for
    // one repeated level.
    let (header, levels) = if present_count == cells.len() {
        (present_count << 1, &[1][..])
    } else {
        (level_bits.len() << 1 | 1, &level_bits[..])
    };
    let mut page = Vec::with_capacity(16 + levels.len() + 4 * present_count);
    page.extend(((header.required_space() + levels.len()) as u32).to_le_bytes());
    push_varint(&mut page, header);
    page.extend_from_slice(levels);
    page.extend_from_slice(bytemuck::cast_slice(&present_values[..present_count]));
    page
}
