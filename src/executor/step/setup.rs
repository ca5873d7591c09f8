//! Gives the program what it would find in a container or a login shell: its script, variables and limits.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{AccessFlags, access, geteuid};

use super::driver;
use crate::enter::Surroundings;
use crate::folder::{self, store::Store};
use crate::python::{Installer, Lease};
use gpujob_contract::instructions::{Action, Program, Script, ScriptPlace};
use gpujob_contract::report::Ending;
use gpujob_contract::sandbox::{OUTPUTS_FOLDER, OWN_FOLDER, WORK_FOLDER};

pub const HEARTBEAT_FILE: &str = ".gpujob.task/heartbeat";
const SCRATCH_FOLDER: &str = ".gpujob.task/scratch";
const HOME_FOLDER: &str = ".gpujob.task/home";
/// Some programs loop over every possible descriptor, so a hard limit of a billion is not passed on.
const MAX_OPEN_FILES: u64 = 1 << 20;

pub struct Launch {
    pub argv: Vec<String>,
    pub surroundings: Surroundings,
    /// A script in the working directory, which is deleted when the step ends.
    pub temporary_file: Option<PathBuf>,
    /// Why the program could not use its GPUs.
    pub driver_problem: Option<String>,
    /// Keeps the program's Python environment in the agent's cache.
    _python_lease: Option<Lease>,
}

/// `note` adds a line to the task's log.
pub fn set_up(
    sandbox: &Path,
    task_id: &str,
    directory: PathBuf,
    program: &Program,
    store: Store,
    note: &dyn Fn(&str),
) -> Result<Launch, Ending> {
    let not_started = |error: anyhow::Error| Ending::NotStarted { why: format!("{error:#}") };
    if let Some(wanted) = program.shared_memory_mib {
        check_shared_memory(wanted).map_err(not_started)?;
    }
    raise_limits();
    let variables =
        variables(sandbox, &directory, program).context("its sandbox cannot be written to").map_err(not_started)?;
    let driver_problem = driver::check(&variables, program).err();
    let mut surroundings = Surroundings { directory, variables };
    let python_lease = match &program.python {
        Some(python) if driver_problem.is_none() => {
            Installer { sandbox, store, own_variables: &program.variables, note }.install(python, &mut surroundings)?
        }
        _ => None,
    };
    // The time that an environment takes to arrive does not count against the limit.
    if let Some(limit) = program.time_limit {
        let deadline = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + limit;
        surroundings.variables.insert("GPUJOB_DEADLINE".into(), deadline.as_secs().to_string().into());
    }
    let mut launch =
        Launch { argv: Vec::new(), surroundings, temporary_file: None, driver_problem, _python_lease: python_lease };
    match &program.action {
        Action::Command(argv) => launch.argv.clone_from(argv),
        Action::Script(script) => {
            launch.add_script(sandbox, task_id, script).context("its script cannot be saved").map_err(not_started)?;
        }
    }
    Ok(launch)
}

fn check_shared_memory(wanted_mib: u64) -> Result<()> {
    let Ok(found) = nix::sys::statvfs::statvfs("/dev/shm") else { return Ok(()) };
    let found_mib = found.blocks().saturating_mul(found.fragment_size()) >> 20;
    // A size of 0 means that there is no limit.
    ensure!(
        found_mib == 0 || found_mib >= wanted_mib,
        "/dev/shm has {found_mib}Mi, and resources.sharedMemory asks for {wanted_mib}Mi; ask for less, or use an agent \
         with namespaces/ipc, at least twice that much RAM and no --default_container_shm_size"
    );
    Ok(())
}

/// An agent under systemd passes on a limit of 1,024 open files, which a data loader soon reaches.
fn raise_limits() {
    for (resource, most) in [(Resource::RLIMIT_NOFILE, MAX_OPEN_FILES), (Resource::RLIMIT_MEMLOCK, u64::MAX)] {
        if let Ok((_, hard)) = getrlimit(resource) {
            setrlimit(resource, hard.min(most), hard).ok();
        }
    }
}

fn variables(sandbox: &Path, directory: &Path, program: &Program) -> Result<BTreeMap<OsString, OsString>> {
    let folder = |name| fs::create_dir_all(sandbox.join(name)).map(|()| OsString::from(sandbox.join(name)));
    let account = Account::find(program.user_in_image.as_deref());
    let home = match account.home {
        Some(home) if home.is_dir() && access(&home, AccessFlags::W_OK).is_ok() => home.into(),
        _ => folder(HOME_FOLDER)?,
    };
    let pair = |(name, value): (&String, &String)| (OsString::from(name), OsString::from(value));

    let mut variables = BTreeMap::from_iter(program.default_variables.iter().map(pair));
    variables.insert("HOME".into(), home);
    variables.insert("USER".into(), account.name.as_str().into());
    variables.insert("LOGNAME".into(), account.name.into());
    variables.extend(env::vars_os());
    variables.insert("PWD".into(), directory.into());
    variables.extend(program.variables.iter().map(pair));
    driver::put_first(&mut variables, program);
    driver::keep_own_vendors_variables(&mut variables, &program.gpus);

    variables.insert("MESOS_SANDBOX".into(), sandbox.join(WORK_FOLDER).into());
    variables.insert("GPUJOB_WORKSPACE".into(), directory.into());
    variables.insert("GPUJOB_SCRATCH".into(), folder(SCRATCH_FOLDER)?);
    if !program.outputs.is_empty() {
        variables.insert("GPUJOB_OUTPUTS".into(), folder(OUTPUTS_FOLDER)?);
    }
    if program.idle_timeout.is_some() {
        fs::write(sandbox.join(HEARTBEAT_FILE), "")?;
        variables.insert("GPUJOB_HEARTBEAT".into(), sandbox.join(HEARTBEAT_FILE).into());
    }
    Ok(variables)
}

#[derive(Debug, PartialEq)]
struct Account {
    name: String,
    home: Option<PathBuf>,
}

impl Account {
    /// A static program cannot load the modules for LDAP and the like, so it asks `getent` about such users.
    fn find(name_in_image: Option<&str>) -> Self {
        let key = name_in_image.map_or_else(|| geteuid().to_string(), String::from);
        let from_getent = || {
            let mut getent = Command::new("getent");
            Self::in_table(&getent.args(["passwd", &key]).stdin(Stdio::null()).output().ok()?.stdout, &key)
        };
        let local = Self::in_table(&fs::read("/etc/passwd").unwrap_or_default(), &key);
        local.or_else(from_getent).unwrap_or(Self { name: key, home: None })
    }

    /// `key` is a user's name or number.
    fn in_table(passwd: &[u8], key: &str) -> Option<Self> {
        String::from_utf8_lossy(passwd).lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
            [name, _, number, _, _, home, _] if name == key || number == key => {
                Some(Self { name: name.into(), home: Some(home.into()) })
            }
            _ => None,
        })
    }
}

impl Launch {
    fn add_script(&mut self, sandbox: &Path, task_id: &str, script: &Script) -> Result<()> {
        let Surroundings { directory, variables } = &mut self.surroundings;
        let path = if script.place == ScriptPlace::WorkingDirectory {
            folder::write_file(directory, task_id, &script.file_name, script.text.as_bytes())?;
            self.temporary_file = Some(directory.join(&script.file_name));
            format!("./{}", script.file_name)
        } else {
            let own_folder = sandbox.join(OWN_FOLDER);
            folder::write_file(&own_folder, task_id, &script.file_name, script.text.as_bytes())?;
            own_folder.join(&script.file_name).display().to_string()
        };
        if script.place == ScriptPlace::AsideWithPythonPath {
            let mut folders = OsString::from(&directory);
            if let Some(own) = variables.get(OsStr::new("PYTHONPATH")).filter(|own| !own.is_empty()) {
                folders.extend([OsStr::new(":"), own]);
            }
            variables.insert("PYTHONPATH".into(), folders);
        }
        // The interpreter is started by name and not through the kernel, since the file system may be mounted noexec.
        self.argv = if script.interpreter.is_empty() { default_shell() } else { script.interpreter.clone() };
        self.argv.push(path);
        Ok(())
    }
}

/// bash is looked for on the agent's or the image's own `PATH`, since the job may set another.
fn default_shell() -> Vec<String> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&path).map(|folder| folder.join("bash"));
    match candidates.find(|bash| bash.is_absolute() && access(bash, AccessFlags::X_OK).is_ok()) {
        Some(bash) => vec![bash.display().to_string(), "-eo".into(), "pipefail".into()],
        None => vec!["/bin/sh".into(), "-e".into()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_is_found_by_name_or_number() {
        let passwd = b"broken\nroot:x:0:0::/root:/bin/sh\nada:x:1000:7:\xff:/home/ada:/bin/sh\n";
        let ada = || Some(Account { name: "ada".into(), home: Some("/home/ada".into()) });
        assert_eq!(["ada", "1000", "7"].map(|key| Account::in_table(passwd, key)), [ada(), ada(), None]);
    }
}
