//! A step's Secrets, ConfigMaps, upload and used artifacts are read twice: before the step joins the queue, and again for its launch.
//!
//! The values are kept only from the second read until the launch is sent, so a waiting job has no copy of them, except
//! for the `Sources` of a Python environment. The first read also asks the image proxy, if there is one.

use std::sync::Arc;
use std::time::Duration;

use super::environment;
use super::images::{self, Answers, Digests, Question};
use crate::interface::{ReadAnswer, ReadRequest, ReadTicket, Sighting, Wanted};
use gpujob_core::api::{Reason, StepStatus};
use gpujob_core::engine_io::ReadPurpose;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::image::Lookup;
use gpujob_core::model::references::{MAX_REFERENCED_BYTES, ReferenceKind, References};
use gpujob_core::model::time::{Alarm, Uptime, seconds};
use gpujob_core::plan::cache_key::Parts;
use gpujob_core::plan::python_sources::Sources;
use gpujob_core::plan::references::{self, Inputs, Missing, WantedArtifact};
use gpujob_core::plan::{StepPlan, program};

/// An array with running indexes does not fail for an object that it cannot use. It reads the object again this often.
const RETRY_PERIOD: Duration = seconds(10);

#[derive(Default)]
pub struct StepInputs {
    /// Requests are numbered, so that a late answer to an earlier request is ignored.
    pub last_request: u64,
    /// The steps whose inputs have been requested. They are few, so a list takes less memory than a map.
    reads: Vec<Read>,
    /// The steps of which a task has failed to pull through the image proxy, until the proxy has been asked why.
    failed_pulls: Vec<String>,
}

/// What a step needs besides the Secrets and ConfigMaps that its plan names.
#[derive(Clone, Default)]
pub struct Extras {
    pub uploads: Vec<String>,
    pub artifacts: Vec<WantedArtifact>,
    pub images: Vec<Question>,
    pub python: environment::Wanted,
}

struct Read {
    step: String,
    state: ReadState,
    /// For a cached step, the parts of its key that come from what was read.
    key_parts: Parts,
    /// For a step with `python`.
    sources: Option<Arc<Sources>>,
    /// What the step waits for, while the request is for a change of that object.
    missing: Option<String>,
}

enum ReadState {
    Requested { number: u64, is_for_launch: bool, extras: Extras },
    Invalid { retry_at: Uptime },
    Checked,
    Ready(Box<Inputs>),
}

pub enum ReadResult {
    Complete {
        secret_versions: Option<String>,
        image_digests: Digests,
    },
    /// The step waits for `what`, and can try again after that `change`.
    Missing {
        what: String,
        change: Wanted,
    },
    /// The step cannot use an object that it refers to. `problem` follows the step's name.
    Invalid {
        reason: Reason,
        problem: String,
    },
    /// The awaited object has changed, so the step will read it again.
    Changed,
    /// The store no longer has the step's Python environment.
    EnvironmentGone,
}

impl StepInputs {
    pub fn get(&self, step: &str) -> Option<&Inputs> {
        match self.state(step) {
            Some(ReadState::Ready(inputs)) => Some(inputs),
            _ => None,
        }
    }

    /// Starts a read if one is needed. Returns whether every object that the step refers to exists.
    pub fn request(
        &mut self,
        job: &JobRef,
        step: &StepPlan,
        extras: Extras,
        purpose: ReadPurpose,
        reads: &mut Vec<ReadRequest>,
        alarm: &mut Alarm,
    ) -> bool {
        match self.state(&step.name) {
            Some(ReadState::Ready(_)) => return true,
            Some(ReadState::Checked) if purpose != ReadPurpose::Launch && extras.images.is_empty() => return true,
            Some(ReadState::Requested { .. }) => return false,
            Some(ReadState::Invalid { retry_at }) if !alarm.due(*retry_at) => return false,
            Some(ReadState::Checked | ReadState::Invalid { .. }) | None => {}
        }
        let mut names = references::wanted(step);
        names.extend(extras.uploads.iter().map(|digest| (references::upload_kind(step), digest.clone())));
        names.extend(extras.artifacts.iter().map(WantedArtifact::reference_name));
        names.extend(extras.images.iter().map(|question| question.lookup.reference_name()));
        names.extend(extras.python.names());
        if !names.is_empty() {
            self.ask(job, step, Wanted::Contents { names, purpose }, extras, reads);
            return false;
        }
        if purpose == ReadPurpose::Launch {
            let literal = references::resolve(step, &References::new()).unwrap_or_default();
            self.set(&step.name, ReadState::Ready(Box::new(literal.inputs)));
        }
        true
    }

    /// What the image proxy has to be asked before the step may join the queue.
    pub fn image_questions(&self, plan: &StepPlan, step: &StepStatus) -> Vec<Question> {
        images::questions(plan, step, self.failed_pulls.contains(&plan.name))
    }

    pub fn pull_failed(&mut self, step: &str) {
        if !self.failed_pulls.iter().any(|known| known == step) {
            self.failed_pulls.push(step.into());
        }
    }

    /// `what` and `change` are those of `ReadResult::Missing`.
    pub fn await_change(
        &mut self,
        job: &JobRef,
        step: &StepPlan,
        what: &str,
        change: Wanted,
        reads: &mut Vec<ReadRequest>,
    ) {
        self.ask(job, step, change, Extras::default(), reads);
        if let Some(read) = self.reads.last_mut() {
            read.missing = Some(what.into());
        }
    }

    /// The object that the step waits for.
    pub fn missing(&self, step: &str) -> Option<&str> {
        self.reads.iter().find(|read| read.step == step)?.missing.as_deref()
    }

    fn ask(&mut self, job: &JobRef, step: &StepPlan, wanted: Wanted, extras: Extras, reads: &mut Vec<ReadRequest>) {
        self.last_request += 1;
        let is_for_launch = matches!(wanted, Wanted::Contents { purpose: ReadPurpose::Launch, .. });
        self.set(&step.name, ReadState::Requested { number: self.last_request, is_for_launch, extras });
        let ticket = ReadTicket { job: job.uid.clone(), number: self.last_request };
        reads.push(ReadRequest { ticket, namespace: job.namespace.clone(), wanted });
    }

    /// The step that still waits for this request, if any does.
    pub fn requester(&self, number: u64) -> Option<&str> {
        let is_it = |read: &&Read| matches!(read.state, ReadState::Requested { number: own, .. } if own == number);
        self.reads.iter().find(is_it).map(|read| read.step.as_str())
    }

    /// Keeps the inputs if they are complete and a launch asked for them.
    pub fn take_answer(&mut self, step: &StepPlan, answer: ReadAnswer) -> ReadResult {
        let invalid = |problem| ReadResult::Invalid { reason: Reason::InvalidReference, problem };
        let (is_for_launch, extras) = match self.state(&step.name) {
            Some(ReadState::Requested { is_for_launch, extras, .. }) => (*is_for_launch, extras.clone()),
            _ => (false, Extras::default()),
        };
        self.forget(&step.name);
        let found = match answer {
            ReadAnswer::Contents(found) => found,
            ReadAnswer::Changed => return ReadResult::Changed,
            ReadAnswer::TooLarge => {
                return invalid(format!(
                    "refers to Secrets and ConfigMaps that hold over {} MiB together; put the keys that it uses into \
                     smaller ones",
                    MAX_REFERENCED_BYTES >> 20
                ));
            }
            ReadAnswer::Unreadable { name, why } => {
                let what = match name.0 {
                    ReferenceKind::Image => format!("the image {}: {why}", Lookup::from_reference_name(&name.1).image),
                    ReferenceKind::Upload | ReferenceKind::UploadArchive => {
                        format!("its upload, which cannot be read: {why}")
                    }
                    ReferenceKind::Artifact => format!("an artifact that it uses, which cannot be read: {why}"),
                    ReferenceKind::Secret | ReferenceKind::ConfigMap => {
                        format!("its Secrets and ConfigMaps, which cannot be read: {why}")
                    }
                };
                return ReadResult::Missing { what, change: Wanted::Change { name, from: Sighting::Unreadable(why) } };
            }
        };
        let mut resolved = match references::resolve(step, &found) {
            Ok(resolved) => resolved,
            Err(problem) => return invalid(problem),
        };
        if !extras.uploads.is_empty()
            && let Some(name) = references::upload(step)
        {
            let wants_earlier = extras.uploads.len() > 1;
            resolved.add_upload(name, wants_earlier, &found);
        }
        for wanted in &extras.artifacts {
            resolved.add_artifact(step, wanted, &found);
        }
        if let Some(Missing { name, description }) = resolved.missing {
            let from =
                found.get(&name).map_or(Sighting::Absent, |contents| Sighting::Version(contents.version.clone()));
            return ReadResult::Missing { what: description, change: Wanted::Change { name, from } };
        }
        let Some(python) = extras.python.take_from(&found) else { return ReadResult::EnvironmentGone };
        resolved.inputs.python = python;
        if let Err(problem) = program::check_size(step, &resolved.inputs) {
            return invalid(problem);
        }
        let image_digests = match images::answers(extras.images, &found) {
            Answers::Digests(digests) => digests,
            Answers::Refused(problem) => return ReadResult::Invalid { reason: Reason::ImagePullFailed, problem },
            Answers::Incomplete => return ReadResult::Changed,
        };
        if !image_digests.is_empty() {
            self.failed_pulls.retain(|other| *other != step.name);
        }
        let sources = step.python.as_ref().map(|_| Arc::new(Sources::new(step, &resolved.inputs)));
        // A mere check keeps no values, since one answer can reach thousands of waiting jobs at once.
        let state = if is_for_launch { ReadState::Ready(Box::new(resolved.inputs)) } else { ReadState::Checked };
        self.set(&step.name, state);
        if let Some(read) = self.reads.last_mut() {
            read.sources = sources;
            if step.results().is_cached {
                read.key_parts = Parts::of_references(step, &found);
            }
        }
        ReadResult::Complete { secret_versions: references::secret_versions(step, &found), image_digests }
    }

    pub fn retry_later(&mut self, step: &str, now: Uptime) {
        self.set(step, ReadState::Invalid { retry_at: now + RETRY_PERIOD });
    }

    /// Drops the step's values, and remembers only that they were complete.
    pub fn drop_values(&mut self, step: &str) {
        if let Some(read) =
            self.reads.iter_mut().find(|read| read.step == step && matches!(read.state, ReadState::Ready(_)))
        {
            read.state = ReadState::Checked;
        }
    }

    /// Call this only once `request` has returned true.
    pub fn key_parts(&self, step: &StepPlan) -> Parts {
        match self.reads.iter().find(|read| read.step == step.name && read.key_parts != Parts::default()) {
            Some(read) => read.key_parts.clone(),
            None => Parts::of_references(step, &References::new()),
        }
    }

    /// Call this only once `request` has returned true.
    pub fn python_sources(&self, step: &StepPlan) -> Arc<Sources> {
        let read = self.reads.iter().find(|read| read.step == step.name);
        read.and_then(|read| read.sources.clone()).unwrap_or_else(|| {
            let literal = references::resolve(step, &References::new()).unwrap_or_default();
            Arc::new(Sources::new(step, &literal.inputs))
        })
    }

    pub fn forget(&mut self, step: &str) {
        self.keep_only(|other| other != step);
    }

    pub fn keep_only(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.reads.retain(|read| is_kept(&read.step));
        self.reads.shrink_to_fit();
    }

    fn state(&self, step: &str) -> Option<&ReadState> {
        self.reads.iter().find(|read| read.step == step).map(|read| &read.state)
    }

    fn set(&mut self, step: &str, state: ReadState) {
        self.reads.retain(|read| read.step != step);
        self.reads.reserve_exact(1);
        self.reads.push(Read { step: step.into(), state, key_parts: Parts::default(), sources: None, missing: None });
    }
}
