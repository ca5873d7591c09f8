//! The store of uploads and archived output: a folder or an S3 bucket.
//!
//! | Key | Holds |
//! |---|---|
//! | `uploads/NAMESPACE.HEX.tar` | An upload whose bytes have been checked against its digest |
//! | `parts/NAMESPACE.HEX.SIZE` | The parts of an upload that is on its way |
//! | `tickets/HOUR/gpujob-ticket-SECRET.tar` | Only in a folder: a hard link to an upload, for agents to fetch |
//! | `logs/NAMESPACE/JOB/UID/STEP/INDEX/LAUNCH_ATTEMPT_HOST` | The output of one task |
//! | `unused/…` | Nothing. Its time says since when no job has named the upload or the logs under the rest of the key |
//!
//! Later releases read these keys, so they never change.

mod backend;
mod disk;
mod error;
mod folder;
mod keys;
mod log_archive;
pub mod logs;
mod meter;
mod pins;
mod requests;
pub mod retention;
mod space;
mod tickets;
pub mod uploads;

pub use backend::{BucketSettings, Store};
pub use error::StoreError;
pub use space::{ListedRecord, Object, RecordScope, Space};
