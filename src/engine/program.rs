//! Builds what a task runs. Users' text enters the wrapper only through `quote`, or as an argument.

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::io::{JobRef, Program};
use super::references::Inputs;
use super::resources::{Amounts, Kind};
use super::spec::paths::{LINKED_MOUNTS, SANDBOX_NAMES, WORKSPACE_MOUNT};
use super::spec::{Action, StepPlan, WorkspacePlan};
use crate::api::Volume;

/// A name in the working directory that no other task uses.
const SCRATCH: &str = "\".gpujob-$MESOS_EXECUTOR_ID\"";
const SUPERVISOR: &str = include_str!("supervisor.sh");
/// Linux's limit on one argument, in which the executor passes on the command and, twice, the environment.
const ARGUMENT_LIMIT: usize = 128 * 1024;
/// Room for the variables that Mesos and the controller add, and with an image for its variables and mounts too.
const HOST_RESERVE: usize = 8 * 1024;
const IMAGE_RESERVE: usize = 20 * 1024;
/// The JSON around one variable.
const VARIABLE_OVERHEAD: usize = 38;

const DOWNLOAD_OVERHEAD: usize = 80;
const HOST_NAME: usize = 64;

/// The facts of one launch.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub job: JobRef,
    pub number: u32,
    pub run: u32,
    pub given: Amounts,
    pub variables: Vec<(String, String)>,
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
    environment.extend(attempt.variables.iter().cloned());
    let mut mounts = step.volumes.clone();
    linked_mounts(step).for_each(|(index, _)| mounts[index].mount_path = format!("{LINKED_MOUNTS}/{index}"));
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
    format!("[ -d {0} ] || mkdir -m 750 {0} || [ -d {0} ]", quote(folder))
}

pub fn check_size(step: &StepPlan, inputs: &Inputs) -> Result<(), String> {
    let (argv, environment) = command(step, inputs, u32::MAX);
    let variables = environment.iter().map(|(name, value)| 2 * (name.len() + json_size(value) + VARIABLE_OVERHEAD));
    let size: usize = argv.iter().map(|argument| json_size(argument) + 3).chain(variables).sum();
    let downloads = step
        .fetch
        .iter()
        .map(|fetch| json_size(&fetch.uri) + fetch.output_file.as_deref().map_or(0, json_size) + DOWNLOAD_OVERHEAD);
    let value = step.array.iter().flat_map(|array| &array.values).map(|value| json_size(value)).max().unwrap_or(0);
    let size = size + downloads.sum::<usize>() + 2 * (value + step.nodes.unwrap_or(0) as usize * HOST_NAME);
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
    let mut lines = vec!["set -e".to_owned(), "export GPUJOB_MARK=\"$MESOS_EXECUTOR_ID;\"".into()];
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
        lines.push(format!("cd -P {root}; mkdir -p -m 750 {0}; cd ./{0}", run_folder(run)));
        bring_from_sandbox(step, lines);
    }
    lines.push("export GPUJOB_WORKSPACE=\"$PWD\"".into());
}

/// With a workspace, a relative mount lies aside in the sandbox, and the working directory gets a link to it.
pub fn linked_mounts(step: &StepPlan) -> impl Iterator<Item = (usize, &str)> {
    let paths = step.volumes.iter().map(|volume| volume.mount_path.as_str()).enumerate();
    paths.filter(|(_, path)| step.workspace.is_some() && !path.starts_with('/'))
}

/// Mesos puts downloads and relative mounts in the sandbox, but the step expects them in its working directory. Other
/// indexes or ranks may be reading there, so each file is renamed into place. Nothing in the sandbox is deleted, since
/// a volume could be mounted anywhere in it.
fn bring_from_sandbox(step: &StepPlan, lines: &mut Vec<String>) {
    if !step.fetch.is_empty() {
        lines.push(format!(
            r#"mkdir {SCRATCH}
for gpujob_file in "$MESOS_SANDBOX"/* "$MESOS_SANDBOX"/.[!.]* "$MESOS_SANDBOX"/..?*; do
case ${{gpujob_file##*/}} in {}) continue;; esac
if [ -e "$gpujob_file" ]; then cp -RP "$gpujob_file" {SCRATCH}; fi
done
(cd {SCRATCH}; find . -type d -exec chmod u+w {{}} + -exec sh -ec 'for d; do mkdir -p "../$d"; done' sh {{}} +
find . ! -type d -exec sh -ec 'for f; do mv -f "$f" "../${{f%/*}}/"; done' sh {{}} +)
rm -rf {SCRATCH}"#,
            SANDBOX_NAMES.join("|")
        ));
    }
    for (index, path) in linked_mounts(step) {
        make_parent(path, lines);
        let (link, target) = (quote(&format!("./{path}")), format!("\"$MESOS_SANDBOX/{LINKED_MOUNTS}/{index}\""));
        lines.push(format!("if [ \"$(readlink {link})\" != {target} ]; then"));
        lines.push(format!("if [ -L {link} ]; then rm -f {link}; elif [ -e {link} ]; then rmdir {link}; fi"));
        lines.push(format!("ln -sn {target} {link} || [ -L {link} ]; fi"));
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
    lines.push(format!("printf %s {source} >{SCRATCH}"));
    if content.starts_with(b"#!") {
        lines.push(format!("chmod +x {SCRATCH}"));
    }
    lines.push(format!("mv -f {SCRATCH} {path}"));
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
