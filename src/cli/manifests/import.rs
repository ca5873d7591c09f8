//! `gpujob import`

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use clap::{Args, ValueEnum};
use serde_json::json;

use crate::shared::flags::parse_size;
use crate::shared::output::{Format, note};
use gpujob_client::submit::input::Input;
use gpujob_core::api::quantity::Size;
use gpujob_import::{Folder, Imported, Options, Submission, System, manifest};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Source {
    /// Slurm: a script for sbatch
    Slurm,
    /// Apache Aurora: what `aurora job inspect --write-json` prints
    Aurora,
    /// Metronome: a v1 job, with its schedules embedded
    Metronome,
    /// Marathon: an app, or a group of them
    Marathon,
}

#[derive(Args)]
pub struct Flags {
    /// The system that the job was written for
    system: Source,

    /// A script, or a JSON file with one job or a list of them, or - for standard input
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

    #[command(flatten)]
    slurm: Option<SlurmFlags>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "For Slurm")]
struct SlurmFlags {
    /// Options that you would give to sbatch, as in --sbatch='--time=60 -a 0-3'. They win over the script's (repeatable)
    #[arg(long, allow_hyphen_values = true, value_name = "OPTIONS")]
    sbatch: Vec<String>,

    /// Work in a new folder within this one, which every agent mounts
    #[arg(long, value_name = "FOLDER")]
    shared_path: Option<String>,

    /// Work in a volume of this size, on one agent [default: 10Gi]
    #[arg(long, value_parser = parse_size, conflicts_with = "shared_path", value_name = "SIZE")]
    workspace_size: Option<Size>,

    /// The script's arguments
    #[arg(last = true, value_name = "ARGUMENT")]
    arguments: Vec<String>,
}

pub fn run(Flags { system: source, file, parallel, service, output, slurm }: Flags) -> anyhow::Result<()> {
    ensure!(!parallel || source == Source::Aurora, "--parallel is for aurora, whose tasks have several processes");
    ensure!(
        !service || matches!(source, Source::Marathon | Source::Aurora),
        "--service is for marathon and aurora, which have services"
    );
    ensure!(
        slurm.is_none() || source == Source::Slurm,
        "--sbatch, --shared-path, --workspace-size and arguments after -- are for slurm"
    );
    let Input { name, bytes } = Input::read(&file)?;
    let text = manifest::text(&bytes).map_err(|problem| anyhow!("{name}:{}: {}", problem.line, problem.message))?;
    let from_json = |system| {
        let input = serde_json::from_str(&text).with_context(|| format!("{name} is not JSON"))?;
        gpujob_import::convert(system, Options { parallel, service }, input).map_err(|error| anyhow!(error))
    };
    let Imported { manifests, notes } = match source {
        Source::Aurora => from_json(System::Aurora)?,
        Source::Metronome => from_json(System::Metronome)?,
        Source::Marathon => from_json(System::Marathon)?,
        Source::Slurm => {
            let submission = slurm.unwrap_or_default().into_submission(text, &file);
            gpujob_import::convert_script(&submission).map_err(|error| anyhow!("{name}: {error}"))?
        }
    };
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

impl SlurmFlags {
    fn into_submission(self, script: String, file: &Path) -> Submission {
        let folder = match (self.shared_path, self.workspace_size) {
            (Some(path), _) => Folder::Shared(path),
            (None, Some(size)) => Folder::Volume(size),
            (None, None) => Folder::Unset,
        };
        let file_name = file.file_name().filter(|name| *name != "-").map(|name| name.to_string_lossy().into());
        Submission { script, file_name, options: self.sbatch, arguments: self.arguments, folder }
    }
}
