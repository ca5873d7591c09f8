//! The two digests of a step, which are stored in status and tell what an edit of the spec has changed.
//!
//! Never change a key or the form of a value here, or an upgrade would treat untouched steps as edited.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::json_hash::json_hash;
use super::step::StepPlan;
use crate::api::{EnvVar, Fetch, GpuJobSpec, Group, Need, Operator, Step, When};
use crate::model::amounts::ResourceKind;
use crate::model::matching::Rule;

/// The digest of what the step does. When the digest changes, the step and its descendants run again.
///
/// `run_as_user` is the user that the spec names, if any. The controller's default user is not part of the digest.
pub fn work_hash(step: &Step, plan: &StepPlan, run_as_user: Option<&str>) -> String {
    // `once` is left out, since it belongs to the settings and changing it must not repeat a finished step.
    let downloads: Vec<Fetch> = plan.fetch.iter().map(|fetch| Fetch { once: None, ..Fetch::clone(fetch) }).collect();
    let env: BTreeMap<&str, &EnvVar> = plan.env.iter().map(|variable| (variable.name.as_str(), &**variable)).collect();
    // Only the `perIndex` needs are digested. Edits compare the other needs directly, so that writing out the default
    // need changes nothing.
    let per_index: BTreeSet<&str> =
        step.needs.iter().flatten().filter(|need| need.is_per_index()).map(Need::step).collect();
    let expressions = plan.expressions.as_ref().map(|expressions| &expressions.digests);
    json_hash(json!({
        "script": step.script,
        "command": step.command,
        "args": step.args,
        "image": plan.image,
        "python": plan.python.as_ref().map(|python| &python.declaration),
        "env": env,
        "envFrom": plan.env_from,
        "files": plan.files,
        "fetch": downloads,
        "volumes": plan.volumes,
        "runAsUser": run_as_user,
        "nodes": step.nodes,
        "groups": step.groups.iter().flatten().map(work_of_group).collect::<Vec<_>>(),
        "ports": step.ports,
        "array": step.array.is_some().then_some(true),
        "perIndex": per_index,
        "outputs": plan.outputs,
        "artifacts": plan.results().artifacts,
        "uses": plan.results().uses,
        "valuesFromArtifact": plan.results().values_from,
        "inputs": expressions.map(|digests| &digests.inputs),
        "valuesFrom": expressions.map(|digests| &digests.values_from),
    }))
}

/// Covers only the group's own fields. The step's digest covers what the group inherits.
fn work_of_group(group: &Group) -> String {
    let env: BTreeMap<&str, &EnvVar> =
        group.env.iter().flatten().map(|variable| (variable.name.as_str(), variable)).collect();
    json_hash(json!({
        "name": group.name,
        "count": group.count(),
        "helper": group.helper == Some(true),
        "script": group.script,
        "command": group.command,
        "args": group.args,
        "image": group.image,
        "env": env,
        "ports": group.ports,
    }))
}

fn settings_of_group(group: &Group, member: &StepPlan) -> String {
    json_hash(json!({
        "need": ResourceKind::ALL.map(|kind| member.shape.need[kind]),
        "sharedMemory": member.shared_memory_mib,
        "custom": member.shape.custom,
        "rules": member.shape.rules.iter().map(stored_form).collect::<Vec<_>>(),
        "readiness": group.readiness,
        "liveness": group.liveness,
    }))
}

/// The digest of how the step is run. When the digest changes, a failed step is tried again.
pub fn settings_hash(step: &Step, plan: &StepPlan, after_digest: Option<&str>) -> String {
    let groups = step.groups.iter().flatten().zip(plan.task_plans());
    let need = plan.shape.need;
    let rules: Vec<String> = plan.shape.rules.iter().map(stored_form).collect();
    json_hash(json!({
        "gpu": need[ResourceKind::Gpu],
        "memory": need[ResourceKind::Memory],
        "cpu": need[ResourceKind::Cpu],
        "disk": need[ResourceKind::Disk],
        "sharedMemory": plan.shared_memory_mib,
        "imagePullSecret": plan.image_pull_secret,
        "when": plan.when,
        "if": plan.expressions.as_ref().map(|expressions| &expressions.digests.condition),
        "timeout": plan.timeout.map(|timeout| timeout.as_secs()),
        "warning": plan.warning,
        "idleTimeout": plan.idle_timeout.map(|timeout| timeout.as_secs()),
        "queueTimeout": plan.queue_timeout.map(|timeout| timeout.as_secs()),
        "grace": plan.grace.as_secs(),
        "retries": plan.retries,
        "custom": plan.shape.custom,
        "imagePullPolicy": plan.image_pull_policy,
        "once": plan.downloads_once(),
        "upload": plan.upload,
        "cache": plan.results().is_cached.then_some(true),
        "saveChanges": plan.results().max_changed_bytes,
        "after": after_digest,
        "rules": rules,
        "groups": groups.map(|(group, member)| settings_of_group(group, member)).collect::<Vec<_>>(),
        "sameAttribute": step.same_attribute,
        "readiness": step.readiness,
        "liveness": step.liveness,
        "array": plan.array().map(|array| [array.parallelism, array.max_failed]),
        "onFailure": plan.array().is_some_and(|array| array.continues_after_failure).then_some("Continue"),
    }))
}

/// Gives `None` for a job without `after`.
pub fn of_after(spec: &GpuJobSpec) -> Option<String> {
    let conditions: BTreeMap<&String, When> =
        spec.after.iter().flatten().map(|after| (&after.job, after.when.unwrap_or_default())).collect();
    if conditions.is_empty() { None } else { Some(json_hash(json!(conditions))) }
}

/// A rule's text in the digest, such as `rack In r1, r2`. `Rule::describe` is not used, since its wording may change.
fn stored_form(rule: &Rule) -> String {
    let operator = match rule.operator() {
        Operator::In => "In",
        Operator::NotIn => "NotIn",
        Operator::Exists => "Exists",
        Operator::DoesNotExist => "DoesNotExist",
        Operator::Gt => "Gt",
        Operator::Lt => "Lt",
        Operator::Matches => "Matches",
    };
    let values = rule.values().join(", ");
    format!("{} {operator} {values}", rule.attribute()).trim_end().into()
}
