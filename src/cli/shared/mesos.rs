//! The flags for reaching Mesos.

use std::path::PathBuf;

use anyhow::{anyhow, bail};
use clap::Args;

use super::kubernetes::{Kubernetes, parse_dns_label};
use gpujob_core::model::history::History;
use gpujob_edges::kubernetes::history::HistoryMap;
use gpujob_edges::kubernetes::identity::StoredIdentity;
use gpujob_edges::mesos::directory::Directory;
use gpujob_edges::mesos::discovery::Masters;
use gpujob_edges::mesos::http::{Credentials, Http, HttpError};
use gpujob_edges::mesos::operator::Operator;

/// The README installs the controller in this namespace.
const DEFAULT_CONTROLLER_NAMESPACE: &str = "gpujob";

// Credentials require --mesos-master, so that a ConfigMap never decides where they are sent, or whether TLS is used.
#[derive(Args)]
#[command(next_help_heading = "Mesos")]
pub struct MesosFlags {
    /// The masters: host:port or URLs, separated by commas, or zk://host:port,.../path
    #[arg(long, env = "GPUJOB_MESOS_MASTER", hide_env_values = true, value_name = "ADDRESSES")]
    mesos_master: Option<String>,
    /// The user name for Basic authentication to the masters
    #[arg(long, env = "GPUJOB_MESOS_USERNAME_FILE", requires_all = ["mesos_password_file", "mesos_master"], value_name = "FILE")]
    mesos_username_file: Option<PathBuf>,
    /// Its password
    #[arg(long, env = "GPUJOB_MESOS_PASSWORD_FILE", requires = "mesos_username_file", value_name = "FILE")]
    mesos_password_file: Option<PathBuf>,
    /// Instead: the whole value of the Authorization header
    #[arg(
        long,
        env = "GPUJOB_MESOS_AUTHORIZATION_FILE",
        conflicts_with = "mesos_username_file",
        requires = "mesos_master",
        value_name = "FILE"
    )]
    mesos_authorization_file: Option<PathBuf>,
    /// The Authorization header for agents, which never get the masters' credentials
    #[arg(long, env = "GPUJOB_AGENT_AUTHORIZATION_FILE", requires = "mesos_master", value_name = "FILE")]
    agent_authorization_file: Option<PathBuf>,
    /// The authorities (PEM) that sign masters' and agents' certificates. Makes host:port and zk:// use TLS
    #[arg(long, env = "GPUJOB_MESOS_CA_FILE", value_name = "FILE")]
    mesos_ca_file: Option<PathBuf>,
    /// Names the Mesos framework, the Lease and the ConfigMap NAME-framework
    #[arg(long, env = "GPUJOB_FRAMEWORK_NAME", default_value = "gpujob", value_parser = parse_dns_label, value_name = "NAME")]
    pub framework_name: String,
}

impl MesosFlags {
    pub fn masters(&self) -> anyhow::Result<Option<Masters>> {
        let Some(addresses) = &self.mesos_master else { return Ok(None) };
        let use_tls = self.mesos_ca_file.is_some();
        let masters = Masters::parse(addresses, use_tls).map_err(|problem| anyhow!("--mesos-master: {problem}"))?;
        Ok(Some(masters))
    }

    pub fn master_http(&self) -> Result<Http, HttpError> {
        let credentials = match (&self.mesos_username_file, &self.mesos_password_file) {
            (Some(username), Some(password)) => {
                Credentials::Basic { username: username.clone(), password: password.clone() }
            }
            _ => self.mesos_authorization_file.clone().map_or(Credentials::None, Credentials::Authorization),
        };
        Http::new(self.mesos_ca_file.as_deref(), credentials)
    }

    pub fn agent_http(&self) -> Result<Http, HttpError> {
        Http::new(self.mesos_ca_file.as_deref(), self.agent_credentials())
    }

    pub fn agent_credentials(&self) -> Credentials {
        self.agent_authorization_file.clone().map_or(Credentials::None, Credentials::Authorization)
    }
}

// These flags say how users' commands find a controller and its master. A user who may read the controller's ConfigMap
// need not know the master's address.
#[derive(Args)]
pub struct Installation {
    #[command(flatten)]
    pub mesos: MesosFlags,
    /// Where the controller runs; without --mesos-master, its master is used [default: gpujob, else that of -n, else the context's]
    #[arg(long, env = "GPUJOB_CONTROLLER_NAMESPACE", value_parser = parse_dns_label, value_name = "NAMESPACE")]
    controller_namespace: Option<String>,
}

impl Installation {
    /// Returns the namespaces in which the controller may run, in the order in which to try them.
    pub fn candidate_namespaces<'a>(&'a self, kubernetes: &'a Kubernetes) -> Vec<&'a str> {
        if let Some(given) = &self.controller_namespace {
            return vec![given];
        }
        let mut namespaces = vec![DEFAULT_CONTROLLER_NAMESPACE];
        for namespace in [kubernetes.namespace.as_str(), &kubernetes.context_namespace] {
            if !namespaces.contains(&namespace) {
                namespaces.push(namespace);
            }
        }
        namespaces
    }

    /// Returns the first ConfigMap of a controller that can be read and holds a framework id.
    pub async fn stored_identity(&self, kubernetes: &Kubernetes) -> Option<StoredIdentity> {
        for namespace in self.candidate_namespaces(kubernetes) {
            let stored = StoredIdentity::load(kubernetes.client.clone(), namespace, &self.mesos.framework_name).await;
            if let Ok(stored) = stored
                && stored.framework_id().is_some()
            {
                return Some(stored);
            }
        }
        None
    }

    /// Gives an empty history if the controller has not stored one yet.
    pub async fn history(&self, kubernetes: &Kubernetes) -> anyhow::Result<History> {
        let name = &self.mesos.framework_name;
        let mut refusal = None;
        for namespace in self.candidate_namespaces(kubernetes) {
            match HistoryMap::new(kubernetes.client.clone(), namespace, name).load().await {
                Ok(stored) if stored.version.is_some() => return Ok(*stored.history),
                Ok(_) => {}
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        if let Some(error) = refusal {
            bail!("ConfigMap {name}-history cannot be read: {error}");
        }
        if self.stored_identity(kubernetes).await.is_none() {
            let namespaces = self.candidate_namespaces(kubernetes).join(" or ");
            bail!("there is no ConfigMap {name}-history in namespace {namespaces}; set --controller-namespace");
        }
        Ok(History::default())
    }

    async fn masters(&self, kubernetes: &Kubernetes) -> anyhow::Result<Masters> {
        if let Some(given) = self.mesos.masters()? {
            return Ok(given);
        }
        if let Some(stored) = self.stored_identity(kubernetes).await
            && let Some(address) = stored.master()
            && let Ok(masters) = Masters::parse(&address, false)
        {
            return Ok(masters);
        }
        let name = &self.mesos.framework_name;
        let namespaces = self.candidate_namespaces(kubernetes).join(" or ");
        bail!(
            "no ConfigMap {name}-framework that names the Mesos master can be read in namespace {namespaces}; set --mesos-master or --controller-namespace"
        )
    }

    pub async fn operator(&self, kubernetes: &Kubernetes) -> anyhow::Result<Operator> {
        let found = Operator::find(&self.masters(kubernetes).await?, self.mesos.master_http()?).await;
        found.map_err(|problem| anyhow!("no Mesos master can be used: {problem}"))
    }

    pub async fn directory(&self, kubernetes: &Kubernetes) -> anyhow::Result<Directory> {
        Ok(Directory::new(self.masters(kubernetes).await?, self.mesos.master_http()?))
    }

    /// Agents are taken to use TLS if the master does.
    pub async fn agent_scheme(&self, kubernetes: &Kubernetes) -> &'static str {
        let has_only_ca_file = self.mesos.mesos_ca_file.is_some() && self.mesos.mesos_master.is_none();
        let uses_tls = has_only_ca_file || self.masters(kubernetes).await.is_ok_and(|masters| masters.use_tls());
        if uses_tls { "https" } else { "http" }
    }
}
