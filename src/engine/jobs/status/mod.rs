//! The rules by which a job's status changes, as functions of the status and the plan. None of them keeps any state.

pub mod array;
pub mod attempt;
pub mod borrowing;
mod changes;
pub mod checks;
pub mod continuation;
pub mod demand;
pub mod edits;
pub mod events;
pub mod evidence;
mod exit_code;
pub mod helpers;
pub mod kept_files;
pub mod launch;
mod launch_failure;
pub mod outcome;
pub mod outputs;
pub mod per_index;
pub mod preparation;
pub mod ready;
mod retry;
pub mod running;
pub mod step;
pub mod stops;
pub mod summary;
#[cfg(test)]
pub mod testing;
pub mod time_limits;
pub mod times;
pub mod usage;
mod variables;
pub mod waiting;
pub mod workspace;
