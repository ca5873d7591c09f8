//! The controller's flags for Python environments.

use std::ffi::OsStr;

use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use clap::{Arg, Args, Command};
use http::Uri;

use super::flags::parse_bytes;
use gpujob_core::model::python::{INDEX_SECRET, Site};
use gpujob_core::plan::paths::HostPath;

#[derive(Args)]
#[command(next_help_heading = "Python")]
pub struct PythonFlags {
    /// The package index for steps' Python environments [default: uv's]
    #[arg(long, env = "GPUJOB_PYTHON_INDEX", hide_env_values = true, value_parser = IndexParser, value_name = "URL")]
    python_index: Option<String>,
    /// A folder on every agent, which every user may write to, in which agents keep environments
    #[arg(long, env = "GPUJOB_PYTHON_CACHE", default_value = "/var/tmp", value_name = "FOLDER")]
    python_cache: HostPath,
    /// How much an agent keeps there for each Unix user
    #[arg(long, env = "GPUJOB_PYTHON_CACHE_SIZE", default_value = "20Gi", value_parser = parse_bytes, value_name = "SIZE")]
    python_cache_size: u64,
}

impl From<PythonFlags> for Site {
    fn from(flags: PythonFlags) -> Self {
        Self {
            index: flags.python_index,
            cache_folder: flags.python_cache.to_string(),
            cache_bytes: flags.python_cache_size,
        }
    }
}

/// Unlike clap's own parsers, this one does not quote a refused value, which may have a password.
#[derive(Clone)]
struct IndexParser;

impl TypedValueParser for IndexParser {
    type Value = String;

    fn parse_ref(&self, command: &Command, _: Option<&Arg>, value: &OsStr) -> Result<String, clap::Error> {
        parse_index(&value.to_string_lossy())
            .map_err(|why| command.clone().error(ErrorKind::ValueValidation, format!("--python-index {why}")))
    }
}

fn parse_index(text: &str) -> Result<String, String> {
    let malformed = "must be an http or https URL, such as https://packages.example.org/simple";
    let uri: Uri = text.parse().map_err(|_| malformed)?;
    if !matches!(uri.scheme_str(), Some("http" | "https")) || uri.host().is_none_or(str::is_empty) {
        return Err(malformed.into());
    }
    if uri.authority().is_some_and(|authority| authority.as_str().contains('@')) {
        return Err(format!(
            "must have no login, since every job could read it; put the login in the Secret {INDEX_SECRET} of each \
             job's namespace, with the keys username and password"
        ));
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;

    use super::*;

    fn site(arguments: &[&str]) -> Result<Site, String> {
        let command = PythonFlags::augment_args(Command::new("controller").no_binary_name(true));
        let matches = command.try_get_matches_from(arguments).map_err(|error| error.to_string())?;
        Ok(PythonFlags::from_arg_matches(&matches).unwrap().into())
    }

    #[test]
    fn the_flags_fill_the_sites_settings() {
        assert_eq!(site(&[]), Ok(Site::default()));
        assert_eq!(
            site(&["--python-index=http://a:81/simple/", "--python-cache=/scratch/", "--python-cache-size=1Gi"]),
            Ok(Site {
                index: Some("http://a:81/simple/".into()),
                cache_folder: "/scratch".into(),
                cache_bytes: 1 << 30
            })
        );
    }

    #[test]
    fn a_wrong_value_is_refused_and_a_password_is_not_shown() {
        for (argument, expected) in [
            ("--python-index=https://me:hunter2@a/simple", "Secret gpujob-python-index"),
            ("--python-index=ftp://me:hunter2@a/simple", "http or https"),
            ("--python-index=a/simple", "http or https"),
            ("--python-index=https:///simple", "http or https"),
            ("--python-cache=scratch", "absolute"),
            ("--python-cache-size=much", "--python-cache-size"),
        ] {
            let error = site(&[argument]).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
