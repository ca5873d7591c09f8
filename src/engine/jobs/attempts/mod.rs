//! A job's tasks, from their launch to their end.

pub mod checks;
pub mod end;
pub mod evidence;
mod helpers;
pub mod indexes;
pub mod inputs;
pub mod launch_gate;
pub mod log_tail;
pub mod outcome;
pub mod outputs;
pub mod peaks;
pub mod retry;
pub mod stops;
pub mod tasks;
pub mod time_limits;
pub mod usage;
pub mod watchdog;
