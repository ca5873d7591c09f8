//! Makes requests to registries in a caller's name, and only to hosts that are allowed.

use std::time::Duration;

use bytes::Bytes;
use moka::sync::Cache;
use oci_client::Reference;
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE,
};
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderValue, LOCATION, WWW_AUTHENTICATE};
use reqwest::{Client, Method, Response, StatusCode, Url};
use serde_json::Value;

use super::allowed::AllowList;
use super::failure::Failure;
use super::failure::FailureKind::{LoginRefused, Missing, Unavailable, Unusable};
use super::transport::{cause_of, explanation, read_at_most};
use gpujob_core::model::image::{ImageName, is_digest};

const MANIFEST_TYPES: [&str; 4] =
    [IMAGE_MANIFEST_MEDIA_TYPE, IMAGE_MANIFEST_LIST_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE];
const MAX_REDIRECTS: usize = 5;
const MAX_TOKEN_BYTES: usize = 64 << 10;
const TOKEN_CACHE_BYTES: u64 = 8 << 20;
/// A token that expires sooner is replaced when the registry refuses it.
const TOKEN_LIFETIME: Duration = Duration::from_secs(240);

/// An image, and the caller's login for it. Every cache has this as its key, so nothing that was obtained with one
/// login serves a caller with another.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Access {
    pub(super) name: ImageName,
    login: Option<HeaderValue>,
}

impl Access {
    /// `login` is the caller's `Authorization` header. The name is checked here, since it becomes part of a URL.
    pub fn new(name: ImageName, mut login: Option<HeaderValue>) -> Result<Self, Failure> {
        let separator = if is_digest(&name.version) { '@' } else { ':' };
        let whole = format!("{}/{}{separator}{}", name.registry.as_str(), name.repository, name.version);
        let is_valid = whole.parse::<Reference>().is_ok_and(|reference| {
            reference.repository() == name.repository && reference.digest().or(reference.tag()) == Some(&name.version)
        });
        if !is_valid {
            return Err(Unusable.because("its name is not of the form [HOST/]lower-case/path[:TAG][@sha256:HEX]"));
        }
        if let Some(login) = &mut login {
            login.set_sensitive(true);
        }
        Ok(Self { name, login })
    }

    pub fn name(&self) -> &ImageName {
        &self.name
    }

    pub(super) fn at(&self, version: &str) -> Self {
        Self { name: ImageName { version: version.into(), ..self.name.clone() }, login: self.login.clone() }
    }

    /// About how much memory a cache's entry with this key and a value of `value_bytes` takes.
    pub(super) fn weight_with(&self, value_bytes: usize) -> u32 {
        (1024 + self.login.as_ref().map_or(0, HeaderValue::len) + value_bytes).try_into().unwrap_or(u32::MAX)
    }
}

/// Whom an `Authorization` header is for. It serves a whole repository, so `access` has an empty version.
#[derive(PartialEq, Eq, Hash)]
struct Recipient {
    access: Access,
    origin: String,
}

pub struct Upstream {
    client: Client,
    allowed: AllowList,
    /// What each host has asked for: a token, or the login itself.
    authorizations: Cache<Recipient, HeaderValue>,
}

impl Upstream {
    pub fn new(client: Client, allowed: AllowList) -> Self {
        let authorizations = Cache::builder()
            .weigher(|recipient: &Recipient, header: &HeaderValue| recipient.access.weight_with(header.len()))
            .max_capacity(TOKEN_CACHE_BYTES)
            .time_to_live(TOKEN_LIFETIME)
            .build();
        Self { client, allowed, authorizations }
    }

    /// The URL of the image's registry, which is the same for every spelling of the registry's name.
    pub fn registry_url(&self, access: &Access) -> Result<Url, Failure> {
        self.allowed.origin_of(&access.name.registry)
    }

    /// `path` follows the repository in the URL, as in `manifests/latest`. The response has the status 200.
    pub async fn request(&self, access: &Access, method: Method, path: &str) -> Result<Response, Failure> {
        let mut first = self.registry_url(access)?;
        first.set_path(&format!("/v2/{}/{path}", access.name.repository));
        let role_of = |url: &Url| match repository_in(url, "manifests") {
            _ if url.origin() == first.origin() => Role::OwnRegistry,
            Some(_) => Role::OtherRegistry,
            None => Role::Storage,
        };
        let (method, role_of) = (&method, &role_of);
        let send = |url: Url| async move { self.send_as_asked(access, method, &url, role_of(&url)).await };
        let response = self.follow_redirects(&first, send).await?;
        let role = role_of(response.url());
        require_success(access, response, role).await
    }

    /// Sends no login until the host has asked for one, since some registries answer an unasked login with 400 or 403
    /// and no challenge. Only the image's own registry may get the login, or say where the login goes.
    async fn send_as_asked(
        &self,
        access: &Access,
        method: &Method,
        url: &Url,
        role: Role,
    ) -> Result<Response, Failure> {
        let recipient = Recipient { access: access.at(""), origin: url.origin().ascii_serialization() };
        let remembered = self.authorizations.get(&recipient);
        let login = if role == Role::OwnRegistry { access.login.as_ref() } else { None };
        let response = self.send(method, url, remembered.as_ref()).await?;
        // The scope is the proxy's own, so a token can only pull. A redirect may lead to another repository.
        let repository =
            repository_in(url, "manifests").or(repository_in(url, "blobs")).unwrap_or(&access.name.repository);
        let challenge = match response.status() {
            StatusCode::UNAUTHORIZED => Challenge::of(&response, repository),
            // A registry may hide a private image from strangers, and ask for a login only at its root.
            StatusCode::FORBIDDEN | StatusCode::NOT_FOUND if login.is_some() && remembered.is_none() => {
                let mut root = self.registry_url(access)?;
                root.set_path("/v2/");
                Challenge::of(&self.send(&Method::GET, &root, None).await?, repository)
            }
            _ => None,
        };
        let authorization = match (challenge, login) {
            (Some(Challenge::Bearer { token_url }), _) => self.fetch_token(access, &token_url, login, role).await?,
            (Some(Challenge::Basic), Some(login)) if remembered.as_ref() != Some(login) => login.clone(),
            _ => return Ok(response),
        };
        self.authorizations.insert(recipient, authorization.clone());
        self.send(method, url, Some(&authorization)).await
    }

    /// `role` is that of the host which has asked for the token.
    async fn fetch_token(
        &self,
        access: &Access,
        realm: &Url,
        login: Option<&HeaderValue>,
        role: Role,
    ) -> Result<HeaderValue, Failure> {
        self.allowed.check(realm, "its registry gets tokens from")?;
        let send = |url: Url| async move {
            let login = if url.origin() == realm.origin() { login } else { None };
            self.send(&Method::GET, &url, login).await
        };
        let response = self.follow_redirects(realm, send).await?;
        let role = if response.url().origin() == realm.origin() { role } else { Role::Storage };
        let body = read_body(require_success(access, response, role).await?, MAX_TOKEN_BYTES, "a token").await?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        let Some(Ok(mut header)) = token.map(|token| HeaderValue::try_from(format!("Bearer {token}"))) else {
            return Err(Unavailable.because(format!("{} has sent no usable token", host_of(realm))));
        };
        header.set_sensitive(true);
        Ok(header)
    }

    async fn follow_redirects<Sent>(&self, first: &Url, send: impl Fn(Url) -> Sent) -> Result<Response, Failure>
    where
        Sent: Future<Output = Result<Response, Failure>>,
    {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = send(url.clone()).await?;
            let location = response.headers().get(LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
            match location {
                Some(next) if response.status().is_redirection() => url = next,
                _ => return Ok(response),
            }
            self.allowed.check(&url, "its registry redirects to")?;
        }
        Err(Unusable.because(format!("{} redirects more than {MAX_REDIRECTS} times", host_of(first))))
    }

    async fn send(&self, method: &Method, url: &Url, authorization: Option<&HeaderValue>) -> Result<Response, Failure> {
        let mut request = self.client.request(method.clone(), url.clone());
        if url.path().contains("/manifests/") {
            request = request.header(ACCEPT, MANIFEST_TYPES.join(", "));
        }
        if let Some(authorization) = authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        request.send().await.map_err(|error| unreachable(url, error))
    }
}

/// What a host is to an image. A host's token server shares the host's role.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    OwnRegistry,
    /// The image's registry redirects requests for manifests to this registry.
    OtherRegistry,
    /// Any other host at the end of a redirect, such as a CDN. Its refusal says nothing about the name or the login.
    Storage,
}

/// The repository in a URL of the form `/v2/REPOSITORY/FOLDER/VERSION`.
fn repository_in<'a>(url: &'a Url, folder: &str) -> Option<&'a str> {
    let (rest, _version) = url.path().strip_prefix("/v2/")?.rsplit_once('/')?;
    rest.strip_suffix(folder)?.strip_suffix('/')
}

enum Challenge {
    Basic,
    Bearer { token_url: Url },
}

impl Challenge {
    /// Prefers a token, if the host takes either.
    fn of(response: &Response, repository: &str) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|header| header.to_str().ok());
        let challenges =
            Vec::from_iter(headers.filter_map(|header| http_auth::parse_challenges(header).ok()).flatten());
        let with_scheme = |scheme| challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
        let Some(bearer) = with_scheme("Bearer") else { return with_scheme("Basic").map(|_| Self::Basic) };
        let parameter = |name: &str| {
            bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
        };
        let mut token_url = Url::parse(&parameter("realm")?).ok()?;
        token_url
            .query_pairs_mut()
            .append_pair("scope", &format!("repository:{repository}:pull"))
            .extend_pairs(parameter("service").map(|service| ("service", service)));
        Some(Self::Bearer { token_url })
    }
}

async fn require_success(access: &Access, response: Response, role: Role) -> Result<Response, Failure> {
    let status = response.status();
    if status == StatusCode::OK {
        return Ok(response);
    }
    let mut answer = format!("{} answers {status}", host_of(response.url()));
    if let Some(explanation) = explanation(response).await {
        answer += &format!(" ({explanation:.150})");
    }
    let registry = access.name.registry.as_str();
    Err(match status.as_u16() {
        _ if role == Role::Storage => Unavailable.because(answer),
        401 | 403 if role == Role::OtherRegistry => LoginRefused.because(format!(
            "{answer}; check the name, or name a private image by the registry to which {registry} redirects, since no \
             login follows a redirect"
        )),
        401 | 403 if access.login.is_some() => {
            LoginRefused.because(format!("{answer}; check the name, and the login in its imagePullSecret"))
        }
        401 | 403 => LoginRefused
            .because(format!("{answer}; check the name, or set an imagePullSecret with a login for {registry}")),
        404 => Missing.because(format!("{answer}; check the name and the tag")),
        408 | 429 | 500.. => Unavailable.because(answer),
        _ => Unusable.because(answer),
    })
}

/// `what` names the body in a failure.
pub async fn read_body(response: Response, limit: usize, what: &str) -> Result<Bytes, Failure> {
    let url = response.url().clone();
    let body = read_at_most(response, limit).await.map_err(|error| unreachable(&url, error))?;
    body.ok_or_else(|| Unusable.because(format!("{} sends {what} of over {} KiB", host_of(&url), limit >> 10)))
}

fn unreachable(url: &Url, error: reqwest::Error) -> Failure {
    Unavailable.because(format!("the image proxy cannot reach {}: {}", host_of(url), cause_of(error)))
}

fn host_of(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", url.host_str().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_could_change_the_url_is_refused() {
        let is_accepted = |repository: &str, version: &str| {
            let registry = "a.example:5000".parse().unwrap();
            Access::new(ImageName { registry, repository: repository.into(), version: version.into() }, None).is_ok()
        };
        assert!(is_accepted("team/x_y", "1.0-A") && is_accepted("x", &format!("sha256:{}", "0".repeat(64))));
        for (repository, version) in
            [("../x", "1"), ("x?y", "1"), ("X", "1"), ("", "1"), ("x", "../1"), ("x", ""), ("x", "sha256:00")]
        {
            assert!(!is_accepted(repository, version), "{repository} {version}");
        }
    }
}
