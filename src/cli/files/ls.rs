//! `gpujob ls`

use clap::Args;
use indicatif::BinaryBytes;
use jiff::Timestamp;

use super::{SourceFlags, fail_on_problems};
use crate::shared::gateway::GatewayFlags;
use crate::shared::kubernetes::KubeFlags;
use crate::shared::output::OutputFlag;
use crate::view::text::table;
use gpujob_client::access::protocol::{FilesAction, Listing};
use gpujob_core::inspect::files::{Entry, Kind, split};
use gpujob_core::inspect::sanitize::sanitize;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    gateway: GatewayFlags,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let gateway = flags.gateway.connect(&kube.connect().await?).await?;
    let print = async |Listing { mut entries, problems, .. }: Listing| {
        if entries[0].kind == Kind::Folder {
            entries.remove(0);
        } else {
            entries[0].path = split(&flags.source.remote.path).1.into();
        }
        entries.sort_by(|one, other| one.path.cmp(&other.path));
        flags.output.print(&entries, || table(["NAME", "SIZE", "MODIFIED"], entries.iter().map(row)))?;
        fail_on_problems(&problems)
    };
    flags.source.with_listing(&gateway, FilesAction::List, print).await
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
