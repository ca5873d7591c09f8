//! A job's stored status.

pub mod obstruction;
pub mod pacing;
pub mod shared_status;
pub mod standing;
pub mod times;
pub mod writer;
