//! The names of images, and what the controller, the image proxy and the agents call them.

use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::hidden::Hidden;
use super::references::{Contents, ReferenceKind, ReferenceName};

pub const DOCKER_HUB: &str = "docker.io";
/// Docker Hub's real address.
pub const DOCKER_HUB_REGISTRY: &str = "registry-1.docker.io";
const DOCKER_HUB_NAMES: [&str; 3] = [DOCKER_HUB, "index.docker.io", DOCKER_HUB_REGISTRY];
/// The key of an `imagePullSecret` that has the logins.
pub const DOCKER_CONFIG_KEY: &str = ".dockerconfigjson";
const DIGEST_KEY: &str = "digest";
const REFUSAL_KEY: &str = "refusal";

/// Whether `text` is a SHA-256 digest. Agents use digests as file names, so no other form is passed on.
pub fn is_digest(text: &str) -> bool {
    let Some(hex) = text.strip_prefix("sha256:") else { return false };
    hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// A registry's `HOST` or `HOST:PORT`, in one spelling: in lower case, and without the port 443 unless only the port
/// tells the host from a folder. Docker Hub has the one name `docker.io`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Registry(String);

impl FromStr for Registry {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "must be a registry's HOST or HOST:PORT, such as registry.example.org:5000";
        let text = text.to_ascii_lowercase();
        let (host, port) = text.split_once(':').unwrap_or((&text, "443"));
        let is_label =
            |label: &str| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if !host.split('.').all(is_label) || !port.bytes().all(|byte| byte.is_ascii_digit()) || !is_registry(&text) {
            return Err(FORM);
        }
        let port: u16 = port.parse().map_err(|_| FORM)?;
        let text = if port == 443 && is_registry(host) { host.into() } else { format!("{host}:{port}") };
        Ok(Self(if DOCKER_HUB_NAMES.contains(&text.as_str()) { DOCKER_HUB.into() } else { text }))
    }
}

/// Docker's and Mesos's rule for telling a registry from the first folder of a repository.
fn is_registry(first_component: &str) -> bool {
    first_component.contains(['.', ':']) || first_component == "localhost"
}

impl Registry {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_loopback(&self) -> bool {
        matches!(self.0.split(':').next(), Some("localhost" | "127.0.0.1"))
    }

    /// The scheme that Mesos uses for this registry. No flag of Mesos changes that choice.
    pub fn scheme_in_mesos(&self) -> &'static str {
        match self.0.split_once(':') {
            Some((_, "80")) => "http",
            Some((_, port)) if port != "443" && self.is_loopback() => "http",
            _ => "https",
        }
    }
}

/// The parts of `PATH[:TAG][@DIGEST]`, as they are written. The path includes the registry, if the name has one.
pub struct WrittenName<'a> {
    pub path: &'a str,
    pub tag: Option<&'a str>,
    pub digest: Option<&'a str>,
}

impl<'a> WrittenName<'a> {
    pub fn split(name: &'a str) -> Self {
        let (tagged, digest) = name.split_once('@').map_or((name, None), |(tagged, digest)| (tagged, Some(digest)));
        // A colon before the last slash belongs to a registry's port.
        let last_component = tagged.rfind('/').unwrap_or(0);
        match tagged[last_component..].find(':').map(|colon| last_component + colon) {
            Some(colon) => Self { path: &tagged[..colon], tag: Some(&tagged[colon + 1..]), digest },
            None => Self { path: tagged, tag: None, digest },
        }
    }
}

/// Replaces Docker Hub's other names by its real address, since Mesos would take those names for the registry's host.
pub fn name_for_mesos(name: &str) -> String {
    match name.split_once('/') {
        Some((host, rest)) if DOCKER_HUB_NAMES.contains(&host) => format!("{DOCKER_HUB_REGISTRY}/{rest}"),
        _ => name.into(),
    }
}

/// An image's name, with the parts that Docker would fill in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ImageName {
    pub registry: Registry,
    pub repository: String,
    /// A digest, or else a tag.
    pub version: String,
}

impl ImageName {
    /// Only splits the name. The image proxy checks the characters of the repository and the version.
    pub fn parse(name: &str, default_registry: &Registry) -> Result<Self, String> {
        let written = WrittenName::split(name);
        let (registry, repository) = match written.path.split_once('/') {
            Some((first, rest)) if is_registry(first) => {
                (first.parse().map_err(|problem| format!("its name's first part {problem}"))?, rest)
            }
            _ => (default_registry.clone(), written.path),
        };
        let version = written.digest.or(written.tag).unwrap_or("latest");
        let folder = if registry.as_str() == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        Ok(Self { registry, repository: format!("{folder}{repository}"), version: version.into() })
    }

    /// The repository under which the proxy serves this image at `digest`: `HOST[_PORT]/REPOSITORY/HEX`. The path has
    /// the digest, so that any replica can answer a request for a layer without having served the manifest.
    pub fn proxy_path(&self, digest: &str) -> String {
        let registry = self.registry.as_str().replace(':', "_");
        format!("{registry}/{}/{}", self.repository, digest.trim_start_matches("sha256:"))
    }

    pub fn from_proxy_path(path: &str) -> Option<Self> {
        let (registry, rest) = path.split_once('/')?;
        let (repository, hex) = rest.rsplit_once('/')?;
        let registry = registry.replace('_', ":").parse().ok()?;
        let version = format!("sha256:{hex}");
        is_digest(&version).then(|| Self { registry, repository: repository.into(), version })
    }

    /// The base64 of `USER:PASSWORD` that a Docker config has for this image's registry. Of several entries, the one
    /// with the longest path that the repository starts with wins, as in Kubernetes.
    pub fn login_in(&self, docker_config: &[u8]) -> Result<Option<String>, &'static str> {
        const INVALID: &str = "its imagePullSecret is not a valid Docker config";
        let config: Value = serde_json::from_slice(docker_config).map_err(|_| INVALID)?;
        let entries = config.get("auths").unwrap_or(&config).as_object().ok_or(INVALID)?;
        let candidates = entries.iter().filter_map(|(url, entry)| {
            let address = url.split_once("://").map_or(url.as_str(), |(_, address)| address);
            let (host, path) = address.split_once('/').unwrap_or((address, ""));
            let closeness = self.repository.starts_with(path).then_some(path.len());
            if host.parse::<Registry>().ok()? == self.registry { Some((closeness, login_of(entry)?)) } else { None }
        });
        Ok(candidates.max_by_key(|(closeness, _)| *closeness).map(|(_, login)| login))
    }
}

/// The base64 of `USER:PASSWORD` in one entry of a Docker config, in either form that Kubernetes accepts.
pub fn login_of(entry: &Value) -> Option<String> {
    match entry["auth"].as_str() {
        Some(auth) if !auth.is_empty() => Some(auth.into()),
        _ => Some(BASE64_STANDARD.encode(format!("{}:{}", entry["username"].as_str()?, entry["password"].as_str()?))),
    }
}

/// The controller's `--image-proxy` and `--default-registry`.
#[derive(Clone, Debug)]
pub struct ImageProxy {
    pub address: Registry,
    pub default_registry: Registry,
}

/// An image at one digest, which agents pull through the proxy.
#[derive(Clone, Debug)]
pub struct PinnedImage {
    pub proxy: Registry,
    pub name: ImageName,
    pub digest: String,
}

impl PinnedImage {
    pub fn name_for_agents(&self) -> String {
        format!("{}/{}", self.proxy.as_str(), self.name.proxy_path(&self.digest))
    }

    /// A Docker config that makes an agent show the proxy the login for the image's own registry, and no other login.
    pub fn config_for_agents(&self, docker_config: &[u8]) -> Option<Vec<u8>> {
        let login = self.name.login_in(docker_config).ok()??;
        Some(json!({"auths": {self.proxy.as_str(): {"auth": login}}}).to_string().into_bytes())
    }
}

/// A question for the proxy: which digest an image has, for whoever holds this Secret.
#[derive(Clone, Debug)]
pub struct Lookup {
    pub image: String,
    pub pull_secret: Option<String>,
}

impl Lookup {
    /// Steps of one namespace that ask under the same name share one request. A Secret's name has no slash.
    pub fn reference_name(&self) -> ReferenceName {
        (ReferenceKind::Image, format!("{}/{}", self.pull_secret.as_deref().unwrap_or_default(), self.image))
    }

    pub fn from_reference_name(name: &str) -> Self {
        match name.split_once('/').unwrap_or(("", name)) {
            ("", image) => Self { image: image.into(), pull_secret: None },
            (secret, image) => Self { image: image.into(), pull_secret: Some(secret.into()) },
        }
    }
}

/// The proxy's answer to a `Lookup`.
#[derive(Debug, PartialEq)]
pub enum Resolution {
    Digest(String),
    /// Why the image cannot be pulled. Asking again would not help.
    Refused(String),
}

impl Resolution {
    pub fn into_contents(self) -> Contents {
        let (key, text) = match self {
            Self::Digest(digest) => (DIGEST_KEY, digest),
            Self::Refused(why) => (REFUSAL_KEY, why),
        };
        Contents { data: Hidden([(key.into(), text.clone().into_bytes())].into()), version: text }
    }

    pub fn from_contents(contents: &Contents) -> Option<Self> {
        let text = |key| contents.data.0.get(key).map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        text(DIGEST_KEY).map(Self::Digest).or(text(REFUSAL_KEY).map(Self::Refused))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str) -> ImageName {
        ImageName::parse(name, &DOCKER_HUB.parse().unwrap()).unwrap()
    }

    #[test]
    fn a_name_is_completed_as_docker_does_and_survives_the_proxys_path() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (name, expected) in [
            ("python:3.12", ["docker.io", "library/python", "3.12"]),
            ("index.docker.io/python", ["docker.io", "library/python", "latest"]),
            ("pytorch/pytorch:2", ["docker.io", "pytorch/pytorch", "2"]),
            ("docker.io:443/python", ["docker.io", "library/python", "latest"]),
            ("a.example:0443/x", ["a.example", "x", "latest"]),
            ("a.example:05000/x", ["a.example:5000", "x", "latest"]),
            ("host:0443/x:1", ["host:443", "x", "1"]),
            ("localhost/a_b", ["localhost", "a_b", "latest"]),
            (&format!("Host:5000/a/b:1@{digest}"), ["host:5000", "a/b", &digest]),
        ] {
            let parsed = parse(name);
            assert_eq!([parsed.registry.as_str(), &parsed.repository, &parsed.version], expected);
            let served = ImageName::from_proxy_path(&parsed.proxy_path(&digest));
            assert_eq!(served, Some(ImageName { version: digest.clone(), ..parsed }));
        }
        for registry in ["host", "a@b.c", "a.b:", "a.b:+1", "a.b:65536", "a..b", "a.b?c", "a_1.b"] {
            assert!(registry.parse::<Registry>().is_err(), "{registry}");
        }
    }

    #[test]
    fn mesos_uses_tls_except_on_port_80_and_on_loopback() {
        for (registry, scheme) in [
            ("a.b", "https"),
            ("a.b:5000", "https"),
            ("a.b:80", "http"),
            ("localhost:5000", "http"),
            ("localhost", "https"),
        ] {
            assert_eq!(registry.parse::<Registry>().unwrap().scheme_in_mesos(), scheme, "{registry}");
        }
    }

    #[test]
    fn only_the_login_for_the_images_own_registry_is_chosen() {
        let config = json!({"auths": {
            "https://index.docker.io/v1/": {"username": "x", "password": "y"},
            "a.example": {"auth": "whole"}, "a.example/team": {"auth": "team"}, "b.example": 1,
        }});
        for (name, login) in [
            ("python", Some("eDp5")),
            ("a.example/team/x", Some("team")),
            ("a.example/other", Some("whole")),
            ("a.example:5000/x", None),
            ("docker.io.example/x", None),
            ("b.example/x", None),
        ] {
            assert_eq!(parse(name).login_in(config.to_string().as_bytes()).unwrap().as_deref(), login, "{name}");
        }
        assert!(parse("python").login_in(b"{").is_err());
    }
}
