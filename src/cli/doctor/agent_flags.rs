//! The checks on the flags that an agent was started with.

use std::path::Path;

use super::finding::Finding;
use gpujob_contract::sandbox::SANDBOX_IN_IMAGE;
use gpujob_edges::mesos::operator::Flags;

/// Mesos's default, which is too short to pull any CUDA image, or to fetch a data set.
const DEFAULT_REGISTRATION_TIMEOUT: &str = "1mins";

/// `is_unfenced` says that the agent has the attribute `gpu_isolation:none`.
pub fn check_flags(flags: &Flags, has_gpus: bool, is_unfenced: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !lists(flags, "containerizers", "mesos") {
        let fix = "add mesos to --containerizers";
        findings.push(Finding::error("isolators", "steps need the Mesos containerizer", fix));
    }
    if has_gpus {
        findings.extend(check_gpu_isolation(flags, is_unfenced));
    }
    if !value(flags, "default_container_shm_size").is_empty() {
        findings.push(Finding::warning(
            "isolators",
            "resources.sharedMemory of 2Gi or more gets only --default_container_shm_size, so such steps fail",
            "remove --default_container_shm_size",
        ));
    }
    findings.extend(check_isolators(flags));
    findings.extend(check_images(flags));
    if value(flags, "executor_registration_timeout") == DEFAULT_REGISTRATION_TIMEOUT {
        let message = "a step's fetch and the pull of its image may together take only a minute";
        findings.push(Finding::warning("executor", message, "set --executor_registration_timeout=30mins"));
    }
    findings
}

/// An agent with GPUs needs either the isolator `gpu/nvidia` or the attribute `gpu_isolation:none`, but not both.
fn check_gpu_isolation(flags: &Flags, is_unfenced: bool) -> Vec<Finding> {
    match (has_isolator(flags, "gpu/nvidia"), is_unfenced) {
        (true, false) => Vec::new(),
        (false, true) => check_unfenced_devices(flags),
        (false, false) => vec![Finding::error(
            "gpus",
            "GPUs are offered without gpu/nvidia or gpu_isolation:none, so every task can open all of them and two will share one",
            "add filesystem/linux,cgroups/devices,gpu/nvidia to --isolation, or gpu_isolation:none to --attributes",
        )],
        (true, true) => vec![Finding::error(
            "gpus",
            "gpu/nvidia fences the GPUs, so the indexes that gpu_isolation:none hands out name the wrong ones",
            "remove gpu_isolation:none from --attributes",
        )],
    }
}

/// Without `gpu/nvidia`, other flags must let a task open the GPUs' device files.
fn check_unfenced_devices(flags: &Flags) -> Vec<Finding> {
    let mut findings = Vec::new();
    let allows_devices = !value(flags, "allowed_devices").is_empty();
    if has_isolator(flags, "cgroups/devices") && !allows_devices {
        findings.push(Finding::error(
            "gpus",
            "with gpu_isolation:none, cgroups/devices denies every step the GPUs that it books",
            "list the GPUs' device files in --allowed_devices",
        ));
    }
    let images_get_devices = has_isolator(flags, "linux/devices") && allows_devices;
    if has_isolator(flags, "docker/runtime") && !images_get_devices {
        findings.push(Finding::warning(
            "gpus",
            "with gpu_isolation:none, a step with an image books GPUs but has no device files for them",
            "add linux/devices to --isolation, and list the GPUs' device files in --allowed_devices",
        ));
    }
    findings
}

fn check_isolators(flags: &Flags) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut require = |isolators: &[&str], consequence: &str| {
        let missing: Vec<&str> = isolators.iter().copied().filter(|name| !has_isolator(flags, name)).collect();
        if !missing.is_empty() {
            let missing = missing.join(",");
            let message = format!("without {missing}, {consequence}");
            findings.push(Finding::warning("isolators", message, format!("add {missing} to --isolation")));
        }
    };
    require(&["cgroups/cpu", "cgroups/mem"], "a step can use more CPU and memory than it asked for");
    require(&["filesystem/linux", "docker/runtime"], "steps with an image will fail");
    require(&["namespaces/ipc"], "resources.sharedMemory is ignored");
    require(&["disk/du"], "a step can use more disk than it asked for");
    findings
}

fn check_images(flags: &Flags) -> Option<Finding> {
    if !has_isolator(flags, "docker/runtime") {
        return None;
    }
    if !lists(flags, "image_providers", "docker") {
        return Some(Finding::warning("isolators", "no Docker image can be pulled", "set --image_providers=docker"));
    }
    let sandbox = flags.get("sandbox_directory")?;
    if Path::new(sandbox) != Path::new(SANDBOX_IN_IMAGE) {
        let message =
            format!("the sandbox is at {sandbox} in an image, so steps with an image cannot start the executor");
        return Some(Finding::error("executor", message, format!("set --sandbox_directory={SANDBOX_IN_IMAGE}")));
    }
    None
}

/// A fetched executor refuses an agent's token, since the task's user can replace the cached file.
pub fn check_fetched_executor(flags: &Flags) -> Option<Finding> {
    if value(flags, "authenticate_http_executors") != "true" {
        return None;
    }
    Some(Finding::error(
        "executor",
        "a fetched executor runs no step on an agent that authenticates executors, and the controller has no --executor-path",
        "as root on every agent, run `gpujob executor --write /usr/local/bin/gpujob-executor`, and give that path to the \
         controller's --executor-path (executorPath in the chart)",
    ))
}

/// A flag that is not set reads as empty.
pub fn value<'a>(flags: &'a Flags, flag: &str) -> &'a str {
    flags.get(flag).map_or("", String::as_str)
}

fn lists(flags: &Flags, flag: &str, item: &str) -> bool {
    value(flags, flag).split(',').any(|listed| listed.trim().eq_ignore_ascii_case(item))
}

pub fn has_isolator(flags: &Flags, isolator: &str) -> bool {
    lists(flags, "isolation", isolator)
        || (isolator.starts_with("cgroups/") && lists(flags, "isolation", "cgroups/all"))
}

/// A missing flag is an error, since one namespace's steps could then read another's data.
pub fn check_tenant_isolation(flags: &Flags) -> Vec<Finding> {
    let mut findings = Vec::new();
    if value(flags, "switch_user") == "false" {
        let message = "every step runs as the agent's own user, and so can read every namespace's secrets and files";
        findings.push(Finding::error("users", message, "run the agent as root, with --switch_user"));
    }
    for (isolator, consequence) in [
        ("namespaces/pid", "a step can read other tasks' commands, and the secrets of entrypoint steps, in /proc"),
        ("linux/nnp", "a setuid program in a step's image makes the step root"),
    ] {
        if !has_isolator(flags, isolator) {
            let message = format!("without {isolator}, {consequence}");
            findings.push(Finding::error("isolators", message, format!("add {isolator} to --isolation")));
        }
    }
    if value(flags, "authenticate_http_executors") != "true" {
        findings.push(Finding::error(
            "authentication",
            "a step can pose as another task's executor, and is then sent that task's secrets",
            "start the agent with --http_command_executor, --authenticate_http_executors, --jwt_secret_key and --acls",
        ));
    } else if !flags.contains_key("acls") {
        findings.push(Finding::error(
            "authentication",
            "without ACLs, the token of any task's executor opens the agent's whole API",
            "start the agent with --acls='{}'",
        ));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Level;

    #[test]
    fn the_documented_gpu_agent_is_well_unless_it_also_claims_to_be_unfenced() {
        let flags = [
            ("containerizers", "docker,mesos"),
            ("image_providers", "DOCKER"),
            ("executor_registration_timeout", "30mins"),
            ("isolation", "cgroups/all,filesystem/linux,docker/runtime,namespaces/ipc,disk/du,gpu/nvidia"),
        ];
        let flags = flags.map(|(name, value)| (name.into(), value.into())).into();
        assert!(check_flags(&flags, true, false).is_empty());
        assert!(matches!(&check_flags(&flags, true, true)[..], [one] if one.message.contains("wrong ones")));
    }

    #[test]
    fn another_sandbox_directory_is_an_error_only_where_images_run() {
        let check = |isolation: &str, sandbox: &str| {
            let flags = [("isolation", isolation), ("image_providers", "docker"), ("sandbox_directory", sandbox)];
            check_images(&flags.map(|(name, value)| (name.into(), value.into())).into()).map(|finding| finding.level)
        };
        assert!(check("docker/runtime", "/sandbox") == Some(Level::Error));
        assert!(check("docker/runtime", "/mnt/mesos/sandbox/").is_none());
        assert!(check("posix/cpu", "/sandbox").is_none());
    }

    #[test]
    fn each_flag_that_keeps_namespaces_apart_is_an_error_when_it_is_missing() {
        let safe = [
            ("switch_user", "true"),
            ("isolation", "namespaces/pid,linux/nnp"),
            ("authenticate_http_executors", "true"),
            ("acls", ""),
        ];
        let safe: Flags = safe.map(|(name, value)| (name.into(), value.into())).into();
        assert!(check_tenant_isolation(&safe).is_empty());
        for (flag, changed, fix) in [
            ("switch_user", Some("false"), "agent's own user"),
            ("isolation", Some("linux/nnp"), "namespaces/pid"),
            ("isolation", Some("namespaces/pid"), "linux/nnp"),
            ("authenticate_http_executors", Some("false"), "pose as"),
            ("acls", None, "without ACLs"),
        ] {
            let mut flags = safe.clone();
            flags.remove(flag);
            flags.extend(changed.map(|value| (flag.into(), value.into())));
            let findings = check_tenant_isolation(&flags);
            assert!(matches!(&findings[..], [one] if one.level == Level::Error && one.message.contains(fix)), "{flag}");
        }
    }
}
