//! Uses real folders and locks, as the tasks of one agent would.

use std::os::unix::fs::{chown, symlink};
use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use testbed::Workdir;

use super::entry::MAX_AGE;
use super::*;

struct Agent {
    dir: Workdir,
    cache: Cache,
}

fn digest(name: &str) -> ContentDigest {
    ContentDigest::of(name.as_bytes())
}

fn unpack(name: &str, folder: &Path) -> io::Result<()> {
    fs::create_dir(folder.join("lib"))?;
    fs::write(folder.join(DESCRIPTION_FILE), name)
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

impl Agent {
    fn new(max_bytes: u64) -> Self {
        let dir = Workdir::default();
        set_mode(&dir.path, 0o1777);
        Self { cache: Cache::open(&dir.path, max_bytes).unwrap(), dir }
    }

    fn add(&self, name: &str, bytes: u64) -> io::Result<Lease> {
        self.cache.add(digest(name), bytes, |folder| unpack(name, folder))
    }

    fn has(&self, name: &str) -> bool {
        self.cache.find(digest(name)).unwrap().is_some()
    }

    /// One letter for each folder in the cache, whatever its state.
    fn letters(&self) -> String {
        let names = tree::names_in(&self.cache.folder).unwrap();
        let letter = |name| fs::read_to_string(self.cache.folder.join(name).join(DESCRIPTION_FILE)).unwrap();
        let mut letters = Vec::from_iter(names.iter().map(letter));
        letters.sort();
        letters.concat()
    }

    fn change_only_entry(&self, change: impl FnOnce(&mut Entry)) {
        let mut entry = self.cache.entries().unwrap().remove(0);
        let before = self.cache.path_of(&entry);
        change(&mut entry);
        fs::rename(before, self.cache.path_of(&entry)).unwrap();
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        tree::unlock_folders(&self.dir.path);
    }
}

#[test]
fn tasks_that_start_together_unpack_once_and_share_a_read_only_entry() {
    let agent = Agent::new(10);
    let (start, unpackings) = (Barrier::new(8), AtomicU32::new(0));
    let task = || {
        start.wait();
        let counted = |folder: &Path| {
            unpackings.fetch_add(1, Ordering::Relaxed);
            unpack("a", folder)
        };
        agent.cache.add(digest("a"), 10, counted).unwrap()
    };
    let leases = thread::scope(|scope| [(); 8].map(|()| scope.spawn(task)).map(|task| task.join().unwrap()));
    assert_eq!((unpackings.into_inner(), agent.letters()), (1, "a".into()));
    assert!(leases.iter().all(|lease| lease.path == leases[0].path));
    assert!(tree::Walk::new(&leases[0].path).all(|found| found.unwrap().1.mode() & 0o222 == 0));
}

#[test]
fn the_least_recently_used_idle_entries_make_room() {
    let agent = Agent::new(30);
    let running = agent.add("a", 10).unwrap();
    drop([agent.add("b", 10).unwrap(), agent.add("c", 10).unwrap()]);
    assert!(agent.has("b"));
    agent.add("d", 10).unwrap();
    assert_eq!(agent.letters(), "abd");

    // An environment that cannot fit evicts nothing.
    assert!(agent.add("e", 21).err().unwrap().to_string().contains("raise --python-cache-size"));
    assert_eq!(agent.letters(), "abd");
    drop(running);
    assert!(agent.add("e", u64::MAX).is_err());
    agent.add("e", 21).unwrap();
    assert_eq!(agent.letters(), "e");
}

#[test]
fn an_entry_that_may_be_incomplete_is_never_used_and_is_removed_once_it_is_idle() {
    let changes: [fn(&mut Entry); 4] = [
        |entry| entry.boot = "earlier".into(),
        |entry| entry.created -= MAX_AGE + Duration::from_secs(1),
        |entry| entry.state = State::Unfinished,
        |entry| entry.state = State::Discarded,
    ];
    for change in changes {
        let agent = Agent::new(100);
        let running = agent.add("a", 10).unwrap();
        agent.change_only_entry(change);
        assert!(!agent.has("a"));
        agent.add("a", 10).unwrap();
        assert_eq!(agent.letters(), "aa");
        drop(running);
        agent.add("b", 10).unwrap();
        assert_eq!(agent.letters(), "ab");
    }
}

#[test]
fn an_unpacking_that_fails_leaves_nothing_and_delays_no_other_environment() {
    let agent = Agent::new(20);
    let failing = |folder: &Path| {
        unpack("a", folder)?;
        // The unfinished entry takes its room already.
        assert!(agent.add("b", 11).is_err() && agent.add("b", 10).is_ok());
        Err(ErrorKind::StorageFull.into())
    };
    assert_eq!(agent.cache.add(digest("a"), 10, failing).err().unwrap().kind(), ErrorKind::StorageFull);
    assert_eq!(agent.letters(), "b");
}

#[test]
fn an_environment_that_the_disk_has_no_room_for_is_not_begun() {
    let agent = Agent::new(u64::MAX);
    assert!(agent.add("a", u64::MAX).err().unwrap().to_string().contains("is on a full disk"));
    assert_eq!(agent.letters(), "");
}

#[test]
fn a_folder_that_another_user_could_have_written_to_is_not_trusted() {
    let agent = Agent::new(10);
    let (folder, moved) = (&agent.cache.folder, agent.dir.path.join("moved"));
    let is_refused = || agent.cache.find(digest("a")).is_err_and(|error| error.to_string().contains("private folder"));
    agent.add("a", 10).unwrap();
    set_mode(folder, 0o770);
    assert!(is_refused());
    set_mode(folder, 0o700);
    assert!(agent.has("a"));
    if geteuid().is_root() {
        chown(folder, Some(1), None).unwrap();
        assert!(is_refused());
        chown(folder, Some(0), None).unwrap();
        chown(&agent.dir.path, Some(1), None).unwrap();
        assert!(Cache::open(&agent.dir.path, 10).is_err());
        chown(&agent.dir.path, Some(0), None).unwrap();
    }
    fs::rename(folder, &moved).unwrap();
    symlink(&moved, folder).unwrap();
    assert!(is_refused());
    set_mode(&agent.dir.path, 0o777);
    assert!(Cache::open(&agent.dir.path, 10).err().unwrap().to_string().contains("mode 1777"));
}
