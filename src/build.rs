//! Builds the executor as a static program, which `main.rs` includes.
//!
//! This takes a Cargo of its own, since stable Cargo cannot depend on a program, nor link one package statically.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const EXECUTOR: &str = "gpujob-executor";
const PROFILE: &str = "executor";
const RUSTFLAGS: [&str; 2] = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];

/// These variables describe the outer build, and the nested one must not see them. Otherwise it would be compiled
/// again whenever the outer build changes between `clippy`, `build` and `--release`.
const OUTER_VARIABLES: [&str; 8] = [
    "CARGO_INCREMENTAL",
    "DEBUG",
    "NUM_JOBS",
    "OPT_LEVEL",
    "OUT_DIR",
    "PROFILE",
    "RUSTC_WORKSPACE_WRAPPER",
    "RUSTFLAGS",
];
const OUTER_PREFIXES: [&str; 6] =
    ["CARGO_CFG_", "CARGO_FEATURE_", "CARGO_MANIFEST_", "CARGO_PKG_", "CARGO_PROFILE_", "CLIPPY_"];

fn main() -> ExitCode {
    for input in ["src/executor", "src/contract", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    match build_executor() {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            eprintln!("{problem}");
            ExitCode::FAILURE
        }
    }
}

fn build_executor() -> Result<(), String> {
    if variable("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    let target = variable("TARGET")?;
    let out_folder = PathBuf::from(variable("OUT_DIR")?);
    let target_folder = shared_target_folder(&out_folder);

    let mut cargo = Command::new(variable("CARGO")?);
    cargo.args(["build", "--locked", "--package", EXECUTOR, "--profile", PROFILE, "--target", &target]);
    for (name, _) in env::vars_os().filter(|(name, _)| describes_outer_build(name)) {
        cargo.env_remove(name);
    }
    cargo.env("CARGO_TARGET_DIR", &target_folder).env("CARGO_BUILD_BUILD_DIR", &target_folder);
    cargo.env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"));
    let output = cargo.output().map_err(|error| format!("cannot run Cargo to build {EXECUTOR}: {error}"))?;
    if !output.status.success() {
        return Err(explain_failure(&String::from_utf8_lossy(&output.stderr)));
    }

    let program = target_folder.join(target).join(PROFILE).join(EXECUTOR);
    match std::fs::copy(&program, out_folder.join(EXECUTOR)) {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("cannot copy {}: {error}", program.display())),
    }
}

fn variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|error| format!("cannot read ${name}: {error}"))
}

fn describes_outer_build(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    OUTER_VARIABLES.contains(&&*name) || OUTER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// `target/executor` for `target/debug/build/PACKAGE/out`, so that all outer profiles share one build of the executor.
fn shared_target_folder(out_folder: &Path) -> PathBuf {
    let build_folder = out_folder.ancestors().take(4).find(|folder| folder.ends_with("build"));
    let outer_target_folder = build_folder.and_then(|folder| folder.ancestors().nth(2));
    outer_target_folder.unwrap_or(out_folder).join("executor")
}

fn explain_failure(cargo_output: &str) -> String {
    let mut problem = format!("{cargo_output}\ncannot build {EXECUTOR}, which the gpujob program carries");
    if cargo_output.contains("linking with") {
        problem += ". It is linked statically, which needs libc.a: install glibc-static on Fedora, RHEL or Amazon \
                    Linux, glibc-devel-static on SUSE, or libc6-dev on Debian and Ubuntu";
    }
    problem
}
