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
    let recipe = concat!(include_str!("../support/install.sh"), include_str!("../support/mesos-node.cpp"));
    install_once(
        &home,
        &Part { what: "Kubernetes and Mesos (about 2 GB)", script: "install.sh", record: "installed-from", recipe },
    );
    home
});

static NVIDIA_DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut sources: Vec<_> = fs::read_dir(support("nvidia")).unwrap().map(|entry| entry.unwrap().path()).collect();
    sources.sort();
    let recipe: String = sources.iter().map(|source| fs::read_to_string(source).unwrap()).collect();
    install_once(
        &HOME,
        &Part {
            what: "a stand-in for NVIDIA's driver",
            script: "nvidia/build.sh",
            record: "nvidia-built-from",
            recipe: &recipe,
        },
    );
    HOME.join("nvidia")
});

static PYTHON_TOOLS: LazyLock<PathBuf> = LazyLock::new(|| {
    let recipe = include_str!("../support/install-uv.sh");
    install_once(&HOME, &Part { what: "uv and setuptools", script: "install-uv.sh", record: "uv-from", recipe });
    HOME.join("uv")
});

static CLOUDPICKLE: LazyLock<PathBuf> = LazyLock::new(|| {
    let recipe = include_str!("../support/cloudpickle.sh");
    install_once(&HOME, &Part { what: "cloudpickle", script: "cloudpickle.sh", record: "cloudpickle-from", recipe });
    HOME.join("cloudpickle/cloudpickle")
});

struct Part<'a> {
    what: &'a str,
    /// Gets the testbed's home as its argument.
    script: &'a str,
    /// The file that keeps the recipe of what is installed.
    record: &'a str,
    /// The part's sources. The part is installed again when they change.
    recipe: &'a str,
}

fn install_once(home: &Path, part: &Part) {
    let lock = File::create(home.join("lock")).unwrap();
    lock.lock().unwrap();
    let record = home.join(part.record);
    if fs::read_to_string(&record).ok().as_deref() != Some(part.recipe) {
        eprintln!("Installing {} into {}, once", part.what, home.display());
        let installed = Command::new("bash").arg(support(part.script)).arg(home).stdout(io::stderr()).status();
        assert!(installed.unwrap().success(), "{} could not be installed", part.what);
        fs::write(record, part.recipe).unwrap();
    }
}

/// The folder that `support/nvidia/build.sh` fills.
pub(crate) fn nvidia_driver() -> &'static Path {
    &NVIDIA_DRIVER
}

/// The folder that `support/install-uv.sh` fills.
pub(crate) fn python_tools() -> &'static Path {
    &PYTHON_TOOLS
}

/// The folder of the Python package's one dependency.
pub fn cloudpickle() -> &'static Path {
    &CLOUDPICKLE
}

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
