//! `gpujob import`

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use serde_json::json;

use super::shared::input::Input;
use super::shared::output::{Format, note};
use crate::import::{self, Imported, Options, System};
use crate::manifest;

#[derive(Args)]
pub struct Flags {
    /// The system that the job was written for
    system: System,
    /// A JSON file with one job or a list of them, or - for standard input
    file: PathBuf,
    /// For Aurora: processes that ran side by side become steps that do, and not steps in turn
    #[arg(long)]
    parallel: bool,
    /// Marathon's apps and Aurora's services become GpuServices, and ports and health checks carry over
    #[arg(long)]
    service: bool,
    /// The format of the manifests
    #[arg(short, long, default_value = "yaml", value_name = "FORMAT")]
    output: Format,
}

pub fn run(Flags { system, file, parallel, service, output }: Flags) -> anyhow::Result<()> {
    ensure!(
        !parallel || matches!(system, System::Aurora),
        "--parallel is for aurora, whose tasks have several processes"
    );
    ensure!(
        !service || !matches!(system, System::Metronome),
        "--service is for marathon and aurora, which have services"
    );
    let Input { name, bytes } = Input::read(&file)?;
    let text = manifest::text(&bytes).map_err(|problem| anyhow!("{name}:{}: {}", problem.line, problem.message))?;
    let input = serde_json::from_str(&text).with_context(|| format!("{name} is not JSON"))?;
    let Imported { manifests, notes } =
        import::convert(system, Options { parallel, service }, input).map_err(|error| anyhow!(error))?;
    for text in notes {
        note(format!("warning: {text}"));
    }
    // JSON has no separator between documents, so several manifests go into one List.
    if matches!(output, Format::Json) && manifests.len() > 1 {
        return output.print(&json!({"apiVersion": "v1", "kind": "List", "items": manifests}));
    }
    for manifest in &manifests {
        output.print(manifest)?;
    }
    Ok(())
}
