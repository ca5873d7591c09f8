//! What the simulation's tests and the engine's benchmarks share.

pub mod allocator;
pub mod costly_specs;
pub mod job_logs;
