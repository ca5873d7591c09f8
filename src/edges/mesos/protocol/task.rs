//! Encodes one launch as the protobuf of a task: its resources, command and container.

use super::delivery::Delivery;
use super::resources::{encode_custom_piece, encode_piece};
use super::{checks, wire};
use gpujob_core::api::Volume;
use gpujob_core::engine_io::TaskLaunch;
use gpujob_core::model::program::{DEFAULT_USER, Program};

/// The largest /dev/shm that Mesos can be asked for, since Mesos prints the bytes as a signed 32-bit number. A task
/// that needs more names no size, and gets the agent's default or else half of the agent's RAM. The task's wrapper
/// script checks that this is enough.
const MAX_SHARED_MEMORY_MIB: u32 = 2047;
/// This label lets `gpujob logs` find an attempt that status no longer names.
pub const ATTEMPT_LABEL: &str = "gpujob.dev/attempt";

pub fn encode(launch: &TaskLaunch, volume: Option<wire::Resource>, _delivery: &Delivery) -> wire::Task {
    let program = &launch.program.0;
    let pieces = launch.pieces.iter().map(encode_piece);
    let custom_pieces = launch.custom_pieces.iter().map(encode_custom_piece);
    let attempt = wire::Label { key: ATTEMPT_LABEL.into(), value: Some(launch.attempt.to_string()) };
    let grace = wire::Nanoseconds { count: program.grace.as_nanos().try_into().unwrap_or(i64::MAX) };
    wire::Task {
        name: launch.name.clone(),
        id: launch.task.task_id.as_str().into(),
        agent_id: launch.task.agent_id.as_str().into(),
        resources: pieces.chain(custom_pieces).chain(volume).collect(),
        labels: wire::Labels { labels: vec![attempt] },
        command: command(program),
        container: container(program),
        readiness: program.checks.readiness.as_ref().map(checks::encode_readiness),
        liveness: program.checks.liveness.as_ref().map(checks::encode_liveness),
        kill_policy: wire::KillPolicy { grace },
    }
}

fn command(program: &Program) -> wire::Command {
    let downloads = program.fetch.iter().map(|fetch| wire::Download {
        uri: fetch.uri.clone(),
        executable: fetch.executable,
        extract: fetch.extract,
        cache: fetch.cache,
        output_file: fetch.output_file.clone(),
    });
    let variables = program.environment.iter().cloned().map(|(name, value)| wire::Variable { name, value });
    // Mesos runs the image's entrypoint when no program is named.
    let executable = if program.entrypoint { None } else { program.argv.first().cloned() };
    // Do not name the default user. Mesos's fetcher switches to a named user even on an agent that does not switch
    // users, and then cannot write to the sandbox.
    let user = if program.user == DEFAULT_USER { None } else { Some(program.user.clone()) };
    wire::Command {
        downloads: downloads.collect(),
        environment: wire::Environment { variables: variables.collect() },
        program: executable,
        user,
        shell: false,
        argv: program.argv.clone(),
    }
}

fn container(program: &Program) -> Option<wire::Container> {
    let root = root_filesystem(program);
    let linux = shared_memory(program);
    let mounts: Vec<_> = program.mounts.iter().map(mount).collect();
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
        source: Some(Source { kind: Some(source::Kind::HostPath.into()), host_path }),
    }
}
