//! The field for a step's Python environment.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// Paths are relative to the working directory, and name something in the upload or in files.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("maxProperties" = 1))]
pub struct Python {
    /// A folder with a pyproject.toml, such as ".". Its uv.lock is obeyed if it has one.
    #[schemars(length(min = 1, max = 1024))]
    pub project: Option<String>,
    /// A file in the form of requirements.txt.
    #[schemars(length(min = 1, max = 1024))]
    pub requirements: Option<String>,
    /// A script that lists its dependencies in a comment, by PEP 723.
    #[schemars(length(min = 1, max = 1024))]
    pub script: Option<String>,
    /// Requirements, such as numpy or torch==2.5.1.
    #[schemars(length(max = 256), inner(length(min = 1, max = 1024)))]
    pub packages: Option<Vec<String>>,
}
