//! Deletes from the store what no job has named for `--retention-days`. All replicas may safely do so at once.

use std::time::Duration;

use kube::Client;

use gpujob_core::model::retention::{Occasion, Rules};
use gpujob_edges::clock;
use gpujob_edges::kubernetes::{ClusterError, reads};
use gpujob_edges::store::{Store, StoreError};

const PERIOD: Duration = Duration::from_secs(6 * 3600);
/// An upload that was cut off can be resumed for this long.
const PART_LIFETIME: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, thiserror::Error)]
enum CollectionError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("its jobs cannot be listed: {0}")]
    Cluster(#[from] ClusterError),
}

/// Never returns.
pub async fn run(store: &Store, client: &Client, retention: Duration) {
    loop {
        match expire(store, client, retention).await {
            Ok(deleted) => tracing::info!(deleted, "looked for expired uploads, results and output"),
            Err(error) => tracing::warn!("nothing more expires until the next look: {error}"),
        }
        tokio::time::sleep(PERIOD).await;
    }
}

async fn expire(store: &Store, client: &Client, retention: Duration) -> Result<usize, StoreError> {
    let mut deleted = 0;
    for namespace in store.namespaces().await? {
        let rules = Rules { retention, occasion: Occasion::Routine, now: clock::wall() };
        let named = async { Ok::<_, CollectionError>(reads::named_in(client.clone(), &namespace).await?) };
        match store.collect(&namespace, rules, named).await {
            Ok(collected) => deleted += collected.items,
            Err(error) => {
                tracing::warn!(namespace, "nothing more of this namespace expires until the next look: {error}")
            }
        }
    }
    store.delete_parts_idle_since(clock::wall() - PART_LIFETIME).await?;
    store.expire_tickets(clock::wall()).await?;
    Ok(deleted)
}
