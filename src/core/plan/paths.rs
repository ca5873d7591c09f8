//! Checks and normalises the paths of a manifest, before they can name anything on an agent.

use std::fmt;
use std::str::FromStr;

use gpujob_contract::sandbox::{LINKED_MOUNTS, OWN_FOLDER, WORKSPACE_MOUNT};

/// The sandbox uses these names, for Mesos's own logs, the executor's folder and the mounts.
pub const SANDBOX_NAMES: [&str; 5] = ["stdout", "stderr", OWN_FOLDER, WORKSPACE_MOUNT, LINKED_MOUNTS];
const MAX_PATH_BYTES: usize = 1024;
/// The executor's own files in a working directory have names that start with this.
const RESERVED_PREFIX: &str = ".gpujob";

/// Accepts a path within the working directory.
pub fn relative(path: &str) -> Result<String, String> {
    let components = split_components(path)?;
    if components.is_empty() || path.starts_with('/') {
        return Err("must be a path within the working directory".into());
    }
    Ok(components.join("/"))
}

/// Gives `.` for the working directory itself.
pub fn in_working_directory(path: &str) -> Result<String, String> {
    if path.is_empty() || path.starts_with('/') {
        return Err("must be relative to the working directory, such as out/model.pt".into());
    }
    if path.len() > MAX_PATH_BYTES {
        return Err(format!("is longer than {MAX_PATH_BYTES} bytes; choose a shorter path"));
    }
    if path.split('/').all(|name| matches!(name, "" | ".")) {
        return Ok(".".into());
    }
    if path.split('/').any(|name| name.starts_with(RESERVED_PREFIX)) {
        return Err(format!("has a name that starts with {RESERVED_PREFIX}, which is reserved; choose another"));
    }
    relative(path)
}

/// Whether `inner` is `outer`, or is inside it. Both must be normalised.
pub fn is_within(inner: &str, outer: &str) -> bool {
    inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Checks a normalised path of a step that runs an entrypoint, whose downloads and mounts are in the sandbox itself.
pub fn check_free_in_sandbox(path: &str) -> Result<(), String> {
    match path.split('/').next().filter(|top| SANDBOX_NAMES.contains(top)) {
        Some(top) => {
            Err(format!("uses the name {top}, which is reserved with an entrypoint; choose another, or set command"))
        }
        None => Ok(()),
    }
}

/// Accepts a path within the working directory, or any absolute path but the root.
pub fn mount_point(path: &str) -> Result<String, String> {
    if !path.starts_with('/') {
        return relative(path);
    }
    let path: HostPath = path.parse()?;
    if path.components().is_empty() {
        return Err("must not be /".into());
    }
    Ok(path.to_string())
}

/// An absolute, normalised path.
#[derive(Clone, Debug, PartialEq)]
pub struct HostPath {
    components: Vec<String>,
}

impl HostPath {
    pub fn components(&self) -> &[String] {
        &self.components
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.components.starts_with(&self.components)
    }
}

impl FromStr for HostPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with('/') {
            return Err("must be an absolute path".into());
        }
        Ok(Self { components: split_components(text)?.into_iter().map(String::from).collect() })
    }
}

impl fmt::Display for HostPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "/{}", self.components.join("/"))
    }
}

/// `..` is refused rather than resolved, since its meaning depends on the agent's symbolic links.
fn split_components(path: &str) -> Result<Vec<&str>, String> {
    let components: Vec<&str> = path.split('/').filter(|component| !matches!(*component, "" | ".")).collect();
    if components.contains(&"..") {
        return Err("must not contain ..; write the path in full".into());
    }
    if path.contains(char::is_control) {
        return Err("must not contain control characters".into());
    }
    Ok(components)
}
