//! Resolves a program's tensors to slices, for one call on one thread.

use std::cell::{Ref, RefCell, RefMut};
use std::ops::Range;

use ferrofm_models::Tensor;

pub enum Slice<'a> {
    Shared(&'a [f32]),
    Exclusive(&'a mut [f32]),
}

/// No instruction reads the buffer that it writes, except through its output. The cells check that.
pub struct NativeMemory<'a> {
    buffers: Vec<RefCell<Slice<'a>>>,
    /// The length of the example axis: the tile's examples and its padding.
    pub column_count: usize,
}

impl<'a> NativeMemory<'a> {
    pub fn new(buffers: impl Iterator<Item = Slice<'a>>) -> Self {
        Self { buffers: buffers.map(RefCell::new).collect(), column_count: 0 }
    }

    pub fn bind_buffer(&mut self, buffer_index: usize, floats: &'a mut [f32]) {
        *self.buffers[buffer_index].get_mut() = Slice::Exclusive(floats);
    }

    /// The number of floats in one row of `tensor`.
    pub fn get_row_len(&self, tensor: Tensor) -> usize {
        tensor.len() / tensor.count_rows() * tensor.count_repeats(self.column_count)
    }

    /// The floats from the first element of `tensor` to its last.
    pub fn read_tensor(&self, tensor: Tensor) -> Ref<'_, [f32]> {
        Ref::map(self.buffers[tensor.buffer_index].borrow(), |slice| match slice {
            Slice::Shared(floats) => &floats[get_float_range(tensor, self.column_count)],
            Slice::Exclusive(floats) => &floats[get_float_range(tensor, self.column_count)],
        })
    }

    pub fn write_tensor(&self, tensor: Tensor) -> RefMut<'_, [f32]> {
        RefMut::map(self.buffers[tensor.buffer_index].borrow_mut(), |slice| match slice {
            Slice::Shared(_) => panic!("{tensor:?} is read-only"),
            Slice::Exclusive(floats) => &mut floats[get_float_range(tensor, self.column_count)],
        })
    }
}

/// The floats of its buffer from the first element of `tensor` to its last, in a tile of `column_count` columns.
pub fn get_float_range(tensor: Tensor, column_count: usize) -> Range<usize> {
    let last_offset: usize = tensor.axes().iter().map(|axis| axis.len.saturating_sub(1) * axis.stride).sum();
    let end = tensor.offset + if tensor.is_empty() { 0 } else { last_offset + 1 };
    let repeat_count = tensor.count_repeats(column_count);
    tensor.offset * repeat_count..end * repeat_count
}
