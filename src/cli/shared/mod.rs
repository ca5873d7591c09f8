//! What commands of several groups need.

pub mod events;
pub mod flags;
pub mod output;
pub mod question;
pub mod signals;
