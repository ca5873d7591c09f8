//! Work that can outlast a request's time limit. The work goes on, and a later request gets its result.

use std::hash::Hash;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use moka::sync::Cache;
use tokio::time::timeout;

use super::limiter::Limiter;
use gpujob_client::access::{AccessResult, ErrorKind};

/// With the limiter's own wait, an answer comes well within the API server's 60 s.
const WAIT_FOR_RESULT: Duration = Duration::from_secs(20);
/// A result is kept for this long after the last request for it, since the requests between may go to other replicas.
const RESULT_LIFETIME: Duration = Duration::from_secs(600);
const RESULTS_KEPT: u64 = 1000;

pub struct Background<Key, Value> {
    limiter: Limiter,
    results: Cache<Key, Shared<BoxFuture<'static, AccessResult<Value>>>>,
}

impl<Key, Value> Background<Key, Value>
where
    Key: Clone + Eq + Hash + Send + Sync + 'static,
    Value: Clone + Send + Sync + 'static,
{
    pub fn new(limiter: Limiter) -> Self {
        Self { limiter, results: Cache::builder().time_to_idle(RESULT_LIFETIME).max_capacity(RESULTS_KEPT).build() }
    }

    /// Starts `work` unless this replica has begun the work of that key. Gives `None` while the work goes on. An error
    /// is given only once, and a value until `forget` is called.
    pub async fn result(
        &self,
        namespace: &str,
        key: &Key,
        work: impl Future<Output = AccessResult<Value>> + Send + 'static,
    ) -> AccessResult<Option<Value>> {
        let result = match self.results.get(key) {
            Some(result) => result,
            None => {
                let permits = self.limiter.admit(namespace).await?;
                self.results.get_with_by_ref(key, || {
                    let task = tokio::spawn(async move {
                        let _kept_with_the_work = permits;
                        work.await
                    });
                    async { task.await.map_err(|error| ErrorKind::Failed.error(error))? }.boxed().shared()
                })
            }
        };
        match timeout(WAIT_FOR_RESULT, result).await {
            Ok(Ok(value)) => Ok(Some(value)),
            Ok(Err(error)) => {
                self.forget(key);
                Err(error)
            }
            Err(_) => Ok(None),
        }
    }

    pub fn forget(&self, key: &Key) {
        self.results.invalidate(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_outlives_its_request_and_only_an_error_is_tried_again() {
        let background = Background::new(Limiter::new(1, 1));
        let (finish, finished) = tokio::sync::oneshot::channel();
        let slow = async { Ok(finished.await.unwrap()) };
        assert!(background.result("a", &1, slow).now_or_never().is_none());
        finish.send("first").unwrap();
        assert_eq!(background.result("a", &1, async { Ok("second") }).await.unwrap(), Some("first"));

        assert!(background.result("a", &2, async { Err(ErrorKind::Failed.error("away")) }).await.is_err());
        assert_eq!(background.result("a", &2, async { Ok("back") }).await.unwrap(), Some("back"));
    }
}
