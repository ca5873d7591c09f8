//! Finds and creates a run's folder in a workspace.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpujob_contract::instructions::{Location, Workspace};
use gpujob_contract::sandbox::WORKSPACE_MOUNT;

use super::tree::{self, At};

const FOLDER_MODE: u32 = 0o750;

pub fn run_folder(sandbox: &Path, workspace: &Workspace) -> PathBuf {
    let job_folder = match &workspace.location {
        Location::Shared(path) => PathBuf::from(path),
        Location::Mounted => {
            let mount = sandbox.join(WORKSPACE_MOUNT);
            path_of_volume(sandbox, &mount).unwrap_or(mount)
        }
    };
    job_folder.join(&workspace.run_folder)
}

/// Returns the folder's canonical path.
pub fn create_run_folder(sandbox: &Path, workspace: &Workspace) -> io::Result<PathBuf> {
    if let Location::Shared(path) = &workspace.location {
        // The parents are not created, or an agent without the shared mount would write to its own disk.
        match create_folder(Path::new(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(io::Error::other(format!(
                    "{error}; mount workspace.sharedPath on this agent, or keep the job off it with agentSelector"
                )));
            }
            created => created?,
        }
    }
    let folder = run_folder(sandbox, workspace);
    create_folder(&folder)?;
    // Resolving `.` fails if this user may not enter the folder.
    folder.join(".").metadata().at("enter", &folder)?;
    folder.canonicalize().at("enter", &folder)
}

/// Creates a folder unless it exists, with the same mode under any umask.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    if let Err(error) = DirBuilder::new().mode(FOLDER_MODE).create(folder) {
        return if folder.is_dir() { Ok(()) } else { Err(error).at("create", folder) };
    }
    // An inherited set-group-ID bit stays. A failure is ignored, since some shared file systems keep no modes.
    if let Ok(metadata) = folder.metadata()
        && metadata.mode() & FOLDER_MODE != FOLDER_MODE
    {
        fs::set_permissions(folder, Permissions::from_mode(metadata.mode() | FOLDER_MODE)).ok();
    }
    Ok(())
}

/// The path on the agent of the volume that is mounted at `mount`, if this task can reach it.
///
/// Steps work under this path, since the mount's path differs for every task, and a virtual environment or a link has
/// absolute paths in it. The agent keeps sandboxes below `WORK_DIR/slaves`, and volumes at
/// `WORK_DIR/volumes/roles/ROLE/ID`.
fn path_of_volume(sandbox: &Path, mount: &Path) -> Option<PathBuf> {
    let mounted = mount.metadata().ok()?;
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let sandbox_roots = sandbox.ancestors().filter(|folder| folder.ends_with("slaves"));
    let roles = sandbox_roots.flat_map(|root| entries(root.with_file_name("volumes").join("roles")));
    roles.flat_map(entries).find(|volume| volume.metadata().is_ok_and(|found| tree::is_same_file(&found, &mounted)))
}
