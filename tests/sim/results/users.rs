//! People who submit nearly equal jobs, edit them, and change what they refer to.

use super::history::{Edition, Job, Step};
use super::situations::Situation;
use super::work::{Form, JobWork, Link, position_of, upload};
use super::world::{NAMESPACES, World};
use gpujob_core::api::Reason;
use gpujob_core::model::ids::JobUid;

const MAX_JOBS: usize = 8;
const MAX_VALUES: usize = 4;

/// What an edit lets the engine do.
#[derive(Default)]
struct Consequence {
    /// These steps may run again after a success.
    repeats: Vec<usize>,
    /// What has failed may run again, and so may its descendants.
    resumes: bool,
}

impl World {
    pub fn create_job(&mut self) {
        let uid = JobUid::from(format!("job{}", self.audit.jobs.len()));
        let namespace = NAMESPACES[usize::from(self.random.u8(..5) == 0)];
        let mut work = self.usual_work.clone();
        if self.random.bool() {
            self.change_work(&mut work);
        }
        let neighbours = self.audit.jobs.iter().filter(|(_, job)| job.namespace == namespace && !job.is_deleted());
        if let Some(other) = self.random.choice(Vec::from_iter(neighbours.map(|(uid, _)| uid.clone()))) {
            match self.random.u8(..8) {
                0 => work.after = Some(other),
                1 if work.steps[0].artifact_path.is_some() => work.steps[0].link = Link::OtherJob(other),
                _ => {}
            }
        }
        self.kube.create_in(namespace, &uid, work.spec(), self.now);
        let steps = vec![Step { ready_since: self.now, ready_in: 1, ..Step::default() }; work.steps.len()];
        self.audit.jobs.insert(uid.clone(), Job { namespace: namespace.into(), steps, ..Job::default() });
        self.add_edition(&uid, 1, work);
    }

    fn add_edition(&mut self, uid: &JobUid, generation: i64, work: JobWork) {
        self.note(|| format!("{uid} at generation {generation} is {work:?}"));
        let namespace = self.audit.namespace_of(uid);
        work.upload.into_iter().for_each(|digest| namespace.space.add_tree(digest));
        namespace.claims.retain(|claim| claim.is_fulfilled || claim.job != *uid);
        self.audit.jobs.get_mut(uid).unwrap().editions.insert(generation, Edition { work, written: self.now });
    }

    /// Changes one thing that a result depends on. Each has few values, so that earlier work comes back.
    fn change_work(&mut self, work: &mut JobWork) -> Consequence {
        let position = self.random.usize(..work.steps.len());
        let mut changed = vec![position];
        let arrays = Vec::from_iter((0..work.steps.len()).filter(|position| {
            work.steps[*position].form == Form::Array && !matches!(work.steps[*position].link, Link::Lines(_))
        }));
        let step = &mut work.steps[position];
        match self.random.u8(..10) {
            0 | 1 => step.script ^= 1,
            2 => step.mode ^= 1,
            3 => step.file ^= 1,
            4 if step.artifact_path.is_some() => {
                step.artifact_path = Some(if step.artifact_path == Some("out") { "model" } else { "out" });
            }
            5 => {
                work.rate ^= 1;
                changed = (0..work.steps.len()).filter(|position| work.steps[*position].reads_rate).collect();
            }
            6 => {
                work.values[0] = if work.values[0] == "a" { "z" } else { "a" }.into();
                changed = arrays;
            }
            7 if work.values.len() < MAX_VALUES => {
                work.values.push(work.values.len().to_string());
                // An array keeps its indexes, and so does one that follows it by index.
                let follows_whole = |position: &usize| {
                    let link = &work.steps[*position].link;
                    !matches!(link, Link::Index(_)) && link.source().is_some_and(|source| arrays.contains(&source))
                };
                changed = (0..work.steps.len()).filter(follows_whole).collect();
            }
            _ => {
                work.upload = Some(upload(self.random.u8(..3)));
                return Consequence { resumes: true, ..Consequence::default() };
            }
        }
        Consequence {
            repeats: changed.into_iter().flat_map(|first| work.positions_from(first)).collect(),
            resumes: false,
        }
    }

    fn edit(&mut self, uid: &JobUid, work: JobWork, consequence: Consequence) {
        let job = self.audit.jobs.get_mut(uid).unwrap();
        let generation = job.generation() + 1;
        let is_new_retry = work.retry_id != job.latest_work().retry_id;
        for (position, step) in job.steps.iter_mut().enumerate() {
            let is_repeated = consequence.repeats.contains(&position);
            if is_repeated {
                step.repeated_in = generation;
            }
            if is_repeated || consequence.resumes {
                step.forced_in = None;
            }
            if is_new_retry && work.retry_from == Some(position) {
                (step.forced_in, step.was_ever_forced) = (Some(generation), true);
            }
        }
        if consequence.resumes {
            job.resumed_in = generation;
        }
        job.was_cancelled |= work.is_cancelled;
        self.kube.change(uid, |job| (job.generation, job.spec) = (generation, Ok(work.spec())));
        self.add_edition(uid, generation, work);
    }

    fn retry(&mut self, uid: &JobUid, from: Option<usize>) {
        let mut work = self.audit.jobs[uid].latest_work().clone();
        (work.retry_id, work.retry_from, work.is_cancelled) = (Some(self.random.u64(..).to_string()), from, false);
        let repeats = from.map(|first| work.positions_from(first)).unwrap_or_default();
        self.edit(uid, work, Consequence { repeats, resumes: true });
    }

    pub fn delete_job(&mut self, uid: &JobUid, is_forced: bool) {
        self.note(|| format!("{uid} is deleted"));
        self.audit.jobs.get_mut(uid).unwrap().deleted = Some(self.now);
        self.audit.namespace_of(uid).claims.retain(|claim| claim.is_fulfilled || claim.job != *uid);
        self.kube.change(uid, |job| {
            job.generation += 1;
            job.deleted.get_or_insert(self.now);
            if is_forced {
                job.finalizers.clear();
            }
        });
    }

    pub fn undeleted_jobs(&self) -> Vec<JobUid> {
        self.audit.jobs.iter().filter(|(_, job)| !job.is_deleted()).map(|(uid, _)| uid.clone()).collect()
    }

    pub fn act_as_a_user(&mut self) {
        let action = self.random.u8(..26);
        let uid = self.random.choice(self.undeleted_jobs());
        if (action < 5 || uid.is_none()) && self.audit.jobs.len() < MAX_JOBS {
            return self.create_job();
        }
        let Some(uid) = uid else { return };
        let mut work = self.audit.jobs[&uid].latest_work().clone();
        let position = self.random.usize(..work.steps.len());
        let mut consequence = Consequence::default();
        match action {
            0..12 => consequence = self.change_work(&mut work),
            12..15 => return self.change_reference(&self.audit.jobs[&uid].namespace.clone()),
            15 => {
                let push = self.audit.pushes.present() + 1;
                return self.audit.pushes.set(push, self.now);
            }
            16 | 17 => return self.retry(&uid, None),
            18 => return self.retry(&uid, Some(position)),
            19 | 20 => {
                work.run_id = Some(self.random.u64(..).to_string());
                consequence.repeats = (0..work.steps.len()).collect();
            }
            21 if work.steps[position].can_be_cached() => {
                work.steps[position].is_cached ^= true;
                consequence.resumes = true;
            }
            23 => work.is_cancelled = true,
            24 => {
                let is_forced = self.random.bool();
                return self.delete_job(&uid, is_forced);
            }
            _ => work.is_suspended ^= true,
        }
        self.edit(&uid, work, consequence);
    }

    /// Changes the ConfigMap or the Secret of a namespace.
    pub fn change_reference(&mut self, namespace: &str) {
        self.note(|| format!("a reference in {namespace} changes"));
        let namespace = self.audit.namespaces.get_mut(namespace).unwrap();
        if self.random.bool() {
            let setting = if namespace.setting.present() == "low" { "high" } else { "low" };
            namespace.setting.set(setting.into(), self.now);
        } else {
            let token = format!("{}+", namespace.token.present());
            namespace.token.set(token, self.now);
        }
        namespace.claims.retain(|claim| claim.is_fulfilled);
    }

    pub fn resume_suspended_jobs(&mut self) {
        for uid in self.undeleted_jobs() {
            let work = self.audit.jobs[&uid].latest_work().clone();
            if work.is_suspended {
                self.edit(&uid, JobWork { is_suspended: false, ..work }, Consequence::default());
            }
        }
    }

    /// Does what status says about an artifact that the store has lost, and cancels a job that waits for a lost job.
    pub fn follow_advice(&mut self) {
        for uid in self.undeleted_jobs() {
            let job = &self.audit.jobs[&uid];
            if job.status.observed_generation != job.generation() || job.status.is_finished() {
                continue;
            }
            let work = job.work().clone();
            let other = if let Link::OtherJob(other) = &work.steps[0].link { Some(other) } else { work.after.as_ref() };
            let has_lost_any = self.audit.namespaces[&job.namespace].space.has_lost_any();
            let waiting = job.status.steps.iter().find(|step| step.reason == Some(Reason::MissingReference));
            let message = waiting.and_then(|step| step.message.clone()).unwrap_or_default();
            if let Some((_, step)) = message.split_once("make it again with gpujob retry --from ") {
                assert!(has_lost_any, "{uid} lacks an artifact, although none was lost: {message}");
                self.audit.reached.insert(Situation::LostArtifactMadeAgain);
                self.retry(&uid, Some(position_of(step)));
            } else if other.is_some_and(|other| {
                has_lost_any && waiting.is_some()
                    || self.audit.jobs[other].is_deleted() && job.status.steps[0].reason == Some(Reason::WaitingForJob)
            }) {
                self.edit(&uid, JobWork { is_cancelled: true, ..work }, Consequence::default());
            }
        }
    }
}
