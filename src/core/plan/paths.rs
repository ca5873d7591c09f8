//! Checks and normalises the paths and URLs of a manifest, before they can name anything on an agent.
//!
//! Each error continues the name of the field, as in `hostPath must be an absolute path`.

pub use super::host_path::HostPath;
use super::host_path::split_components;
use super::policy::Policy;
use crate::model::ids::folder_namespace;
use crate::model::sandbox::{OWN_FOLDER, WORKSPACE_MOUNT};

/// The folder of the sandbox that holds the mounts to which a workspace has links.
pub const LINKED_MOUNTS: &str = "gpujob-mounts";
/// The sandbox already uses these names, for Mesos's own logs, the wrapper's folder and the mounts.
pub const SANDBOX_NAMES: [&str; 5] = ["stdout", "stderr", OWN_FOLDER, WORKSPACE_MOUNT, LINKED_MOUNTS];
/// Mesos passes any other scheme to Hadoop, which reads some of them from the agent's own disk.
const REMOTE_SCHEMES: [&str; 9] = ["http", "https", "ftp", "ftps", "hdfs", "s3", "s3a", "s3n", "gs"];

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

/// Accepts a path on the agent that the namespace may use.
pub fn allowed(text: &str, namespace: &str, policy: &Policy) -> Result<String, String> {
    let path: HostPath = text.parse()?;
    for component in path.components() {
        if folder_namespace(component).is_some_and(|owner| owner != namespace) {
            return Err("names the workspace of another namespace".into());
        }
    }
    if !policy.allows_path(namespace, &path) {
        return Err(format!(
            "is not allowed; the controller needs --allow-host-path {namespace}={path}, and then the job a new \
             spec.retryId"
        ));
    }
    Ok(path.to_string())
}

/// Accepts a remote URL, or an allowed path on the agent. A `file://` URL becomes such a path.
pub fn fetch_uri(uri: &str, namespace: &str, policy: &Policy) -> Result<String, String> {
    if uri.contains(|c: char| c.is_control() || c == '\\' || c == '\'') {
        return Err("must not contain a quote, a backslash or a control character; percent-encode it".into());
    }
    if uri.starts_with('/') {
        return allowed(uri, namespace, policy);
    }
    match uri.split_once("://") {
        Some(("file", path)) => allowed(path.strip_prefix("localhost").unwrap_or(path), namespace, policy),
        Some((scheme, _)) if REMOTE_SCHEMES.contains(&scheme) => Ok(uri.into()),
        _ => Err(format!("must be an absolute path or a URL of one of: {}", REMOTE_SCHEMES.join(", "))),
    }
}
