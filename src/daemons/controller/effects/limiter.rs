//! Limits how many requests to the API server are under way, and tells Events when there is a lull in them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::sync::Semaphore;
use tokio::time::Instant;

/// A request waits only for others in its own lane.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// A write for which an offer is being held.
    Launch,
    /// A read for which an offer is being held. One step can need many, and each can be large.
    LaunchRead,
    /// Any other write to a job, and the reads that such a write waits for.
    Status,
    /// A step joins the queue after it.
    Check,
    /// It is repeated if need be, and no running job waits for it.
    Background,
}

impl Lane {
    /// How many requests may be under way.
    fn width(self) -> usize {
        match self {
            // The engine lets explanations take six of the places for status at most.
            Self::Launch | Self::LaunchRead | Self::Status => 10,
            Self::Check | Self::Background => 4,
        }
    }
}

pub struct RequestLimiter {
    lanes: RefCell<BTreeMap<Lane, Rc<Semaphore>>>,
    /// A request passes its namespace's entrance first. So no namespace has more than one width of requests in a lane,
    /// and the others do not wait behind its whole backlog.
    entrances: RefCell<BTreeMap<(Lane, String), Rc<Semaphore>>>,
    under_way: Cell<usize>,
    last_answer: Cell<Instant>,
}

impl RequestLimiter {
    pub fn new() -> Self {
        Self {
            lanes: RefCell::default(),
            entrances: RefCell::default(),
            under_way: Cell::new(0),
            last_answer: Cell::new(Instant::now()),
        }
    }

    /// Returns the last time at which a request was under way, which may be now.
    pub fn last_busy(&self) -> Instant {
        if self.under_way.get() > 0 { Instant::now() } else { self.last_answer.get() }
    }

    /// Waits for a permit, and then makes the request.
    pub async fn run<T>(&self, lane: Lane, namespace: String, request: impl Future<Output = T>) -> T {
        let new_permits = || Rc::new(Semaphore::new(lane.width()));
        let key = (lane, namespace);
        let entrance = self.entrances.borrow_mut().entry(key.clone()).or_insert_with(new_permits).clone();
        let places = self.lanes.borrow_mut().entry(lane).or_insert_with(new_permits).clone();
        let _entered = entrance.acquire().await;
        let _place = places.acquire().await;

        self.under_way.update(|count| count + 1);
        let answer = request.await;
        self.under_way.update(|count| count - 1);
        self.last_answer.set(Instant::now());

        // The two references are the map's and this request's.
        if Rc::strong_count(&entrance) == 2 {
            self.entrances.borrow_mut().remove(&key);
        }
        answer
    }
}

#[cfg(test)]
mod tests {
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
        assert!(limiter.entrances.borrow().is_empty());
    }
}
