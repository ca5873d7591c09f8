//! Finds a path in the upload that a step ran with.

use std::collections::BTreeSet;

use super::scope::{Search, not_found};
use crate::access::protocol::{Results, StoredTree};
use crate::access::{AccessError, AccessResult, ErrorKind};
use crate::files::code::view_of_upload;
use crate::files::found::Found;

struct Upload {
    tree: StoredTree,
    /// A time for its files.
    modified: i64,
    notes: Vec<String>,
}

fn different_uploads(step: &str) -> AccessError {
    ErrorKind::Invalid.error(format!("the indexes of {step} ran with different uploads; name one with --index"))
}

/// The upload that the rows of `step` name. `wanted_step` is another step if that has stored nothing.
fn upload_on_record(results: &Results, step: &str, wanted_step: &str) -> AccessResult<Option<Upload>> {
    let mut named = results
        .records
        .iter()
        .flat_map(|stored| stored.record.rows.iter().filter_map(move |row| Some((stored, row.upload?))));
    let Some((stored, digest)) = named.next() else { return Ok(None) };
    if named.any(|(_, other)| other != digest) {
        return Err(different_uploads(step));
    }
    let what = format!("this is the upload that {step} ran with in run {}", results.run);
    let mut notes = if step == wanted_step {
        vec![what]
    } else {
        vec![format!(
            "warning: {what}; {wanted_step} ran later, perhaps with another, and the store does not say which"
        )]
    };
    let later_attempt = results.records.iter().find_map(|stored| stored.later_attempt.as_ref());
    notes.extend(later_attempt.map(|later| format!("warning: the upload is {}", later.doubt(step, results.run))));
    let tree = StoredTree { uid: results.uid.clone(), record: Some(stored.place.clone()), digest };
    Ok(Some(Upload { tree, modified: stored.written, notes }))
}

impl Search<'_> {
    pub(super) async fn find_in_code(&self) -> AccessResult<Found> {
        if !self.lister.gateway.has_server() {
            return Err(ErrorKind::Failed.error("--code reads the store, which only the gpujob server does"));
        }
        let Upload { tree, modified, notes } = self.upload().await?;
        let view = view_of_upload(self.lister.gateway, &self.source.job, tree, modified).await?;
        let selected = view.select(&self.wanted)?;
        Ok(Found { notes, ..selected.ok_or_else(|| not_found("the upload has no such file or folder"))?.found })
    }

    async fn upload(&self) -> AccessResult<Upload> {
        let named_by_job = |digest: Option<&String>| {
            let (job, digest) = (self.job?, digest?.parse().ok()?);
            let tree = StoredTree { uid: job.job.uid.clone(), record: None, digest };
            Some(Upload { tree, modified: job.created.unix_seconds(), notes: Vec::new() })
        };
        let (step, others) = match self.steps().await {
            Err(error) if self.status.is_some() && self.source.step.is_none() => {
                return named_by_job(self.job.and_then(|job| job.spec.as_ref().ok()?.upload.as_ref())).ok_or(error);
            }
            steps => steps?,
        };
        if let Some(status) = self.step_status(&step) {
            let is_picked = |index: u32| self.source.pick.index().is_none_or(|picked| picked == index);
            let tasks =
                status.tasks.iter().filter(|task| status.array_size.is_none() || task.index.is_some_and(is_picked));
            let mut uploads = BTreeSet::from_iter(tasks.filter_map(|task| task.upload.as_ref()));
            let of_indexes = status.indexes_by_upload.iter().filter(|group| group.indexes.iter().any(is_picked));
            uploads.extend(of_indexes.filter_map(|group| group.upload.as_ref()));
            if uploads.len() > 1 {
                return Err(different_uploads(&step));
            }
            if let Some(upload) = named_by_job(uploads.pop_first()) {
                return Ok(upload);
            }
        }
        // Only records name the uploads of a deleted job or an earlier run, and the last step may have none.
        let earlier_steps = if self.status.is_none() { &others[..] } else { &[] };
        for candidate in [&step].into_iter().chain(earlier_steps.iter().rev()) {
            if let Some(upload) = upload_on_record(&self.results(Some(candidate)).await?, candidate, &step)? {
                return Ok(upload);
            }
        }
        Err(not_found(format!("there is no record of an upload that {step} ran with")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::protocol::StoredRecord;
    use gpujob_core::model::digest::ContentDigest;
    use gpujob_core::model::results::{Record, RecordPlace, Row};

    fn notes(uploads: [&str; 2], wanted_step: &str) -> AccessResult<Vec<String>> {
        let rows = uploads.map(|text| Row { upload: Some(ContentDigest::of(text.as_bytes())), ..Row::default() });
        let place = RecordPlace { run: 1, step: "prep".into(), index: None, launch: 1 };
        let record = Record { rows: rows.into(), ..Record::default() };
        let records = vec![StoredRecord { place, written: 0, record, later_attempt: None }];
        Ok(upload_on_record(&Results { run: 1, records, ..Results::default() }, "prep", wanted_step)?.unwrap().notes)
    }

    #[test]
    fn the_step_of_an_upload_is_named_and_mixed_uploads_are_refused() {
        assert_eq!(notes(["a", "a"], "prep").unwrap(), ["this is the upload that prep ran with in run 1"]);
        let of_other_step = notes(["a", "a"], "train").unwrap().concat();
        assert!(of_other_step.starts_with("warning: this is the upload that prep ran with in run 1; train ran later"));
        assert!(notes(["a", "b"], "prep").unwrap_err().message.contains("--index"));
    }
}
