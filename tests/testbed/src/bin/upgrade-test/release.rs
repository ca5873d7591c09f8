//! Builds the released commit from this repository's history.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use testbed::{cargo, run};

pub const COMMIT: &str = "02203ac";

/// Returns the path of its `gpujob` program. It has a build folder of its own, so that it replaces none of today's.
pub fn build() -> PathBuf {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap();
    let source = repository.join("target").join(format!("released-{COMMIT}"));
    let archive = source.join("source.tar");
    fs::create_dir_all(&source).unwrap();
    run(Command::new("git").current_dir(&repository).args(["archive", COMMIT, "--output"]).arg(&archive), "")
        .unwrap_or_else(|error| panic!("this clone lacks commit {COMMIT}; fetch the whole history: {error}"));
    run(Command::new("tar").current_dir(&source).arg("-xf").arg(&archive), "").unwrap();

    let mut build = cargo();
    build.current_dir(&source).args(["build", "--locked", "--bin", "gpujob", "--target-dir", "target"]);
    assert!(build.status().unwrap().success(), "commit {COMMIT} does not build");
    source.join("target/debug/gpujob")
}
