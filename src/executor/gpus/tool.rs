//! Runs `nvidia-smi` or `amd-smi` on the task's own GPUs.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use nix::unistd::getpid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::health::Listing;
use crate::processes::{Pauses, Process};
use gpujob_contract::gpu::GpuVendor;
use gpujob_contract::instructions::Gpus;

const NVIDIA_USE: &str = "--query-gpu=index,pci.bus_id,utilization.gpu,utilization.memory,memory.used,memory.total";
const NVIDIA_HEALTH: &str = ",ecc.errors.uncorrected.volatile.total,mig.mode.current";
pub const AMD_DEVICE: &str = "/dev/kfd";
/// Where the `gpu/nvidia` isolator mounts the agent's tool in an image.
pub const NVIDIA_PROGRAMS: &str = "/usr/local/nvidia/bin";
const AMD_PROGRAMS: &str = "/opt/rocm/bin";
const AMD_TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";
/// `amd-smi` keeps every round that it has printed in memory, so it is started again after this many.
const AMD_ROUNDS: &str = "600";
const MAX_LISTING_BYTES: u64 = 1 << 20;

pub struct Tool {
    vendor: GpuVendor,
    /// The number of the task's GPUs.
    pub count: usize,
    /// The arguments that select those GPUs. Where GPUs are fenced, the tool sees no others.
    selection: Vec<String>,
    last_pid: Cell<Option<u32>>,
}

/// The tool is killed when this is dropped.
pub struct Run {
    pub process: Child,
    /// Both streams.
    pub output: pipe::Receiver,
}

impl Tool {
    /// The error says why the GPUs cannot be asked about.
    pub fn for_gpus(gpus: &Gpus) -> Result<Self, String> {
        if gpus.vendor.is_none() && gpus.indexes.is_some() && Path::new(AMD_DEVICE).exists() {
            return Err("the agent has drivers of two vendors; give it the attribute gpu_vendor".into());
        }
        let vendor = gpus.vendor.unwrap_or(GpuVendor::Nvidia);
        let selection = match (&gpus.indexes, vendor) {
            (None, _) => Vec::new(),
            (Some(indexes), GpuVendor::Nvidia) => {
                vec![format!("--id={}", Vec::from_iter(indexes.iter().map(u32::to_string)).join(","))]
            }
            (Some(indexes), GpuVendor::Amd) => {
                let all = amd_addresses();
                let own: Option<Vec<_>> = indexes.iter().map(|index| all.get(*index as usize).cloned()).collect();
                [vec!["--gpu".into()], own.ok_or(format!("{AMD_TOPOLOGY} does not list the task's GPUs"))?].concat()
            }
        };
        Ok(Self { vendor, count: gpus.count as usize, selection, last_pid: Cell::new(None) })
    }

    pub fn name(&self) -> &'static str {
        match self.vendor {
            GpuVendor::Nvidia => "nvidia-smi",
            GpuVendor::Amd => "amd-smi",
        }
    }

    /// Asks about health and use. The error says why there is no answer.
    pub async fn ask_once(&self, limit: Duration) -> Result<Listing, String> {
        let query = format!("{NVIDIA_USE}{NVIDIA_HEALTH}");
        let arguments = match self.vendor {
            GpuVendor::Nvidia => vec![&query, "--format=csv,nounits"],
            GpuVendor::Amd => vec!["metric", "--usage", "--mem-usage", "--ecc", "--csv"],
        };
        let listing = async {
            let mut run = self.start(&arguments).await?;
            let mut bytes = Vec::new();
            (&mut run.output).take(MAX_LISTING_BYTES).read_to_end(&mut bytes).await.ok();
            let has_succeeded = run.process.wait().await.is_ok_and(|status| status.success());
            Ok(Listing { text: String::from_utf8_lossy(&bytes).into(), has_succeeded })
        };
        timeout(limit, listing).await.map_err(|_| self.silence())?
    }

    /// Has the tool print a round of readings in each period. One run serves many rounds, since the tool's start can
    /// take a second of CPU time.
    pub async fn watch(&self, period: Duration) -> Result<Run, String> {
        let seconds = period.as_secs().to_string();
        let repetition = format!("--loop={seconds}");
        let arguments = match self.vendor {
            GpuVendor::Nvidia => vec![NVIDIA_USE, "--format=csv,nounits", &repetition],
            GpuVendor::Amd => {
                vec!["metric", "--usage", "--mem-usage", "--csv", "--watch", &seconds, "--iterations", AMD_ROUNDS]
            }
        };
        self.start(&arguments).await
    }

    pub fn silence(&self) -> String {
        format!("{} does not answer", self.name())
    }

    /// Waits until the last run has ended. Runs that cannot be killed would otherwise pile up.
    async fn start(&self, arguments: &[&str]) -> Result<Run, String> {
        let mut pauses = Pauses::default();
        while self.last_pid.get().and_then(Process::with_pid).is_some_and(|last| last.parent == getpid()) {
            pauses.pause().await;
        }
        let run = self.spawn(arguments).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                format!("there is no {} on the PATH that the agent or the image gives the task", self.name())
            }
            _ => format!("{} cannot be started: {error}", self.name()),
        })?;
        self.last_pid.set(run.process.id());
        Ok(run)
    }

    fn spawn(&self, arguments: &[&str]) -> io::Result<Run> {
        let (reader, writer) = io::pipe()?;
        // The agent's tool goes before any that an image has.
        let path = [NVIDIA_PROGRAMS.into(), env::var_os("PATH").unwrap_or_default(), AMD_PROGRAMS.into()];
        let mut command = Command::new(self.name());
        command.args(arguments).args(&self.selection).env("PATH", path.join(OsStr::new(":")));
        command.env("PYTHONUNBUFFERED", "1").kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        Ok(Run { process: command.spawn()?, output: pipe::Receiver::from_owned_fd(reader.into())? })
    }
}

/// The PCI addresses of AMD's GPUs, in the order that `ROCR_VISIBLE_DEVICES` counts in. `amd-smi` numbers the GPUs in
/// another order, so it is given addresses.
fn amd_addresses() -> Vec<String> {
    let folders = (0..).map(|node| format!("{AMD_TOPOLOGY}/{node}"));
    let nodes = folders.take_while(|folder| fs::exists(folder).unwrap_or(false));
    // The properties of a GPU that the task may not open cannot be read, and ROCm does not count that GPU either.
    nodes.filter_map(|folder| amd_address(&fs::read_to_string(format!("{folder}/properties")).ok()?)).collect()
}

/// Gives `None` for a node that is a CPU.
fn amd_address(properties: &str) -> Option<String> {
    let number = |name: &str| {
        properties.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u32>().ok())
    };
    if number("simd_count")? == 0 {
        return None;
    }
    let location = number("location_id")?;
    let (bus, device, function) = (location >> 8, location >> 3 & 0x1f, location & 7);
    Some(format!("{:04x}:{bus:02x}:{device:02x}.{function}", number("domain")?))
}
