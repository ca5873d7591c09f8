//! `gpujob capacity`

use clap::Args;

use crate::shared::flags::{InstallationFlags, KubeFlags};
use crate::shared::output::OutputFlag;
use crate::view::text::{Canvas, duration, rows_left_out, table};
use gpujob_client::reports::gpu_agents;
use gpujob_core::inspect::capacity::{Agent, Capacity, Gpus, QuarantineSummary};

#[derive(Args)]
pub struct Flags {
    /// Count the jobs of every namespace, which is the default where that is allowed and -n is not given
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The agent attribute that names the model
    #[arg(long, default_value = "gpu_model", value_name = "NAME")]
    model_attribute: String,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    installation: InstallationFlags,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let installation = flags.installation.connect(kube).await?;
    let kubernetes = &installation.kubernetes;
    let operator = installation.operator().await?;
    // A user who may not read the history ConfigMap gets all figures but the quarantines.
    let history = installation.history().await.unwrap_or_default();
    let agents = gpu_agents(&operator.agents().await?, &history, &flags.model_attribute);
    let jobs = if flags.all_namespaces {
        kubernetes.jobs(None).await?
    } else if kube.namespace.is_some() {
        kubernetes.jobs(Some(&kubernetes.namespace)).await?
    } else {
        kubernetes.all_jobs_if_allowed().await?.jobs
    };
    let capacity = Capacity::new(agents, &jobs, gpujob_edges::clock::wall());
    flags.output.print(&capacity, || draw(&capacity, Canvas::of_stdout()))
}

const MAX_WAITING_ROWS: usize = 20;
const MAX_BAR_WIDTH: u64 = 16;

fn draw(capacity: &Capacity, canvas: Canvas) -> Vec<String> {
    let mut sections = Vec::new();
    if capacity.agents.is_empty() {
        sections.push(vec!["No agent has GPUs.".into()]);
    } else {
        sections.push(model_table(capacity, canvas));
        sections.push(agent_table(capacity, canvas));
    }
    if !capacity.namespaces.is_empty() {
        sections.push(namespace_table(capacity));
    }
    sections.push(waiting_table(capacity));
    let blank_line = String::new();
    sections.join(&blank_line)
}

fn model_table(capacity: &Capacity, canvas: Canvas) -> Vec<String> {
    let rows = capacity.models.iter().map(|(model, gpus)| {
        [model.clone(), gpus.total.to_string(), gpus.held.to_string(), gpus.free.to_string(), usage_bar(*gpus, canvas)]
    });
    table(["MODEL", "GPUS", "HELD", "FREE", ""], rows)
}

fn agent_table(capacity: &Capacity, canvas: Canvas) -> Vec<String> {
    let rows = capacity.agents.iter().map(|Agent { address, model, takes_work, quarantine, gpus, .. }| {
        let state = match describe_quarantine(quarantine) {
            _ if !takes_work => "takes no work".into(),
            Some(words) => words,
            None => usage_bar(*gpus, canvas),
        };
        [address.clone(), model.clone(), gpus.total.to_string(), gpus.held.to_string(), gpus.free.to_string(), state]
    });
    table(["AGENT", "MODEL", "GPUS", "HELD", "FREE", ""], rows)
}

fn describe_quarantine(quarantine: &QuarantineSummary) -> Option<String> {
    let until = quarantine.quarantined_until.as_ref()?.0.strftime("%H:%M UTC");
    let whom = quarantine.quarantined_for.as_ref().map(|names| format!(" for {}", names.join(", ")));
    Some(format!("quarantined until {until}{}: {}", whom.unwrap_or_default(), quarantine.quarantine_cause.as_ref()?))
}

fn namespace_table(capacity: &Capacity) -> Vec<String> {
    let rows = capacity.namespaces.iter().map(|(name, usage)| {
        [
            name.clone(),
            usage.held.to_string(),
            usage.running_jobs.to_string(),
            usage.wanted.to_string(),
            usage.waiting_jobs.to_string(),
        ]
    });
    table(["NAMESPACE", "GPUS HELD", "JOBS RUNNING", "GPUS WANTED", "JOBS WAITING"], rows)
}

fn waiting_table(capacity: &Capacity) -> Vec<String> {
    if capacity.waiting.is_empty() {
        return vec!["Nothing waits.".into()];
    }
    let rows = capacity.waiting.iter().take(MAX_WAITING_ROWS).map(|waiting| {
        [
            format!("{}/{}", waiting.namespace, waiting.job),
            waiting.step.clone(),
            waiting.gpus.to_string(),
            duration(waiting.seconds),
            waiting.reason.clone(),
        ]
    });
    let mut lines = table(["WAITING", "STEP", "GPUS", "FOR", "REASON"], rows);
    lines.extend(rows_left_out(capacity.waiting.len(), MAX_WAITING_ROWS));
    lines
}

/// Rounds up, so that even one held GPU shows.
fn usage_bar(gpus: Gpus, canvas: Canvas) -> String {
    let width = gpus.total.min(MAX_BAR_WIDTH);
    let filled = (gpus.held * width).div_ceil(gpus.total.max(1)).min(width);
    canvas.glyph("█", "#").repeat(filled as usize) + &canvas.glyph("·", ".").repeat((width - filled) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::history::History;
    use gpujob_core::model::time::Moment;
    use serde_json::json;

    #[test]
    fn a_quarantine_is_shown_with_its_cause_and_with_whom_it_binds() {
        let of_gpus = |agent: &str, namespace: &str, is_for_all: bool, until: i64| json!({"agentId": agent, "namespace": namespace, "isForAll": is_for_all, "until": until, "cause": "lost"});
        let gpu_quarantines = [
            of_gpus("some", "a", false, 120),
            of_gpus("some", "b", false, 180),
            of_gpus("all", "a", true, 120),
            of_gpus("all", "b", false, 180),
            of_gpus("over", "a", true, 60),
        ];
        let history = json!({"quarantines": {"failing": {"until": 120}}, "gpuQuarantines": gpu_quarantines});
        let history: History = serde_json::from_value(history).unwrap();
        for (agent, expected) in [
            ("some", Some("quarantined until 00:03 UTC for a, b: lost")),
            ("all", Some("quarantined until 00:02 UTC: lost")),
            ("failing", Some("quarantined until 00:02 UTC: it failed work that succeeds elsewhere")),
            ("over", None),
        ] {
            let quarantine = QuarantineSummary::new(&agent.into(), &history, Moment(60_000));
            assert_eq!(describe_quarantine(&quarantine).as_deref(), expected);
        }
    }
}
