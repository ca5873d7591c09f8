//! Where the masters are: a list of addresses, or ZooKeeper.

use std::time::Duration;

use reqwest::header::LOCATION;
use reqwest::{Response, Url};
use serde_json::Value;

const ZOOKEEPER_TIMEOUT: Duration = Duration::from_secs(10);
const MASTER_NODE: &str = "json.info_";
const SCHEDULER_PATH: &str = "api/v1/scheduler";
pub(super) const MAX_REDIRECTS: usize = 4;

pub enum Masters {
    /// Scheduler endpoints.
    Listed(Vec<Url>),
    ZooKeeper {
        servers: String,
        path: String,
        login: Option<String>,
        tls: bool,
    },
}

impl Masters {
    /// `tls` is the scheme of addresses that name none. Errors never quote the text, which may hold a password.
    pub fn parse(text: &str, tls: bool) -> Result<Self, String> {
        let Some(rest) = text.trim().strip_prefix("zk://") else {
            return text
                .split(',')
                .map(|address| endpoint(address.trim(), tls))
                .collect::<Result<_, _>>()
                .map(Self::Listed);
        };
        let (login, rest) = rest.rsplit_once('@').map_or((None, rest), |(login, rest)| (Some(login.into()), rest));
        match rest.trim_end_matches('/').split_once('/') {
            Some((servers, path)) if !servers.is_empty() => {
                Ok(Self::ZooKeeper { servers: servers.into(), path: format!("/{path}"), login, tls })
            }
            _ => Err("a ZooKeeper address needs servers and a path, as in zk://host:2181/mesos".into()),
        }
    }

    pub fn use_tls(&self) -> bool {
        match self {
            Self::Listed(endpoints) => endpoints.iter().any(|endpoint| endpoint.scheme() == "https"),
            Self::ZooKeeper { tls, .. } => *tls,
        }
    }

    pub async fn candidates(&self) -> Result<Vec<Url>, String> {
        match self {
            Self::Listed(endpoints) => Ok(endpoints.clone()),
            Self::ZooKeeper { servers, path, login, tls } => {
                let found = tokio::time::timeout(ZOOKEEPER_TIMEOUT, leader(servers, path, login.as_deref())).await;
                match found.unwrap_or(Err(zookeeper_client::Error::Timeout)) {
                    Ok(Some(address)) => Ok(vec![endpoint(&address, *tls)?]),
                    Ok(None) => Err(format!("ZooKeeper at {servers} lists no master under {path}")),
                    Err(error) => Err(format!("ZooKeeper at {servers}: {error}")),
                }
            }
        }
    }
}

fn endpoint(address: &str, tls: bool) -> Result<Url, String> {
    let scheme = if address.contains("://") {
        ""
    } else if tls {
        "https://"
    } else {
        "http://"
    };
    let url = Url::parse(&format!("{scheme}{}/{SCHEDULER_PATH}", address.trim_end_matches('/'))).ok();
    match url.filter(|url| !address.is_empty() && matches!(url.scheme(), "http" | "https")) {
        Some(url) if !url.username().is_empty() || url.password().is_some() => {
            Err("credentials belong in --mesos-username-file and --mesos-password-file, not in the address".into())
        }
        Some(url) => Ok(url),
        None => Err("give host:port or http(s) URLs, separated by commas, or one zk:// URL".into()),
    }
}

/// The address that a scheduler endpoint was made from.
pub fn address_of(endpoint: &Url) -> &str {
    endpoint.as_str().trim_end_matches(SCHEDULER_PATH)
}

pub(super) fn operator_api(endpoint: &Url) -> Option<Url> {
    endpoint.join("../v1").ok()
}

pub(super) fn redirected(from: &Url, response: &Response) -> Option<Url> {
    redirect(from, response.headers().get(LOCATION)?.to_str().ok()?)
}

pub(super) fn authority(host: &str, port: i64) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Mesos redirects without a scheme. One that changes it could send credentials in the clear, and is not followed.
fn redirect(from: &Url, location: &str) -> Option<Url> {
    from.join(location)
        .ok()
        .filter(|to| to.scheme() == from.scheme() && to.username().is_empty() && to.password().is_none())
}

/// The master with the lowest sequence number leads.
async fn leader(servers: &str, path: &str, login: Option<&str>) -> Result<Option<String>, zookeeper_client::Error> {
    let mut connector = zookeeper_client::Client::connector().with_connection_timeout(ZOOKEEPER_TIMEOUT / 4);
    if let Some(login) = login {
        connector = connector.with_auth("digest", login.as_bytes());
    }
    let client = connector.connect(servers).await?;
    let children = client.list_children(path).await?;
    let Some(first) = children.iter().filter(|name| name.starts_with(MASTER_NODE)).min() else { return Ok(None) };
    let (data, _) = client.get_data(&format!("{path}/{first}")).await?;
    let address = serde_json::from_slice::<Value>(&data).unwrap_or_default()["address"].clone();
    let host = address["hostname"].as_str().or(address["ip"].as_str());
    Ok(host.zip(address["port"].as_i64()).map(|(host, port)| authority(host, port)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_become_scheduler_endpoints() {
        let Ok(Masters::Listed(urls)) = Masters::parse("a:5050, https://dcos.example/mesos/", false) else { panic!() };
        let urls: Vec<&str> = urls.iter().map(Url::as_str).collect();
        assert_eq!(urls, ["http://a:5050/api/v1/scheduler", "https://dcos.example/mesos/api/v1/scheduler"]);
    }

    #[test]
    fn a_bad_address_is_refused_without_being_quoted() {
        for text in ["http://me:hunter2@a:5050", "zk://me:hunter2@a:2181", "ftp://hunter2", "a:hunter2", "a,,b", ""] {
            assert!(Masters::parse(text, false).is_err_and(|error| !error.contains("hunter2")), "{text}");
        }
    }

    #[test]
    fn a_redirect_is_followed_only_on_the_same_scheme() {
        let from = Url::parse("https://a:5050/api/v1/scheduler").unwrap();
        assert_eq!(
            redirect(&from, "//b:5050/master/api/v1/scheduler").unwrap().as_str(),
            "https://b:5050/master/api/v1/scheduler"
        );
        assert_eq!(redirect(&from, "http://b:5050/api/v1/scheduler"), None);
    }
}
