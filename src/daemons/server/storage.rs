//! Does the work of `gpujob storage` in the background, since a large namespace can outlast a request's time limit.

use std::time::{Duration, Instant};

use futures::TryFutureExt;
use kube::Client;

use super::background::Background;
use super::limiter::Limiter;
use gpujob_client::access::protocol::{FreeRequest, Freed, Progress, StorageUsage};
use gpujob_client::access::{AccessResult, ErrorKind, storage};
use gpujob_core::model::digest::ContentDigest;
use gpujob_edges::spaces::space_of;
use gpujob_edges::store::{Space, Store};

/// Either kind of work reads every record of the namespace, and has the digests of all its blobs in memory.
const LISTINGS_AT_ONCE: usize = 4;
const DELETIONS_AT_ONCE: usize = 2;
const PER_NAMESPACE: usize = 1;
/// An older listing was left by a caller who has given up. The time allows for a caller's wait at another replica.
const LISTING_LIFETIME: Duration = Duration::from_secs(45);

pub struct Storage {
    client: Client,
    store: Store,
    retention: Duration,
    /// All callers share a namespace's listing, so that listings that nobody fetches take little memory.
    listings: Background<Subject, Listing>,
    deletions: Background<Deletion, Freed>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    namespace: String,
    namespace_created: i64,
}

#[derive(Clone)]
struct Listing {
    usage: StorageUsage,
    ended: Instant,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Deletion {
    subject: Subject,
    request: ContentDigest,
}

impl Subject {
    fn of(space: &Space) -> Self {
        Self { namespace: space.namespace.clone(), namespace_created: space.created.0 }
    }
}

impl Storage {
    pub fn new(client: Client, store: Store, retention: Duration) -> Self {
        Self {
            client,
            store,
            retention,
            listings: Background::new(Limiter::new(LISTINGS_AT_ONCE, PER_NAMESPACE)),
            deletions: Background::new(Limiter::new(DELETIONS_AT_ONCE, PER_NAMESPACE)),
        }
    }

    pub async fn usage(&self, namespace: &str) -> AccessResult<Progress<StorageUsage>> {
        let space = self.space(namespace).await?;
        let subject = Subject::of(&space);
        let work = storage::usage(self.client.clone(), space, self.retention);
        let work = work.map_ok(|usage| Listing { usage, ended: Instant::now() });
        let Some(Listing { usage, ended }) = self.listings.result(namespace, &subject, work).await? else {
            return Ok(Progress { result: None });
        };
        self.listings.forget(&subject);
        Ok(Progress { result: (ended.elapsed() < LISTING_LIFETIME).then_some(usage) })
    }

    pub async fn free(&self, namespace: &str, request: FreeRequest) -> AccessResult<Progress<Freed>> {
        let space = self.space(namespace).await?;
        let json = serde_json::to_vec(&request).map_err(|error| ErrorKind::Failed.error(error))?;
        let deletion = Deletion { subject: Subject::of(&space), request: ContentDigest::of(&json) };
        let work = storage::free(self.client.clone(), space, self.retention, request);
        let result = self.deletions.result(namespace, &deletion, work).await?;
        if result.is_some() {
            self.deletions.forget(&deletion);
            self.listings.forget(&deletion.subject);
        }
        Ok(Progress { result })
    }

    async fn space(&self, namespace: &str) -> AccessResult<Space> {
        let space = space_of(&self.client, &self.store, namespace).await?;
        space.ok_or_else(|| ErrorKind::NotFound.error(format!("there is no namespace {namespace}")))
    }
}
