//! Reads and writes single objects of a store that is a folder. Every function blocks.
//!
//! `object_store` would create the store's own folder while its mount is missing, would take a missing mount for a
//! missing object, and would give new folders modes that let tasks in.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;

use bytes::Bytes;

pub const PRIVATE_MODE: u32 = 0o700;
/// Digits follow this in the name of a file that is being written. `object_store` lists no such file.
const UNFINISHED_MARK: char = '#';
/// Deleting a folder's last object also deletes the folder, so a writer may have to make the folder again.
const TRIES_TO_MAKE_FOLDERS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// The object outlasts a power cut once the write has returned.
    Synced,
    Unsynced,
}

/// Even a look at an object's size should open the object, because only that makes NFS ask the server.
pub fn open(store: &Path, key: &str) -> io::Result<Option<File>> {
    match File::open(store.join(key)) {
        Ok(file) => Ok(Some(file)),
        Err(error) if error.kind() == ErrorKind::NotFound => fs::metadata(store).map(|_| None),
        Err(error) => Err(error),
    }
}

/// The object appears whole or not at all.
pub fn write(store: &Path, key: &str, content: &[Bytes], durability: Durability) -> io::Result<()> {
    let unfinished = store.join(key).with_file_name(format!("new{UNFINISHED_MARK}{}", fastrand::u64(..)));
    let mut file = with_parents(store, key, durability, || File::create_new(&unfinished))?;
    let mut written = content.iter().try_for_each(|bytes| file.write_all(bytes));
    if durability == Durability::Synced {
        written = written.and_then(|()| file.sync_all());
    }
    drop(file);
    let stored = written.and_then(|()| move_in(store, &unfinished, key, durability));
    if stored.is_err() {
        // Ignore a failure, and report the original error.
        fs::remove_file(&unfinished).ok();
    }
    stored
}

/// Renames `file` to `key`. The caller must have synced the file's content.
pub fn move_in(store: &Path, file: &Path, key: &str, durability: Durability) -> io::Result<()> {
    let path = store.join(key);
    with_parents(store, key, durability, || fs::rename(file, &path))?;
    sync_parent(&path, durability)
}

pub fn delete(store: &Path, key: &str) -> io::Result<()> {
    match fs::remove_file(store.join(key)) {
        Err(error) if error.kind() == ErrorKind::NotFound => fs::metadata(store).map(drop),
        deleted => deleted,
    }
}

/// Deletes the unfinished files from before `limit`, and then the folders that are empty.
pub fn tidy(folder: &Path, limit: SystemTime) -> io::Result<()> {
    let tidied = fs::read_dir(folder).and_then(|entries| {
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name();
            let number =
                name.to_str().and_then(|name| name.split_once(UNFINISHED_MARK)).map(|(_, end)| end.parse::<u64>());
            if entry.file_type()?.is_dir() {
                tidy(&entry.path(), limit)?;
            } else if matches!(number, Some(Ok(_))) && entry.metadata()?.modified()? < limit {
                fs::remove_file(entry.path())?;
            }
        }
        fs::remove_dir(folder)
    });
    match tidied {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) => Ok(()),
        tidied => tidied,
    }
}

/// Calls `create`, and makes the folders that lead to `key` if those are missing.
fn with_parents<T>(
    store: &Path,
    key: &str,
    durability: Durability,
    create: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    let mut created = create();
    for _ in 0..TRIES_TO_MAKE_FOLDERS {
        if !created.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            break;
        }
        created = make_parents(store, key, durability).and_then(|()| create());
    }
    created
}

fn make_parents(store: &Path, key: &str, durability: Durability) -> io::Result<()> {
    for (end, _) in key.match_indices('/') {
        let folder = store.join(&key[..end]);
        match DirBuilder::new().mode(PRIVATE_MODE).create(&folder) {
            Ok(()) => sync_parent(&folder, durability)?,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn sync_parent(path: &Path, durability: Durability) -> io::Result<()> {
    match (durability, path.parent()) {
        (Durability::Synced, Some(parent)) => File::open(parent)?.sync_all(),
        (Durability::Unsynced, _) | (_, None) => Ok(()),
    }
}
