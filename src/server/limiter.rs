//! Bounds how much of one kind of work is under way, and leaves no namespace all of it.

use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// This is longer than any work takes, even a shell that is left open.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30 * 86_400);

pub struct Limiter {
    all: Arc<Semaphore>,
    per_namespace: usize,
    namespaces: Cache<String, Arc<Semaphore>>,
}

/// The work may go on until this is dropped.
pub struct Permit {
    _held: [Option<OwnedSemaphorePermit>; 2],
}

impl Limiter {
    pub fn new(in_all: usize, per_namespace: usize) -> Self {
        let namespaces = Cache::builder().time_to_idle(FORGOTTEN_AFTER).build();
        Self { all: Arc::new(Semaphore::new(in_all)), per_namespace, namespaces }
    }

    fn of(&self, namespace: &str) -> Arc<Semaphore> {
        self.namespaces.get_with_by_ref(namespace, || Arc::new(Semaphore::new(self.per_namespace)))
    }

    /// For work that may last so long that waiting for a turn is of no use.
    pub fn try_acquire(&self, namespace: &str) -> Option<Permit> {
        let own = self.of(namespace).try_acquire_owned().ok()?;
        Some(Permit { _held: [Some(own), Some(self.all.clone().try_acquire_owned().ok()?)] })
    }

    pub async fn acquire(&self, namespace: &str) -> Permit {
        let own = self.of(namespace);
        // Neither semaphore is ever closed.
        Permit { _held: [own.acquire_owned().await.ok(), self.all.clone().acquire_owned().await.ok()] }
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
}
