//! Lets requests of one kind wait for a permit, and refuses those that would wait too long.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;

use gpujob_client::access::{AccessError, ErrorKind};
use gpujob_edges::fair_semaphore::{FairSemaphore, Permits};

/// How many requests may wait for each running request. A waiting request costs only its connection's memory.
const WAITING_PER_PLACE: usize = 15;
/// A request waits at most this long, because the API server ends it after 60 s and the work can take most of those.
const LONGEST_WAIT: Duration = Duration::from_secs(15);

pub struct Limiter {
    at_work: FairSemaphore,
    /// Counts both waiting and running requests.
    admitted: FairSemaphore,
}

impl Limiter {
    pub fn new(in_all: usize, per_namespace: usize) -> Self {
        let admitted = FairSemaphore::new(in_all * (1 + WAITING_PER_PLACE), per_namespace * (1 + WAITING_PER_PLACE));
        Self { at_work: FairSemaphore::new(in_all, per_namespace), admitted }
    }

    pub async fn admit(&self, namespace: &str) -> Result<Permits, AccessError> {
        let busy = || {
            ErrorKind::Busy.error(format!(
                "the gpujob server has too many such requests at once, from namespace {namespace} or in all"
            ))
        };
        let mut permits = self.admitted.try_acquire(namespace).ok_or_else(busy)?;
        permits.extend(timeout(LONGEST_WAIT, self.at_work.acquire(namespace)).await.map_err(|_| busy())?);
        Ok(permits)
    }
}

/// Holds the permits until all the bytes are sent, so that answers to slow clients count towards the limit.
pub fn keep_until_sent(permits: Permits, bytes: Bytes) -> Bytes {
    Bytes::from_owner(Answer { bytes, _permits: permits })
}

struct Answer {
    bytes: Bytes,
    _permits: Permits,
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn past_its_queue_a_namespace_is_refused_until_an_answer_has_been_sent() {
        let limiter = Limiter::new(2, 1);
        let answer = keep_until_sent(limiter.admit("a").await.unwrap(), "output".into());
        let mut waiting: Vec<_> = (0..WAITING_PER_PLACE).map(|_| Box::pin(limiter.admit("a"))).collect();
        assert!(waiting.iter_mut().all(|request| request.now_or_never().is_none()));
        assert_eq!(limiter.admit("a").await.err().map(|error| error.kind), Some(ErrorKind::Busy));
        assert!(limiter.admit("b").await.is_ok());
        drop(answer);
        assert!(waiting.remove(0).await.is_ok());
    }
}
