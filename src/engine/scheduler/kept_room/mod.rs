//! Room that is kept for some steps, and so is closed to others.

pub mod claims;
pub mod outlook;
pub mod reservations;
pub mod selection;
