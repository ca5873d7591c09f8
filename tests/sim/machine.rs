//! The clocks of the machine on which the engine runs. The rest of the simulation goes by the true time.

use gpujob_core::model::time::{Jump, Moment, Now, Uptime};

/// The wall clock is wrong by `skew`.
pub fn clocks(true_time: Moment, skew: Jump) -> Now {
    Now { uptime: Uptime(true_time.0 - 1_700_000_000_000), wall: true_time.after_jump(skew) }
}

pub fn true_clocks(true_time: Moment) -> Now {
    clocks(true_time, Jump::default())
}
