//! Finds a controller and its Mesos master. A user who may read the controller's ConfigMap need not know the address.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};

use super::kubernetes::Kubernetes;
use gpujob_core::model::history::History;
use gpujob_edges::kubernetes::history::HistoryMap;
use gpujob_edges::kubernetes::identity::StoredIdentity;
use gpujob_edges::mesos::directory::Directory;
use gpujob_edges::mesos::discovery::Masters;
use gpujob_edges::mesos::http::{Credentials, Http, HttpError};
use gpujob_edges::mesos::operator::Operator;

/// The README installs the controller in this namespace.
const DEFAULT_CONTROLLER_NAMESPACE: &str = "gpujob";

#[derive(Clone)]
pub struct MesosSettings {
    /// Addresses as `--mesos-master` takes them.
    pub masters: Option<String>,
    pub master_credentials: Credentials,
    pub agent_credentials: Credentials,
    pub ca_file: Option<PathBuf>,
    pub framework_name: String,
}

impl MesosSettings {
    pub fn masters(&self) -> Result<Option<Masters>> {
        let Some(addresses) = &self.masters else { return Ok(None) };
        let use_tls = self.ca_file.is_some();
        let masters = Masters::parse(addresses, use_tls).map_err(|problem| anyhow!("--mesos-master: {problem}"))?;
        Ok(Some(masters))
    }

    pub fn master_http(&self) -> Result<Http, HttpError> {
        Http::new(self.ca_file.as_deref(), self.master_credentials.clone())
    }

    pub fn agent_http(&self) -> Result<Http, HttpError> {
        Http::new(self.ca_file.as_deref(), self.agent_credentials.clone())
    }
}

#[derive(Clone)]
pub struct Installation {
    pub kubernetes: Kubernetes,
    pub mesos: MesosSettings,
    pub controller_namespace: Option<String>,
}

impl Installation {
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { kubernetes: self.kubernetes.in_namespace(namespace), ..self.clone() }
    }

    /// Where the controller may run, in the order to try.
    pub fn candidate_namespaces(&self) -> Vec<&str> {
        if let Some(given) = &self.controller_namespace {
            return vec![given];
        }
        let mut namespaces = vec![DEFAULT_CONTROLLER_NAMESPACE];
        for namespace in [self.kubernetes.namespace.as_str(), &self.kubernetes.context_namespace] {
            if !namespaces.contains(&namespace) {
                namespaces.push(namespace);
            }
        }
        namespaces
    }

    /// Returns the first ConfigMap of a controller that can be read and holds a framework id.
    pub async fn stored_identity(&self) -> Option<StoredIdentity> {
        for namespace in self.candidate_namespaces() {
            let stored =
                StoredIdentity::load(self.kubernetes.client.clone(), namespace, &self.mesos.framework_name).await;
            if let Ok(stored) = stored
                && stored.framework_id().is_some()
            {
                return Some(stored);
            }
        }
        None
    }

    /// Gives an empty history if the controller has not stored one yet.
    pub async fn history(&self) -> Result<History> {
        let name = &self.mesos.framework_name;
        let mut refusal = None;
        for namespace in self.candidate_namespaces() {
            match HistoryMap::new(self.kubernetes.client.clone(), namespace, name).load().await {
                Ok(stored) if stored.version.is_some() => return Ok(*stored.history),
                Ok(_) => {}
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        if let Some(error) = refusal {
            bail!("ConfigMap {name}-history cannot be read: {error}");
        }
        if self.stored_identity().await.is_none() {
            let namespaces = self.candidate_namespaces().join(" or ");
            bail!("there is no ConfigMap {name}-history in namespace {namespaces}; set --controller-namespace");
        }
        Ok(History::default())
    }

    async fn masters(&self) -> Result<Masters> {
        if let Some(given) = self.mesos.masters()? {
            return Ok(given);
        }
        if let Some(stored) = self.stored_identity().await
            && let Some(address) = stored.master()
            && let Ok(masters) = Masters::parse(&address, false)
        {
            return Ok(masters);
        }
        let name = &self.mesos.framework_name;
        let namespaces = self.candidate_namespaces().join(" or ");
        bail!(
            "no ConfigMap {name}-framework that names the Mesos master can be read in namespace {namespaces}; set --mesos-master or --controller-namespace"
        )
    }

    pub async fn operator(&self) -> Result<Operator> {
        let found = Operator::find(&self.masters().await?, self.mesos.master_http()?).await;
        found.map_err(|problem| anyhow!("no Mesos master can be used: {problem}"))
    }

    pub async fn directory(&self) -> Result<Directory> {
        Ok(Directory::new(self.masters().await?, self.mesos.master_http()?))
    }

    /// Assumes that agents use TLS if the master does.
    pub async fn agent_scheme(&self) -> &'static str {
        let has_only_ca_file = self.mesos.ca_file.is_some() && self.mesos.masters.is_none();
        let uses_tls = has_only_ca_file || self.masters().await.is_ok_and(|masters| masters.use_tls());
        if uses_tls { "https" } else { "http" }
    }
}
