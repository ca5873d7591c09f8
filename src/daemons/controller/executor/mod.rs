//! How agents get the executor: it is installed there, or the controller serves it and tells them where.

mod download;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use kube::Client;
use tokio::sync::OnceCell;
use tokio::time::sleep;

use gpujob_core::model::ids::host_and_port;
use gpujob_edges::kubernetes::node_port;
use gpujob_edges::mesos::discovery::Masters;
use gpujob_edges::mesos::executor_url;
use gpujob_edges::mesos::session::ExecutorLocation;

/// A fixed port keeps the URL, and so the agents' caches, valid across restarts.
const DEFAULT_PORT: u16 = 5057;
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_secs(5);
const SERVICE_CHECK_PERIOD: Duration = Duration::from_secs(15);

pub enum ExecutorSource {
    Installed { path: String },
    Served(Box<ExecutorServer>),
}

/// The address that agents are told.
pub enum Advertised {
    ListeningAddress,
    Given { host: String, port: u16 },
    NodePort { node_ip: IpAddr, client: Client, namespace: String, service: String },
}

pub struct ExecutorServer {
    program: &'static [u8],
    url_path: String,
    advertised: Advertised,
    /// Empty until the server runs. Without `--executor-address` that can take long, since the address depends on the
    /// master's, which DNS or ZooKeeper has to tell.
    listening_address: OnceCell<SocketAddr>,
}

impl ExecutorSource {
    /// The server runs by the time this returns a URL.
    pub(super) async fn locate(&self, masters: &Masters) -> Result<ExecutorLocation, String> {
        match self {
            Self::Installed { path } => Ok(ExecutorLocation::Installed { path: path.clone() }),
            Self::Served(server) => Ok(ExecutorLocation::Fetched { url: server.url(masters).await? }),
        }
    }

    /// Never returns. A standby serves the executor too, since the advertised address may lead to any replica.
    pub(super) async fn serve(&self, masters: &Masters) {
        if let Self::Served(server) = self {
            while let Err(why) = server.ensure_listening(masters).await {
                tracing::debug!("the executor is not served yet: {why}");
                sleep(PAUSE_BETWEEN_TRIES).await;
            }
        }
        std::future::pending().await
    }

    /// Returns once the executor is no longer at `location`. A Service gets another port when it is created anew.
    pub(super) async fn moves_from(&self, location: &ExecutorLocation, masters: &Masters) {
        if !matches!(self, Self::Served(server) if matches!(server.advertised, Advertised::NodePort { .. })) {
            return std::future::pending().await;
        }
        loop {
            sleep(SERVICE_CHECK_PERIOD).await;
            if self.locate(masters).await.is_ok_and(|current| current != *location) {
                return;
            }
        }
    }
}

impl ExecutorServer {
    /// Starts to listen now if it is given an `address`, and otherwise when the controller runs.
    pub fn new(program: &'static [u8], advertised: Advertised, address: Option<SocketAddr>) -> io::Result<Self> {
        let url_path = executor_url::path_of(program);
        let mut server = Self { program, url_path, advertised, listening_address: OnceCell::new() };
        if let Some(address) = address {
            server.listening_address = server.listen_on(address)?.into();
        }
        Ok(server)
    }

    async fn url(&self, masters: &Masters) -> Result<String, String> {
        let listening = self.ensure_listening(masters).await?;
        let address = match &self.advertised {
            Advertised::ListeningAddress if listening.ip().is_unspecified() => {
                SocketAddr::new(executor_url::own_ip_toward(masters).await?, listening.port()).to_string()
            }
            Advertised::ListeningAddress => listening.to_string(),
            Advertised::Given { host, port } => host_and_port(host, port),
            Advertised::NodePort { node_ip, client, namespace, service } => {
                host_and_port(&node_ip.to_string(), read_node_port(client, namespace, service).await?)
            }
        };
        Ok(format!("http://{address}{}", self.url_path))
    }

    async fn ensure_listening(&self, masters: &Masters) -> Result<SocketAddr, String> {
        self.listening_address.get_or_try_init(|| self.listen_on_default_address(masters)).await.copied()
    }

    async fn listen_on_default_address(&self, masters: &Masters) -> Result<SocketAddr, String> {
        if let Advertised::Given { host, port } = &self.advertised
            && let Ok(ip) = host.parse()
            && let Ok(address) = self.listen_on(SocketAddr::new(ip, *port))
        {
            return Ok(address);
        }
        let ip = executor_url::own_ip_toward(masters).await?;
        let on_port = |port| self.listen_on(SocketAddr::new(ip, port));
        let listening = match &self.advertised {
            Advertised::ListeningAddress => on_port(DEFAULT_PORT).or_else(|_| on_port(0)),
            Advertised::Given { port, .. } => on_port(*port),
            Advertised::NodePort { .. } => on_port(DEFAULT_PORT),
        };
        listening.map_err(|error| {
            format!("the controller cannot listen on {ip} to serve the executor: {error}; set its --executor-address")
        })
    }

    fn listen_on(&self, address: SocketAddr) -> io::Result<SocketAddr> {
        let address = download::start(address, &self.url_path, self.program)?;
        tracing::info!(%address, "serving the executor");
        Ok(address)
    }
}

async fn read_node_port(client: &Client, namespace: &str, service: &str) -> Result<i32, String> {
    let problem = match node_port::read(client.clone(), namespace, service).await {
        Ok(Some(port)) => return Ok(port),
        Ok(None) => "has no node port".to_owned(),
        Err(error) => format!("cannot be read: {error}"),
    };
    Err(format!(
        "agents fetch the executor through the Service {namespace}/{service}, which {problem}; upgrade the chart to \
         restore it, or set advertiseAddress or executorPath"
    ))
}
