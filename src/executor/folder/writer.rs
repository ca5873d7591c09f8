//! Creates the entries of an archive or a tree in a folder.
//!
//! Files get the present time, or Python would keep the bytecode of an earlier version of the same size.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use super::copy::close;
use super::store::damaged;
use super::tree::{self, At};

const BUFFER_BYTES: usize = 256 << 10;

pub enum Item<'a> {
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        content: &'a mut dyn Read,
    },
    Link {
        target: &'a Path,
    },
    /// Another name for an earlier entry.
    HardLink {
        original: &'a Path,
    },
}

pub struct Writer<'a> {
    folder: &'a Path,
    mounts: &'a [String],
    /// A relative path that is known to lead through folders only. No entry can replace a folder.
    checked_parent: PathBuf,
    buffer: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub fn new(folder: &'a Path, mounts: &'a [String]) -> Self {
        Self { folder, mounts, checked_parent: PathBuf::new(), buffer: vec![0; BUFFER_BYTES] }
    }

    /// An entry replaces a file or a link of its name. Nothing is written through a link, or outside the folder.
    ///
    /// Entries under the mounts are left out, since they would replace the files of a volume.
    pub fn add(&mut self, name: &Path, item: Item) -> io::Result<()> {
        let relative = tree::within(name).ok_or_else(|| leaves(name))?;
        if self.mounts.iter().any(|mount| relative.starts_with(mount)) {
            return Ok(());
        }
        let path = self.make_way_to(&relative)?;
        match item {
            Item::Folder { mode } => match path.symlink_metadata() {
                Ok(existing) if existing.is_dir() => {
                    tree::unlock(&path, &existing);
                    Ok(())
                }
                _ => create(&path, || DirBuilder::new().mode(mode | 0o700).create(&path)),
            },
            Item::File { mode, content } => {
                let mut file = create(&path, || File::options().write(true).create_new(true).mode(mode).open(&path))?;
                loop {
                    match content.read(&mut self.buffer)? {
                        0 => return close(file).at("write", &path),
                        count => file.write_all(&self.buffer[..count]).at("write", &path)?,
                    }
                }
            }
            Item::Link { target } => create(&path, || symlink(target, &path)),
            Item::HardLink { original } => {
                let original = self.make_way_to(&tree::within(original).ok_or_else(|| leaves(original))?)?;
                create(&path, || fs::hard_link(&original, &path))
            }
        }
    }

    /// Creates the folders that lead to an entry, and returns the entry's full path.
    fn make_way_to(&mut self, relative: &Path) -> io::Result<PathBuf> {
        if relative.parent() != Some(&self.checked_parent) {
            for parent in tree::parents(relative) {
                if self.checked_parent.starts_with(parent) {
                    continue;
                }
                if !tree::ensure_folder(&self.folder.join(parent))? {
                    return Err(leaves(relative));
                }
                self.checked_parent = parent.into();
            }
        }
        Ok(tree::join(self.folder, relative))
    }
}

/// `make` must fail if something is at `path`. That is rare, so it is not looked for beforehand.
fn create<T>(path: &Path, make: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match make() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(path).at("replace", path)?;
            make().at("create", path)
        }
        made => made.at("create", path),
    }
}

fn leaves(name: &Path) -> io::Error {
    damaged(&format!("{} leads out of the folder or through a link", name.display()))
}
