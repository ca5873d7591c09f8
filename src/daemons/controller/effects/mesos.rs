//! Carries out the effects that query masters and agents. Scheduler calls go through the session instead.

use futures::{StreamExt, stream};

use super::limiter::{Lane, RequestLimiter};
use crate::controller::context::Controller;
use gpujob_core::engine_io::{Input, OutputsFound};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::references::{ReferenceNames, References};
use gpujob_core::model::task::SandboxAddress;
use gpujob_edges::kubernetes::reads;
use gpujob_edges::mesos::sandbox::{Sandbox, activity, outputs, tails};
use gpujob_edges::mesos::session::Master;

const SANDBOXES_READ_AT_ONCE: usize = 16;

async fn read_secrets(
    controller: &Controller,
    limiter: &RequestLimiter,
    namespace: &str,
    names: ReferenceNames,
) -> Result<References, String> {
    let request = reads::references(&controller.client, namespace, names);
    limiter.run(Lane::Status, namespace.into(), request).await.map_err(|error| error.to_string())
}

/// Also reads the Secrets that the engine must mask in the log.
pub async fn read_log(
    controller: &Controller,
    limiter: &RequestLimiter,
    job: JobRef,
    scheme: String,
    sandbox: SandboxAddress,
    secrets: ReferenceNames,
) -> Option<Input> {
    let read_tails = async { tails::read(&Sandbox::new(&controller.agent_http, &scheme, &sandbox)?).await };
    let (logs, secrets) = tokio::join!(read_tails, read_secrets(controller, limiter, &job.namespace, secrets));
    Some(Input::LogRead {
        uid: job.uid,
        task_id: sandbox.task_id,
        logs: logs.map_err(|error| error.to_string()),
        secrets,
    })
}

/// Also reads the Secrets, so that the engine can check that no output contains one.
pub async fn read_outputs(
    controller: &Controller,
    limiter: &RequestLimiter,
    job: JobRef,
    address: SandboxAddress,
    names: Vec<String>,
    secrets: ReferenceNames,
) -> Option<Input> {
    let read_files = async {
        let sandbox = Sandbox::new(&controller.agent_http, controller.masters.scheme(), &address)?;
        outputs::read(&sandbox, &names).await.map(Hidden)
    };
    let (files, secrets) = tokio::join!(read_files, read_secrets(controller, limiter, &job.namespace, secrets));
    let found = OutputsFound {
        files: files.map_err(|error| format!("the sandbox at {} cannot be read: {error}", address.agent_address)),
        secrets,
        task_id: address.task_id,
    };
    Some(Input::OutputsRead { uid: job.uid, found })
}

pub async fn read_activity(controller: &Controller, uid: JobUid, sandboxes: Vec<SandboxAddress>) -> Option<Input> {
    let read = async |address: SandboxAddress| {
        let sandbox = Sandbox::new(&controller.agent_http, controller.masters.scheme(), &address).ok()?;
        Some((address.task_id, activity::read(&sandbox).await.ok()?))
    };
    let answers: Vec<_> = stream::iter(sandboxes).map(read).buffer_unordered(SANDBOXES_READ_AT_ONCE).collect().await;
    Some(Input::ActivityRead { uid, found: answers.into_iter().flatten().collect() })
}

pub async fn list_agents(master: Master, roles: &[String]) -> Option<Input> {
    let agents = master.agents(roles).await;
    if let Err(error) = &agents {
        tracing::debug!(%error, "cannot list agents");
    }
    Some(Input::AgentsListed(agents.ok()))
}

pub async fn list_tasks(master: Master) -> Option<Input> {
    let namespaces = master.namespaces_of_jobs().await.map_err(|error| error.to_string());
    Some(Input::TasksListed { namespaces })
}
