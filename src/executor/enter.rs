//! Runs the command of a `gpujob exec` in the step's working directory and with its variables.
//!
//! The variables include Secrets, so they are in no file on disk. The step's process keeps them in memory, and links to
//! that from the sandbox.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, id};

use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::processes;
use gpujob_contract::sandbox::EXECUTOR_LINK;

const SURROUNDINGS_LINK: &str = ".gpujob.task/surroundings";
const ENTERED_MARK: &str = ".gpujob.task/entered";

/// What every command of a step starts with.
pub struct Surroundings {
    pub directory: PathBuf,
    pub variables: BTreeMap<OsString, OsString>,
}

type Encoded = (OsString, Vec<(OsString, OsString)>);

/// Commands can join the step until this is dropped.
pub struct Entrance {
    sandbox: PathBuf,
    _memory: File,
}

impl Surroundings {
    pub fn command(&self, argv: &[String]) -> Command {
        let mut command = processes::command(argv);
        command.env_clear().envs(&self.variables).current_dir(&self.directory);
        command
    }

    pub fn open_entrance(&self, sandbox: &Path) -> io::Result<Entrance> {
        let mut memory = File::from(memfd_create("surroundings", MFdFlags::MFD_CLOEXEC)?);
        let encoded: Encoded = (self.directory.clone().into(), self.variables.clone().into_iter().collect());
        memory.write_all(&serde_json::to_vec(&encoded)?)?;
        symlink(format!("/proc/{}/fd/{}", id(), memory.as_raw_fd()), sandbox.join(SURROUNDINGS_LINK))?;
        symlink(format!("/proc/{}/exe", id()), sandbox.join(EXECUTOR_LINK))?;
        Ok(Entrance { sandbox: sandbox.into(), _memory: memory })
    }

    fn of_running_step() -> io::Result<Self> {
        let sandbox = PathBuf::from(std::env::var_os("MESOS_SANDBOX").unwrap_or_default());
        fs::write(sandbox.join(ENTERED_MARK), "").ok();
        let (directory, variables): Encoded = serde_json::from_slice(&fs::read(sandbox.join(SURROUNDINGS_LINK))?)?;
        Ok(Self { directory: directory.into(), variables: variables.into_iter().collect() })
    }
}

impl Drop for Entrance {
    fn drop(&mut self) {
        for link in [SURROUNDINGS_LINK, EXECUTOR_LINK] {
            fs::remove_file(self.sandbox.join(link)).ok();
        }
    }
}

/// Whether a command has ever joined the step. Its processes are not the step's, and can outlive those.
pub fn was_used(sandbox: &Path) -> bool {
    sandbox.join(ENTERED_MARK).exists()
}

pub fn run(mark: &str, argv: &[String]) -> ExitCode {
    announce_start(mark);
    let mut surroundings = match Surroundings::of_running_step() {
        Ok(surroundings) => surroundings,
        Err(error) => {
            eprintln!("gpujob: the step's variables cannot be read: {error}");
            return ExitCode::FAILURE;
        }
    };
    surroundings.variables.extend(std::env::var_os("TERM").map(|kind| ("TERM".into(), kind)));
    let error = surroundings.command(argv).exec();
    let (code, words) = processes::failure_to_start(argv.first().map_or("", String::as_str), &error);
    eprintln!("{words}");
    code.into()
}

/// The mark tells the server that Mesos's launcher, the parent of this process, has done its work. With a terminal, the
/// server then sets the size and types an end of file.
fn announce_start(mark: &str) {
    if !io::stdin().is_terminal() {
        return eprint!("{mark}");
    }
    // The launcher survives the signal of a new size only once it has gone to sleep in its wait for this process.
    let stat = format!("/proc/{}/stat", parent_id());
    while fs::read_to_string(&stat).is_ok_and(|stat| stat.contains(") R ")) {
        std::thread::yield_now();
    }
    eprint!("{mark}");
    io::stdin().read_to_end(&mut Vec::new()).ok();
}
