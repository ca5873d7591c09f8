//! An error or a warning about one line of a file.

use serde::Serialize;

#[derive(Debug, PartialEq, Serialize)]
pub struct Problem {
    pub line: usize,
    pub message: String,
}

impl Problem {
    pub(super) fn at(line: usize, message: impl Into<String>) -> Self {
        Self { line, message: message.into() }
    }
}
