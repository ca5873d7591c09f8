//! A job's workspace.

pub mod borrowing;
pub mod kept_files;
pub mod preparation;
pub mod volume;
