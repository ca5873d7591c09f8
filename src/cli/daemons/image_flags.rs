//! The flags of the image proxy: the server's, which runs it, and the controller's, which sends agents to it.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use clap::Args;
use tokio::net::TcpListener;

use gpujob_core::model::image::{self, DOCKER_HUB, ImageProxy};
use gpujob_daemons::server::{Certificate, Registry};
use gpujob_edges::registry::{AllowedHost, Images, Platform, Resolver};

#[derive(Args)]
pub struct RegistryFlags {
    /// Serves the image proxy, a read-only registry for agents [default: none]
    #[arg(long, env = "GPUJOB_REGISTRY_ADDRESS", requires = "allow_registry", value_name = "IP:PORT")]
    registry_address: Option<SocketAddr>,
    /// A host that the image proxy may reach, as HOST[:PORT] or *.DOMAIN, with http:// if it has no TLS (repeatable)
    #[arg(
        long,
        env = "GPUJOB_ALLOW_REGISTRY",
        value_delimiter = ',',
        requires = "registry_address",
        value_name = "HOST"
    )]
    allow_registry: Vec<AllowedHost>,
    /// The image proxy's certificate (PEM), which agents must trust. Required unless the address is loopback
    #[arg(long, env = "GPUJOB_REGISTRY_CERT_FILE", requires = "registry_key_file", value_name = "FILE")]
    registry_cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, env = "GPUJOB_REGISTRY_KEY_FILE", requires = "registry_cert_file", value_name = "FILE")]
    registry_key_file: Option<PathBuf>,
    /// Private authorities (PEM) that sign the certificates of allowed registries
    #[arg(long, env = "GPUJOB_REGISTRY_CA_FILE", value_name = "FILE")]
    registry_ca_file: Option<PathBuf>,
    /// The agents' platform, such as linux/arm64 [default: the server's own]
    #[arg(long, env = "GPUJOB_REGISTRY_PLATFORM", value_name = "PLATFORM")]
    registry_platform: Option<Platform>,
}

impl RegistryFlags {
    pub async fn listen(self) -> anyhow::Result<Option<Registry>> {
        let Some(address) = self.registry_address else { return Ok(None) };
        let certificate = match (self.registry_cert_file, self.registry_key_file) {
            (Some(chain), Some(key)) => Some(Certificate::load("--registry", chain, key)?),
            _ if address.ip().is_loopback() => None,
            _ => bail!(
                "--registry-address {address} needs --registry-cert-file and --registry-key-file, since agents send the \
                 jobs' logins to it"
            ),
        };
        let platform = self.registry_platform.unwrap_or_default();
        let images = Images::new(self.allow_registry, platform, self.registry_ca_file.as_deref())
            .map_err(|why| anyhow!("cannot use --registry-ca-file: {why}"))?;
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen on --registry-address {address}"))?;
        tracing::info!(address = %listener.local_addr()?, "serving the image proxy");
        Ok(Some(Registry { listener, certificate, images }))
    }
}

#[derive(Args)]
pub struct ImageProxyFlags {
    /// Where the agents and the controller reach the server's --registry-address. All images are then pulled through it
    #[arg(long, env = "GPUJOB_IMAGE_PROXY", value_parser = parse_proxy, value_name = "HOST:PORT")]
    image_proxy: Option<image::Registry>,
    /// A private authority (PEM) that signs the image proxy's certificate
    #[arg(long, env = "GPUJOB_IMAGE_PROXY_CA_FILE", requires = "image_proxy", value_name = "FILE")]
    image_proxy_ca_file: Option<PathBuf>,
    /// With --image-proxy, the registry of an image whose name has none
    #[arg(long, env = "GPUJOB_DEFAULT_REGISTRY", default_value = DOCKER_HUB, value_name = "HOST")]
    default_registry: image::Registry,
}

fn parse_proxy(text: &str) -> Result<image::Registry, &'static str> {
    let address: image::Registry = text.parse()?;
    if address.scheme_in_mesos() == "http" && !address.is_loopback() {
        return Err(
            "Mesos uses no TLS on port 80, so the jobs' logins would cross the network in clear; use another port",
        );
    }
    Ok(address)
}

impl ImageProxyFlags {
    pub fn proxy(&self) -> Option<ImageProxy> {
        Some(ImageProxy { address: self.image_proxy.clone()?, default_registry: self.default_registry.clone() })
    }

    pub fn resolver(&self) -> anyhow::Result<Option<Resolver>> {
        let resolver = self.proxy().map(|proxy| Resolver::new(proxy, self.image_proxy_ca_file.as_deref()));
        resolver.transpose().map_err(|why| anyhow!("cannot use --image-proxy-ca-file: {why}"))
    }
}
