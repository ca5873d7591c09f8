//! Whether a step with `cache` takes a stored result, waits for another step that does the same work, or runs.
//!
//! A result enters the cache under the key in its step's status. That is sound because no task is sent unless that key
//! is the one of the very Secrets and ConfigMaps that the task is given.

use std::collections::BTreeMap;

use crate::jobs::attempts::store_requests::{Progress, StoreRequests, Subject};
use crate::jobs::attempts::{outputs, saves};
use crate::jobs::context::Context;
use crate::jobs::equal_work::{Mark, Worker};
use crate::jobs::summary::step::{Failure, set_failed, set_phase, set_waiting};
use gpujob_core::api::{Indexes, IndexesOfUpload, JobStatus, Reason, StepPhase, StepStatus};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::results::{CacheKey, LastRun, RecordPlace};
use gpujob_core::model::store_requests::{StoreAction, StoreAnswer};
use gpujob_core::model::text;
use gpujob_core::model::time::{Alarm, Moment};
use gpujob_core::plan::StepPlan;
use gpujob_core::plan::cache_key::{self, Parts};

/// What is known of the job's ready cached steps since the last edit. They are few, so they are a list.
#[derive(Default)]
pub struct Lookups {
    steps: Vec<Known>,
}

struct Known {
    step: String,
    /// These are worked out once, since an array can have many values.
    parts_of_plan: Parts,
    lookup: Option<Lookup>,
}

#[derive(Clone, Copy)]
struct Lookup {
    /// The launch number of the record that a hit writes.
    launch: u64,
    began: Mark,
    has_missed: bool,
}

/// What `Lookups::look_up` has found.
#[derive(PartialEq)]
pub enum Found {
    /// The step waits for the answer, or has ended with a hit.
    NothingToRun,
    Miss,
}

pub struct CachedStep<'a> {
    pub job: &'a JobRef,
    pub plan: &'a StepPlan,
    pub position: usize,
    pub status: &'a mut JobStatus,
    /// `status.launches` as it is stored.
    pub stored_launches: u64,
    pub requests: &'a mut StoreRequests,
}

/// A step that has begun goes on by itself, since a hit would throw its work away.
fn consults_cache(step: &StepStatus, plan: &StepPlan) -> bool {
    let skips_cache = step.results.as_ref().is_some_and(|results| results.skips_cache);
    plan.results().is_cached && !skips_cache && !step.has_begun_work()
}

impl Lookups {
    /// `used` gives the digests of the artifacts that the step uses.
    pub fn key<'a>(
        &mut self,
        step: &StepStatus,
        plan: &StepPlan,
        of_references: &Parts,
        used: impl FnOnce() -> BTreeMap<&'a str, ContentDigest>,
    ) -> CacheKey {
        let position = self.steps.iter().position(|known| known.step == plan.name).unwrap_or(self.steps.len());
        if position == self.steps.len() {
            self.steps.push(Known {
                step: plan.name.clone(),
                parts_of_plan: Parts::of_plan(plan, &used()),
                lookup: None,
            });
        }
        cache_key::key(&self.steps[position].parts_of_plan, of_references, &Parts::of_software(plan, step))
    }

    /// Gives the step another key. The step must have no unsent launch, since that was recorded under the old key.
    pub fn change_key(&mut self, step: &mut StepStatus, key: CacheKey) {
        let has_mixed_keys = step.has_begun_work();
        let results = step.results_mut();
        results.cache_key = Some(key.digest.to_string());
        results.cache_key_parts = key.parts;
        results.has_mixed_keys = has_mixed_keys;
        if has_mixed_keys {
            results.cache_note = Some("its work has changed since its first indexes ran, so it is not cached".into());
        }
        if let Some(known) = self.known_mut(&step.name) {
            known.lookup = None;
        }
    }

    /// The step that this one has to wait for. There is none until the key has been worked out since the last edit.
    pub fn other_worker(&self, job: &JobRef, step: &StepStatus, plan: &StepPlan, context: &Context) -> Option<Worker> {
        if !consults_cache(step, plan) || self.known(&step.name).is_none() {
            return None;
        }
        context.equal_work.other_worker(job, step).cloned()
    }

    /// Whether the cache has nothing for the step, and no other step is about to add it.
    pub fn lets_run(&self, job: &JobRef, step: &StepStatus, plan: &StepPlan, context: &Context) -> bool {
        if !consults_cache(step, plan) {
            return true;
        }
        let Some(lookup) = self.known(&step.name).and_then(|known| known.lookup) else { return false };
        lookup.has_missed
            && !context.equal_work.has_any_ended_since(job, step, lookup.began)
            && context.equal_work.other_worker(job, step).is_none()
    }

    /// Asks the store for the result under the key in the step's status.
    pub fn look_up(&mut self, cached: CachedStep, context: &mut Context, alarm: &mut Alarm) -> Found {
        let CachedStep { job, plan, position, status, stored_launches, requests } = cached;
        let (Some(known), Some(key)) = (self.known_mut(&plan.name), saves::key_of(&status.steps[position])) else {
            return Found::NothingToRun;
        };
        let subject = Subject::LookUp { step: plan.name.clone() };
        if known.lookup.is_none_or(|lookup| lookup.has_missed) {
            requests.keep_only(|other| *other != subject);
            status.launches = status.launches.saturating_add(1);
            known.lookup =
                Some(Lookup { launch: status.launches, began: context.equal_work.mark(), has_missed: false });
        }
        // The number has to be stored first. Otherwise a later leader could give a lower number to a later result.
        let Some(lookup) = known.lookup.as_mut().filter(|lookup| lookup.launch <= stored_launches) else {
            set_waiting(&mut status.steps[position], Reason::Queued, "looks for its result in the cache");
            return Found::NothingToRun;
        };
        let place = RecordPlace { run: status.run, step: plan.name.clone(), index: None, launch: lookup.launch };
        let action = || StoreAction::LookUp { place, key: key.clone() };
        let last_run = match requests.ask(job, &subject, action, context.effects, alarm) {
            Progress::Answered(StoreAnswer::Hit { job, step, artifacts, outputs }) => {
                take_hit(status, position, plan, Hit { job, step, artifacts, outputs }, context.now.wall);
                return Found::NothingToRun;
            }
            Progress::Answered(StoreAnswer::Miss { last_run }) => last_run,
            Progress::Answered(_) | Progress::Failed(_) => None,
            Progress::Waiting(failure) => {
                if let Some(failure) = failure {
                    let detail = format!("cannot look for its result in the cache: {}", failure.cause());
                    set_waiting(&mut status.steps[position], Reason::StoreUnavailable, &detail);
                }
                return Found::NothingToRun;
            }
        };
        lookup.has_missed = true;
        let step = &mut status.steps[position];
        step.results_mut().cache_note = Some(text::line(&why_missed(job, &key, last_run)));
        set_waiting(step, Reason::Queued, "waits for an offer");
        Found::Miss
    }

    pub fn forget_finished(&mut self, status: &JobStatus) {
        self.steps.retain(|known| status.steps.iter().any(|step| !step.is_finished() && step.name == known.step));
        self.steps.shrink_to_fit();
    }

    fn known(&self, step: &str) -> Option<&Known> {
        self.steps.iter().find(|known| known.step == step)
    }

    fn known_mut(&mut self, step: &str) -> Option<&mut Known> {
        self.steps.iter_mut().find(|known| known.step == step)
    }
}

pub fn wait_for(step: &mut StepStatus, job: &JobRef, worker: &Worker) {
    let detail =
        format!("waits for {}, which does the same work, and will take its result", worker.name_as_seen_from(job));
    set_waiting(step, Reason::WaitingForStep, &detail);
}

struct Hit {
    job: String,
    step: String,
    artifacts: BTreeMap<String, ContentDigest>,
    outputs: BTreeMap<String, String>,
}

fn take_hit(status: &mut JobStatus, position: usize, plan: &StepPlan, hit: Hit, now: Moment) {
    let origin = format!("the result of {} of the job {}", hit.step, hit.job);
    let outputs =
        if plan.array().is_some() { Ok(BTreeMap::new()) } else { outputs::check_cached(status, plan, hit.outputs) };
    let step = &mut status.steps[position];
    match outputs {
        Ok(outputs) => step.outputs = outputs,
        Err(Failure { reason, detail }) => {
            return set_failed(step, reason, &format!("{} has found {origin}, but {detail}", step.name), now);
        }
    }
    saves::record_artifacts(step, &hit.artifacts);
    step.results_mut().cache_note = Some(text::line(&format!("took {origin}")));
    step.results_mut().cached_upload.clone_from(&plan.upload);
    if let Some(size) = step.array_size {
        step.completed_indexes = Indexes::below(size);
        step.failed_indexes = Indexes::default();
        if plan.upload.is_some() {
            step.indexes_by_upload =
                vec![IndexesOfUpload { upload: plan.upload.clone(), indexes: Indexes::below(size) }];
        }
    }
    step.tasks.clear();
    step.log_tail = None;
    step.exit_code = Some(0);
    step.start_time.get_or_insert(now.stamp());
    step.completion_time = Some(now.stamp());
    set_phase(step, StepPhase::Succeeded, Reason::Cached, &format!("{} took {origin} from the cache", step.name));
}

fn why_missed(job: &JobRef, key: &CacheKey, last_run: Option<LastRun>) -> String {
    let Some(last) = last_run else { return "not in the cache: no step of this name has been cached yet".into() };
    let last_run =
        if last.job == job.name { "its last run".into() } else { format!("its run in the job {}", last.job) };
    match &cache_key::differences(key, &last.key)[..] {
        [] => format!("not in the cache: the result of {last_run} is no longer in the store"),
        differences => format!("not in the cache: changed since {last_run}: {}", differences.join("; ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_says_what_has_changed_and_since_which_run() {
        let key = |upload: &str, env: &str| CacheKey {
            digest: ContentDigest::of(b""),
            parts: [("upload".into(), upload.into()), ("env".into(), env.into())].into(),
        };
        let job = JobRef { name: "own".into(), ..JobRef::default() };
        let run = |job: &str, key| Some(LastRun { job: job.into(), key });
        for (last_run, says) in [
            (None, "no step of this name has been cached yet"),
            (run("own", key("a", "b")), "the result of its last run is no longer in the store"),
            (run("own", key("x", "b")), "changed since its last run: the upload"),
            (run("other", key("x", "y")), "changed since its run in the job other: its env or inputs; the upload"),
        ] {
            assert_eq!(why_missed(&job, &key("a", "b"), last_run), format!("not in the cache: {says}"));
        }
    }
}
