//! Orders staged rows by time, as far as a split needs it, in constant memory.

use anyhow::Result;

use super::parse::staged_file::{StagedBlock, StagedColumn};

const DIGIT_BITS: u32 = 16;

/// Ranks rows by time and then by input order, but only relative to some boundary ranks.
pub(super) struct TimeOrder {
    column_index: usize,
    boundaries: [Boundary; 2],
}

/// The first row of a split.
struct Boundary {
    rank: u64,
    time: u64,
    /// The number of rows still to come that have this `time`, but precede the boundary.
    tie_count: u64,
}

/// Each row's time, as [`encode_sort_key`](crate::input::time::encode_sort_key) gives it.
fn read_times(block: &StagedBlock, column_index: usize) -> Result<impl Iterator<Item = u64> + use<>> {
    let StagedColumn { codes, cells, .. } = block.read_column(column_index)?;
    Ok(codes.cells.into_iter().map(move |code| bytemuck::cast(cells.as_chunks::<2>().0[code as usize])))
}

impl TimeOrder {
    /// Finds the rows at the ascending `ranks` by radix selection, with a pass over the times for each digit.
    pub fn new(blocks: &[StagedBlock], column_index: usize, ranks: [u64; 2]) -> Result<Self> {
        let mut boundaries = ranks.map(|rank| Boundary { rank, time: 0, tie_count: rank });
        for shift in (0..u64::BITS / DIGIT_BITS).rev().map(|index| index * DIGIT_BITS) {
            let mut histograms = [(); 2].map(|()| vec![0u64; 1 << DIGIT_BITS]);
            for block in blocks {
                for time in read_times(block, column_index)? {
                    for (boundary, histogram) in boundaries.iter().zip(&mut histograms) {
                        // In range only if the higher digits, which are known, are equal.
                        if let Some(count) = histogram.get_mut(((time ^ boundary.time) >> shift) as usize) {
                            *count += 1;
                        }
                    }
                }
            }
            for (boundary, histogram) in boundaries.iter_mut().zip(histograms) {
                let mut digit = 0;
                while digit + 1 < histogram.len() && boundary.tie_count >= histogram[digit] {
                    boundary.tie_count -= histogram[digit];
                    digit += 1;
                }
                boundary.time |= (digit as u64) << shift;
            }
        }
        Ok(Self { column_index, boundaries })
    }

    /// For each row, the rank of the last boundary that it does not precede, or 0. Takes the blocks in order.
    pub fn rank_rows(&mut self, block: &StagedBlock) -> Result<Vec<u64>> {
        let times = read_times(block, self.column_index)?;
        let rank_row = |time| {
            let mut rank = 0;
            for boundary in &mut self.boundaries {
                if time == boundary.time && boundary.tie_count > 0 {
                    boundary.tie_count -= 1;
                } else if time >= boundary.time {
                    rank = boundary.rank;
                }
            }
            rank
        };
        Ok(times.map(rank_row).collect())
    }
}
