//! The free room on the disk of a store in a folder.

use rustix::io::Errno;

use super::backend::Store;
use super::error::{StoreError, blocking};

impl Store {
    /// Fails as a write would if the disk has no room for that many bytes, even without abandoned uploads' parts.
    pub(super) async fn check_disk(&self, bytes: u64) -> Result<(), StoreError> {
        if self.disk_has_room(bytes).await? {
            return Ok(());
        }
        self.make_room(crate::clock::wall()).await;
        if self.disk_has_room(bytes).await? { Ok(()) } else { Err(std::io::Error::from(Errno::NOSPC).into()) }
    }

    async fn disk_has_room(&self, bytes: u64) -> Result<bool, StoreError> {
        let Some(folder) = self.folder().map(std::path::Path::to_owned) else { return Ok(true) };
        // Some network file systems tell no size.
        let Some(disk) = blocking(move || Ok(rustix::fs::statvfs(&folder).ok())).await? else { return Ok(true) };
        Ok(disk.f_blocks == 0 || disk.f_bavail.saturating_mul(disk.f_frsize) >= bytes)
    }
}
