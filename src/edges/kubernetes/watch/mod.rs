//! Lists and watches objects: all kinds for the controller, a single job for the command line, and lists for the dashboard.

mod inputs;
mod kind;
mod mirror;
mod single_job;
mod stream;

pub use inputs::run;
pub use mirror::{Contents, Mirror};
pub use single_job::{JobEvent, watch_job};
