//! Chooses the file name that a download is saved under.
//!
//! By default Mesos uses everything after the URL's last slash, query included. That name also decides whether Mesos
//! unpacks the file.

use std::sync::Arc;

use serde_json::json;

use super::json_hash::json_hash;
use super::paths;
use crate::api::Fetch;
use gpujob_contract::sandbox::{DOWNLOADS_FOLDER, OWN_FOLDER, WORK_FOLDER};

/// Only these schemes have queries. In Hadoop's schemes and in local paths, a question mark is part of the name.
const WEB_SCHEMES: [&str; 4] = ["http", "https", "ftp", "ftps"];

/// The file name that the URL gives. If it gives none, the download needs an `outputFile`.
pub fn name_from_url(uri: &str) -> Result<String, String> {
    match name_before_query(uri) {
        Some(name) => Ok(name),
        None => paths::relative(after_last_slash(uri)),
    }
}

/// The downloads that pass `is_wanted`, in the form that is sent to Mesos.
pub fn for_mesos(fetches: &[Arc<Fetch>], is_wanted: impl Fn(&Fetch) -> bool) -> Vec<Fetch> {
    fetches
        .iter()
        .filter(|fetch| is_wanted(fetch))
        .map(|fetch| name_without_query(Fetch::clone(fetch), fetches))
        .collect()
}

/// The download of an upload for a step that runs an entrypoint, and so has no executor of ours to unpack it.
pub fn of_upload(uri: &str) -> Fetch {
    Fetch { uri: uri.into(), output_file: Some(format!("{OWN_FOLDER}/upload.tar")), ..Fetch::default() }
}

/// Has Mesos save a download aside if the sandbox uses its name. The executor moves all downloads into its own folder.
pub fn clear_of_sandbox_names(mut fetches: Vec<Fetch>) -> Vec<Fetch> {
    for fetch in &mut fetches {
        let name = fetch.output_file.as_deref().unwrap_or(after_last_slash(&fetch.uri));
        let top = name.split('/').next().unwrap_or_default();
        if paths::SANDBOX_NAMES.contains(&top) || top == WORK_FOLDER || top.starts_with(".gpujob.") {
            fetch.output_file = Some(format!("{DOWNLOADS_FOLDER}/{name}"));
        }
    }
    fetches
}

/// The fields that decide which files a download leaves.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Essentials<'a> {
    uri: &'a str,
    output_file: Option<&'a str>,
    extract: bool,
    executable: bool,
}

impl<'a> Essentials<'a> {
    pub fn of(fetch: &'a Fetch) -> Self {
        Self {
            uri: &fetch.uri,
            output_file: fetch.output_file.as_deref(),
            extract: fetch.extract.unwrap_or(true),
            executable: fetch.executable.unwrap_or(false),
        }
    }
}

/// The digest of a download's `Essentials`, which is stored in status.
pub fn identity(fetch: &Fetch) -> String {
    let Essentials { uri, output_file, extract, executable } = Essentials::of(fetch);
    json_hash(json!({"uri": uri, "outputFile": output_file, "extract": extract, "executable": executable}))
}

fn after_last_slash(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// Keeps the URL's query and fragment out of the name that the download is saved under.
fn name_without_query(mut fetch: Fetch, all_fetches: &[Arc<Fetch>]) -> Fetch {
    let Some(short_name) = name_before_query(&fetch.uri) else { return fetch };
    if fetch.output_file.is_none() {
        // URLs that differ only in their queries keep their whole names, or one file would replace the other.
        if all_fetches.iter().any(|other| other.uri != fetch.uri && preferred_name(other) == short_name) {
            return fetch;
        }
        fetch.output_file = Some(short_name);
    }
    if fetch.cache == Some(true)
        && let Some(output_file) = &fetch.output_file
    {
        fetch.uri = with_name_in_fragment(&fetch.uri, after_last_slash(output_file));
    }
    fetch
}

/// The file name that a download gets unless another download wants the same name.
fn preferred_name(fetch: &Fetch) -> String {
    if let Some(output_file) = &fetch.output_file {
        return output_file.clone();
    }
    name_before_query(&fetch.uri).unwrap_or_else(|| after_last_slash(&fetch.uri).into())
}

/// The file name at the end of the URL's path, for a URL that has a query or a fragment.
fn name_before_query(uri: &str) -> Option<String> {
    let (scheme, rest) = uri.split_once("://")?;
    if !WEB_SCHEMES.contains(&scheme) {
        return None;
    }
    let (host_and_path, _) = rest.split_once(['?', '#'])?;
    let (_, name) = host_and_path.rsplit_once('/')?;
    paths::relative(name).ok().filter(|name| paths::check_free_in_sandbox(name).is_ok())
}

/// Appends the name as a URL fragment, since Mesos's cache names its copy after the URL's end and ignores the output
/// file. The server never sees a fragment.
fn with_name_in_fragment(uri: &str, name: &str) -> String {
    let without_fragment = uri.split('#').next().unwrap_or_default();
    let safe_name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_");
    format!("{without_fragment}#/{safe_name}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(uris: &[&str]) -> Vec<Option<String>> {
        let fetches: Vec<Arc<Fetch>> =
            uris.iter().map(|uri| serde_json::from_value(json!({"uri": uri})).unwrap()).collect();
        for_mesos(&fetches, |_| true).into_iter().map(|fetch| fetch.output_file).collect()
    }

    #[test]
    fn a_query_is_left_out_of_a_name_unless_the_name_needs_it() {
        assert_eq!(
            names(&["https://a/b/data.tgz?sig=x/y", "http://a/c#d"]),
            [Some("data.tgz".into()), Some("c".into())]
        );
        for uris in [
            &["https://a/get?id=1", "https://a/get?id=2"][..],
            &["https://a/get?id=1", "https://b/get"],
            &["https://a/?id=1", "https://a?id=2", "https://a/stdout?id=3", "/data/what?", "s3://a/b?c"],
        ] {
            assert_eq!(names(uris), vec![None; uris.len()]);
        }
    }

    #[test]
    fn the_stored_identity_of_a_download_never_changes() {
        let fetch = serde_json::from_value(json!({"uri": "https://a/b", "once": true, "cache": true})).unwrap();
        assert_eq!(identity(&fetch), "f06e42dea5d6167140e72b54");
    }
}
