//! Which users and host paths the operator lets a manifest ask for.

use std::str::FromStr;
use std::sync::Arc;

use super::paths::HostPath;
use crate::model::ids::{folder_namespace, is_dns_label};
use crate::model::program::DEFAULT_USER;
use crate::model::python::Site;

/// In a user's name, this stands for the job's namespace.
const NAMESPACE_PLACEHOLDER: &str = "{namespace}";
/// The only schemes allowed. Mesos passes unknown schemes to Hadoop, which reads some from the agent's own disk.
const REMOTE_SCHEMES: [&str; 9] = ["http", "https", "ftp", "ftps", "hdfs", "s3", "s3a", "s3n", "gs"];

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub task_users: Vec<Scoped<UserName>>,
    pub allowed_users: Vec<Scoped<UserName>>,
    pub allowed_host_paths: Vec<Scoped<HostPath>>,
    pub trusted_namespaces: Vec<TrustedNamespace>,
    /// The controller's only Mesos role is `*`, which cannot make the Mesos reservation that a volume needs.
    pub cannot_reserve: bool,
    /// The controller is known to have no image proxy, so it cannot tell which image a tag stands for.
    pub lacks_image_proxy: bool,
    pub python: Arc<Site>,
    /// Allows every user and path to every namespace, for checking a manifest without the controller's flags.
    pub unlimited: bool,
}

impl Policy {
    pub fn unlimited() -> Self {
        Self { unlimited: true, ..Self::default() }
    }

    /// The user of a step without `runAsUser`. A namespace's own entry wins over a general one, and a later entry over
    /// an earlier one.
    pub fn task_user(&self, namespace: &str) -> String {
        let general = self.task_users.iter().rfind(|user| user.namespace.is_none());
        self.named_user(namespace)
            .or_else(|| Some(general?.value.in_namespace(namespace)))
            .unwrap_or_else(|| DEFAULT_USER.into())
    }

    pub(super) fn check_user(&self, namespace: &str, name: &str) -> Result<(), String> {
        let allows = |user: &Scoped<UserName>| user.applies_to(namespace) && user.value.in_namespace(namespace) == name;
        if self.unlimited || name == self.task_user(namespace) || self.allowed_users.iter().any(allows) {
            return Ok(());
        }
        Err(format!(
            "is not allowed; the controller needs --allow-user {namespace}={name}, and then the job a new spec.retryId"
        ))
    }

    pub fn trusts_all(&self) -> bool {
        self.unlimited || self.trusted_namespaces.contains(&TrustedNamespace::All)
    }

    /// Whether the two namespaces may see each other's files and images.
    pub fn are_trusted(&self, one: &str, other: &str) -> bool {
        let share_a_named_user = self.named_user(one).is_some_and(|user| Some(user) == self.named_user(other));
        one == other || self.lists_as_trusted(one) && self.lists_as_trusted(other) || share_a_named_user
    }

    pub fn lists_as_trusted(&self, namespace: &str) -> bool {
        self.trusts_all() || self.trusted_namespaces.contains(&TrustedNamespace::Named(namespace.into()))
    }

    /// The user that `--task-user NAMESPACE=USER` gives the namespace.
    fn named_user(&self, namespace: &str) -> Option<String> {
        let own = self.task_users.iter().rfind(|user| user.namespace.as_deref() == Some(namespace))?;
        Some(own.value.in_namespace(namespace))
    }

    /// Accepts a path on the agent that the namespace may use.
    pub fn host_path(&self, namespace: &str, text: &str) -> Result<String, String> {
        let path: HostPath = text.parse()?;
        for component in path.components() {
            if folder_namespace(component).is_some_and(|owner| owner != namespace) {
                return Err("names the workspace of another namespace".into());
            }
        }
        let allows = |allowed: &Scoped<HostPath>| allowed.applies_to(namespace) && allowed.value.contains(&path);
        if !self.unlimited && !self.allowed_host_paths.iter().any(allows) {
            return Err(format!(
                "is not allowed; the controller needs --allow-host-path {namespace}={path}, and then the job a new \
                 spec.retryId"
            ));
        }
        Ok(path.to_string())
    }

    /// Accepts a remote URL, or an allowed path on the agent. A `file://` URL becomes such a path.
    pub fn fetch_uri(&self, namespace: &str, uri: &str) -> Result<String, String> {
        if uri.contains(|c: char| c.is_control() || c == '\\' || c == '\'') {
            return Err("must not contain a quote, a backslash or a control character; percent-encode it".into());
        }
        if uri.starts_with('/') {
            return self.host_path(namespace, uri);
        }
        match uri.split_once("://") {
            Some(("file", path)) => self.host_path(namespace, path.strip_prefix("localhost").unwrap_or(path)),
            Some((scheme, _)) if REMOTE_SCHEMES.contains(&scheme) => Ok(uri.into()),
            _ => Err(format!("must be an absolute path or a URL of one of: {}", REMOTE_SCHEMES.join(", "))),
        }
    }
}

/// The value of a flag: `VALUE` for every namespace, or `NAMESPACE=VALUE` for one.
#[derive(Clone, Debug)]
pub struct Scoped<T> {
    namespace: Option<String>,
    value: T,
}

impl<T> Scoped<T> {
    fn applies_to(&self, namespace: &str) -> bool {
        self.namespace.as_deref().is_none_or(|own| own == namespace)
    }
}

impl<T: FromStr<Err = String>> FromStr for Scoped<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('=') {
            // An equals sign in an absolute path is part of the path.
            Some((namespace, value)) if !text.starts_with('/') => {
                if !is_dns_label(namespace) {
                    return Err(format!("{namespace:?} is not a namespace's name"));
                }
                Ok(Self { namespace: Some(namespace.into()), value: value.parse()? })
            }
            _ => Ok(Self { namespace: None, value: text.parse()? }),
        }
    }
}

#[derive(Clone, Debug)]
pub struct UserName(String);

impl UserName {
    /// Fills in `{namespace}`. A substitution that gives `root` yields a nonexistent user instead, or creating a
    /// namespace named root would grant that user.
    fn in_namespace(&self, namespace: &str) -> String {
        let name = self.0.replace(NAMESPACE_PLACEHOLDER, namespace);
        if name == "root" && self.0 != "root" { "namespace-root".into() } else { name }
    }
}

impl FromStr for UserName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let example = text.replace(NAMESPACE_PLACEHOLDER, "a");
        let valid = !example.is_empty() && example.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.@-".contains(&b));
        if valid { Ok(Self(text.into())) } else { Err(format!("{text:?} is not a user's name")) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum TrustedNamespace {
    All,
    Named(String),
}

impl FromStr for TrustedNamespace {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "*" => Ok(Self::All),
            name if is_dns_label(name) => Ok(Self::Named(name.into())),
            other => Err(format!("{other:?} is neither a namespace's name nor *")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(task_users: &[&str], trusted: &[&str]) -> Policy {
        Policy {
            task_users: task_users.iter().map(|user| user.parse().unwrap()).collect(),
            trusted_namespaces: trusted.iter().map(|name| name.parse().unwrap()).collect(),
            ..Policy::default()
        }
    }

    #[test]
    fn a_users_name_can_hold_the_namespace_but_never_becomes_root_by_it() {
        for (flag, namespace, user) in [
            ("{namespace}", "ml", "ml"),
            ("gj-{namespace}", "root", "gj-root"),
            ("{namespace}", "root", "namespace-root"),
            ("root", "ml", "root"),
            ("other={namespace}", "ml", "nobody"),
        ] {
            assert_eq!(policy(&[flag], &[]).task_user(namespace), user);
        }
        assert!("{name}".parse::<UserName>().is_err());
    }

    #[test]
    fn two_namespaces_are_trusted_only_if_both_are_named() {
        for (task_users, trusted, expected) in [
            (&[][..], &[][..], false),
            (&["shared"], &["a"], false),
            (&["shared", "a=shared"], &[], false),
            (&["a=one", "b=other"], &[], false),
            (&["a=shared", "b=shared"], &[], true),
            (&[], &["a", "b"], true),
            (&[], &["*"], true),
        ] {
            assert_eq!(policy(task_users, trusted).are_trusted("a", "b"), expected, "{task_users:?} {trusted:?}");
        }
    }
}
