//! How long the tasks that have lately ended ran for.

use std::time::Duration;

/// The average follows about this many tasks.
const RECENT_TASKS: f64 = 100.0;

/// A moving geometric mean, since a few runs of a week would decide an ordinary one. It starts at one second.
#[derive(Clone, Copy, Default)]
pub struct TypicalRun {
    log_seconds: f64,
}

impl TypicalRun {
    pub fn add(&mut self, run_time: Duration) {
        let log_seconds = run_time.as_secs_f64().max(1.0).ln();
        self.log_seconds += (log_seconds - self.log_seconds) / RECENT_TASKS;
    }

    pub fn duration(self) -> Duration {
        Duration::from_secs(self.log_seconds.exp().round() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::time::{hours, seconds};

    #[test]
    fn it_follows_the_recent_tasks_and_not_one_long_run() {
        let mut typical = TypicalRun::default();
        for (count, run_time, expected) in [(1000, seconds(60), 60), (1, hours(168), 66), (1000, Duration::ZERO, 1)] {
            for _ in 0..count {
                typical.add(run_time);
            }
            assert_eq!(typical.duration(), seconds(expected));
        }
    }
}
