//! Where the masters are: a list of addresses, or ZooKeeper.

use std::time::Duration;

use reqwest::Url;
use serde_json::Value;

use super::urls::scheduler_endpoint;
use gpujob_core::model::ids::host_and_port;

const ZOOKEEPER_TIMEOUT: Duration = Duration::from_secs(10);
const MASTER_NODE: &str = "json.info_";

#[derive(Clone)]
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
    /// `tls` decides the scheme of addresses that name none. Errors never quote the text, which may hold a password.
    pub fn parse(text: &str, tls: bool) -> Result<Self, String> {
        if let Some(rest) = text.trim().strip_prefix("zk://") {
            return Self::parse_zookeeper(rest, tls);
        }
        let mut endpoints = Vec::new();
        for address in text.split(',') {
            endpoints.push(scheduler_endpoint(address.trim(), tls)?);
        }
        Ok(Self::Listed(endpoints))
    }

    /// Parses `[user:password@]servers/path`.
    fn parse_zookeeper(text: &str, tls: bool) -> Result<Self, String> {
        let (login, location) = match text.rsplit_once('@') {
            Some((login, location)) => (Some(login.into()), location),
            None => (None, text),
        };
        match location.trim_end_matches('/').split_once('/') {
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

    /// Returns the scheme for agents, which are assumed to use TLS if the masters do.
    pub fn scheme(&self) -> &'static str {
        if self.use_tls() { "https" } else { "http" }
    }

    /// Returns the scheduler endpoints to try, in order.
    pub async fn candidates(&self) -> Result<Vec<Url>, String> {
        match self {
            Self::Listed(endpoints) => Ok(endpoints.clone()),
            Self::ZooKeeper { servers, path, login, tls } => {
                let found = tokio::time::timeout(ZOOKEEPER_TIMEOUT, find_leader(servers, path, login.as_deref())).await;
                match found.unwrap_or(Err(zookeeper_client::Error::Timeout)) {
                    Ok(Some(address)) => Ok(vec![scheduler_endpoint(&address, *tls)?]),
                    Ok(None) => Err(format!("ZooKeeper at {servers} lists no master under {path}")),
                    Err(error) => Err(format!("ZooKeeper at {servers}: {error}")),
                }
            }
        }
    }
}

/// Returns the address of the leading master, or `None` if ZooKeeper lists none.
async fn find_leader(
    servers: &str,
    path: &str,
    login: Option<&str>,
) -> Result<Option<String>, zookeeper_client::Error> {
    let mut connector = zookeeper_client::Client::connector().with_connection_timeout(ZOOKEEPER_TIMEOUT / 4);
    if let Some(login) = login {
        connector = connector.with_auth("digest", login.as_bytes());
    }
    let client = connector.connect(servers).await?;
    let children = client.list_children(path).await?;
    // The master with the lowest sequence number leads.
    let Some(leader) = children.iter().filter(|name| name.starts_with(MASTER_NODE)).min() else { return Ok(None) };
    let (master_info, _) = client.get_data(&format!("{path}/{leader}")).await?;
    Ok(address_in(&master_info))
}

fn address_in(master_info: &[u8]) -> Option<String> {
    let master_info: Value = serde_json::from_slice(master_info).ok()?;
    let address = &master_info["address"];
    let host = address["hostname"].as_str().or(address["ip"].as_str())?;
    Some(host_and_port(host, address["port"].as_i64()?))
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
}
