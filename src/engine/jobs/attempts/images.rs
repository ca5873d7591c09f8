//! With `--image-proxy`, pins each of a step's images to one digest before the step joins the queue.
//!
//! The digests are in the step's status, so every rank, index and retry runs the same code, under any leader. Only
//! an edit drops them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::outcome::{Outcome, Verdict};
use gpujob_core::api::{Indexes, IndexesOfImage, Reason, StepStatus, TaskRecord};
use gpujob_core::model::image::{ImageName, ImageProxy, Lookup, PinnedImage, Resolution, is_digest};
use gpujob_core::model::references::References;
use gpujob_core::plan::StepPlan;

/// Only this many earlier digests list their own indexes. Older digests share one entry, to keep status small.
const EARLIER_DIGESTS_NAMED: usize = 4;

/// Digests by the image's name as the spec has it.
pub type Digests = BTreeMap<String, String>;

/// One question to the proxy, for the image that the spec calls `written`.
#[derive(Clone)]
pub struct Question {
    pub written: String,
    pub lookup: Lookup,
}

/// Asks about the images that have no digest yet. With `checks_pinned`, also asks whether the pinned digests can still
/// be pulled.
pub fn questions(plan: &StepPlan, step: &StepStatus, checks_pinned: bool) -> Vec<Question> {
    let mut questions = Vec::new();
    for task in plan.task_plans() {
        let Some(written) = &task.image else { continue };
        let image = match digest_of(step, written) {
            None => written.clone(),
            Some(digest) if checks_pinned => format!("{}@{digest}", written.split('@').next().unwrap_or_default()),
            Some(_) => continue,
        };
        questions.push(Question {
            written: written.clone(),
            lookup: Lookup { image, pull_secret: task.image_pull_secret.clone() },
        });
    }
    questions
}

pub enum Answers {
    Digests(Digests),
    /// The text follows the step's name.
    Refused(String),
    /// The `imagePullSecret` did not exist yet when the proxy was to be asked.
    Incomplete,
}

pub fn answers(questions: Vec<Question>, found: &References) -> Answers {
    let mut digests = Digests::new();
    for Question { written, lookup } in questions {
        match found.get(&lookup.reference_name()).and_then(|contents| Resolution::from_contents(contents)) {
            Some(Resolution::Digest(digest)) => digests.insert(written, digest),
            Some(Resolution::Refused(why)) => {
                return Answers::Refused(format!("cannot use the image {written}: {why}"));
            }
            None => return Answers::Incomplete,
        };
    }
    Answers::Digests(digests)
}

/// A digest that is already pinned stays.
pub fn pin(step: &mut StepStatus, digests: Digests) {
    for (written, digest) in digests {
        if digest_of(step, &written).is_none() {
            step.indexes_by_earlier_image.retain(|run| run.digest.as_ref() != Some(&digest));
            Arc::make_mut(step.image_digests.get_or_insert_default()).insert(written, digest);
        }
    }
}

/// Makes the step look up its images again. The indexes that have succeeded, or may still succeed, are listed under the
/// digest that they ran. `detached` are the job's detached tasks.
pub fn unpin(step: &mut StepStatus, plan: &StepPlan, detached: &[TaskRecord]) {
    let Some(digests) = step.image_digests.take() else { return };
    if plan.array().is_none() {
        return;
    }
    let mut indexes = step.completed_indexes.clone();
    let own_tasks = step.tasks.iter().chain(detached.iter().filter(|task| task.step == step.name));
    for task in own_tasks.filter(|task| task.is_live()) {
        if let Some(index) = task.index {
            indexes.insert(index);
        }
    }
    let runs = &mut step.indexes_by_earlier_image;
    let indexes = runs.iter().fold(indexes, |rest, run| rest.without(&run.indexes));
    if !indexes.is_empty() {
        // An array has one image.
        runs.push(IndexesOfImage { digest: digests.values().next().cloned(), indexes });
    }
    if runs.len() > EARLIER_DIGESTS_NAMED + 1 {
        let second_oldest = runs.remove(1);
        runs[0].digest = None;
        for index in second_oldest.indexes.iter() {
            runs[0].indexes.insert(index);
        }
    }
}

/// An index that is launched runs the present digest, whichever digest its last attempt ran.
pub fn index_launched(step: &mut StepStatus, index: u32) {
    step.indexes_by_earlier_image.retain_mut(|run| {
        run.indexes = run.indexes.without(&Indexes::from_iter([index]));
        !run.indexes.is_empty()
    });
}

/// A pin that is no digest counts as missing, since anyone who may write status can set it, and it becomes part of the
/// name that agents pull.
fn digest_of<'a>(step: &'a StepStatus, written: &str) -> Option<&'a String> {
    step.image_digests.as_ref()?.get(written).filter(|digest| is_digest(digest))
}

/// What a task with this plan pulls. Gives `None` if the task has no image, or the image has no digest yet.
pub fn pinned(proxy: &ImageProxy, step: &StepStatus, task: &StepPlan) -> Option<PinnedImage> {
    let written = task.image.as_ref()?;
    let name = ImageName::parse(written, &proxy.default_registry).ok()?;
    Some(PinnedImage { proxy: proxy.address.clone(), name, digest: digest_of(step, written)?.clone() })
}

/// Replaces the outcome of a pull whose transfer has failed. Mesos does not tell whether the proxy was down or has
/// refused a layer, so the attempt costs no retry, and the proxy is asked for the cause before the next one.
pub fn blame_proxy(outcome: &Outcome, message: &str) -> Option<Outcome> {
    const SIGNS: [&str; 3] = ["Failed to perform 'curl'", "Unexpected HTTP response", "Authorization response"];
    if outcome.reason != Reason::ImagePullFailed || !SIGNS.iter().any(|sign| message.contains(sign)) {
        return None;
    }
    // What precedes curl's own words is mostly a URL with two digests.
    let cause = message.find("curl: (").map_or(message, |start| &message[start..]).lines().next().unwrap_or_default();
    let fix = if cause.starts_with("curl: (60)") {
        "; the agent must trust the proxy's certificate"
    } else {
        "; if the proxy broke off, the server's log says why"
    };
    let detail = format!("could not pull its image through the --image-proxy: {cause:.200}{fix}");
    Some(Outcome { verdict: Verdict::InfrastructureFailure, detail, ..outcome.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::one_step;

    fn digest(number: u32) -> String {
        format!("sha256:{number:064}")
    }

    #[test]
    fn each_groups_image_is_asked_for_once_and_later_only_by_its_digest() {
        let plan =
            one_step("image: 'a:1', imagePullSecret: s, groups: [{name: x, count: 2}, {name: z, count: 1, image: b}]");
        let asked = |step: &StepStatus, checks_pinned| {
            Vec::from_iter(questions(&plan.steps[0], step, checks_pinned).iter().map(|it| it.lookup.reference_name().1))
        };
        let mut step = StepStatus::default();
        assert_eq!(asked(&step, false), ["s/a:1", "s/b"]);
        let [first, moved, second] = [1, 2, 3].map(digest);
        step.image_digests = Some(Arc::new([("a:1".into(), "../../other.example/x".into())].into()));
        assert_eq!(asked(&step, true), ["s/a:1", "s/b"], "a pin that is no digest counts for nothing");
        pin(&mut step, [("a:1".into(), first.clone())].into());
        assert_eq!(asked(&step, false), ["s/b"]);
        pin(&mut step, [("a:1".into(), moved), ("b".into(), second.clone())].into());
        assert!(asked(&step, false).is_empty());
        assert_eq!(asked(&step, true), [format!("s/a:1@{first}"), format!("s/b@{second}")]);
    }

    #[test]
    fn only_the_last_digests_are_named_and_one_that_comes_back_is_no_longer_an_earlier_one() {
        let plan = one_step("array: {count: 7}");
        let mut step = StepStatus::default();
        for index in 0..7 {
            pin(&mut step, [("a".into(), digest(index))].into());
            step.completed_indexes.insert(index);
            unpin(&mut step, &plan.steps[0], &[]);
        }
        pin(&mut step, [("a".into(), digest(5))].into());
        let listed = step.indexes_by_earlier_image.into_iter().map(|run| (run.digest, String::from(run.indexes)));
        let named = |number: u32| (Some(digest(number)), number.to_string());
        assert_eq!(Vec::from_iter(listed), [(None, "0-2".into()), named(3), named(4), named(6)]);
    }

    #[test]
    fn only_a_failed_transfer_is_not_the_jobs_own_failure() {
        let failed = Outcome::new(Verdict::OwnFailure, Reason::ImagePullFailed, "");
        let blamed = blame_proxy(&failed, "Failed to perform 'curl' for 'https://p/v2': curl: (60) self-signed\nMore");
        let blamed = blamed.unwrap();
        assert_eq!(blamed.verdict, Verdict::InfrastructureFailure);
        assert!(blamed.detail.ends_with(": curl: (60) self-signed; the agent must trust the proxy's certificate"));
        assert!(blame_proxy(&failed, "Failed to parse docker v1 manifest").is_none());
    }
}
