//! One namespace's part of the store: its blobs and trees, and the records that name them.

mod cache;
mod collection;
mod giving;
mod handle;
mod json;
mod names;
mod quota;
mod reach;
mod reading;
mod records;
mod tar_archive;
#[cfg(test)]
mod tests;
mod usage;
mod writing;

pub use self::collection::Collected;
pub use self::handle::Space;
pub use self::reading::Object;
pub use self::records::{ListedRecord, RecordScope};
pub use self::usage::{JobUsage, Usage};
pub use self::writing::{Destination, ListedTree, MissingObjects};
