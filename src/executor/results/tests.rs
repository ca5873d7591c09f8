//! Stages what shell scripts leave in a real folder, and reads it back as the controller does.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use gpujob_contract::instructions::{Lender, Location, Workspace};
use gpujob_contract::staging::{LARGE_FILE_BYTES, Start, large_file, pack_file};
use gpujob_contract::tree::{Kind, Shape, decode_listing};
use nix::sched::{CloneFlags, unshare};
use testbed::Workdir;

use super::*;

const LARGE: &str = "head -c 1048576 /dev/zero";

struct Task {
    sandbox: Workdir,
    contents: Contents,
    staging: Staging,
}

struct Staged {
    manifest: Manifest,
    notes: Vec<String>,
    /// Each tree's entries. A folder is `NAME/`, a link `NAME->TARGET`, and a file `NAME=CONTENT` or `NAME:LARGE`.
    trees: Vec<Vec<String>>,
}

impl Task {
    /// Each artifact is named by its position.
    fn new(paths: &[&str], max_changed_bytes: Option<u64>) -> Self {
        let sandbox = Workdir::default();
        sandbox.open_folder(OWN_FOLDER);
        sandbox.open_folder("work");
        let artifacts: BTreeMap<_, _> =
            (0..).zip(paths).map(|(number, path)| (format!("a{number}"), path.to_string())).collect();
        let changes = max_changed_bytes.map(|max_changed_bytes| Start { max_changed_bytes, ..Start::default() });
        Self { sandbox, contents: Contents::default(), staging: Staging { artifacts, changes, is_index: false } }
    }

    fn shell(&self, script: &str) {
        testbed::run(Command::new("sh").args(["-ec", script]).current_dir(self.sandbox.path.join("work")), "").unwrap();
    }

    fn run(&self, script: &str) -> Staged {
        self.run_with(script, Manifest::default(), true)
    }

    fn run_with(&self, script: &str, manifest: Manifest, has_succeeded: bool) -> Staged {
        let sandbox = &self.sandbox.path;
        let directory = sandbox.join("work").canonicalize().unwrap();
        let stager = Stager::new(sandbox, &directory, &self.contents, self.staging.clone());
        self.shell(script);
        let notes = stager.stage(manifest, has_succeeded, &["hunter2".into()]);
        let bytes = fs::read(sandbox.join(MANIFEST_FILE)).unwrap();
        assert!(bytes.len() as u64 <= MAX_MANIFEST_BYTES);
        let manifest: Manifest = serde_json::from_slice(&bytes).unwrap();
        let trees = manifest.trees.iter().enumerate().map(|(number, tree)| self.read(number, tree)).collect();
        Staged { manifest, notes, trees }
    }

    fn read(&self, number: usize, tree: &StagedTree) -> Vec<String> {
        let pack = fs::read(self.sandbox.path.join(pack_file(number))).unwrap();
        let (listing, mut contents) = pack.split_at(tree.listing_bytes as usize);
        let mut large_files = 0..;
        let mut lines = Vec::new();
        for entry in decode_listing(listing, tree.shape).unwrap() {
            let detail = match entry.kind {
                Kind::Folder | Kind::Tree(_) => "/".into(),
                Kind::Link { target } => format!("->{}", target.escape_ascii()),
                Kind::File { size, .. } if size >= LARGE_FILE_BYTES => {
                    let file =
                        self.sandbox.path.join(large_file(number, large_files.next().unwrap())).metadata().unwrap();
                    assert_eq!(file.len(), size);
                    if file.nlink() > 1 { ":linked" } else { ":copied" }.into()
                }
                Kind::File { size, is_executable } => {
                    let content = contents.split_off(..size as usize).unwrap().trim_ascii_end().escape_ascii();
                    format!("{}={content:.20}", if is_executable { "*" } else { "" }, content = content.to_string())
                }
            };
            lines.push(format!("{}{detail}", entry.path.escape_ascii()));
        }
        assert!(contents.is_empty());
        lines
    }
}

#[test]
fn artifacts_are_staged_in_order_over_whatever_the_step_has_forged() {
    let mut task = Task::new(&["best.pt", "./out/", "."], None);
    task.contents.mounts = vec!["out/volume".into()];
    let staged = task.run(&format!(
        "mkdir -p ckpt out/a out/volume .gpujob-x ../kept; {LARGE} >ckpt/9.pt; ln -s ckpt/9.pt best.pt
         echo 1 >out/a/b; echo 2 >out/a.txt; chmod +x out/a.txt; {LARGE} >out/volume/big; mkfifo out/pipe
         echo >../kept/manifest; ln -s ../kept ../{FOLDER}"
    ));
    assert_eq!(
        Vec::from_iter(staged.manifest.trees.iter().map(|tree| tree.shape)),
        [Shape::File, Shape::Folder, Shape::Folder]
    );
    assert_eq!(staged.trees[0], ["best.pt:linked"]);
    assert_eq!(staged.trees[1], ["a/", "a/b=1", "a.txt*=2", "volume/", "volume/big:copied"]);
    assert_eq!(staged.trees[2][..4], ["best.pt->ckpt/9.pt", "ckpt/", "ckpt/9.pt:linked", "out/"]);
    assert_eq!(staged.notes[0], "sockets, pipes and devices are left out of artifact a1: out/pipe");
    assert_eq!(fs::read_to_string(task.sandbox.path.join("kept/manifest")).unwrap(), "\n");
}

#[test]
fn a_link_that_leaves_an_artifact_is_replaced_by_what_it_leads_to() {
    let staged = Task::new(&["out"], None).run(
        "mkdir -p out/sub data; echo 1 >x; echo 2 >out/x; echo 3 >data/y; ln -s ../x data/up; ln -s y data/in
         ln -s ../data out/data; ln -s \"$PWD/x\" out/full; ln -s ../x out/sub/in; ln -s none out/void",
    );
    let expected =
        ["data/", "data/in->y", "data/up=1", "data/y=3", "full=1", "sub/", "sub/in->../x", "void->none", "x=2"];
    assert_eq!(staged.trees, [expected]);
}

#[test]
fn a_workspaces_files_are_copied_with_the_lenders_and_the_used_artifacts() {
    let mut task = Task::new(&["."], None);
    let lender = Some(Lender { folder: "run-1".into(), has_own_results: false });
    task.contents.workspace = Some(Workspace { location: Location::Mounted, run_folder: "work".into(), lender });
    let staged = task.run(&format!(
        "mkdir ../run-1 .gpujob-use; echo 1 >../run-1/lent; ln -s ../run-1/lent .; {LARGE} >big
         echo 2 >.gpujob-use/used; ln -s .gpujob-use/used ."
    ));
    assert_eq!(staged.trees, [["big:copied", "lent=1", "used=2"]]);
}

#[test]
fn a_problem_names_the_path_and_the_fix_and_leaves_no_artifact() {
    for (script, is_missing, words) in [
        ("true", true, "a1 is missing: nothing is at out/model; write it there, or correct artifacts.a1"),
        ("mkdir outs", true, "nothing is at out/model (did you mean outs?)"),
        ("mkdir out; echo >out/model.pt", true, "(did you mean out/model.pt?)"),
        ("mkdir out; ln -s 9.pt out/model", true, "out/model is a link to 9.pt, which does not exist"),
        ("mkdir out; mkfifo out/model", false, "out/model is no file or folder"),
        (
            "mkdir -p out/model; echo >../x; ln -s ../../../x out/model/l",
            false,
            "out/model/l is a link to ../../../x, which is outside",
        ),
        (
            "mkdir -p out/model; ln -s ../hunter2 out/model/l",
            false,
            "out/model/l is a link to ../***, which does not exist",
        ),
        ("mkdir -p out/model; ln -s .. out/model/l", false, "out/model/l is a link to a folder that has this link"),
        ("mkdir -p out/model; ln -s l out/l; ln -s ../l out/model/l", false, "cannot be reached"),
    ] {
        let task = Task::new(&["good", "out/model"], None);
        let Staged { manifest, notes, trees } = task.run(&format!("{LARGE} >good; {script}"));
        let problem = manifest.problem.unwrap();
        assert!(problem.is_missing == is_missing && problem.why.contains(words), "{problem:?}");
        assert!(trees.is_empty() && notes[0].starts_with("the step exited with code 0, but its artifact a1"));
        assert_eq!(tree::names_in(&task.sandbox.path.join(FOLDER)).unwrap(), ["manifest"]);
    }
}

#[test]
fn changes_are_what_is_new_or_rewritten_and_the_largest_are_left_out() {
    let mut task = Task::new(&["data"], Some(2 << 20));
    task.contents.mounts = vec!["volume".into()];
    task.shell(&format!("mkdir src volume; {LARGE} >data; echo 1 | tee same gone src/edited >src/same"));
    let staged = task.run(&format!(
        "cp -p same ../old; echo 2 >src/edited; touch -r ../old src/edited; rm gone; mkdir -p out/a empty src/__pycache__
         echo 3 | tee out/a/b out/a.txt volume/x .gpujob-x >src/__pycache__/x; ln -s out/a in; ln -s ../old outside
         {LARGE} >model; head -c 1500000 /dev/zero >huge"
    ));
    assert_eq!(staged.manifest.trees[1].artifact, None);
    let expected = ["in->out/a", "model:linked", "out/", "out/a/", "out/a/b=3", "out/a.txt=3", "src/", "src/edited=2"];
    assert_eq!(staged.trees[1], expected);
    let left_out = staged.manifest.left_out.unwrap();
    assert!(left_out.starts_with("outside (linked") && left_out.ends_with("; huge (over the limit of 2 MiB in all)"));
    assert_eq!(staged.notes, [format!("not saved: {left_out}")]);

    let unchanged = task.run_with("cat same", Manifest::default(), false);
    assert_eq!((unchanged.manifest, unchanged.notes), (Manifest::default(), Vec::new()));
}

#[test]
fn a_full_disk_is_a_problem_for_an_artifact_and_leaves_out_only_the_changes_that_need_room() {
    let task = Task::new(&["small"], Some(u64::MAX));
    let isolated = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        task.shell(
            "mount --make-rprivate /; cd ..; mount -t tmpfs -o size=3m none $PWD; mkdir $PWD/work $PWD/.gpujob.task",
        );
        let staged = task.run("echo 1 >tiny; head -c 500000 /dev/zero >small; cat /dev/zero >model || true");
        assert!(staged.manifest.problem.unwrap().why.contains("resources.disk"));
        assert_eq!(staged.trees, [["model:linked", "tiny=1"]]);
        assert_eq!(staged.manifest.left_out.unwrap(), "small (the disk is full; ask for more resources.disk)");
    };
    if testbed::has_root() {
        std::thread::scope(|scope| drop(scope.spawn(isolated)));
    }
}

#[test]
fn a_value_that_would_overfill_the_manifest_is_shortened() {
    let manifest = Manifest { value: Some("\u{1}".repeat(200_000)), ..Manifest::default() };
    let value = Task::new(&[], None).run_with("true", manifest, true).manifest.value.unwrap();
    assert_eq!(value, "\u{1}".repeat(SHORTENED_VALUE_CHARS) + "...");
}
