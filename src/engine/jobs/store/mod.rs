//! What the API server has stored of a job, and when and how the job writes there.

pub mod obstruction;
pub mod pacing;
pub mod shared_status;
pub mod standing;
pub mod times;
pub mod writer;
