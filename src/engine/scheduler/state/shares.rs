//! What each namespace holds, what its GpuQuotas allow, and the share that follows from both.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::queue::Queue;
use crate::interface::{QueuePosition, Usage};
use gpujob_core::api::{GpuQuotaSpec, QuotaStatus, QuotaUsage};
use gpujob_core::engine_io::Effect;
use gpujob_core::model::amounts::{Amounts, Gpus, ResourceKind};
use gpujob_core::model::objects::QuotaObject;
use gpujob_core::model::time::{Alarm, Uptime, seconds};
use gpujob_core::plan::quota;

const REPORT_PERIOD: Duration = seconds(2);

#[derive(Default)]
pub struct Shares {
    /// By namespace, and then by name.
    quotas: BTreeMap<String, BTreeMap<String, QuotaObject>>,
    /// Only the namespaces that have a task are listed.
    by_namespace: BTreeMap<String, Total>,
    /// The GPUs that each namespace has held on average, in millionths.
    past_use: BTreeMap<String, u64>,
    /// The status of a GpuQuota may be out of date.
    is_report_stale: bool,
    next_report: Uptime,
}

#[derive(Clone, Copy, Default)]
struct Total {
    tasks: u64,
    amounts: Amounts,
}

/// What a namespace holds, divided by its weight. Shares are ordered by GPUs, and then by CPUs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share {
    gpus: u128,
    cpus: u128,
}

impl Share {
    /// `gpus` are in millionths, so that even a little past use breaks a tie.
    fn new(gpus: u64, cpus: u64, weight: u32) -> Self {
        // With 64 bits of fraction and weights of 32 bits, two different ratios never round to the same number.
        let ratio = |held: u64| (u128::from(held) << 64) / u128::from(weight.max(1));
        Self { gpus: ratio(gpus), cpus: ratio(cpus) }
    }
}

impl Shares {
    pub fn set_quotas(&mut self, quotas: Vec<QuotaObject>) {
        self.quotas.clear();
        for quota in quotas {
            self.set_quota(quota);
        }
    }

    pub fn set_quota(&mut self, quota: QuotaObject) {
        self.quotas.entry(quota.namespace.clone()).or_default().insert(quota.name.clone(), quota);
        self.is_report_stale = true;
    }

    pub fn remove_quota(&mut self, namespace: &str, name: &str) {
        let Some(quotas) = self.quotas.get_mut(namespace) else { return };
        quotas.remove(name);
        if quotas.is_empty() {
            self.quotas.remove(namespace);
        }
    }

    /// Replaces what one job of the namespace held `before` with what it holds now.
    pub fn replace_usage(&mut self, namespace: &str, before: Option<&Usage>, usage: &Usage) {
        // Report even if the usage is the same, since the job's waiting steps may have changed.
        self.is_report_stale = true;
        let mut total = self.by_namespace.remove(namespace).unwrap_or_default();
        if let Some(before) = before {
            total.tasks = total.tasks.saturating_sub(before.tasks.len() as u64);
            total.amounts = total.amounts.minus(before.amounts);
        }
        total.tasks += usage.tasks.len() as u64;
        total.amounts = total.amounts.plus(usage.amounts);
        if total.tasks > 0 {
            self.by_namespace.insert(namespace.into(), total);
        }
    }

    pub fn held_by(&self, namespace: &str) -> Amounts {
        self.by_namespace.get(namespace).map(|total| total.amounts).unwrap_or_default()
    }

    /// Why a namespace that holds `held` may not take `more`, as the words after the step's name. An unreadable quota
    /// allows nothing.
    pub fn refusal(&self, namespace: &str, held: Amounts, more: Amounts) -> Option<String> {
        let quotas = self.quotas.get(namespace)?;
        let after = held.plus(more);
        for QuotaObject { name, spec, .. } in quotas.values() {
            let caps = match quota::caps(spec) {
                Ok(caps) => caps,
                Err(problem) => return Some(format!("waits for GpuQuota {name} to be mended: {problem}")),
            };
            let is_exceeded = |kind: &ResourceKind| more[*kind] > 0 && after[*kind] > caps[*kind];
            let Some(kind) = quota::CAPPED.into_iter().find(is_exceeded) else { continue };
            let asked = format!("{} {}", kind.format(more[kind]), kind.name());
            let cap = kind.format(caps[kind]);
            if more[kind] > caps[kind] {
                return Some(format!("needs {asked}; GpuQuota {name} allows {cap} in all"));
            }
            return Some(format!(
                "waits for {asked}: the namespace is using too much of the {cap} that GpuQuota {name} allows"
            ));
        }
        None
    }

    /// The resource of which a namespace that holds `held` may not take `more`.
    pub fn exceeded_kind(&self, namespace: &str, held: Amounts, more: Amounts) -> Option<ResourceKind> {
        let is_refused =
            |kind: &ResourceKind| self.refusal(namespace, held, Amounts::default().with(*kind, more[*kind])).is_some();
        quota::CAPPED.into_iter().find(is_refused)
    }

    /// With `counts_past_use`, the GPUs that the namespace has held on average are added to those in `held`.
    pub fn share_of(&self, namespace: &str, held: Amounts, counts_past_use: bool) -> Share {
        let past_use = if counts_past_use { self.past_use.get(namespace).copied().unwrap_or(0) } else { 0 };
        let gpus = held.gpus().millionths().saturating_add(past_use);
        Share::new(gpus, held[ResourceKind::Cpu], self.weight(namespace))
    }

    pub fn set_past_use(&mut self, average_gpus: &BTreeMap<String, f64>) {
        self.past_use = average_gpus.iter().map(|(namespace, gpus)| (namespace.clone(), (gpus * 1e6) as u64)).collect();
    }

    pub fn are_gpus_held(&self) -> bool {
        self.by_namespace.values().any(|total| total.amounts.has_gpus())
    }

    /// The share of each namespace if `gpus` were divided by weight among those with tasks or waiting steps.
    pub fn even_share(&self, queue: &Queue, gpus: Gpus) -> Share {
        let active: BTreeSet<&str> = self.by_namespace.keys().map(String::as_str).chain(queue.namespaces()).collect();
        let weight = active.into_iter().map(|namespace| self.weight(namespace)).fold(0, u32::saturating_add);
        Share::new(gpus.millionths(), 0, weight)
    }

    fn weight(&self, namespace: &str) -> u32 {
        self.specs_of(namespace).filter_map(|spec| spec.weight).min().unwrap_or(1).max(1)
    }

    pub fn guaranteed_gpus(&self, namespace: &str) -> Gpus {
        let lowest = self.specs_of(namespace).filter_map(|spec| spec.guaranteed.as_ref()?.gpu).min();
        lowest.map_or(Gpus::NONE, Gpus::from_whole)
    }

    pub fn is_urgent(&self, job: &QueuePosition) -> bool {
        self.specs_of(&job.namespace).flat_map(|spec| &spec.urgent_jobs).any(|names| names.contains(&job.name))
    }

    pub fn namespaces_with_urgent_jobs(&self) -> impl Iterator<Item = &String> {
        let names_any = |spec: &GpuQuotaSpec| spec.urgent_jobs.as_ref().is_some_and(|names| !names.is_empty());
        self.quotas.keys().filter(move |namespace| self.specs_of(namespace).any(names_any))
    }

    pub fn has_any_guarantee(&self) -> bool {
        self.quotas.keys().any(|namespace| self.guaranteed_gpus(namespace) > Gpus::NONE)
    }

    fn specs_of(&self, namespace: &str) -> impl Iterator<Item = &GpuQuotaSpec> {
        let quotas = self.quotas.get(namespace).into_iter().flat_map(BTreeMap::values);
        quotas.filter_map(|quota| quota.spec.as_ref().ok())
    }

    /// Writes the status of each GpuQuota that is out of date, and repeats the write until the watch shows it stored.
    pub fn report(&mut self, queue: &Queue, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        if !self.is_report_stale || self.quotas.is_empty() || !alarm.due(self.next_report) {
            return;
        }
        self.is_report_stale = false;
        self.next_report = alarm.now.uptime + REPORT_PERIOD;
        for (namespace, quotas) in &self.quotas {
            let used = self.by_namespace.get(namespace).copied().unwrap_or_default();
            let mut waiting = Total::default();
            for step in queue.line_of(namespace) {
                waiting.tasks += u64::from(step.count) * step.demand.task_count() as u64;
                waiting.amounts = waiting.amounts.plus(step.need_of_all());
            }
            for quota in quotas.values() {
                let message = quota::caps(&quota.spec).err().map(|problem| problem.to_string());
                let status = QuotaStatus { used: used.for_status(), waiting: waiting.for_status(), message };
                if Some(&status) != quota.status.as_ref() {
                    let (namespace, name) = (namespace.clone(), quota.name.clone());
                    effects.push(Effect::ReportQuota { namespace, name, status });
                    self.is_report_stale = true;
                    alarm.set(self.next_report);
                }
            }
        }
    }
}

impl Total {
    fn for_status(self) -> QuotaUsage {
        QuotaUsage {
            tasks: self.tasks,
            gpu: self.amounts.gpus().whole(),
            cpu: ResourceKind::Cpu.format(self.amounts[ResourceKind::Cpu]),
            memory: ResourceKind::Memory.format(self.amounts[ResourceKind::Memory]),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::interface::LiveTask;
    use crate::scheduler::testing::*;

    #[test]
    fn namespaces_get_gpus_by_their_shares_and_within_their_quotas() {
        for (case, held, past_use, quota, granted) in [
            ("equals", 0, 0.0, "{}", [3, 3]),
            ("what is held counts", 4, 0.0, "{}", [1, 5]),
            ("past use counts", 0, 2.0, "{}", [2, 4]),
            ("a weight", 0, 0.0, "weight: 2", [4, 2]),
            ("a cap", 0, 0.0, "gpu: 1", [1, 5]),
            ("a cap that is used up", 1, 0.0, "gpu: 1", [0, 6]),
            ("a cap on CPUs", 0, 0.0, "cpu: 2", [2, 4]),
            ("a cap that cannot be read", 0, 0.0, "memory: lots", [0, 6]),
        ] {
            let arrays = ["first/a", "second/a"].map(|name| job(name, 1, 1).with(|step| step.count = 10));
            let mut scheduler = scheduler("x", &arrays);
            start(&mut scheduler, "first/b", LiveTask { amounts: amounts(held, held), ..LiveTask::default() });
            scheduler.set_past_use(&[("first".into(), past_use)].into());
            set_quota(&mut scheduler, "first", quota);
            let grants = round(&mut scheduler, &[offer("x", 6, 8)]);
            assert_eq!(["first", "second"].map(|namespace| grants.matches(namespace).count()), granted, "{case}");
        }
    }
}
