//! Debian's Slurm with one node, for the benchmark to compare with.
//!
//! This Slurm authenticates nobody and listens on every address, so it runs only in a network of its own.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::isolation::with_own_network;
use crate::process::FOLDER_VARIABLE;
use crate::{Daemon, Workdir, eventually, free_port, run, tool};

const PACKAGES: [&str; 6] =
    ["slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "libhwloc15", "libnuma1"];
const POLL_PERIOD: Duration = Duration::from_millis(5);
/// The longest wait for the next job to end.
const PATIENCE: Duration = Duration::from_secs(120);

/// Slurm does no accounting and no isolation, like the Mesos agent beside it. By default Slurm would delay the
/// scheduling of batch jobs by up to 3 s.
const SETTINGS: &str = "\
ClusterName=testbed
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
AccountingStorageType=accounting_storage/none
JobCompType=jobcomp/filetxt
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/backfill
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
SlurmctldDebug=error
SlurmdDebug=error
MailProg=/bin/true
PartitionName=all Nodes=ALL Default=YES
";

pub struct Slurm {
    /// The folder with the unpacked packages.
    root: PathBuf,
    daemons: Vec<Daemon>,
    /// After the daemons, so that the folder is removed once they have ended.
    dir: Workdir,
}

/// Runs `work` on a thread whose network has only Slurm and what `work` starts. Needs root.
pub fn with_slurm(slots: usize, work: impl FnOnce(&Slurm) + Send) {
    let root = unpacked();
    // Slurm looks names up with AI_ADDRCONFIG, which needs the address that this network has besides 127.0.0.1.
    with_own_network(|| work(&Slurm::start(root, slots)));
}

/// The packages are unpacked and not installed, since installing them would start their daemons.
fn unpacked() -> PathBuf {
    let home = tool("etcd").ancestors().nth(2).unwrap().to_owned();
    let lock = File::create(home.join("lock")).unwrap();
    lock.lock().unwrap();
    let root = home.join("slurm");
    if !root.exists() {
        eprintln!("Unpacking Debian's Slurm into {} (once)", root.display());
        let downloads = Workdir::default();
        run(Command::new("apt-get").arg("download").args(PACKAGES).current_dir(&downloads.path), "")
            .unwrap_or_else(|error| panic!("Slurm comes from Debian 12's packages; try `apt-get update`: {error}"));
        let unfinished = home.join("slurm.new");
        for package in fs::read_dir(&downloads.path).unwrap() {
            run(Command::new("dpkg").arg("-x").arg(package.unwrap().path()).arg(&unfinished), "").unwrap();
        }
        fs::rename(unfinished, &root).unwrap();
    }
    root
}

fn libraries(root: &Path) -> PathBuf {
    root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH))
}

impl Slurm {
    fn start(root: PathBuf, slots: usize) -> Self {
        let dir = Workdir::default();
        let folder = dir.path.display();
        let settings = [
            format!("PluginDir={}/slurm-wlm", libraries(&root).display()),
            format!("SlurmctldPort={}", free_port()),
            format!("SlurmdPort={}", free_port()),
            format!("StateSaveLocation={folder}/state"),
            format!("SlurmdSpoolDir={folder}/spool"),
            format!("SlurmctldPidFile={folder}/slurmctld.pid"),
            format!("SlurmdPidFile={folder}/slurmd.pid"),
            format!("SlurmdLogFile={folder}/steps.log"),
            format!("JobCompLoc={}", dir.write("ended", "")),
            format!("NodeName=node NodeAddr=127.0.0.1 CPUs={slots}"),
        ];
        dir.write("slurm.conf", settings.join("\n") + "\n" + SETTINGS);
        for name in ["state", "spool"] {
            fs::create_dir(dir.path.join(name)).unwrap();
        }
        let mut slurm = Self { root, daemons: Vec::new(), dir };

        let mut controller = slurm.program("usr/sbin/slurmctld-wlm");
        controller.arg("-D");
        let mut node = slurm.program("usr/sbin/slurmd-wlm");
        node.args(["-D", "-N", "node", "-d"]).arg(slurm.root.join("usr/sbin/slurmstepd-wlm"));
        slurm.daemons = vec![slurm.dir.daemon("slurmctld", controller), slurm.dir.daemon("slurmd", node)];
        eventually("Slurm's node to be idle", || {
            let state = run(slurm.command("sinfo").args(["--noheader", "--format=%T"]), "");
            if state.as_deref() == Ok("idle\n") {
                Ok(())
            } else {
                Err((state, Vec::from_iter(slurm.daemons.iter().map(Daemon::log))))
            }
        });
        slurm
    }

    fn program(&self, path: &str) -> Command {
        let network = |of: &str| fs::read_link(format!("/proc/{of}/ns/net")).unwrap();
        assert_ne!(network("thread-self"), network("self"), "Slurm must run in the network that `with_slurm` makes");
        let libraries = libraries(&self.root);
        let mut command = Command::new(self.root.join(path));
        // Slurm stores a submitter's variables with each job, so Cargo's many variables would slow it down.
        command.env_clear().env("PATH", "/usr/bin:/bin").env(FOLDER_VARIABLE, &self.dir.path);
        command.env("SLURM_CONF", self.dir.path.join("slurm.conf")).current_dir(&self.dir.path);
        command.env("LD_LIBRARY_PATH", format!("{0}/slurm-wlm:{0}", libraries.display()));
        command
    }

    /// A command such as `srun`.
    pub fn command(&self, name: &str) -> Command {
        self.program(&format!("usr/bin/{name}"))
    }

    /// Returns the job's id.
    pub fn sbatch(&self, flags: &[&str], script: &str) -> String {
        run(self.command("sbatch").arg("--parsable").args(flags), script).unwrap().trim().into()
    }

    /// Waits until all these jobs have ended, and fails unless they succeeded.
    ///
    /// This follows the file in which Slurm notes each job's end, since `squeue` would take CPU time from the jobs.
    pub fn await_success(&self, ids: &[String]) {
        let mut open = BTreeSet::from_iter(ids.iter().map(|id| format!("JobId={id}")));
        let mut ended = BufReader::new(File::open(self.dir.path.join("ended")).unwrap());
        let mut line = String::new();
        let mut last_end = Instant::now();
        while !open.is_empty() {
            ended.read_line(&mut line).unwrap();
            if line.ends_with('\n') {
                if open.remove(line.split(' ').next().unwrap()) {
                    assert!(line.contains(" JobState=COMPLETED "), "{line}");
                }
                line.clear();
                last_end = Instant::now();
            } else {
                assert!(last_end.elapsed() < PATIENCE, "Slurm is stuck with {open:?}");
                std::thread::sleep(POLL_PERIOD);
            }
        }
    }
}
