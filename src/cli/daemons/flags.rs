//! The flags that the controller and the server share. The two have to be given the same store.

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::Args;
use openssl::x509::X509;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use gpujob_core::api::quantity::Size;
use gpujob_edges::store::{BucketSettings, Store};

#[derive(Args)]
pub struct LogFlags {
    /// error, warn, info or debug
    #[arg(long, env = "GPUJOB_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
    /// One line of text, or one JSON object, for each entry
    #[arg(long, env = "GPUJOB_LOG_FORMAT", default_value = "text", value_parser = ["text", "json"], value_name = "FORMAT")]
    log_format: String,
}

impl LogFlags {
    pub fn start_logging(&self) {
        // Libraries' logs are dropped, because they can quote whole responses, Secrets included.
        let filter = Targets::new().with_target("gpujob", self.log_level);
        let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        let layer = if self.log_format == "json" { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
        tracing_subscriber::registry().with(layer).with(filter).init();
    }
}

#[derive(Args)]
#[command(next_help_heading = "Store")]
pub struct StoreFlags {
    /// Holds uploads, results and archived output: s3://BUCKET/PREFIX, or file:///PATH for a folder that the agents mount too
    #[arg(long, env = "GPUJOB_STORE", value_name = "URL")]
    store: Option<String>,
    /// The address of an S3 server other than Amazon's, which the agents must reach too
    #[arg(long, env = "GPUJOB_STORE_ENDPOINT", requires = "store", value_name = "URL")]
    store_endpoint: Option<String>,
    /// The bucket's region [default: $AWS_REGION, else us-east-1]
    #[arg(long, env = "GPUJOB_STORE_REGION", requires = "store", value_name = "REGION")]
    store_region: Option<String>,
    /// Further authorities (PEM) that may sign the S3 server's certificate
    #[arg(long, env = "GPUJOB_STORE_CA_FILE", requires = "store", value_name = "FILE")]
    store_ca_file: Option<PathBuf>,
    /// Without AWS_ACCESS_KEY_ID, get credentials from the cloud: a web identity, or its metadata service
    #[arg(long, env = "GPUJOB_STORE_CLOUD_CREDENTIALS", requires = "store", default_value_t = false, num_args = 0..=1, default_missing_value = "true", action = clap::ArgAction::Set, value_name = "BOOL")]
    store_cloud_credentials: bool,
    /// The most that a namespace keeps in the store, unless it has a GpuQuota with spec.storage
    #[arg(long, env = "GPUJOB_STORE_QUOTA", default_value = "1Ti", value_parser = parse_bytes, value_name = "SIZE")]
    store_quota: u64,
}

pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let mebibytes = Size::from(text).mebibytes().map_err(|problem| problem.to_string())?;
    Ok(mebibytes.saturating_mul(1 << 20))
}

impl StoreFlags {
    pub fn store(&self) -> anyhow::Result<Option<Store>> {
        let Some(url) = &self.store else { return Ok(None) };
        let settings = BucketSettings {
            endpoint: self.store_endpoint.clone(),
            region: self.store_region.clone(),
            ca_file: self.store_ca_file.clone(),
            allows_cloud_credentials: self.store_cloud_credentials,
        };
        let store = Store::new(url, settings).map_err(|problem| anyhow!("--store {problem}"))?;
        Ok(Some(store.with_default_quota(self.store_quota)))
    }

    /// The certificates in `--store-ca-file`, in PEM. The rest of the file is left out, since it may hold a key and
    /// the result is sent to agents.
    pub fn authorities(&self) -> anyhow::Result<Option<String>> {
        let Some(file) = &self.store_ca_file else { return Ok(None) };
        let text = std::fs::read(file).with_context(|| format!("cannot read --store-ca-file {}", file.display()))?;
        let mut authorities = String::new();
        for certificate in X509::stack_from_pem(&text).context("--store-ca-file has a damaged certificate")? {
            authorities += &String::from_utf8(certificate.to_pem()?)?;
        }
        Ok(Some(authorities))
    }
}
