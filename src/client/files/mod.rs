//! Lists and copies a job's files.
//!
//! `source` asks for a listing, and `download` reads one listed file through outages. `copy` downloads all of a listing
//! into a `destination`. There `placement` decides what may be replaced, by the `record` of earlier copies.

mod copy;
mod destination;
mod download;
mod placement;
mod record;
mod rename;
mod source;

pub use copy::copy;
pub use destination::{Copied, UNFINISHED_COPY_PREFIX};
pub use download::Download;
pub use source::Source;
