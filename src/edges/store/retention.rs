//! Lists, marks and deletes the stored uploads and logs that no job names any more.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutPayload};

use super::backend::{Store, written};
use super::error::{StoreError, blocking, optional};
use super::tickets;
use gpujob_core::model::retention::Stored;
use gpujob_core::model::time::Moment;

/// Parts that are idle for this long are abandoned, since a client gives up after two minutes without a connection.
const ABANDONED_AFTER: Duration = Duration::from_secs(180);

fn key(stored: &Stored) -> Path {
    match stored {
        Stored::Upload { namespace, digest } => super::keys::earlier_upload(namespace, *digest),
        Stored::Logs { namespace, job_name, job_uid } => Path::from_iter(["logs", namespace, job_name, job_uid]),
    }
}

fn marker(stored: &Stored) -> Path {
    Path::from_iter(Path::from("unused").parts().chain(key(stored).parts()))
}

/// Gives `None` for a key that gpujob did not write, so that such objects are left alone.
fn parse(key: &str) -> Option<Stored> {
    match key.split('/').collect::<Vec<_>>()[..] {
        ["uploads", name] => {
            let (namespace, hex) = name.strip_suffix(".tar")?.split_once('.')?;
            Some(Stored::Upload { namespace: namespace.into(), digest: format!("sha256:{hex}").parse().ok()? })
        }
        ["logs", namespace, job_name, job_uid] | ["logs", namespace, job_name, job_uid, _, _, _] => {
            Some(Stored::Logs { namespace: namespace.into(), job_name: job_name.into(), job_uid: job_uid.into() })
        }
        _ => None,
    }
}

impl Store {
    /// Returns everything in the store, each with the time at which it was marked as unused, if it was.
    pub async fn inventory(&self) -> Result<BTreeMap<Stored, Option<Moment>>, StoreError> {
        let objects = self.objects().await?;
        let mut inventory = BTreeMap::new();
        for folder in ["uploads", "logs"] {
            let mut listed = objects.list(Some(&folder.into()));
            while let Some(object) = listed.try_next().await? {
                inventory.extend(parse(object.location.as_ref()).map(|stored| (stored, None)));
            }
        }
        let mut markers = objects.list(Some(&"unused".into()));
        while let Some(marker) = markers.try_next().await? {
            let stored = marker.location.as_ref().strip_prefix("unused/").and_then(parse);
            inventory.extend(stored.map(|stored| (stored, Some(written(&marker)))));
        }
        Ok(inventory)
    }

    pub async fn mark_unused(&self, stored: &Stored) -> Result<(), StoreError> {
        self.objects().await?.put(&marker(stored), PutPayload::new()).await?;
        Ok(())
    }

    pub async fn mark_used(&self, stored: &Stored) -> Result<(), StoreError> {
        optional(self.objects().await?.delete(&marker(stored)).await)?;
        Ok(())
    }

    /// Does nothing if the object has been marked as used since the inventory was taken.
    pub async fn delete_unused(&self, stored: &Stored, marked: Moment) -> Result<(), StoreError> {
        let objects = self.objects().await?;
        let marker_now = optional(objects.head(&marker(stored)).await)?;
        // Allow a second's difference, because a listing has more precise times than a read of one object.
        if marker_now.is_none_or(|marker| written(&marker).since(marked).as_secs() > 1) {
            return Ok(());
        }
        match stored {
            Stored::Upload { .. } => drop(optional(objects.delete(&key(stored)).await)?),
            Stored::Logs { .. } => self.delete_under(&key(stored)).await?,
        }
        self.mark_used(stored).await
    }

    pub(super) async fn delete_under(&self, prefix: &Path) -> Result<(), StoreError> {
        let objects = self.objects().await?;
        let mut deletions = objects.delete_stream(objects.list(Some(prefix)).map_ok(|object| object.location).boxed());
        while let Some(deleted) = deletions.next().await {
            // Another replica may have deleted the object first.
            optional(deleted)?;
        }
        Ok(())
    }

    /// Deletes the parts of each upload that has received no part since `limit`.
    pub async fn delete_parts_idle_since(&self, limit: Moment) -> Result<(), StoreError> {
        let objects = self.objects().await?;
        let mut uploads = BTreeMap::<String, Vec<_>>::new();
        let mut parts = objects.list(Some(&"parts".into()));
        while let Some(part) = parts.try_next().await? {
            let upload = part.location.as_ref().split('/').nth(1).unwrap_or_default();
            uploads.entry(upload.into()).or_default().push(part);
        }
        for parts in uploads.into_values().filter(|parts| parts.iter().all(|part| written(part) < limit)) {
            for part in parts {
                optional(objects.delete(&part.location).await)?;
            }
        }
        Ok(())
    }

    /// Deletes old tickets. In a folder, their hard links keep objects on the disk.
    pub async fn expire_tickets(&self, now: Moment) -> Result<(), StoreError> {
        let objects = self.objects().await?;
        if let Some(folder) = self.folder().map(std::path::Path::to_owned) {
            return blocking(move || tickets::expire(&folder, now)).await;
        }
        for hour in objects.list_with_delimiter(Some(&tickets::FOLDER.into())).await?.common_prefixes {
            let number = hour.filename().and_then(|name| name.parse::<i64>().ok());
            if number.is_some_and(|number| number < tickets::first_valid_hour(now)) {
                self.delete_under(&hour).await?;
            }
        }
        Ok(())
    }

    /// Deletes the parts of abandoned uploads. Call this after a failed write, since the store may be full.
    pub async fn make_room(&self, now: Moment) {
        // Ignore a failure, since the caller reports the failed write.
        self.delete_parts_idle_since(now - ABANDONED_AFTER).await.ok();
    }
}
