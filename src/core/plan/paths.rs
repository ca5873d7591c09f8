//! Checks and normalises the paths of a manifest, before they can name anything on an agent.

use std::fmt;
use std::str::FromStr;

use crate::model::sandbox::{OWN_FOLDER, WORKSPACE_MOUNT};

/// The sandbox folder that holds the mounts which a workspace links to.
pub const LINKED_MOUNTS: &str = "gpujob-mounts";
/// The sandbox already uses these names, for Mesos's own logs, the wrapper's folder and the mounts.
pub const SANDBOX_NAMES: [&str; 5] = ["stdout", "stderr", OWN_FOLDER, WORKSPACE_MOUNT, LINKED_MOUNTS];

/// Accepts a path within the working directory.
pub fn relative(path: &str) -> Result<String, String> {
    let components = split_components(path)?;
    if components.is_empty() || path.starts_with('/') {
        return Err("must be a path within the working directory".into());
    }
    if SANDBOX_NAMES.contains(&components[0]) {
        return Err(format!("uses the reserved name {}; choose another", components[0]));
    }
    Ok(components.join("/"))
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
