//! Counts use: past use for the history, and present use for the metrics.

pub mod accountant;
pub mod gauges;
