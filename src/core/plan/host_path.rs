//! A path on an agent.

use std::fmt;
use std::str::FromStr;

/// An absolute, normalised path.
#[derive(Clone, Debug, PartialEq)]
pub struct HostPath {
    components: Vec<String>,
}

impl HostPath {
    pub fn components(&self) -> &[String] {
        &self.components
    }

    /// Whether `other` is this path or lies below it.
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

/// `..` is refused rather than resolved, because what it means depends on the agent's symbolic links.
pub fn split_components(path: &str) -> Result<Vec<&str>, String> {
    let components: Vec<&str> = path.split('/').filter(|component| !matches!(*component, "" | ".")).collect();
    if components.contains(&"..") {
        return Err("must not contain ..; write the path in full".into());
    }
    if path.contains(char::is_control) {
        return Err("must not contain control characters".into());
    }
    Ok(components)
}
