//! What a ready step wants of the scheduler: what its next task needs, and how many such tasks it can take.
//!
//! A running job and the forecast both ask here, so that the two agree.

use super::array::{self, Limits};
use crate::interface::StepRequest;
use crate::jobs::attempts::environment;
use crate::jobs::attempts::launch_gate::Purpose;
use crate::jobs::workspace::{self, Setup};
use gpujob_core::api::{JobStatus, MAX_PARALLELISM, Reason, StepStatus, StopReason, TaskRecord};
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::demand::{Demand, Gang, Group, Shape};
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::time::{Alarm, Moment, seconds};
use gpujob_core::plan::{GangPlan, Plan, StepPlan};

pub struct NextTask {
    pub demand: Demand,
    pub setup: Setup,
    pub builds_environment: bool,
}

impl NextTask {
    /// `count` comes from `count_launches`. A task that sets up the workspace is launched alone.
    pub fn request(self, step: &StepStatus, count: u32, now: Moment) -> StepRequest {
        let has_tasks = step.live_task().is_some();
        let is_exclusive = self.setup != Setup::None;
        let most = match (is_exclusive, has_tasks) {
            (false, _) if self.builds_environment => u32::from(environment::may_build(step)),
            (false, _) => count,
            (true, false) => 1,
            (true, true) => 0,
        };
        let queued = step.queued_time.as_ref().map_or(now, Moment::from);
        StepRequest {
            reclaimed_after: seconds(step.reclaimed_after_seconds.unwrap_or(0)),
            step: step.name.clone(),
            demand: self.demand,
            count: count.min(most),
            has_tasks,
            is_exclusive,
            queued,
        }
    }
}

/// How many indexes each array among the `ready` steps may have under way. The arrays share one limit, since every
/// index under way takes room in status.
pub fn parallelism_per_array(plan: &Plan, ready: &[usize]) -> u32 {
    let arrays = ready.iter().filter(|position| plan.steps[**position].array().is_some()).count();
    MAX_PARALLELISM / arrays.max(1) as u32
}

/// How many launches the step at `position` could take now. An array that has nothing left to run is ended.
pub fn count_launches(
    status: &mut JobStatus,
    plan: &Plan,
    step_plan: &StepPlan,
    position: usize,
    parallelism: u32,
    alarm: &mut Alarm,
) -> u32 {
    let Some(array) = step_plan.array() else { return u32::from(status.steps[position].live_task().is_none()) };
    let limits = Limits::new(status, plan, position, parallelism);
    array::advance(&mut status.steps[position], array, &limits, &status.past_attempts, alarm)
}

/// Gives `None` while an earlier run's volume is still being destroyed.
pub fn next_task(job: &JobUid, status: &JobStatus, plan: &Plan, position: usize) -> Option<NextTask> {
    let step_plan = &plan.steps[position];
    let step = &status.steps[position];
    let purpose = Purpose::of_next_task(step_plan, position, plan, status);
    if matches!(purpose, Purpose::Environment) {
        let of_worker = with_grown_memory(&step_plan.first_worker().shape, step.grown_memory_mib);
        let demand = environment::demand_of_build(step, step_plan, of_worker);
        return Some(NextTask { demand, setup: Setup::None, builds_environment: true });
    }
    let last_failure = status.past_attempts.iter().rfind(|task| task.step == step_plan.name && has_failed(task));
    let mut demand = Demand {
        shape: with_grown_memory(&step_plan.shape, step.grown_memory_mib),
        site: workspace::site(job, status, plan)?,
        gang: None,
        time_limit: step_plan.timeout.map(|timeout| timeout + step_plan.grace),
        grace_if_preempted: plan.preemptible.then_some(step_plan.grace),
        avoid: last_failure.map(|task| task.agent_id.clone()),
        reporter: None,
    };
    let preparation = if let Purpose::Workspace(preparation) = &purpose { Some(preparation) } else { None };
    if let Some(preparation) = preparation {
        // The preparation runs where the gang's workers may, since a shared path may be mounted only on those agents.
        demand.shape.rules = step_plan.first_worker().shape.rules.clone();
        demand.shape = preparation.shape(&demand.shape);
    } else if let Some(gang) = step_plan.gang() {
        let gang = gang_demand(gang, step, &demand);
        demand = demand.with_gang(gang);
    }
    Some(NextTask { setup: Setup::of(&demand.site, preparation), demand, builds_environment: false })
}

/// `common` is the part of the demand that all members share.
fn gang_demand(gang: &GangPlan, step: &StepStatus, common: &Demand) -> Gang {
    let mut groups = Vec::new();
    for group in &gang.groups {
        let grown = match (&group.name, &step.grown_memory_mib_by_group) {
            (Some(name), Some(by_group)) => by_group.get(name).copied(),
            _ => step.grown_memory_mib,
        };
        // Each member has one port at which the others can reach it.
        let member = common.with_shape(with_grown_memory(&group.member.shape, grown).with_more_ports(1));
        groups.push(Group { name: group.name.clone(), count: group.count as usize, member });
    }
    Gang { groups, is_spread: gang.is_of_nodes(), same_attribute: gang.same_attribute.clone() }
}

fn with_grown_memory(shape: &Shape, grown_mib: Option<u64>) -> Shape {
    let memory = shape.need[ResourceKind::Memory].max(grown_mib.unwrap_or(0).saturating_mul(1000));
    Shape { need: shape.need.with(ResourceKind::Memory, memory), ..shape.clone() }
}

/// Whether the next attempt should avoid this attempt's agent. A stop for a suspension or an edit does not count.
fn has_failed(attempt: &TaskRecord) -> bool {
    matches!(attempt.stop_reason, None | Some(StopReason::Timeout | StopReason::Hung))
        && attempt.reason != Some(Reason::Continued)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{live_task, one_step, status_of, workflow};

    #[test]
    fn a_shared_workspace_is_prepared_where_the_groups_may_run() {
        let step = "a, image: i, groups: [{name: g, agentSelector: {pool: gpu}}]";
        let plan = workflow(&[step], "workspace: {sharedPath: /shared}");
        let demand = next_task(&"uid".into(), &status_of(&plan), &plan, 0).unwrap().demand;
        assert_eq!((demand.task_count(), demand.gang.is_some(), demand.shape.rules.len()), (1, false, 1));
    }

    #[test]
    fn a_first_build_runs_where_its_step_could_and_a_further_one_on_its_host_alone() {
        let groups = "groups: [{name: w, resources: {gpu: 2, memory: 64Gi}, agentSelector: {pool: gpu}}, {name: h, helper: true}]";
        let plan = one_step(&format!("python: {{packages: []}}, {groups}"));
        let mut status = status_of(&plan);
        let first = next_task(&"uid".into(), &status, &plan, 0).unwrap().demand;
        assert!(!first.needs_gpus() && first.required_total().need.has_gpus() && first.task_count() == 1);

        status.steps[0].python.get_or_insert_default().build_on = Some("small".into());
        let further = next_task(&"uid".into(), &status, &plan, 0).unwrap().demand;
        let required = further.required_total();
        assert_eq!(Vec::from_iter(required.rules.iter().map(|rule| rule.values())), [["small"]]);
        assert_eq!((required.need.has_gpus(), required.need[ResourceKind::Memory]), (false, 1_024_000));
    }

    #[test]
    fn after_a_failed_build_the_next_waits_until_no_index_is_being_saved() {
        let plan = one_step("python: {packages: []}, array: {count: 2}");
        let mut status = status_of(&plan);
        let failed = TaskRecord { reason: Some(Reason::EnvironmentFailed), ..TaskRecord::default() };
        status.steps[0].python.get_or_insert_default().build = Some(failed.into());
        for (has_unsaved_results, count) in [(true, 0), (false, 1)] {
            let state = gpujob_core::api::TaskState::Ended;
            status.steps[0].tasks = vec![TaskRecord { has_unsaved_results, state, ..live_task("a") }];
            let next = next_task(&"uid".into(), &status, &plan, 0).unwrap();
            assert_eq!(next.request(&status.steps[0], 2, Moment(0)).count, count);
        }
    }

    #[test]
    fn only_a_failure_counts_against_an_agent() {
        let plan = one_step("");
        for (stop_reason, is_avoided) in [
            (None, true),
            (Some(StopReason::Timeout), true),
            (Some(StopReason::Suspended), false),
            (Some(StopReason::Edited), false),
            (Some(StopReason::DeadlineExceeded), false),
        ] {
            let mut status = status_of(&plan);
            status.past_attempts.push(TaskRecord { stop_reason: stop_reason.clone(), ..live_task("a") });
            let next = next_task(&"uid".into(), &status, &plan, 0).unwrap();
            assert_eq!(next.demand.avoid.is_some(), is_avoided, "{stop_reason:?}");
        }
    }
}
