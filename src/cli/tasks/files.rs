//! `gpujob ls` and `gpujob cp`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};
use indicatif::BinaryBytes;
use jiff::Timestamp;

use crate::shared::flags::{GatewayFlags, KubeFlags, parse_dns_label, parse_job_name};
use crate::shared::output::{OutputFlag, note};
use crate::shared::signals::stop_signal;
use crate::view::text::table;
use gpujob_client::files::{Found, Pick, Source, copy, list};
use gpujob_core::inspect::files::{Entry, Kind, normalise};
use gpujob_core::inspect::text::{counted, sanitize};

const ONLY_OUT: &str = "cp copies from JOB:PATH to a file or a folder here, and gpujob run --upload sends files";

#[derive(Args)]
struct SourceFlags {
    /// The job, and a path or a pattern within its workspace, or else among its last step's files
    #[arg(value_parser = parse_remote, value_name = "JOB[:PATH]")]
    remote: Remote,
    /// This step's files, even if the job has a workspace
    #[arg(long, value_parser = parse_dns_label)]
    step: Option<String>,
    /// The files of this index of an array, or of this rank among nodes [default: rank 0]
    #[arg(long, value_name = "N")]
    index: Option<u32>,
    /// The files of every index or rank, each in a folder that is named by its number
    #[arg(long, conflicts_with_all = ["index", "code"])]
    all: bool,
    /// The files of this run; the first is 1, and each runId adds one [default: the latest]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    run: Option<u32>,
    /// The upload that the step ran with, in place of its results
    #[arg(long)]
    code: bool,
}

#[derive(Clone)]
struct Remote {
    job: String,
    path: String,
}

fn parse_remote(text: &str) -> Result<Remote, String> {
    let (job, path) = text.split_once(':').unwrap_or((text, ""));
    Ok(Remote { job: parse_job_name(job).map_err(|problem| format!("{problem}; {ONLY_OUT}"))?, path: normalise(path)? })
}

impl From<SourceFlags> for Source {
    fn from(SourceFlags { remote: Remote { job, path }, step, index, all, run, code }: SourceFlags) -> Self {
        let pick = if all { Pick::All } else { index.map_or(Pick::Unnamed, Pick::Index) };
        Self { job, path, step, pick, run, is_code: code }
    }
}

#[derive(Args)]
pub struct LsFlags {
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    gateway: GatewayFlags,
}

pub async fn ls(flags: LsFlags, kube: &KubeFlags) -> Result<()> {
    let (gateway, source) = (flags.gateway.connect(kube).await?, Source::from(flags.source));
    let Found { name, items, problems, .. } = list(&gateway, &source, stop_signal()?).await?;
    let mut entries = Vec::from_iter(items.into_iter().map(|item| item.entry));
    if entries[0].kind == Kind::Folder {
        entries.remove(0);
    } else {
        entries[0].path = name;
    }
    // The folders of indexes are in the order of their numbers.
    let index =
        |entry: &Entry| if source.pick == Pick::All { entry.path.split('/').next()?.parse::<u32>().ok() } else { None };
    entries.sort_by(|one, other| (index(one), &one.path).cmp(&(index(other), &other.path)));
    flags.output.print(&entries, || table(["NAME", "SIZE", "MODIFIED"], entries.iter().map(row)))?;
    fail_on_problems(&problems)
}

fn row(entry: &Entry) -> [String; 3] {
    let name = match (entry.kind, &entry.target) {
        (Kind::Folder, _) => format!("{}/", entry.path),
        (Kind::Link, Some(target)) => format!("{} -> {target}", entry.path),
        _ => entry.path.clone(),
    };
    let size = if entry.kind == Kind::File { BinaryBytes(entry.size).to_string() } else { "-".into() };
    let modified = Timestamp::from_second(entry.modified).map(|time| time.to_string()).unwrap_or_default();
    [sanitize(&name), size, modified]
}

#[derive(Args)]
pub struct CpFlags {
    #[command(flatten)]
    source: SourceFlags,
    /// A folder to copy it into, or the name to give it
    #[arg(value_parser = PathBufValueParser::new().try_map(check_destination), value_name = "DEST")]
    destination: PathBuf,
    /// Also replace what differs here and is no unchanged copy that cp has made, even a whole folder
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    gateway: GatewayFlags,
}

fn check_destination(path: PathBuf) -> Result<PathBuf, String> {
    let text = path.to_string_lossy();
    if text == "-" || text.split('/').next().is_some_and(|first| first.contains(':')) {
        return Err(format!("{ONLY_OUT}; for a file of this name, write ./{text}"));
    }
    Ok(path)
}

pub async fn cp(flags: CpFlags, kube: &KubeFlags) -> Result<()> {
    let gateway = flags.gateway.connect(kube).await?;
    let copied = copy(&gateway, &flags.source.into(), &flags.destination, flags.force, stop_signal()?).await?;
    note(format!("copied {} ({})", counted(copied.files, "file"), BinaryBytes(copied.bytes)));
    for path in &copied.refused {
        let what = if path.is_dir() && !path.is_symlink() { "is a folder here" } else { "differs here" };
        note(format!("{} {what}, and was kept", path.display()));
    }
    ensure!(
        copied.refused.is_empty(),
        "cp replaces only its own unchanged copies; copy to another folder, or add --force to lose what was kept"
    );
    fail_on_problems(&copied.problems)
}

/// Call this last, so that the files which could be read are still printed or copied.
fn fail_on_problems(problems: &[String]) -> Result<()> {
    problems.iter().for_each(note);
    anyhow::ensure!(problems.is_empty(), "some files could not be read");
    Ok(())
}
