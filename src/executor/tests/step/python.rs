//! Steps with a Python environment, which is a small tree in a store's folder. The interpreter is the system's.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpujob_contract::digest::ContentDigest;
use gpujob_contract::instructions::{
    Action, Check, Checks, Contents, Environment, GivenTree, Probe, Program, Python, Source, Staging, Timing, Use,
};
use gpujob_contract::log::Stream;
use gpujob_contract::python::{PROBE, Platform};
use gpujob_contract::report::Ending;
use gpujob_contract::staging::pack_file;
use gpujob_contract::tree::{Entry, Kind, Root, Shape};
use serde_json::json;
use testbed::{Workdir, until};

use crate::{SECOND, SUCCESS, Step, command, script};

struct Agent {
    dir: Workdir,
    python: Python,
}

fn other_platform() -> Platform {
    "cpython-2.0-vax-musl".to_owned().try_into().unwrap()
}

/// A file that starts with `#!` is executable.
fn store_tree(dir: &Workdir, shape: Shape, files: &[(&str, &str)]) -> GivenTree {
    let mut entries = BTreeMap::new();
    for (name, text) in files {
        let folders = Path::new(name).ancestors().skip(1).filter(|folder| *folder != Path::new(""));
        entries.extend(folders.map(|folder| (folder, (Kind::Folder, ""))));
        let kind = Kind::File { size: text.len() as u64, is_executable: text.starts_with("#!") };
        entries.insert(Path::new(name), (kind, text));
    }
    let contents = String::from_iter(entries.values().map(|(_, text)| *text));
    let entries = entries.into_iter().map(|(path, (kind, _))| Entry { path: path.to_str().unwrap().into(), kind });
    let root =
        Root::build(shape, &Vec::from_iter(entries), contents.as_bytes(), |_, _| unreachable!()).unwrap().encode();
    let digest = ContentDigest::of(&root);
    dir.write(&format!("store/{}", digest.hex()), root);
    GivenTree { digest, ticket: Source::Path(dir.path.join("store").display().to_string()) }
}

impl Agent {
    /// The step is offered an environment for another platform first, which the store lacks.
    fn new() -> Self {
        let dir = Workdir::default();
        let answer = testbed::run(Command::new("/usr/bin/python3").args(["-I", "-S", "-c", PROBE]), "").unwrap();
        let platform = Platform::try_from(answer.lines().next().unwrap().to_owned()).unwrap();
        let site = format!("lib/{}/site-packages", platform.program_names()[0]);
        let (package, paths) = (format!("{site}/greeting/__init__.py"), format!("{site}/own.pth"));
        let description = json!({"platform": platform, "templates": ["bin/greet", paths], "site_packages": site});
        let files = [
            ("gpujob.json", &*description.to_string()),
            ("bin/greet", "#!@GPUJOB_ENVIRONMENT@/bin/python\nimport greeting, own\nprint(greeting.WORD, own.NAME)"),
            (&package, "WORD = 'hello'"),
            (&paths, "@GPUJOB_DIRECTORY@/src"),
        ];
        let tree = store_tree(&dir, Shape::Folder, &files);
        let absent = GivenTree { digest: ContentDigest::of(b""), ..tree.clone() };
        let environments =
            vec![Environment { platform: other_platform(), tree: absent }, Environment { platform, tree }];
        let cache = dir.path.join("cache");
        fs::create_dir(&cache).unwrap();
        fs::set_permissions(&cache, Permissions::from_mode(0o1777)).unwrap();
        Self { python: Python { environments, cache_folder: cache.display().to_string(), cache_bytes: 1 << 20 }, dir }
    }

    fn start(&self, program: Program) -> Step {
        Step::start(Program { python: Some(self.python.clone()), ..program })
    }

    /// Returns the stdout and stderr of a program that must succeed.
    fn run(&self, program: Program) -> String {
        let mut step = self.start(program);
        let (report, _) = step.end();
        assert_eq!(report.ending, SUCCESS, "{report:?}");
        step.printed(&[Stream::Stdout, Stream::Stderr])
    }

    fn cache_entries(&self) -> Vec<PathBuf> {
        let paths_in = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        paths_in(self.dir.path.join("cache")).flat_map(paths_in).collect()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        Command::new("chmod").args(["-R", "u+w"]).arg(&self.dir.path).status().unwrap();
    }
}

fn greeting() -> Program {
    command(&["python", "-c", "import greeting; print(greeting.WORD)"])
}

#[test]
fn commands_scripts_and_console_scripts_get_the_environment_and_only_the_first_needs_the_store() {
    let agent = Agent::new();
    assert_eq!(agent.run(greeting()), "hello\n");
    fs::remove_dir_all(agent.dir.path.join("store")).unwrap();
    assert_eq!(agent.run(script("mkdir src; echo 'NAME = 7' >src/own.py; greet")), "hello 7\n");

    let mut program = script("import os, sys, greeting; print(sys.prefix == os.environ['VIRTUAL_ENV'])");
    let Action::Script(text) = &mut program.action else { unreachable!() };
    text.interpreter = vec!["/usr/bin/env".into(), "python3".into()];
    program.variables = [("PYTHONHOME".into(), "/absent".into()), ("PATH".into(), String::new())].into();
    assert_eq!(agent.run(program), "True\n");
}

#[test]
fn a_running_step_locks_its_entry_and_its_checks_and_sessions_get_the_environment() {
    let agent = Agent::new();
    let timing = Timing {
        initial_delay: Duration::ZERO,
        period: 600 * SECOND,
        timeout: 60 * SECOND,
        failure_threshold: 1,
        success_threshold: 1,
        startup: Duration::ZERO,
    };
    let argv = ["python", "-c", "import greeting"].map(String::from);
    let checks = Checks { readiness: Some(Check { probe: Probe::Command(argv.to_vec()), timing }), liveness: None };
    let mut step = agent.start(Program { checks, ..command(&["sleep", "999"]) });
    assert_eq!(step.next("Readiness"), json!({"ExitCode": 0}));
    let mut session = Command::new(env!("CARGO_BIN_EXE_gpujob-executor"));
    testbed::run(session.args(["enter", ""]).args(argv).env("MESOS_SANDBOX", &step.dir.path), "").unwrap();

    let entry = File::open(&agent.cache_entries()[0]).unwrap();
    assert!(entry.try_lock().is_err());
    drop(step);
    assert!(entry.try_lock().is_ok());
}

#[test]
fn what_a_step_installs_or_removes_reaches_no_other_step() {
    let agent = Agent::new();
    let changes = "cd $VIRTUAL_ENV/lib/*/site-packages; echo >added.py; rm -f greeting/__init__.py || true";
    agent.run(script(&format!("python -c 'import greeting'; {changes}; python -c 'import added'")));
    assert_eq!(agent.run(script("ls $VIRTUAL_ENV/lib/*/site-packages")), "greeting\nown.pth\n");
    assert_eq!(agent.run(greeting()), "hello\n");
}

#[test]
fn without_a_cache_the_environment_is_unpacked_in_the_sandbox_and_the_log_says_why() {
    let mut agent = Agent::new();
    let check = |agent: &Agent, words| {
        let printed = agent.run(greeting());
        assert!(printed.contains(words) && printed.contains("hello\n") && printed.lines().count() == 2, "{printed}");
    };
    agent.python.cache_bytes = 1;
    check(&agent, "raise --python-cache-size");
    assert!(agent.cache_entries().is_empty());
    agent.python.cache_folder = "absent".into();
    check(&agent, "absent: No such file");
}

#[test]
fn a_step_does_not_start_without_its_interpreter_or_its_environment() {
    let mut agent = Agent::new();
    fs::remove_file(agent.dir.path.join("store").join(agent.python.environments[1].tree.digest.hex())).unwrap();
    let (report, _) = agent.start(greeting()).end();
    let Ending::NoUpload { why, has_expired: false } = &report.ending else { panic!("{report:?}") };
    assert!(why.starts_with("cannot read the Python environment"), "{why}");

    agent.python.environments.truncate(1);
    let (report, _) = agent.start(greeting()).end();
    assert_eq!(report.ending, Ending::OtherPlatform);
    assert!(report.log_tail.contains("built for cpython-2.0-vax-musl, and PATH here has cpython-3"), "{report:?}");
}

#[test]
fn a_step_that_waits_for_another_to_unpack_can_be_stopped_and_takes_over_if_that_one_is_killed() {
    let agent = Agent::new();
    agent.run(command(&["true"]));
    let complete = agent.cache_entries().remove(0);
    let unfinished = complete.with_extension("unfinished");
    fs::rename(complete, &unfinished).unwrap();
    let unpacker = File::open(&unfinished).unwrap();
    unpacker.lock().unwrap();

    let [mut stopped, mut patient] = [(); 2].map(|()| agent.start(greeting()));
    for step in [&stopped, &patient] {
        let waits = |line: &str| line.contains("->") && line.contains(&format!(" {} ", step.process.id()));
        until("the step to wait for the lock", || fs::read_to_string("/proc/locks").unwrap().lines().any(waits));
    }
    stopped.order(json!({"Stop": {"grace": null}}));
    assert_eq!(stopped.end().0.ending, Ending::StoppedEarly);
    drop(stopped);
    unpacker.unlock().unwrap();
    assert_eq!(patient.end().0.ending, SUCCESS);
    assert!(!unfinished.exists() && agent.cache_entries().len() == 1);
}

#[test]
fn a_build_can_use_and_stage_files_in_a_hidden_folder_with_their_bytecode() {
    let store = Workdir::default();
    let tree = store_tree(&store, Shape::File, &[("versions.txt", "six==1.0")]);
    let uses = vec![Use { path: ".gpujob-python/earlier.txt".into(), tree }];
    let artifacts = [("environment", ".gpujob-python/environment"), ("versions", ".gpujob-python/versions.txt")];
    let staging =
        Staging { artifacts: artifacts.map(|(name, path)| (name.into(), path.into())).into(), ..Staging::default() };
    let build = "cd .gpujob-python; cp earlier.txt versions.txt; mkdir -p environment/__pycache__; echo >$_/six.pyc";
    let program = Program { staging: Some(staging), ..script(build) };
    let mut step = Step::start_with_contents(program, Contents { uses, ..Contents::default() });
    assert_eq!(step.end().0.ending, SUCCESS);
    let pack = |tree| fs::read_to_string(step.dir.path.join(pack_file(tree))).unwrap();
    assert!(pack(0).contains("__pycache__/six.pyc") && pack(1).ends_with("six==1.0"));
}
