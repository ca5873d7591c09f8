//! Builds the released commits from this repository's history.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;
use testbed::{built, cargo, run};

#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
pub enum Release {
    #[value(name = "02203ac")]
    First,
    /// It added workflows, groups, services, the history, the server and the store.
    #[value(name = "188dff8")]
    Second,
}

impl Release {
    pub fn commit(self) -> String {
        self.to_possible_value().unwrap().get_name().into()
    }

    /// Returns the path of the release's `gpujob` program. A commit never changes, so each is built only once.
    pub fn program(self) -> PathBuf {
        let target = built("gpujob").ancestors().nth(2).unwrap().to_owned();
        let folder = target.join("released").join(self.commit());
        let program = folder.join("gpujob");
        if !program.exists() {
            let source = folder.join("source");
            self.check_out(&source);
            fs::rename(self.build(&source, &target), &program).unwrap();
            fs::remove_dir_all(&source).unwrap();
        }
        program
    }

    fn check_out(self, source: &Path) {
        let commit = self.commit();
        let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let archive = source.join("source.tar");
        fs::create_dir_all(source).unwrap();
        run(Command::new("git").current_dir(repository).args(["archive", &commit, "--output"]).arg(&archive), "")
            .unwrap_or_else(|error| panic!("this clone lacks commit {commit}; fetch the whole history: {error}"));
        // The files get the present time. Otherwise Cargo could take the build of another release for this one's.
        run(Command::new("tar").current_dir(source).arg("-xmf").arg(&archive), "").unwrap();
    }

    /// Reuses the dependencies that are compiled in `todays_target`, and replaces none of today's programs.
    fn build(self, source: &Path, todays_target: &Path) -> PathBuf {
        let mut build = cargo();
        build.current_dir(source).args(["build", "--locked", "--bin", "gpujob", "--target-dir", "target"]);
        // A profile of its own gives the release's crate other file names than today's crate has.
        build.args(["--config", "profile.dev.package.gpujob.debug=false"]).env("CARGO_BUILD_BUILD_DIR", todays_target);
        // With today's settings for the dependencies, Cargo need not compile the dependencies again.
        build.args(["--config", "profile.dev.lto='off'", "--config", "profile.dev.package.'*'.debug-assertions=false"]);
        build.args(["--config", "profile.dev.package.serde_json.opt-level=2"]);
        assert!(build.status().unwrap().success(), "commit {} does not build", self.commit());
        // A copy, since Cargo's file is a hard link into the shared folder.
        fs::copy(source.join("target/debug/gpujob"), source.join("gpujob")).unwrap();
        source.join("gpujob")
    }
}
