//! Waiting for conditions.

use std::collections::HashSet;
use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

/// Generous, since it only matters when a test fails.
const PATIENCE: Duration = Duration::from_secs(120);
/// Something that changes for ever, such as a job that retries without end, gets this many times the patience.
const MOST_PATIENCES: u32 = 3;

/// Tries until `attempt` succeeds. An error that it has not given before is progress, and the wait fails when there has
/// been none for `patience`. So a slow machine takes longer, and still passes.
#[track_caller]
pub fn within<T, E: Debug>(patience: Duration, what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    let mut last_progress = start;
    let hasher = RandomState::new();
    let mut seen = HashSet::new();
    loop {
        let state = match attempt() {
            Ok(value) => return value,
            Err(state) => format!("{state:?}"),
        };
        if seen.insert(hasher.hash_one(&state)) {
            last_progress = Instant::now();
        }
        assert!(last_progress.elapsed() < patience, "gave up waiting for {what}, which is stuck at: {state}");
        assert!(start.elapsed() < patience * MOST_PATIENCES, "gave up waiting for {what}, which never ends: {state}");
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_outlasts_its_patience_while_there_is_progress() {
        let patience = Duration::from_secs(4);
        let start = Instant::now();
        within(patience, "time to pass", || {
            if start.elapsed() > patience * 5 / 4 { Ok(()) } else { Err(start.elapsed()) }
        });
        assert!(start.elapsed() > patience);
    }

    #[test]
    #[should_panic(expected = "never ends")]
    fn a_wait_fails_when_it_sees_a_new_state_every_time() {
        let mut attempts = 0..;
        within(Duration::from_secs(1), "the last attempt", || Err::<(), _>(attempts.next()));
    }

    #[test]
    #[should_panic(expected = "stuck at")]
    fn a_wait_fails_when_it_only_goes_in_circles() {
        let mut states = ["up", "down"].into_iter().cycle();
        within(Duration::from_secs(1), "a third state", || Err::<(), _>(states.next()));
    }
}
