//! Sends work to the cluster: manifests with `apply`, or one new job with `create`.
//!
//! `manifests` tries every object before it changes any. For a job that exists, `decision` says what the change may do,
//! and `submission` writes it. `upload` sends the user's folder.

mod decision;
mod git;
pub mod input;
mod manifests;
mod options;
mod python;
mod submission;
mod upload;

pub use git::commit;
pub use manifests::apply;
pub use options::{Options, Parameter};
pub use python::{find_python, find_python_if_any};
pub use submission::{Started, create};
