//! Finds and merges kubeconfig files by kubectl's rules, which are more lenient than the kube crate's.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use kube::config::Kubeconfig;

/// Returns `None` if neither the flag nor `KUBECONFIG` names a file, and `~/.kube/config` does not exist.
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
    if let Some(file) = flag
        && !file.as_os_str().is_empty()
    {
        return Ok(vec![file.into()]);
    }
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    if listed.is_empty() {
        return match std::env::home_dir().map(|home| home.join(".kube/config")) {
            Some(default) if default.exists() => Ok(vec![default]),
            _ => Ok(Vec::new()),
        };
    }
    let files: Vec<PathBuf> = std::env::split_paths(&listed).filter(|file| file.exists()).collect();
    // Fail, or a mistyped path in a pod would fall back to that pod's cluster.
    ensure!(!files.is_empty(), "KUBECONFIG is {}, and no such file exists", listed.display());
    Ok(files)
}

/// kubectl writes an empty string for a field that is not set, and reads it back as not set.
fn without_blanks(mut config: Kubeconfig) -> Kubeconfig {
    unset_if_empty(&mut config.current_context);
    config.kind = None;
    config.api_version = None;
    for context in config.contexts.iter_mut().filter_map(|named| named.context.as_mut()) {
        unset_if_empty(&mut context.namespace);
    }
    for cluster in config.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        unset_if_empty(&mut cluster.certificate_authority_data);
        unset_if_empty(&mut cluster.proxy_url);
        unset_if_empty(&mut cluster.tls_server_name);
    }
    config
}

fn unset_if_empty(field: &mut Option<String>) {
    if field.as_deref() == Some("") {
        *field = None;
    }
}
