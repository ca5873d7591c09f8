//! The commands of a site's own programs. `controller` and `server` turn their flags into the settings of a
//! `gpujob_daemons` program, and `executor` writes out the program that agents run.

pub mod controller;
pub mod executor;
mod executor_flags;
mod flags;
mod image_flags;
mod python_flags;
pub mod server;
