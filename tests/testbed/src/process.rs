//! Folders and processes that end with the test.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::install::support;

/// Marks a process for `reap.sh`.
pub(crate) const FOLDER_VARIABLE: &str = "TESTBED_FOLDER";

/// A variable that stops OpenSSL from parsing the machine's bundle of authorities. No test server has a certificate
/// from one of those, and parsing the bundle takes longer than most commands do.
pub(crate) const NO_PUBLIC_AUTHORITIES: (&str, &str) = ("SSL_CERT_FILE", "/dev/null");

pub fn output(command: &mut Command, input: &str) -> Output {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // A command may write before it has read everything, and one that fails early does not read at all.
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()).ok());
        child.wait_with_output().unwrap()
    })
}

/// Runs a command to its end, and returns its output or what it said on stderr.
pub fn run(command: &mut Command, input: &str) -> Result<String, String> {
    let output = output(command, input);
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

fn reaper(folder: &Path, mode: &str) -> Child {
    let mut command = Command::new("bash");
    command.arg(support("reap.sh")).arg(folder).arg(mode).stdin(Stdio::piped()).process_group(0).spawn().unwrap()
}

/// Kills whatever runs under `folder`, as a power cut would.
pub(crate) fn kill_all_under(folder: &Path) {
    reaper(folder, "leave").wait().unwrap();
}

/// A temporary folder. When it is dropped, or this process dies, everything started under it is killed.
pub struct Workdir {
    pub path: PathBuf,
    reaper: Child,
}

impl Default for Workdir {
    fn default() -> Self {
        let path = std::env::temp_dir().join(format!("gpujob-{:012x}", fastrand::u64(..) >> 16));
        fs::create_dir(&path).unwrap();
        // Tasks that run as other users must be able to pass through it.
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        Self { reaper: reaper(&path, "remove"), path }
    }
}

impl Workdir {
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    /// A folder that every user may write to.
    pub fn open_folder(&self, name: &str) -> String {
        let path = self.path.join(name);
        fs::create_dir_all(&path).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
        path.display().to_string()
    }

    pub fn daemon(&self, name: &str, mut command: Command) -> Daemon {
        command.env(FOLDER_VARIABLE, &self.path).stdin(Stdio::null()).process_group(0);
        let mut daemon = Daemon { command, log: self.path.join(format!("{name}.log")), child: None };
        daemon.start();
        daemon
    }
}

impl Drop for Workdir {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The logs are kept in {}", self.path.display());
            fs::write(self.path.join("keep"), "").ok();
        }
        self.reaper.wait().ok();
    }
}

pub struct Daemon {
    command: Command,
    log: PathBuf,
    child: Option<Child>,
}

impl Daemon {
    /// Does nothing if it is running.
    pub fn start(&mut self) {
        if !self.is_running() {
            let log = File::options().create(true).append(true).open(&self.log).unwrap();
            self.child = Some(self.command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        }
    }

    pub fn is_running(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| child.try_wait().unwrap().is_none())
    }

    fn signal(&mut self, signal: Signal) {
        if let (true, Some(child)) = (self.is_running(), &self.child) {
            kill(Pid::from_raw(child.id().try_into().unwrap()), signal).unwrap();
        }
    }

    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.child.take().map(|mut child| child.wait());
    }

    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.child.take().unwrap().wait().unwrap()
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        crate::eventually("a program to end", || {
            self.child.as_mut().unwrap().try_wait().unwrap().ok_or_else(|| self.log())
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn pause(&mut self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn resume(&mut self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_folder_ends_its_own_processes_and_spares_those_that_only_mention_it() {
        let dir = Workdir::default();
        let children = [FOLDER_VARIABLE, "MESOS_SANDBOX", "KUBECONFIG", "PWD"].map(|name| {
            let mut command = Command::new("sh");
            command.args(["-c", "echo; read -r line"]).env(name, dir.path.join("inside"));
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            // Until it has spoken, the kernel may not show its environment.
            std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
            child
        });
        drop(dir);
        let signals = children.map(|mut child| child.wait().unwrap().signal());
        assert_eq!(signals, [Some(9), Some(9), None, None]);
    }
}
