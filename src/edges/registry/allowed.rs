//! The hosts that the proxy may reach.

use std::str::FromStr;

use reqwest::Url;

use super::failure::{Failure, FailureKind};
use gpujob_core::model::image::{DOCKER_HUB, DOCKER_HUB_REGISTRY, Registry};

/// Allowing one of these registries also allows the hosts that serve its tokens and its layers.
const COMPANIONS: [(&str, &[&str]); 4] = [
    (
        DOCKER_HUB_REGISTRY,
        &[
            "auth.docker.io",
            "production.cloudflare.docker.com",
            "production.cloudfront.docker.com",
            "docker-images-prod.6aa30f8b08e16409b46e0173d6de2f56.r2.cloudflarestorage.com",
        ],
    ),
    ("ghcr.io", &["pkg-containers.githubusercontent.com"]),
    ("nvcr.io", &["*.nvcr.io"]),
    ("quay.io", &["*.quay.io"]),
];

/// One value of `--allow-registry`: `[SCHEME://][*.]HOST[:PORT]`.
#[derive(Clone, Debug)]
pub struct AllowedHost {
    origin: Url,
    /// The value stands for every host below that of `origin`.
    is_wildcard: bool,
}

impl FromStr for AllowedHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "must be HOST, HOST:PORT or *.DOMAIN, with http:// in front for a host without TLS";
        let (scheme, pattern) = text.split_once("://").unwrap_or(("", text));
        let domain = pattern.strip_prefix("*.");
        let registry: Registry = domain.unwrap_or(pattern).parse().map_err(|_| FORM)?;
        let scheme = match scheme {
            "" if registry.is_loopback() => registry.scheme_in_mesos(),
            "" => "https",
            "http" | "https" => scheme,
            _ => return Err(FORM),
        };
        let address = if registry.as_str() == DOCKER_HUB { DOCKER_HUB_REGISTRY } else { pattern };
        let origin = Url::parse(&format!("{scheme}://{}", domain.unwrap_or(address))).map_err(|_| FORM)?;
        Ok(Self { origin, is_wildcard: domain.is_some() })
    }
}

fn address_of(registry: &Registry) -> &str {
    if registry.as_str() == DOCKER_HUB { DOCKER_HUB_REGISTRY } else { registry.as_str() }
}

impl AllowedHost {
    fn allows(&self, url: &Url) -> bool {
        let (Some(own), Some(host)) = (self.origin.host_str(), url.host_str()) else { return false };
        let is_host = if self.is_wildcard { host.ends_with(&format!(".{own}")) } else { host == own };
        is_host && url.scheme() == self.origin.scheme() && url.port() == self.origin.port()
    }
}

pub struct AllowList(Vec<AllowedHost>);

impl AllowList {
    pub fn new(mut hosts: Vec<AllowedHost>) -> Self {
        for (registry, companions) in COMPANIONS {
            if hosts.iter().any(|host| host.origin.host_str() == Some(registry)) {
                hosts.extend(companions.iter().filter_map(|companion| companion.parse().ok()));
            }
        }
        Self(hosts)
    }

    /// The registry's URL, with TLS if the list allows both schemes.
    pub fn origin_of(&self, registry: &Registry) -> Result<Url, Failure> {
        let urls = ["https", "http"].map(|scheme| Url::parse(&format!("{scheme}://{}", address_of(registry))));
        urls.into_iter().flatten().find(|url| self.allows(url)).ok_or_else(|| refusal("it is on", registry.as_str()))
    }

    /// `lead` begins the refusal, and is followed by the host.
    pub fn check(&self, url: &Url, lead: &str) -> Result<(), Failure> {
        if self.allows(url) {
            return Ok(());
        }
        Err(refusal(lead, url.origin().ascii_serialization().trim_start_matches("https://")))
    }

    fn allows(&self, url: &Url) -> bool {
        self.0.iter().any(|host| host.allows(url))
    }
}

fn refusal(lead: &str, host: &str) -> Failure {
    FailureKind::NotAllowed.because(format!(
        "{lead} {host}, which the image proxy may not reach; an administrator can add --allow-registry {host} to the \
         server, or the host to imageProxy.allowRegistries in the chart"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_needs_an_entry_with_its_scheme_host_and_port() {
        let entries = ["docker.io", "*.cdn.example", "a.example:5000", "http://plain.example", "127.0.0.1:5000"];
        let list = AllowList::new(entries.map(|entry| entry.parse().unwrap()).into());
        for (url, is_allowed) in [
            ("https://registry-1.docker.io/v2/", true),
            ("https://auth.docker.io:443/token", true),
            ("http://auth.docker.io/token", false),
            ("https://one.cdn.example/", true),
            ("https://evilcdn.example/", false),
            ("https://one.cdn.example@other.example/", false),
            ("https://a.example:5000/", true),
            ("https://a.example/", false),
            ("http://plain.example/", true),
            ("http://127.0.0.1:5000/", true),
            ("http://127.0.0.1:5001/", false),
            ("https://cdn01.quay.io/", false),
        ] {
            assert_eq!(list.allows(&url.parse().unwrap()), is_allowed, "{url}");
        }
        let origin = |registry: &str| list.origin_of(&registry.parse().unwrap()).map(String::from);
        assert_eq!(origin("docker.io").unwrap(), "https://registry-1.docker.io/");
        assert_eq!(origin("plain.example").unwrap(), "http://plain.example/");
        assert!(origin("b.example").unwrap_err().message.contains("--allow-registry b.example "));
        for entry in ["*", "*.com", "ftp://a.example", "a.example/path"] {
            assert!(entry.parse::<AllowedHost>().is_err(), "{entry}");
        }
    }
}
