//! A column of rows in memory, in which a row is one 32-bit cell or a list of them.

use std::ops::Range;

/// Labels, groups and ids are integers; weights and numbers are the bits of an `f32`, with NaN for missing.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Column {
    pub cells: Vec<u32>,
    /// For lists, the offset of each row in `cells`, then the length of that. Otherwise empty.
    pub list_offsets: Vec<u32>,
}

/// Rows as columns, in a [`Schema`](super::schema::Schema)'s order.
pub(crate) type Columns = Vec<Column>;

impl From<Vec<u32>> for Column {
    fn from(cells: Vec<u32>) -> Self {
        Self { cells, list_offsets: Vec::new() }
    }
}

impl Column {
    /// Lists that have these `lengths`, and whose entries are 0.
    pub fn from_list_lengths(lengths: &[u32]) -> Self {
        let mut entry_count = 0;
        let ends = lengths.iter().map(|len| {
            entry_count += len;
            entry_count
        });
        let list_offsets = [0].into_iter().chain(ends).collect();
        Self { cells: vec![0; entry_count as usize], list_offsets }
    }

    pub fn is_list(&self) -> bool {
        !self.list_offsets.is_empty()
    }

    pub fn count_rows(&self) -> usize {
        self.list_offsets.len().checked_sub(1).unwrap_or(self.cells.len())
    }

    /// The part of `cells` that belongs to `rows`.
    #[inline]
    pub fn get_cell_range(&self, rows: Range<usize>) -> Range<usize> {
        match &self.list_offsets[..] {
            [] => rows,
            offsets => offsets[rows.start] as usize..offsets[rows.end] as usize,
        }
    }

    #[inline]
    pub fn get_cells(&self, rows: Range<usize>) -> &[u32] {
        &self.cells[self.get_cell_range(rows)]
    }

    #[inline]
    pub fn get_row(&self, row: usize) -> &[u32] {
        self.get_cells(row..row + 1)
    }

    #[inline]
    pub fn get_row_mut(&mut self, row: usize) -> &mut [u32] {
        let range = self.get_cell_range(row..row + 1);
        &mut self.cells[range]
    }

    pub fn iter_rows(&self) -> impl Iterator<Item = &[u32]> {
        (0..self.count_rows()).map(|row| self.get_row(row))
    }

    pub fn clear(&mut self) {
        self.cells.clear();
        self.list_offsets.clear();
    }

    /// Appends a list of the cells that were added since the previous one.
    #[inline]
    pub fn finish_list(&mut self) {
        if self.list_offsets.is_empty() {
            self.list_offsets.push(0);
        }
        self.list_offsets.push(self.cells.len() as u32);
    }

    pub fn append_rows(&mut self, source: &Self, rows: impl Iterator<Item = usize>) {
        if !source.is_list() {
            return self.cells.extend(rows.map(|row| source.cells[row]));
        }
        for row in rows {
            self.cells.extend_from_slice(source.get_row(row));
            self.finish_list();
        }
    }

    pub fn append_row_range(&mut self, source: &Self, rows: Range<usize>) {
        match source.is_list() {
            true => self.append_rows(source, rows),
            false => self.cells.extend_from_slice(&source.cells[rows]),
        }
    }
}
