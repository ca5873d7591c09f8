//! The commands that run until they are stopped. Each turns its flags into the settings of a `gpujob_daemons` program.

pub mod controller;
mod flags;
pub mod server;
