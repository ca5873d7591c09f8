//! Protobuf over HTTP, with credentials and TLS.

mod client;
mod credentials;
mod error;

pub use client::Http;
pub(super) use client::MAX_MESSAGE_BYTES;
pub use credentials::Credentials;
pub use error::HttpError;
