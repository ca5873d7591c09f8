//! Sets up a task's working directory.
//!
//! Several tasks can work in one workspace at once, and any of them can be killed at any moment.

pub mod copy;
mod downloads;
mod lender;
mod location;
mod placing;
mod record;
mod staging;
pub mod store;
pub mod tree;
pub mod unpack;
mod uses;
mod writer;

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use gpujob_contract::instructions::{Contents, EarlierUpload, Lender, Upload};
use gpujob_contract::report::{Ending, KeptFiles, MAX_KEPT_NAMES};
use gpujob_contract::sandbox::{OWN_FOLDER, WORK_FOLDER};
use gpujob_contract::text;

use copy::Copier;
use downloads::MesosLogs;
use lender::Borrower;
use record::{Checksums, Record, Transfer};
use staging::with_temporary_folder;
pub use staging::{is_own_name, write_file};
use store::{Store, Subject, Unreadable};
use tree::At;

pub struct Prepared {
    /// The working directory's canonical path.
    pub directory: PathBuf,
    pub kept: KeptFiles,
}

/// Blocks until the working directory has its contents. Descriptors 1 and 2 must be Mesos's stdout and stderr.
pub fn prepare(sandbox: &Path, task_id: &str, index: Option<u32>, contents: &Contents) -> Result<Prepared, Ending> {
    fill(sandbox, task_id, index, contents, &MesosLogs::of_this_process()).map_err(ending_for)
}

/// Removes the unfinished files of a `prepare` that the process is not going to wait for. Call this before exiting, or
/// they would take room in the workspace until the job's next upload.
pub fn abandon(sandbox: &Path, task_id: &str, contents: &Contents) {
    if let Some(workspace) = &contents.workspace {
        // Once the folder is gone, `prepare` fails.
        staging::discard(&staging::path_in(&location::run_folder(sandbox, workspace), task_id), task_id).ok();
    }
}

fn fill(
    sandbox: &Path,
    task_id: &str,
    index: Option<u32>,
    contents: &Contents,
    logs: &MesosLogs,
) -> io::Result<Prepared> {
    let downloads = downloads::gather(sandbox, contents, logs)?;
    let work_folder = sandbox.join(WORK_FOLDER);
    let directory = match &contents.workspace {
        Some(workspace) => location::create_run_folder(sandbox, workspace)?,
        None => work_folder.canonicalize().at("enter", &work_folder)?,
    };
    let lender = contents.workspace.as_ref().and_then(|workspace| workspace.lender.as_ref());
    let store = Store::new(sandbox, contents.store_authorities.as_deref());
    let mut task = Task { sandbox, task_id, directory: &directory, lender, kept: BTreeSet::new() };

    if contents.workspace.is_some() {
        if let Some(upload) = &contents.upload {
            task.place_upload(upload, &store)?;
        }
        if contents.has_downloads {
            task.place_downloads(&work_folder, &downloads)?;
        }
    } else if let Some(upload) = &contents.upload {
        unpack::upload_for(index, store.open(&upload.present)?, &directory, &contents.mounts)?;
    }
    for link in &contents.links {
        task.unlink_parents(&link.path)?;
        staging::link_to_mount(&directory.join(&link.path), task_id, &sandbox.join(&link.target))?;
    }
    for used in &contents.uses {
        task.unlink_parents(&used.path)?;
        let placed = if contents.workspace.is_some() {
            uses::link_in_workspace(used, &store, &directory, task_id, task.borrower())
        } else {
            uses::unpack_in_place(used, &store, &directory, &contents.mounts)
        };
        placed.map_err(|error| Unreadable::name(error, Subject::Artifact(used.path.clone())))?;
    }
    for file in &contents.files {
        task.unlink_parents(&file.path)?;
        write_file(&directory, task_id, &file.path, &file.content)?;
    }
    // The task that brings an upload runs no step, so it leaves the links to the step that follows.
    if let Some(borrower) = task.borrower()
        && contents.upload.is_none()
    {
        borrower.link_all()?;
    }
    let kept = task.kept_files();
    Ok(Prepared { directory, kept })
}

struct Task<'a> {
    sandbox: &'a Path,
    task_id: &'a str,
    directory: &'a Path,
    lender: Option<&'a Lender>,
    /// The paths that an upload or a download has not replaced.
    kept: BTreeSet<PathBuf>,
}

impl<'a> Task<'a> {
    fn borrower(&self) -> Option<Borrower<'a>> {
        self.lender.map(|lender| Borrower { workspace: self.directory, lender: &lender.folder })
    }

    fn unlink_parents(&self, path: &str) -> io::Result<()> {
        self.borrower().map_or(Ok(()), |borrower| borrower.unlink_parents(Path::new(path)))
    }

    /// Replaces the previous upload's files with the new upload's. No other task works in the workspace meanwhile.
    fn place_upload(&mut self, upload: &Upload, store: &Store) -> io::Result<()> {
        let mut record = self.begin_transfer(Transfer::Upload)?;
        let mut adopted = Checksums::default();
        if let EarlierUpload::At(source) = &upload.earlier {
            let earlier = self.sandbox.join(OWN_FOLDER).join("earlier");
            adopted = with_temporary_folder(&earlier, || {
                unpack::upload(store.open(source)?, &earlier, &[])?;
                Checksums::of_folder(&earlier)
            })?;
            record.add(&adopted)?;
        }
        // The old files go only once the store has answered, but before the new files need the room.
        let present = store.open(&upload.present)?;
        staging::remove_leftovers(self.directory, self.task_id)?;
        placing::clear(self.directory, &mut record)?;
        self.transfer(&mut record, &adopted, |staging| unpack::upload(present, staging, &[]))?;

        if upload.earlier == EarlierUpload::Gone && !self.kept.is_empty() {
            let KeptFiles { first_names, count } = self.kept_files();
            return Err(io::Error::other(format!(
                "{count} of the workspace's files may be old code, since the store no longer has the last upload; \
                 start over with a new runId. These differ from the new upload: {}",
                first_names.join(", ")
            )));
        }
        Ok(())
    }

    fn place_downloads(&mut self, work_folder: &Path, names: &[OsString]) -> io::Result<()> {
        let mut record = self.begin_transfer(Transfer::Downloads)?;
        self.transfer(&mut record, &Checksums::default(), |staging| {
            let mut copier = Copier::default();
            names.iter().try_for_each(|name| copier.copy(&work_folder.join(name), &staging.join(name)))
        })
    }

    /// Links to the lender's files are made before the previous upload's files are deleted. Otherwise links to the
    /// lender's older versions would replace the deleted files.
    fn begin_transfer(&self, transfer: Transfer) -> io::Result<Record> {
        if let Some(borrower) = self.borrower()
            && self.lender.is_some_and(|lender| lender.has_own_results)
        {
            borrower.link_all()?;
        }
        Ok(Record::open(self.directory, transfer))
    }

    /// Has `stage` fill a staging folder, and moves that folder's files into the workspace.
    fn transfer(
        &mut self,
        record: &mut Record,
        adopted: &Checksums,
        stage: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let staging = staging::path_in(self.directory, self.task_id);
        let kept = with_temporary_folder(&staging, || {
            stage(&staging)?;
            tree::unlock_folders(&staging);
            let incoming = Checksums::of_folder(&staging)?;
            if let Some(borrower) = self.borrower() {
                borrower.make_way(&staging, &incoming, adopted)?;
            }
            placing::place(&staging, &incoming, self.directory, record)
        })?;
        self.kept.extend(kept);
        Ok(())
    }

    fn kept_files(&self) -> KeptFiles {
        let name_of = |path: &PathBuf| text::line(&format!("{:.200}", path.to_string_lossy()));
        KeptFiles {
            first_names: self.kept.iter().take(MAX_KEPT_NAMES).map(name_of).collect(),
            count: self.kept.len().try_into().unwrap_or(u32::MAX),
        }
    }
}

/// The ending of a task whose files cannot be put in place.
pub fn ending_for(error: io::Error) -> Ending {
    if let Some(unreadable) = Unreadable::within(&error) {
        return unreadable.ending();
    }
    let fix = match error.kind() {
        // Only this module makes such errors, and they name their fix.
        ErrorKind::Other => return Ending::NotStarted { why: error.to_string() },
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            "let the step's user write there, or set runAsUser to the folder's owner"
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            "free some room there, or ask for a larger workspace.size or resources.disk"
        }
        ErrorKind::AlreadyExists | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
            "something else has that name, so rename one of the two"
        }
        ErrorKind::InvalidFilename => "choose a shorter name",
        _ => "have an administrator check that file system on the agent",
    };
    Ending::NotStarted { why: format!("{error}; {fix}") }
}
