//! Plain values that the other crates share, such as time, ids, amounts, offers, agents and demands.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub mod agent;
pub mod amounts;
pub mod check;
pub mod conditions;
pub mod cron;
pub mod demand;
pub mod forecast;
pub mod hidden;
pub mod history;
pub mod ids;
pub mod image;
pub mod matching;
pub mod objects;
pub mod offer;
pub mod owners;
pub mod patterns;
pub mod program;
pub mod publication;
pub mod python;
pub mod references;
pub mod results;
pub mod retention;
pub mod sandbox;
pub mod session;
pub mod spelling;
pub mod store_requests;
pub mod task;
pub mod time;
pub mod upload;
pub mod upload_address;
pub mod wakeups;

pub use gpujob_contract::{digest, gpu, outputs, report, text};
