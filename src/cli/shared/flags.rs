//! The flags and value parsers that several commands share. Each group of flags opens one kind of connection.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;

use super::events;
use gpujob_client::connect::{Gateway, Installation, KubeSettings, Kubernetes, MesosSettings};
use gpujob_core::api::quantity::Size;
use gpujob_core::model::ids::{is_dns_label, is_subdomain};
use gpujob_core::plan::paths::HostPath;
use gpujob_core::plan::policy::{Policy, Scoped, UserName};
use gpujob_edges::mesos::http::Credentials;

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubeFlags {
    /// The namespace [default: the context's]
    #[arg(short, long, global = true, value_parser = parse_dns_label)]
    pub namespace: Option<String>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// [default: $KUBECONFIG, else ~/.kube/config, else the pod's account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<OsString>,
}

pub fn parse_dns_label(text: &str) -> Result<String, &'static str> {
    if !is_dns_label(text) {
        return Err("use 1 to 63 lower-case letters, digits and dashes");
    }
    Ok(text.into())
}

/// Also accepts a name with its kind in front, as `kubectl get -o name` prints it.
pub fn parse_job_name(text: &str) -> Result<String, &'static str> {
    let kinds = ["gpujob.gpujob.dev/", "gpujobs/", "gpujob/", "gj/"];
    let name = kinds.iter().find_map(|kind| text.strip_prefix(kind)).unwrap_or(text);
    if !is_subdomain(name) {
        return Err("a job's name has lower-case letters, digits, dashes and dots");
    }
    Ok(name.into())
}

pub fn parse_size(text: &str) -> Result<Size, String> {
    let size = Size::from(text);
    size.mebibytes().map(|_| size).map_err(|problem| problem.to_string())
}

impl KubeFlags {
    pub async fn connect(&self) -> Result<Kubernetes> {
        let settings = KubeSettings {
            kubeconfig: self.kubeconfig.as_deref().filter(|file| !file.is_empty()).map(Path::new),
            context: self.context.as_deref().filter(|name| !name.is_empty()),
            namespace: self.namespace.as_deref(),
        };
        Kubernetes::connect(settings, events::on_stderr()).await
    }
}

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
    framework_name: String,
}

impl MesosFlags {
    pub fn settings(self) -> MesosSettings {
        let from_file = |file: Option<PathBuf>| file.map_or(Credentials::None, Credentials::Authorization);
        MesosSettings {
            masters: self.mesos_master,
            master_credentials: match (self.mesos_username_file, self.mesos_password_file) {
                (Some(username), Some(password)) => Credentials::Basic { username, password },
                _ => from_file(self.mesos_authorization_file),
            },
            agent_credentials: from_file(self.agent_authorization_file),
            ca_file: self.mesos_ca_file,
            framework_name: self.framework_name,
        }
    }
}

#[derive(Args)]
pub struct InstallationFlags {
    #[command(flatten)]
    mesos: MesosFlags,
    /// Where the controller runs; without --mesos-master, its master is used [default: gpujob, else that of -n, else the context's]
    #[arg(long, env = "GPUJOB_CONTROLLER_NAMESPACE", value_parser = parse_dns_label, value_name = "NAMESPACE")]
    controller_namespace: Option<String>,
}

impl InstallationFlags {
    pub async fn connect(self, kube: &KubeFlags) -> Result<Installation> {
        let (mesos, controller_namespace) = (self.mesos.settings(), self.controller_namespace);
        Ok(Installation { kubernetes: kube.connect().await?, mesos, controller_namespace })
    }
}

#[derive(Args)]
pub struct GatewayFlags {
    /// Reach the agents from here, even if the cluster has a gpujob server
    #[arg(long, env = "GPUJOB_DIRECT")]
    pub direct: bool,
    #[command(flatten)]
    pub installation: InstallationFlags,
}

impl GatewayFlags {
    pub async fn connect(self, kube: &KubeFlags) -> Result<Gateway> {
        Gateway::connect(&self.installation.connect(kube).await?, self.direct).await
    }
}

// `validate` takes these flags just as `controller` does.
#[derive(Args)]
pub struct PolicyFlags {
    /// The Unix user that steps run as; {namespace} stands for the job's (repeatable) [default: nobody]
    #[arg(long, env = "GPUJOB_TASK_USER", value_delimiter = ',', value_name = "[NAMESPACE=]USER")]
    task_user: Vec<Scoped<UserName>>,
    /// A user that runAsUser may name (repeatable)
    #[arg(long, env = "GPUJOB_ALLOW_USER", value_delimiter = ',', value_name = "[NAMESPACE=]USER")]
    allow_user: Vec<Scoped<UserName>>,
    /// A folder of the agents that volumes, sharedPath and fetch may name, with all below it (repeatable)
    #[arg(long, env = "GPUJOB_ALLOW_HOST_PATH", value_delimiter = ',', value_name = "[NAMESPACE=]PATH")]
    allow_host_path: Vec<Scoped<HostPath>>,
}

impl From<PolicyFlags> for Policy {
    fn from(flags: PolicyFlags) -> Self {
        Self {
            task_users: flags.task_user,
            allowed_users: flags.allow_user,
            allowed_host_paths: flags.allow_host_path,
            ..Self::default()
        }
    }
}
