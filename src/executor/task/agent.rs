//! The executor's connection to its agent.

use std::env;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use s2n_tls::callbacks::VerifyHostNameCallback;
use s2n_tls::config::Config;
use s2n_tls::enums::ClientAuthType;
use serde_json::{Value, json};

use crate::http::{send, tls_settings};
use gpujob_contract::recordio::Decoder;

/// Whoever has this token can start commands as root in the container.
pub const TOKEN_VARIABLE: &str = "MESOS_EXECUTOR_AUTHENTICATION_TOKEN";
const JSON: &str = "application/json";
/// A launch has up to 1 MiB of the job's text, which grows when it is escaped and encoded.
const MAX_EVENT_BYTES: usize = 32 << 20;

pub struct Agent {
    pub task_id: String,
    pub token: Option<String>,
    /// A step is stopped when its agent has been away for this long.
    pub recovery_timeout: Duration,
    framework_id: String,
    url: String,
    tls: Option<Config>,
}

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    text: String,
}

impl Refusal {
    /// The agent has recovered, and has no such executor.
    pub fn is_final(&self) -> bool {
        self.status == StatusCode::BAD_REQUEST
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "it answers {}: {}", self.status, self.text)
    }
}

impl std::error::Error for Refusal {}

pub struct Events {
    body: Incoming,
    decoder: Decoder,
}

impl Agent {
    pub fn from_environment() -> Result<Self> {
        let setting = |name| env::var(name).with_context(|| format!("this program is for Mesos to start; {name}"));
        let recovery_timeout = env::var("MESOS_RECOVERY_TIMEOUT").ok().and_then(|text| parse_duration(&text));
        Ok(Self {
            task_id: setting("MESOS_EXECUTOR_ID")?,
            token: env::var(TOKEN_VARIABLE).ok(),
            recovery_timeout: recovery_timeout.unwrap_or_default(),
            framework_id: setting("MESOS_FRAMEWORK_ID")?,
            url: format!("http://{}/api/v1/executor", setting("MESOS_AGENT_ENDPOINT")?),
            tls: if is_set("LIBPROCESS_SSL_ENABLED") { Some(tls().context("TLS cannot be set up")?) } else { None },
        })
    }

    /// `kind` is the name of the call's field, such as `update`.
    pub async fn call(&self, kind: &str, content: Value) -> Result<Incoming> {
        let call = json!({
            "type": kind.to_uppercase(),
            "framework_id": {"value": self.framework_id},
            "executor_id": {"value": self.task_id},
            kind: content,
        });
        let mut request = Request::post(&self.url).header(CONTENT_TYPE, JSON).header(ACCEPT, JSON);
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let response = send(request.body(call.to_string().into())?, self.tls.as_ref()).await?;
        let status = response.status();
        if !status.is_success() {
            let text = response.into_body().collect().await?.to_bytes();
            bail!(Refusal { status, text: String::from_utf8_lossy(&text).into() });
        }
        Ok(response.into_body())
    }

    pub async fn subscribe(&self, content: Value) -> Result<Events> {
        Ok(Events { body: self.call("subscribe", content).await?, decoder: Decoder::new(MAX_EVENT_BYTES) })
    }
}

impl Events {
    /// Gives `None` when the connection has ended. No event is lost if the future is dropped.
    pub async fn next(&mut self) -> Option<Value> {
        loop {
            if let Some(record) = self.decoder.pop().ok()? {
                return serde_json::from_str(&String::from_utf8_lossy(&record)).ok();
            }
            self.decoder.push(self.body.frame().await?.ok()?.data_ref()?);
        }
    }
}

fn is_set(name: &str) -> bool {
    env::var(name).is_ok_and(|value| value == "true" || value == "1")
}

/// Mesos gives the executor only the agent's IP address, whereas a certificate names a host.
struct AnyName;

impl VerifyHostNameCallback for AnyName {
    fn verify_host_name(&self, _: &str) -> bool {
        true
    }
}

/// Takes the settings that Mesos's own executor takes. A file counts only if the task's user can read it, from within
/// the image if there is one.
fn tls() -> Result<Config> {
    let file = |name| fs::read(env::var_os(name)?).ok();
    let mut settings = tls_settings()?;
    if let (Some(certificate), Some(key)) = (file("LIBPROCESS_SSL_CERT_FILE"), file("LIBPROCESS_SSL_KEY_FILE")) {
        settings.set_client_auth_type(ClientAuthType::Optional)?.load_pem(&certificate, &key)?;
    }
    let verifies = is_set("LIBPROCESS_SSL_VERIFY_SERVER_CERT") || is_set("LIBPROCESS_SSL_VERIFY_CERT");
    let authorities = file("LIBPROCESS_SSL_CA_FILE");
    if verifies && authorities.is_none() {
        eprintln!(
            "gpujob: the agent's certificate is not verified, since this task cannot read LIBPROCESS_SSL_CA_FILE"
        );
    }
    match authorities {
        Some(authorities) if verifies => settings.trust_pem(&authorities)?.set_verify_host_callback(AnyName)?,
        // SAFETY: This has no effect on memory. It is Mesos's default, and the connection does not leave the machine.
        #[expect(unsafe_code)]
        _ => unsafe { settings.disable_x509_verification()? },
    };
    Ok(settings.build()?)
}

/// Mesos writes a duration as a number and a unit, such as `15mins`.
fn parse_duration(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let seconds = match unit {
        "ns" => 1e-9,
        "us" => 1e-6,
        "ms" => 1e-3,
        "secs" => 1.0,
        "mins" => 60.0,
        "hrs" => 3600.0,
        "days" => 86_400.0,
        "weeks" => 604_800.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number.parse::<f64>().ok()? * seconds).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mesoss_durations_are_read() {
        let seconds = |text| parse_duration(text).map(|duration| duration.as_secs());
        assert_eq!(
            ["15mins", "1.5hrs", "2secs", "5", "-1secs"].map(seconds),
            [Some(900), Some(5400), Some(2), None, None]
        );
    }
}
