//! Honours `Retry-After`: remembers until when a server wants no more requests.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use tokio::time::{Instant, sleep_until};

/// Keeps retries from adding to the server's load. Also the pause after a 429 that names no seconds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Caps the pause, so that a wrong header cannot stop the controller for hours.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Clones share one pause.
#[derive(Clone, Default)]
pub struct Throttle {
    until: Arc<Mutex<Option<Instant>>>,
}

impl Throttle {
    /// Starts or lengthens the pause if a response asks for one.
    pub fn observe(&self, status: StatusCode, headers: &HeaderMap) {
        let pause = match (status, retry_after_seconds(headers)) {
            (StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE, Some(seconds)) => {
                Duration::from_secs(seconds).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
            }
            (StatusCode::TOO_MANY_REQUESTS, None) => SHORTEST_PAUSE,
            _ => return,
        };
        let mut until = self.lock();
        *until = (*until).max(Some(Instant::now() + pause));
    }

    pub async fn wait(&self) {
        let until = *self.lock();
        if let Some(until) = until
            && until > Instant::now()
        {
            sleep_until(until).await;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Instant>> {
        self.until.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn retry_after_seconds(headers: &HeaderMap) -> Option<u64> {
    headers.get(RETRY_AFTER)?.to_str().ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_lasts_from_a_second_to_a_minute() {
        for (header, seconds) in [("0", 1), ("soon", 1), ("7", 7), ("86400", 60)] {
            let throttle = Throttle::default();
            let before = Instant::now();
            throttle.observe(
                StatusCode::TOO_MANY_REQUESTS,
                &[(RETRY_AFTER, header.parse().unwrap())].into_iter().collect(),
            );
            let began = throttle.until.lock().unwrap().unwrap() - Duration::from_secs(seconds);
            assert!((before..=Instant::now()).contains(&began), "{header}");
        }
    }
}
