//! `gpujob storage`

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use indicatif::BinaryBytes;

use crate::shared::flags::{KubeFlags, parse_job_name};
use crate::shared::output::{OutputFlag, note};
use crate::shared::question::{agrees, has_terminal};
use crate::view::text::{Canvas, align, table};
use gpujob_client::access::protocol::{FreeRequest, Freed, JobStorage, StorageUsage, StoredItems};
use gpujob_client::storage::{Storage, deleted_jobs};
use gpujob_core::inspect::text::{counted, sanitize};

const CACHE_CONTENTS: &str = "results and Python environments";

#[derive(Args)]
#[command(group(ArgGroup::new("deletion").multiple(true)))]
pub struct Flags {
    /// Delete the results of these deleted jobs, and the cache entries that they made. Their logs stay
    #[arg(long, group = "deletion", num_args = 1.., value_parser = parse_job_name, value_name = "JOB")]
    delete: Vec<String>,
    /// The same for all deleted jobs
    #[arg(long, group = "deletion")]
    deleted: bool,
    /// Empty the cache, so that cached steps run again and Python environments are built again
    #[arg(long, group = "deletion")]
    cache: bool,
    /// Delete the uploads that no job names, except those of the last 15 minutes
    #[arg(long, group = "deletion")]
    uploads: bool,
    /// Delete without asking
    #[arg(short, long, requires = "deletion")]
    yes: bool,
    #[command(flatten)]
    output: OutputFlag,
}

/// One thing that would be deleted.
struct Loss {
    what: String,
    bytes: u64,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> Result<()> {
    let storage = Storage::connect(&kube.connect().await?).await?;
    let usage = storage.usage().await?;
    let canvas = Canvas::of_stdout();
    if flags.delete.is_empty() && !flags.deleted && !flags.cache && !flags.uploads {
        return flags.output.print(&usage, || draw(&usage, canvas));
    }
    let jobs = deleted_jobs(&usage, &flags.delete, flags.deleted)?;
    // Ask for nothing that the list below lacks, since the user agrees only to that list.
    let request = FreeRequest {
        jobs: jobs.iter().map(|job| job.uid.clone()).collect(),
        cache: flags.cache && usage.cache.count > 0,
        unused_uploads: flags.uploads && usage.unused_uploads.count > 0,
        ..FreeRequest::default()
    };
    let losses = losses(&usage, &jobs, &request);
    for Loss { what, bytes } in &losses {
        note(format!("to delete: {what} ({})", BinaryBytes(*bytes)));
    }
    for job in usage.jobs.iter().filter(|job| job.exists && flags.delete.contains(&job.name)) {
        note(format!("to keep: the results of the job {} that exists now", job.name));
    }
    if losses.is_empty() {
        note("there is nothing of that kind to delete, so only what has expired or was given up is freed");
    } else if !flags.yes {
        ensure!(has_terminal(), "nothing was deleted; to delete this for good, add --yes");
        ensure!(agrees()?, "nothing was deleted");
    }
    let mut freed = storage.free(request).await?;
    // A repeated request can reach a second replica, and each replica counts only its own deletions.
    freed.freed_bytes = freed.freed_bytes.max(usage.used_bytes.saturating_sub(freed.used_bytes));
    flags.output.print(&freed, || draw_freed(&usage.namespace, &freed, &losses, canvas))
}

fn losses(usage: &StorageUsage, jobs: &[&JobStorage], request: &FreeRequest) -> Vec<Loss> {
    let of_job =
        |job: &&JobStorage| Loss { what: format!("the results of the deleted job {}", job.name), bytes: job.bytes };
    let mut losses = Vec::from_iter(jobs.iter().map(of_job));
    if request.cache {
        let what = format!("the cache of {CACHE_CONTENTS}, with {}", counted(usage.cache.count, "item"));
        losses.push(Loss { what, bytes: usage.cache.bytes });
    }
    if request.unused_uploads {
        let StoredItems { count, bytes } = usage.unused_uploads;
        losses.push(Loss { what: counted(count, "unused upload"), bytes });
    }
    losses
}

fn use_of_quota(namespace: &str, used: u64, quota: u64) -> String {
    format!("Namespace {} stores {} of the {} that it may.", sanitize(namespace), BinaryBytes(used), BinaryBytes(quota))
}

fn draw(usage: &StorageUsage, canvas: Canvas) -> Vec<String> {
    let mut lines = canvas.wrap("", &use_of_quota(&usage.namespace, usage.used_bytes, usage.quota_bytes));
    if usage.used_bytes == 0 && usage.jobs.is_empty() && usage.cache.count == 0 {
        return lines;
    }
    let size = |bytes| BinaryBytes(bytes).to_string();
    let job_row =
        |job: &JobStorage| [sanitize(&job.name), size(job.bytes), if job.exists { "exists" } else { "deleted" }.into()];
    let row = |name: &str, items: StoredItems, remark: String| {
        [name.into(), items.count.to_string(), size(items.bytes), remark]
    };
    let unused = format!("{} unused ({})", usage.unused_uploads.count, size(usage.unused_uploads.bytes));
    let mut others = vec![row("cache", usage.cache, CACHE_CONTENTS.into()), row("uploads", usage.uploads, unused)];
    if usage.other_bytes > 0 {
        let remark = "saves and uploads, under way or given up";
        others.push(["unfinished".into(), "-".into(), size(usage.other_bytes), remark.into()]);
    }
    let ways = [
        ["  gpujob storage --delete JOB", "a job's results, after `kubectl delete gpujob JOB`"],
        ["  gpujob storage --deleted", "the results of all deleted jobs"],
        ["  gpujob storage --cache", "the cache"],
        ["  gpujob storage --uploads", "the unused uploads"],
    ];
    let mut ending = canvas.wrap("", "Sizes overlap where files are shared. To free room, delete:");
    ending.extend(align(&ways.map(|way| way.map(String::from))));
    let jobs = table(["JOB", "SIZE", "STATE"], usage.jobs.iter().map(job_row));
    for section in [jobs, table(["ALSO", "COUNT", "SIZE", ""], others), ending] {
        if !section.is_empty() {
            lines.push(String::new());
            lines.extend(section);
        }
    }
    lines
}

fn draw_freed(namespace: &str, freed: &Freed, losses: &[Loss], canvas: Canvas) -> Vec<String> {
    let now = use_of_quota(namespace, freed.used_bytes, freed.quota_bytes);
    let mut lines = canvas.wrap("", &format!("Freed {}. {now}", BinaryBytes(freed.freed_bytes)));
    // Compare with the largest and not with the sum, since what was deleted may overlap.
    let largest = losses.iter().map(|loss| loss.bytes).max().unwrap_or(0);
    if freed.freed_bytes < largest - largest / 10 {
        let why = "That is less than was listed, since other jobs, the cache or uploads share some of those files. A file \
                   is freed with the last thing that needs it; `gpujob storage` shows what is left.";
        lines.extend(canvas.wrap("", why));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIPE: Canvas = Canvas { is_terminal: false, width: 80, height: 24 };

    #[test]
    fn the_listing_has_clean_names_and_ends_with_the_ways_to_free_room() {
        console::set_colors_enabled(false);
        let usage = serde_json::from_value(serde_json::json!({
            "namespace": "team", "usedBytes": 900, "quotaBytes": 1000, "otherBytes": 50,
            "jobs": [{"name": "a\u{1b}b", "uid": "1", "bytes": 600, "exists": false},
                     {"name": "c", "uid": "2", "bytes": 200, "exists": true}],
            "cache": {"count": 1, "bytes": 200}, "uploads": {"count": 2, "bytes": 50}, "unusedUploads": {"count": 1, "bytes": 20},
        }));
        assert_eq!(
            draw(&usage.unwrap(), PIPE)[..13],
            [
                "Namespace team stores 900 B of the 1000 B that it may.",
                "",
                "JOB  SIZE   STATE",
                "a b  600 B  deleted",
                "c    200 B  exists",
                "",
                "ALSO        COUNT  SIZE",
                "cache       1      200 B  results and Python environments",
                "uploads     2      50 B   1 unused (20 B)",
                "unfinished  -      50 B   saves and uploads, under way or given up",
                "",
                "Sizes overlap where files are shared. To free room, delete:",
                "  gpujob storage --delete JOB  a job's results, after `kubectl delete gpujob JOB`",
            ]
        );
    }

    #[test]
    fn sharing_is_named_only_if_it_has_kept_room_from_being_freed() {
        let losses = [600, 600].map(|bytes| Loss { what: String::new(), bytes });
        for (freed_bytes, names_sharing) in [(0, true), (300, true), (600, false)] {
            let lines = draw_freed("team", &Freed { freed_bytes, used_bytes: 0, quota_bytes: 1 }, &losses, PIPE);
            assert_eq!(lines.concat().contains("share"), names_sharing, "{lines:?}");
        }
    }
}
