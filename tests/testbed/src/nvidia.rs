//! Agents with pretend NVIDIA GPUs. The stand-ins for the driver and for `nvidia-smi` are in `support/nvidia`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::install::{nvidia_driver, support};
use crate::{Agent, Daemon, Testbed, Workdir, eventually, image, run};

/// The image that `build_image` makes.
pub const IMAGE: &str = "cuda";
/// Without GPUs, since `gpu/nvidia` counts those itself.
const RESOURCES: &str = "cpus:16;mem:65536;disk:10000";
const ISOLATORS: &str = "cgroups/devices,filesystem/linux,docker/runtime,namespaces/ipc,gpu/nvidia";
/// What Mesos gives a task by default.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What `nvidia-smi` says of a GPU, which has 81920 MiB. The GPU at index N of its agent has the PCI bus 0x1A + N.
#[derive(Clone, Copy, Debug)]
pub enum Gpu {
    Idle,
    Used {
        percent: u32,
        memory_mib: u64,
    },
    /// Busy by varying amounts to a tool that loops, and idle to a single query.
    Lively,
    /// Utilization and memory are `[N/A]`.
    NotAvailable,
    /// Utilization is `[N/A]`.
    Mig,
    /// Memory is `[Insufficient Permissions]` as well.
    MigInContainer,
    UncorrectedErrors(u64),
    /// A tool that starts now fails with code 15, and a tool that loops already prints `[GPU is lost]`.
    Lost,
    /// The tool leaves the GPU out. This is for `Gpus::set`; a step that plays it has a lost GPU.
    Absent,
    /// The tool hangs until the GPU does something else.
    Hang,
    /// The tool dies of SIGSEGV.
    Crash,
}

impl Gpu {
    /// In the words of `support/nvidia/script.h`.
    fn script(self) -> String {
        match self {
            Self::Idle => "0 0".into(),
            Self::Used { percent, memory_mib } => format!("{percent} {memory_mib}"),
            Self::Lively => "lively".into(),
            Self::NotAvailable => "N/A N/A".into(),
            Self::Mig => "mig".into(),
            Self::MigInContainer => "mig denied".into(),
            Self::UncorrectedErrors(count) => format!("errors={count}"),
            Self::Lost => "lost".into(),
            Self::Absent => "absent".into(),
            Self::Hang => "hang".into(),
            Self::Crash => "crash".into(),
        }
    }
}

/// A command for a step's `script`, with which the step plays its own GPUs in order. The last entry also holds for any
/// further GPUs. Use ends with the step's shell, and a fault lasts as long as the task. The command has no single quote.
pub fn play(gpus: &[Gpu]) -> String {
    let lines: String = gpus.iter().map(|gpu| format!("echo {} pid=$$; ", gpu.script())).collect();
    format!("({lines}) >$MESOS_SANDBOX/gpu-use.new && mv $MESOS_SANDBOX/gpu-use.new $MESOS_SANDBOX/gpu-use")
}

/// The GPUs of one agent, with that agent's copy of the driver.
pub struct Gpus {
    folder: PathBuf,
    count: usize,
}

impl Gpus {
    /// All are idle. The driver is copied, because a task's user may not be able to reach the testbed's home.
    pub fn install(dir: &Workdir, count: usize) -> Self {
        let folder = dir.path.join(format!("nvidia-{:x}", fastrand::u32(..)));
        run(Command::new("cp").arg("-a").arg(nvidia_driver()).arg(&folder), "").unwrap();
        fs::create_dir(folder.join("scripts")).unwrap();
        let gpus = Self { folder, count };
        gpus.set_all(Gpu::Idle);
        gpus
    }

    /// Holds from the next reading on, for every task that has the GPU at this index of the agent.
    pub fn set(&self, index: usize, gpu: Gpu) {
        assert!(index < self.count, "the agent has only {} GPUs", self.count);
        let unfinished = self.folder.join(format!("scripts/{index}.new"));
        fs::write(&unfinished, gpu.script()).unwrap();
        fs::rename(&unfinished, unfinished.with_extension("")).unwrap();
    }

    pub fn set_all(&self, gpu: Gpu) {
        (0..self.count).for_each(|index| self.set(index, gpu));
    }

    /// The folder with `nvidia-smi` and `load-cuda`.
    pub fn programs(&self) -> PathBuf {
        self.folder.join("bin")
    }

    /// Returns a process whose mount namespace has these GPUs' device files and driver.
    fn start_machine(&self, dir: &Workdir) -> Daemon {
        let mut command = Command::new("unshare");
        command.args(["--mount", "bash"]).arg(support("nvidia/machine.sh"));
        command.arg(&self.folder).arg(self.count.to_string());
        let mut machine = dir.daemon(&format!("machine-{:x}", fastrand::u32(..)), command);
        eventually("the GPUs' machine", || {
            assert!(machine.is_running(), "{}", machine.log());
            if machine.log().ends_with("ready\n") { Ok(()) } else { Err(machine.log()) }
        });
        machine
    }
}

impl Testbed {
    /// Adds an isolating agent under Mesos's real `gpu/nvidia` isolator. Needs root.
    ///
    /// No driver is behind the device files, so opening a task's own gives ENXIO, and opening another gives EPERM.
    pub fn add_fenced_agent(&mut self, gpu_count: usize, flags: &[(&str, &str)]) -> Gpus {
        let gpus = self.start_fenced_agent(gpu_count, &[&[("MESOS_ISOLATION", ISOLATORS)], flags].concat());
        self.master.await_agents(self.agents.len());
        gpus
    }

    pub(crate) fn start_fenced_agent(&mut self, gpu_count: usize, flags: &[(&str, &str)]) -> Gpus {
        let gpus = Gpus::install(&self.dir, gpu_count);
        let machine = gpus.start_machine(&self.dir);
        let path = format!("{}:{USUAL_PATH}", gpus.programs().display());
        let flags = [&[("PATH", path.as_str())], flags].concat();
        self.agents.push(Agent::start_on(machine, &self.dir, &self.master.address(), RESOURCES, &flags));
        gpus
    }

    /// Adds an ordinary agent with `gpu_isolation:none`, whose tasks have `nvidia-smi` on their `PATH`. Needs no root.
    ///
    /// `resources` are those besides the GPUs.
    pub fn add_unfenced_agent(&mut self, resources: &str, gpu_count: usize, flags: &[(&str, &str)]) -> Gpus {
        let gpus = Gpus::install(&self.dir, gpu_count);
        let variables = json!({"PATH": format!("{}:{USUAL_PATH}", gpus.programs().display())}).to_string();
        let unfenced = [
            ("MESOS_ATTRIBUTES", "gpu_isolation:none;gpu_vendor:nvidia"),
            ("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &variables),
        ];
        self.add_agent_with(&format!("{resources};gpus:{gpu_count}"), &[&unfenced, flags].concat());
        gpus
    }
}

/// Changes for an image's layer, which add glibc and `/bin/load-cuda`. That program loads `libcuda.so.1` and prints
/// `host driver` or `compat driver`, or else prints the loader's error and fails.
pub fn add_load_cuda() -> String {
    let program = nvidia_driver().join("bin/load-cuda");
    format!("cp '{0}' bin/; cp -L --parents $(ldd '{0}' | grep -o '/[^ ]*') .\n", program.display())
}

/// Changes for an image's layer, which add an older driver where NVIDIA's CUDA images have one.
pub fn add_compat_driver() -> String {
    format!("mkdir -p usr/local/cuda; cp -a '{}' usr/local/cuda/\n", nvidia_driver().join("compat").display())
}

/// BusyBox with `load-cuda`, and with the variable that makes Mesos add the agent's driver. Its entrypoint is `sh -c`.
pub fn build_image(dir: &Workdir) {
    let config = json!({"Env": ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"], "Entrypoint": ["/bin/sh", "-c"]});
    image::save(dir, IMAGE, config, &add_load_cuda());
}
