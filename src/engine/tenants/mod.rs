//! Keeps namespaces that do not trust each other apart on the agents.
//!
//! A Unix user serves only the first namespace that used it, because tasks of one user can read and kill each other. An
//! image that one namespace pulled with a login is pulled again for other namespaces, because an agent gives its copy
//! to any task. These first uses are stored in the history before the first task that depends on them is launched. A
//! namespace that is deleted and created again is a new tenant.

mod namespaces;

use self::namespaces::Namespaces;
use super::interface::Wait;
use gpujob_core::api::Reason;
use gpujob_core::model::history::FirstUses;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::{StepPlan, program};

const SEVERAL: &str = "*";
/// Appended to a deleted namespace's name in the first uses, once a new namespace has taken that name.
const DELETED: &str = " (deleted)";
/// Past this many images pulled with a login, every image counts as such, since the history must fit in a ConfigMap.
const MAX_PRIVATE_IMAGES: usize = 500;
/// A longer image name is cut to its end. That can only cause extra pulls.
const MAX_IMAGE_NAME_BYTES: usize = 100;

pub struct Tenants {
    policy: Policy,
    pub namespaces: Namespaces,
    /// Which namespace first used each Unix user and each image pulled with a login, as far as is known to be stored.
    stored: FirstUses,
    /// The stored first uses, and those that are still to be stored.
    wanted: FirstUses,
    has_new_uses: bool,
    progress: Progress,
    /// Why the history cannot be read or written.
    problem: Option<String>,
}

#[derive(PartialEq)]
enum Progress {
    HistoryAwaited,
    JobsAwaited,
    Complete,
}

pub enum Admission {
    Granted,
    /// The answer comes when the history has been read or written.
    Undecided,
    Refused(Wait),
}

impl Tenants {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            namespaces: Namespaces::default(),
            stored: FirstUses::default(),
            wanted: FirstUses::default(),
            has_new_uses: false,
            progress: Progress::HistoryAwaited,
            problem: None,
        }
    }

    /// Takes in the stored first uses after a read or a write. Returns whether a waiting step may now get another
    /// answer.
    pub fn history_seen(&mut self, seen: Result<&FirstUses, &String>) -> bool {
        if self.policy.trusts_all() {
            return false;
        }
        let problem = seen.err().cloned();
        let mut has_changed = problem != self.problem;
        self.problem = problem;
        let Ok(seen) = seen else { return has_changed };
        if self.progress == Progress::HistoryAwaited {
            self.progress = Progress::JobsAwaited;
        }
        has_changed |= self.stored != *seen;
        self.stored = seen.clone();
        // Stored first uses win, since another leader may have written them. Any that are not stored are written again.
        self.wanted.users.extend(seen.users.clone());
        self.wanted.namespaces_created.extend(seen.namespaces_created.clone());
        for (image, namespace) in &seen.private_images {
            self.add_private_image(image.clone(), namespace);
        }
        self.has_new_uses = self.wanted != self.stored;
        has_changed
    }

    pub fn awaits_jobs(&self) -> bool {
        self.progress == Progress::JobsAwaited
    }

    /// Records the first uses of jobs that have already launched tasks; earlier steps win. The history lacks those uses
    /// after an upgrade, a loss of the ConfigMap, or a time when all namespaces were trusted.
    pub fn jobs_seen<'a>(&mut self, steps: impl Iterator<Item = (&'a str, &'a StepPlan)>) {
        for (namespace, step) in steps {
            self.add_uses(namespace, step);
        }
        self.progress = Progress::Complete;
    }

    /// Says whether the step may be launched. Records the namespace as the first to use the step's Unix user, or an
    /// image pulled with a login, if that is new.
    pub fn admit(&mut self, job: &JobRef, job_created: Moment, step: &StepPlan) -> Admission {
        if self.policy.trusts_all() {
            return Admission::Granted;
        }
        let namespace_created = match self.namespaces.creation_time(job, job_created) {
            Ok(created) => created,
            Err(problem) => return undecided(problem.as_ref()),
        };
        if self.progress != Progress::Complete {
            return undecided(self.problem.as_ref());
        }
        let (namespace, user) = (&job.namespace, &step.user);
        self.note_creation_time(namespace, namespace_created);
        if let Some(first) = self.wanted.users.get(user).filter(|first| !self.is_trusted_with(namespace, first)) {
            let first_name = first.trim_end_matches(DELETED);
            let both = if first_name == namespace { namespace.clone() } else { format!("{first_name},{namespace}") };
            let detail = format!(
                "waits: the Unix user {user} serves the namespace {first}, and tasks of one user can read each other's files \
                 and Secrets; an administrator can give this namespace its own with --task-user {namespace}=USER, or let the \
                 two share with --trusted-namespaces {both}"
            );
            return Admission::Refused(Wait::new(Reason::SharedUser, detail));
        }
        self.add_uses(namespace, step);
        let Self { stored, wanted, .. } = self;
        let is_image_stored = |image: &str| stored.private_images.get(image) == wanted.private_images.get(image);
        let is_stored = stored.users.contains_key(user)
            && stored.namespaces_created.get(namespace) == wanted.namespaces_created.get(namespace)
            && private_images(step).all(|image| is_image_stored(&image) && is_image_stored(SEVERAL));
        if is_stored { Admission::Granted } else { undecided(self.problem.as_ref()) }
    }

    /// `first` is the namespace that first used a user or an image. A recreated namespace is trusted with its deleted
    /// namesake only if the name is listed as trusted.
    fn is_trusted_with(&self, namespace: &str, first: &str) -> bool {
        match first.strip_suffix(DELETED) {
            Some(name) if name == namespace => self.policy.lists_as_trusted(name),
            Some(name) => self.policy.are_trusted(namespace, name),
            None => self.policy.are_trusted(namespace, first),
        }
    }

    /// If the creation time has changed, marks the first uses under this name as those of a deleted namespace.
    fn note_creation_time(&mut self, namespace: &str, created: Moment) {
        let created = created.0 / 1000;
        let before = self.wanted.namespaces_created.get(namespace).copied();
        if before == Some(created) {
            return;
        }
        self.wanted.namespaces_created.insert(namespace.into(), created);
        self.has_new_uses = true;
        if before.is_some() {
            let owners = self.wanted.users.values_mut().chain(self.wanted.private_images.values_mut());
            owners.filter(|owner| *owner == namespace).for_each(|owner| *owner += DELETED);
        }
    }

    /// Whether an agent's copy of one of the step's images may have been pulled with another tenant's login.
    pub fn must_pull(&self, namespace: &str, step: &StepPlan) -> bool {
        let is_anothers = |image: &str| {
            self.wanted.private_images.get(image).is_some_and(|first| !self.is_trusted_with(namespace, first))
        };
        step.task_plans().filter_map(image_key).any(|image| is_anothers(&image) || is_anothers(SEVERAL))
    }

    /// Returns the first uses to store, if they have changed since the last call.
    pub fn take_new_uses(&mut self) -> Option<&FirstUses> {
        std::mem::take(&mut self.has_new_uses).then_some(&self.wanted)
    }

    fn add_uses(&mut self, namespace: &str, step: &StepPlan) {
        if !self.wanted.users.contains_key(&step.user) {
            self.wanted.users.insert(step.user.clone(), namespace.into());
            self.has_new_uses = true;
        }
        for image in private_images(step) {
            self.add_private_image(image, namespace);
        }
    }

    fn add_private_image(&mut self, image: String, namespace: &str) {
        let images = &self.wanted.private_images;
        let (image, owner) = match images.get(&image) {
            Some(first) if first == namespace || self.is_trusted_with(namespace, first) => return,
            Some(_) => (image, SEVERAL),
            None if images.len() >= MAX_PRIVATE_IMAGES => (SEVERAL.into(), SEVERAL),
            None => (image, namespace),
        };
        self.has_new_uses |=
            self.wanted.private_images.insert(image, owner.into()).is_none_or(|before| before != owner);
    }
}

/// `problem` says why the history or the namespace cannot be read or written, and becomes the step's message.
fn undecided(problem: Option<&String>) -> Admission {
    let Some(problem) = problem else { return Admission::Undecided };
    let detail = format!(
        "waits until the controller can tell which namespace its Unix user serves: {problem}; an administrator can allow \
         that, or let all namespaces share with --trusted-namespaces '*'"
    );
    Admission::Refused(Wait::new(Reason::SharedUser, detail))
}

fn private_images(step: &StepPlan) -> impl Iterator<Item = String> {
    step.task_plans().filter(|task| task.image_pull_secret.is_some()).filter_map(image_key)
}

fn image_key(task: &StepPlan) -> Option<String> {
    let mut name = program::repository(task.image.as_deref()?);
    Some(name.split_off(name.ceil_char_boundary(name.len().saturating_sub(MAX_IMAGE_NAME_BYTES))))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use gpujob_core::model::time::{Alarm, Now, Uptime};
    use gpujob_core::plan::Plan;

    fn step(fields: &str) -> Arc<StepPlan> {
        let spec = serde_yaml::from_str(&format!("steps: [{{name: a, script: x, {fields}}}]")).unwrap();
        Plan::new(&spec, &JobRef::default(), &Policy::unlimited()).unwrap().steps.remove(0)
    }

    fn tenants(trusted: &[&str]) -> Tenants {
        let trusted_namespaces = trusted.iter().map(|name| name.parse().unwrap()).collect();
        let mut tenants = Tenants::new(Policy { trusted_namespaces, ..Policy::default() });
        tenants.history_seen(Ok(&FirstUses::default()));
        tenants.jobs_seen([].into_iter());
        tenants
    }

    fn answer(tenants: &mut Tenants, namespace: &str, step: &StepPlan) -> String {
        answer_in(tenants, namespace, Moment(1000), step)
    }

    /// The namespace and the job were `created` at the same time.
    fn answer_in(tenants: &mut Tenants, namespace: &str, created: Moment, step: &StepPlan) -> String {
        let job = JobRef { namespace: namespace.into(), ..JobRef::default() };
        tenants.admit(&job, created, step);
        tenants.namespaces.start_lookups(&mut Vec::new(), &mut Alarm::new(Now { uptime: Uptime(0), wall: created }));
        tenants.namespaces.answered(namespace.into(), Ok(created), Uptime(0));
        match tenants.admit(&job, created, step) {
            Admission::Granted => "granted".into(),
            Admission::Undecided => "undecided".into(),
            Admission::Refused(wait) => wait.detail,
        }
    }

    fn store(tenants: &mut Tenants) {
        let uses = tenants.take_new_uses().unwrap().clone();
        assert!(tenants.history_seen(Ok(&uses)));
    }

    #[test]
    fn a_user_serves_its_first_namespace_once_that_is_stored() {
        let mut tenants = tenants(&["a", "friend"]);
        assert_eq!(["a", "friend"].map(|namespace| answer(&mut tenants, namespace, &step(""))), ["undecided"; 2]);
        store(&mut tenants);
        assert_eq!(["a", "friend"].map(|namespace| answer(&mut tenants, namespace, &step(""))), ["granted"; 2]);
        let refusal = answer(&mut tenants, "b", &step(""));
        assert!(refusal.contains("--task-user b=USER") && refusal.contains("--trusted-namespaces a,b"), "{refusal}");
        assert_eq!(answer(&mut tenants, "b", &step("runAsUser: other")), "undecided");
    }

    #[test]
    fn another_leaders_claim_wins_and_a_lost_history_is_written_again() {
        let mut tenants = tenants(&[]);
        answer(&mut tenants, "a", &step(""));
        tenants.history_seen(Ok(&FirstUses { users: [("nobody".into(), "b".into())].into(), ..FirstUses::default() }));
        assert!(answer(&mut tenants, "a", &step("")).contains("serves the namespace b"));
        tenants.history_seen(Ok(&FirstUses::default()));
        assert_eq!(tenants.take_new_uses().unwrap().users["nobody"], "b");
    }

    #[test]
    fn without_the_history_nothing_is_launched_and_the_step_says_why() {
        let mut tenants = Tenants::new(Policy::default());
        assert_eq!(answer(&mut tenants, "a", &step("")), "undecided");
        assert!(tenants.history_seen(Err(&"forbidden".into())));
        assert!(answer(&mut tenants, "a", &step("")).contains("forbidden"));
    }

    #[test]
    fn a_private_image_is_pulled_again_for_those_who_are_not_trusted() {
        let mut tenants = tenants(&["a", "friend"]);
        let private = |user| step(&format!("image: 'docker.io/lab/x:1', imagePullSecret: s, runAsUser: {user}"));
        answer(&mut tenants, "a", &private("a"));
        store(&mut tenants);
        let must_pull =
            |tenants: &Tenants, namespace, image| tenants.must_pull(namespace, &step(&format!("image: '{image}'")));
        assert!(must_pull(&tenants, "b", "registry-1.docker.io/lab/x:2") && !must_pull(&tenants, "b", "lab/public:1"));
        assert!(!must_pull(&tenants, "a", "docker.io/lab/x:1") && !must_pull(&tenants, "friend", "docker.io/lab/x:1"));

        // Once two namespaces name the image, both must pull it. Otherwise `a` could name it with a broken Secret, to
        // get the copy that `b` pulls.
        answer(&mut tenants, "b", &private("b"));
        assert!(must_pull(&tenants, "a", "docker.io/lab/x:1") && must_pull(&tenants, "b", "docker.io/lab/x:1"));
    }

    #[test]
    fn past_its_bound_every_image_counts_as_private() {
        let mut tenants = tenants(&[]);
        for number in 0..MAX_PRIVATE_IMAGES + 9 {
            tenants.add_private_image(format!("image-{number}"), "a");
        }
        assert_eq!(tenants.wanted.private_images.len(), MAX_PRIVATE_IMAGES + 1);
        assert!(tenants.must_pull("b", &step("image: 'public:1'")));
    }

    #[test]
    fn a_namespace_does_not_inherit_a_user_with_its_name_unless_that_name_is_trusted() {
        for (trusted, expected) in [(&[][..], "serves the namespace a (deleted)"), (&["a"], "granted")] {
            let mut tenants = tenants(trusted);
            for created in [Moment(1000), Moment(9000)] {
                answer_in(&mut tenants, "a", created, &step(""));
                store(&mut tenants);
            }
            let answer = answer_in(&mut tenants, "a", Moment(9000), &step(""));
            assert!(answer.contains(expected), "{answer}");
        }
    }
}
