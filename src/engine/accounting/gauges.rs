use crate::interface::{JobView, Usage};
use gpujob_core::engine_io::Gauges;

#[derive(Default)]
pub struct GaugeCache {
    /// The counts are kept until a job changes, because counting looks at every job.
    counted: Option<Gauges>,
}

impl GaugeCache {
    pub fn invalidate(&mut self) {
        self.counted = None;
    }

    /// `jobs` pairs each job with the usage of its live tasks, if it has any.
    pub fn get<'a>(&mut self, jobs: impl Iterator<Item = (JobView<'a>, Option<&'a Usage>)>) -> Gauges {
        self.counted.get_or_insert_with(|| count(jobs)).clone()
    }
}

fn count<'a>(jobs: impl Iterator<Item = (JobView<'a>, Option<&'a Usage>)>) -> Gauges {
    let mut gauges = Gauges::default();
    for (job, usage) in jobs {
        let gpus = usage.map_or(0, |usage| usage.amounts.gpus().whole());
        *gauges.gpus_by_namespace.entry(job.id.namespace.clone()).or_default() += gpus;
        let Some(status) = job.status else { continue };
        if let Some(phase) = status.phase {
            *gauges.jobs_by_phase.entry(format!("{phase:?}")).or_default() += 1;
        }
        if usage.is_none()
            && !status.is_finished()
            && let Some(step) = status.first_unfinished_step()
            && let Some(reason) = &step.reason
        {
            *gauges.waiting_by_reason.entry(reason.to_string()).or_default() += 1;
        }
    }
    gauges
}
