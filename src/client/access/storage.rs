//! Finds what takes up a namespace's storage quota, and frees room. Only the server runs this, since only it has the store.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use kube::Client;

use super::error::{AccessError, AccessResult, ErrorKind};
use super::protocol::{FreeRequest, Freed, JobStorage, StorageUsage, StoredItems};
use gpujob_core::model::retention::{Action, Occasion, Rules, Stored};
use gpujob_edges::clock;
use gpujob_edges::kubernetes::reads;
use gpujob_edges::store::{JobUsage, Space};

pub async fn usage(client: Client, space: Space, retention: Duration) -> AccessResult<StorageUsage> {
    let usage = space.usage().await?;
    // List the jobs after the store, since a new job would otherwise seem to be deleted.
    let named = reads::named_in(client, &space.namespace).await?;
    let mut jobs = Vec::new();
    for JobUsage { job, bytes } in usage.jobs {
        jobs.push(JobStorage { exists: named.jobs.contains(&job.uid), name: job.name, uid: job.uid, bytes });
    }
    jobs.sort_by_key(|job| (Reverse(job.bytes), job.name.clone()));
    let rules = Rules { retention, occasion: Occasion::Request { drops_unnamed_uploads: true }, now: clock::wall() };
    let mut unused = BTreeSet::new();
    for (&digest, &times) in &usage.uploads {
        let upload = Stored::Upload { namespace: space.namespace.clone(), digest };
        if rules.action(&upload, times, &named) == Action::Delete {
            unused.insert(digest);
        }
    }
    Ok(StorageUsage {
        namespace: space.namespace.clone(),
        used_bytes: usage.bytes,
        quota_bytes: usage.quota,
        jobs,
        cache: StoredItems { count: usage.cache_entries, bytes: usage.cache_bytes },
        uploads: StoredItems { count: usage.uploads.len(), bytes: usage.upload_bytes },
        unused_uploads: StoredItems { count: unused.len(), bytes: space.bytes_of(unused).await? },
        other_bytes: usage.other_bytes,
    })
}

pub async fn free(client: Client, space: Space, retention: Duration, request: FreeRequest) -> AccessResult<Freed> {
    // This check cannot become outdated, since the UID of a deleted job never returns.
    let existing = reads::job_uids(client.clone(), &space.namespace).await?;
    if let Some(uid) = request.jobs.intersection(&existing).next() {
        let refusal = format!("the job with the UID {uid} exists, so nothing was deleted; delete the job first");
        return Err(ErrorKind::Refused.error(refusal));
    }
    let mut released = space.delete_jobs(&request.jobs).await?;
    if request.cache {
        released.extend(space.clear_cache().await?);
    }
    let occasion = Occasion::Request { drops_unnamed_uploads: request.unused_uploads };
    let rules = Rules { retention, occasion, now: clock::wall() };
    let named = async { Ok::<_, AccessError>(reads::named_in(client, &space.namespace).await?) };
    let collected = space.store.collect_released(&space.namespace, rules, released, named).await?;
    Ok(Freed { freed_bytes: collected.bytes, used_bytes: space.used_bytes().await?, quota_bytes: space.limit() })
}
