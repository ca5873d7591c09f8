//! Mesos masters and agents, and the ZooKeeper that elects a master. Flags are given as `("NAME", "value")` variables.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::install::support;
use crate::process::kill_all_under;
use crate::{Daemon, Workdir, built, eventually, free_port, tool};

const ZOOKEEPER_JAR: &str = "/usr/share/java/zookeeper.jar";

fn node(mut command: Command, role: &str, port: u16) -> Command {
    command.arg(role).env("LIBPROCESS_IP", "127.0.0.1").env("LIBPROCESS_PORT", port.to_string());
    command.env("MESOS_HOSTNAME", "127.0.0.1").env("MESOS_ZK_SESSION_TIMEOUT", "4secs");
    command
}

pub struct Master {
    pub port: u16,
    pub daemon: Daemon,
}

impl Master {
    pub fn start(dir: &Workdir, flags: &[(&str, &str)]) -> Self {
        let port = free_port();
        let mut command = node(Command::new(tool("mesos-node")), "master", port);
        command.env("MESOS_WORK_DIR", dir.path.join(format!("master-{port}"))).envs(flags.iter().copied());
        let daemon = dir.daemon(&format!("master-{port}"), command);
        eventually("the master to listen", || TcpStream::connect(("127.0.0.1", port)));
        Self { port, daemon }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// A call of the operator API. A master that does not lead gives an error.
    pub fn try_call(&self, call: &Value) -> Result<Value, String> {
        Self::call_at(self.port, call)
    }

    fn call_at(port: u16, call: &Value) -> Result<Value, String> {
        let config =
            ureq::Agent::config_builder().max_redirects(0).proxy(None).timeout_global(Some(Duration::from_secs(10)));
        let request = config.build().new_agent().post(format!("http://127.0.0.1:{port}/api/v1"));
        let mut response =
            request.content_type("application/json").send(call.to_string()).map_err(|error| error.to_string())?;
        let body = response.body_mut().read_to_string().map_err(|error| error.to_string())?;
        if response.status().is_success() {
            Ok(serde_json::from_str(&body).unwrap_or_default())
        } else {
            Err(response.status().to_string())
        }
    }

    #[track_caller]
    pub fn call(&self, call: &Value) -> Value {
        eventually("the master to answer", || self.try_call(call))
    }

    fn list(&self, what: &str, field: &str) -> Vec<Value> {
        let reply = self.call(&json!({"type": format!("GET_{}", what.to_uppercase())}));
        reply[format!("get_{what}")][field].as_array().cloned().unwrap_or_default()
    }

    pub fn leads(&self) -> bool {
        Self::leads_at(self.port)
    }

    pub(crate) fn leads_at(port: u16) -> bool {
        Self::call_at(port, &json!({"type": "GET_ROLES"})).is_ok()
    }

    pub fn agents(&self) -> Vec<Value> {
        self.list("agents", "agents")
    }

    pub fn await_agents(&self, count: usize) {
        crate::until("the agents to register", || {
            self.agents().iter().filter(|agent| agent["active"] == true).count() == count
        });
    }

    pub fn frameworks(&self) -> Vec<Value> {
        self.list("frameworks", "frameworks")
    }

    /// Those that run, or whose result has not been acknowledged.
    pub fn tasks(&self) -> Vec<Value> {
        [self.list("tasks", "tasks"), self.list("tasks", "unreachable_tasks")].concat()
    }

    pub fn completed_tasks(&self) -> Vec<Value> {
        self.list("tasks", "completed_tasks")
    }

    /// The entries of a list such as `allocated_resources`, over all agents.
    pub fn resources(&self, list: &str) -> Vec<Value> {
        self.agents().iter().flat_map(|agent| agent[list].as_array().cloned().unwrap_or_default()).collect()
    }

    pub fn gpus_held(&self) -> f64 {
        let held = self.resources("allocated_resources");
        held.iter()
            .filter(|resource| resource["name"] == "gpus")
            .filter_map(|gpus| gpus["scalar"]["value"].as_f64())
            .sum()
    }

    /// Dynamic reservations and volumes.
    pub fn holdings(&self) -> Vec<Value> {
        let is_held = |resource: &Value| {
            resource["reservations"][0]["type"] == "DYNAMIC" || resource["disk"]["persistence"].is_object()
        };
        self.resources("total_resources").into_iter().filter(is_held).collect()
    }

    pub fn metric(&self, name: &str) -> f64 {
        Self::metric_at(self.port, name)
    }

    /// The sum of the metrics whose names end so.
    pub fn metric_at(port: u16, name: &str) -> f64 {
        let reply = eventually("metrics", || Self::call_at(port, &json!({"type": "GET_METRICS", "get_metrics": {}})));
        let all = reply["get_metrics"]["metrics"].as_array().unwrap();
        all.iter()
            .filter(|metric| metric["name"].as_str().unwrap().ends_with(name))
            .map(|m| m["value"].as_f64().unwrap())
            .sum()
    }
}

pub struct Agent {
    pub port: u16,
    pub daemon: Daemon,
    pub folder: PathBuf,
    /// Keeps the agent's mount namespace while the agent restarts.
    _machine: Option<Daemon>,
}

impl Agent {
    /// Runs tasks as the current user, with no isolation. `master` is an address or a `zk://` URL.
    pub fn start(dir: &Workdir, master: &str, resources: &str, flags: &[(&str, &str)]) -> Self {
        Self::launch(dir, Command::new(tool("mesos-node")), master, resources, flags)
    }

    /// Switches users, mounts volumes, and runs the images in the folder `registry`. Needs root.
    pub fn start_isolating(dir: &Workdir, master: &str, resources: &str, flags: &[(&str, &str)]) -> Self {
        let mut command = Command::new("unshare");
        command.arg("--mount").arg(tool("mesos-node"));
        Self::launch_isolating(dir, command, master, resources, flags)
    }

    /// An isolating agent in the mount namespace of `machine`.
    pub(crate) fn start_on(
        machine: Daemon,
        dir: &Workdir,
        master: &str,
        resources: &str,
        flags: &[(&str, &str)],
    ) -> Self {
        let mut command = Command::new("nsenter");
        command.arg(format!("--mount=/proc/{}/ns/mnt", machine.pid())).arg(tool("mesos-node"));
        Self { _machine: Some(machine), ..Self::launch_isolating(dir, command, master, resources, flags) }
    }

    fn launch_isolating(
        dir: &Workdir,
        command: Command,
        master: &str,
        resources: &str,
        flags: &[(&str, &str)],
    ) -> Self {
        let name = format!("{}-{:x}", dir.path.file_name().unwrap().display(), fastrand::u32(..));
        let (registry, store) = (dir.open_folder("registry"), dir.open_folder(&name));
        let isolating = [
            ("MESOS_LAUNCHER", "linux"),
            ("MESOS_SWITCH_USER", "true"),
            ("MESOS_CGROUPS_ROOT", &name),
            ("MESOS_ISOLATION", "filesystem/linux,docker/runtime,namespaces/ipc"),
            ("MESOS_IMAGE_PROVIDERS", "docker"),
            ("MESOS_IMAGE_PROVISIONER_BACKEND", "copy"),
            ("MESOS_DOCKER_STORE_DIR", &store),
            ("MESOS_DOCKER_REGISTRY", &registry),
        ];
        Self::launch(dir, command, master, resources, &[&isolating, flags].concat())
    }

    fn launch(dir: &Workdir, command: Command, master: &str, resources: &str, flags: &[(&str, &str)]) -> Self {
        let port = free_port();
        let folder = dir.path.join(format!("agent-{port}"));
        let mut command = node(command, "agent", port);
        command.envs([
            ("MESOS_MASTER", master),
            ("MESOS_RESOURCES", resources),
            ("MESOS_LAUNCHER", "posix"),
            ("MESOS_SWITCH_USER", "false"),
            ("MESOS_SYSTEMD_ENABLE_SUPPORT", "false"),
            ("MESOS_HTTP_COMMAND_EXECUTOR", "true"),
            ("MESOS_REGISTRATION_BACKOFF_FACTOR", "10ms"),
            // Otherwise sandboxes vanish at once on a machine whose disk is nearly full.
            ("MESOS_DISK_WATCH_INTERVAL", "1days"),
        ]);
        command.envs(
            [("MESOS_WORK_DIR", "work"), ("MESOS_RUNTIME_DIR", "run"), ("MESOS_FETCHER_CACHE_DIR", "fetch")]
                .map(|(k, v)| (k, folder.join(v))),
        );
        command.env("MESOS_LAUNCHER_DIR", launcher_folder(dir)).envs(flags.iter().copied());
        Self { port, daemon: dir.daemon(&format!("agent-{port}"), command), folder, _machine: None }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Ends the agent and all its tasks at once.
    pub fn power_off(&mut self) {
        self.daemon.kill();
        kill_all_under(&self.folder);
    }
}

/// The folder with Mesos's own `mesos-executor` and `mesos-fetcher`, if they are to replace the stand-ins.
pub fn real_programs() -> Option<PathBuf> {
    std::env::var_os("GPUJOB_TESTBED_MESOS").filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

/// Copies, because a task's user may not be able to reach the build folder.
pub(crate) fn launcher_folder(dir: &Workdir) -> PathBuf {
    let folder = dir.path.join("launcher");
    if fs::create_dir(&folder).is_ok() {
        // By another process: a file that this one has open for writing would leak into concurrent forks, and be busy.
        let program = |name| real_programs().map_or_else(|| built(name), |folder| folder.join(name));
        let mut sources = vec![program("mesos-executor"), program("mesos-fetcher"), support("mesos-containerizer")];
        // The stand-in executor makes its TCP checks itself.
        sources.extend(real_programs().map(|folder| folder.join("mesos-tcp-connect")));
        crate::run(Command::new("install").arg("-m755").args(sources).arg(&folder), "").unwrap();
        for name in ["mesos-node", "mesos-io-switchboard"] {
            std::os::unix::fs::symlink(tool("mesos-node"), folder.join(name)).unwrap();
        }
    }
    folder
}

pub struct ZooKeeper {
    pub url: String,
    _daemon: Daemon,
}

impl ZooKeeper {
    pub fn is_installed() -> bool {
        crate::has(Path::new(ZOOKEEPER_JAR).exists(), "Debian's zookeeper package")
    }

    pub fn start(dir: &Workdir) -> Self {
        let port = free_port();
        let data = dir.path.join("zookeeper");
        let settings = format!(
            "tickTime=200\ndataDir={}\nclientPort={port}\nclientPortAddress=127.0.0.1\nmaxClientCnxns=0\nmaxSessionTimeout=6000\nadmin.enableServer=false\n",
            data.display()
        );
        let mut java = Command::new("java");
        java.args([
            "-Xmx128m",
            "-XX:TieredStopAtLevel=1",
            "-cp",
            ZOOKEEPER_JAR,
            "org.apache.zookeeper.server.ZooKeeperServerMain",
        ]);
        java.arg(dir.write("zoo.cfg", settings));
        let _daemon = dir.daemon("zookeeper", java);
        eventually("ZooKeeper to listen", || TcpStream::connect(("127.0.0.1", port)));
        Self { url: format!("zk://127.0.0.1:{port}/mesos"), _daemon }
    }
}
