//! The executor.

mod http;

fn main() {}
