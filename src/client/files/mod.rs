//! Lists and copies a job's files.
//!
//! A `source` names some files. `search` decides where they come from: a `listing` of the workspace or of a sandbox, the
//! `stored` rows of a step, which are each seen as a `view`, or the job's `code`. The outcome is what was `found`.
//!
//! `copy` has `fetch` download all that into a `destination`, by `download` and `ranges`, which go on through outages.
//! There `placement` decides what may be replaced, by the `record` of earlier copies. `gather` copies one file of many
//! indexes for a program to read.

mod code;
mod copy;
mod destination;
mod download;
mod fetch;
mod found;
mod gather;
mod listing;
mod pattern;
mod placement;
mod ranges;
mod record;
mod rename;
mod search;
mod single_file;
mod source;
mod stored;
mod view;

pub use copy::{copy, list};
pub use destination::{Copied, UNFINISHED_COPY_PREFIX};
pub use found::{Found, Item};
pub use gather::{FileOfIndexes, Gathered};
pub use search::browse;
pub use single_file::SingleFile;
pub use source::{Pick, Source};
