//! The form of a Python environment, which one task builds and later tasks run in.
//!
//! The task that builds leaves two artifacts. `ENVIRONMENT` is a virtual environment without its links to the
//! interpreter, and with a `Description` at its top. `VERSIONS` is a requirements file with what was installed.
//!
//! Environments stay in the store, so a `Description` only gains fields.

use serde::{Deserialize, Serialize};

/// The names of the two artifacts.
pub const ENVIRONMENT: &str = "environment";
pub const VERSIONS: &str = "versions";
pub const DESCRIPTION_FILE: &str = "gpujob.json";
pub const MAX_DESCRIPTION_BYTES: u64 = 1 << 20;
/// A step has environments for at most this many platforms.
pub const MAX_PLATFORMS: usize = 8;

/// In a template, these stand for the absolute paths of the task's environment and of its working directory.
pub const ENVIRONMENT_PLACEHOLDER: &str = "@GPUJOB_ENVIRONMENT@";
pub const DIRECTORY_PLACEHOLDER: &str = "@GPUJOB_DIRECTORY@";

/// A program for `python -I -S -c`. It prints the interpreter's `Platform`, and on a second line the real path of the
/// interpreter, outside any virtual environment.
pub const PROBE: &str = r#"
import os, sys
try:
    libc = os.confstr("CS_GNU_LIBC_VERSION").replace(" ", "")
except (AttributeError, OSError, ValueError):
    libc = "musl"
version = "%d.%d%s" % (*sys.version_info[:2], sys.abiflags)
print(sys.implementation.name, version, os.uname().machine, libc, sep="-")
print(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))
"#;

/// What an environment is built for, such as `cpython-3.12-x86_64-glibc2.36`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Platform(String);

impl Platform {
    const MAX_BYTES: usize = 63;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The names under which the platform's interpreter is looked for on `PATH`, in order.
    pub fn program_names(&self) -> [String; 3] {
        let version = self.0.split('-').nth(1).unwrap_or_default();
        [format!("python{version}"), "python3".into(), "python".into()]
    }
}

impl TryFrom<String> for Platform {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        if is_plain && text.len() <= Self::MAX_BYTES && text.split('-').count() == 4 {
            Ok(Self(text))
        } else {
            Err("it is not the name of a platform")
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub platform: Platform,
    /// The paths of the files that each task gets its own copy of, with the placeholders filled in.
    pub templates: Vec<String>,
    /// The path of `site-packages`, such as `lib/python3.12/site-packages`.
    pub site_packages: String,
}
