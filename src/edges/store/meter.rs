//! What this process remembers of how much each namespace stores.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, Shared};
use moka::sync::Cache;
use object_store::path::Path;
use tokio::time::{Instant, timeout_at};

use super::error::StoreError;
use gpujob_core::model::time::Moment;

const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);
const MIN_READING_LIFETIME: Duration = Duration::from_secs(20);
/// A reading lasts this many times as long as its listing took, so that a large namespace is not listed all the time.
const LIFETIME_PER_LISTING: u32 = 20;
/// An expired reading that has room is used once the next listing has taken this long.
const QUICK_LISTING: Duration = Duration::from_secs(1);
const SLOW_LISTING: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Total {
    pub bytes: u64,
    /// Keys that are not to be counted again: uploads in parts, and what this process has written since the listing.
    pub counted: BTreeSet<Path>,
}

impl Total {
    /// `key` is `None` for bytes that have no key yet.
    pub fn has_room(&self, key: Option<&Path>, bytes: u64, limit: u64) -> bool {
        key.is_some_and(|key| self.counted.contains(key)) || self.bytes.saturating_add(bytes) <= limit
    }

    pub fn add(&mut self, key: Path, bytes: u64) {
        if self.counted.insert(key) {
            self.bytes = self.bytes.saturating_add(bytes);
        }
    }
}

/// A listing's total, plus what this process has written since.
struct Reading {
    total: Total,
    expires: Instant,
    /// A later request that does not fit gets a new listing, since somebody may just have freed room.
    refuses_until: Instant,
}

impl Reading {
    fn new(total: Total, began: Instant, ended: Instant) -> Self {
        let took = ended - began;
        // A slow listing also refuses for a while after its end, since the request that has caused it may have given up.
        let refuses_until = if took >= SLOW_LISTING { ended + took } else { began };
        Self { total, expires: ended + (took * LIFETIME_PER_LISTING).max(MIN_READING_LIFETIME), refuses_until }
    }
}

#[derive(Clone)]
struct Listing {
    began: Instant,
    outcome: Shared<BoxFuture<'static, Result<(), StoreError>>>,
}

#[derive(Default)]
struct State {
    reading: Option<Reading>,
    /// The listing that is under way.
    listing: Option<Listing>,
    /// The listing can miss these writes, so they are added to its total.
    written_meanwhile: BTreeMap<Path, u64>,
}

/// The bytes that a namespace stores, which leave no room.
pub struct Full {
    pub used: u64,
}

/// Lists a namespace.
pub type Measure<'a> = &'a (dyn Fn() -> BoxFuture<'static, Result<Total, StoreError>> + Sync);

#[derive(Clone, Default)]
pub struct Meter(Arc<Mutex<State>>);

impl Meter {
    /// Waits for a reading that `fits`, or else for one that is new enough to refuse. Counts nothing.
    pub async fn check(
        &self,
        fits: impl Fn(&Total) -> bool,
        measure: Measure<'_>,
    ) -> Result<Result<(), Full>, StoreError> {
        let asked = Instant::now();
        loop {
            let (listing, has_room) = {
                let mut state = self.lock();
                let mut has_room = false;
                if let Some(reading) = &state.reading {
                    has_room = fits(&reading.total);
                    if has_room && asked < reading.expires {
                        return Ok(Ok(()));
                    }
                    if !has_room && asked <= reading.refuses_until {
                        return Ok(Err(Full { used: reading.total.bytes }));
                    }
                }
                (self.listing(&mut state, measure), has_room)
            };
            if !has_room {
                listing.outcome.await?;
                continue;
            }
            match timeout_at(listing.began + QUICK_LISTING, listing.outcome).await {
                Ok(outcome) => outcome?,
                Err(_) => return Ok(Ok(())),
            }
        }
    }

    /// Counts a write by the reading at hand, and never waits. `check` must have been called before.
    pub fn charge(&self, key: &Path, bytes: u64, limit: u64, measure: Measure<'_>) -> Result<(), Full> {
        let mut state = self.lock();
        if state.reading.as_ref().is_none_or(|reading| reading.expires <= Instant::now()) {
            self.listing(&mut state, measure);
        }
        if let Some(Reading { total, .. }) = &mut state.reading {
            if !total.has_room(Some(key), bytes, limit) {
                return Err(Full { used: total.bytes });
            }
            total.add(key.clone(), bytes);
        }
        if state.listing.is_some() {
            state.written_meanwhile.insert(key.clone(), bytes);
        }
        Ok(())
    }

    /// Starts a listing unless one is under way. The listing is a task, since it can outlast every caller's patience.
    fn listing(&self, state: &mut State, measure: Measure<'_>) -> Listing {
        // A listing that is still here with an outcome has lost its task.
        if let Some(listing) = state.listing.as_ref().filter(|listing| listing.outcome.peek().is_none()) {
            return listing.clone();
        }
        let (meter, began, measuring) = (self.clone(), Instant::now(), measure());
        let task = tokio::spawn(async move {
            let measured = measuring.await;
            let mut state = meter.lock();
            state.listing = None;
            let written_meanwhile = std::mem::take(&mut state.written_meanwhile);
            let mut total = measured?;
            for (key, bytes) in written_meanwhile {
                total.add(key, bytes);
            }
            state.reading = Some(Reading::new(total, began, Instant::now()));
            Ok(())
        });
        state.listing.insert(Listing { began, outcome: task.map(|joined| joined?).boxed().shared() }).clone()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone)]
pub struct Meters(Cache<String, Meter>);

impl Default for Meters {
    fn default() -> Self {
        Self(Cache::builder().time_to_idle(FORGOTTEN_AFTER).build())
    }
}

impl Meters {
    pub fn of(&self, namespace: &str, created: Moment) -> Meter {
        self.0.get_with(format!("{namespace} {}", created.0), Meter::default)
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Semaphore;

    use super::*;

    /// Each listing finds 60 bytes, and ends only when it gets a permit.
    fn held_up_by(gate: &Arc<Semaphore>) -> impl Fn() -> BoxFuture<'static, Result<Total, StoreError>> + Sync {
        move || {
            let gate = gate.clone();
            Box::pin(async move {
                gate.acquire().await.unwrap().forget();
                Ok(Total { bytes: 60, ..Total::default() })
            })
        }
    }

    fn room_for(bytes: u64) -> impl Fn(&Total) -> bool {
        move |total| total.has_room(None, bytes, 100)
    }

    #[tokio::test]
    async fn a_listing_outlasts_its_caller_and_holds_up_only_what_does_not_fit() {
        let (meter, gate) = (Meter::default(), Arc::new(Semaphore::new(0)));
        let measure = held_up_by(&gate);
        assert!(meter.check(room_for(1), &measure).now_or_never().is_none());
        gate.add_permits(1);
        while meter.lock().reading.is_none() {
            tokio::task::yield_now().await;
        }

        meter.lock().reading.as_mut().unwrap().expires = Instant::now();
        for _ in 0..2 {
            assert!(meter.charge(&"blob".into(), 30, 100, &measure).is_ok());
        }
        assert!(meter.charge(&"other".into(), 30, 100, &measure).is_err());
        assert!(meter.check(room_for(10), &measure).await.unwrap().is_ok());
        assert!(meter.check(room_for(11), &measure).now_or_never().is_none());

        let listing = meter.lock().listing.clone().unwrap();
        gate.add_permits(1);
        listing.outcome.await.unwrap();
        assert_eq!(meter.lock().reading.as_ref().unwrap().total.bytes, 90);
        gate.add_permits(1);
        assert!(meter.check(room_for(40), &measure).await.unwrap().is_ok());
    }

    #[tokio::test]
    async fn a_slow_listing_refuses_the_next_try_at_once() {
        let (meter, gate) = (Meter::default(), Arc::new(Semaphore::new(0)));
        let (total, began) = (Total { bytes: 100, ..Total::default() }, Instant::now() - SLOW_LISTING);
        meter.lock().reading = Some(Reading::new(total, began, Instant::now()));
        let answer = meter.check(room_for(1), &held_up_by(&gate)).now_or_never();
        assert!(matches!(answer, Some(Ok(Err(Full { used: 100 })))));
    }
}
