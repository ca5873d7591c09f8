//! The types and pure functions that every other crate shares. Nothing here does I/O or reads a clock.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod api;
pub mod engine_io;
pub mod inspect;
pub mod model;
pub mod plan;
pub mod saving;
