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
use gpujob_core::model::demand::{Demand, Gang, Group, Shape, Site};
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
            (false, true) if self.builds_environment => u32::from(environment::may_build_beside_work(step)),
            (false, false) if self.builds_environment => 1,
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
    let builds_environment = matches!(purpose, Purpose::Environment);
    let last_failure = status.past_attempts.iter().rfind(|task| task.step == step_plan.name && has_failed(task));
    let mut demand = Demand {
        shape: with_grown_memory(&step_plan.shape, step.grown_memory_mib),
        site: if builds_environment { Site::Anywhere } else { workspace::site(job, status, plan)? },
        gang: None,
        time_limit: step_plan.timeout.map(|timeout| timeout + step_plan.grace),
        grace_if_preempted: plan.preemptible.then_some(step_plan.grace),
        avoid: last_failure.map(|task| task.agent_id.clone()),
        reporter: None,
    };
    let mut setup = Setup::of(&demand.site, None);
    match &purpose {
        Purpose::Environment => {
            let of_step = with_grown_memory(&step_plan.first_worker().shape, step.grown_memory_mib);
            demand.shape = environment::shape_of_build(step, &of_step);
            // A build has no time limit, is never preempted, and may be meant for the agent of the last failure.
            demand.avoid = None;
            demand.time_limit = None;
            demand.grace_if_preempted = None;
        }
        Purpose::Workspace(preparation) => {
            // The preparation runs where the gang's workers may, since a shared path may be mounted only on those agents.
            demand.shape.rules = step_plan.first_worker().shape.rules.clone();
            demand.shape = preparation.shape(&demand.shape);
            setup = Setup::of(&demand.site, Some(preparation));
        }
        Purpose::Work => {
            if let Some(gang) = step_plan.gang() {
                let gang = gang_demand(gang, step, &demand);
                demand = demand.with_gang(gang);
            }
        }
    }
    Some(NextTask { demand, setup, builds_environment })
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
