//! The clocks, which only the edges read.

use std::sync::LazyLock;
use std::time::Instant;

use gpujob_core::model::time::{Moment, Now, Uptime};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn wall() -> Moment {
    Moment(jiff::Timestamp::now().as_millisecond())
}

pub fn now() -> Now {
    Now { uptime: Uptime(START.elapsed().as_millis() as i64), wall: wall() }
}
