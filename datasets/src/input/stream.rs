//! Opens a file as a stream of decompressed, decoded text.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use ferrofm_storage::{Location, tag_storage_error};

use super::zip_member::ZipMember;
use crate::decoder_panic::CORRUPT_FILE_MESSAGE;

/// A tar archive pads each member to a multiple of this many bytes.
const TAR_BLOCK_BYTES: u64 = 512;
/// The maximum number of nested formats, including the innermost text. `dac.tar.gz` has three.
const MAX_NESTING_DEPTH: usize = 4;

pub(super) type ByteStream = Box<dyn Read + Send>;

/// Reads a complete text file, such as a configuration, in any encoding that input data may have.
pub fn read_text(path: &std::path::Path) -> io::Result<String> {
    io::read_to_string(decode_text(File::open(path)?))
}

fn decode_text(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

pub(super) enum FileContent {
    Text(ByteStream),
    Parquet,
}

/// Opens a file in the format that its magic number indicates, whatever its name. `archive_member` is the
/// file to read from an archive, and `consumed_bytes` counts the stored bytes that have been read.
pub(super) fn open_stream(
    file: &Location,
    archive_member: &'static str,
    consumed_bytes: Arc<AtomicU64>,
) -> Result<FileContent> {
    let mut stream: ByteStream = Box::new(CountingReader(file.open_reader()?, consumed_bytes.clone()));
    for depth in 0..MAX_NESTING_DEPTH {
        let mut head = Vec::new();
        stream
            .by_ref()
            .take(TAR_BLOCK_BYTES)
            .read_to_end(&mut head)
            .map_err(|error| if depth == 0 { error.into() } else { describe_read_error(error) })?;
        let rejoined_stream = Cursor::new(head.clone()).chain(stream);
        let add_buffer = |stream| BufReader::with_capacity(1 << 18, stream);
        stream = match head[..] {
            // gzip.
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(add_buffer(rejoined_stream))),
            // A zstd frame, or a skippable frame before one.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::with_buffer(add_buffer(rejoined_stream))?)
            }
            [b'P', b'A', b'R', b'1', ..] if depth == 0 => return Ok(FileContent::Parquet),
            [b'P', b'A', b'R', b'1', ..] => bail!("it is a compressed Parquet file: decompress it first"),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] if depth == 0 => {
                let archive = CountingReader(open_seekable(file)?, consumed_bytes.clone());
                Box::new(ZipMember::open(archive, archive_member)?)
            }
            [b'P', b'K', 3, 4, ..] => {
                bail!("it has a zip archive or an Excel workbook inside: unpack it first")
            }
            [b'B', b'Z', b'h', _, 0x31, 0x41, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
                bail!(
                    "it is compressed with bzip2 or xz, and only gzip, zstd and zip are read: decompress it first"
                )
            }
            _ if head.get(257..262) == Some(b"ustar") => {
                open_archive_member(Box::new(rejoined_stream), archive_member)?
            }
            _ => return Ok(FileContent::Text(Box::new(decode_text(rejoined_stream)))),
        };
    }
    bail!("it is compressed too many times over")
}

/// Random access makes many small reads, so a file in a bucket is downloaded once, to an anonymous temporary file.
pub(super) fn open_seekable(location: &Location) -> Result<File> {
    let Some(path) = location.as_local_path() else {
        let mut download = tempfile::tempfile()?;
        io::copy(&mut location.open_reader()?, &mut download).map_err(tag_storage_error)?;
        return Ok(download);
    };
    Ok(File::open(path)?)
}

fn open_archive_member(mut archive: ByteStream, name: &'static str) -> Result<ByteStream> {
    let (path, size) = find_member(&mut archive, name)?
        .with_context(|| format!("the archive has no {name}: unpack it, and name the files to read"))?;
    Ok(Box::new(ArchiveMember {
        archive,
        name,
        path,
        remaining_bytes: size,
        padding_bytes: size.next_multiple_of(TAR_BLOCK_BYTES) - size,
    }))
}

/// Advances `archive` to the content of the next member called `name`, and returns its path and size.
fn find_member(archive: &mut ByteStream, name: &str) -> io::Result<Option<(String, u64)>> {
    let mut archive = tar::Archive::new(archive);
    // Zeros end an archive, but another may follow it.
    archive.set_ignore_zeros(true);
    for entry in archive.entries()? {
        let entry = entry?;
        if entry.path()?.ends_with(name) {
            return Ok(Some((entry.path()?.display().to_string(), entry.size())));
        }
    }
    Ok(None)
}

/// One file of a tar archive. Unlike a `tar::Entry`, it owns the stream and detects truncation.
struct ArchiveMember {
    archive: ByteStream,
    name: &'static str,
    path: String,
    remaining_bytes: u64,
    padding_bytes: u64,
}

impl Read for ArchiveMember {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining_bytes == 0 {
            // Reading to the end also verifies the compressed stream's checksum.
            io::copy(
                &mut self.archive.by_ref().take(std::mem::take(&mut self.padding_bytes)),
                &mut io::sink(),
            )?;
            let Some((other_path, _)) = find_member(&mut self.archive, self.name)? else { return Ok(0) };
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!(
                    "the archive has both {} and {other_path}: unpack it, and name the files to read",
                    self.path
                ),
            ));
        }
        let read_len = self.archive.by_ref().take(self.remaining_bytes).read(buffer)?;
        self.remaining_bytes -= read_len as u64;
        if read_len == 0 && !buffer.is_empty() {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(read_len)
        }
    }
}

/// Reports a failed read as corruption, unless the archive is intact and only ambiguous.
pub(super) fn describe_read_error(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::Unsupported => error.into(),
        _ => anyhow::Error::from(error).context(CORRUPT_FILE_MESSAGE),
    }
}

struct CountingReader<Source>(Source, Arc<AtomicU64>);

impl Seek for CountingReader<File> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.seek(position)
    }
}

impl<Source: Read> Read for CountingReader<Source> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&read_len| _ = self.1.fetch_add(read_len as u64, Ordering::Relaxed))
    }
}
