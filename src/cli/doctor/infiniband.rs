//! The check on whether an agent's flags let steps use InfiniBand.
//!
//! Flags do not show whether a host has an adapter. So only a setup that is begun and incomplete gets a warning.

use serde::Deserialize;

use super::agent_flags::{has_isolator, value};
use super::finding::Finding;
use gpujob_edges::mesos::operator::Flags;

const CHECK: &str = "infiniband";
const FOLDER: &str = "/dev/infiniband/";
/// Each adapter has one such device, through which a program uses it.
const VERBS_DEVICE: &str = "/dev/infiniband/uverbs";

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllowedDevices {
    allowed_devices: Vec<AllowedDevice>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllowedDevice {
    device: Device,
    access: Access,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Device {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Access {
    read: bool,
    write: bool,
}

pub fn check(flags: &Flags) -> Option<Finding> {
    let runs_images = has_isolator(flags, "docker/runtime");
    if !runs_images && !has_isolator(flags, "cgroups/devices") {
        return None;
    }
    let listed: AllowedDevices = serde_json::from_str(value(flags, "allowed_devices")).unwrap_or_default();
    let mut devices = listed.allowed_devices;
    devices.retain(|allowed| allowed.device.path.starts_with(FOLDER));
    if devices.is_empty() {
        let message =
            "not set up, so NCCL uses TCP between nodes; if the hosts have InfiniBand or RoCE, see docs/mesos.md";
        return Some(Finding::ok(CHECK, message));
    }
    let has_verbs = devices.iter().any(|allowed| allowed.device.path.starts_with(VERBS_DEVICE));
    if !has_verbs || !devices.iter().all(|allowed| allowed.access.read && allowed.access.write) {
        return Some(Finding::warning(
            CHECK,
            "--allowed_devices names /dev/infiniband, but does not let steps use the adapters, so NCCL uses TCP",
            "list every /dev/infiniband/uverbs* and /dev/infiniband/rdma_cm there, with read and write access",
        ));
    }
    if runs_images && !has_isolator(flags, "linux/devices") {
        let message = "a step with an image has no /dev/infiniband, so its NCCL uses TCP";
        return Some(Finding::warning(CHECK, message, "add linux/devices to --isolation"));
    }
    Some(Finding::ok(CHECK, "steps may use the adapters; flags do not show whether a step's `ulimit -l` is unlimited"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Level;

    #[test]
    fn only_a_setup_that_is_begun_and_incomplete_is_a_warning() {
        // Mesos escapes the slashes when it prints the flag.
        let allowing = |path: &str, write: bool| {
            let device = serde_json::json!({"device": {"path": path}, "access": {"read": true, "write": write}});
            serde_json::json!({"allowed_devices": [device]}).to_string().replace('/', "\\/")
        };
        let (verbs, images) = ("/dev/infiniband/uverbs0", "cgroups/devices,docker/runtime,linux/devices");
        for (isolation, allowed, level, says) in [
            (images, String::new(), Level::Ok, "not set up"),
            (images, allowing("/dev/kfd", true), Level::Ok, "not set up"),
            (images, allowing(verbs, true), Level::Ok, "may use"),
            ("cgroups/all", allowing(verbs, true), Level::Ok, "may use"),
            (images, allowing(verbs, false), Level::Warning, "does not let"),
            (images, allowing("/dev/infiniband/rdma_cm", true), Level::Warning, "does not let"),
            ("cgroups/devices,docker/runtime", allowing(verbs, true), Level::Warning, "with an image"),
        ] {
            let flags = [("isolation".into(), isolation.into()), ("allowed_devices".into(), allowed.clone())].into();
            let finding = check(&flags).unwrap();
            assert!(finding.level == level && finding.message.contains(says), "{allowed}: {}", finding.message);
        }
        assert!(check(&[("isolation".into(), "posix/cpu".into())].into()).is_none());
    }
}
