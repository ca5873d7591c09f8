//! Lists, marks and deletes what lasts by time: uploads, jobs' logs and records, parts and tickets.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutPayload};

use super::backend::{Store, written};
use super::error::{StoreError, blocking, optional};
use super::folder::{self, Durability};
use super::{keys, tickets};
use gpujob_contract::digest::ContentDigest;
use gpujob_core::model::ids::is_dns_label;
use gpujob_core::model::retention::{Stored, Times};
use gpujob_core::model::time::Moment;

/// Each of these has a folder for each namespace.
const BY_NAMESPACE: [&str; 8] =
    ["objects", "archives", "held", "records", "cache", "collection", "logs", "unused/logs"];
/// Parts that are idle for this long are abandoned, since a client gives up after two minutes without a connection.
const ABANDONED_AFTER: Duration = Duration::from_secs(180);

fn marker(stored: &Stored) -> Path {
    keys::unused(&match stored {
        Stored::Upload { namespace, digest } => keys::earlier_upload(namespace, *digest),
        Stored::Logs { namespace, job_name, job_uid } => Path::from_iter(["logs", namespace, job_name, job_uid]),
    })
}

/// Gives `None` for a key that gpujob did not write, so that such objects are left alone.
fn parse(key: &str) -> Option<Stored> {
    let upload = |namespace: &str, hex| {
        Some(Stored::Upload { namespace: namespace.into(), digest: ContentDigest::from_hex(hex)? })
    };
    match key.split('/').collect::<Vec<_>>()[..] {
        ["uploads", name] => {
            let (namespace, hex) = name.strip_suffix(".tar")?.split_once('.')?;
            upload(namespace, hex)
        }
        ["held", namespace, hex] => upload(namespace, hex),
        ["logs", namespace, job_name, job_uid]
        | ["logs", namespace, job_name, job_uid, _, _, _]
        | ["records", namespace, job_name, job_uid, _, _, _, _] => {
            Some(Stored::Logs { namespace: namespace.into(), job_name: job_name.into(), job_uid: job_uid.into() })
        }
        _ => None,
    }
}

fn namespace_of(stored: &Stored) -> &str {
    let (Stored::Upload { namespace, .. } | Stored::Logs { namespace, .. }) = stored;
    namespace
}

impl Store {
    /// The namespaces that have anything in the store.
    pub async fn namespaces(&self) -> Result<BTreeSet<String>, StoreError> {
        let objects = self.objects().await?;
        let mut namespaces = BTreeSet::new();
        for folder in BY_NAMESPACE {
            let listed = objects.list_with_delimiter(Some(&folder.into())).await?;
            namespaces.extend(listed.common_prefixes.iter().filter_map(Path::filename).map(String::from));
        }
        for folder in ["uploads", "unused/uploads"] {
            let mut listed = self.list(folder.into());
            while let Some(object) = listed.try_next().await? {
                let stored = parse(object.key.as_ref().trim_start_matches("unused/"));
                namespaces.extend(stored.as_ref().map(namespace_of).map(String::from));
            }
        }
        namespaces.retain(|namespace| is_dns_label(namespace));
        Ok(namespaces)
    }

    /// Returns the namespace's uploads, and its jobs that have logs or records.
    pub(super) async fn inventory(&self, namespace: &str) -> Result<BTreeMap<Stored, Times>, StoreError> {
        let mut inventory = BTreeMap::<Stored, Times>::new();
        let own = ["held", "logs", "records", "unused/logs"].map(|folder| Path::from(folder).join(namespace));
        for prefix in own.into_iter().chain(["uploads".into(), "unused/uploads".into()]) {
            let mut listed = self.list(prefix);
            while let Some(object) = listed.try_next().await? {
                let marked_key = object.key.as_ref().strip_prefix("unused/");
                let stored = parse(marked_key.unwrap_or(object.key.as_ref()));
                let Some(stored) = stored.filter(|stored| namespace_of(stored) == namespace) else { continue };
                let is_upload = matches!(stored, Stored::Upload { .. });
                let times = inventory.entry(stored).or_default();
                if marked_key.is_some() {
                    times.marked = Some(object.head.written);
                } else if is_upload {
                    times.held = times.held.max(Some(object.head.written));
                }
            }
        }
        Ok(inventory)
    }

    pub(super) async fn mark_unused(&self, stored: &Stored) -> Result<(), StoreError> {
        self.put(&marker(stored), PutPayload::new(), Durability::Unsynced).await
    }

    pub async fn mark_used(&self, stored: &Stored) -> Result<(), StoreError> {
        self.delete(&marker(stored)).await
    }

    /// Whether the marker that an inventory has shown has been deleted or replaced since.
    pub(super) async fn was_used_since(&self, stored: &Stored, times: Times) -> Result<bool, StoreError> {
        let Some(marked) = times.marked else { return Ok(false) };
        // Allow a second's difference, because a listing has more precise times than a read of one object.
        Ok(self.head(&marker(stored)).await?.is_none_or(|marker| marker.written.since(marked).as_secs() > 1))
    }

    /// In a folder, deletes a namespace's empty folders, and the files whose writing was cut off before `limit`.
    pub(super) async fn tidy(&self, namespace: &str, limit: Moment) -> Result<(), StoreError> {
        let Some(store) = self.folder() else { return Ok(()) };
        let folders = BY_NAMESPACE.map(|folder| store.join(folder).join(namespace));
        let limit = std::time::UNIX_EPOCH + limit.since(Moment(0));
        blocking(move || folders.iter().try_for_each(|path| folder::tidy(path, limit))).await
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
