//! An error that knows which field it is about.

use std::fmt::{self, Display};

#[derive(Clone, Debug, PartialEq)]
pub struct FieldError {
    /// The path of the field, such as `spec.steps[0].name`. It is empty for an error about the whole object.
    pub path: String,
    /// All that is shown after the path, including the space or colon.
    rest: String,
}

impl FieldError {
    /// An error whose message continues the path as a sentence: `spec.steps must list 1 to 100 steps`.
    pub fn new(path: impl Into<String>, message: impl Display) -> Self {
        Self { path: path.into(), rest: format!(" {message}") }
    }

    /// An error whose message follows a colon: `spec.steps[0]: set either script or command, not both`.
    pub fn with_colon(path: impl Into<String>, message: impl Display) -> Self {
        Self { path: path.into(), rest: format!(": {message}") }
    }

    pub fn without_path(message: impl Display) -> Self {
        Self { path: String::new(), rest: message.to_string() }
    }

    /// The same error, for an object that was checked at the path `from` and is written at the path `to`.
    pub fn moved(self, from: &str, to: &str) -> Self {
        Self { path: self.path.replacen(from, to, 1), ..self }
    }

    /// The same error, for an object that is nested at the path `parent`.
    pub fn within(self, parent: &str) -> Self {
        Self { path: format!("{parent}.{}", self.path), ..self }
    }
}

/// Turns an error that is the rest of a sentence, such as `must be an absolute path`, into a [`FieldError`].
pub trait InField<T> {
    fn in_field(self, path: &str) -> Result<T, FieldError>;
}

impl<T, E: Display> InField<T> for Result<T, E> {
    fn in_field(self, path: &str) -> Result<T, FieldError> {
        self.map_err(|problem| FieldError::new(path, problem))
    }
}

impl Display for FieldError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.path, self.rest)
    }
}

impl std::error::Error for FieldError {}

impl From<FieldError> for String {
    fn from(error: FieldError) -> Self {
        error.to_string()
    }
}
