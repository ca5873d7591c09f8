//! Says which download failed and why. Mesos's status update says neither, so both are read from the fetcher's log.

use std::sync::Arc;

use crate::api::Fetch;
use crate::model::sandbox::Log;
use crate::model::text;

/// Mesos's fetcher never sets a locale, so it fails or crashes on a file name that is not ASCII.
const NON_ASCII_NAME: &str =
    "Mesos cannot unpack a file name that is not ASCII; set extract: false and unpack it in the step";

/// URLs are cut to this length, so that the message has room for the step, the host and the cause.
const MAX_URL_CHARS: usize = 200;

/// Describes the failure when the fetcher's log cannot be read. The text is worded to follow "STEP on HOST".
pub fn without_cause(fetches: &[Arc<Fetch>], has_upload: bool) -> String {
    let mut urls: Vec<String> = fetches.iter().map(|fetch| without_secrets(&fetch.uri)).collect();
    if has_upload {
        urls.insert(0, "the upload".into());
    }
    format!("could not download or unpack {:.MAX_URL_CHARS$}", urls.join(" or "))
}

struct Failure<'a> {
    verb: &'static str,
    uri: &'a str,
    cause: String,
}

/// Finds the failure in Mesos's `stderr` file. The text is worded to follow "STEP on HOST".
pub fn explain(stderr: &Log, fetches: &[Arc<Fetch>]) -> Option<String> {
    let log = String::from_utf8_lossy(&stderr.bytes.0);
    let Failure { verb, uri, cause } = find_failure(&log)?;
    let mut secrets: Vec<String> = fetches.iter().flat_map(|fetch| secrets_in(&fetch.uri)).collect();
    secrets.extend(secrets_in(uri));
    Some(format!("could not {verb} {}: {}", without_secrets(uri), text::mask(&cause, &secrets)))
}

/// The URL at which the fetcher has failed, or which it was still fetching when its log ended.
pub fn unfinished_url(stderr: &Log) -> Option<String> {
    let log = String::from_utf8_lossy(&stderr.bytes.0);
    if let Some(failure) = find_failure(&log) {
        return Some(failure.uri.into());
    }
    let (_, rest) = log.rsplit_once("Fetching URI '")?;
    let (uri, later_log) = rest.split_once('\'')?;
    if later_log.contains("] Fetched '") { None } else { Some(uri.into()) }
}

fn find_failure(log: &str) -> Option<Failure<'_>> {
    // The fetcher logs a failure as: Failed to fetch 'URI': ERROR
    if let Some((earlier_log, rest)) = log.rsplit_once("Failed to fetch '") {
        let (uri, error) = rest.lines().next()?.split_once("': ")?;
        let verb = if error.starts_with("Failed to extract") { "unpack" } else { "download" };
        return Some(Failure { verb, uri, cause: cause(error, earlier_log) });
    }
    // A crash names no URI, so the last download that the fetcher began is blamed.
    if log.contains("*** Aborted at") {
        let (_, rest) = log.rsplit_once("Fetching URI '")?;
        let uri = rest.split('\'').next()?;
        return Some(Failure { verb: "unpack", uri, cause: format!("the fetcher crashed. {NON_ASCII_NAME}") });
    }
    None
}

/// Rewords the fetcher's `error`. If a tool that the fetcher ran has failed, its own message is in `earlier_log`.
fn cause(error: &str, earlier_log: &str) -> String {
    let last_line_of = |tool: &str| earlier_log.lines().rfind(|line| line.starts_with(tool));
    let cause = if error.contains("Hadoop client is not available") {
        "the agent has no Hadoop client, which Mesos needs for this scheme; use an https URL"
    } else if error.contains("can't be converted from") {
        NON_ASCII_NAME
    } else if error.starts_with("cp failed") {
        last_line_of("cp: ").unwrap_or(error)
    } else if error.contains("'gunzip") {
        last_line_of("gzip: ").unwrap_or("gunzip failed")
    } else if error.starts_with("Failed to extract archive") {
        // The error starts with two paths, which are dropped since they mean nothing to the user.
        error.split_once("': ").map_or(error, |(_, cause)| cause)
    } else {
        error.strip_prefix("Error downloading resource").unwrap_or(error).trim_start_matches([',', ':', ' '])
    };
    cause.into()
}

/// Returns the login and the query of a URL, since those can hold a password or a signature.
pub fn secrets_in(uri: &str) -> Vec<String> {
    let Some((_, rest)) = uri.split_once("://") else { return Vec::new() };
    let authority = rest.split(['/', '?']).next().unwrap_or_default();
    let mut secrets = Vec::new();
    if let Some((login, _)) = authority.rsplit_once('@') {
        secrets.push(login.into());
    }
    if let Some((_, query)) = rest.split_once('?') {
        secrets.push(query.into());
    }
    secrets
}

/// Returns the query of each signed URL in the lines, since a step can print the fetcher's log of its upload's URL.
pub fn signatures_in(lines: &[String]) -> Vec<String> {
    let words = lines.iter().flat_map(|line| line.split([' ', '\t', '\'', '"', '?']));
    words.filter(|word| word.contains("X-Amz-Signature=")).map(Into::into).collect()
}

pub fn without_secrets(uri: &str) -> String {
    let Some((scheme, rest)) = uri.split_once("://") else { return uri.into() };
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let host = authority.rsplit('@').next().unwrap_or_default();
    format!("{scheme}://{host}{path}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::hidden::Hidden;

    #[test]
    fn a_crash_of_the_fetcher_names_the_download_that_it_was_at() {
        let log = "I1226 04:25:07.931874 1 fetcher.cpp:458] Fetching URI 'https://me:p@ss@files.example/a.tgz?sig=a/b'\n\
                   *** Aborted at 1798259107 (unix time)\n";
        let said = explain(&Log { bytes: Hidden(log.into()), from_start: true }, &[]).unwrap();
        assert!(said.starts_with("could not unpack https://files.example/a.tgz: the fetcher crashed"), "{said}");
    }

    #[test]
    fn the_unfinished_download_is_the_one_that_failed_or_was_begun_last() {
        let first = "] Fetching URI 'http://a'\n] Fetched 'http://a' to '/s/a'\n";
        for (rest, expected) in [
            ("", None),
            ("] Fetching URI 'http://b'\n] Fetching URI 'http://b' from cache\n", Some("http://b")),
            ("] Fetching URI 'http://b'\n] Failed to fetch 'http://b': 404\n", Some("http://b")),
        ] {
            let log = Log { bytes: Hidden(format!("{first}{rest}").into()), from_start: true };
            assert_eq!(unfinished_url(&log).as_deref(), expected, "{rest}");
        }
    }
}
