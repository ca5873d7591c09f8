//! Builds what a task runs. Users' text enters the wrapper only through `quote`, or as an argument.

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::io::{JobRef, Program};
use super::references::Inputs;
use super::resources::{Amounts, Kind};
use super::spec::paths::{SANDBOX_NAMES, WORKSPACE_MOUNT};
use super::spec::{Action, StepPlan, WorkspacePlan};
use crate::api::Volume;

const SUPERVISOR: &str = include_str!("supervisor.sh");
/// Linux's limit on one argument, in which the executor passes on the command and, twice, the environment.
const ARGUMENT_LIMIT: usize = 128 * 1024;
/// Room for the variables that Mesos and the controller add, and with an image for its variables and mounts too.
const HOST_RESERVE: usize = 8 * 1024;
const IMAGE_RESERVE: usize = 20 * 1024;
/// The JSON around one variable.
const VARIABLE_OVERHEAD: usize = 38;

/// The facts of one launch.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub job: JobRef,
    pub number: u32,
    pub run: u32,
    pub given: Amounts,
}

pub fn run_folder(run: u32) -> String {
    format!("run-{run}")
}

pub fn build(step: &StepPlan, inputs: &Inputs, attempt: &Attempt) -> Program {
    let (argv, mut environment) = command(step, inputs, attempt.run);
    environment.extend(
        [
            ("NAME", attempt.job.name.clone()),
            ("NAMESPACE", attempt.job.namespace.clone()),
            ("STEP", step.name.clone()),
            ("ATTEMPT", attempt.number.to_string()),
            ("CPUS", Kind::Cpu.format(attempt.given[Kind::Cpu])),
            ("MEMORY_MIB", (attempt.given[Kind::Memory] / 1000).to_string()),
            ("GPUS", Kind::Gpu.format(attempt.given[Kind::Gpu])),
        ]
        .map(|(name, value)| (format!("GPUJOB_{name}"), value)),
    );
    let mut mounts = step.volumes.clone();
    if let (Some(WorkspacePlan::Shared(folder)), Some(_)) = (&step.workspace, &step.image) {
        mounts.push(Volume { host_path: folder.clone(), mount_path: WORKSPACE_MOUNT.into(), read_only: None });
    }
    Program {
        argv,
        entrypoint: step.is_entrypoint(),
        environment,
        user: step.user.clone(),
        grace: step.grace,
        image: step.image.clone(),
        docker_config: inputs.docker_config.clone(),
        fetch: step.fetch.clone(),
        mounts,
        shared_memory_mib: step.shared_memory_mib,
    }
}

/// Mesos mounts only a folder that exists, and only a task outside the image can create it.
pub fn prepare_workspace(step: &StepPlan, folder: &str) -> Program {
    let argv = ["/bin/sh", "-c", &make_shared_folder(folder)].map(String::from).into();
    Program { argv, user: step.user.clone(), ..Program::default() }
}

/// Without `-p`, so that an agent that lacks the shared mount fails rather than writing to its own disk.
fn make_shared_folder(folder: &str) -> String {
    format!("[ -d {0} ] || mkdir {0} || [ -d {0} ]", quote(folder))
}

pub fn check_size(step: &StepPlan, inputs: &Inputs) -> Result<(), String> {
    let (argv, environment) = command(step, inputs, u32::MAX);
    let variables = environment.iter().map(|(name, value)| 2 * (name.len() + json_size(value) + VARIABLE_OVERHEAD));
    let size: usize = argv.iter().map(|argument| json_size(argument) + 3).chain(variables).sum();
    let limit = ARGUMENT_LIMIT - if step.image.is_some() { IMAGE_RESERVE } else { HOST_RESERVE };
    if size <= limit {
        return Ok(());
    }
    Err(format!(
        "is too large for Mesos to launch: its script or command, files and env (which counts twice) take {} KiB of at \
         most {} KiB; download large content with fetch",
        size.div_ceil(1024),
        limit / 1024
    ))
}

fn json_size(text: &str) -> usize {
    let size = |byte| match byte {
        b'"' | b'\\' | b'/' | b'\n' | b'\r' | b'\t' => 2,
        ..b' ' | 0x7f => 6,
        _ => 1,
    };
    text.bytes().map(size).sum()
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The task's argument list and the user's share of its environment.
fn command(step: &StepPlan, inputs: &Inputs, run: u32) -> (Vec<String>, Vec<(String, String)>) {
    let mut lines = vec!["set -e".to_owned()];
    enter_working_directory(step, run, &mut lines);
    for (name, content) in &inputs.files {
        write_file(name, content, &mut lines);
    }
    let arguments = match &step.action {
        Action::Entrypoint(arguments) => return (arguments.clone(), inputs.environment.clone().into_iter().collect()),
        Action::Command(argv) => argv.clone(),
        Action::Script(script) => prepare_script(&step.name, script, &mut lines),
    };
    // The executor inherits the task's environment and may be root, so every variable passes it under another name.
    let mut environment = Vec::new();
    for (index, (name, value)) in inputs.environment.iter().enumerate() {
        lines.push(format!("export {name}=\"$GPUJOB_{index}\"; unset GPUJOB_{index}"));
        environment.push((format!("GPUJOB_{index}"), value.clone()));
    }
    let supervisor = SUPERVISOR.lines().map(str::trim).filter(|line| !line.starts_with('#')).collect::<Vec<_>>();
    let wrapper = format!("gpujob_main() {{\n{}\nexec \"$@\"\n}}\n{}", lines.join("\n"), supervisor.join("\n"));
    ([vec!["/bin/sh".into(), "-c".into(), wrapper, "gpujob".into()], arguments].concat(), environment)
}

fn enter_working_directory(step: &StepPlan, run: u32, lines: &mut Vec<String>) {
    lines.push("cd \"$MESOS_SANDBOX\"".into());
    if let Some(workspace) = &step.workspace {
        let root = match workspace {
            WorkspacePlan::Shared(folder) if step.image.is_none() => {
                lines.push(make_shared_folder(folder));
                quote(folder)
            }
            _ => WORKSPACE_MOUNT.into(),
        };
        lines.push(format!("cd -P {root}; mkdir -p {0}; cd ./{0}", run_folder(run)));
        bring_from_sandbox(step, lines);
    }
    lines.push("export GPUJOB_WORKSPACE=\"$PWD\"".into());
}

/// Mesos puts downloads and relative mounts in the sandbox, but the step expects them in its working directory.
fn bring_from_sandbox(step: &StepPlan, lines: &mut Vec<String>) {
    let mounts = step.volumes.iter().map(|volume| volume.mount_path.as_str()).filter(|path| !path.starts_with('/'));
    if !step.fetch.is_empty() {
        let kept = SANDBOX_NAMES.into_iter().chain(mounts.clone().filter_map(|path| path.split('/').next()));
        lines.push(format!(
            "for gpujob_file in \"$MESOS_SANDBOX\"/* \"$MESOS_SANDBOX\"/.[!.]* \"$MESOS_SANDBOX\"/..?*; do\n\
             case ${{gpujob_file##*/}} in {}) continue;; esac\n\
             if [ -e \"$gpujob_file\" ]; then cp -RPf \"$gpujob_file\" .; rm -rf \"$gpujob_file\" || :; fi\ndone",
            kept.map(quote).collect::<Vec<_>>().join("|")
        ));
    }
    for path in mounts {
        make_parent(path, lines);
        let (link, target) = (quote(&format!("./{path}")), quote(path));
        lines.push(format!("if [ -L {link} ]; then rm {link}; elif [ -e {link} ]; then rmdir {link}; fi"));
        lines.push(format!("ln -s \"$MESOS_SANDBOX\"/{target} {link}"));
    }
}

fn make_parent(path: &str, lines: &mut Vec<String>) {
    if let Some((parent, _)) = path.rsplit_once('/') {
        lines.push(format!("mkdir -p {}", quote(&format!("./{parent}"))));
    }
}

fn write_file(name: &str, content: &[u8], lines: &mut Vec<String>) {
    make_parent(name, lines);
    let path = quote(&format!("./{name}"));
    let encoded = format!("{} | base64 -d", quote(&BASE64_STANDARD.encode(content)));
    // Plain text needs nothing beyond the shell, so it is preferred unless its escapes make it much larger.
    let plain = str::from_utf8(content).ok().filter(|text| !text.contains('\0')).map(quote);
    let source = plain.filter(|plain| json_size(plain) <= encoded.len() + 1024).unwrap_or(encoded);
    lines.push(format!("printf %s {source} >{path}"));
    if content.starts_with(b"#!") {
        lines.push(format!("chmod +x {path}"));
    }
}

/// The file lies in the working directory so that Python can import its neighbours. The `#!` line is read here, since
/// the file system may be mounted noexec.
fn prepare_script(step: &str, script: &str, lines: &mut Vec<String>) -> Vec<String> {
    let name = format!(".gpujob-{step}");
    write_file(&name, script.as_bytes(), lines);
    let file = format!("./{name}");
    match script.strip_prefix("#!").and_then(|rest| rest.lines().next()).map(str::trim).filter(|line| !line.is_empty())
    {
        Some(line) => match line.split_once([' ', '\t']) {
            Some((interpreter, argument)) => vec![interpreter.into(), argument.trim().into(), file],
            None => vec![line.into(), file],
        },
        None => {
            let choose = r#"if gpujob_bash=$(command -v bash); then set -- "$gpujob_bash" -eo pipefail "$1"; else set -- /bin/sh -e "$1"; fi"#;
            lines.push(choose.into());
            vec![file]
        }
    }
}
