//! Time as values that the caller supplies.
//!
//! There are two clocks. Every timer and interval is on `Uptime`, which nobody can set. A `Moment` on the wall clock is
//! only for what is stored or shown, and for times that others name, such as a cron schedule's.

use std::ops::{Add, Sub};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// Milliseconds since the Unix epoch, by the wall clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub i64);

impl Moment {
    /// Whole seconds since the epoch, rounded down.
    pub fn unix_seconds(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// The timestamp for status, in whole seconds since the API server keeps nothing finer.
    pub fn stamp(self) -> Time {
        Time(Timestamp::from_second(self.unix_seconds()).unwrap_or_default())
    }

    /// The end of the stamp's second, so that a limit counted from a rounded-down stamp never expires early.
    pub fn after(stamp: &Time) -> Self {
        Self::from(stamp) + seconds(1)
    }

    /// The same moment, after the wall clock has been set forward by `jump`.
    pub fn after_jump(self, jump: Jump) -> Self {
        Self(self.0.saturating_add(jump.seconds.saturating_mul(1000)))
    }

    /// Gives zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

impl From<&Time> for Moment {
    fn from(time: &Time) -> Self {
        Self(time.0.as_millisecond())
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(milliseconds(duration)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(milliseconds(duration)))
    }
}

/// Milliseconds on the monotonic clock. Only the difference of two means anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uptime(pub i64);

/// The default is long ago, so a timer that has never been set is due.
impl Default for Uptime {
    fn default() -> Self {
        Self(i64::MIN)
    }
}

impl Uptime {
    /// Gives zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

impl Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(milliseconds(duration)))
    }
}

impl Sub<Duration> for Uptime {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(milliseconds(duration)))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub uptime: Uptime,
    pub wall: Moment,
}

/// How far the wall clock has been set forward. It is negative if the clock was set back.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Jump {
    pub seconds: i64,
}

fn milliseconds(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

pub const fn seconds(count: u32) -> Duration {
    Duration::from_secs(count as u64)
}

pub const fn hours(count: u32) -> Duration {
    Duration::from_secs(count as u64 * 3600)
}

/// `first`, doubled `times` times, but at most `cap`.
pub fn backoff(first: Duration, times: u32, cap: Duration) -> Duration {
    first.saturating_mul(1 << times.min(20)).min(cap)
}

/// Checks deadlines and remembers the earliest future one, so that no caller can forget to set a timer.
pub struct Alarm {
    pub now: Now,
    pub next: Option<Uptime>,
}

impl Alarm {
    pub fn new(now: Now) -> Self {
        Self { now, next: None }
    }

    /// Whether `at` has come. If not, the alarm is set for it.
    pub fn due(&mut self, at: Uptime) -> bool {
        if at > self.now.uptime {
            self.set(at);
        }
        at <= self.now.uptime
    }

    /// Like `due`, for a time on the wall clock. The caller must ask again after a `Jump`.
    pub fn due_by_wall(&mut self, at: Moment) -> bool {
        self.due(self.now.uptime + at.since(self.now.wall))
    }

    /// Whether a periodic action is due. If so, `next` moves on by one period.
    pub fn tick(&mut self, next: &mut Uptime, period: Duration) -> bool {
        if !self.due(*next) {
            return false;
        }
        *next = self.now.uptime + period;
        self.set(*next);
        true
    }

    pub fn set(&mut self, at: Uptime) {
        self.next = Some(self.next.map_or(at, |next| next.min(at)));
    }

    /// Asks for another call of `Engine::advance` at once.
    pub fn set_for_now(&mut self) {
        self.set(self.now.uptime);
    }
}
