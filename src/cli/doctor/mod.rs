//! `gpujob doctor`

mod agent_flags;
mod agents;
mod executor;
mod finding;
mod infiniband;
mod kubernetes;
mod master;

use clap::Args;

use self::finding::{Finding, Level};
use super::shared::flags::{InstallationFlags, KubeFlags};
use super::shared::output::{OutputFlag, Verdict};
use super::view::text::Canvas;
use gpujob_client::connect::Installation;
use gpujob_core::inspect::text::counted;
use gpujob_edges::kubernetes::identity::StoredIdentity;
use gpujob_edges::mesos::session::ExecutorLocation;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    installation: InstallationFlags,
}

pub async fn run(Flags { output, installation }: Flags, kube: &KubeFlags) -> anyhow::Result<Verdict> {
    let installation = installation.connect(kube).await?;
    let cluster = &installation.kubernetes;
    let mut findings = vec![kubernetes::check_crds(cluster).await?];
    findings.push(kubernetes::check_leader(&installation).await);
    findings.push(kubernetes::check_server(cluster).await);
    findings.extend(check_mesos(&installation).await?);
    findings.extend(executor::check_attempts(cluster).await);
    output.print(&findings, || lines(&findings, Canvas::of_stdout()))?;
    Ok(Verdict::passed_if(count(&findings, Level::Error) == 0))
}

async fn check_mesos(installation: &Installation) -> anyhow::Result<Vec<Finding>> {
    let operator = match installation.operator().await {
        Ok(operator) => operator,
        Err(error) => return Ok(vec![master::connection_failure(&error)]),
    };
    let mesos = &installation.mesos;
    let identity = installation.stored_identity().await;
    let framework_id = identity.as_ref().and_then(StoredIdentity::framework_id);
    let mut findings = vec![Finding::ok("master", format!("{} leads", operator.url.authority()))];
    findings.extend(master::check_authentication(&operator, &mesos.master_http()?).await);
    let framework = master::check_framework(&operator, &mesos.framework_name, framework_id.as_deref()).await;
    findings.push(framework.finding);
    let agents = match operator.agents().await {
        Ok(agents) => agents,
        Err(error) => {
            findings.push(agents::listing_failure(&error));
            return Ok(findings);
        }
    };
    let http = mesos.agent_http()?;
    let location = identity.as_ref().and_then(StoredIdentity::executor).map(ExecutorLocation::from_stored);
    let controller = agents::ControllerFacts {
        roles: &framework.roles,
        serves_executor: matches!(location, Some(ExecutorLocation::Fetched { .. })),
    };
    findings.extend(agents::check(&agents, operator.url.scheme(), &http, &controller).await);
    findings.extend(executor::check_location(location.as_ref(), &agents, &http).await);
    if let Some(installation_id) = identity.as_ref().and_then(StoredIdentity::installation) {
        findings.extend(agents::check_volumes(&installation.kubernetes, &agents, &installation_id).await);
    }
    Ok(findings)
}

fn lines(findings: &[Finding], canvas: Canvas) -> Vec<String> {
    let mut lines: Vec<String> = findings.iter().flat_map(|finding| finding.lines(canvas)).collect();
    let errors = counted(count(findings, Level::Error), "error");
    let warnings = counted(count(findings, Level::Warning), "warning");
    lines.push(format!("{errors}, {warnings}"));
    lines
}

fn count(findings: &[Finding], level: Level) -> usize {
    findings.iter().filter(|finding| finding.level == level).count()
}
