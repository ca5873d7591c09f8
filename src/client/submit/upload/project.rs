//! The files that are uploaded, and their archive.

use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::BinaryBytes;
use tar::{EntryType, Header};

use super::selection::{self, IGNORE_FILE};
use crate::events::Events;

const CHANGED: &str = "it was changed while it was being read; run the command again";
/// Every entry has this time, so that the same files have the same digest. With 0, a step could not ZIP the files.
const SECOND_OF_JANUARY_1980: u64 = 315_619_200;
const HEADER_BYTES: u64 = 512;
const READ_BYTES: usize = 256 << 10;

pub struct Project {
    folder: PathBuf,
    /// Sorted by name.
    members: Vec<Member>,
}

struct Member {
    /// Relative to the project's folder.
    path: PathBuf,
    kind: MemberKind,
}

enum MemberKind {
    Folder,
    File { size: u64, is_executable: bool },
    Link { target: PathBuf },
}

impl Project {
    /// Lists the files without reading them. Fails as soon as the archive is sure to have over `max_bytes`.
    pub fn scan(folder: &Path, has_entrypoint: bool, max_bytes: u64, events: &Events) -> Result<Self> {
        let folder = folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?;
        ensure!(folder.is_dir(), "{} is no folder; name the folder that it is in", folder.display());
        let mut project = Self { folder: folder.clone(), members: Vec::new() };
        let mut least_size = 0;
        selection::walk(&folder, has_entrypoint, events, &mut |path, metadata| {
            if let Some(member) = project.member(path, metadata, events)? {
                least_size += HEADER_BYTES + member.size();
                project.members.push(member);
            }
            if least_size > max_bytes { Err(project.too_large(max_bytes)) } else { Ok(()) }
        })?;
        ensure!(project.file_count() > 0, "{} has no file that is not ignored", project.folder.display());
        Ok(project)
    }

    pub fn too_large(&self, max_bytes: u64) -> anyhow::Error {
        let largest = self.members.iter().max_by_key(|member| member.size());
        let example = largest.map(|file| format!(", such as {} ({})", file.path.display(), BinaryBytes(file.size())));
        anyhow!(
            "the folder has over {}, which is the server's limit; name large files in {IGNORE_FILE}{}",
            BinaryBytes(max_bytes),
            example.unwrap_or_default()
        )
    }

    pub fn file_count(&self) -> usize {
        self.members.iter().filter(|member| !matches!(member.kind, MemberKind::Folder)).count()
    }

    pub fn content_size(&self) -> u64 {
        self.members.iter().map(Member::size).sum()
    }

    /// Gives `None` for sockets and the like.
    fn member(&self, full_path: &Path, metadata: &Metadata, events: &Events) -> Result<Option<Member>> {
        let path = full_path.strip_prefix(&self.folder)?.to_owned();
        let kind = if metadata.is_dir() {
            MemberKind::Folder
        } else if metadata.is_file() {
            MemberKind::file(metadata)
        } else if metadata.is_symlink() {
            if !full_path.canonicalize().is_ok_and(|real| real.starts_with(&self.folder)) {
                events.note(format!("warning: {} is sent as a link, without what it leads to", path.display()));
            }
            MemberKind::Link { target: fs::read_link(full_path)? }
        } else {
            return Ok(None);
        };
        Ok(Some(Member { path, kind }))
    }

    /// Packs one whole version of each file, as the file is when its turn comes.
    pub fn write_first_archive(&mut self, writer: impl Write) -> Result<()> {
        let mut archive = tar::Builder::new(writer);
        for member in &mut self.members {
            let appended = member.append_present_version(&self.folder, &mut archive);
            appended.with_context(|| format!("cannot pack {}", member.path.display()))?;
        }
        Ok(archive.into_inner()?.flush()?)
    }

    /// Repeats `write_first_archive`. A file that has only grown since, such as a log, gives the same bytes. Any other
    /// change gives another digest, which the server refuses.
    pub fn write_archive_again(&self, writer: impl Write) -> Result<()> {
        let mut archive = tar::Builder::new(writer);
        for member in &self.members {
            let appended = member.open(&self.folder).and_then(|file| member.append(file.as_ref(), &mut archive));
            appended.with_context(|| format!("cannot pack {}", member.path.display()))?;
        }
        Ok(archive.into_inner()?.flush()?)
    }
}

impl MemberKind {
    fn file(metadata: &Metadata) -> Self {
        Self::File { size: metadata.len(), is_executable: metadata.permissions().mode() & 0o100 != 0 }
    }
}

impl Member {
    fn size(&self) -> u64 {
        if let MemberKind::File { size, .. } = self.kind { size } else { 0 }
    }

    /// Gives `None` for a folder or a link.
    fn open(&self, folder: &Path) -> io::Result<Option<File>> {
        if let MemberKind::File { .. } = self.kind { File::open(folder.join(&self.path)).map(Some) } else { Ok(None) }
    }

    fn append_present_version(&mut self, folder: &Path, archive: &mut tar::Builder<impl Write>) -> io::Result<()> {
        let Some(file) = self.open(folder)? else { return self.append(None, archive) };
        let before = file.metadata()?;
        self.kind = MemberKind::file(&before);
        self.append(Some(&file), archive)?;
        // Fail if the size or time changed during the read. Other changes show in the digest on sending.
        let version = |metadata: &Metadata| (metadata.len(), metadata.mtime(), metadata.mtime_nsec());
        if version(&file.metadata()?) == version(&before) { Ok(()) } else { Err(io::Error::other(CHANGED)) }
    }

    /// `file` comes from `open`.
    fn append(&self, file: Option<&File>, archive: &mut tar::Builder<impl Write>) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_mtime(SECOND_OF_JANUARY_1980);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mode(0o755);
        header.set_size(self.size());
        match (&self.kind, file) {
            (MemberKind::Link { target }, _) => {
                header.set_entry_type(EntryType::Symlink);
                archive.append_link(&mut header, &self.path, target)
            }
            (MemberKind::File { size, is_executable }, Some(file)) => {
                header.set_entry_type(EntryType::Regular);
                header.set_mode(if *is_executable { 0o755 } else { 0o644 });
                let mut content = BufReader::with_capacity(READ_BYTES, file).take(*size);
                archive.append_data(&mut header, &self.path, &mut content)?;
                if content.limit() > 0 { Err(io::Error::other(CHANGED)) } else { Ok(()) }
            }
            _ => {
                header.set_entry_type(EntryType::Directory);
                archive.append_data(&mut header, &self.path, io::empty())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use testbed::Workdir;

    use super::*;

    const LARGE: usize = 4 * READ_BYTES;

    /// Takes an archive, and calls `save` while the large file at its start is half read.
    struct Interrupted<F> {
        bytes: Vec<u8>,
        save: Option<F>,
    }

    impl<F: FnOnce()> Write for Interrupted<F> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            if let Some(save) = self.save.take_if(|_| self.bytes.len() > LARGE / 2) {
                save();
            }
            self.bytes.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn pack_while_saving(dir: &Workdir, name: &str, content: &[u8]) -> Result<(Project, Vec<u8>)> {
        let large = dir.write("project/large", vec![1; LARGE]);
        File::open(large)?.set_modified(std::time::UNIX_EPOCH)?;
        dir.write("project/train.py", "lr = 1");
        let mut project = Project::scan(&dir.path.join("project"), false, u64::MAX, &Events::default())?;
        let save = || drop(dir.write(&format!("project/{name}"), content));
        let mut archive = Interrupted { bytes: Vec::new(), save: Some(save) };
        project.write_first_archive(&mut archive)?;
        Ok((project, archive.bytes))
    }

    #[test]
    fn a_file_that_is_saved_before_it_is_read_is_packed_whole() {
        let dir = Workdir::default();
        for saved in ["lr = 1e-3; steps = 9", "lr"] {
            let (project, first) = pack_while_saving(&dir, "train.py", saved.as_bytes()).unwrap();
            let mut archive = tar::Archive::new(&first[..]);
            let file = archive.entries().unwrap().nth(1).unwrap().unwrap();
            assert_eq!(io::read_to_string(file).unwrap(), saved);

            dir.write("project/train.py", format!("{saved} and a line that is appended"));
            let mut again = Vec::new();
            project.write_archive_again(&mut again).unwrap();
            assert!(again == first);
        }
    }

    #[test]
    fn a_file_that_is_saved_while_it_is_read_is_an_error() {
        let dir = Workdir::default();
        for size in [LARGE - 1, LARGE, LARGE + 1] {
            let error = pack_while_saving(&dir, "large", &vec![2; size]).err().unwrap();
            assert_eq!(format!("{error:#}"), format!("cannot pack large: {CHANGED}"));
        }
    }
}
