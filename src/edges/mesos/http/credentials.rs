//! The credentials for Mesos, which are kept in files.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use reqwest::header::HeaderValue;

use super::error::HttpError;

/// The files are read for every request, so a rotated Secret needs no restart.
#[derive(Clone, Debug, Default)]
pub enum Credentials {
    #[default]
    None,
    Basic {
        username: PathBuf,
        password: PathBuf,
    },
    /// The file has the whole value of the `Authorization` header.
    Authorization(PathBuf),
}

impl Credentials {
    pub fn header(&self) -> Result<Option<HeaderValue>, HttpError> {
        match self {
            Self::None => Ok(None),
            Self::Authorization(path) => sensitive_header(read_file(path)?, path).map(Some),
            Self::Basic { username, password } => {
                let login = format!("{}:{}", read_file(username)?, read_file(password)?);
                sensitive_header(format!("Basic {}", BASE64_STANDARD.encode(login)), password).map(Some)
            }
        }
    }

    /// Returns `None` unless the user name has its own file.
    pub fn username(&self) -> Result<Option<String>, HttpError> {
        match self {
            Self::Basic { username, .. } => read_file(username).map(Some),
            Self::None | Self::Authorization(_) => Ok(None),
        }
    }

    /// Returns the user name and the password, also from an `Authorization` value of the Basic scheme.
    pub fn login(&self) -> Option<(String, String)> {
        let Ok(Some(header)) = self.header() else { return None };
        let (scheme, encoded) = header.to_str().ok()?.split_once(' ')?;
        if !scheme.eq_ignore_ascii_case("basic") {
            return None;
        }
        let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
        let (username, password) = decoded.split_once(':')?;
        Some((username.into(), password.into()))
    }

    /// Returns the header's last word and the password. Errors must mask both, since a gateway might echo them.
    pub(super) fn secrets(&self) -> Vec<String> {
        let mut secrets = Vec::new();
        if let Ok(Some(header)) = self.header()
            && let Ok(text) = header.to_str()
            && let Some(token) = text.trim_end_matches('=').rsplit([' ', '=']).next()
        {
            secrets.push(token.to_owned());
        }
        if let Some((_, password)) = self.login() {
            secrets.push(password);
        }
        secrets
    }
}

/// An error names the file at `source`, and never quotes `text`.
fn sensitive_header(text: String, source: &Path) -> Result<HeaderValue, HttpError> {
    let Ok(mut value) = HeaderValue::try_from(text) else {
        return Err(HttpError::File(source.into(), "it must be one line of text".into()));
    };
    value.set_sensitive(true);
    Ok(value)
}

/// Strips trailing newlines.
pub(super) fn read_file(path: &Path) -> Result<String, HttpError> {
    let text = std::fs::read_to_string(path).map_err(|error| HttpError::File(path.into(), error.to_string()))?;
    Ok(text.trim_end_matches(['\r', '\n']).into())
}
