//! Deals with what tasks and jobs leave behind: output, tasks that no job wants, and volumes.

pub mod archiver;
pub mod orphans;
mod scope;
pub mod volumes;
