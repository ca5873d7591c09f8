//! Asks the image proxy which digest an image has.

use std::path::Path;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, StatusCode};

use super::transport::{self, cause_of, explanation};
use gpujob_core::model::image::{ImageName, ImageProxy, Resolution, is_digest};

/// Takes the parameters `registry`, `repository` and `version`, and answers with `Docker-Content-Digest`.
pub const RESOLVE_PATH: &str = "/resolve";
/// Longer than the proxy's own limit, so that the proxy can say which registry is slow.
const TIMEOUT: Duration = Duration::from_secs(55);

pub struct Resolver {
    client: Client,
    proxy: ImageProxy,
}

impl Resolver {
    pub fn new(proxy: ImageProxy, ca_file: Option<&Path>) -> Result<Self, String> {
        Ok(Self { client: transport::client(ca_file)?, proxy })
    }

    /// The error says why there is no answer for now.
    pub async fn resolve(&self, image: &str, docker_config: Option<&[u8]>) -> Result<Resolution, String> {
        let name = match ImageName::parse(image, &self.proxy.default_registry) {
            Ok(name) => name,
            Err(problem) => return Ok(Resolution::Refused(problem)),
        };
        let address = self.proxy.address.as_str();
        let url = format!("{}://{address}{RESOLVE_PATH}", self.proxy.address.scheme_in_mesos());
        let query =
            [("registry", name.registry.as_str()), ("repository", &name.repository), ("version", &name.version)];
        let mut request = self.client.get(url).query(&query).timeout(TIMEOUT);
        match authorization(&name, docker_config) {
            Ok(Some(header)) => request = request.header(AUTHORIZATION, header),
            Ok(None) => {}
            Err(problem) => return Ok(Resolution::Refused(problem.into())),
        }
        let response = request.send().await;
        let response =
            response.map_err(|error| format!("the --image-proxy {address} cannot be reached: {}", cause_of(error)))?;
        let status = response.status();
        let digest = response.headers().get("Docker-Content-Digest").and_then(|digest| digest.to_str().ok());
        if let Some(digest) = digest.filter(|digest| status == StatusCode::OK && is_digest(digest)) {
            return Ok(Resolution::Digest(digest.into()));
        }
        match explanation(response).await {
            Some(why) if status.is_client_error() => Ok(Resolution::Refused(why)),
            Some(why) => Err(why),
            None => Err(format!(
                "the --image-proxy {address} answers {status}; it must lead to the server's --registry-address"
            )),
        }
    }
}

fn authorization(name: &ImageName, docker_config: Option<&[u8]>) -> Result<Option<HeaderValue>, &'static str> {
    let Some(docker_config) = docker_config else { return Ok(None) };
    let Some(login) = name.login_in(docker_config)? else { return Ok(None) };
    let header = HeaderValue::try_from(format!("Basic {login}"));
    let mut header = header.map_err(|_| "its imagePullSecret has an auth that is not base64")?;
    header.set_sensitive(true);
    Ok(Some(header))
}
