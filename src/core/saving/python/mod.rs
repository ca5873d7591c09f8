//! The rules for Python environments in the store: `key` names one by what decides its packages, and `stored` keeps it.

mod files;
pub mod key;
mod names;
pub mod stored;
#[cfg(test)]
mod tests;
pub mod texts;
