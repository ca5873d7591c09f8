//! The product itself.

use std::path::Path;
use std::process::Command;

use crate::process::NO_PUBLIC_AUTHORITIES;
use crate::{Daemon, Workdir, built, free_port, run};

pub struct Controller {
    pub daemon: Daemon,
    pub probe_port: u16,
}

/// The copy is in the test's folder, because a task's user may not be able to reach the build folder.
fn with_installed_executor(dir: &Workdir) -> Command {
    let mut controller = Command::new(built("gpujob"));
    if std::env::var_os("GPUJOB_TESTBED_FETCH").is_some() {
        return controller;
    }
    let executor = dir.path.join("gpujob-executor");
    if !executor.exists() {
        run(Command::new(built("gpujob")).args(["executor", "--write"]).arg(&executor), "").unwrap();
    }
    controller.env("GPUJOB_EXECUTOR_PATH", executor);
    controller
}

impl Controller {
    /// The lease is short, so that a killed controller is soon replaced. All namespaces are trusted, since most tests run
    /// them as one Unix user. `flags` can override both.
    ///
    /// Agents run an installed executor, which is cheaper than fetching it, unless `GPUJOB_TESTBED_FETCH` is set.
    pub fn start(dir: &Workdir, kubeconfig: &str, master: &str, flags: &[&str]) -> Self {
        let mut command = with_installed_executor(dir);
        command.env("GPUJOB_TRUSTED_NAMESPACES", "*");
        Self::start_command(command, dir, kubeconfig, master, flags)
    }

    /// The same, but agents fetch the executor, as they do by default.
    pub fn start_fetching(dir: &Workdir, kubeconfig: &str, master: &str, flags: &[&str]) -> Self {
        Self::start_program(&built("gpujob"), dir, kubeconfig, master, flags)
    }

    /// As `start_fetching`, for another build of the product, such as an earlier release.
    pub fn start_program(program: &Path, dir: &Workdir, kubeconfig: &str, master: &str, flags: &[&str]) -> Self {
        let mut command = Command::new(program);
        command.env("GPUJOB_TRUSTED_NAMESPACES", "*");
        Self::start_command(command, dir, kubeconfig, master, flags)
    }

    /// As the product does by default, this one trusts no namespace with another's Unix user.
    pub fn start_without_trust(dir: &Workdir, kubeconfig: &str, master: &str, flags: &[&str]) -> Self {
        Self::start_command(with_installed_executor(dir), dir, kubeconfig, master, flags)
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
