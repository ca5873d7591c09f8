//! Finds, signals and reaps the processes below this one.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpid};
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{self as signals, SignalKind};
use tokio::sync::oneshot;

use gpujob_contract::sandbox::EXECUTOR_COMMAND;

/// A link to this program, which works even after its file has been deleted.
pub const OWN_PROGRAM: &str = "/proc/self/exe";
/// With this argument, the program ends at once. See `Children::spawn`.
pub const FOUND_GROUP: &str = "found-group";
/// With this argument, the program starts itself in the role that follows, and ends at once.
pub const DETACH: &str = "detach";
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The command for a program and its arguments, where the program may be the executor itself.
pub fn command(argv: &[String]) -> Command {
    let program = argv.first().map_or("", String::as_str);
    let mut command = Command::new(if program == EXECUTOR_COMMAND { OWN_PROGRAM } else { program });
    command.arg0(program).args(argv.iter().skip(1));
    command
}

pub fn detach(role: &str) -> anyhow::Result<()> {
    command(&[EXECUTOR_COMMAND.into(), role.into()]).spawn()?;
    Ok(())
}

/// The exit code and the words with which a shell would say that a program could not be started.
pub fn failure_to_start(program: &str, error: &io::Error) -> (u8, String) {
    if error.kind() == io::ErrorKind::NotFound {
        (127, format!("gpujob: {program}: not found; check the name, PATH, and the interpreter that it needs"))
    } else {
        (126, format!("gpujob: {program}: {error}"))
    }
}

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    pub session: Pid,
    pub name: String,
    /// The process is on a CPU, or waits for one or for a disk.
    pub is_running: bool,
    /// Hundredths of a second, with those of its ended children.
    pub cpu_ticks: u64,
}

impl Process {
    pub fn with_pid(pid: u32) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
    }

    /// Gives `None` for a process that has ended and only waits to be reaped.
    fn parse(stat: &str) -> Option<Self> {
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        let [state, parent, group, session, ..] = fields[..] else { return None };
        // A process whose first thread has ended shows as a zombie while its other threads run on.
        let thread_count = *fields.get(17)?;
        if state == "Z" && thread_count == "1" {
            return None;
        }
        Some(Self {
            pid: Pid::from_raw(pid.parse().ok()?),
            parent: Pid::from_raw(parent.parse().ok()?),
            group: Pid::from_raw(group.parse().ok()?),
            session: Pid::from_raw(session.parse().ok()?),
            name: name.into(),
            is_running: matches!(state, "R" | "D"),
            cpu_ticks: fields[11..15].iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum(),
        })
    }

    /// A file of `/proc/PID`, which is empty if the process has gone.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(format!("/proc/{}/{name}", self.pid)).unwrap_or_default()).into()
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid, signal).ok();
    }
}

/// The first word after `name` and its colon, in a file such as `/proc/PID/status`.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next())
}

/// The live processes below this one, each after its parent. This reads all of `/proc`, so a step that leaves nothing
/// behind must end without it.
///
/// Processes of other users, such as those that `sudo` starts, are left out. Only Mesos can end those.
pub fn descendants() -> Vec<Process> {
    let mut by_parent = BTreeMap::<Pid, Vec<Process>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Some(process) = Process::with_pid(pid)
        {
            by_parent.entry(process.parent).or_default().push(process);
        }
    }
    let mut found = by_parent.remove(&getpid()).unwrap_or_default();
    let mut position = 0;
    while let Some(process) = found.get(position) {
        found.extend(by_parent.remove(&process.pid).unwrap_or_default());
        position += 1;
    }
    found.retain(|process| kill(process.pid, None).is_ok());
    found
}

/// Pauses that grow, since most waits are short and each look at `/proc` is costly on a busy agent.
pub struct Pauses(Duration);

impl Default for Pauses {
    fn default() -> Self {
        Self(FIRST_PAUSE)
    }
}

impl Pauses {
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0).await;
        self.0 = LONGEST_PAUSE.min(self.0 * 2);
    }
}

/// Starts this process's children and collects their ends, and those of the orphans that it inherits.
#[derive(Default)]
pub struct Children {
    /// Each child's group, and who waits for its end.
    awaited: RefCell<BTreeMap<Pid, (Pid, oneshot::Sender<ExitStatus>)>>,
}

pub struct Child {
    pub group: Pid,
    pub end: oneshot::Receiver<ExitStatus>,
}

impl Children {
    /// The child gets a new process group, so that its `kill 0` does not reach the executor. The child must not lead that
    /// group: `setsid` would then fork and report success at once. So a process that ends at once founds the group.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        // The group lasts while its founder has not been reaped, and nothing is reaped during this call.
        let mut founder = Command::new(OWN_PROGRAM).arg(FOUND_GROUP).process_group(0).spawn()?;
        let group = founder.id().cast_signed();
        // The founder must end before the child can, or it would count as a process that the child has left behind.
        founder.kill()?;
        waitid(Id::Pid(Pid::from_raw(group)), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)?;
        let pid = Pid::from_raw(command.process_group(group).spawn()?.id().cast_signed());
        let (sender, end) = oneshot::channel();
        self.awaited.borrow_mut().insert(pid, (Pid::from_raw(group), sender));
        Ok(Child { group: Pid::from_raw(group), end })
    }

    /// The groups of the children that `spawn` has started and that have not ended.
    pub fn groups(&self) -> BTreeSet<Pid> {
        self.awaited.borrow().values().map(|(group, _)| *group).collect()
    }

    /// Collects the children that have ended. Returns whether any child is left.
    pub fn reap(&self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    let awaited = self.awaited.borrow_mut().remove(&Pid::from_raw(pid.as_raw_nonzero().get()));
                    if let Some((_, sender)) = awaited {
                        sender.send(ExitStatus::from_raw(status.as_raw())).ok();
                    }
                }
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// A `Child` hears of its end only while this future is polled. It returns only with an error.
    pub async fn keep_reaping(&self) -> io::Error {
        let mut child_ended = match signals::signal(SignalKind::child()) {
            Ok(stream) => stream,
            Err(error) => return error,
        };
        loop {
            self.reap();
            child_ended.recv().await;
        }
    }

    /// The live descendants, at no cost if there are none.
    pub fn live(&self) -> Vec<Process> {
        // A look at `/proc` can miss a process whose parent ends meanwhile. A second look finds it as a child.
        for _ in 0..2 {
            let found = if self.reap() { descendants() } else { break };
            if !found.is_empty() {
                return found;
            }
        }
        self.reap();
        Vec::new()
    }

    /// This also waits for the processes of other users, which may be saving their work.
    pub async fn until_all_have_ended(&self) {
        let mut pauses = Pauses::default();
        while self.reap() {
            pauses.pause().await;
        }
    }

    /// Returns only when the processes have gone, since their GPUs are given to the next task then.
    pub async fn kill_all(&self) {
        let mut pauses = Pauses::default();
        loop {
            let live = self.live();
            if live.is_empty() {
                return;
            }
            for process in live {
                process.signal(Signal::SIGKILL);
            }
            pauses.pause().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_can_hold_anything_and_a_zombie_counts_only_while_it_has_threads() {
        let stat = |state, threads| format!("7 (a) S (b) {state} 5 6 0 0 0 0 0 0 0 0 1 2 3 4 20 0 {threads} 0");
        let process = Process::parse(&stat("R", 1)).unwrap();
        assert_eq!((process.name.as_str(), process.parent.as_raw(), process.cpu_ticks), ("a) S (b", 5, 10));
        assert_eq!([1, 2].map(|threads| Process::parse(&stat("Z", threads)).is_some()), [false, true]);
    }
}
