//! Bounds how much of one kind of work is under way, and leaves no namespace all of it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use moka::sync::Cache;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use gpujob_client::access::{AccessError, ErrorKind};

/// This is longer than any work takes, even a shell that is left open.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30 * 86_400);
/// This many requests may wait for each that is at work. A waiting request takes only its connection's memory.
const WAITING_PER_PLACE: usize = 15;
/// The API server ends a request after 60 s, and the work needs most of that.
const LONGEST_WAIT: Duration = Duration::from_secs(15);

pub struct Limiter {
    at_work: Places,
    /// This counts the requests that wait, and those at work.
    admitted: Places,
}

struct Places {
    all: Arc<Semaphore>,
    per_namespace: usize,
    namespaces: Cache<String, Arc<Semaphore>>,
}

/// The work may go on until this is dropped.
pub struct Permit {
    held: Vec<OwnedSemaphorePermit>,
}

/// An answer that holds its permit until the last byte has been sent, so that slow readers count too.
struct Answer {
    bytes: Bytes,
    _permit: Permit,
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Permit {
    pub fn until_sent(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Answer { bytes, _permit: self })
    }
}

impl Places {
    fn new(in_all: usize, per_namespace: usize) -> Self {
        let namespaces = Cache::builder().time_to_idle(FORGOTTEN_AFTER).build();
        Self { all: Arc::new(Semaphore::new(in_all)), per_namespace, namespaces }
    }

    fn of(&self, namespace: &str) -> Arc<Semaphore> {
        self.namespaces.get_with_by_ref(namespace, || Arc::new(Semaphore::new(self.per_namespace)))
    }

    fn try_acquire(&self, namespace: &str) -> Option<Permit> {
        let own = self.of(namespace).try_acquire_owned().ok()?;
        Some(Permit { held: vec![own, self.all.clone().try_acquire_owned().ok()?] })
    }
}

impl Limiter {
    pub fn new(in_all: usize, per_namespace: usize) -> Self {
        let admitted = Places::new(in_all * (1 + WAITING_PER_PLACE), per_namespace * (1 + WAITING_PER_PLACE));
        Self { at_work: Places::new(in_all, per_namespace), admitted }
    }

    /// For work that may last so long that waiting for a turn is of no use.
    pub fn try_acquire(&self, namespace: &str) -> Option<Permit> {
        self.at_work.try_acquire(namespace)
    }

    /// For work that no request waits for.
    pub async fn acquire(&self, namespace: &str) -> Permit {
        let own = self.at_work.of(namespace).acquire_owned().await;
        let shared = self.at_work.all.clone().acquire_owned().await;
        // Neither semaphore is ever closed.
        Permit { held: own.into_iter().chain(shared).collect() }
    }

    /// For a request. It waits for its turn, unless too many wait already or the turn is too far off.
    pub async fn admit(&self, namespace: &str) -> Result<Permit, AccessError> {
        let busy = || {
            ErrorKind::Busy.error(format!(
                "the gpujob server has too many such requests at once, from namespace {namespace} or in all"
            ))
        };
        let mut permit = self.admitted.try_acquire(namespace).ok_or_else(busy)?;
        permit.held.extend(timeout(LONGEST_WAIT, self.acquire(namespace)).await.map_err(|_| busy())?.held);
        Ok(permit)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_busy_namespace_leaves_room_for_another_within_the_total() {
        let limiter = Limiter::new(3, 2);
        let permits = ["a", "a", "a", "b", "c"].map(|namespace| limiter.acquire(namespace).now_or_never());
        assert_eq!(permits.each_ref().map(Option::is_some), [true, true, false, true, false]);
    }

    #[tokio::test]
    async fn past_its_queue_a_namespace_is_refused_until_an_answer_has_been_sent() {
        let limiter = Limiter::new(2, 1);
        let answer = limiter.admit("a").await.unwrap().until_sent("output".into());
        let mut waiting: Vec<_> = (0..WAITING_PER_PLACE).map(|_| Box::pin(limiter.admit("a"))).collect();
        assert!(waiting.iter_mut().all(|request| request.now_or_never().is_none()));
        assert_eq!(limiter.admit("a").await.err().map(|error| error.kind), Some(ErrorKind::Busy));
        assert!(limiter.admit("b").await.is_ok());
        drop(answer);
        assert!(waiting.remove(0).await.is_ok());
    }
}
