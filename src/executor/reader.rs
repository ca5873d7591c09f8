//! `gpujob-executor read MODE PATH RUN_PATH [FOLDER]` makes a path of a workspace readable through its agent, which
//! serves only what is within a sandbox.
//!
//! It runs in the workspace as a step's program. RUN_PATH is the workspace's path as status has it. FOLDER names
//! an earlier run's folder, which is beside that path and is read in its place.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use gpujob_contract::reader::{
    ANSWER_FILE, Answer, COPY_LINK, Entry, LIST_MODE, MAX_ANSWER_BYTES, MAX_ENTRIES, OPEN_MODE, PACK_FILE,
};
use gpujob_contract::sandbox::WORKSPACE_MOUNT;
use nix::fcntl::OFlag;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::statvfs::statvfs;

use crate::folder::copy::{Copier, hard_link_all};
use crate::folder::tree::{self, At, Walk};

/// Where the opened path is copied to, if the agent cannot serve it in place.
const OWN_COPY: &str = "copy.own";
const MAX_PROBLEMS: usize = 20;
const MAX_PACKED_FILE_BYTES: u64 = 256 << 10;
const MAX_PACK_BYTES: u64 = 1 << 30;

/// Takes the arguments after `read`. Call this before any other thread has started, so that all threads block SIGTERM.
pub fn run(arguments: &[String]) -> ExitCode {
    match answer_and_wait(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpujob: cannot read the workspace: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Returns only after SIGTERM, since the job has to keep running while its files are read.
fn answer_and_wait(arguments: &[String]) -> Result<()> {
    static IS_STOPPED: AtomicBool = AtomicBool::new(false);

    let (is_open, path, run_path, earlier_folder) = match arguments {
        [mode, path, run_path, rest @ ..] if mode == LIST_MODE || mode == OPEN_MODE => {
            (mode == OPEN_MODE, path, run_path, rest.first())
        }
        _ => bail!("the arguments must be {LIST_MODE} or {OPEN_MODE}, PATH, RUN_PATH and perhaps FOLDER"),
    };
    let work_folder = fs::canonicalize(env::var_os("MESOS_SANDBOX").context("only a step can run this command")?)?;
    let sandbox = work_folder.parent().context("$MESOS_SANDBOX is in no sandbox")?;
    let reader = Reader {
        sandbox,
        workspace: &env::current_dir()?,
        run_path: Path::new(run_path),
        free_bytes: &|| {
            let disk = statvfs(sandbox)?;
            Ok(disk.blocks_available().saturating_mul(disk.fragment_size()))
        },
        is_stopped: &IS_STOPPED,
    };

    let stop_signal = SigSet::from(Signal::SIGTERM);
    stop_signal.thread_block()?;
    let waiter = thread::Builder::new().spawn(move || {
        stop_signal.wait().ok();
        IS_STOPPED.store(true, Ordering::Relaxed);
    })?;
    let answer = match earlier_folder {
        Some(folder) => reader.answer_from_earlier_run(folder, path, is_open),
        None => reader.answer(path, is_open),
    };
    let written = write_answer(sandbox, &answer);
    drop(answer);
    if written.is_ok() {
        waiter.join().ok();
    }
    tree::remove(&sandbox.join(PACK_FILE))?;
    tree::remove(&sandbox.join(OWN_COPY))?;
    written
}

fn write_answer(sandbox: &Path, answer: &Answer) -> Result<()> {
    let mut text = serde_json::to_vec(answer)?;
    if text.len() > MAX_ANSWER_BYTES {
        text = serde_json::to_vec(&Answer::TooManyEntries)?;
    }
    Ok(crate::folder::write_file(sandbox, "reader", ANSWER_FILE, &text)?)
}

struct Reader<'a> {
    /// Canonical, as `workspace` is.
    sandbox: &'a Path,
    workspace: &'a Path,
    run_path: &'a Path,
    /// Measures the free room on the sandbox's disk.
    free_bytes: &'a dyn Fn() -> io::Result<u64>,
    is_stopped: &'a AtomicBool,
}

impl Reader<'_> {
    fn answer(&self, path: &str, is_open: bool) -> Answer {
        let answer = match self.try_answer(path, is_open) {
            Ok(answer) => answer,
            Err(error) if error.kind() == ErrorKind::StorageFull => Answer::NoRoom,
            Err(error) => Answer::Failed { why: error.to_string() },
        };
        if !matches!(answer, Answer::Listed { .. }) {
            // A failure shows when the reader ends, since the removal is repeated then.
            tree::remove(&self.sandbox.join(OWN_COPY)).ok();
        }
        answer
    }

    fn answer_from_earlier_run(&self, folder: &str, path: &str, is_open: bool) -> Answer {
        if self.workspace_is_link() || Path::new(folder).file_name() != Some(folder.as_ref()) {
            return Answer::Outside;
        }
        let workspace = self.workspace.with_file_name(folder);
        Reader { workspace: &workspace, run_path: &self.run_path.with_file_name(folder), ..*self }.answer(path, is_open)
    }

    fn try_answer(&self, path: &str, is_open: bool) -> io::Result<Answer> {
        if self.workspace_is_link() {
            return Ok(Answer::Outside);
        }
        let real = match self.workspace.join(path).canonicalize() {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(Answer::Missing);
            }
            real => real.at("read", Path::new(path))?,
        };
        let Ok(relative) = real.strip_prefix(self.workspace) else { return Ok(Answer::Outside) };
        let listing = list(&real, is_open)?;
        if !is_open || listing == Answer::TooManyEntries {
            return Ok(listing);
        }
        let link = self.sandbox.join(COPY_LINK);
        if let Some(mounted) = self.workspace_in_sandbox() {
            symlink(tree::join(&mounted, relative), &link).at("create", &link)?;
            return Ok(self.with_pack(&real, listing));
        }
        drop(listing);
        let copy = self.sandbox.join(OWN_COPY);
        self.copy(&real, &copy)?;
        symlink(&copy, &link).at("create", &link)?;
        // The copy is listed, since a running step may have changed the original meanwhile.
        Ok(self.with_pack(&copy, list(&copy, is_open)?))
    }

    /// A pack only saves time, so the answer goes without one if packing fails.
    fn with_pack(&self, top: &Path, mut answer: Answer) -> Answer {
        if let Answer::Listed { entries, .. } = &mut answer
            && entries.len() > 1
            && self.pack(top, entries).is_err()
        {
            entries.iter_mut().for_each(|entry| entry.pack_offset = None);
            tree::remove(&self.sandbox.join(PACK_FILE)).ok();
        }
        answer
    }

    /// The pack may take a quarter of the free disk. A file that does not fit, or has changed since it was listed, is
    /// left for the agent to serve by itself.
    fn pack(&self, top: &Path, entries: &mut [Entry]) -> io::Result<()> {
        let room = MAX_PACK_BYTES.min((self.free_bytes)()? / 4);
        let mut pack = BufWriter::with_capacity(1 << 20, fs::File::create_new(self.sandbox.join(PACK_FILE))?);
        let mut offset = 0;
        let mut contents = Vec::new();
        for entry in entries {
            self.check_for_stop()?;
            let is_small_file = is_plain(entry.mode) && (1..=MAX_PACKED_FILE_BYTES).contains(&entry.size);
            if is_small_file && offset + entry.size <= room && read_as_listed(top, entry, &mut contents).is_ok() {
                pack.write_all(&contents)?;
                entry.pack_offset = Some(offset);
                offset += entry.size;
            }
        }
        pack.flush()
    }

    /// A workspace that a step has replaced with a link is refused, since the reader then runs wherever the link leads.
    fn workspace_is_link(&self) -> bool {
        if self.run_path.is_absolute() {
            self.run_path.ancestors().take(2).any(Path::is_symlink)
        } else {
            self.sandbox.join(WORKSPACE_MOUNT).join(self.run_path).is_symlink()
        }
    }

    /// The workspace's path within the sandbox, if the agent has mounted it there and so can serve it in place.
    fn workspace_in_sandbox(&self) -> Option<PathBuf> {
        let mounted = self.sandbox.join(WORKSPACE_MOUNT).join(self.run_path.file_name()?).canonicalize().ok()?;
        let is_workspace = tree::is_same_file(&mounted.metadata().ok()?, &self.workspace.metadata().ok()?);
        (is_workspace && mounted.starts_with(self.sandbox)).then_some(mounted)
    }

    fn check_for_stop(&self) -> io::Result<()> {
        if self.is_stopped.load(Ordering::Relaxed) { Err(io::Error::other("the reader was stopped")) } else { Ok(()) }
    }

    fn copy(&self, original: &Path, copy: &Path) -> io::Result<()> {
        if hard_link_all(original, copy, &|| self.check_for_stop()).is_ok() {
            return Ok(());
        }
        tree::remove(copy)?;
        self.check_for_stop()?;
        self.copy_contents(original, copy)
    }

    /// A copy may take half of the free disk. It is given up if others fill the disk meanwhile, since a full disk would
    /// fail the agent's steps.
    fn copy_contents(&self, original: &Path, copy: &Path) -> io::Result<()> {
        let needed = disk_usage(original);
        let free_at_first = (self.free_bytes)()?;
        if needed > free_at_first / 2 {
            return Err(ErrorKind::StorageFull.into());
        }
        let check = || {
            self.check_for_stop()?;
            if (self.free_bytes)()? < free_at_first / 3 { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
        };
        Copier::new(&check).copy(original, copy)
    }
}

fn is_plain(mode: u32) -> bool {
    mode & nix::libc::S_IFMT == nix::libc::S_IFREG
}

/// Follows no link and waits for no pipe, since a running step may have put either in the file's place.
fn read_as_listed(top: &Path, entry: &Entry, contents: &mut Vec<u8>) -> io::Result<()> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let file = fs::File::options().read(true).custom_flags(flags.bits()).open(top.join(&entry.path))?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() != entry.size || metadata.mtime() != entry.modified {
        return Err(io::Error::other("the file has changed"));
    }
    contents.resize(entry.size as usize, 0);
    (&file).read_exact(contents)
}

/// In bytes. A file with several names counts once.
fn disk_usage(top: &Path) -> u64 {
    let mut counted = BTreeSet::new();
    let files = Walk::new(top).flatten().filter(|(_, metadata)| counted.insert((metadata.dev(), metadata.ino())));
    files.fold(0, |sum, (_, metadata)| sum.saturating_add(metadata.blocks().saturating_mul(512)))
}

fn list(top: &Path, is_recursive: bool) -> io::Result<Answer> {
    if top.symlink_metadata().at("read", top)?.is_dir() {
        fs::read_dir(top).at("read", top)?;
    }
    let (mut entries, mut problems) = (Vec::new(), Vec::new());
    let mut name_bytes = 0;
    let walk = if is_recursive { Walk::new(top) } else { Walk::shallow(top) };
    for (count, found) in walk.enumerate() {
        if count >= MAX_ENTRIES || name_bytes > MAX_ANSWER_BYTES {
            return Ok(Answer::TooManyEntries);
        }
        match found.and_then(|(path, metadata)| describe(top, &path, &metadata)) {
            Ok(entry) => {
                name_bytes += entry.path.len() + entry.target.as_ref().map_or(0, String::len);
                entries.push(entry);
            }
            Err(error) if problems.len() < MAX_PROBLEMS => problems.push(error.to_string()),
            Err(_) => {}
        }
    }
    Ok(Answer::Listed { entries, problems })
}

fn describe(top: &Path, path: &Path, metadata: &fs::Metadata) -> io::Result<Entry> {
    let not_utf8 = || io::Error::other(format!("{} has a name that is not UTF-8", path.display()));
    let target = if metadata.is_symlink() { fs::read_link(top.join(path)).ok() } else { None };
    Ok(Entry {
        path: path.to_str().ok_or_else(not_utf8)?.into(),
        mode: metadata.mode(),
        size: metadata.len(),
        modified: metadata.mtime(),
        target: target.and_then(|target| target.into_os_string().into_string().ok()),
        pack_offset: None,
    })
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use testbed::Workdir;

    use super::*;

    static NEVER: AtomicBool = AtomicBool::new(false);

    struct Agent {
        dir: Workdir,
        sandbox: PathBuf,
        workspace: PathBuf,
    }

    impl Agent {
        fn with_workspace_at(path: &str) -> Self {
            let dir = Workdir::default();
            let [sandbox, workspace] = ["sandbox", path].map(|path| fs::canonicalize(dir.open_folder(path)).unwrap());
            dir.write(&format!("{path}/out/deep/numbers"), "1".repeat(10_000));
            symlink("deep/numbers", workspace.join("out/latest")).unwrap();
            symlink(&sandbox, workspace.join("away")).unwrap();
            Self { dir, sandbox, workspace }
        }

        fn reader(&self) -> Reader<'_> {
            let Self { sandbox, workspace, .. } = self;
            Reader { sandbox, workspace, run_path: workspace, free_bytes: &|| Ok(u64::MAX), is_stopped: &NEVER }
        }

        fn inode(&self, path: &Path) -> u64 {
            self.sandbox.join(path).metadata().unwrap().ino()
        }
    }

    #[track_caller]
    fn paths(answer: Answer) -> Vec<String> {
        let Answer::Listed { entries, .. } = answer else { panic!("{answer:?}") };
        let describe = |entry: Entry| entry.path + &entry.target.map(|to| format!("->{to}")).unwrap_or_default();
        BTreeSet::from_iter(entries.into_iter().map(describe)).into_iter().collect()
    }

    #[test]
    fn a_listing_has_one_level_and_follows_no_link_out_of_the_workspace() {
        let agent = Agent::with_workspace_at("nfs/job/run-1");
        let answer = |path| agent.reader().answer(path, false);
        assert_eq!(paths(answer("out")), ["", "deep", "latest->deep/numbers"]);
        assert!(matches!(answer("out/latest"), Answer::Listed { entries, .. } if entries[0].size == 10_000));
        assert_eq!([answer("out/absent"), answer("out/latest/x")], [Answer::Missing, Answer::Missing]);
        assert_eq!([answer("away"), answer(".."), answer("/")], [Answer::Outside, Answer::Outside, Answer::Outside]);
        assert_eq!(tree::names_in(&agent.sandbox).unwrap(), [""; 0]);

        fs::write(agent.workspace.join("out/deep").join(OsStr::from_bytes(b"\xff")), "").unwrap();
        let Answer::Listed { entries, problems } = answer("out/deep") else { panic!() };
        assert_eq!((entries.len(), problems), (2, vec!["\u{fffd} has a name that is not UTF-8".to_owned()]));
    }

    #[test]
    fn a_workspace_that_a_step_has_replaced_with_a_link_is_refused() {
        let agent = Agent::with_workspace_at("elsewhere/run-1");
        symlink("elsewhere", agent.dir.path.join("job")).unwrap();
        symlink(&agent.workspace, agent.dir.open_folder("sandbox/gpujob-workspace") + "/run-1").unwrap();
        for run_path in [agent.dir.path.join("job/run-1"), agent.sandbox.join("gpujob-workspace/run-1"), "run-1".into()]
        {
            assert_eq!(Reader { run_path: &run_path, ..agent.reader() }.answer("out", false), Answer::Outside);
        }
    }

    #[test]
    fn a_workspace_outside_the_sandbox_is_opened_with_hard_links() {
        let agent = Agent::with_workspace_at("volume/run-1");
        symlink("../volume", agent.sandbox.join(WORKSPACE_MOUNT)).unwrap();
        let answer = Reader { run_path: Path::new("run-1"), ..agent.reader() }.answer("out", true);
        assert_eq!(paths(answer), ["", "deep", "deep/numbers", "latest->deep/numbers"]);
        assert_eq!(fs::read_link(agent.sandbox.join(COPY_LINK)).unwrap(), agent.sandbox.join(OWN_COPY));
        assert_eq!(agent.inode(Path::new("copy/latest")), agent.inode(&agent.workspace.join("out/deep/numbers")));
    }

    #[test]
    fn small_files_are_packed_as_far_as_the_disk_has_room() {
        for (free_bytes, packed) in [(u64::MAX, &["deep/numbers", "small"][..]), (400, &["small"])] {
            let agent = Agent::with_workspace_at("nfs/job/run-1");
            agent.dir.write("nfs/job/run-1/out/small", "abc");
            agent.dir.write("nfs/job/run-1/out/large", "x".repeat(300_000));
            let answer = Reader { free_bytes: &|| Ok(free_bytes), ..agent.reader() }.answer("out", true);
            let Answer::Listed { entries, .. } = answer else { panic!("{answer:?}") };
            let pack = fs::read(agent.sandbox.join(PACK_FILE)).unwrap();
            let mut found = BTreeSet::new();
            for entry in &entries {
                if let Some(offset) = entry.pack_offset {
                    let original = fs::read(agent.workspace.join("out").join(&entry.path)).unwrap();
                    assert!(pack[offset as usize..][..entry.size as usize] == original);
                    found.insert(entry.path.as_str());
                }
            }
            assert_eq!(Vec::from_iter(found), packed);
        }
    }

    #[test]
    fn an_earlier_runs_folder_is_read_unless_it_is_a_link() {
        let agent = Agent::with_workspace_at("nfs/job/run-4");
        agent.dir.write("nfs/job/run-1/old", "");
        symlink(&agent.sandbox, agent.dir.path.join("nfs/job/run-2")).unwrap();
        let answer = |folder| agent.reader().answer_from_earlier_run(folder, "", false);
        assert_eq!(paths(answer("run-1")), ["", "old"]);
        assert_eq!(["run-2", "..", "run-3"].map(answer), [Answer::Outside, Answer::Outside, Answer::Missing]);
    }

    #[test]
    fn a_mounted_volume_is_opened_in_place_from_its_own_path() {
        if !testbed::has_root() {
            return;
        }
        let agent = Agent::with_workspace_at("volume/run-1");
        let isolated = || {
            nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
            let mount = "mount --make-rprivate /; mkdir gpujob-workspace; mount --bind ../volume gpujob-workspace";
            testbed::run(std::process::Command::new("sh").args(["-ec", mount]).current_dir(&agent.sandbox), "")
                .unwrap();
            Reader { run_path: Path::new("run-1"), ..agent.reader() }.answer("out/latest", true)
        };
        assert_eq!(paths(thread::scope(|scope| scope.spawn(isolated).join().unwrap())), [""]);
        let in_mount = agent.sandbox.join("gpujob-workspace/run-1/out/deep/numbers");
        assert_eq!(fs::read_link(agent.sandbox.join(COPY_LINK)).unwrap(), in_mount);
        assert!(!agent.sandbox.join(OWN_COPY).exists());
    }

    #[test]
    fn a_copy_needs_twice_its_size_and_is_given_up_when_others_fill_the_disk_meanwhile() {
        // Hard links cannot reach a sandbox on another file system.
        let other_disk = PathBuf::from(format!("/dev/shm/gpujob-{:x}", fastrand::u64(..)));
        let agent = Agent::with_workspace_at("nfs/job/run-1");
        let copy = other_disk.join(OWN_COPY);
        let open = |at_first: u64, once_begun: u64| {
            fs::create_dir(&other_disk).unwrap();
            let free_bytes = || Ok(if copy.exists() { once_begun } else { at_first });
            let answer = Reader { sandbox: &other_disk, free_bytes: &free_bytes, ..agent.reader() }.answer("out", true);
            let has_copy = copy.exists();
            fs::remove_dir_all(&other_disk).unwrap();
            (answer, has_copy)
        };
        assert_eq!(open(19_000, 19_000), (Answer::NoRoom, false));
        assert_eq!(open(9_000_000, 100_000), (Answer::NoRoom, false));
        let (answer, has_copy) = open(9_000_000, 4_000_000);
        assert_eq!((paths(answer).len(), has_copy), (4, true));
    }

    #[test]
    fn a_stop_ends_a_copy_and_leaves_none() {
        let agent = Agent::with_workspace_at("nfs/job/run-1");
        let answer = Reader { is_stopped: &AtomicBool::new(true), ..agent.reader() }.answer("out", true);
        assert_eq!(answer, Answer::Failed { why: "the reader was stopped".into() });
        assert_eq!(tree::names_in(&agent.sandbox).unwrap(), [""; 0]);
    }

    #[test]
    fn an_answer_that_is_too_large_says_so() {
        let dir = Workdir::default();
        let answer = Answer::Listed { entries: Vec::new(), problems: vec!["x".repeat(MAX_ANSWER_BYTES)] };
        write_answer(&dir.path, &answer).unwrap();
        let written: Answer = serde_json::from_slice(&fs::read(dir.path.join(ANSWER_FILE)).unwrap()).unwrap();
        assert_eq!(written, Answer::TooManyEntries);
    }
}
