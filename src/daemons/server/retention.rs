//! Deletes from the store what no job has named for `--retention-days`. All replicas may safely do so at once.

use std::time::Duration;

use kube::Client;

use gpujob_core::model::retention::Action;
use gpujob_edges::kubernetes::reads;
use gpujob_edges::store::{Store, StoreError};

const PERIOD: Duration = Duration::from_secs(6 * 3600);
/// An upload that was cut off can be resumed for this long.
const PART_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// Never returns.
pub async fn run(store: &Store, client: &Client, retention: Duration) {
    loop {
        match expire(store, client, retention).await {
            Ok(deleted) => tracing::info!(deleted, "looked for expired uploads and output"),
            Err(error) => tracing::warn!("nothing more expires until the next look: {error}"),
        }
        tokio::time::sleep(PERIOD).await;
    }
}

async fn expire(store: &Store, client: &Client, retention: Duration) -> Result<usize, StoreError> {
    let now = gpujob_edges::clock::wall();
    // List the store before the jobs, so that the job of every listed object is old enough to be listed too.
    let mut inventory = Vec::from_iter(store.inventory().await?);
    inventory.sort_by(|(one, _), (other, _)| one.namespace().cmp(other.namespace()));
    let mut deleted = 0;
    for of_namespace in inventory.chunk_by(|(one, _), (other, _)| one.namespace() == other.namespace()) {
        let namespace = of_namespace[0].0.namespace();
        let named = match reads::named_in(client.clone(), namespace).await {
            Ok(named) => named,
            Err(error) => {
                tracing::warn!(
                    namespace,
                    "nothing of this namespace expires, since its jobs cannot be listed: {error}"
                );
                continue;
            }
        };
        for (stored, marked) in of_namespace {
            match stored.action(&named, *marked, retention, now) {
                Action::Keep => {}
                Action::MarkUsed => store.mark_used(stored).await?,
                Action::MarkUnused => store.mark_unused(stored).await?,
                Action::Delete { marked } => {
                    store.delete_unused(stored, marked).await?;
                    deleted += 1;
                }
            }
        }
    }
    store.delete_parts_idle_since(now - PART_LIFETIME).await?;
    store.expire_tickets(now).await?;
    Ok(deleted)
}
