//! An error that knows which field it is about.

use std::fmt::{self, Display};

#[derive(Clone, Debug, PartialEq)]
pub struct FieldError {
    /// The path of the field, such as `spec.steps[0].name`. It is empty for an error about the whole object.
    pub path: String,
    pub message: String,
    /// What is shown between the path and the message.
    separator: &'static str,
}

impl FieldError {
    /// An error whose message continues the path as a sentence: `spec.steps must list 1 to 100 steps`.
    pub fn new(path: impl Into<String>, message: impl Display) -> Self {
        Self { path: path.into(), message: message.to_string(), separator: " " }
    }

    /// An error whose message follows a colon: `spec.steps[0]: set either script or command, not both`.
    pub fn with_colon(path: impl Into<String>, message: impl Display) -> Self {
        Self { path: path.into(), message: message.to_string(), separator: ": " }
    }

    /// An error that belongs to no single field.
    pub fn without_path(message: impl Display) -> Self {
        Self { path: String::new(), message: message.to_string(), separator: "" }
    }

    /// Converts an error of the decoders or of the cron parser, which are strings that start with a path.
    pub fn from_text(text: impl AsRef<str>) -> Self {
        let text = text.as_ref();
        let Some((first_word, message)) = text.split_once(' ') else {
            return Self::without_path(text);
        };
        match first_word.strip_suffix(':') {
            Some(path) => Self::with_colon(path, message),
            None => Self::new(first_word, message),
        }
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

impl Display for FieldError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}{}", self.path, self.separator, self.message)
    }
}

impl std::error::Error for FieldError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_converted_error_has_its_path_and_reads_as_before() {
        for (text, path) in [
            ("spec.schedule names a day that never comes", "spec.schedule"),
            ("spec.steps[0].command: invalid type: string", "spec.steps[0].command"),
            ("unreadable", ""),
        ] {
            let error = FieldError::from_text(text);
            assert_eq!(error.path, path);
            assert_eq!(error.to_string(), text);
        }
    }
}
