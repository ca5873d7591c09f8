//! The commands that start, show and change jobs.

pub mod edit;
pub mod expedite;
pub mod run;
pub mod status;
pub mod watch;
