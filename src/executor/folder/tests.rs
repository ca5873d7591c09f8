//! Prepares real folders, as the tasks of one job would.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

use gpujob_contract::instructions::{File, Given, Link, Location, Source, Workspace};
use gpujob_contract::sandbox::{DOWNLOADS_FOLDER, WORKSPACE_MOUNT};
use nix::sched::{CloneFlags, unshare};
use testbed::Workdir;

use super::*;

mod trees;

type Files<'a> = &'a [(&'a str, &'a str)];

const NOTHING: [&str; 0] = [];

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

fn files_in(folder: &Path) -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if let Ok(target) = fs::read_link(entry.path()) {
            files.insert(name, format!("->{}", target.display()));
        } else if entry.path().is_dir() {
            files.extend(files_in(&entry.path()).into_iter().map(|(inner, text)| (format!("{name}/{inner}"), text)));
        } else {
            files.insert(name, fs::read_to_string(entry.path()).unwrap());
        }
    }
    files
}

#[track_caller]
fn assert_has(folder: &Path, files: Files) {
    assert_eq!(files_in(folder), files.iter().map(|(name, content)| (name.to_string(), content.to_string())).collect());
}

#[track_caller]
fn shell(folder: &Path, script: &str) -> String {
    testbed::run(Command::new("sh").args(["-ec", script]).current_dir(folder), "").unwrap()
}

/// Runs `test` with the mounts that `script` makes, which only this thread sees.
fn with_mounts(folder: &Path, script: &str, test: impl FnOnce() + Send) {
    let isolated = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        shell(folder, &format!("mount --make-rprivate /; {script}"));
        test();
    };
    if testbed::has_root() {
        std::thread::scope(|scope| drop(scope.spawn(isolated)));
    }
}

fn upload_of(archive: Source) -> Option<Upload> {
    Some(Upload { present: Given::Archive(archive), earlier: EarlierUpload::OnRecord })
}

fn file(path: &str, content: &str) -> File {
    File { path: path.into(), content: content.into() }
}

#[track_caller]
fn why_not(result: Result<Prepared, Ending>) -> String {
    match result.err() {
        Some(Ending::NotStarted { why }) => format!("not started: {why}"),
        Some(Ending::NoUpload { why, has_expired: false }) => format!("no upload: {why}"),
        other => panic!("{other:?}"),
    }
}

#[derive(Default)]
struct Agent {
    dir: Workdir,
    names_used: AtomicU32,
}

impl Agent {
    fn folder(&self, name: &str) -> PathBuf {
        self.dir.path.join("job").join(name)
    }

    /// Every folder except `run-1` belongs to a job that uses `run-1` as its workspace.
    fn in_workspace(&self, folder: &str) -> Contents {
        let lender = Lender { folder: "run-1".into(), has_own_results: folder == "job-moved" };
        let workspace = Workspace {
            location: Location::Shared(self.dir.path.join("job").display().to_string()),
            run_folder: folder.into(),
            lender: (folder != "run-1").then_some(lender),
        };
        Contents { workspace: Some(workspace), ..Contents::default() }
    }

    fn new_name(&self) -> String {
        format!("uid.a.{}", self.names_used.fetch_add(1, Ordering::Relaxed))
    }

    /// The sandbox is named after its task.
    fn sandbox_with(&self, files: Files) -> PathBuf {
        let sandbox = self.dir.path.join("work/slaves/agent/runs").join(self.new_name());
        fs::create_dir_all(sandbox.join(OWN_FOLDER)).unwrap();
        write(&sandbox, files);
        sandbox
    }

    fn prepare_in(&self, sandbox: &Path, contents: &Contents) -> Result<Prepared, Ending> {
        prepare(sandbox, sandbox.file_name().unwrap().to_str().unwrap(), None, contents)
    }

    fn prepare(&self, contents: &Contents) -> Result<Prepared, Ending> {
        self.prepare_in(&self.sandbox_with(&[]), contents)
    }

    fn pack(&self, files: Files) -> Source {
        let source = self.dir.path.join(self.new_name());
        write(&source, files);
        shell(&source, r#"tar -cf "$PWD.tar" --mtime=@0 ."#);
        Source::Path(format!("{}.tar", source.display()))
    }

    fn try_upload(&self, earlier: EarlierUpload, folder: &str, files: Files) -> Result<Prepared, Ending> {
        let upload = Upload { present: Given::Archive(self.pack(files)), earlier };
        self.prepare(&Contents { upload: Some(upload), ..self.in_workspace(folder) })
    }

    /// Returns the names of the files that were kept, as the next two do.
    fn upload(&self, folder: &str, files: Files) -> Vec<String> {
        self.try_upload(EarlierUpload::OnRecord, folder, files).unwrap().kept.first_names
    }

    fn upload_after(&self, unrecorded: Files, folder: &str, files: Files) -> Vec<String> {
        self.try_upload(EarlierUpload::At(Given::Archive(self.pack(unrecorded))), folder, files)
            .unwrap()
            .kept
            .first_names
    }

    fn run_step(&self, folder: &str, downloads: Files, script: &str) -> Vec<String> {
        let contents = Contents { has_downloads: !downloads.is_empty(), ..self.in_workspace(folder) };
        let prepared = self.prepare_in(&self.sandbox_with(downloads), &contents).unwrap();
        shell(&prepared.directory, script);
        prepared.kept.first_names
    }

    #[track_caller]
    fn assert_has(&self, folder: &str, files: Files) {
        assert_has(&self.folder(folder), files);
    }
}

#[test]
fn an_upload_replaces_and_deletes_only_what_the_last_one_wrote_and_no_step_has_changed() {
    let agent = Agent::default();
    let first = [("train.py", "1"), ("a b/-ü  *", "1"), ("model/__init__.py", "1"), ("tuned", "1"), ("last", "->a")];
    assert_eq!(agent.upload("run-1", &first), NOTHING);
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
}

#[test]
fn nothing_is_deleted_through_a_link_or_for_a_name_that_a_record_cannot_hold() {
    let agent = Agent::default();
    agent.upload("run-1", &[("data/x", "1"), ("odd\n./y", "1"), ("back\\slash", "1")]);
    fs::rename(agent.folder("run-1/data"), agent.folder("elsewhere")).unwrap();
    write(&agent.folder("run-1"), &[("data", "->../elsewhere"), ("y", "1")]);
    shell(&agent.folder("run-1"), "sha256sum ./../elsewhere/x >>../.run-1.upload");
    assert_eq!(agent.upload("run-1", &[("back\\slash", "2")]), ["back\\slash"]);
    agent.assert_has("run-1", &[("data", "->../elsewhere"), ("y", "1"), ("odd\n./y", "1"), ("back\\slash", "1")]);
    agent.assert_has("elsewhere", &[("x", "1")]);
}

#[test]
fn a_workspace_without_a_record_gets_one_from_its_last_upload() {
    let agent = Agent::default();
    write(&agent.folder("run-1"), &[("train.py", "1"), ("gone.py", "1"), ("ckpt", "900")]);
    let last = [("train.py", "1"), ("gone.py", "1"), ("ckpt", "10")];
    assert_eq!(agent.upload_after(&last, "run-1", &[("train.py", "2"), ("ckpt", "10")]), ["ckpt"]);
    agent.assert_has("run-1", &[("train.py", "2"), ("ckpt", "900")]);
}

#[test]
fn many_kept_files_are_counted_and_not_all_named() {
    let agent = Agent::default();
    let names: Vec<String> = (0..25).map(|number| format!("{number:02}")).collect();
    let with = |content| names.iter().map(|name| (name.as_str(), content)).collect::<Vec<_>>();
    write(&agent.folder("run-1"), &with("step"));
    let kept = agent.try_upload(EarlierUpload::OnRecord, "run-1", &with("upload")).unwrap().kept;
    assert_eq!(kept, KeptFiles { first_names: names[..20].into(), count: 25 });
}

#[test]
fn a_download_leaves_the_model_that_a_step_has_trained_in_place() {
    let agent = Agent::default();
    let train = "printf +1 >>model/weights";
    assert_eq!(agent.run_step("run-1", &[("model/weights", "0"), ("model/data", "old")], train), NOTHING);
    assert_eq!(agent.run_step("run-1", &[("model/weights", "0"), ("model/data", "new")], train), ["model/weights"]);
    agent.run_step("run-1", &[("model/data", "newer"), ("other", "1")], "true");
    agent.assert_has("run-1", &[("model/weights", "0+1+1"), ("model/data", "newer"), ("other", "1")]);
}

#[test]
fn a_borrower_sees_the_lenders_files_and_its_own_replace_none_of_them() {
    let agent = Agent::default();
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
    agent.run_step("job-a", &[], "cat config data/big conf/a >seen");
    // These files are where the last step has left links.
    agent.upload("job-a", &[("config", "lr=2"), ("data/README", "own"), ("model.py", "own")]);
    let with_file = Contents { files: vec![file("conf/a", "own")], ..agent.in_workspace("job-a") };
    shell(&agent.prepare(&with_file).unwrap().directory, "cat data/big >>seen");
    agent.assert_has("run-1", &lenders);
    let own = [("config", "lr=2"), ("data/README", "own"), ("model.py", "own"), ("conf/a", "own")];
    agent.assert_has(
        "job-a",
        &[&own[..], &[("seen", "lr=1rows0rows"), ("data/big", "->../../run-1/data/big")]].concat(),
    );
}

#[test]
fn a_borrowers_upload_hides_the_lenders_code_but_no_checkpoint_that_was_saved_through_a_link() {
    let agent = Agent::default();
    agent.upload("run-1", &[("out/plot.py", "0"), ("model/__init__.py", "0"), ("data/rows", "0")]);
    agent.upload("job-a", &[("model/__init__.py", "1")]);
    agent.run_step("job-a", &[], "printf 900 >out/ckpt; mkdir model/__pycache__; touch model/__pycache__/x");
    let second = [("out/ckpt", "10"), ("out/plot.py", "2"), ("model.py", "2"), ("data.py", "2")];
    assert_eq!(agent.upload("job-a", &second), ["out/ckpt"]);
    agent.run_step("job-a", &[], "test $(cat out/ckpt out/plot.py data/rows) = 90020; test ! -e model/__init__.py");
}

#[test]
fn a_borrower_that_has_begun_in_the_lenders_folder_goes_on_from_its_checkpoint_with_the_new_code() {
    let agent = Agent::default();
    write(&agent.folder("run-1"), &[("train.py", "1"), ("ckpt", "900")]);
    let last = [("train.py", "1"), ("ckpt", "10")];
    assert_eq!(agent.upload_after(&last, "job-moved", &[("train.py", "2"), ("ckpt", "10")]), ["ckpt"]);
    agent.assert_has("job-moved", &[("train.py", "2"), ("ckpt", "->../run-1/ckpt")]);
    assert_eq!(agent.upload("job-moved", &[("train.py", "3")]), NOTHING);
}

#[test]
fn a_workspace_whose_last_upload_cannot_be_told_takes_only_an_upload_that_differs_in_nothing() {
    let agent = Agent::default();
    write(&agent.folder("run-1"), &[("train.py", "1")]);
    let why = why_not(agent.try_upload(EarlierUpload::Gone, "run-1", &[("train.py", "2")]));
    assert!(why.contains("new runId") && why.contains("train.py"), "{why}");
    agent.try_upload(EarlierUpload::Gone, "run-1", &[("train.py", "1")]).unwrap();
}

#[test]
fn a_record_is_read_and_written_as_sha256sum_prints_it() {
    let agent = Agent::default();
    let print_record = "sha256sum './a  b/ü'; sum=$(readlink last | sha256sum); echo \"@${sum%% *}  ./last\"";
    write(&agent.folder("run-1"), &[("a  b/ü", "1"), ("last", "->one")]);
    shell(&agent.folder("run-1"), &format!("({print_record}) >../.run-1.upload"));
    let second = [("a  b/ü", "2"), ("last", "->two")];
    assert_eq!(agent.upload("run-1", &second), NOTHING);
    agent.assert_has("run-1", &second);
    assert_eq!(fs::read_to_string(agent.folder(".run-1.upload")).unwrap(), shell(&agent.folder("run-1"), print_record));
}

#[test]
fn what_a_killed_task_has_left_harms_no_later_transfer() {
    let agent = Agent::default();
    write(&agent.folder("run-1"), &[(".gpujob-uid.a.99/half", "1"), (".gpujob-other.a.1", "1")]);
    write(&agent.folder(""), &[(".run-1.downloads", "6b86b273")]);
    agent.upload("run-1", &[]);
    agent.run_step("run-1", &[("data", "1")], "true");
    assert_eq!(agent.run_step("run-1", &[("data", "2")], "true"), NOTHING);

    write(&agent.folder("run-1"), &[(".gpujob-uid.a.98/half", "1")]);
    abandon(&agent.sandbox_with(&[]), "uid.a.98", &agent.in_workspace("run-1"));
    agent.assert_has("run-1", &[(".gpujob-other.a.1", "1"), ("data", "2")]);
}

#[test]
fn tasks_that_start_at_once_all_find_their_downloads_and_files_whole() {
    let agent = Agent::default();
    write(&agent.folder("run-1"), &[("data/lent", "0"), ("conf/lent", "0")]);
    agent.run_step("job-a", &[], "true");
    for version in ["1", "2"] {
        let downloads = [("data/deep/a", version), ("data/b", version), ("c", version)];
        let contents =
            Contents { has_downloads: true, files: vec![file("conf/own", version)], ..agent.in_workspace("job-a") };
        let sandboxes = [(); 8].map(|()| agent.sandbox_with(&downloads));
        let start = |sandbox: &PathBuf| {
            let prepared = agent.prepare_in(sandbox, &contents).unwrap();
            assert_eq!(prepared.kept.first_names, NOTHING);
            let seen = shell(&prepared.directory, "cat data/deep/a data/b c conf/own data/lent conf/lent");
            assert_eq!(seen, version.repeat(4) + "00");
        };
        std::thread::scope(|scope| sandboxes.iter().for_each(|sandbox| drop(scope.spawn(|| start(sandbox)))));
    }
    agent.assert_has("run-1", &[("data/lent", "0"), ("conf/lent", "0")]);
}

#[test]
fn downloads_keep_their_links_modes_and_times_in_a_workspace_and_without_one() {
    let agent = Agent::default();
    let download =
        "mkdir -p code/empty code/private; cd code; ln -s ../best.pt best; ln -s nowhere ../dangling; mkfifo pipe
        echo x >old; ln old ../twin; echo y >tool; chmod 750 tool; chmod 700 private; echo z >.hidden
        find . ../dangling -exec touch -h -d 2020-02-02 {} +";
    let list = "find code dangling twin -printf '%p %y %m %l %n %TY\\n' | sort";
    for contents in [Contents::default(), agent.in_workspace("run-1")] {
        let sandbox = agent.sandbox_with(&[]);
        shell(&sandbox, download);
        let expected = shell(&sandbox, list);
        let directory = agent.prepare_in(&sandbox, &Contents { has_downloads: true, ..contents }).unwrap().directory;
        assert_eq!(shell(&directory, list), expected);
        assert_eq!(shell(&directory, "ls -A"), "code\ndangling\ntwin\n");
        assert_eq!(shell(&sandbox, "LC_ALL=C ls -A"), ".gpujob.task\ngpujob-work\n");
    }
}

#[test]
fn a_download_may_have_any_name_and_the_sandboxs_own_files_stay() {
    let agent = Agent::default();
    let own = [("stdout", "Mesos's"), (".gpujob.executor-12ab", "x"), ("stdout.logrotate.conf", "x")];
    let sandbox = agent.sandbox_with(&[&own[..], &[("stderr", "Mesos's")]].concat());
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| fs::File::open(sandbox.join(name)).unwrap());
    let logs = MesosLogs { stdout: stdout.metadata().ok(), stderr: stderr.metadata().ok() };
    fs::remove_file(sandbox.join("stderr")).unwrap();
    let extracted =
        ["stderr", "gpujob-work/a", "gpujob-workspace/b", "gpujob-mounts", "containers/c"].map(|name| (name, "1"));
    write(&sandbox, &extracted);
    let set_aside = [("stdout", "2"), ("gpujob-work/d", "2")];
    write(&sandbox.join(DOWNLOADS_FOLDER), &set_aside);
    let _socket = UnixListener::bind(sandbox.join("s")).unwrap();

    let prepared =
        fill(&sandbox, "uid.a.1", None, &Contents { has_downloads: true, ..Contents::default() }, &logs).unwrap();
    assert_eq!(prepared.directory, sandbox.canonicalize().unwrap().join(WORK_FOLDER));
    assert_has(&prepared.directory, &[&extracted[..], &set_aside].concat());
    fs::remove_file(sandbox.join("s")).unwrap();
    fs::remove_dir_all(prepared.directory).unwrap();
    assert_has(&sandbox, &[&own[..], &[("stderr", "")]].concat());
}

#[test]
fn a_log_that_mesos_writes_through_a_pipe_is_no_download() {
    let agent = Agent::default();
    let sandbox = agent.sandbox_with(&[("stdout", "Mesos's"), ("stderr/a", "1")]);
    let contents = Contents { has_downloads: true, ..Contents::default() };
    let prepared = fill(&sandbox, "uid.a.1", None, &contents, &MesosLogs { stdout: None, stderr: None }).unwrap();
    assert_has(&prepared.directory, &[("stderr/a", "1")]);
}

#[test]
fn downloads_and_an_upload_go_around_a_mount_and_never_into_it() {
    let agent = Agent::default();
    let sandbox = agent.sandbox_with(&[("data/beside", "1"), ("data/host/hidden", "1")]);
    let mount =
        "mkdir -p gpujob-work/data/host ../host; printf 0 >../host/own; mount --bind ../host gpujob-work/data/host";
    with_mounts(&sandbox, mount, || {
        let upload = upload_of(agent.pack(&[("data/host/own", "2"), ("data/hosts", "2")]));
        let contents =
            Contents { has_downloads: true, upload, mounts: vec!["data/host".into()], ..Contents::default() };
        let directory = agent.prepare_in(&sandbox, &contents).unwrap().directory;
        assert_has(&directory, &[("data/beside", "1"), ("data/host/own", "0"), ("data/hosts", "2")]);
    });
}

#[test]
fn a_download_reaches_a_folder_that_a_step_has_linked_to_another_file_system() {
    let agent = Agent::default();
    write(&agent.folder("run-1"), &[("data", "->../disk")]);
    with_mounts(&agent.folder(""), "mkdir disk; mount -t tmpfs none disk", || {
        assert_eq!(agent.run_step("run-1", &[("data/a", "1"), ("data/b/c", "1")], "true"), NOTHING);
        agent.assert_has("disk", &[("a", "1"), ("b/c", "1")]);
    });
}

#[test]
fn a_mounted_volume_has_one_path_for_all_tasks_that_can_reach_it() {
    let agent = Agent::default();
    let workspace = Workspace { location: Location::Mounted, run_folder: "run-1".into(), lender: None };
    let contents = Contents { workspace: Some(workspace), has_downloads: true, ..Contents::default() };
    let volume = agent.dir.open_folder("work/volumes/roles/gpujob/mine");
    agent.dir.open_folder("work/volumes/roles/another/theirs");
    let in_image = agent.dir.path.join("image/mnt/mesos/sandbox");
    let of_volume = Path::new(&volume).join("run-1");
    for (sandbox, expected) in [
        (agent.sandbox_with(&[]), of_volume.clone()),
        (agent.sandbox_with(&[]), of_volume),
        (in_image.clone(), in_image.join(WORKSPACE_MOUNT).join("run-1")),
    ] {
        write(&sandbox, &[("download", "1")]);
        with_mounts(&sandbox, &format!("mkdir {WORKSPACE_MOUNT}; mount --bind {volume} {WORKSPACE_MOUNT}"), || {
            assert_eq!(agent.prepare_in(&sandbox, &contents).unwrap().directory, expected);
            assert_eq!(expected.metadata().unwrap().mode() & 0o777, 0o750);
            assert_has(&expected, &[("download", "1")]);
        });
    }
}

#[test]
fn an_agent_without_the_shared_mount_writes_nothing_to_its_own_disk() {
    let agent = Agent::default();
    let location = Location::Shared(format!("{}/nfs/job", agent.dir.path.display()));
    let workspace = Workspace { location, run_folder: "run-1".into(), lender: None };
    let why = why_not(agent.prepare(&Contents { workspace: Some(workspace), ..Contents::default() }));
    assert!(why.contains("/nfs/job") && why.contains("mount workspace.sharedPath"), "{why}");
    assert!(!agent.dir.path.join("nfs").exists());
}

#[test]
fn a_full_workspace_is_named_with_the_fix_and_keeps_no_unfinished_file() {
    let agent = Agent::default();
    with_mounts(&agent.dir.path, "mkdir job; mount -t tmpfs -o size=64k none job", || {
        let why = why_not(agent.try_upload(EarlierUpload::OnRecord, "run-1", &[("big", &"x".repeat(100_000))]));
        assert!(why.starts_with("not started") && why.contains("/big") && why.contains("workspace.size"), "{why}");
        agent.assert_has("run-1", &[]);
    });
}

#[test]
fn without_a_workspace_the_upload_replaces_downloads_and_files_replace_both() {
    let agent = Agent::default();
    let sandbox = agent.sandbox_with(&[("a", "download"), ("b", "download"), ("linked", "->../..")]);
    let contents = Contents {
        has_downloads: true,
        upload: upload_of(agent.pack(&[
            ("b", "upload"),
            ("c", "upload"),
            ("linked/d", "upload"),
            ("stdout", "upload"),
        ])),
        files: vec![file("c", "file"), file("bin/run", "#!/bin/sh\necho ran")],
        ..Contents::default()
    };
    let directory = agent.prepare_in(&sandbox, &contents).unwrap().directory;
    assert_eq!(shell(&directory, "test ! -x c; bin/run; rm bin/run"), "ran\n");
    let expected = [("a", "download"), ("b", "upload"), ("c", "file"), ("linked/d", "upload"), ("stdout", "upload")];
    assert_has(&directory, &expected);
    assert!(
        directory.join("b").metadata().unwrap().modified().unwrap() > SystemTime::now() - Duration::from_secs(3600)
    );
}

#[test]
fn a_link_to_a_mount_follows_each_task_and_replaces_no_file() {
    let agent = Agent::default();
    let linking = |path: &str| Contents {
        links: vec![Link { path: path.into(), target: "gpujob-mounts/0".into() }],
        has_downloads: true,
        ..agent.in_workspace("run-1")
    };
    fs::create_dir_all(agent.folder("run-1/in/data")).unwrap();
    for _ in 0..2 {
        let sandbox = agent.sandbox_with(&[("gpujob-mounts/0/rows", "1")]);
        agent.prepare_in(&sandbox, &linking("in/data")).unwrap();
        agent.assert_has("run-1", &[("in/data", &format!("->{}/gpujob-mounts/0", sandbox.display()))]);
    }
    assert!(why_not(agent.prepare(&linking("in"))).contains("choose another mountPath"));
}

#[test]
fn no_entry_of_an_archive_leaves_its_folder() {
    use tar::EntryType::{Fifo, Link, Regular, Symlink};

    let agent = Agent::default();
    let outside = agent.dir.write("outside/file", "safe");
    let outside_folder = outside.trim_end_matches("/file");
    for entries in [
        &[(Regular, "../../../../../../outside/file", "")][..],
        &[(Regular, &outside, "")],
        &[(Symlink, "link", outside_folder), (Regular, "link/file", "")],
        &[(Link, "twin", &outside)],
        &[(Symlink, "link", outside_folder), (Link, "twin", "link/file")],
        &[(Fifo, "pipe", "")],
    ] {
        let mut builder = tar::Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o644);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        let archive = Source::Path(agent.dir.write("bad.tar", builder.into_inner().unwrap()));
        let why = why_not(agent.prepare(&Contents { upload: upload_of(archive), ..Contents::default() }));
        assert!(why.starts_with("no upload: the upload is damaged") && !why.contains("bad.tar"), "{why}");
        assert_eq!(fs::read_to_string(&outside).unwrap(), "safe");
        assert_eq!(fs::metadata(&outside).unwrap().nlink(), 1);
    }
}

#[test]
fn an_archive_that_is_cut_short_anywhere_places_nothing() {
    let agent = Agent::default();
    let Source::Path(whole) = agent.pack(&[("a", "1"), ("b", "2")]) else { unreachable!() };
    for length in [0, 100, 1024, 1536, 2560] {
        let archive = Source::Path(agent.dir.write("short.tar", &fs::read(&whole).unwrap()[..length]));
        let why = why_not(agent.prepare(&Contents { upload: upload_of(archive), ..agent.in_workspace("run-1") }));
        assert!(why.starts_with("no upload") && why.contains("ends too early"), "{why}");
        agent.assert_has("run-1", &[]);
    }
}

#[test]
fn a_store_that_the_agent_has_not_mounted_is_named_without_the_ticket_and_costs_no_file() {
    let agent = Agent::default();
    agent.upload("run-1", &[("train.py", "1")]);
    let upload = upload_of(Source::Path(format!("{}/store/hunter2", agent.dir.path.display())));
    let why = why_not(agent.prepare(&Contents { upload, ..agent.in_workspace("run-1") }));
    assert!(why.starts_with("no upload") && why.contains("at the same path") && !why.contains("hunter2"), "{why}");
    agent.assert_has("run-1", &[("train.py", "1")]);
}
