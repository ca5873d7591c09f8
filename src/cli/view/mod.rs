//! Turns reports into lines of text. Only `screen` writes them.

pub mod capacity;
pub mod graph;
pub mod progress;
pub mod queue;
pub mod screen;
pub mod status;
pub mod summary;
pub mod text;
pub mod timeline;
pub mod transfer;
pub mod usage;
