//! A ticket lets a task read some objects, under a name that nobody can guess.
//!
//! In a folder, tickets are hard links. An agent reads as the task's user, who must not be able to open an object by its
//! digest. In a bucket, a ticket lists signed URLs.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, Shared};
use moka::sync::Cache;
use sha2::{Digest, Sha256};

use super::error::StoreError;
use gpujob_core::model::time::Moment;

pub const FOLDER: &str = "tickets";
/// Anybody can open a known path under a folder of this mode, but only the owner can list the folder.
pub const FOLDER_MODE: u32 = 0o711;
/// A ticket lasts at least this long after it is given, because an agent may pull an image for hours before it reads.
const LIFETIME: Duration = Duration::from_secs(6 * 3600);
const HOUR: Duration = Duration::from_secs(3600);
/// A ticket is given out for up to an hour after its URLs were signed.
pub const SIGNATURE_LIFETIME: Duration = LIFETIME.saturating_add(HOUR);

/// Gives whether the store had all that the ticket leads to.
type Making = Shared<BoxFuture<'static, Result<bool, StoreError>>>;

#[derive(Clone)]
pub struct Tickets {
    /// Never leaves this process. Ticket names are derived from this secret, so that all launches in one hour share a
    /// ticket. Random names could exceed the limit on a file's hard links.
    secret: [u8; 32],
    under_way: Cache<String, Making>,
}

pub fn hour_of(moment: Moment) -> i64 {
    moment.0 / HOUR.as_millis() as i64
}

/// The tickets of earlier hours than this have expired.
pub fn first_valid_hour(now: Moment) -> i64 {
    hour_of(now - LIFETIME)
}

impl Tickets {
    pub fn new() -> Result<Self, String> {
        let mut secret = [0; 32];
        openssl::rand::rand_bytes(&mut secret).map_err(|error| format!("needs random bytes: {error}"))?;
        Ok(Self { secret, under_way: Cache::builder().time_to_idle(HOUR).build() })
    }

    pub fn secret_name(&self, subject: &str, now: Moment) -> String {
        let hasher = Sha256::new().chain_update(format!("{} {subject}", hour_of(now))).chain_update(self.secret);
        format!("{:x}", hasher.finalize())
    }

    /// Runs `make` in the background, unless the work of that name has begun already. The outcome is kept until a caller
    /// has seen it, since every caller may have given up by the time that the work ends.
    pub async fn make_once(
        &self,
        name: &str,
        make: impl Future<Output = Result<bool, StoreError>> + Send + 'static,
    ) -> Result<bool, StoreError> {
        let start = || tokio::spawn(make).map(|joined| joined?).boxed().shared();
        let made = self.under_way.get_with_by_ref(name, start).await;
        self.under_way.invalidate(name);
        made
    }
}

/// Makes `ticket` appear at once, as whatever `fill` makes at the path that it is given.
pub fn issue(store: &Path, ticket: &str, now: Moment, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let folder = store.join(FOLDER).join(hour_of(now).to_string());
    let is_first_of_hour = match fs::create_dir(&folder) {
        Ok(()) => true,
        Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
        Err(error) => return Err(error),
    };
    if is_first_of_hour {
        let store = store.to_owned();
        // No launch waits for this. After a failure, the next hour tries again.
        std::thread::Builder::new().spawn(move || expire(&store, now))?;
    }
    fs::set_permissions(&folder, Permissions::from_mode(FOLDER_MODE))?;
    let ticket = store.join(ticket);
    let unfinished = ticket.with_extension(fastrand::u64(..).to_string());
    let issued = fill(&unfinished).and_then(|()| fs::rename(&unfinished, &ticket));
    // Ignore a failure, since what is left expires with its hour.
    fs::remove_dir_all(&unfinished).or_else(|_| fs::remove_file(&unfinished)).ok();
    if ticket.exists() { Ok(()) } else { issued }
}

pub fn make_folder(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(FOLDER_MODE))
}

pub fn link_or_copy(object: &Path, link: &Path) -> io::Result<()> {
    match fs::hard_link(object, link) {
        Err(error) if error.kind() == ErrorKind::TooManyLinks => fs::copy(object, link).map(drop),
        linked => linked,
    }
}

pub fn expire(store: &Path, now: Moment) -> io::Result<()> {
    for folder in fs::read_dir(store.join(FOLDER))? {
        let folder = folder?;
        let hour = folder.file_name().to_str().and_then(|name| name.parse::<i64>().ok());
        if hour.is_some_and(|hour| hour < first_valid_hour(now))
            && let Err(error) = fs::remove_dir_all(folder.path())
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}
