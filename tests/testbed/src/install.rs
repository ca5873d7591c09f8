//! Finds the programs that the testbed runs, and installs them on first use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, io};

pub(crate) fn support(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("support").join(name)
}

static HOME: LazyLock<PathBuf> = LazyLock::new(|| {
    let cache = || env::home_dir().expect("a home folder").join(".cache/gpujob-testbed");
    let base = env::var_os("GPUJOB_TESTBED_HOME").map_or_else(cache, PathBuf::from);
    fs::create_dir_all(&base).unwrap();
    let home = base.canonicalize().unwrap();
    let lock = File::create(home.join("lock")).unwrap();
    lock.lock().unwrap();
    let recipe = concat!(include_str!("../support/install.sh"), include_str!("../support/mesos-node.cpp"));
    if fs::read_to_string(home.join("installed-from")).ok().as_deref() != Some(recipe) {
        eprintln!("Installing Kubernetes and Mesos into {} (about 2 GB, once)", home.display());
        let installed = Command::new("bash").arg(support("install.sh")).arg(&home).stdout(io::stderr()).status();
        assert!(installed.unwrap().success(), "the testbed could not be installed");
        fs::write(home.join("installed-from"), recipe).unwrap();
    }
    home
});

/// An installed program, such as `kubectl`.
pub fn tool(name: &str) -> PathBuf {
    HOME.join("bin").join(name)
}

/// A program of this workspace, from the same build as the running one.
pub fn built(name: &str) -> PathBuf {
    let own = env::current_exe().unwrap();
    let found = own.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; run `cargo build` first"))
}

/// Cargo, from within a program that Cargo runs.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    // Left in, they would look like changes to build scripts that watch them.
    for (name, _) in env::vars() {
        if name == "OUT_DIR" || name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// `cargo run` builds only the one program that it runs.
pub fn build_workspace() {
    let mut cargo = cargo();
    cargo.args(["build", "--workspace", "--bins"]).args((!cfg!(debug_assertions)).then_some("--release"));
    if !Command::new("pkg-config").args(["--exists", "openssl"]).status().is_ok_and(|status| status.success()) {
        cargo.args(["--features", "gpujob/vendored-openssl"]);
    }
    assert!(cargo.status().unwrap().success(), "the workspace does not build");
}
