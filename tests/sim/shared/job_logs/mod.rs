//! Logs of real clusters, and the textbook schedulers that `cargo bench-traces` compares the engine with.

pub mod baselines;
pub mod log;
#[cfg(test)]
mod tests;
