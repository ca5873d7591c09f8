//! The product itself.

use std::path::Path;
use std::process::Command;

use crate::process::NO_PUBLIC_AUTHORITIES;
use crate::{Daemon, Workdir, built, free_port};

pub struct Controller {
    pub daemon: Daemon,
    pub probe_port: u16,
}

impl Controller {
    /// The lease is short, so that a killed controller is soon replaced. All namespaces are trusted, since most tests run
    /// them as one Unix user. `flags` can override both.
    pub fn start(dir: &Workdir, kubeconfig: &str, master: &str, flags: &[&str]) -> Self {
        Self::start_program(&built("gpujob"), dir, kubeconfig, master, flags)
    }

    /// The same for another build of the product, such as an earlier release.
    pub fn start_program(program: &Path, dir: &Workdir, kubeconfig: &str, master: &str, flags: &[&str]) -> Self {
        let mut command = Command::new(program);
        command.env("GPUJOB_TRUSTED_NAMESPACES", "*");
        Self::start_command(command, dir, kubeconfig, master, flags)
    }

    /// As the product does by default, this one trusts no namespace with another's Unix user.
    pub fn start_without_trust(dir: &Workdir, kubeconfig: &str, master: &str, flags: &[&str]) -> Self {
        Self::start_command(Command::new(built("gpujob")), dir, kubeconfig, master, flags)
    }

    fn start_command(mut command: Command, dir: &Workdir, kubeconfig: &str, master: &str, flags: &[&str]) -> Self {
        let probe_port = free_port();
        command.args(["controller", "--mesos-master", master]).args(flags).envs([
            ("KUBECONFIG", kubeconfig),
            ("GPUJOB_METRICS_ADDRESS", &format!("127.0.0.1:{probe_port}")),
            ("GPUJOB_LEASE_DURATION_SECONDS", "6"),
            ("GPUJOB_LOG_LEVEL", "debug"),
            NO_PUBLIC_AUTHORITIES,
        ]);
        command.envs(crate::s3::KEYS);
        Self { daemon: dir.daemon(&format!("controller-{probe_port}"), command), probe_port }
    }

    pub fn leads(&mut self) -> bool {
        let log = self.daemon.log();
        self.daemon.is_running() && log.rfind(": leading") > log.rfind(": standing by")
    }

    pub fn get(&self, path: &str) -> String {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let url = format!("http://127.0.0.1:{}{path}", self.probe_port);
        crate::eventually(path, || agent.get(&url).call()?.into_body().read_to_string())
    }

    pub fn subscriptions(&self) -> usize {
        self.daemon.log().matches("subscribed to Mesos").count()
    }
}
