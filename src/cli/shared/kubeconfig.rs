//! Finds and merges kubeconfig files by kubectl's rules, which are more lenient than kube's.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use kube::config::Kubeconfig;

/// `None` if nothing names a kubeconfig and there is none in the usual place.
pub fn load(flag: Option<&Path>) -> anyhow::Result<Option<Kubeconfig>> {
    let files = files(flag)?;
    if files.is_empty() {
        return Ok(None);
    }
    let mut merged = Kubeconfig::default();
    for file in files {
        let config = Kubeconfig::read_from(&file).with_context(|| format!("cannot use {}", file.display()))?;
        merged = merged.merge(without_blanks(config))?;
    }
    Ok(Some(merged))
}

fn files(flag: Option<&Path>) -> anyhow::Result<Vec<PathBuf>> {
    if let Some(file) = flag.filter(|file| !file.as_os_str().is_empty()) {
        return Ok(vec![file.into()]);
    }
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    if listed.is_empty() {
        let usual = std::env::home_dir().map(|home| home.join(".kube/config"));
        return Ok(Vec::from_iter(usual.filter(|file| file.exists())));
    }
    let files: Vec<PathBuf> = std::env::split_paths(&listed).filter(|file| file.exists()).collect();
    // A mistyped path must not lead to the cluster that this happens to run in.
    ensure!(!files.is_empty(), "KUBECONFIG is {}, and no such file exists", listed.display());
    Ok(files)
}

/// kubectl writes an empty string for what is not set, and reads it so.
fn without_blanks(mut config: Kubeconfig) -> Kubeconfig {
    config.current_context.take_if(|name| name.is_empty());
    config.kind = None;
    config.api_version = None;
    for context in config.contexts.iter_mut().filter_map(|named| named.context.as_mut()) {
        context.namespace.take_if(|name| name.is_empty());
    }
    for cluster in config.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        for field in [&mut cluster.certificate_authority_data, &mut cluster.proxy_url, &mut cluster.tls_server_name] {
            field.take_if(|value| value.is_empty());
        }
    }
    config
}
