//! Intermediate files of arrays, which many threads append to and read back.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

/// An array's byte range in a file.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub start: u64,
    pub len: u64,
}

impl Extent {
    /// The element at `index` of the array that starts at byte `start`.
    pub fn from_array_element<T>(start: u64, index: usize) -> Self {
        let len = size_of::<T>() as u64;
        Self { start: start + index as u64 * len, len }
    }

    pub fn read_array<T: Pod>(self, file: &File) -> Result<Vec<T>> {
        let mut array = bytemuck::zeroed_vec(self.len as usize / size_of::<T>());
        let result = file.read_exact_at(cast_slice_mut(&mut array), self.start);
        result.map(|()| array).context("cannot read back an intermediate file")
    }
}

pub(crate) struct SpillFile {
    pub file: File,
    /// The message for a failed write.
    write_error: String,
    end: AtomicU64,
}

impl SpillFile {
    /// Creates a file without a name, which is deleted when it is dropped or the process ends.
    pub fn create_anonymous(directory: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(directory)
            .with_context(|| format!("cannot write in {}", directory.display()))?;
        Ok(Self::new(file, directory))
    }

    /// As [`Self::create_anonymous`], for work that has no option `scratch`.
    pub fn create_temporary() -> Result<Self> {
        let write_error = format!("cannot write in TMPDIR, {}", std::env::temp_dir().display());
        let file = tempfile::tempfile().with_context(|| write_error.clone())?;
        Ok(Self { file, write_error, end: AtomicU64::new(0) })
    }

    pub fn new(file: File, directory: &Path) -> Self {
        let write_error =
            format!("cannot write in {} (option `scratch` names another directory)", directory.display());
        Self { file, write_error, end: AtomicU64::new(0) }
    }

    pub fn append_array<T: Pod>(&self, array: &[T]) -> Result<Extent> {
        let len = size_of_val(array) as u64;
        let extent = Extent { start: self.end.fetch_add(len, Ordering::Relaxed), len };
        self.overwrite_array(extent, array).map(|()| extent)
    }

    pub fn overwrite_array<T: Pod>(&self, extent: Extent, array: &[T]) -> Result<()> {
        self.file.write_all_at(cast_slice(array), extent.start).with_context(|| self.write_error.clone())
    }

    pub fn read_array<T: Pod>(&self, extent: Extent) -> Result<Vec<T>> {
        extent.read_array(&self.file)
    }
}
