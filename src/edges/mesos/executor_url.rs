//! The URL at which agents fetch the executor from the controller.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use reqwest::Url;
use sha2::{Digest, Sha256};

use super::discovery::Masters;
use super::http::{Http, HttpError};

const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(10);

/// The path names the executor's digest, since Mesos's cache never fetches a URL a second time.
pub fn path_of(executor: &[u8]) -> String {
    path_with(Sha256::new_with_prefix(executor))
}

fn path_with(hash: Sha256) -> String {
    format!("/sha256/{:x}/gpujob-executor", hash.finalize())
}

/// Downloads `url`, and returns whether the content has the digest that the URL names.
pub async fn gives_executor(http: &Http, url: &str) -> Result<bool, HttpError> {
    let url = Url::parse(url).map_err(|error| HttpError::Transport(error.to_string()))?;
    let mut response = http.anonymous_get(url.clone()).timeout(DOWNLOAD_TIMEOUT).send().await?;
    if !response.status().is_success() {
        return Err(HttpError::Status(response.status()));
    }
    let mut hash = Sha256::new();
    while let Some(chunk) = response.chunk().await? {
        hash.update(chunk);
    }
    Ok(url.path() == path_with(hash))
}

/// Returns this machine's address on the route to a master. Agents are likely to reach that address too.
pub async fn own_ip_toward(masters: &Masters) -> Result<IpAddr, String> {
    let mut problems = Vec::new();
    for endpoint in masters.candidates().await? {
        let port = endpoint.port_or_known_default().unwrap_or_default();
        let master = format!("{}:{port}", endpoint.host_str().unwrap_or_default());
        match own_ip_toward_host(&master).await {
            Ok(ip) => return Ok(ip),
            Err(error) => problems.push(format!("{master}: {error}")),
        }
    }
    Err(problems.join("; "))
}

async fn own_ip_toward_host(host_and_port: &str) -> std::io::Result<IpAddr> {
    let mut addresses: Vec<SocketAddr> = tokio::net::lookup_host(host_and_port).await?.collect();
    // IPv4 comes first, since Mesos's daemons talk to each other only over IPv4.
    addresses.sort_by_key(SocketAddr::is_ipv6);
    let mut found = Err(std::io::ErrorKind::HostUnreachable.into());
    for address in addresses {
        found = found.or_else(|_| own_ip_toward_address(address));
    }
    found
}

/// Connecting a UDP socket picks the route, and sends nothing.
fn own_ip_toward_address(address: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(address)?;
    Ok(socket.local_addr()?.ip())
}
