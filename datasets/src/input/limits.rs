//! The size limits of raw input, which bound the reader's memory.

pub(super) const MAX_LINE_BYTES: usize = 1 << 20;
pub(super) const MAX_COLUMN_COUNT: usize = 4096;
/// The most entries of a list or a history, and the most numbers of a vector.
pub(crate) const MAX_LIST_LEN: usize = 4096;
/// The most numbers that the vectors of a row may have together.
pub(crate) const MAX_VECTOR_ELEMENT_COUNT: usize = 8192;
/// A block has a bit of a `u64` for each label.
pub(crate) const MAX_LABEL_COUNT: usize = u64::BITS as usize;
/// Keeps a block's dictionary codes within 16 bits.
pub(super) const MAX_BLOCK_ROW_COUNT: usize = u16::MAX as usize;
