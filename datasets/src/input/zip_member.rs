//! Opens the data file in a zip archive as a stream.

use std::io::{self, Cursor, Read, Seek};
use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use anyhow::{Context, Result, bail, ensure};
use zip::ZipArchive;
use zip::result::ZipError;

use super::listing::is_data_file_name;
use super::names;
use crate::decoder_panic::CORRUPT_FILE_MESSAGE;

const CHUNK_BYTES: u64 = 1 << 18;
/// Every Excel workbook has the first of these members, and every OpenDocument one has the second.
const WORKBOOK_MEMBERS: [&str; 2] = ["[Content_Types].xml", "mimetype"];

/// A member's reader borrows its archive, so a thread owns both and sends the content in chunks.
pub(super) struct ZipMember {
    chunk: Cursor<Vec<u8>>,
    source: Option<(Receiver<Vec<u8>>, DecoderThread)>,
}

type DecoderThread = JoinHandle<io::Result<()>>;

impl ZipMember {
    /// Opens the only data file, or else the one that is called `name` with any extension.
    pub fn open(file: impl Read + Seek + Send + 'static, name: &str) -> Result<Self> {
        let mut archive = ZipArchive::new(file).context(CORRUPT_FILE_MESSAGE)?;
        let index = choose_member(&archive, name)?;
        match archive.by_index(index).map(drop) {
            Err(error @ (ZipError::Io(_) | ZipError::InvalidArchive(_))) => {
                return Err(error).context(CORRUPT_FILE_MESSAGE);
            }
            result => result.context("unzip it first")?,
        }
        let (sender, receiver) = sync_channel(1);
        let send_chunks = move || {
            let mut member = archive.by_index(index)?;
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
                // Reading to the end also verifies the member's checksum.
                if member.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? == 0
                    || sender.send(chunk).is_err()
                {
                    return Ok(());
                }
            }
        };
        Ok(Self { chunk: Cursor::default(), source: Some((receiver, std::thread::spawn(send_chunks))) })
    }

    /// Stops the thread, and returns its result.
    fn join_thread(&mut self) -> io::Result<()> {
        let Some((receiver, thread)) = self.source.take() else { return Ok(()) };
        drop(receiver);
        thread.join().unwrap_or_else(|_| Err(io::ErrorKind::InvalidData.into()))
    }
}

fn choose_member(archive: &ZipArchive<impl Read + Seek>, name: &str) -> Result<usize> {
    let paths: Vec<String> = archive.file_names().map(|path| Ok(path?.into())).collect::<Result<_>>()?;
    ensure!(
        !paths.iter().any(|path| WORKBOOK_MEMBERS.contains(&path.as_str())),
        "it is a workbook of Excel or the like: save it as CSV"
    );
    let is_data_file = |path: &str| {
        !path.ends_with('/') && path.split(['/', '\\']).all(|part| part == "." || is_data_file_name(part))
    };
    let data_indices = Vec::from_iter((0..paths.len()).filter(|&index| is_data_file(&paths[index])));
    let stem = Path::new(name).file_prefix().unwrap_or_default();
    let named_indices =
        data_indices.iter().filter(|&&index| Path::new(&paths[index]).file_prefix() == Some(stem));
    match (&data_indices[..], &Vec::from_iter(named_indices)[..]) {
        (&[index], _) | (_, &[&index]) => Ok(index),
        ([], _) => bail!("the archive has no data file"),
        _ => bail!(
            "the archive has the files {}: unpack it, and name the files to read",
            names::format_names(&Vec::from_iter(data_indices.iter().map(|&index| paths[index].clone())))
        ),
    }
}

impl Read for ZipMember {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            match self.source.as_ref().and_then(|(receiver, _)| receiver.recv().ok()) {
                Some(chunk) => self.chunk = Cursor::new(chunk),
                None => self.join_thread()?,
            }
        }
        self.chunk.read(buffer)
    }
}

impl Drop for ZipMember {
    fn drop(&mut self) {
        // The rest of the member was not needed, and so neither is an error in it.
        let _ = self.join_thread();
    }
}
