//! One namespace's part of the store: its blobs and trees, and the records that name them.

mod cache;
mod giving;
mod handle;
mod json;
mod quota;
mod reach;
mod reading;
mod records;
mod tar_archive;
mod writing;

pub use self::handle::Space;
pub use self::reading::Object;
pub use self::records::{ListedRecord, RecordScope};
