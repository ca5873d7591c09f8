//! Prometheus metrics. No label names a job, so the number of series does not grow with the number of jobs.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use tokio::time::Instant;

use gpujob_core::engine_io::{Gauges, Measurement};

/// A family of metrics with one label.
type Labelled<M> = Family<[(&'static str, String); 1], M>;

const PHASES: [&str; 5] = ["Pending", "Running", "Suspended", "Succeeded", "Failed"];

pub struct Metrics {
    registry: Registry,
    leader: Gauge,
    connected: Gauge,
    quarantined: Gauge,
    jobs: Labelled<Gauge>,
    waiting: Labelled<Gauge>,
    gpus: Labelled<Gauge>,
    gpu_seconds: Labelled<Counter<f64, AtomicU64>>,
    idle_gpus: Labelled<Gauge>,
    measured_gpu_seconds: Labelled<Counter>,
    idle_gpu_seconds: Labelled<Counter>,
    reclaimed_tasks: Labelled<Counter>,
    failures: Labelled<Counter>,
    offers: Labelled<Counter>,
    saved_bytes: Labelled<Counter>,
    cache_lookups: Labelled<Counter>,
    queue_wait: Histogram,
    launch_latency: Histogram,
    last_sample: Mutex<Option<Sample>>,
}

/// The gauges as they were last set. GPU seconds are counted from one sample to the next.
struct Sample {
    taken: Instant,
    gauges: Gauges,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("gpujob");
        let histogram = |first, factor, count| Histogram::new(exponential_buckets(first, factor, count));
        let (queue_wait, launch_latency) = (histogram(1.0, 4.0, 10), histogram(0.005, 2.0, 12));
        registry.register("queue_wait_seconds", "From joining the queue to the launch", queue_wait.clone());
        registry.register("launch_latency_seconds", "From an offer to its launch", launch_latency.clone());
        Self {
            leader: register(&mut registry, "leader", "1 on the replica that leads"),
            connected: register(&mut registry, "mesos_connected", "1 while subscribed to a Mesos master"),
            quarantined: register(&mut registry, "quarantined_agents", "Agents that are quarantined"),
            jobs: register(&mut registry, "jobs", "GpuJobs by phase"),
            waiting: register(&mut registry, "waiting_jobs", "Unfinished GpuJobs without a task, by reason"),
            gpus: register(&mut registry, "gpus_held", "GPUs that tasks hold"),
            gpu_seconds: register(&mut registry, "gpu_seconds", "GPUs multiplied by the seconds they were held"),
            idle_gpus: register(&mut registry, "gpus_idle", "GPUs of tasks whose GPUs are all idle"),
            measured_gpu_seconds: register(&mut registry, "gpu_measured_seconds", "GPU seconds that were measured"),
            idle_gpu_seconds: register(&mut registry, "gpu_idle_seconds", "GPU seconds that were measured and idle"),
            reclaimed_tasks: register(&mut registry, "reclaimed_tasks", "Tasks that were stopped for their idle GPUs"),
            failures: register(&mut registry, "attempt_failures", "Attempts that failed or were lost"),
            offers: register(&mut registry, "offers", "Offers answered, as used or declined"),
            saved_bytes: register(&mut registry, "saved_bytes", "Bytes of artifacts and changed files that were saved"),
            cache_lookups: register(&mut registry, "cache_lookups", "Lookups in the cache, as hit or miss"),
            queue_wait,
            launch_latency,
            last_sample: Mutex::default(),
            registry,
        }
    }
}

impl Metrics {
    pub fn record(&self, measurement: Measurement) {
        match measurement {
            Measurement::Launched { queued, latency } => {
                self.queue_wait.observe(queued.as_secs_f64());
                self.launch_latency.observe(latency.as_secs_f64());
            }
            Measurement::Failed { reason } => {
                self.failures.get_or_create(&[("reason", reason.to_string())]).inc();
            }
            Measurement::OffersAnswered { used, unused } => {
                self.offers.get_or_create(&[("answer", "used".into())]).inc_by(used);
                self.offers.get_or_create(&[("answer", "declined".into())]).inc_by(unused);
            }
            Measurement::GpusMeasured { namespace, measured_seconds, idle_seconds } => {
                let labels = [("job_namespace", namespace)];
                self.measured_gpu_seconds.get_or_create(&labels).inc_by(measured_seconds);
                self.idle_gpu_seconds.get_or_create(&labels).inc_by(idle_seconds);
            }
            Measurement::Reclaimed { namespace } => {
                self.reclaimed_tasks.get_or_create(&[("job_namespace", namespace)]).inc();
            }
        }
    }

    pub fn count_saved_bytes(&self, namespace: &str, bytes: u64) {
        self.saved_bytes.get_or_create(&[("job_namespace", namespace.into())]).inc_by(bytes);
    }

    pub fn count_cache_lookup(&self, result: &str) {
        self.cache_lookups.get_or_create(&[("result", result.into())]).inc();
    }

    /// A standby passes `None` and reports no jobs, so that a sum over the replicas counts each job once.
    pub fn set_gauges(&self, gauges: Option<Gauges>) {
        let Ok(mut last_sample) = self.last_sample.lock() else { return };
        if let Some(sample) = last_sample.take() {
            self.add_gpu_seconds_since(&sample);
        }
        self.jobs.clear();
        self.waiting.clear();
        self.gpus.clear();
        self.idle_gpus.clear();
        let Some(gauges) = gauges else {
            self.leader.set(0);
            self.connected.set(0);
            self.quarantined.set(0);
            return;
        };
        self.set_leader_gauges(&gauges);
        *last_sample = Some(Sample { taken: Instant::now(), gauges });
    }

    fn add_gpu_seconds_since(&self, sample: &Sample) {
        let seconds = sample.taken.elapsed().as_secs_f64();
        for (namespace, gpus) in &sample.gauges.gpus_by_namespace {
            self.gpu_seconds.get_or_create(&[("job_namespace", namespace.clone())]).inc_by(*gpus as f64 * seconds);
        }
    }

    fn set_leader_gauges(&self, gauges: &Gauges) {
        self.leader.set(1);
        self.connected.set(gauges.connected.into());
        self.quarantined.set(gauges.quarantined_agents.try_into().unwrap_or(i64::MAX));
        for phase in PHASES {
            let count = gauges.jobs_by_phase.get(phase).copied().unwrap_or(0);
            self.jobs.get_or_create(&[("phase", phase.into())]).set(count);
        }
        for (reason, count) in &gauges.waiting_by_reason {
            self.waiting.get_or_create(&[("reason", reason.clone())]).set(*count);
        }
        for (namespace, gpus) in &gauges.gpus_by_namespace {
            let count = i64::try_from(*gpus).unwrap_or(i64::MAX);
            let labels = [("job_namespace", namespace.clone())];
            self.gpus.get_or_create(&labels).set(count);
            // The counters start at zero, since Prometheus sees no increase in the first value of a series.
            for counter in [&self.measured_gpu_seconds, &self.idle_gpu_seconds, &self.reclaimed_tasks] {
                counter.get_or_create(&labels).inc_by(0);
            }
        }
        for (namespace, gpus) in &gauges.idle_gpus_by_namespace {
            let count = i64::try_from(*gpus).unwrap_or(i64::MAX);
            self.idle_gpus.get_or_create(&[("job_namespace", namespace.clone())]).set(count);
        }
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_text::encode(&mut text, &self.registry);
        text
    }
}

fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unmeasured_namespace_has_no_count_of_idle_gpus() {
        let metrics = Metrics::default();
        metrics.set_gauges(Some(Gauges {
            gpus_by_namespace: [("measured".into(), 4), ("unknown".into(), 2)].into(),
            idle_gpus_by_namespace: [("measured".into(), 3)].into(),
            ..Gauges::default()
        }));
        metrics.record(Measurement::GpusMeasured {
            namespace: "measured".into(),
            measured_seconds: 60,
            idle_seconds: 45,
        });
        metrics.record(Measurement::Reclaimed { namespace: "measured".into() });
        let text = metrics.encode();
        for line in [
            r#"gpujob_gpus_idle{job_namespace="measured"} 3"#,
            r#"gpujob_gpu_measured_seconds_total{job_namespace="measured"} 60"#,
            r#"gpujob_gpu_idle_seconds_total{job_namespace="measured"} 45"#,
            r#"gpujob_reclaimed_tasks_total{job_namespace="measured"} 1"#,
            r#"gpujob_gpu_measured_seconds_total{job_namespace="unknown"} 0"#,
        ] {
            assert!(text.contains(line), "{line} is not in {text}");
        }
        assert!(!text.contains(r#"gpujob_gpus_idle{job_namespace="unknown"}"#), "{text}");
    }
}
