//! The files that are uploaded, and their tree.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::BinaryBytes;
use sha2::{Digest, Sha256};

use super::selection::{self, Choice, IGNORE_FILE};
use crate::events::{Event, Events};
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::sandbox::CALLS_FOLDER;
use gpujob_contract::tree::{Entry, Kind, MAX_ENTRIES, Root, Shape, compare_paths};

/// The folder is read at most this many times while files keep changing.
const MAX_TRIES: u32 = 4;

#[derive(Debug, thiserror::Error)]
#[error("it was changed while it was being read; run the command again")]
struct Changed;

/// What an upload is made of.
#[derive(Clone, Copy)]
pub struct Folders<'a> {
    pub project: Option<&'a Path>,
    /// These two are as in `Options`.
    pub calls: Option<&'a Path>,
    pub is_automatic: bool,
}

impl<'a> Folders<'a> {
    pub fn of_project(folder: &'a Path) -> Self {
        Self { project: Some(folder), calls: None, is_automatic: false }
    }
}

#[derive(Default)]
pub struct Project {
    folder: PathBuf,
    /// Where the entries under `CALLS_FOLDER` are on this machine.
    calls: PathBuf,
    /// In the order of a tree's listing.
    entries: Vec<Entry>,
    /// One for each entry.
    versions: Vec<Version>,
    /// Where each entry's bytes end in the tree's contents.
    content_ends: Vec<u64>,
    /// The digests of the files that have changed since the scan, by position. Such a file is checked by its digest and
    /// not by its version, so a log may go on growing.
    changed_files: BTreeMap<usize, ContentDigest>,
}

/// Differs after a file has been saved.
#[derive(Clone, Copy, PartialEq)]
struct Version {
    size: u64,
    modified_seconds: i64,
    modified_nanoseconds: i64,
}

impl Version {
    fn of(metadata: &Metadata) -> Self {
        Self { size: metadata.len(), modified_seconds: metadata.mtime(), modified_nanoseconds: metadata.mtime_nsec() }
    }
}

impl Project {
    /// Lists the files without reading them. Fails as soon as the tree is sure to have over `max_bytes`.
    pub fn scan(folders: Folders, has_entrypoint: bool, max_bytes: u64, events: &Events) -> Result<Self> {
        let mut project = Self::default();
        let mut least_size: u64 = 0;
        let mut add = |project: &mut Self, path: &Path, metadata: &Metadata| {
            if let Some(entry) = project.entry(path, metadata, events)? {
                least_size = least_size.saturating_add(entry.path.len() as u64 + entry.size());
                project.entries.push(entry);
                project.versions.push(Version::of(metadata));
            }
            ensure!(
                project.entries.len() <= MAX_ENTRIES,
                "the folder has over {MAX_ENTRIES} files and folders; name those that no step needs in {IGNORE_FILE}"
            );
            if least_size > max_bytes { Err(project.too_large(max_bytes)) } else { Ok(()) }
        };
        if let Some(folder) = folders.project {
            let folder = folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?;
            ensure!(folder.is_dir(), "{} is no folder; name the folder that it is in", folder.display());
            project.folder = folder.clone();
            let choice = Choice { has_entrypoint, is_automatic: folders.is_automatic };
            selection::walk(&folder, choice, events, &mut |path, metadata| {
                add(&mut project, path.strip_prefix(&folder)?, metadata)
            })?;
        }
        if let Some(calls) = folders.calls {
            project.calls = calls.into();
            let own_count = project.entries.len();
            let place =
                project.entries.partition_point(|entry| compare_paths(&entry.path, CALLS_FOLDER.as_bytes()).is_lt());
            selection::walk_whole(calls, &mut |path, metadata| {
                let path = PathBuf::from_iter(Path::new(CALLS_FOLDER).iter().chain(path.strip_prefix(calls)?));
                add(&mut project, &path, metadata)
            })?;
            project.entries[place..].rotate_left(own_count - place);
            project.versions[place..].rotate_left(own_count - place);
        }
        ensure!(project.file_count() > 0, "{} has no file that is not ignored", project.folder.display());
        Ok(project)
    }

    pub fn too_large(&self, max_bytes: u64) -> anyhow::Error {
        let largest = self.entries.iter().max_by_key(|entry| entry.size());
        let example =
            largest.map(|file| format!(", such as {} ({})", path_of(file).display(), BinaryBytes(file.size())));
        anyhow!(
            "the folder has over {}, which is the server's limit; name large files in {IGNORE_FILE}{}",
            BinaryBytes(max_bytes),
            example.unwrap_or_default()
        )
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn file_count(&self) -> usize {
        self.entries.iter().filter(|entry| entry.kind != Kind::Folder).count()
    }

    /// Gives `None` for sockets and the like.
    fn entry(&self, path: &Path, metadata: &Metadata, events: &Events) -> Result<Option<Entry>> {
        let kind = if metadata.is_dir() {
            Kind::Folder
        } else if metadata.is_file() {
            file_kind(metadata)
        } else if metadata.is_symlink() {
            let full_path = self.full_path(path);
            if !full_path.canonicalize().is_ok_and(|real| real.starts_with(&self.folder)) {
                events.note(format!("warning: {} is sent as a link, without what it leads to", path.display()));
            }
            Kind::Link { target: plain_target(&fs::read_link(full_path)?) }
        } else {
            return Ok(None);
        };
        Ok(Some(Entry { path: path.as_os_str().as_bytes().into(), kind }))
    }

    /// Reads one whole version of each file. Begins again if a file is saved meanwhile, since the sizes decide the cuts.
    pub fn pack(&mut self, events: &Events) -> Result<Root> {
        let mut tries = 0;
        loop {
            tries += 1;
            self.content_ends = running_totals(&self.entries);
            let _transfer = events.begin_transfer("packing", self.content_ends.last().copied().unwrap_or(0));
            let mut contents = Contents { project: self, events, position: 0, file: None };
            let built = Root::build(Shape::Folder, &self.entries, &mut contents, |_, _| Ok(()));
            let position = contents.position;
            match built {
                Ok(root) => return Ok(root),
                Err(error) if is_change(&error) && tries < MAX_TRIES => self.take_present_versions(position)?,
                Err(error) => return Err(error).with_context(|| self.cannot_pack(position)),
            }
        }
    }

    /// The file at `changed` is known to have changed, even if its version has not.
    fn take_present_versions(&mut self, changed: usize) -> Result<()> {
        for position in 0..self.entries.len() {
            if matches!(self.entries[position].kind, Kind::File { .. }) {
                self.take_present_version(position, position == changed).with_context(|| self.cannot_pack(position))?;
            }
        }
        Ok(())
    }

    fn take_present_version(&mut self, position: usize, has_changed: bool) -> io::Result<()> {
        let mut file = self.open(position)?;
        let metadata = file.metadata()?;
        let version = Version::of(&metadata);
        if !has_changed && version == self.versions[position] {
            return Ok(());
        }
        let mut hasher = Sha256::new();
        let size = io::copy(&mut (&mut file).take(version.size), &mut hasher)?;
        if size != version.size || Version::of(&file.metadata()?) != version {
            return Err(io::Error::other(Changed));
        }
        self.entries[position].kind = file_kind(&metadata);
        self.versions[position] = version;
        self.changed_files.insert(position, hasher.into());
        Ok(())
    }

    /// Fills `buffer` with the packed tree's contents from `offset` on, and opens no other file. A file that has only
    /// grown since gives the same bytes. Any other change gives another digest, which the server refuses.
    pub fn read_again(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let position = self.content_ends.partition_point(|end| *end <= offset);
            let left_in_file = self.content_ends[position] - offset;
            let (of_file, rest) = buffer.split_at_mut(left_in_file.min(buffer.len() as u64) as usize);
            let offset_in_file = self.entries[position].size() - left_in_file;
            let read = self.open(position).and_then(|file| file.read_exact_at(of_file, offset_in_file));
            read.map_err(shrunk_as_change).with_context(|| self.cannot_pack(position))?;
            offset += of_file.len() as u64;
            buffer = rest;
        }
        Ok(())
    }

    fn open(&self, position: usize) -> io::Result<File> {
        File::open(self.full_path(path_of(&self.entries[position])))
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        match path.strip_prefix(CALLS_FOLDER) {
            Ok(within) => self.calls.join(within),
            Err(_) => self.folder.join(path),
        }
    }

    fn cannot_pack(&self, position: usize) -> String {
        format!("cannot pack {}", path_of(&self.entries[position]).display())
    }
}

fn path_of(entry: &Entry) -> &Path {
    Path::new(OsStr::from_bytes(&entry.path))
}

fn file_kind(metadata: &Metadata) -> Kind {
    Kind::File { size: metadata.len(), is_executable: metadata.mode() & 0o100 != 0 }
}

/// Writes `a//./b` as `a/b`, as an archive has it. The same folder then gives the same tree as its archive does.
fn plain_target(target: &Path) -> Vec<u8> {
    let mut plain = PathBuf::from_iter(target.components());
    if target.as_os_str().as_bytes().ends_with(b"/") {
        plain.push("");
    }
    plain.into_os_string().into_vec()
}

fn running_totals(entries: &[Entry]) -> Vec<u64> {
    let mut total = 0;
    let add = |entry: &Entry| {
        total += entry.size();
        total
    };
    entries.iter().map(add).collect()
}

fn is_change(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Changed>())
}

fn shrunk_as_change(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof { io::Error::other(Changed) } else { error }
}

/// The bytes of the files, one after another. Fails with `Changed` unless each file has the version that was listed.
struct Contents<'a> {
    project: &'a Project,
    events: &'a Events,
    /// The entry that is being read.
    position: usize,
    file: Option<OpenFile>,
}

struct OpenFile {
    rest: io::Take<File>,
    /// Set for one of the project's `changed_files`.
    hasher: Option<Sha256>,
}

impl Read for Contents<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Project { entries, versions, changed_files, .. } = self.project;
        let mut file = match self.file.take() {
            Some(file) => file,
            None => {
                let Some(skipped) = entries[self.position..].iter().position(|entry| entry.size() > 0) else {
                    return Ok(0);
                };
                self.position += skipped;
                let rest = self.project.open(self.position)?.take(entries[self.position].size());
                OpenFile { rest, hasher: changed_files.contains_key(&self.position).then(Sha256::new) }
            }
        };
        let count = file.rest.limit().min(buffer.len() as u64) as usize;
        file.rest.read_exact(&mut buffer[..count]).map_err(shrunk_as_change)?;
        if let Some(hasher) = &mut file.hasher {
            hasher.update(&buffer[..count]);
        }
        self.events.send(Event::BytesMoved(count as u64));
        if file.rest.limit() > 0 {
            self.file = Some(file);
            return Ok(count);
        }
        let is_whole = match file.hasher {
            Some(hasher) => changed_files.get(&self.position) == Some(&hasher.into()),
            None => Version::of(&file.rest.get_ref().metadata()?) == versions[self.position],
        };
        if !is_whole {
            return Err(io::Error::other(Changed));
        }
        self.position += 1;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::atomic::{AtomicU8, Ordering};

    use gpujob_contract::tree::MAX_BLOB_BYTES;
    use testbed::Workdir;

    use super::*;

    const LARGE: usize = MAX_BLOB_BYTES + 100;

    fn scan(dir: &Workdir) -> Project {
        Project::scan(Folders::of_project(&dir.path.join("project")), false, u64::MAX, &Events::default()).unwrap()
    }

    #[test]
    fn calls_take_their_place_among_the_projects_files_and_what_is_installed_or_secret_is_left_out() {
        let dir = Workdir::default();
        for name in ["project/.a/x", "project/.gpujob-calls/stale", "project/m.py", "calls/b/0", "calls/a"] {
            dir.write(name, name);
        }
        for name in ["venv/pyvenv.cfg", "conda/conda-meta/history", "__pycache__/m.pyc", ".ipynb_checkpoints/n"] {
            dir.write(&format!("project/{name}"), "x");
        }
        for name in [".env", ".a/.env.local", ".ssh/config", "site.key", "wanted.pem"] {
            dir.write(&format!("project/{name}"), "");
        }
        dir.write("project/.gpujobignore", ".gpujobignore\n!wanted.pem");
        let (folder, calls) = (dir.path.join("project"), dir.path.join("calls"));
        let folders = Folders { project: Some(&folder), calls: Some(&calls), is_automatic: true };
        let mut project = Project::scan(folders, false, u64::MAX, &Events::default()).unwrap();
        let paths = Vec::from_iter(project.entries().iter().map(|entry| path_of(entry).to_str().unwrap()));
        let expected = ".a .a/x .gpujob-calls .gpujob-calls/a .gpujob-calls/b .gpujob-calls/b/0 m.py wanted.pem";
        assert_eq!(paths.join(" "), expected);
        let mut contents = vec![0; project.pack(&Events::default()).unwrap().content_bytes() as usize];
        project.read_again(0, &mut contents).unwrap();
        assert_eq!(contents, b"project/.a/xcalls/acalls/b/0project/m.py");
    }

    /// Calls `save` with the folder and the try's number, each time that the large file at the start is partly read.
    fn pack_while_saving(dir: &Workdir, save: impl Fn(&Path, u8) + Send + Sync + 'static) -> Result<(Project, Root)> {
        let large = dir.write("project/large", vec![1; LARGE]);
        File::open(large)?.set_modified(std::time::UNIX_EPOCH)?;
        dir.write("project/train.py", "lr = 1");
        let (mut project, folder, tries) = (scan(dir), dir.path.join("project"), AtomicU8::new(0));
        let root = project.pack(&Events::new(move |event| {
            if matches!(event, Event::BytesMoved(count) if count == MAX_BLOB_BYTES as u64) {
                save(&folder, tries.fetch_add(1, Ordering::Relaxed));
            }
        }))?;
        Ok((project, root))
    }

    #[test]
    fn a_file_that_is_saved_before_or_while_it_is_read_is_packed_whole() {
        let dir = Workdir::default();
        for (name, size) in
            [("train.py", 2), ("train.py", 20), ("large", LARGE - 1), ("large", LARGE), ("large", LARGE + 1)]
        {
            let save_once = move |folder: &Path, number| {
                if number == 0 {
                    fs::write(folder.join(name), vec![2; size]).unwrap();
                }
            };
            let (_, root) = pack_while_saving(&dir, save_once).unwrap();
            assert!(root == scan(&dir).pack(&Events::default()).unwrap(), "{name} {size}");
        }
    }

    #[test]
    fn a_log_that_keeps_growing_is_packed_and_read_again_as_it_once_was() {
        let dir = Workdir::default();
        let append = |folder: &Path, _| {
            File::options().append(true).open(folder.join("train.py")).unwrap().write_all(b"0").unwrap();
        };
        let (project, root) = pack_while_saving(&dir, append).unwrap();
        assert_eq!(root.content_bytes(), LARGE as u64 + 7);
        let mut end = [0; 8];
        project.read_again(LARGE as u64 - 1, &mut end).unwrap();
        assert_eq!(&end, b"\x01lr = 10");

        fs::remove_file(dir.path.join("project/large")).unwrap();
        project.read_again(LARGE as u64, &mut end[..7]).unwrap();
        dir.write("project/train.py", "lr");
        let error = project.read_again(LARGE as u64, &mut end[..7]).unwrap_err();
        assert_eq!(format!("{error:#}"), format!("cannot pack train.py: {Changed}"));
    }

    #[test]
    fn a_file_that_is_saved_whenever_it_is_read_is_an_error() {
        let save = |folder: &Path, number| fs::write(folder.join("large"), vec![2 + number; LARGE]).unwrap();
        let error = pack_while_saving(&Workdir::default(), save).err().unwrap();
        assert_eq!(format!("{error:#}"), format!("cannot pack large: {Changed}"));
    }

    #[test]
    fn a_links_target_loses_only_what_means_nothing() {
        for (target, plain) in [("a//./b", "a/b"), ("./a/", "./a/"), ("/a/../b", "/a/../b"), (".", "."), ("/", "/")] {
            assert_eq!(plain_target(Path::new(target)), plain.as_bytes());
        }
    }
}
