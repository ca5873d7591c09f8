//! Asks the image proxy which digest an image has.

use std::path::Path;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, RequestBuilder, StatusCode};

use super::transport::{self, cause_of, explanation};
use gpujob_core::model::image::{ImageName, ImageProxy, Resolution, is_digest};

/// Takes the parameters `registry`, `repository` and `version`, and answers with `Docker-Content-Digest`.
pub const RESOLVE_PATH: &str = "/resolve";
/// Takes the same parameters, and refuses an image of which a layer has lately failed. It asks no registry.
pub const FAULT_PATH: &str = "/fault";
/// Only the replica that saw a layer fail knows why, and each connection leads to any replica. Of two replicas, this
/// many questions miss one about once in 500 times.
const QUESTIONS_FOR_FAULT: usize = 8;
const FAULT_TIMEOUT: Duration = Duration::from_secs(2);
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
        let login = match authorization(&name, docker_config) {
            Ok(login) => login,
            Err(problem) => return Ok(Resolution::Refused(problem.into())),
        };
        let response = self.question(RESOLVE_PATH, &name, login.as_ref()).timeout(TIMEOUT).send().await;
        let response =
            response.map_err(|error| format!("the --image-proxy {address} cannot be reached: {}", cause_of(error)))?;
        let status = response.status();
        if status == StatusCode::OK
            && let Some(digest) = transport::stated_digest(&response)
        {
            // After a failed pull, the controller asks by digest.
            if is_digest(&name.version)
                && let Some(why) = self.find_fault(&name, login.as_ref()).await
            {
                return Ok(Resolution::Refused(why));
            }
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

    async fn find_fault(&self, name: &ImageName, login: Option<&HeaderValue>) -> Option<String> {
        for _ in 0..QUESTIONS_FOR_FAULT {
            let response = self.question(FAULT_PATH, name, login).timeout(FAULT_TIMEOUT).send().await.ok()?;
            if response.status().is_client_error() {
                return explanation(response).await;
            }
        }
        None
    }

    fn question(&self, path: &str, name: &ImageName, login: Option<&HeaderValue>) -> RequestBuilder {
        let address = &self.proxy.address;
        let url = format!("{}://{}{path}", address.scheme_in_mesos(), address.as_str());
        let query =
            [("registry", name.registry.as_str()), ("repository", &name.repository), ("version", &name.version)];
        let request = self.client.get(url).query(&query);
        match login {
            Some(login) => request.header(AUTHORIZATION, login),
            None => request,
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
