//! Turns a job into lines of text. Only `screen` writes them.

pub mod progress;
pub mod report;
pub mod screen;
pub mod text;
pub mod timeline;
