//! A folder as Git would see it, and its archive.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use ignore::{DirEntry, WalkBuilder};
use indicatif::BinaryBytes;
use tar::{EntryType, Header};

use crate::cli::shared::output::note;
use crate::plan::paths::SANDBOX_NAMES;

const IGNORE_FILE: &str = ".gpujobignore";
/// Every entry has the same time, so that the same files always have the same digest. ZIP cannot hold an earlier one.
const SECOND_OF_JANUARY_1980: u64 = 315_619_200;
const HEADER_BYTES: u64 = 512;
const READ_BYTES: usize = 256 << 10;

pub struct Project {
    folder: PathBuf,
    /// In the order of their names.
    members: Vec<Member>,
}

struct Member {
    /// Within the folder.
    path: PathBuf,
    kind: MemberKind,
}

enum MemberKind {
    Folder,
    File { size: u64, is_executable: bool },
    Link { target: PathBuf },
}

impl Member {
    fn size(&self) -> u64 {
        if let MemberKind::File { size, .. } = self.kind { size } else { 0 }
    }
}

impl Project {
    /// It reads no file's content, and stops as soon as the archive is sure to have over `max_bytes`.
    pub fn scan(folder: &Path, max_bytes: u64) -> anyhow::Result<Self> {
        let folder = folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?;
        ensure!(folder.is_dir(), "{} is no folder; name the folder that it is in", folder.display());
        let mut project = Self { folder, members: Vec::new() };
        let mut least_size = 0;
        for entry in walk(&project.folder) {
            let Some(member) = project.member(&entry?)? else { continue };
            least_size += HEADER_BYTES + member.size();
            project.members.push(member);
            if least_size > max_bytes {
                return Err(project.too_large(max_bytes));
            }
        }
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

    /// Gives `None` for the folder itself, and for sockets and the like.
    fn member(&self, entry: &DirEntry) -> anyhow::Result<Option<Member>> {
        check_ignore_files(entry)?;
        let path = entry.path().strip_prefix(&self.folder)?.to_owned();
        if SANDBOX_NAMES.iter().any(|name| path == Path::new(name)) {
            bail!(
                "a step's working directory uses the name {}; rename it, or name it in {IGNORE_FILE}",
                path.display()
            );
        }
        let metadata = entry.metadata()?;
        let kind = if entry.depth() == 0 {
            return Ok(None);
        } else if metadata.is_dir() {
            MemberKind::Folder
        } else if metadata.is_file() {
            MemberKind::File { size: metadata.len(), is_executable: metadata.permissions().mode() & 0o100 != 0 }
        } else if metadata.is_symlink() {
            if !entry.path().canonicalize().is_ok_and(|real| real.starts_with(&self.folder)) {
                note(format!("warning: {} is sent as a link, without what it leads to", path.display()));
            }
            MemberKind::Link { target: fs::read_link(entry.path())? }
        } else {
            return Ok(None);
        };
        Ok(Some(Member { path, kind }))
    }

    pub fn write_archive(&self, writer: impl Write) -> anyhow::Result<()> {
        let mut archive = tar::Builder::new(writer);
        for member in &self.members {
            self.append(member, &mut archive).with_context(|| format!("cannot pack {}", member.path.display()))?;
        }
        Ok(archive.into_inner()?.flush()?)
    }

    fn append(&self, member: &Member, archive: &mut tar::Builder<impl Write>) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_mtime(SECOND_OF_JANUARY_1980);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mode(0o755);
        header.set_size(member.size());
        match &member.kind {
            MemberKind::Folder => {
                header.set_entry_type(EntryType::Directory);
                archive.append_data(&mut header, &member.path, io::empty())
            }
            MemberKind::Link { target } => {
                header.set_entry_type(EntryType::Symlink);
                archive.append_link(&mut header, &member.path, target)
            }
            MemberKind::File { size, is_executable } => {
                header.set_entry_type(EntryType::Regular);
                header.set_mode(if *is_executable { 0o755 } else { 0o644 });
                let mut content =
                    BufReader::with_capacity(READ_BYTES, File::open(self.folder.join(&member.path))?).take(*size);
                archive.append_data(&mut header, &member.path, &mut content)?;
                if content.limit() > 0 { Err(io::Error::other("it became shorter meanwhile")) } else { Ok(()) }
            }
        }
    }
}

fn walk(folder: &Path) -> ignore::Walk {
    // The ignore files above the folder count only within a repository, and only up to its top.
    let is_in_repository = folder.ancestors().any(|above| above.join(".git").exists());
    WalkBuilder::new(folder)
        .hidden(false)
        .ignore(false)
        .require_git(is_in_repository)
        .parents(is_in_repository)
        .current_dir(folder)
        .add_custom_ignore_filename(IGNORE_FILE)
        .filter_entry(|entry| entry.file_name() != ".git")
        .sort_by_file_name(Ord::cmp)
        .build()
}

/// The walk passes over an ignore file that it cannot decode, and would then send what that was to keep back.
fn check_ignore_files(entry: &DirEntry) -> anyhow::Result<()> {
    if !entry.file_type().is_some_and(|kind| kind.is_dir()) {
        return Ok(());
    }
    for file in [".gitignore", IGNORE_FILE].map(|name| entry.path().join(name)).iter().filter(|file| file.is_file()) {
        fs::read_to_string(file)
            .with_context(|| format!("cannot use {}, which has to be saved as UTF-8", file.display()))?;
    }
    if let Some(problem) = entry.error() {
        note(format!("warning: {problem}"));
    }
    Ok(())
}
