//! Bounds how much work is under way, in all and for each namespace.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Work may continue until these permits are dropped.
pub type Permits = Vec<OwnedSemaphorePermit>;

/// Work takes a permit of its namespace before it waits for a shared permit. So a namespace with a long backlog has at
/// most `per_namespace` requests queued ahead of another namespace.
pub struct FairSemaphore {
    shared: Arc<Semaphore>,
    per_namespace: usize,
    namespaces: Mutex<BTreeMap<String, Weak<Semaphore>>>,
}

impl FairSemaphore {
    pub fn new(in_all: usize, per_namespace: usize) -> Self {
        Self { shared: Arc::new(Semaphore::new(in_all)), per_namespace, namespaces: Mutex::default() }
    }

    pub async fn acquire(&self, namespace: &str) -> Permits {
        let own = self.semaphore_of(namespace).acquire_owned().await;
        let shared = self.shared.clone().acquire_owned().await;
        // Neither semaphore is ever closed, so both results are permits.
        own.into_iter().chain(shared).collect()
    }

    pub fn try_acquire(&self, namespace: &str) -> Option<Permits> {
        let own = self.semaphore_of(namespace).try_acquire_owned().ok()?;
        Some(vec![own, self.shared.clone().try_acquire_owned().ok()?])
    }

    fn semaphore_of(&self, namespace: &str) -> Arc<Semaphore> {
        let mut namespaces = self.namespaces.lock().unwrap_or_else(PoisonError::into_inner);
        namespaces.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            namespaces.retain(|_, semaphore| semaphore.strong_count() > 0);
            let semaphore = Arc::new(Semaphore::new(self.per_namespace));
            namespaces.insert(namespace.into(), Arc::downgrade(&semaphore));
            semaphore
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_busy_namespace_leaves_room_for_another_within_the_total_and_an_idle_one_is_forgotten() {
        let semaphore = FairSemaphore::new(3, 2);
        let permits = ["a", "a", "a", "b", "c"].map(|namespace| semaphore.acquire(namespace).now_or_never());
        assert_eq!(permits.map(|permit| permit.is_some()), [true, true, false, true, false]);
        semaphore.try_acquire("d");
        assert_eq!(semaphore.namespaces.lock().unwrap().len(), 1);
    }
}
