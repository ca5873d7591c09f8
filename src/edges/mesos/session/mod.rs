//! One subscription to the leading master.

mod master;
mod sender;

use std::time::Duration;

use prost::Message;
use reqwest::{Response, StatusCode, Url};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

pub use self::master::Master;
use self::master::{CALL_TIMEOUT, STREAM_ID};
use super::http::{Credentials, Http, HttpError, MAX_MESSAGE_BYTES};
pub use super::protocol::delivery::{Delivery, ExecutorLocation};
use super::protocol::{calls, events, wire};
use super::urls;
use gpujob_contract::recordio::{Decoder, FramingError};
use gpujob_core::engine_io::{Call, Input};

const REMOVED: &str = "Framework has been removed";

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error(transparent)]
    Framing(#[from] FramingError),
    /// The only error that invalidates the framework id.
    #[error("Mesos has removed the framework")]
    Removed,
    #[error("Mesos says: {0}")]
    Refused(String),
    #[error("it redirects to another scheme, or in a circle")]
    Redirect,
    #[error("it has gone silent")]
    Silent,
    #[error("it closed the connection")]
    Closed,
}

pub struct Identity {
    pub name: String,
    pub roles: Vec<String>,
    /// Defaults to the user name of the credentials.
    pub principal: Option<String>,
}

pub struct Session {
    pub master: Master,
    events: EventStream,
}

impl Session {
    /// Subscribes at `endpoint`, or at the leader that it redirects to.
    pub async fn open(
        http: &Http,
        endpoint: Url,
        identity: &Identity,
        framework_id: Option<&str>,
    ) -> Result<Self, SessionError> {
        let principal = identity.principal.clone().or(http.credentials.username()?);
        let call = calls::subscribe(&identity.name, &identity.roles, framework_id, principal.as_deref());
        let (endpoint, response) = post_to_leader(http, endpoint, &call).await?;

        let stream_id = response.headers().get(STREAM_ID).cloned().ok_or(HttpError::Malformed)?;
        let mut events = EventStream { response, decoder: Decoder::new(MAX_MESSAGE_BYTES) };
        let subscribed = events.next(CALL_TIMEOUT).await?.subscribed.ok_or(HttpError::Malformed)?;

        let framework_id = subscribed.framework_id.value;
        let mut master = Master { http: http.clone(), endpoint, framework_id, stream_id, principal };
        if master.principal.is_none() && matches!(http.credentials, Credentials::Authorization(_)) {
            master.principal = master.assigned_principal().await?;
        }
        Ok(Self { master, events })
    }

    /// Delivers events and sends `calls` until the stream ends, or is idle for `silence`.
    ///
    /// The session also ends at the first failed call. That call might still reach Mesos late, and only a new
    /// subscription makes Mesos refuse it.
    pub async fn run(
        mut self,
        calls: UnboundedReceiver<Call>,
        delivery: &Delivery,
        silence: Duration,
        deliver: impl Fn(Input),
    ) -> SessionError {
        tokio::select! {
            error = self.events.deliver_all(silence, deliver) => error,
            sent = sender::send_all(calls, |call| self.master.send(call, delivery)) => match sent {
                Ok(()) => SessionError::Closed,
                Err(error) => error.into(),
            },
        }
    }
}

/// Follows redirects, and returns the endpoint that took the call, with its response.
async fn post_to_leader(http: &Http, mut endpoint: Url, call: &wire::Call) -> Result<(Url, Response), SessionError> {
    for _ in 0..urls::MAX_REDIRECTS {
        // Time only the wait for the headers. reqwest's own timeout would also cut off the stream of events.
        let sent = timeout(CALL_TIMEOUT, http.post(endpoint.clone(), call)?.send()).await;
        let response = sent.map_err(|_| SessionError::Silent)?.map_err(HttpError::from)?;
        if response.status() != StatusCode::TEMPORARY_REDIRECT {
            return Ok((endpoint, http.check_status(response).await?));
        }
        endpoint = urls::redirect_target(&endpoint, &response).ok_or(SessionError::Redirect)?;
    }
    Err(SessionError::Redirect)
}

/// The body of the response to a subscription.
struct EventStream {
    response: Response,
    decoder: Decoder,
}

impl EventStream {
    async fn deliver_all(&mut self, silence: Duration, deliver: impl Fn(Input)) -> SessionError {
        loop {
            let event = match self.next(silence).await {
                Ok(event) => event,
                Err(error) => return error,
            };
            if let Some(input) = events::decode(event) {
                deliver(input);
            }
        }
    }

    async fn next(&mut self, silence: Duration) -> Result<wire::Event, SessionError> {
        loop {
            if let Some(record) = self.decoder.pop()? {
                let event = wire::Event::decode(record).map_err(|_| HttpError::Malformed)?;
                return match &event.error {
                    Some(error) => Err(refusal(&error.message)),
                    None => Ok(event),
                };
            }
            let read = timeout(silence, self.response.chunk()).await.map_err(|_| SessionError::Silent)?;
            let chunk = read.map_err(HttpError::from)?.ok_or(SessionError::Closed)?;
            self.decoder.push(&chunk);
        }
    }
}

fn refusal(message: &[u8]) -> SessionError {
    let message = String::from_utf8_lossy(message);
    if message == REMOVED { SessionError::Removed } else { SessionError::Refused(message.into()) }
}
