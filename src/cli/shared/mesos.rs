//! The flags for reaching Mesos.

use std::path::PathBuf;

use anyhow::anyhow;
use clap::Args;

use super::kubernetes::{Kubernetes, label};
use crate::cluster::identity::StoredIdentity;
use crate::mesos::discovery::Masters;
use crate::mesos::http::{Credentials, Http, HttpError};
use crate::mesos::operator::Operator;

/// Where the README installs it.
const USUAL_NAMESPACE: &str = "gpujob";

// Credentials need --mesos-master, so that they never go where, or as plainly as, a ConfigMap says.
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
    #[arg(long, env = "GPUJOB_FRAMEWORK_NAME", default_value = "gpujob", value_parser = label, value_name = "NAME")]
    pub framework_name: String,
}

impl MesosFlags {
    pub fn masters(&self) -> anyhow::Result<Option<Masters>> {
        let parse = |text| Masters::parse(text, self.mesos_ca_file.is_some());
        self.mesos_master.as_deref().map(parse).transpose().map_err(|problem| anyhow!("--mesos-master: {problem}"))
    }

    pub fn master_http(&self) -> Result<Http, HttpError> {
        let credentials = match self.mesos_username_file.clone().zip(self.mesos_password_file.clone()) {
            Some((username, password)) => Credentials::Basic { username, password },
            None => self.mesos_authorization_file.clone().map(Credentials::Authorization).unwrap_or_default(),
        };
        Http::new(self.mesos_ca_file.as_deref(), credentials)
    }

    pub fn agent_http(&self) -> Result<Http, HttpError> {
        let credentials = self.agent_authorization_file.clone().map(Credentials::Authorization);
        Http::new(self.mesos_ca_file.as_deref(), credentials.unwrap_or_default())
    }
}

/// For the commands of users, who need not know the master's address if they may read what the controller has noted.
#[derive(Args)]
pub struct Installation {
    #[command(flatten)]
    pub flags: MesosFlags,
    /// Where the controller runs; without --mesos-master, its master is used [default: gpujob, else the namespace]
    #[arg(long, env = "GPUJOB_CONTROLLER_NAMESPACE", value_parser = label, value_name = "NAMESPACE")]
    controller_namespace: Option<String>,
}

impl Installation {
    pub fn namespaces<'a>(&'a self, kubernetes: &'a Kubernetes) -> Vec<&'a str> {
        let mut namespaces = self
            .controller_namespace
            .as_deref()
            .map_or(vec![USUAL_NAMESPACE, &kubernetes.namespace], |given| vec![given]);
        namespaces.dedup();
        namespaces
    }

    pub async fn identity(&self, kubernetes: &Kubernetes) -> Option<StoredIdentity> {
        for namespace in self.namespaces(kubernetes) {
            let stored = StoredIdentity::load(kubernetes.client.clone(), namespace, &self.flags.framework_name).await;
            if let Some(stored) = stored.ok().filter(|stored| stored.framework_id().is_some()) {
                return Some(stored);
            }
        }
        None
    }

    async fn masters(&self, kubernetes: &Kubernetes) -> anyhow::Result<Masters> {
        if let Some(given) = self.flags.masters()? {
            return Ok(given);
        }
        let noted = self.identity(kubernetes).await.and_then(|stored| Masters::parse(&stored.master()?, false).ok());
        noted.ok_or_else(|| {
            let (name, namespaces) = (&self.flags.framework_name, self.namespaces(kubernetes).join(" or "));
            anyhow!("no ConfigMap {name}-framework that names the Mesos master can be read in namespace {namespaces}; set --mesos-master or --controller-namespace")
        })
    }

    pub async fn operator(&self, kubernetes: &Kubernetes) -> anyhow::Result<Operator> {
        let found = Operator::find(&self.masters(kubernetes).await?, self.flags.master_http()?).await;
        found.map_err(|problem| anyhow!("no Mesos master can be used: {problem}"))
    }

    /// Agents are taken to use TLS if the master does.
    pub async fn agent_scheme(&self, kubernetes: &Kubernetes) -> &'static str {
        let has_only_authority = self.flags.mesos_ca_file.is_some() && self.flags.mesos_master.is_none();
        let uses_tls = has_only_authority || self.masters(kubernetes).await.is_ok_and(|masters| masters.use_tls());
        if uses_tls { "https" } else { "http" }
    }
}
