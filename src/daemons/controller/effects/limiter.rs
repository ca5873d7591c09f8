//! Limits how many requests to the API server and the image proxy are under way, and notes when the API server last answered.

use std::cell::Cell;

use tokio::time::Instant;

use gpujob_edges::fair_semaphore::FairSemaphore;

const IMAGE_LOOKUPS_AT_ONCE: usize = 32;
const IMAGE_LOOKUPS_PER_NAMESPACE: usize = 8;

/// A request waits only for others in its own lane.
#[derive(Clone, Copy)]
pub enum Lane {
    /// A write that records a launch, while a Mesos offer is held for that launch.
    Launch,
    /// A read that a launch needs. These reads have their own lane, because one step can need many large objects.
    LaunchRead,
    /// Any other write to a job, and the reads that such a write waits for.
    Status,
    /// A read that a step needs before it joins the queue.
    Check,
    /// A request that the engine repeats if need be, and that no running job waits for.
    Background,
}

impl Lane {
    /// How many of the lane's requests may be under way at once.
    fn width(self) -> usize {
        match self {
            // The engine uses at most six `Status` requests to say why jobs wait, which leaves four for results.
            Self::Launch | Self::LaunchRead | Self::Status => 10,
            Self::Check | Self::Background => 4,
        }
    }
}

pub struct RequestLimiter {
    /// Indexed by `Lane`.
    lanes: [FairSemaphore; 5],
    image_lookups: FairSemaphore,
    under_way: Cell<usize>,
    last_answer: Cell<Instant>,
}

impl RequestLimiter {
    pub fn new() -> Self {
        let lanes = [Lane::Launch, Lane::LaunchRead, Lane::Status, Lane::Check, Lane::Background];
        let lanes = lanes.map(|lane| FairSemaphore::new(lane.width(), lane.width()));
        let image_lookups = FairSemaphore::new(IMAGE_LOOKUPS_AT_ONCE, IMAGE_LOOKUPS_PER_NAMESPACE);
        Self { lanes, image_lookups, under_way: Cell::new(0), last_answer: Cell::new(Instant::now()) }
    }

    /// Returns the last time at which a request was under way, which may be now.
    pub fn last_busy(&self) -> Instant {
        if self.under_way.get() > 0 { Instant::now() } else { self.last_answer.get() }
    }

    pub async fn run_image_lookup<T>(&self, namespace: &str, lookup: impl Future<Output = T>) -> T {
        let _permits = self.image_lookups.acquire(namespace).await;
        lookup.await
    }

    pub async fn run<T>(&self, lane: Lane, namespace: String, request: impl Future<Output = T>) -> T {
        let _permits = self.lanes[lane as usize].acquire(&namespace).await;
        self.under_way.update(|count| count + 1);
        let _under_way = UnderWay(self);
        request.await
    }
}

/// Counts a request as ended even if its future is dropped.
struct UnderWay<'a>(&'a RequestLimiter);

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        self.0.under_way.update(|count| count - 1);
        self.0.last_answer.set(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::future::pending;

    use futures::FutureExt;
    use futures::future::join_all;

    use super::*;

    #[test]
    fn a_launch_goes_ahead_while_every_other_lane_is_stuck() {
        let limiter = RequestLimiter::new();
        let mut stuck = Vec::new();
        for lane in [Lane::LaunchRead, Lane::Status, Lane::Check, Lane::Background] {
            for _ in 0..100 {
                let mut request = Box::pin(limiter.run(lane, "a".into(), pending::<()>()));
                assert!((&mut request).now_or_never().is_none());
                stuck.push(request);
            }
            assert!(limiter.run(lane, "b".into(), async {}).now_or_never().is_none());
        }
        assert!(limiter.run(Lane::Launch, "a".into(), async {}).now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_namespace_does_not_wait_behind_the_backlog_of_another() {
        let limiter = RequestLimiter::new();
        let answered = RefCell::new(Vec::new());
        let request = |namespace: &'static str| {
            let answered = &answered;
            limiter.run(Lane::Check, namespace.into(), async move {
                tokio::task::yield_now().await;
                answered.borrow_mut().push(namespace);
            })
        };
        let mut requests: Vec<_> = (0..100).map(|_| request("busy")).collect();
        requests.push(request("quiet"));
        join_all(requests).await;

        let position = answered.borrow().iter().position(|namespace| *namespace == "quiet").unwrap();
        assert!(position <= 2 * Lane::Check.width(), "{position}");
    }
}
