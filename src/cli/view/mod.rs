//! Draws for a terminal or a pipe. Only `screen` writes, and the other modules return lines.

pub mod outputs;
pub mod screen;
pub mod status;
pub mod text;
pub mod timeline;
