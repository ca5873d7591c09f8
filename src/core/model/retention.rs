//! What the store keeps, and for how long.
//!
//! Jobs, uploads and cache entries last by time. An object lasts while one of those leads to it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::digest::ContentDigest;
use super::ids::JobUid;
use super::time::Moment;

/// Nothing names the blobs of a save that is under way, so new objects are spared for this long.
const NEW_OBJECT_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// The same for a request, which has to free what saves have left when the quota stopped them. A longer save that loses
/// a blob this way notices before its record is stored, and sends the blob again.
const NEW_OBJECT_LIFETIME_ON_REQUEST: Duration = Duration::from_secs(15 * 60);
/// A job that is being created names its upload within this time of the upload's last use.
const TIME_TO_CREATE_JOB: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stored {
    Upload {
        namespace: String,
        digest: ContentDigest,
    },
    /// All the output and the records of one job.
    Logs {
        namespace: String,
        job_name: String,
        job_uid: JobUid,
    },
}

/// What one namespace's GpuJobs, GpuCronJobs and GpuServices still refer to.
#[derive(Clone, Default)]
pub struct Named {
    pub jobs: BTreeSet<JobUid>,
    /// Uploads and artifacts.
    pub digests: BTreeSet<ContentDigest>,
}

/// What a collector has found out about a namespace's objects.
#[derive(Default)]
pub struct Findings {
    /// The objects of the trees that are named by `Named`, or by the records, uploads and cache entries that are kept.
    pub needed: BTreeSet<ContentDigest>,
    /// The objects of the records, uploads and cache entries that a request has deleted.
    pub released: BTreeSet<ContentDigest>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Occasion {
    /// The server's regular look.
    Routine,
    /// A user frees room, so a new object is spared only if it can have come from a save or an upload that is under way.
    Request { drops_unnamed_uploads: bool },
}

/// The rules of one collection.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub retention: Duration,
    pub occasion: Occasion,
    pub now: Moment,
}

/// What a collector has found out about a job's or an upload's times.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    /// When a collector first found that nothing names it.
    pub marked: Option<Moment>,
    /// When an upload was last sent or held.
    pub held: Option<Moment>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Keep,
    MarkUsed,
    MarkUnused,
    Delete,
}

impl Named {
    /// Takes every digest in the text, so that no field can be forgotten, not even one of a later release. A digest
    /// that names nothing in the store, such as an image's, does no harm.
    pub fn add_digests_in(&mut self, text: &str) {
        let after_prefixes = text.split("sha256:").skip(1);
        self.digests.extend(after_prefixes.filter_map(|rest| ContentDigest::from_hex(rest.get(..64)?)));
    }
}

impl Rules {
    pub fn action(&self, stored: &Stored, times: Times, named: &Named) -> Action {
        let is_named = match stored {
            Stored::Upload { digest, .. } => named.digests.contains(digest),
            Stored::Logs { job_uid, .. } => named.jobs.contains(job_uid),
        };
        let is_dropped = self.occasion == Occasion::Request { drops_unnamed_uploads: true }
            && times.held.is_some_and(|held| self.now.since(held) >= TIME_TO_CREATE_JOB);
        match times.marked {
            None if is_named => Action::Keep,
            Some(_) if is_named => Action::MarkUsed,
            _ if is_dropped => Action::Delete,
            None => Action::MarkUnused,
            Some(marked) if self.now.since(marked) >= self.retention => Action::Delete,
            Some(_) => Action::Keep,
        }
    }

    /// For a cache entry, or a step's last run.
    pub fn keeps_cached(&self, last_used: Moment) -> bool {
        self.now.since(last_used) < self.retention
    }

    pub fn keeps_object(&self, digest: ContentDigest, written: Moment, findings: &Findings) -> bool {
        if findings.needed.contains(&digest) {
            return true;
        }
        if self.occasion == Occasion::Routine {
            return self.now.since(written) < NEW_OBJECT_LIFETIME;
        }
        !findings.released.contains(&digest) && self.now.since(written) < NEW_OBJECT_LIFETIME_ON_REQUEST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 24 * 3_600_000;
    const NOW: Moment = Moment(100 * DAY);
    const FREEING: Occasion = Occasion::Request { drops_unnamed_uploads: false };
    const DROPPING: Occasion = Occasion::Request { drops_unnamed_uploads: true };

    fn rules(occasion: Occasion) -> Rules {
        Rules { retention: Duration::from_secs(30 * 24 * 3600), occasion, now: NOW }
    }

    fn days_ago(days: i64) -> Moment {
        Moment(NOW.0 - days * DAY)
    }

    #[test]
    fn the_time_counts_from_when_nothing_names_it() {
        let logs = |uid: &str| Stored::Logs { namespace: "a".into(), job_name: "b".into(), job_uid: uid.into() };
        let named = Named { jobs: ["here".into()].into(), ..Named::default() };
        for (uid, marked, action) in [
            ("here", None, Action::Keep),
            ("here", Some(30), Action::MarkUsed),
            ("gone", None, Action::MarkUnused),
            ("gone", Some(29), Action::Keep),
            ("gone", Some(-90), Action::Keep),
            ("gone", Some(30), Action::Delete),
        ] {
            let times = Times { marked: marked.map(days_ago), held: None };
            for occasion in [Occasion::Routine, DROPPING] {
                assert_eq!(rules(occasion).action(&logs(uid), times, &named), action, "{uid} {marked:?}");
            }
        }
    }

    #[test]
    fn a_request_drops_only_uploads_that_no_job_names_or_is_about_to() {
        let mut named = Named::default();
        named.add_digests_in(&format!(
            r#"{{"a": "sha256:é", "upload": "{}", "b": "sha256:0"}}"#,
            ContentDigest([1; 32])
        ));
        for (byte, held, occasion, action) in [
            (1, 5, DROPPING, Action::Keep),
            (2, 5, DROPPING, Action::Delete),
            (2, 0, DROPPING, Action::MarkUnused),
            (2, 5, FREEING, Action::MarkUnused),
            (2, 99, Occasion::Routine, Action::MarkUnused),
        ] {
            let upload = Stored::Upload { namespace: "a".into(), digest: ContentDigest([byte; 32]) };
            let times = Times { marked: None, held: Some(days_ago(held)) };
            assert_eq!(rules(occasion).action(&upload, times, &named), action, "{byte} {held} {occasion:?}");
        }
    }

    #[test]
    fn an_object_is_kept_while_it_is_needed_or_may_belong_to_a_save() {
        let [shared, released, unnamed] = [1, 2, 3].map(|byte| ContentDigest([byte; 32]));
        let minutes_ago = |minutes: i64| Moment(NOW.0 - minutes * 60_000);
        let findings = Findings { needed: [shared].into(), released: [shared, released].into() };
        for (digest, age, occasion, is_kept) in [
            (shared, 9999, Occasion::Routine, true),
            (shared, 9999, DROPPING, true),
            (unnamed, 1439, Occasion::Routine, true),
            (unnamed, 1440, Occasion::Routine, false),
            (released, 0, FREEING, false),
            (unnamed, 14, FREEING, true),
            (unnamed, 15, FREEING, false),
        ] {
            let keeps = rules(occasion).keeps_object(digest, minutes_ago(age), &findings);
            assert_eq!(keeps, is_kept, "{digest} {age} {occasion:?}");
        }
    }
}
