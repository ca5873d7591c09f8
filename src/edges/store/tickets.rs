//! Tickets are a folder's equivalent of signed URLs: hard links to uploads, under names that nobody can guess.
//!
//! An agent fetches as the task's user, and that user must not be able to open an upload by its digest.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

use gpujob_core::model::time::Moment;
use gpujob_core::model::upload_address::TICKET_PREFIX;

pub const FOLDER: &str = "tickets";
/// Anybody can open a known path under a folder of this mode, but only the owner can list the folder.
pub const FOLDER_MODE: u32 = 0o711;
const HOUR_MILLISECONDS: i64 = 3_600_000;

#[derive(Clone)]
pub struct Tickets {
    /// Never leaves this process. Ticket names are derived from this secret, so that all launches in one hour share a
    /// link. Random names could exceed the limit on a file's hard links.
    secret: [u8; 32],
}

impl Tickets {
    pub fn new() -> Result<Self, String> {
        let mut secret = [0; 32];
        openssl::rand::rand_bytes(&mut secret).map_err(|error| format!("needs random bytes: {error}"))?;
        Ok(Self { secret })
    }

    /// Returns the path of a link that lasts for at least `lifetime`.
    pub fn issue(&self, store: &Path, key: &str, now: Moment, lifetime: Duration) -> io::Result<PathBuf> {
        let hour = (now.0 / HOUR_MILLISECONDS).to_string();
        let folder = store.join(FOLDER).join(&hour);
        match fs::create_dir(&folder) {
            // The first ticket of each hour deletes old ones. After a failure, the next hour tries again.
            Ok(()) => drop(expire(store, now - lifetime)),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        fs::set_permissions(&folder, Permissions::from_mode(FOLDER_MODE))?;
        let name = Sha256::new().chain_update(&hour).chain_update(key).chain_update(self.secret).finalize();
        let ticket = folder.join(format!("{TICKET_PREFIX}{name:x}.tar"));
        match fs::hard_link(store.join(key), &ticket) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            Ok(()) | Err(_) => Ok(ticket),
        }
    }
}

/// Deletes the tickets of the hours that ended before `limit`.
pub fn expire(store: &Path, limit: Moment) -> io::Result<()> {
    for folder in fs::read_dir(store.join(FOLDER))? {
        let folder = folder?;
        let hour = folder.file_name().to_str().and_then(|name| name.parse::<i64>().ok());
        if hour.is_some_and(|hour| hour < limit.0 / HOUR_MILLISECONDS)
            && let Err(error) = fs::remove_dir_all(folder.path())
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_is_secret_is_shared_within_its_hour_and_lasts_its_lifetime() {
        let dir = testbed::Workdir::default();
        dir.open_folder(FOLDER);
        dir.write("upload", "code");
        let tickets = Tickets::new().unwrap();
        let issue = |tickets: &Tickets, minute: i64| {
            tickets.issue(&dir.path, "upload", Moment(minute * 60_000), Duration::from_secs(3600)).unwrap()
        };
        let first = issue(&tickets, 1);
        assert_eq!(issue(&tickets, 59), first);
        assert_ne!(issue(&Tickets::new().unwrap(), 59), first);
        let second = issue(&tickets, 118);
        assert_eq!(fs::read_to_string(&first).unwrap(), "code");
        issue(&tickets, 120);
        assert_eq!([first.exists(), second.exists()], [false, true]);
    }
}
