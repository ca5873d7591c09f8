//! Deletes what `Rules` do not keep of one namespace. `pins.rs` makes that safe while others write.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;
use object_store::path::Path;

use super::cache::{ENTRIES, HITS, LAST_RUNS};
use super::handle::Space;
use super::tar_archive::ARCHIVE_LIFETIME;
use crate::store::backend::Store;
use crate::store::error::StoreError;
use crate::store::keys;
use crate::store::pins::{Candidate, LEFTOVER_AGE, Watch};
use crate::store::requests::Listed;
use gpujob_contract::digest::ContentDigest;
use gpujob_core::model::retention::{Action, Findings, Named, Occasion, Rules, Stored, Times};
use gpujob_core::model::time::Moment;

#[derive(Debug, Default, PartialEq)]
pub struct Collected {
    /// How many jobs, cache entries and objects were deleted.
    pub items: usize,
    /// How much of the quota that has freed.
    pub bytes: u64,
}

struct Collection {
    space: Space,
    rules: Rules,
    released: BTreeSet<ContentDigest>,
    watch: Watch,
    collected: Collected,
}

impl Store {
    /// `named` must not have started, since the jobs have to be listed after the store. Otherwise a new job's logs would
    /// seem to have no job.
    pub async fn collect<E: From<StoreError>>(
        &self,
        namespace: &str,
        rules: Rules,
        named: impl Future<Output = Result<Named, E>>,
    ) -> Result<Collected, E> {
        self.collect_released(namespace, rules, BTreeSet::new(), named).await
    }

    /// As `collect`. `released` has the trees that `Space::delete_jobs` and `Space::clear_cache` have let go of.
    pub async fn collect_released<E: From<StoreError>>(
        &self,
        namespace: &str,
        rules: Rules,
        released: BTreeSet<ContentDigest>,
        named: impl Future<Output = Result<Named, E>>,
    ) -> Result<Collected, E> {
        // What an earlier namespace of this name has stored expires by the same rules.
        let space = Space { store: self.clone(), namespace: namespace.into(), created: Moment(i64::MIN), quota: None };
        let watch = Watch::begin(self, namespace).await?;
        let inventory = self.inventory(namespace).await?;
        let named = named.await?;
        Ok(Collection { space, rules, released, watch, collected: Collected::default() }.run(inventory, named).await?)
    }
}

impl Collection {
    async fn run(mut self, inventory: BTreeMap<Stored, Times>, named: Named) -> Result<Collected, StoreError> {
        let store = self.space.store.clone();
        let mut trees = named.digests.clone();
        let mut expired_uploads = BTreeMap::new();
        for (stored, times) in inventory {
            let action = self.rules.action(&stored, times, &named);
            match action {
                Action::MarkUsed => store.mark_used(&stored).await?,
                Action::MarkUnused => store.mark_unused(&stored).await?,
                Action::Keep | Action::Delete => {}
            }
            let has_expired = action == Action::Delete && !store.was_used_since(&stored, times).await?;
            match &stored {
                Stored::Upload { digest, .. } if has_expired => drop(expired_uploads.insert(*digest, stored.clone())),
                Stored::Upload { digest, .. } => drop(trees.insert(*digest)),
                Stored::Logs { namespace, job_name, job_uid } if has_expired => {
                    for folder in ["logs", "records"] {
                        store.delete_under(&Path::from_iter([folder, namespace, job_name, job_uid])).await?;
                    }
                    store.mark_used(&stored).await?;
                    self.collected.items += 1;
                }
                Stored::Logs { .. } => {}
            }
        }
        self.expire_cache().await?;
        trees.extend(self.space.named_by_records().await?.into_values().flatten());
        trees.extend(self.space.named_by_cache().await?.into_iter().flat_map(|cached| cached.digests));
        let needed = BTreeSet::from_iter(self.space.objects_of(trees).await?.into_keys());
        if self.rules.occasion != Occasion::Routine {
            self.released.extend(expired_uploads.keys());
        }
        let released = self.space.objects_of(std::mem::take(&mut self.released)).await?.into_keys().collect();
        self.expire_uploads(expired_uploads, &needed).await?;
        self.delete_objects(&Findings { needed, released }).await?;
        self.watch.end().await?;
        store.tidy(&self.space.namespace, self.rules.now - LEFTOVER_AGE).await?;
        Ok(self.collected)
    }

    /// This needs no care for writers, since an entry that is deleted just as it is used only costs a later miss.
    async fn expire_cache(&mut self) -> Result<(), StoreError> {
        let Space { store, namespace, .. } = &self.space;
        let mut recent_hits = BTreeSet::new();
        for kind in [HITS, ENTRIES, LAST_RUNS] {
            let listed: Vec<Listed> = store.list(Path::from_iter(["cache", namespace, kind])).try_collect().await?;
            for Listed { key, head } in listed {
                let is_recent = self.rules.keeps_cached(head.written);
                let digest = keys::digest_in(&key);
                if kind == HITS && is_recent {
                    recent_hits.extend(digest);
                }
                let was_hit = kind == ENTRIES && digest.is_some_and(|digest| recent_hits.contains(&digest));
                if !is_recent && !was_hit {
                    store.delete(&key).await?;
                    self.collected.items += usize::from(kind == ENTRIES);
                }
            }
        }
        Ok(())
    }

    async fn expire_uploads(
        &mut self,
        uploads: BTreeMap<ContentDigest, Stored>,
        needed: &BTreeSet<ContentDigest>,
    ) -> Result<(), StoreError> {
        let Space { store, namespace, .. } = &self.space;
        let mut candidates = Vec::new();
        for digest in uploads.keys().copied() {
            candidates.push(Candidate { digest, key: keys::held(namespace, digest), size: 0 });
            let key = keys::earlier_upload(namespace, digest);
            if let (Some(head), false) = (store.head(&key).await?, needed.contains(&digest)) {
                candidates.push(Candidate { digest, key, size: head.size });
            }
        }
        for deleted in self.watch.delete(candidates).await? {
            self.collected.bytes += deleted.size;
            self.collected.items += usize::from(deleted.size > 0);
            if let Some(upload) = uploads.get(&deleted.digest) {
                store.mark_used(upload).await?;
            }
        }
        Ok(())
    }

    async fn delete_objects(&mut self, findings: &Findings) -> Result<(), StoreError> {
        let mut candidates = Vec::new();
        for folder in ["objects", "archives"] {
            let mut listed = self.space.store.list(Path::from_iter([folder, &self.space.namespace]));
            while let Some(Listed { key, head }) = listed.try_next().await? {
                let Some(digest) = keys::digest_in(&key) else { continue };
                // An archive expires even while its tree is needed, since it can be made again.
                let has_expired = folder == "archives" && self.rules.now.since(head.written) >= ARCHIVE_LIFETIME;
                if has_expired || !self.rules.keeps_object(digest, head.written, findings) {
                    candidates.push(Candidate { digest, key, size: head.size });
                }
            }
        }
        for deleted in self.watch.delete(candidates).await? {
            self.collected.bytes += deleted.size;
            self.collected.items += 1;
        }
        Ok(())
    }
}
