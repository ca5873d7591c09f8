//! Reads manifest files as kubectl does, and validates their objects as the API server and the controller would.
//!
//! [`File::read`] gives the documents of a file, and [`Judge`] finds the problems of each.

mod file;
mod judge;
mod metadata;
mod problem;
mod scalars;
mod schema;
mod scripts;
#[cfg(test)]
mod tests;
mod tree;
mod waiting_jobs;
mod yaml;

pub use file::{Document, File, MAX_FILE_BYTES, text};
pub use judge::Judge;
pub use metadata::{is_label_key, is_label_value};
pub use problem::Problem;
pub use waiting_jobs::WaitingJobs;
pub use yaml::to_yaml;
