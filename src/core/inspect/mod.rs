//! Turns jobs' status and logs into data to show. Nothing here draws, does I/O or reads the clock.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub mod capacity;
pub mod fetch_failure;
pub mod files;
pub mod holders;
pub mod listing;
pub mod output;
pub mod queue;
pub mod receipt;
pub mod report;
pub mod screen;
pub mod text;
pub mod timing;
pub mod uploads;
pub mod usage;
