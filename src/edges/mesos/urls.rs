//! The URLs of a master's APIs, and where its redirects may lead.

use reqwest::header::LOCATION;
use reqwest::{Response, Url};

const SCHEDULER_PATH: &str = "api/v1/scheduler";
pub(super) const MAX_REDIRECTS: usize = 4;

/// `tls` decides the scheme of an address that names none. Errors never quote the address, which may hold a password.
pub(super) fn scheduler_endpoint(address: &str, tls: bool) -> Result<Url, String> {
    const MALFORMED: &str = "give host:port or http(s) URLs, separated by commas, or one zk:// URL";
    let default_scheme = if tls { "https://" } else { "http://" };
    let prefix = if address.contains("://") { "" } else { default_scheme };
    let url =
        Url::parse(&format!("{prefix}{}/{SCHEDULER_PATH}", address.trim_end_matches('/'))).map_err(|_| MALFORMED)?;
    if address.is_empty() || !matches!(url.scheme(), "http" | "https") {
        return Err(MALFORMED.into());
    }
    if has_credentials(&url) {
        return Err("credentials belong in --mesos-username-file and --mesos-password-file, not in the address".into());
    }
    Ok(url)
}

/// Returns the address that a scheduler endpoint was made from.
pub fn address_of(endpoint: &Url) -> &str {
    endpoint.as_str().trim_end_matches(SCHEDULER_PATH)
}

pub(super) fn operator_api(endpoint: &Url) -> Option<Url> {
    endpoint.join("../v1").ok()
}

/// Returns `None` for a redirect that must not be followed.
pub(super) fn redirect_target(from: &Url, response: &Response) -> Option<Url> {
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    resolve_redirect(from, location)
}

fn resolve_redirect(from: &Url, location: &str) -> Option<Url> {
    let to = from.join(location).ok()?;
    // Refuse a change of scheme, which could send credentials in the clear. Mesos's own redirects name no scheme.
    if to.scheme() != from.scheme() || has_credentials(&to) {
        return None;
    }
    Some(to)
}

fn has_credentials(url: &Url) -> bool {
    !url.username().is_empty() || url.password().is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_is_followed_only_on_the_same_scheme() {
        let from = Url::parse("https://a:5050/api/v1/scheduler").unwrap();
        assert_eq!(
            resolve_redirect(&from, "//b:5050/master/api/v1/scheduler").unwrap().as_str(),
            "https://b:5050/master/api/v1/scheduler"
        );
        assert_eq!(resolve_redirect(&from, "http://b:5050/api/v1/scheduler"), None);
    }
}
