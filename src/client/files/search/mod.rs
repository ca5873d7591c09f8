//! Decides where the files that a source names come from.
//!
//! The workspace comes first, unless a step is named. For a step, the store comes first if it has all of the path, and
//! otherwise the sandbox does, since only a sandbox has the files that were not stored. An agent that is away is
//! waited for. Last come the other steps, and only if the step is known to lack the path.

mod all_indexes;
mod caveats;
mod places;
mod scope;
mod task;
mod upload;

pub use places::browse;
pub use scope::{Purpose, Search};
