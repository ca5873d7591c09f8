//! Waiting for conditions.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Generous, since it only matters when a test fails.
const PATIENCE: Duration = Duration::from_secs(120);

/// Tries until `attempt` succeeds, and shows its last error if it never does.
#[track_caller]
pub fn within<T, E: Debug>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) => assert!(start.elapsed() < limit, "gave up waiting for {what}; last seen: {last:?}"),
        }
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(50), Duration::from_millis(400)));
    }
}

#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    within(PATIENCE, what, attempt)
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()).ok_or("false"));
}
