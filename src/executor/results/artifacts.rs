//! Stages a declared artifact: all of it, or else nothing and a problem.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpujob_contract::staging::{Problem, StagedTree};
use gpujob_contract::tree::{MAX_ENTRIES, Shape, link_stays_inside};

use super::area::{Area, shown, shown_briefly};
use super::missing;
use super::pack::{Failure, Pack, Source};
use crate::folder::{is_own_name, tree};

pub struct Artifact<'a> {
    pub name: &'a str,
    pub path: &'a str,
}

enum Refusal {
    /// The text names the path.
    Missing(String),
    /// The text names the path and the fix.
    Unfit(String),
    Failed(Failure),
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl Artifact<'_> {
    /// Stages the manifest's `tree`th tree, and adds lines for the log to `notes`.
    pub fn stage(
        &self,
        sandbox: &Path,
        area: &Area,
        tree: usize,
        notes: &mut Vec<String>,
    ) -> Result<StagedTree, Problem> {
        self.try_stage(sandbox, area, tree, notes).map_err(|refusal| self.problem(refusal))
    }

    fn try_stage(
        &self,
        sandbox: &Path,
        area: &Area,
        tree: usize,
        notes: &mut Vec<String>,
    ) -> Result<StagedTree, Refusal> {
        let Some(declared) = tree::within(Path::new(self.path)) else {
            return Err(Refusal::Unfit(format!(
                "{:.120} is not within the working directory; correct that",
                self.path
            )));
        };
        let real = match area.directory.join(&declared).canonicalize() {
            Ok(real) => real,
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Err(Refusal::Missing(missing::describe(&area.directory, &declared)));
            }
            Err(error) => return Err(Failure::Unreadable { path: declared, error }.into()),
        };
        let metadata = real.metadata().map_err(|error| read_failure(&declared, error))?;
        let mut pack = Pack::create(sandbox, area, tree)?;
        let shape = if metadata.is_dir() {
            let mut walk = Walk { area, declared: &declared, open: Vec::new(), special_files: Vec::new() };
            walk.list(real, &mut pack)?;
            if !walk.special_files.is_empty() {
                let paths = shown_briefly(&walk.special_files);
                notes.push(format!("sockets, pipes and devices are left out of artifact {}: {paths}", self.name));
            }
            Shape::Folder
        } else if let Some(name) = declared.file_name()
            && metadata.is_file()
        {
            pack.add_file(Path::new(name), Source::new(area.shorten(&real), &metadata))?;
            Shape::File
        } else {
            return Err(Refusal::Unfit(format!("{} is no file or folder; write one there", shown(&declared))));
        };
        Ok(StagedTree { artifact: Some(self.name.into()), shape, listing_bytes: pack.finish()? })
    }

    fn problem(&self, refusal: Refusal) -> Problem {
        let name = self.name;
        let why = match refusal {
            Refusal::Missing(what) => {
                let why =
                    format!("its artifact {name} is missing: {what}; write it there, or correct artifacts.{name}");
                return Problem { is_missing: true, why };
            }
            Refusal::Unfit(why) => why,
            Refusal::Failed(Failure::Changed(path)) => format!(
                "{} changed or vanished meanwhile; give the artifact a path that no other task writes to",
                shown(&path)
            ),
            Refusal::Failed(Failure::Unreadable { path, error }) => format!(
                "{} cannot be read: {error}; make it readable for the step's user, or remove it before the step ends",
                shown(&path)
            ),
            Refusal::Failed(Failure::DiskFull) => format!(
                "the disk has no room for a copy of {:.120}; ask for more resources.disk, or delete other files before \
                 the step ends",
                self.path
            ),
            Refusal::Failed(Failure::Unwritable(error)) => {
                format!("the sandbox cannot be written to: {error}; have an administrator check the agent's disk")
            }
        };
        Problem { is_missing: false, why: format!("its artifact {name} cannot be saved: {why}") }
    }
}

fn read_failure(path: &Path, error: io::Error) -> Failure {
    match error.kind() {
        ErrorKind::NotFound => Failure::Changed(path.into()),
        _ => Failure::Unreadable { path: path.into(), error },
    }
}

/// Goes through a folder in the order of a listing.
struct Walk<'a> {
    area: &'a Area,
    declared: &'a Path,
    /// The folders that lead to the next entry.
    open: Vec<OpenFolder>,
    special_files: Vec<PathBuf>,
}

struct OpenFolder {
    place: Place,
    /// In falling order.
    unvisited: Vec<OsString>,
}

struct Place {
    /// The path in the tree.
    path: PathBuf,
    /// The path on disk, which leads through no link.
    real: PathBuf,
    /// The tree's path of the last link that was followed on the way here, or else an empty path. A link that leaves
    /// this folder cannot be kept, since the folder has other neighbours in the tree than on disk.
    followed: PathBuf,
}

impl Walk<'_> {
    fn list(&mut self, real: PathBuf, pack: &mut Pack) -> Result<(), Refusal> {
        self.enter(Place { path: PathBuf::new(), real, followed: PathBuf::new() })?;
        let mut visited = 0;
        while let Some(folder) = self.open.last_mut() {
            let Some(name) = folder.unvisited.pop() else {
                self.open.pop();
                continue;
            };
            let Place { path, real, followed } = &folder.place;
            let place = Place { path: path.join(&name), real: real.join(&name), followed: followed.clone() };
            visited += 1;
            if visited > MAX_ENTRIES {
                return Err(Refusal::Unfit(format!(
                    "{} has over {MAX_ENTRIES} files and folders; pack them into archives, or declare a smaller folder",
                    shown(self.declared)
                )));
            }
            self.visit(place, pack)?;
        }
        Ok(())
    }

    fn visit(&mut self, mut place: Place, pack: &mut Pack) -> Result<(), Refusal> {
        let mut metadata = place.real.symlink_metadata().map_err(|error| self.failure(&place, error))?;
        if metadata.is_symlink() {
            let target = fs::read_link(&place.real).map_err(|error| self.failure(&place, error))?;
            let inner_path = place.path.strip_prefix(&place.followed).unwrap_or(&place.path);
            // A used artifact in a workspace is behind a link to a hidden folder, and that folder is left out.
            if link_stays_inside(inner_path.as_os_str().as_bytes(), target.as_os_str().as_bytes())
                && !target.iter().any(is_own_name)
            {
                return Ok(pack.add_link(&place.path, &target)?);
            }
            place.real = self.follow(&place, &target)?;
            place.followed.clone_from(&place.path);
            metadata = place.real.metadata().map_err(|error| self.failure(&place, error))?;
        }
        if metadata.is_dir() {
            pack.add_folder(&place.path)?;
            self.enter(place)?;
        } else if metadata.is_file() {
            pack.add_file(&place.path, Source::new(self.area.shorten(&place.real), &metadata))?;
        } else {
            self.special_files.push(self.users_path(&place.path));
        }
        Ok(())
    }

    fn follow(&self, link: &Place, target: &Path) -> Result<PathBuf, Refusal> {
        let fault = match link.real.canonicalize() {
            Ok(real) if self.area.contains(&real) => return Ok(real),
            Ok(_) => "is outside the working directory; copy that there instead, or remove the link".into(),
            Err(error) if error.kind() == ErrorKind::NotFound => "does not exist; remove the link".into(),
            Err(error) => format!("cannot be reached: {error}; remove the link"),
        };
        let link = shown(&self.users_path(&link.path));
        Err(Refusal::Unfit(format!("{link} is a link to {}, which {fault}", shown(target))))
    }

    fn enter(&mut self, place: Place) -> Result<(), Refusal> {
        if self.open.iter().any(|folder| folder.place.real.as_os_str() == place.real.as_os_str()) {
            let link = shown(&self.users_path(&place.followed));
            return Err(Refusal::Unfit(format!("{link} is a link to a folder that has this link; remove the link")));
        }
        let names = fs::read_dir(&place.real).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut unvisited: Vec<OsString> = names.map_err(|error| self.failure(&place, error))?;
        unvisited.retain(|name| !is_own_name(name));
        unvisited.sort();
        unvisited.reverse();
        self.open.push(OpenFolder { place, unvisited });
        Ok(())
    }

    /// An entry's path as the step knows it.
    fn users_path(&self, path: &Path) -> PathBuf {
        tree::join(self.declared, path)
    }

    fn failure(&self, place: &Place, error: io::Error) -> Failure {
        read_failure(&self.users_path(&place.path), error)
    }
}
