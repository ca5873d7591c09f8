//! Gives a program its Python environment, in the form of `gpujob_contract::python`.
//!
//! The environment's files are in the agent's cache, or else in the sandbox. The program runs in a thin virtual
//! environment of the task's own, which links to those files.

mod cache;
mod interpreter;
mod overlay;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use nix::unistd::geteuid;

use gpujob_contract::instructions::{GivenTree, Python};
use gpujob_contract::report::Ending;
use gpujob_contract::text;

use self::cache::Cache;
pub use self::cache::Lease;
use self::interpreter::Search;
use self::overlay::Overlay;
use crate::enter::Surroundings;
use crate::folder::store::{Store, StoredTree, Subject, Unreadable, damaged};
use crate::folder::{self, unpack};
use gpujob_contract::tree::Shape;

const OVERLAY_FOLDER: &str = ".gpujob.task/python";
/// Holds the environment's files if the agent's cache cannot.
const UNCACHED_FOLDER: &str = ".gpujob.task/python-files";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const UV_ENVIRONMENT_VARIABLE: &str = "UV_PROJECT_ENVIRONMENT";

pub struct Installer<'a> {
    pub sandbox: &'a Path,
    pub store: Store<'a>,
    /// The variables that the step itself sets.
    pub own_variables: &'a BTreeMap<String, String>,
    /// Adds a line to the task's log.
    pub note: &'a dyn Fn(&str),
}

impl Installer<'_> {
    /// Blocks until the environment is ready, and makes `surroundings` use it. Keep the lease while the program runs.
    pub fn install(&self, python: &Python, surroundings: &mut Surroundings) -> Result<Option<Lease>, Ending> {
        let path = surroundings.variables.entry("PATH".into()).or_default();
        if path.is_empty() {
            *path = DEFAULT_PATH.into();
        }
        let mut search = Search::new(surroundings, interpreter::TIME_LIMIT);
        let fitting = python.environments.iter().find_map(|offered| Some((offered, search.find(&offered.platform)?)));
        let Some((environment, interpreter)) = fitting else {
            let wanted = Vec::from_iter(python.environments.iter().map(|offered| offered.platform.as_str()));
            let (wanted, found) = (wanted.join(", "), search.describe_found());
            (self.note)(&format!("gpujob: the Python environment is built for {wanted}, and PATH here has {found}"));
            return Err(Ending::OtherPlatform);
        };

        let ending = |error| folder::ending_for(Unreadable::name(error, Subject::Environment));
        let lease = self.fetch(python, &environment.tree).map_err(ending)?;
        let overlay = Overlay {
            files: &lease.as_ref().map_or_else(|| self.sandbox.join(UNCACHED_FOLDER), |lease| lease.path.clone()),
            folder: &self.sandbox.join(OVERLAY_FOLDER),
            directory: &surroundings.directory,
            interpreter: &interpreter,
            // Modes do not stop root, so an installer would write through a link to a folder of the cache.
            links_folders: lease.is_none() || !geteuid().is_root(),
        };
        overlay.create().map_err(ending)?;
        activate(overlay.folder, &mut surroundings.variables, self.own_variables);
        Ok(lease)
    }

    /// Without a lease, the files are in `UNCACHED_FOLDER`.
    fn fetch(&self, python: &Python, tree: &GivenTree) -> io::Result<Option<Lease>> {
        let cache = Cache::open(&self.sandbox.join(&python.cache_folder), python.cache_bytes);
        match cache.and_then(|cache| self.fetch_into(&cache, tree)) {
            Ok(lease) => Ok(Some(lease)),
            Err(error) if Unreadable::within(&error).is_some() => Err(error),
            Err(error) => {
                let why = text::line(&error.to_string());
                (self.note)(&format!("gpujob: unpacking the Python environment for this task alone: {why}"));
                unpack::artifact(self.open(tree)?, self.sandbox, Path::new(UNCACHED_FOLDER), &[])?;
                Ok(None)
            }
        }
    }

    fn fetch_into(&self, cache: &Cache, tree: &GivenTree) -> io::Result<Lease> {
        if let Some(lease) = cache.find(tree.digest)? {
            return Ok(lease);
        }
        let stored = self.open(tree)?;
        cache.add(tree.digest, stored.content_bytes(), |folder| unpack::artifact(stored, folder, Path::new(""), &[]))
    }

    fn open(&self, tree: &GivenTree) -> io::Result<StoredTree> {
        let stored = self.store.open_tree(tree)?;
        if stored.shape() == Shape::Folder { Ok(stored) } else { Err(damaged("it is no folder")) }
    }
}

fn activate(overlay: &Path, variables: &mut BTreeMap<OsString, OsString>, own_variables: &BTreeMap<String, String>) {
    let path = variables.entry("PATH".into()).or_default();
    *path = [overlay.join("bin").as_os_str(), path].join(OsStr::new(":"));
    variables.insert("VIRTUAL_ENV".into(), overlay.into());
    variables.remove(OsStr::new("PYTHONHOME"));
    // `uv run` ignores `VIRTUAL_ENV`, and would install a project's packages again while the task holds its GPUs.
    if !own_variables.contains_key(UV_ENVIRONMENT_VARIABLE) {
        variables.insert(UV_ENVIRONMENT_VARIABLE.into(), overlay.into());
        variables.entry("UV_NO_SYNC".into()).or_insert("1".into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uv_runs_in_the_environment_unless_the_step_names_another() {
        for (own, expected) in [(None, ["/overlay", "1"]), (Some("/set"), ["/set", ""])] {
            let own = BTreeMap::from_iter(own.map(|value| (UV_ENVIRONMENT_VARIABLE.to_owned(), value.to_owned())));
            let mut variables = BTreeMap::from([(UV_ENVIRONMENT_VARIABLE.into(), "/set".into())]);
            activate(Path::new("/overlay"), &mut variables, &own);
            let value = |name| variables.get(OsStr::new(name)).cloned().unwrap_or_default();
            assert_eq!([UV_ENVIRONMENT_VARIABLE, "UV_NO_SYNC"].map(value), expected);
        }
    }
}
