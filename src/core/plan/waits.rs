//! How the jobs of one namespace wait for each other, by `after` and by `uses[].job`, and the cycles in those waits.

use std::collections::BTreeMap;

use super::job::Plan;
use crate::api::{FieldError, When};

/// A message names this many jobs of a cycle, since a cycle can have thousands.
const JOBS_NAMED: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wait {
    pub origin: Origin,
    pub job: String,
    /// `None` if the wait is for the end of the whole job.
    pub step: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The entry at this position in `spec.after`.
    After(usize),
    /// The `uses` of the step at this position.
    Step(usize),
}

impl Origin {
    fn field(self) -> String {
        match self {
            Self::After(position) => format!("spec.after[{position}]"),
            Self::Step(position) => format!("spec.steps[{position}].uses"),
        }
    }
}

pub fn of_after(plan: &Plan) -> impl Iterator<Item = Wait> {
    let entries = plan.after.iter().enumerate();
    entries.map(|(position, after)| Wait { origin: Origin::After(position), job: after.job.clone(), step: None })
}

/// The waits that a job is sure to have unless a step fails. A step that may be skipped may never wait.
pub fn certain(plan: &Plan) -> Vec<Wait> {
    let mut waits: Vec<Wait> = of_after(plan).collect();
    for (position, step) in plan.steps.iter().enumerate() {
        if step.when == When::Failed || step.expressions.as_ref().is_some_and(|own| own.has_condition()) {
            continue;
        }
        for used in &step.results().uses {
            if let Some(job) = used.job.clone() {
                waits.push(Wait { origin: Origin::Step(position), job, step: Some(used.source.step.clone()) });
            }
        }
    }
    waits
}

pub struct WaitingJob<'a> {
    pub plan: &'a Plan,
    pub waits: &'a [Wait],
}

/// One job's part in a cycle.
pub struct Deadlock<'a> {
    pub job: &'a str,
    pub origin: Origin,
    pub error: FieldError,
}

/// The end of a job, or of one of its steps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct End<'a> {
    job: &'a str,
    step: Option<&'a str>,
}

impl<'a> End<'a> {
    fn awaited_by(wait: &'a Wait) -> Self {
        Self { job: &wait.job, step: wait.step.as_deref() }
    }

    /// The waits of the end's own job that have to be over before this end can come.
    fn obstacles(self, jobs: &BTreeMap<&'a str, WaitingJob<'a>>) -> Vec<&'a Wait> {
        let Some(WaitingJob { plan, waits }) = jobs.get(self.job) else { return Vec::new() };
        let Some(step) = self.step else { return waits.iter().collect() };
        let Some(position) = plan.position(step) else { return Vec::new() };
        let is_in_the_way = |wait: &&Wait| match wait.origin {
            Origin::After(_) => true,
            Origin::Step(waiter) => waiter == position || plan.graph.node(position).ancestors.contains(waiter),
        };
        waits.iter().filter(is_in_the_way).collect()
    }
}

/// An end on the path of the search. The last of its `obstacles` is the one that the search is following.
struct Visit<'a> {
    end: End<'a>,
    obstacles: Vec<&'a Wait>,
}

/// Finds cycles until none would be left without them, in time that is linear in the waits. `jobs` is keyed by name.
pub fn find_deadlocks<'a>(jobs: &BTreeMap<&'a str, WaitingJob<'a>>) -> Vec<Deadlock<'a>> {
    let mut deadlocks = Vec::new();
    // Each end that the search has reached, with its place on the path for as long as it is on it.
    let mut places: BTreeMap<End, Option<usize>> = BTreeMap::new();
    let mut path: Vec<Visit> = Vec::new();
    let mut starts = jobs.values().flat_map(|job| job.waits);
    loop {
        let next = match path.last() {
            Some(visit) => visit.obstacles.last().copied(),
            None => starts.next(),
        };
        let Some(end) = next.map(End::awaited_by) else {
            let Some(left) = path.pop() else { return deadlocks };
            places.insert(left.end, None);
            continue;
        };
        match places.get(&end) {
            None => {
                places.insert(end, Some(path.len()));
                path.push(Visit { end, obstacles: end.obstacles(jobs) });
            }
            Some(&Some(place)) => {
                let cycle = path.split_off(place);
                places.extend(cycle.iter().map(|visit| (visit.end, None)));
                deadlocks.extend((0..cycle.len()).filter_map(|member| deadlock_of(&cycle, member)));
            }
            Some(None) => {
                if let Some(visit) = path.last_mut() {
                    visit.obstacles.pop();
                }
            }
        }
    }
}

fn deadlock_of<'a>(cycle: &[Visit<'a>], member: usize) -> Option<Deadlock<'a>> {
    let job = cycle[member].end.job;
    let origin = cycle[member].obstacles.last()?.origin;
    let mut names: Vec<String> =
        (0..cycle.len().min(JOBS_NAMED)).map(|offset| cycle[(member + offset) % cycle.len()].end.job.into()).collect();
    if cycle.len() > JOBS_NAMED {
        names.push(format!("{} more", cycle.len() - JOBS_NAMED));
    }
    let message =
        format!("makes jobs wait for each other ({} -> {job}); remove one of these waits", names.join(" -> "));
    Some(Deadlock { job, origin, error: FieldError::new(origin.field(), message) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ids::JobRef;
    use crate::plan::policy::Policy;

    /// The jobs are called a, b and so on. Each is given as its `after`, and the fields of its steps `one` and `two`.
    fn errors(specs: &[[&str; 3]]) -> Vec<String> {
        let plan = |[after, one, two]: &[&str; 3]| {
            let steps = format!("[{{name: one, script: x, {one}}}, {{name: two, script: x, {two}}}]");
            let spec = serde_yaml::from_str(&format!("{{after: [{after}], steps: {steps}}}")).unwrap();
            Plan::new(&spec, &JobRef::default(), &Policy::unlimited()).unwrap()
        };
        let plans: Vec<Plan> = specs.iter().map(plan).collect();
        let waits: Vec<Vec<Wait>> = plans.iter().map(certain).collect();
        let jobs = plans.iter().zip(&waits).map(|(plan, waits)| WaitingJob { plan, waits });
        let jobs = ["a", "b", "c"].into_iter().zip(jobs).collect();
        let mut errors: Vec<String> =
            find_deadlocks(&jobs).iter().map(|found| format!("{}: {}", found.job, found.error.path)).collect();
        errors.sort();
        errors
    }

    #[test]
    fn only_waits_that_block_each_other_are_a_cycle() {
        let uses = |job, step| format!("uses: [{{job: {job}, step: {step}, artifact: x}}]");
        let [a_one, a_two, b_one, b_two] = [uses("a", "one"), uses("a", "two"), uses("b", "one"), uses("b", "two")];
        let (apart, optional) = (format!("needs: [], {a_one}"), format!("when: Failed, {a_one}"));
        for (case, specs, expected) in [
            ("a chain", vec![["{job: b}", "", ""], ["{job: c}", "", ""], ["{job: d}", "", ""]], vec![]),
            (
                "a pair, and a job that waits for it",
                vec![["{job: b}", "", ""], ["{job: c}, {job: d}", "", ""], ["{job: d}, {job: b}", "", ""]],
                vec!["b: spec.after[0]", "c: spec.after[1]"],
            ),
            ("each other's earlier steps", vec![["", "", &b_one], ["", "", &a_one]], vec![]),
            (
                "each other's later steps",
                vec![["", &b_two, ""], ["", &a_two, ""]],
                vec!["a: spec.steps[0].uses", "b: spec.steps[0].uses"],
            ),
            ("another branch", vec![["", &b_one, ""], ["", "", &apart]], vec![]),
            (
                "both kinds",
                vec![["{job: b}", "", ""], ["", "", &a_one]],
                vec!["a: spec.after[0]", "b: spec.steps[1].uses"],
            ),
            ("a step that may be skipped", vec![["{job: b}", "", ""], ["", "", &optional]], vec![]),
        ] {
            assert_eq!(errors(&specs), expected, "{case}");
        }
    }
}
