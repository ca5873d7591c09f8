//! The environments that an agent keeps for one Unix user. Each entry is a read-only folder.
//!
//! Any task can be killed at any moment, so tasks coordinate only through `flock`, which ends with its process.
//!
//! | Lock | Held |
//! |---|---|
//! | Exclusive, on the cache's folder | Briefly, to list, create or rename entries |
//! | Exclusive, on an entry | While the entry is unpacked or removed |
//! | Shared, on an entry | While a task uses the entry. `systemd-tmpfiles` leaves a locked folder alone too |

mod entry;

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::fcntl::OFlag;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;

use gpujob_contract::digest::ContentDigest;
use gpujob_contract::python::DESCRIPTION_FILE;

use self::entry::{Entry, State};
use crate::folder::tree::{self, At};

const BOOT_ID_FILE: &str = "/proc/sys/kernel/random/boot_id";
const PRIVATE_MODE: u32 = 0o700;
const READ_ONLY_MODE: u32 = 0o500;
const WRITABLE_BY_OTHERS: u32 = 0o022;
const STICKY: u32 = 0o1000;

pub struct Cache {
    folder: PathBuf,
    max_bytes: u64,
    boot: String,
}

/// An open folder, whose lock ends when this is dropped. An entry is not removed while a task has a lease on it.
pub struct Lease {
    pub path: PathBuf,
    folder: File,
}

impl Lease {
    /// Takes no lock yet.
    fn open(path: PathBuf) -> io::Result<Self> {
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW;
        let folder = File::options().read(true).custom_flags(flags.bits()).open(&path).at("open", &path)?;
        Ok(Self { path, folder })
    }

    fn rename(&mut self, name: &str) -> io::Result<()> {
        let path = self.path.with_file_name(name);
        fs::rename(&self.path, &path).at("create", &path)?;
        self.path = path;
        Ok(())
    }

    /// Takes the shared lock, and records the use as the folder's time.
    fn begin_use(self) -> io::Result<Self> {
        self.folder.lock_shared().at("lock", &self.path)?;
        self.folder.set_modified(SystemTime::now()).ok();
        Ok(self)
    }
}

impl Drop for Lease {
    /// Closing is not enough, since a child that is being started has a copy of the descriptor.
    fn drop(&mut self) {
        self.folder.unlock().ok();
    }
}

enum Lookup {
    Found(Lease),
    /// No task has the entry or is unpacking it, and none can begin to while this lock on the cache is held.
    Absent(Lease),
}

impl Cache {
    /// Every error is a reason to do without the cache.
    pub fn open(shared_folder: &Path, max_bytes: u64) -> io::Result<Self> {
        let (shared, user) = (shared_folder.metadata().at("use", shared_folder)?, geteuid().as_raw());
        let is_sticky_if_shared = shared.mode() & WRITABLE_BY_OTHERS == 0 || shared.mode() & STICKY != 0;
        if !is_sticky_if_shared || ![0, user].contains(&shared.uid()) {
            return Err(refusal(shared_folder, "lets other users replace the cache; give it to root, with mode 1777"));
        }
        if statvfs(shared_folder)?.flags().contains(FsFlags::ST_NOEXEC) {
            return Err(refusal(shared_folder, "is mounted noexec; set --python-cache to another folder"));
        }
        let boot = fs::read_to_string(BOOT_ID_FILE).at("read", Path::new(BOOT_ID_FILE))?.trim().into();
        Ok(Self { folder: shared_folder.join(format!("gpujob-python-{user}")), max_bytes, boot })
    }

    /// Waits if another task is unpacking the environment.
    pub fn find(&self, digest: ContentDigest) -> io::Result<Option<Lease>> {
        match self.look_up(digest)? {
            Lookup::Found(lease) => Ok(Some(lease)),
            Lookup::Absent(_) => Ok(None),
        }
    }

    /// Has `unpack` fill an empty folder with `bytes` of files, unless another task has added the environment meanwhile.
    pub fn add(
        &self,
        digest: ContentDigest,
        bytes: u64,
        unpack: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<Lease> {
        let cache_lock = match self.look_up(digest)? {
            Lookup::Found(lease) => return Ok(lease),
            Lookup::Absent(cache_lock) => cache_lock,
        };
        let entry = Entry { digest, boot: self.boot.clone(), created: now(), bytes, state: State::Unfinished };
        let mut discarded = Vec::new();
        let reserved = self.make_room(bytes, &mut discarded).and_then(|()| self.create(&entry));
        // A removal can take seconds, for which tasks that have their environment must not wait.
        drop(cache_lock);
        for lease in discarded {
            tree::remove(&lease.path).ok();
        }
        let mut lease = reserved?;
        match self.fill(&mut lease, &entry, unpack) {
            // Changing a lock's kind releases the lock first, so the cache stays locked meanwhile.
            Ok(_cache_lock) => lease.begin_use(),
            Err(error) => {
                tree::remove(&lease.path).ok();
                Err(error)
            }
        }
    }

    /// Checks the folder each time, since a cleaner can remove an empty one, and anyone can then take its name.
    fn lock(&self) -> io::Result<Lease> {
        let created = DirBuilder::new().mode(PRIVATE_MODE).create(&self.folder);
        tree::tolerate(&[ErrorKind::AlreadyExists], created).at("create", &self.folder)?;
        let is_private = |found: &fs::Metadata| {
            found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o777 == PRIVATE_MODE
        };
        let taken = || refusal(&self.folder, "is not this user's private folder; have an administrator remove it");
        // The check comes before the lock too, since another user could hold a lock for ever.
        let lease = Lease::open(self.folder.clone()).map_err(|_| taken())?;
        let opened = lease.folder.metadata()?;
        if !is_private(&opened) {
            return Err(taken());
        }
        lease.folder.lock().at("lock", &self.folder)?;
        let is_in_place = self.folder.symlink_metadata().is_ok_and(|named| tree::is_same_file(&named, &opened));
        if is_in_place { Ok(lease) } else { Err(taken()) }
    }

    fn entries(&self) -> io::Result<Vec<Entry>> {
        Ok(tree::names_in(&self.folder)?.iter().filter_map(|name| Entry::parse(name.to_str()?)).collect())
    }

    fn path_of(&self, entry: &Entry) -> PathBuf {
        self.folder.join(entry.name())
    }

    fn is_usable(&self, entry: &Entry) -> bool {
        entry.state == State::Complete
            && entry.is_fresh(&self.boot, now())
            && tree::exists(&self.path_of(entry).join(DESCRIPTION_FILE))
    }

    fn look_up(&self, digest: ContentDigest) -> io::Result<Lookup> {
        loop {
            let cache_lock = self.lock()?;
            let mut being_unpacked = None;
            for entry in self.entries()?.iter().filter(|entry| entry.digest == digest) {
                if self.is_usable(entry) {
                    return Ok(Lookup::Found(Lease::open(self.path_of(entry))?.begin_use()?));
                }
                if entry.state == State::Unfinished
                    && let Ok(lease) = Lease::open(self.path_of(entry))
                    && lease.folder.try_lock_shared().is_err()
                {
                    being_unpacked = Some(lease);
                }
            }
            let Some(lease) = being_unpacked else { return Ok(Lookup::Absent(cache_lock)) };
            drop(cache_lock);
            lease.folder.lock_shared().at("lock", &lease.path)?;
        }
    }

    /// Discards the idle entries that cannot be used, and then the least recently used ones until `bytes` more fit. The
    /// cache must be locked.
    fn make_room(&self, bytes: u64, discarded: &mut Vec<Lease>) -> io::Result<()> {
        let mut discard = |entry: &Entry, mut lease: Lease| {
            lease.rename(&entry.with_state(State::Discarded).name()).map(|()| discarded.push(lease))
        };
        let mut busy_bytes = 0_u64;
        let mut idle = Vec::new();
        for entry in self.entries()? {
            // Another task may just have finished removing the entry.
            let Ok(lease) = Lease::open(self.path_of(&entry)) else { continue };
            if lease.folder.try_lock().is_err() {
                if entry.state != State::Discarded {
                    busy_bytes = busy_bytes.saturating_add(entry.bytes);
                }
            } else if self.is_usable(&entry) {
                idle.push((entry, lease));
            } else {
                discard(&entry, lease).ok();
            }
        }
        let Some(room) = self.max_bytes.checked_sub(busy_bytes.saturating_add(bytes)) else {
            let [needed, busy, most] = [bytes, busy_bytes, self.max_bytes].map(|bytes| bytes.div_ceil(1 << 20));
            return Err(io::Error::other(format!(
                "it takes {needed}Mi, and the agent's cache holds {most}Mi, with {busy}Mi in use; raise \
                 --python-cache-size"
            )));
        };
        // The least recently used entry comes last.
        idle.sort_by_cached_key(|(_, lease)| Reverse(lease.folder.metadata().and_then(|it| it.modified()).ok()));
        while idle.iter().map(|(entry, _)| entry.bytes).fold(0, u64::saturating_add) > room
            && let Some((entry, lease)) = idle.pop()
        {
            discard(&entry, lease)?;
        }
        Ok(())
    }

    /// The cache must be locked.
    fn create(&self, entry: &Entry) -> io::Result<Lease> {
        let path = self.path_of(entry);
        fs::create_dir(&path).at("create", &path)?;
        let lease = Lease::open(path)?;
        lease.folder.lock().at("lock", &lease.path)?;
        Ok(lease)
    }

    /// Completes the entry, and returns the lock on the cache.
    fn fill(
        &self,
        lease: &mut Lease,
        entry: &Entry,
        unpack: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<Lease> {
        let disk = statvfs(&lease.path)?;
        // A size of 0 means that there is no limit.
        if disk.blocks() > 0 && disk.blocks_available().saturating_mul(disk.fragment_size()) < entry.bytes {
            return Err(refusal(&self.folder, "is on a full disk; free some room, or set --python-cache to another"));
        }
        unpack(&lease.path)?;
        tree::make_read_only(&lease.path)?;
        lease.folder.set_permissions(Permissions::from_mode(READ_ONLY_MODE)).at("protect", &lease.path)?;
        let cache_lock = self.lock()?;
        lease.rename(&entry.with_state(State::Complete).name())?;
        Ok(cache_lock)
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn refusal(folder: &Path, why: &str) -> io::Error {
    io::Error::other(format!("{} {why}", folder.display()))
}
