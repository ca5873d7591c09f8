//! Reads the roots and blobs that a ticket leads to, and checks each against its digest.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpujob_contract::digest::ContentDigest;
use gpujob_contract::instructions::Source;

use super::download::{Download, Settings};
use super::failure::{Cause, damaged, folder_failure};
use crate::folder::tree::At;

const ADDRESSES_FILE: &str = ".gpujob.task/addresses";
const MAX_LINE_BYTES: u64 = 64 << 10;

pub enum Ticket {
    Folder(PathBuf),
    Bucket { addresses: Addresses, settings: Arc<Settings> },
}

impl Ticket {
    pub fn open(sandbox: &Path, source: &Source, settings: &Arc<Settings>) -> io::Result<Self> {
        match source {
            Source::Path(path) => Ok(Self::Folder(sandbox.join(path))),
            Source::Url(url) => {
                let mut download = Download::new(settings.clone())?;
                download.start(url)?;
                let addresses = Addresses::read(BufReader::new(download), &sandbox.join(ADDRESSES_FILE))?;
                Ok(Self::Bucket { addresses, settings: settings.clone() })
            }
        }
    }

    /// Fills the empty `bytes` with an object of at most `max_bytes`. `download` keeps a connection for the next call.
    pub fn fetch(
        &self,
        digest: ContentDigest,
        max_bytes: usize,
        bytes: &mut Vec<u8>,
        download: &mut Option<Download>,
    ) -> io::Result<()> {
        let missing = || io::Error::from(Cause::Missing(format!("the store lacks its part {:.12}", digest.hex())));
        // Reading on to the object's end frees the connection for the next request.
        let limit = max_bytes as u64 + 1;
        match self {
            Self::Folder(folder) => {
                let file = match File::open(folder.join(digest.hex())) {
                    Err(error) if error.kind() == ErrorKind::NotFound && folder.is_dir() => return Err(missing()),
                    file => file.map_err(folder_failure)?,
                };
                file.take(limit).read_to_end(bytes).map_err(folder_failure)?;
            }
            Self::Bucket { addresses, settings } => {
                let url = addresses.url_of(digest)?.ok_or_else(missing)?;
                let download = match download {
                    Some(download) => download,
                    None => download.insert(Download::new(settings.clone())?),
                };
                download.start(&url)?;
                download.take(limit).read_to_end(bytes)?;
            }
        }
        if ContentDigest::of(bytes) != digest {
            return Err(damaged(&format!("its part {:.12} has another SHA-256 in the store", digest.hex())));
        }
        Ok(())
    }
}

/// A bucket's ticket. The lines are kept in a file without a name, since a large tree's URLs would not fit in memory.
pub struct Addresses {
    file: File,
    /// Sorted by `key`.
    lines: Vec<Line>,
}

struct Line {
    key: u32,
    length: u32,
    start: u64,
}

/// Two digests can have the same key.
fn key_of(digest: ContentDigest) -> u32 {
    let [a, b, c, d, ..] = digest.0;
    u32::from_be_bytes([a, b, c, d])
}

fn parse(line: &[u8]) -> Option<(ContentDigest, &str)> {
    let (hex, url) = str::from_utf8(line).ok()?.trim_end().split_once(' ')?;
    Some((ContentDigest::from_hex(hex)?, url))
}

impl Addresses {
    fn read(mut ticket: impl BufRead, path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path).at("create", path)?;
        fs::remove_file(path).at("remove", path)?;
        let mut writer = BufWriter::new(&file);
        let mut lines = Vec::new();
        let mut line = Vec::new();
        let mut start = 0;
        while (&mut ticket).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
            let (digest, _) = parse(&line).ok_or_else(|| damaged("the list of its parts cannot be read"))?;
            writer.write_all(&line).at("write", path)?;
            lines.push(Line { key: key_of(digest), length: line.len() as u32, start });
            start += line.len() as u64;
            line.clear();
        }
        writer.flush().at("write", path)?;
        drop(writer);
        lines.sort_unstable_by_key(|line| line.key);
        Ok(Self { file, lines })
    }

    fn url_of(&self, digest: ContentDigest) -> io::Result<Option<String>> {
        let key = key_of(digest);
        let first = self.lines.partition_point(|line| line.key < key);
        for line in self.lines[first..].iter().take_while(|line| line.key == key) {
            let mut bytes = vec![0; line.length as usize];
            self.file.read_exact_at(&mut bytes, line.start).at("read", Path::new(ADDRESSES_FILE))?;
            if let Some((listed, url)) = parse(&bytes)
                && listed == digest
            {
                return Ok(Some(url.into()));
            }
        }
        Ok(None)
    }
}
