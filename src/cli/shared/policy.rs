//! The flags that say what a manifest may ask for, which `validate` takes just as `controller` does.

use clap::Args;

use gpujob_core::plan::paths::HostPath;
use gpujob_core::plan::policy::{Policy, Scoped, UserName};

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
