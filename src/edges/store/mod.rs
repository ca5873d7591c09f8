//! The store of uploads, results and archived output: a folder or an S3 bucket.
//!
//! | Key | Holds |
//! |---|---|
//! | `objects/NAMESPACE/XX/HEX` | A blob, a root or a tar archive with that SHA-256, whose first two digits are `XX` |
//! | `uploads/NAMESPACE.HEX.tar` | An upload of an earlier release |
//! | `held/NAMESPACE/HEX` | Nothing. It says that the object is an upload, and its time says when that was last sent |
//! | `parts/NAMESPACE.HEX.SIZE` | The parts of an upload that is on its way |
//! | `archives/NAMESPACE/HEX.tar` | The tree of that digest as a tar archive, for Mesos's fetcher |
//! | `records/NAMESPACE/JOB/UID/RUN/STEP/INDEX/LAUNCH` | A `Record`, in JSON. The step `STEP.python` has the environments of `STEP` |
//! | `cache/NAMESPACE/entries/HEX` | The `CacheEntry` for that key, with its job's uid |
//! | `cache/NAMESPACE/hits/HEX` | Nothing. Its time is that of the entry's last hit |
//! | `cache/NAMESPACE/last-runs/STEP/JOB` | A `LastRun`. The job `_any` stands for all jobs |
//! | `logs/NAMESPACE/JOB/UID/STEP/INDEX/LAUNCH_ATTEMPT_HOST` | The output of one task |
//! | `tickets/HOUR/gpujob-ticket-SECRET`, or with `.tar` | In a folder: hard links to a tree's objects, or one to an archive |
//! | `tickets/HOUR/HEX.ticket` | In a bucket: the signed URLs of a tree's objects |
//! | `unused/uploads/NAMESPACE.HEX.tar` | Nothing. Its time says since when no job has named the upload |
//! | `unused/logs/NAMESPACE/JOB/UID` | Nothing. Its time says since when the job of those logs and records is gone |
//! | `collection/NAMESPACE/…` | The pins, notes and markers of `pins.rs` |
//!
//! Later releases read these keys, so they never change.

mod backend;
mod disk;
mod error;
mod folder;
mod keys;
mod listing_memory;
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
pub use listing_memory::memory_for_listing;
pub use space::{
    Collected, Destination, JobUsage, ListedRecord, ListedTree, MissingObjects, Object, RecordScope, Space, Usage,
};
