//! The image proxy's work with registries, and the controller's client of that proxy.
//!
//! `oci-client` supplies the grammar of names and the types of manifests, indexes and errors. The requests themselves
//! are made in `upstream`, because that crate's client follows any redirect and reads answers of any size.

mod allowed;
mod convert;
mod failure;
mod images;
mod layer;
mod resolver;
mod transport;
mod upstream;

pub use allowed::AllowedHost;
pub use convert::Platform;
pub use failure::{Failure, FailureKind};
pub use images::{Blob, Images, OpenLayer};
pub use oci_client::manifest::IMAGE_MANIFEST_MEDIA_TYPE;
pub use resolver::{FAULT_PATH, RESOLVE_PATH, Resolver};
pub use transport::DIGEST_HEADER;
pub use upstream::Access;
