//! Keeps a subscription to Mesos open, and the framework id stored.

use std::time::Duration;

use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep};

use super::context::Controller;
use super::inbox::{Inbox, Message, Subscription};
use gpujob_core::engine_io::{Input, Lineage};
use gpujob_core::model::time::backoff;
use gpujob_edges::kubernetes::ClusterError;
use gpujob_edges::kubernetes::identity::StoredIdentity;
use gpujob_edges::mesos::session::{Delivery, ExecutorLocation, Session, SessionError};
use gpujob_edges::mesos::urls::address_of;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const MAX_PAUSE: Duration = Duration::from_secs(4);

/// Subscribes again whenever a session ends or cannot be opened. Never returns.
pub async fn run(controller: &Controller, lineage: Lineage, inbox: &Inbox) {
    let mut connector = Connector { controller, lineage, removed_framework_id: None };
    let mut failures = 0;
    let mut last_logged = String::new();
    loop {
        let why = match connector.connect().await {
            Ok(connection) => {
                let opened = Instant::now();
                let why = connection.serve(controller, inbox).await;
                // A session that ends at once counts as one more failure, so that the pauses keep growing.
                if opened.elapsed() > MAX_PAUSE {
                    failures = 0;
                }
                last_logged.clear();
                why
            }
            Err(why) => why,
        };
        if why != last_logged {
            tracing::warn!("not connected to Mesos: {why}");
            last_logged.clone_from(&why);
        }
        inbox.deliver(Input::Disconnected { why });
        sleep(pause_with_jitter(failures)).await;
        controller.master_http.throttle.wait().await;
        failures = failures.saturating_add(1);
    }
}

fn pause_with_jitter(failures: u32) -> Duration {
    let jitter = 0.5 + fastrand::f64() / 2.0;
    backoff(FIRST_PAUSE, failures, MAX_PAUSE).mul_f64(jitter)
}

/// An open session whose framework id has been stored.
struct Connection {
    session: Session,
    installation: String,
    executor: ExecutorLocation,
}

impl Connection {
    /// Connects the engine to the session, and returns why the session ended.
    async fn serve(self, controller: &Controller, inbox: &Inbox) -> String {
        let master = self.session.master.clone();
        let address = master.endpoint.authority().to_owned();
        let framework_id = master.framework_id.clone();
        tracing::info!(master = address, framework_id, executor = self.executor.as_str(), "subscribed to Mesos");
        let (calls, queued_calls) = unbounded_channel();
        inbox.send(Message::Subscribed(Box::new(Subscription { master, calls })));
        inbox.deliver(Input::Connected { framework_id, installation: self.installation });
        let delivery = Delivery { executor: self.executor, store_authorities: controller.store_authorities.clone() };
        let session = self.session.run(queued_calls, &delivery, controller.silence, |input| inbox.deliver(input));
        tokio::select! {
            error = session => format!("{address}: {error}"),
            () = controller.executor.moves_from(&delivery.executor, &controller.masters) => {
                "the executor's address has changed, so the controller subscribes again".into()
            }
        }
    }
}

struct Connector<'a> {
    controller: &'a Controller,
    lineage: Lineage,
    /// The framework id that Mesos has reported as removed. No other error makes the controller give up an id.
    removed_framework_id: Option<String>,
}

impl Connector<'_> {
    /// Tries the masters in order. The framework id is stored before this returns, so nothing is launched under an
    /// unstored id.
    async fn connect(&mut self) -> Result<Connection, String> {
        let Controller { client, namespace, identity, masters, master_http, .. } = self.controller;
        let loaded = StoredIdentity::load(client.clone(), namespace, &identity.name).await;
        let stored = loaded.map_err(|error| self.describe_storage_error(error))?;
        let framework_id = self.framework_id_to_use(&stored);
        let executor = self.controller.executor.locate(masters).await?;
        let mut problems = Vec::new();
        for endpoint in masters.candidates().await? {
            let address = endpoint.authority().to_owned();
            match Session::open(master_http, endpoint, identity, framework_id.as_deref()).await {
                Ok(session) => return self.store_identity(session, stored, executor).await,
                Err(error @ SessionError::Removed) => {
                    self.removed_framework_id = framework_id;
                    self.lineage.framework_id = None;
                    return Err(format!("{address}: {error}; registering afresh"));
                }
                Err(error) => problems.push(format!("{address}: {error}")),
            }
        }
        Err(problems.join("; "))
    }

    /// Prefers the id in the ConfigMap to the id in the jobs' status. Returns `None` if a new framework must be
    /// registered.
    fn framework_id_to_use(&self, stored: &StoredIdentity) -> Option<String> {
        let is_usable = |id: &String| Some(id) != self.removed_framework_id.as_ref();
        let from_lineage = self.lineage.framework_id.clone().filter(is_usable);
        stored.framework_id().filter(is_usable).or(from_lineage)
    }

    async fn store_identity(
        &mut self,
        session: Session,
        stored: StoredIdentity,
        executor: ExecutorLocation,
    ) -> Result<Connection, String> {
        let master = &session.master;
        // Remember the id before storing it, so that a failed write does not lead to registering another framework.
        self.lineage.framework_id = Some(master.framework_id.clone());
        let known_installation = self.lineage.installation.clone();
        let address = address_of(&master.endpoint);
        let written = stored.store(&master.framework_id, address, executor.as_str(), known_installation).await;
        let installation = written.map_err(|error| self.describe_storage_error(error))?;
        self.lineage.installation = Some(installation.clone());
        Ok(Connection { session, installation, executor })
    }

    fn describe_storage_error(&self, error: ClusterError) -> String {
        let Controller { namespace, identity, .. } = self.controller;
        format!("the framework id in ConfigMap {namespace}/{}-framework is out of reach: {error}", identity.name)
    }
}
