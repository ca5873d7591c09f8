//! Finds the interpreter of a platform on the program's `PATH`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::enter::Surroundings;
use gpujob_contract::python::{PROBE, Platform};

/// For one probe. An interpreter on a busy network file system can take many seconds to start.
pub const TIME_LIMIT: Duration = Duration::from_secs(30);
const POLL_PERIOD: Duration = Duration::from_millis(1);
/// Room for a platform and the longest path.
const MAX_ANSWER_BYTES: usize = 8 << 10;

#[derive(Clone)]
pub struct Interpreter {
    pub platform: Platform,
    /// Absolute, and outside any virtual environment.
    pub path: PathBuf,
}

pub struct Search<'a> {
    surroundings: &'a Surroundings,
    time_limit: Duration,
    /// The answers of the programs that have been probed, by their canonical paths.
    answers: BTreeMap<PathBuf, Option<Interpreter>>,
}

impl<'a> Search<'a> {
    pub fn new(surroundings: &'a Surroundings, time_limit: Duration) -> Self {
        Self { surroundings, time_limit, answers: BTreeMap::new() }
    }

    pub fn find(&mut self, platform: &Platform) -> Option<Interpreter> {
        let Surroundings { directory, variables } = self.surroundings;
        let search_path = variables.get(OsStr::new("PATH"))?;
        for name in platform.program_names() {
            for folder in env::split_paths(search_path) {
                let program = directory.join(folder).join(&name);
                let Ok(real) = program.canonicalize() else { continue };
                let answer =
                    self.answers.entry(real).or_insert_with(|| probe(&program, self.surroundings, self.time_limit));
                if answer.as_ref().is_some_and(|interpreter| interpreter.platform == *platform) {
                    return answer.clone();
                }
            }
        }
        None
    }

    pub fn describe_found(&self) -> String {
        let platforms = BTreeSet::from_iter(self.answers.values().flatten().map(|found| found.platform.as_str()));
        if platforms.is_empty() { "no Python that starts".into() } else { Vec::from_iter(platforms).join(", ") }
    }
}

/// The probe gets the program's variables and directory, since a shim such as pyenv's picks the interpreter by those.
fn probe(program: &Path, surroundings: &Surroundings, time_limit: Duration) -> Option<Interpreter> {
    // Unlike a pipe, a file can be read to its end even if a shim has left a process that keeps the file open.
    let output = File::from(memfd_create("probe", MFdFlags::MFD_CLOEXEC).ok()?);
    let mut command = Command::new(program);
    command.args(["-I", "-S", "-c", PROBE]).process_group(0);
    command.env_clear().envs(&surroundings.variables).current_dir(&surroundings.directory);
    command.stdin(Stdio::null()).stdout(output.try_clone().ok()?).stderr(Stdio::null());
    if !succeeds_within(command.spawn().ok()?, time_limit) {
        return None;
    }
    let mut answer = vec![0; MAX_ANSWER_BYTES];
    let length = output.read_at(&mut answer, 0).ok()?;
    // A shim may print lines of its own first.
    let mut lines = answer[..length].strip_suffix(b"\n")?.rsplit(|byte| *byte == b'\n');
    let path = PathBuf::from(OsStr::from_bytes(lines.next()?));
    let platform = Platform::try_from(str::from_utf8(lines.next()?).ok()?.to_owned()).ok()?;
    if path.is_absolute() { Some(Interpreter { platform, path }) } else { None }
}

fn succeeds_within(mut child: Child, time_limit: Duration) -> bool {
    let start = Instant::now();
    while start.elapsed() < time_limit {
        match child.try_wait() {
            Ok(Some(status)) => return status.success(),
            Ok(None) => thread::sleep(POLL_PERIOD),
            Err(_) => return false,
        }
    }
    killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL).ok();
    child.wait().ok();
    false
}

#[cfg(test)]
mod tests {
    use std::fs;

    use testbed::Workdir;

    use super::*;

    /// Each program is a shell script. A shell writes them, since a file that this process has open for writing can be
    /// inherited by another test's child, and then cannot be run.
    fn with_programs(dir: &Workdir, programs: &[(&str, &str)], search_path: &str) -> Surroundings {
        for (name, text) in programs {
            let write = r#"mkdir -p "${0%/*}"; printf '#!/bin/sh\n%s\n' "$1" >"$0"; chmod +x "$0""#;
            testbed::run(Command::new("sh").args(["-ec", write, name, text]).current_dir(&dir.path), "").unwrap();
        }
        Surroundings { directory: dir.path.clone(), variables: [("PATH".into(), search_path.into())].into() }
    }

    fn find(search: &mut Search, version: &str) -> Option<PathBuf> {
        Some(search.find(&format!("cpython-{version}-x86_64-musl").try_into().unwrap())?.path)
    }

    #[test]
    fn every_match_on_the_path_is_probed_once() {
        let dir = Workdir::default();
        let programs = [
            ("a/python3.12", "echo cpython-3.12-x86_64-musl; echo /failed; exit 1"),
            ("a/python3", "echo probed >>count; echo cpython-3.9-x86_64-musl; echo /old"),
            ("b/python3", "echo cpython-3.12-x86_64-musl; echo relative"),
            ("c/python", "echo greeting; echo cpython-3.12-x86_64-musl; echo /new"),
        ];
        let surroundings = with_programs(&dir, &programs, "absent:a:b:c");
        std::os::unix::fs::symlink("python3", dir.path.join("a/python")).unwrap();
        let mut search = Search::new(&surroundings, TIME_LIMIT);
        let found = ["3.12", "3.9", "3.13"].map(|version| find(&mut search, version));
        assert_eq!(found, [Some("/new".into()), Some("/old".into()), None]);
        assert_eq!(fs::read_to_string(dir.path.join("count")).unwrap(), "probed\n");
        assert_eq!(search.describe_found(), "cpython-3.12-x86_64-musl, cpython-3.9-x86_64-musl");
    }

    #[test]
    fn a_program_that_hangs_is_given_up() {
        let dir = Workdir::default();
        let surroundings = with_programs(&dir, &[("a/python3", "/bin/sleep 999")], "a");
        let mut search = Search::new(&surroundings, Duration::from_millis(50));
        assert_eq!((find(&mut search, "3.12"), search.describe_found()), (None, "no Python that starts".into()));
    }
}
