//! Notices when the wall clock is set.
//!
//! The engine's wall time runs in step with its uptime. It follows the machine's clock only in jumps of whole seconds,
//! the precision of stored times. So small changes add up to a jump and are never lost.

use gpujob_core::model::time::{Jump, Moment, Now};

pub struct WallClock {
    /// The wall time when the uptime was zero.
    origin: Moment,
}

fn origin_of(reading: Now) -> Moment {
    Moment(reading.wall.0.saturating_sub(reading.uptime.0))
}

impl WallClock {
    pub fn new(reading: Now) -> Self {
        Self { origin: origin_of(reading) }
    }

    /// Returns the engine's time, and the jump since the last reading if there was one.
    pub fn read(&mut self, reading: Now) -> (Now, Option<Jump>) {
        let jump = Jump { seconds: origin_of(reading).0.saturating_sub(self.origin.0) / 1000 };
        self.origin = self.origin.after_jump(jump);
        let now = Now { uptime: reading.uptime, wall: Moment(self.origin.0.saturating_add(reading.uptime.0)) };
        (now, (jump.seconds != 0).then_some(jump))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::time::Uptime;

    #[test]
    fn small_changes_add_up_to_a_jump() {
        let mut clock = WallClock::new(Now { uptime: Uptime(0), wall: Moment(50_000) });
        for (uptime, machine, expected_wall, expected_jump) in [
            (1000, 51_000, 51_000, None),
            (2000, 52_600, 52_000, None),
            (3000, 54_200, 54_000, Some(1)),
            (4000, 44_900, 45_000, Some(-10)),
            (5000, 45_900, 46_000, None),
        ] {
            let (now, jump) = clock.read(Now { uptime: Uptime(uptime), wall: Moment(machine) });
            assert_eq!((now.wall.0, jump.map(|jump| jump.seconds)), (expected_wall, expected_jump), "at {uptime}");
        }
    }
}
