//! How long the store keeps uploads and logs that no job refers to any more.

use std::collections::BTreeSet;
use std::time::Duration;

use super::digest::ContentDigest;
use super::ids::JobUid;
use super::time::Moment;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stored {
    Upload {
        namespace: String,
        digest: ContentDigest,
    },
    /// All the output of one job.
    Logs {
        namespace: String,
        job_name: String,
        job_uid: JobUid,
    },
}

/// The jobs and uploads that one namespace's GpuJobs and GpuCronJobs still refer to.
#[derive(Default)]
pub struct Named {
    pub jobs: BTreeSet<JobUid>,
    pub uploads: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Keep,
    MarkUsed,
    MarkUnused,
    Delete { marked: Moment },
}

impl Stored {
    pub fn namespace(&self) -> &str {
        let (Self::Upload { namespace, .. } | Self::Logs { namespace, .. }) = self;
        namespace
    }

    /// `marked` is when this item was first found to be unused.
    pub fn action(&self, named: &Named, marked: Option<Moment>, retention: Duration, now: Moment) -> Action {
        let is_named = match self {
            Self::Upload { digest, .. } => named.uploads.contains(&digest.to_string()),
            Self::Logs { job_uid, .. } => named.jobs.contains(job_uid),
        };
        match marked {
            None if is_named => Action::Keep,
            None => Action::MarkUnused,
            Some(_) if is_named => Action::MarkUsed,
            Some(marked) if now.since(marked) >= retention => Action::Delete { marked },
            Some(_) => Action::Keep,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_counts_from_when_nothing_names_it() {
        let logs = |uid: &str| Stored::Logs { namespace: "a".into(), job_name: "b".into(), job_uid: uid.into() };
        let named = Named { jobs: ["here".into()].into(), ..Named::default() };
        let (old, recent, future) = (Moment(0), Moment(9001), Moment(99_000));
        for (uid, marked, action) in [
            ("here", None, Action::Keep),
            ("here", Some(old), Action::MarkUsed),
            ("gone", None, Action::MarkUnused),
            ("gone", Some(recent), Action::Keep),
            ("gone", Some(future), Action::Keep),
            ("gone", Some(old), Action::Delete { marked: old }),
        ] {
            assert_eq!(
                logs(uid).action(&named, marked, Duration::from_secs(1), Moment(10_000)),
                action,
                "{uid} {marked:?}"
            );
        }
    }
}
