//! Writes one tree's pack and large files, in the form of `gpujob_contract::staging`.

use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpujob_contract::staging::{LARGE_FILE_BYTES, large_file, pack_file};
use gpujob_contract::tree::{Entry, Kind, encode_listing};
use nix::fcntl::OFlag;

use super::area::Area;
use crate::folder::copy::close;

const BUFFER_BYTES: usize = 256 << 10;

/// A file as it was when it was listed.
#[derive(Clone)]
pub struct Source {
    /// As `Area::shorten` gives it.
    pub path: PathBuf,
    pub size: u64,
    is_executable: bool,
    version: u64,
}

impl Source {
    pub fn new(path: &Path, metadata: &Metadata) -> Self {
        let is_executable = metadata.mode() & 0o100 != 0;
        Self { path: path.into(), size: metadata.len(), is_executable, version: version_of(metadata) }
    }

    /// Whether the file is staged as a hard link, which takes no room.
    pub fn is_linked(&self, area: &Area) -> bool {
        self.size >= LARGE_FILE_BYTES && area.is_private(&self.path)
    }

    fn failure(&self, error: io::Error) -> Failure {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::UnexpectedEof => Failure::Changed(self.path.clone()),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Failure::DiskFull,
            _ => Failure::Unreadable { path: self.path.clone(), error },
        }
    }

    fn check_unchanged(&self, now: io::Result<Metadata>) -> Result<(), Failure> {
        let now = now.map_err(|error| self.failure(error))?;
        if version_of(&now) == self.version { Ok(()) } else { Err(Failure::Changed(self.path.clone())) }
    }
}

/// The inode's own time is no part of the version, since making a hard link changes that time.
fn version_of(file: &Metadata) -> u64 {
    let mut hasher = DefaultHasher::new();
    (file.ino(), file.len(), file.mtime(), file.mtime_nsec()).hash(&mut hasher);
    hasher.finish()
}

pub enum Failure {
    /// The file has changed or vanished since it was listed.
    Changed(PathBuf),
    Unreadable {
        path: PathBuf,
        error: io::Error,
    },
    DiskFull,
    Unwritable(io::Error),
}

impl Failure {
    pub fn of_writing(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::DiskFull,
            _ => Self::Unwritable(error),
        }
    }
}

/// Takes a tree's entries in the order of a listing. Dropping an unfinished pack removes its files.
pub struct Pack<'a> {
    area: &'a Area,
    file: BufWriter<File>,
    listing_bytes: u64,
    sources: Vec<Source>,
    written: Written<'a>,
}

struct Written<'a> {
    sandbox: &'a Path,
    tree: usize,
    large_files: usize,
    is_kept: bool,
}

impl Drop for Written<'_> {
    fn drop(&mut self) {
        if !self.is_kept {
            let large_files = (0..self.large_files).map(|number| large_file(self.tree, number));
            for name in large_files.chain([pack_file(self.tree)]) {
                fs::remove_file(self.sandbox.join(name)).ok();
            }
        }
    }
}

impl<'a> Pack<'a> {
    /// `tree` is the tree's position in the manifest.
    pub fn create(sandbox: &'a Path, area: &'a Area, tree: usize) -> Result<Self, Failure> {
        let file = File::create_new(sandbox.join(pack_file(tree))).map_err(Failure::of_writing)?;
        let written = Written { sandbox, tree, large_files: 0, is_kept: false };
        Ok(Self {
            area,
            file: BufWriter::with_capacity(BUFFER_BYTES, file),
            listing_bytes: 0,
            sources: Vec::new(),
            written,
        })
    }

    pub fn add_folder(&mut self, path: &Path) -> Result<(), Failure> {
        self.list(path, Kind::Folder)
    }

    pub fn add_link(&mut self, path: &Path, target: &Path) -> Result<(), Failure> {
        self.list(path, Kind::Link { target: target.as_os_str().as_bytes().into() })
    }

    pub fn add_file(&mut self, path: &Path, source: Source) -> Result<(), Failure> {
        self.list(path, Kind::File { size: source.size, is_executable: source.is_executable })?;
        self.sources.push(source);
        Ok(())
    }

    fn list(&mut self, path: &Path, kind: Kind) -> Result<(), Failure> {
        let bytes = encode_listing(&[Entry { path: path.as_os_str().as_bytes().into(), kind }]);
        self.listing_bytes += bytes.len() as u64;
        self.file.write_all(&bytes).map_err(Failure::of_writing)
    }

    /// Stages the files' contents, and returns the listing's size.
    pub fn finish(mut self) -> Result<u64, Failure> {
        let mut buffer = vec![0; LARGE_FILE_BYTES as usize];
        for source in std::mem::take(&mut self.sources) {
            let path = self.area.directory.join(&source.path);
            // Another task may have put a link or a pipe in the file's place.
            let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
            // A file that gets a hard link is opened too, since the agent may have no more rights than this process.
            let opened = File::options().read(true).custom_flags(flags.bits()).open(&path);
            let mut file = opened.map_err(|error| source.failure(error))?;
            if source.size >= LARGE_FILE_BYTES {
                self.stage_large(&source, &path, &file)?;
                continue;
            }
            let content = &mut buffer[..source.size as usize];
            file.read_exact(content).map_err(|error| source.failure(error))?;
            source.check_unchanged(file.metadata())?;
            self.file.write_all(content).map_err(Failure::of_writing)?;
        }
        let file = self.file.into_inner().map_err(|error| Failure::of_writing(error.into_error()))?;
        close(file).map_err(Failure::of_writing)?;
        self.written.is_kept = true;
        Ok(self.listing_bytes)
    }

    fn stage_large(&mut self, source: &Source, path: &Path, file: &File) -> Result<(), Failure> {
        let staged = self.written.sandbox.join(large_file(self.written.tree, self.written.large_files));
        self.written.large_files += 1;
        if source.is_linked(self.area) && fs::hard_link(path, &staged).is_ok() {
            return source.check_unchanged(staged.symlink_metadata());
        }
        let mut copy = File::create_new(&staged).map_err(Failure::of_writing)?;
        let copied = io::copy(&mut file.take(source.size), &mut copy).map_err(|error| source.failure(error))?;
        close(copy).map_err(Failure::of_writing)?;
        if copied != source.size {
            return Err(Failure::Changed(source.path.clone()));
        }
        source.check_unchanged(file.metadata())
    }
}

#[cfg(test)]
mod tests {
    use gpujob_contract::instructions::Contents;
    use gpujob_contract::staging::FOLDER;

    use super::*;

    #[test]
    fn a_file_that_changes_or_vanishes_after_it_was_listed_fails_the_pack_and_leaves_nothing() {
        let changes: [fn(&Path); 3] = [
            |path| fs::remove_file(path).unwrap(),
            |path| File::options().append(true).open(path).unwrap().write_all(b"more").unwrap(),
            |path| File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap(),
        ];
        for size in [10, LARGE_FILE_BYTES as usize] {
            for (change, mounts) in changes.iter().flat_map(|change| [(change, vec![]), (change, vec!["a".into()])]) {
                let dir = testbed::Workdir::default();
                fs::create_dir_all(dir.path.join(FOLDER)).unwrap();
                let file = PathBuf::from(dir.write("a", vec![7; size]));
                let area = Area::new(&dir.path, &Contents { mounts, ..Contents::default() });
                let mut pack = Pack::create(&dir.path, &area, 0).ok().unwrap();
                assert!(pack.add_file(Path::new("a"), Source::new(Path::new("a"), &file.metadata().unwrap())).is_ok());
                change(&file);
                assert!(matches!(pack.finish(), Err(Failure::Changed(path)) if path == Path::new("a")));
                assert_eq!(fs::read_dir(dir.path.join(FOLDER)).unwrap().count(), 0);
            }
        }
    }
}
