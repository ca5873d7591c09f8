//! Makes sure that a step with GPUs finds them: the agent's driver comes first, and only its vendor's variable is set.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::gpus::{AMD_DEVICE, NVIDIA_PROGRAMS};
use gpujob_contract::gpu::{DRIVER_LIBRARIES, GpuVendor};
use gpujob_contract::instructions::{Gpus, Program};
use gpujob_contract::text;

type Variables = BTreeMap<OsString, OsString>;

const NVIDIA_DEVICE: &str = "/dev/nvidiactl";
const DRIVER_LIBRARY: &str = "libcuda.so.1";
/// A job can mount a driver of its own at one of these.
const SYSTEM_LIBRARIES: [&str; 4] =
    ["/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib"];
const GLIBC_LOADERS: [&str; 2] = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"];
const MUSL_LOADERS: [&str; 2] = ["/lib/ld-musl-x86_64.so.1", "/lib/ld-musl-aarch64.so.1"];
const OTHER_IMAGE: &str = "use an image with a recent glibc, such as one built on Debian or Ubuntu";

fn exists(path: &str) -> bool {
    Path::new(path).exists()
}

fn has_gpus_in_image(program: &Program) -> bool {
    program.gpus.count > 0 && program.user_in_image.is_some()
}

/// The vendor that the agent names, or else the only one whose driver has a device file.
pub fn vendor(gpus: &Gpus) -> Option<GpuVendor> {
    gpus.vendor.or(match (exists(NVIDIA_DEVICE), exists(AMD_DEVICE)) {
        (true, false) => Some(GpuVendor::Nvidia),
        (false, true) => Some(GpuVendor::Amd),
        _ => None,
    })
}

/// The controller sets both vendors' variables on an agent that names no vendor. HIP would apply one list after the
/// other, and find no GPU but number 0.
pub fn keep_own_vendors_variables(variables: &mut Variables, gpus: &Gpus) {
    if gpus.count == 0 || gpus.indexes.is_none() {
        return;
    }
    match vendor(gpus) {
        Some(GpuVendor::Amd) => {
            variables.remove(OsStr::new("CUDA_VISIBLE_DEVICES"));
        }
        Some(GpuVendor::Nvidia) => {
            variables.remove(OsStr::new("ROCR_VISIBLE_DEVICES"));
        }
        None => {}
    }
}

/// Puts the driver's libraries ahead of all others, whatever the image and the job have set. Mesos puts the image's
/// `compat` folder first, whose library fails on any driver that is newer than the image.
pub fn put_first(variables: &mut Variables, program: &Program) {
    if !has_gpus_in_image(program) {
        return;
    }
    let joined =
        |parts: [&OsStr; 2]| Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(OsStr::new(":"));
    let libraries = variables.entry("LD_LIBRARY_PATH".into()).or_default();
    *libraries = joined([DRIVER_LIBRARIES.join(":").as_ref(), libraries]);
    if let Some(programs) = variables.get_mut(OsStr::new("PATH"))
        && !env::split_paths(programs).any(|folder| folder == Path::new(NVIDIA_PROGRAMS))
    {
        *programs = joined([programs, NVIDIA_PROGRAMS.as_ref()]);
    }
}

/// The error says why the image cannot use its GPUs. A program would then run on the CPU, and most say nothing of it.
pub fn check(variables: &Variables, program: &Program) -> Result<(), String> {
    if !has_gpus_in_image(program) {
        return Ok(());
    }
    let device = if program.gpus.vendor == Some(GpuVendor::Amd) { AMD_DEVICE } else { NVIDIA_DEVICE };
    if program.gpus.vendor.is_some() && !exists(device) {
        return Err(format!(
            "the agent gives images no {device}; have its operator run `gpujob doctor`, or run the step without an image"
        ));
    }
    let is_fenced = program.gpus.indexes.is_none() && exists(NVIDIA_DEVICE);
    if !is_fenced && vendor(&program.gpus) != Some(GpuVendor::Nvidia) {
        return Ok(());
    }
    let search_path = variables.get(OsStr::new("LD_LIBRARY_PATH")).cloned().unwrap_or_default();
    let folders = env::split_paths(&search_path).chain(SYSTEM_LIBRARIES.map(PathBuf::from));
    // The library in CUDA's `stubs` is only for linking.
    let candidates = folders.filter(|folder| !folder.ends_with("stubs")).map(|folder| folder.join(DRIVER_LIBRARY));
    let libraries = Vec::from_iter(candidates.filter(|library| library.exists()));
    if !libraries.is_empty() {
        return load_any(&libraries, &search_path);
    }
    if is_fenced {
        Err("Mesos adds the GPU driver only to an image that asks for it; put `ENV NVIDIA_VISIBLE_DEVICES=all` in its \
             Dockerfile, or have the controller run with --image-proxy"
            .into())
    } else {
        Err(format!(
            "the image has no {DRIVER_LIBRARY}, and Mesos adds none on an agent without gpu/nvidia; mount the agent's \
             with `volumes`, and name its folder in LD_LIBRARY_PATH"
        ))
    }
}

/// Has the image's own loader try the libraries, of which one can be for 32 bits. An image whose loader is elsewhere, as
/// with Nix, is given the benefit of the doubt.
fn load_any(libraries: &[PathBuf], search_path: &OsStr) -> Result<(), String> {
    let Some(loader) = GLIBC_LOADERS.into_iter().find(|loader| exists(loader)) else {
        if MUSL_LOADERS.into_iter().any(exists) {
            return Err(format!(
                "the image is built on musl, as Alpine is, which cannot load the GPU driver; {OTHER_IMAGE}"
            ));
        }
        return Ok(());
    };
    let mut complaint = String::new();
    for library in libraries {
        let mut command = Command::new(loader);
        command.arg("--list").arg(library).env_clear().env("LD_LIBRARY_PATH", search_path).stdin(Stdio::null());
        match command.output() {
            Ok(output) if !output.status.success() => complaint = text::line(&String::from_utf8_lossy(&output.stderr)),
            _ => return Ok(()),
        }
    }
    Err(format!("the image cannot load the GPU driver ({complaint}); {OTHER_IMAGE}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_libraries_come_first_and_its_programs_are_added_once() {
        let gpus = Gpus { count: 1, ..Gpus::default() };
        let program = Program { gpus, user_in_image: Some("ada".into()), ..Program::default() };
        for (name, before, after) in [
            ("PATH", "/usr/local/nvidia/bin/:/bin", "/usr/local/nvidia/bin/:/bin"),
            ("PATH", "/bin", "/bin:/usr/local/nvidia/bin"),
            ("LD_LIBRARY_PATH", "", "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"),
            ("LD_LIBRARY_PATH", "/compat", "/usr/local/nvidia/lib:/usr/local/nvidia/lib64:/compat"),
        ] {
            let mut variables = Variables::from([(name.into(), before.into())]);
            put_first(&mut variables, &program);
            assert_eq!(variables[OsStr::new(name)], after);
        }
    }
}
