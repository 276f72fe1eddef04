//! Views of matrices.

use std::ops::Range;

use ferrofm_models::program::MatrixOperand;

/// A matrix whose rows or whose columns are contiguous.
#[derive(Clone, Copy)]
pub struct MatrixView<'a> {
    pub data: &'a [f32],
    pub row_count: usize,
    pub column_count: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<'a> MatrixView<'a> {
    pub fn new(data: &'a [f32], row_count: usize) -> Self {
        let column_count = data.len() / row_count;
        Self { data, row_count, column_count, row_stride: column_count, column_stride: 1 }
    }

    /// `data` holds the tensor of `operand`.
    pub fn from_operand(data: &'a [f32], operand: MatrixOperand) -> Self {
        let view = Self::new(data, operand.tensor.count_rows());
        if operand.is_transposed { view.to_transposed() } else { view }
    }

    #[inline(always)]
    pub fn to_transposed(self) -> Self {
        let Self { data, row_count, column_count, row_stride, column_stride } = self;
        Self {
            data,
            row_count: column_count,
            column_count: row_count,
            row_stride: column_stride,
            column_stride: row_stride,
        }
    }

    #[inline(always)]
    pub fn slice_block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let data = &self.data[rows.start * self.row_stride + columns.start * self.column_stride..];
        Self { data, row_count: rows.len(), column_count: columns.len(), ..self }
    }
}

/// The destination of a product.
pub struct MatrixOutput<'a> {
    pub data: &'a mut [f32],
    pub row_stride: usize,
    /// Whether the product is added to `data`, or overwrites it.
    pub should_add: bool,
}
