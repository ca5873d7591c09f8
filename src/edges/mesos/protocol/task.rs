//! Encodes one launch as the protobuf of a task: its resources, command and container.

use std::time::Duration;

use super::delivery::{Delivery, ExecutorLocation};
use super::resources::{encode_custom_piece, encode_piece};
use super::{checks, wire};
use gpujob_contract::gpu::LONGEST_CHECK_AFTER_STOP;
use gpujob_contract::instructions::Instructions;
use gpujob_contract::sandbox::{EXECUTOR_COMMAND, EXECUTOR_FILE, EXECUTOR_LINK, SANDBOX_IN_IMAGE, WORK_FOLDER};
use gpujob_core::api::Volume;
use gpujob_core::engine_io::TaskLaunch;
use gpujob_core::model::program::{DEFAULT_USER, Entrypoint, Program, Work};

/// The largest /dev/shm that Mesos can be asked for, since Mesos prints the bytes as a signed 32-bit number. A task
/// that needs more names no size, and gets the agent's default or else half of the agent's RAM. The executor
/// checks that this is enough.
const MAX_SHARED_MEMORY_MIB: u32 = 2047;
/// This label lets `gpujob logs` find an attempt that status no longer names.
pub const ATTEMPT_LABEL: &str = "gpujob.dev/attempt";
/// This label has the path in the task's container of the program that opens a session there.
pub const ENTRANCE_LABEL: &str = "gpujob.dev/entrance";
/// An agent that shuts the executor down gives it this much more than the step's grace, to check the GPUs and
/// report the end.
const SHUTDOWN_MARGIN: Duration = LONGEST_CHECK_AFTER_STOP.saturating_add(Duration::from_secs(2));
/// A folder that every Linux has and no step needs. See `own_work_folder`.
const UNUSED_FOLDER: &str = "/proc/tty";

pub fn encode(launch: &TaskLaunch, volume: Option<wire::Resource>, delivery: &Delivery) -> wire::Task {
    let program = &launch.program.0;
    let pieces = launch.pieces.iter().map(encode_piece);
    let custom_pieces = launch.custom_pieces.iter().map(encode_custom_piece);
    let attempt = wire::Label { key: ATTEMPT_LABEL.into(), value: Some(launch.attempt.to_string()) };
    let mut task = wire::Task {
        name: launch.name.clone(),
        id: launch.task.task_id.as_str().into(),
        agent_id: launch.task.agent_id.as_str().into(),
        resources: pieces.chain(custom_pieces).chain(volume).collect(),
        labels: wire::Labels { labels: vec![attempt] },
        kill_policy: wire::KillPolicy { grace: nanoseconds(program.grace) },
        ..Default::default()
    };
    match &program.work {
        Work::Step(instructions) => add_executor(&mut task, program, instructions, delivery),
        Work::Entrypoint(entrypoint) => add_entrypoint(&mut task, program, entrypoint),
    }
    task
}

fn nanoseconds(duration: Duration) -> wire::Nanoseconds {
    wire::Nanoseconds { count: duration.as_nanos().try_into().unwrap_or(i64::MAX) }
}

fn add_entrypoint(task: &mut wire::Task, program: &Program, entrypoint: &Entrypoint) {
    let variables = entrypoint.variables.clone().into_iter().map(|(name, value)| wire::Variable { name, value });
    let environment = wire::Environment { variables: variables.collect() };
    // Mesos runs the image's entrypoint when no program is named.
    task.command = Some(wire::Command { argv: entrypoint.arguments.clone(), environment, ..command(program) });
    task.container = container(program, program.mounts.iter().map(mount).collect());
    task.readiness = entrypoint.checks.readiness.as_ref().map(checks::encode_readiness);
    task.liveness = entrypoint.checks.liveness.as_ref().map(checks::encode_liveness);
}

fn add_executor(task: &mut wire::Task, program: &Program, instructions: &Instructions, delivery: &Delivery) {
    let mut command = command(program);
    let mut mounts = if instructions.contents.mounts.is_empty() { Vec::new() } else { vec![own_work_folder()] };
    mounts.extend(program.mounts.iter().map(mount));
    // A container starts in its sandbox, unless it has an image, which may name another folder.
    let sandbox = if program.image.is_some() { SANDBOX_IN_IMAGE } else { "." };
    // The name is random, so that no archive that the job downloads can replace the executor.
    let file = format!("{EXECUTOR_FILE}-{:016x}", fastrand::u64(..));
    command.program = Some(format!("{sandbox}/{file}"));
    command.argv = vec![EXECUTOR_COMMAND.into()];
    match &delivery.executor {
        ExecutorLocation::Fetched { url } => command.downloads.push(wire::Download {
            uri: url.clone(),
            executable: Some(true),
            extract: Some(false),
            cache: Some(true),
            output_file: Some(file),
        }),
        ExecutorLocation::Installed { path } if program.image.is_some() => {
            mounts.push(mount(&Volume { host_path: path.clone(), mount_path: file, read_only: Some(true) }));
        }
        ExecutorLocation::Installed { path } => command.program = Some(path.clone()),
    }
    task.executor = Some(wire::Executor {
        id: task.id.clone(),
        command,
        name: EXECUTOR_COMMAND.into(),
        container: container(program, mounts),
        shutdown_grace: nanoseconds(program.grace + SHUTDOWN_MARGIN),
    });
    let entrance = format!("{sandbox}/{EXECUTOR_LINK}");
    task.labels.labels.push(wire::Label { key: ENTRANCE_LABEL.into(), value: Some(entrance) });
    let mut instructions = instructions.clone();
    if instructions.contents.upload.is_some() || !instructions.contents.uses.is_empty() {
        instructions.contents.store_authorities.clone_from(&delivery.store_authorities);
    }
    task.data = Some(instructions.encode());
}

/// Has Mesos create the working directory for the task's user. Mesos would create it for root as the parent of a mount
/// point, and hands a new folder to the user only if that folder is itself mounted somewhere.
fn own_work_folder() -> wire::Mount {
    use wire::mount::{Mode, Source, source};
    let sandbox_path = source::SandboxPath { kind: source::sandbox_path::Kind::Own.into(), path: WORK_FOLDER.into() };
    let source =
        Source { kind: Some(source::Kind::SandboxPath.into()), sandbox_path: Some(sandbox_path), host_path: None };
    wire::Mount { container_path: UNUSED_FOLDER.into(), mode: Mode::ReadWrite.into(), source: Some(source) }
}

/// A command with the task's downloads and user, and no program yet.
fn command(program: &Program) -> wire::Command {
    let downloads = program.fetch.iter().map(|fetch| wire::Download {
        uri: fetch.uri.clone(),
        executable: fetch.executable,
        extract: fetch.extract,
        cache: fetch.cache,
        output_file: fetch.output_file.clone(),
    });
    // Do not name the default user. Mesos's fetcher switches to a named user even on an agent that does not switch
    // users, and then cannot write to the sandbox.
    let user = if program.user == DEFAULT_USER { None } else { Some(program.user.clone()) };
    wire::Command { downloads: downloads.collect(), user, shell: false, ..Default::default() }
}

fn container(program: &Program, mounts: Vec<wire::Mount>) -> Option<wire::Container> {
    let root = root_filesystem(program);
    let linux = shared_memory(program);
    if root.is_none() && linux.is_none() && mounts.is_empty() {
        return None;
    }
    // Always use Mesos's own containerizer, since the Docker containerizer allocates GPUs but does not expose them.
    Some(wire::Container { kind: wire::container::Kind::Mesos.into(), mounts, root, linux, terminal: None })
}

fn root_filesystem(program: &Program) -> Option<wire::container::Root> {
    let image = program.image.clone()?;
    let secret = |data| wire::Secret { kind: wire::secret::Kind::Value.into(), value: wire::secret::Value { data } };
    let docker = wire::image::Docker { name: image.name, config: image.docker_config.map(secret) };
    let image = wire::Image { kind: wire::image::Kind::Docker.into(), docker, cached: !image.always_pull };
    Some(wire::container::Root { image })
}

fn shared_memory(program: &Program) -> Option<wire::Linux> {
    let size = program.shared_memory_mib?;
    Some(wire::Linux {
        ipc: wire::linux::Ipc::Private.into(),
        shared_memory_mib: u32::try_from(size).ok().filter(|size| *size <= MAX_SHARED_MEMORY_MIB),
    })
}

fn mount(volume: &Volume) -> wire::Mount {
    use wire::mount::{Mode, Source, source};
    let host_path = Some(source::HostPath { path: volume.host_path.clone() });
    wire::Mount {
        container_path: volume.mount_path.clone(),
        mode: if volume.read_only == Some(true) { Mode::ReadOnly } else { Mode::ReadWrite }.into(),
        source: Some(Source { kind: Some(source::Kind::HostPath.into()), host_path, sandbox_path: None }),
    }
}
