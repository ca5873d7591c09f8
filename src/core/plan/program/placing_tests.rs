//! Runs the real wrapper on a folder, under each shell that agents and images have.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use testbed::Workdir;

use super::{Attempt, Task, build, prepare_workspace};
use crate::model::ids::JobRef;
use crate::model::program::Program;
use crate::plan::policy::Policy;
use crate::plan::references::{self, EarlierUpload, UploadUris};
use crate::plan::{Plan, StepPlan};

type Files<'a> = &'a [(&'a str, &'a str)];

struct Agent {
    dir: Workdir,
    shell: &'static str,
    tasks: u32,
}

/// BusyBox's shell runs BusyBox's own `find`, `mv` and so on.
fn on_each_shell(test: impl Fn(&mut Agent)) {
    for shell in ["dash", "bash", "busybox"] {
        if shell != "busybox" || testbed::image::can_build() {
            let dir = Workdir::default();
            dir.open_folder("nfs");
            test(&mut Agent { dir, shell, tasks: 0 });
        }
    }
}

fn step(fields: &str) -> StepPlan {
    let yaml = format!("{{workspace: {{sharedPath: /nfs}}, steps: [{{name: a, {fields}}}]}}");
    let plan = Plan::new(&serde_yaml::from_str(&yaml).unwrap(), &JobRef::default(), &Policy::unlimited()).unwrap();
    StepPlan::clone(&plan.steps[0])
}

/// A content that starts with `->` stands for a link.
fn write(folder: &Path, files: Files) {
    fs::create_dir_all(folder).unwrap();
    for (name, content) in files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match content.strip_prefix("->") {
            Some(target) => symlink(target, path).unwrap(),
            None => fs::write(path, content).unwrap(),
        }
    }
}

fn contents(folder: &Path) -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if let Ok(target) = fs::read_link(entry.path()) {
            files.insert(name, format!("->{}", target.display()));
        } else if entry.path().is_dir() {
            files.extend(contents(&entry.path()).into_iter().map(|(inner, text)| (format!("{name}/{inner}"), text)));
        } else {
            files.insert(name, fs::read_to_string(entry.path()).unwrap());
        }
    }
    files
}

impl Agent {
    fn folder(&self, name: &str) -> PathBuf {
        self.dir.path.join("nfs/job").join(name)
    }

    /// Every folder except `run-1` belongs to a job that uses `run-1` as its workspace.
    fn task(&self, folder: &str) -> Task {
        let lender_folder = (folder != "run-1").then(|| "run-1".to_owned());
        let run_path = Some(self.folder(folder).display().to_string());
        Task { run_path, lender_folder, began_in_lender_folder: folder == "job-moved", ..Task::default() }
    }

    fn new_sandbox(&mut self) -> PathBuf {
        self.tasks += 1;
        self.dir.open_folder(&format!("sandbox-{}/.gpujob.task", self.tasks));
        self.dir.path.join(format!("sandbox-{}", self.tasks))
    }

    /// Returns the names of the files that were kept.
    fn run(&self, sandbox: &Path, program: &Program) -> Vec<String> {
        let stderr = self.try_run(sandbox, program).unwrap_or_else(|stderr| panic!("{}: {stderr}", self.shell));
        stderr.lines().map(|line| line.rsplit(": ").next().unwrap().to_owned()).collect()
    }

    /// Returns stderr, on success and on failure.
    fn try_run(&self, sandbox: &Path, program: &Program) -> Result<String, String> {
        let mut command = Command::new(self.shell);
        command.args((self.shell == "busybox").then_some("sh")).args(&program.argv[1..]).current_dir(sandbox);
        let task_id = format!("{}.a.{}", self.dir.path.file_name().unwrap().display(), self.tasks);
        command.env("MESOS_SANDBOX", sandbox).env("MESOS_EXECUTOR_ID", task_id);
        let output = testbed::output(command.envs(program.environment.clone()), "");
        let stderr = String::from_utf8(output.stderr).unwrap();
        if output.status.success() { Ok(stderr) } else { Err(stderr) }
    }

    fn pack(&self, files: Files, archive: &Path) {
        let source = archive.with_extension("source");
        write(&source, files);
        testbed::run(Command::new("tar").arg("-cf").arg(archive).arg("-C").arg(&source).arg("."), "").unwrap();
    }

    fn upload(&mut self, folder: &str, files: Files) -> Vec<String> {
        self.upload_after(None, folder, files)
    }

    fn upload_after(&mut self, unrecorded: Option<Files>, folder: &str, files: Files) -> Vec<String> {
        let sandbox = self.new_sandbox();
        let earlier = unrecorded.map_or(EarlierUpload::OnRecord, |_| EarlierUpload::At("old".into()));
        let uris = UploadUris { present: "new".into(), earlier };
        let program = prepare_workspace(&step("script: x"), &[], Some(&uris), &self.task(folder));
        for fetch in &program.fetch {
            let files = if fetch.uri == "new" { files } else { unrecorded.unwrap() };
            self.pack(files, &sandbox.join(fetch.output_file.as_ref().unwrap()));
        }
        self.run(&sandbox, &program)
    }

    fn run_step(&mut self, folder: &str, fields: &str, downloads: Files) -> Vec<String> {
        let sandbox = self.new_sandbox();
        write(&sandbox, downloads);
        let step = step(fields);
        let inputs = references::resolve(&step, &Default::default()).unwrap().inputs;
        self.run(&sandbox, &build(&step, &inputs, &Attempt { task: self.task(folder), ..Attempt::default() }))
    }

    #[track_caller]
    fn assert_has(&self, folder: &str, files: Files) {
        let expected = files.iter().map(|(name, content)| (name.to_string(), content.to_string())).collect();
        assert_eq!(contents(&self.folder(folder)), expected, "{}", self.shell);
    }
}

#[test]
fn an_upload_replaces_and_deletes_only_what_the_last_one_wrote_and_no_step_has_changed() {
    on_each_shell(|agent| {
        let first =
            [("train.py", "1"), ("a b/-ü  *", "1"), ("model/__init__.py", "1"), ("tuned", "1"), ("last", "->a")];
        assert_eq!(agent.upload("run-1", &first), [""; 0]);
        write(&agent.folder("run-1"), &[("ckpt", "900"), ("tuned", "9"), ("result", "same"), ("out/x", "9")]);
        let second = [
            ("train.py", "2"),
            ("a b/-ü  *", "2"),
            ("model.py", "2"),
            ("last", "->b"),
            ("ckpt", "10"),
            ("result", "same"),
            ("out", "a file"),
        ];
        assert_eq!(agent.upload("run-1", &second), ["ckpt", "out"]);
        let of_steps = [("ckpt", "900"), ("tuned", "9"), ("result", "same"), ("out/x", "9")];
        agent.assert_has("run-1", &[&second[..4], &of_steps].concat());
        assert!(!agent.folder("run-1/model").exists());

        // An upload that had the same bytes as a step's file has not written that file.
        agent.upload("run-1", &[]);
        agent.assert_has("run-1", &of_steps);
    });
}

#[test]
fn nothing_is_deleted_through_a_link_or_for_a_name_that_a_record_cannot_hold() {
    on_each_shell(|agent| {
        agent.upload("run-1", &[("data/x", "1"), ("odd\n./y", "1"), ("back\\slash", "1")]);
        fs::rename(agent.folder("run-1/data"), agent.folder("elsewhere")).unwrap();
        write(&agent.folder("run-1"), &[("data", "->../elsewhere"), ("y", "1")]);
        assert_eq!(agent.upload("run-1", &[("back\\slash", "2")]), ["back\\slash"]);
        agent.assert_has("run-1", &[("data", "->../elsewhere"), ("y", "1"), ("odd\n./y", "1"), ("back\\slash", "1")]);
        agent.assert_has("elsewhere", &[("x", "1")]);
    });
}

#[test]
fn a_workspace_without_a_record_gets_one_from_its_last_upload() {
    on_each_shell(|agent| {
        write(&agent.folder("run-1"), &[("train.py", "1"), ("gone.py", "1"), ("ckpt", "900")]);
        let last = [("train.py", "1"), ("gone.py", "1"), ("ckpt", "10")];
        assert_eq!(agent.upload_after(Some(&last), "run-1", &[("train.py", "2"), ("ckpt", "10")]), ["ckpt"]);
        agent.assert_has("run-1", &[("train.py", "2"), ("ckpt", "900")]);
    });
}

#[test]
fn many_kept_files_are_counted_and_not_all_named() {
    on_each_shell(|agent| {
        let names: Vec<String> = (0..25).map(|number| format!("{number:02}")).collect();
        let with = |content| names.iter().map(|name| (name.as_str(), content)).collect::<Vec<_>>();
        write(&agent.folder("run-1"), &with("step"));
        assert_eq!(agent.upload("run-1", &with("upload")), [&names[..20], &["25".into()]].concat());
    });
}

#[test]
fn a_download_leaves_the_model_that_a_step_has_trained_in_place() {
    on_each_shell(|agent| {
        let fetch = "fetch: [{uri: 'http://a/b'}]";
        let train = format!("{fetch}, script: 'printf +1 >>model/weights'");
        assert_eq!(agent.run_step("run-1", &train, &[("model/weights", "0"), ("model/data", "old")]), [""; 0]);
        let kept = agent.run_step("run-1", &train, &[("model/weights", "0"), ("model/data", "new")]);
        assert_eq!(kept, ["model/weights"]);
        agent.run_step("run-1", &format!("{fetch}, script: 'true'"), &[("model/data", "newer"), ("other", "1")]);
        agent.assert_has("run-1", &[("model/weights", "0+1+1"), ("model/data", "newer"), ("other", "1")]);
    });
}

#[test]
fn a_borrower_sees_the_lenders_files_and_its_own_replace_none_of_them() {
    on_each_shell(|agent| {
        let lenders = [
            ("config", "lr=0"),
            ("data/big", "rows"),
            ("conf/a", "0"),
            ("model/__init__.py", "0"),
            ("__pycache__/config.pyc", "0"),
        ];
        agent.upload("run-1", &lenders[2..4]);
        write(&agent.folder("run-1"), &lenders);
        agent.upload("job-a", &[("config", "lr=1")]);
        agent.run_step("job-a", "script: 'cat config data/big conf/a >seen'", &[]);
        // These files are where the last step has left links.
        agent.upload("job-a", &[("config", "lr=2"), ("data/README", "own"), ("model.py", "own")]);
        agent.run_step("job-a", "files: [{name: conf/a, content: own}], script: 'cat data/big >>seen'", &[]);
        agent.assert_has("run-1", &lenders);
        let own = [("config", "lr=2"), ("data/README", "own"), ("model.py", "own"), ("conf/a", "own")];
        agent.assert_has(
            "job-a",
            &[&own[..], &[("seen", "lr=1rows0rows"), ("data/big", "->../../run-1/data/big")]].concat(),
        );
    });
}

#[test]
fn a_borrowers_upload_hides_the_lenders_code_but_no_checkpoint_that_was_saved_through_a_link() {
    on_each_shell(|agent| {
        agent.upload("run-1", &[("out/plot.py", "0"), ("model/__init__.py", "0"), ("data/rows", "0")]);
        agent.upload("job-a", &[("model/__init__.py", "1")]);
        let train = "script: 'printf 900 >out/ckpt; mkdir model/__pycache__; touch model/__pycache__/x'";
        agent.run_step("job-a", train, &[]);
        let second = [("out/ckpt", "10"), ("out/plot.py", "2"), ("model.py", "2"), ("data.py", "2")];
        assert_eq!(agent.upload("job-a", &second), ["out/ckpt"]);
        let check = "script: 'test $(cat out/ckpt out/plot.py data/rows) = 90020; test ! -e model/__init__.py'";
        agent.run_step("job-a", check, &[]);
    });
}

#[test]
fn a_borrower_that_has_begun_in_the_lenders_folder_goes_on_from_its_checkpoint_with_the_new_code() {
    on_each_shell(|agent| {
        write(&agent.folder("run-1"), &[("train.py", "1"), ("ckpt", "900")]);
        let last = [("train.py", "1"), ("ckpt", "10")];
        assert_eq!(agent.upload_after(Some(&last), "job-moved", &[("train.py", "2"), ("ckpt", "10")]), ["ckpt"]);
        agent.assert_has("job-moved", &[("train.py", "2"), ("ckpt", "->../run-1/ckpt")]);
        assert_eq!(agent.upload("job-moved", &[("train.py", "3")]), [""; 0]);
    });
}

#[test]
fn a_workspace_whose_last_upload_cannot_be_told_takes_only_an_upload_that_differs_in_nothing() {
    on_each_shell(|agent| {
        write(&agent.folder("run-1"), &[("train.py", "1")]);
        for (version, succeeds) in [("2", false), ("1", true)] {
            let sandbox = agent.new_sandbox();
            agent.pack(&[("train.py", version)], &sandbox.join(".gpujob.task/upload.tar"));
            let uris = UploadUris { present: "new".into(), earlier: EarlierUpload::Gone };
            let result =
                agent.try_run(&sandbox, &prepare_workspace(&step("script: x"), &[], Some(&uris), &agent.task("run-1")));
            assert_eq!(result.is_ok(), succeeds, "{result:?}");
            assert!(succeeds || result.unwrap_err().contains("new runId"));
        }
    });
}
