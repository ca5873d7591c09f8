//! Runs the commands of `docs/mesos.md` as they are written, with their paths moved into a test's folder. Needs root.

use std::process::Command;

use crate::mesos::launcher_folder;
use crate::nvidia::Gpus;
use crate::{Agent, Kube, Master, Testbed, Workdir, built, run};

const PAGE: &str = include_str!("../../../docs/mesos.md");
const ACLS: &str = include_str!("../../../examples/mesos/acls.json");

const EXECUTOR_PATH: &str = "/usr/local/bin/gpujob-executor";

/// Each stands in for a daemon, and prints the variables that mean the same as its flags.
const DAEMONS: &str = r#"
daemon() {
  env -0 | grep -z ^LIBPROCESS_
  for flag; do
    [[ $flag == *=* ]] || flag+="=true"
    name=${flag%%=*}
    name=${name#--}
    printf 'MESOS_%s=%s\0' "${name^^}" "${flag#*=}"
  done
}
mesos-master() { daemon "$@"; }
mesos-agent() { daemon "$@"; }
"#;

/// Returns the first block of commands after the text `introduction`.
fn block_after(introduction: &str) -> &'static str {
    let (_, rest) = PAGE.split_once(introduction).unwrap_or_else(|| panic!("the page lacks {introduction:?}"));
    rest.split("```").nth(1).unwrap().strip_prefix("sh").unwrap()
}

/// Returns the settings of the daemon that the commands start.
fn run_commands(dir: &Workdir, commands: &str) -> Vec<(String, String)> {
    let root = dir.path.display();
    std::fs::create_dir_all(dir.path.join("usr/local/bin")).unwrap();
    let commands = commands
        .replace("gpujob executor", &format!("'{}' executor", built("gpujob").display()))
        .replace(EXECUTOR_PATH, &format!("{root}{EXECUTOR_PATH}"))
        .replace("/etc/mesos", &format!("{root}/etc/mesos"))
        .replace("/var/lib/mesos", &format!("{root}/var/lib/mesos"))
        .replace("/usr/libexec/mesos", &launcher_folder(dir).display().to_string());
    let printed = run(Command::new("bash").args(["-ec", &format!("{DAEMONS}{commands}")]), "").unwrap();
    let settings = printed.split_terminator('\0').map(|setting| setting.split_once('=').unwrap());
    // The testbed's master leads alone, and its agents are told that master's address.
    let kept = settings.filter(|(name, _)| !["MESOS_ZK", "MESOS_QUORUM", "MESOS_MASTER"].contains(name));
    kept.map(|(name, value)| (name.into(), value.into())).collect()
}

fn borrowed(settings: &[(String, String)]) -> Vec<(&str, &str)> {
    settings.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect()
}

impl Testbed {
    /// A cluster with the page's master, which lets tasks run as these users. The master wants credentials, so the
    /// methods of `Master` that call it cannot be used.
    pub fn start_as_documented(task_users: &[&str]) -> Self {
        let dir = Workdir::default();
        let kube = Kube::lease(&dir);
        dir.write("etc/mesos/acls.json", ACLS.replace(r#"["nobody"]"#, &format!("{task_users:?}")));
        let settings = run_commands(&dir, &[block_after("### Passwords"), block_after("### The master")].concat());
        let master = Master::start(&dir, &borrowed(&settings));
        Self { agents: Vec::new(), master, dir, kube }
    }

    /// The settings of the agent whose line follows the text `introduction` on the page.
    pub fn documented_agent_settings(&self, introduction: &str) -> Vec<(String, String)> {
        run_commands(&self.dir, &[block_after("### Every agent"), block_after(introduction)].concat())
    }

    /// Returns before the agent has registered. A cluster can have only one, since the page names its folders.
    pub fn add_documented_agent(&mut self, resources: &str, settings: &[(String, String)]) {
        self.agents.push(Agent::start_isolating(&self.dir, &self.master.address(), resources, &borrowed(settings)));
    }

    /// The same, on a machine with pretend NVIDIA GPUs.
    pub fn add_documented_nvidia_agent(&mut self, gpu_count: usize, settings: &[(String, String)]) -> Gpus {
        self.start_fenced_agent(gpu_count, &borrowed(settings))
    }

    /// The file of this name that the page's commands have made.
    pub fn documented_secret(&self, name: &str) -> String {
        format!("{}/etc/mesos/private/{name}", self.dir.path.display())
    }

    /// The controller's flag for the executor that the page's commands have installed.
    pub fn documented_executor(&self) -> String {
        format!("--executor-path={}{EXECUTOR_PATH}", self.dir.path.display())
    }

    /// The flags with which a program of ours reaches the page's master and agents.
    pub fn documented_credentials(&self) -> [String; 2] {
        [
            format!("--mesos-authorization-file={}", self.documented_secret("master-authorization")),
            format!("--agent-authorization-file={}", self.documented_secret("agent-authorization")),
        ]
    }
}
