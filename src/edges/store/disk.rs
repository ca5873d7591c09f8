//! The free room on the disk of a store in a folder.

use super::backend::Store;
use super::error::{StoreError, blocking};

impl Store {
    /// Whether the disk has room for that many bytes, if necessary after deleting the parts of abandoned uploads.
    pub(super) async fn finds_room_on_disk(&self, bytes: u64) -> Result<bool, StoreError> {
        if self.disk_has_room(bytes).await? {
            return Ok(true);
        }
        self.make_room(crate::clock::wall()).await;
        self.disk_has_room(bytes).await
    }

    async fn disk_has_room(&self, bytes: u64) -> Result<bool, StoreError> {
        let Some(folder) = self.folder().map(std::path::Path::to_owned) else { return Ok(true) };
        // Some network file systems tell no size.
        let Some(disk) = blocking(move || Ok(rustix::fs::statvfs(&folder).ok())).await? else { return Ok(true) };
        Ok(disk.f_blocks == 0 || disk.f_bavail.saturating_mul(disk.f_frsize) >= bytes)
    }
}
