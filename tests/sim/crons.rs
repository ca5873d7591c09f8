//! GpuCronJobs on the engine's own clock. There is no Mesos, so a job either waits for ever or is invalid and fails.

use serde_json::{Value, json};

use super::kube::Kube;
use super::machine::{clocks, true_clocks};
use super::world::engine;
use gpujob_core::engine_io::{Effect, Input};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::CronObject;
use gpujob_core::model::time::{Jump, Moment, Now, seconds};
use gpujob_engine::Engine;

const ON_THE_MINUTE: Moment = Moment(1_800_000_000_000);

struct Schedule {
    now: Moment,
    skew: Jump,
    kube: Kube,
    engine: Engine,
    cron: CronObject,
    created: Vec<String>,
    stores_status: bool,
}

impl Schedule {
    fn every_minute(mut spec: Value, job: Value) -> Self {
        (spec["schedule"], spec["jobTemplate"]) = (json!("* * * * *"), json!({"spec": job}));
        let cron = CronObject {
            id: JobRef { uid: "cron".into(), namespace: "default".into(), name: "cron".into() },
            version: 1,
            generation: 1,
            created: ON_THE_MINUTE,
            deleted: false,
            template: spec["jobTemplate"].clone(),
            spec: Ok(serde_json::from_value(spec).unwrap()),
            status: Default::default(),
        };
        let mut schedule = Self {
            now: ON_THE_MINUTE,
            kube: Kube::default(),
            skew: Jump::default(),
            engine: engine(true_clocks(ON_THE_MINUTE)),
            cron,
            created: Vec::new(),
            stores_status: true,
        };
        schedule.restart();
        schedule
    }

    fn edit(&mut self, schedule: &str, time_zone: &str) {
        let spec = self.cron.spec.as_mut().unwrap();
        spec.schedule = schedule.into();
        spec.time_zone = Some(time_zone.into());
        self.cron.generation += 1;
        self.kube.watch.push_back(Input::CronJobSeen(Box::new(self.cron.clone())));
    }

    fn clocks(&self) -> Now {
        clocks(self.now, self.skew)
    }

    fn restart(&mut self) {
        self.engine = engine(self.clocks());
        self.kube.list();
        self.kube.watch.push_back(Input::CronJobs(vec![self.cron.clone()]));
    }

    fn wait(&mut self, count: u32) {
        for _ in 0..count {
            self.now = self.now + seconds(1);
            self.advance();
            while let Some(input) = self.kube.watch.pop_front() {
                self.engine.handle(self.clocks(), input);
                self.advance();
            }
        }
    }

    fn advance(&mut self) {
        for effect in self.engine.advance(self.clocks()) {
            match effect {
                Effect::Write { job, version, change, .. } => {
                    let result = self.kube.write(&job.uid, version, &change);
                    self.kube.watch.push_back(Input::Written { uid: job.uid, result });
                }
                Effect::CreateJob { name, template, .. } if !self.kube.jobs.contains_key(name.as_str()) => {
                    self.kube.create(&name, serde_json::from_value(template["spec"].clone()).unwrap(), self.now);
                    self.kube.watch.pop_back();
                    self.kube.change(&name, |job| job.owner = Some("cron".into()));
                    self.created.push(name);
                }
                Effect::Delete { job, .. } => drop(self.kube.change(&job.uid, |job| job.deleted = Some(self.now))),
                Effect::ReportCron { status, .. } if self.stores_status => {
                    self.cron.status = status;
                    self.kube.watch.push_back(Input::CronJobSeen(Box::new(self.cron.clone())));
                }
                _ => {}
            }
        }
    }
}

#[test]
fn restarts_on_the_minute_create_no_duplicate_even_of_a_job_with_a_ttl() {
    let mut schedule =
        Schedule::every_minute(json!({}), json!({"ttlSecondsAfterFinished": 0, "steps": [{"name": "invalid"}]}));
    schedule.stores_status = false;
    schedule.wait(58);
    for pause in [1, 1, 1, 5, 10] {
        schedule.restart();
        schedule.wait(pause);
    }
    assert_eq!((schedule.created.len(), schedule.kube.jobs.len()), (1, 1));
    schedule.stores_status = true;
    schedule.wait(20);
    assert_eq!((schedule.created.len(), schedule.kube.jobs.len()), (1, 0));
}

#[test]
fn five_hundred_missed_runs_give_one_and_the_history_keeps_the_latest() {
    let mut schedule =
        Schedule::every_minute(json!({"failedJobsHistoryLimit": 2}), json!({"steps": [{"name": "invalid"}]}));
    schedule.now = schedule.now + seconds(500 * 60);
    schedule.wait(30);
    assert_eq!(schedule.created.len(), 1);
    schedule.wait(180);
    assert_eq!(schedule.kube.jobs.keys().map(JobUid::as_str).collect::<Vec<_>>(), schedule.created[2..]);
}

#[test]
fn a_replacement_that_was_due_in_time_starts_however_long_the_old_job_takes_to_go() {
    let spec = json!({"concurrencyPolicy": "Replace", "startingDeadlineSeconds": 0});
    let mut schedule = Schedule::every_minute(spec, json!({"steps": [{"name": "a", "script": "x"}]}));
    schedule.wait(70);
    let old = schedule.created[0].clone();
    schedule.kube.change(&old, |job| job.finalizers = vec!["slow/task".into()]);
    schedule.wait(80);
    assert_eq!(schedule.created.len(), 1);
    schedule.kube.change(&old, |job| job.finalizers.clear());
    schedule.wait(5);
    assert_eq!(schedule.created.len(), 2);
}

#[test]
fn a_time_that_only_an_edit_has_put_in_the_past_starts_no_run() {
    // The clock starts at 08:00 UTC.
    for (schedule, zone) in [("1 9 * * *", "UTC"), ("1 8 * * *", "Atlantic/Azores")] {
        for is_down_meanwhile in [false, true] {
            let mut daily = Schedule::every_minute(json!({}), json!({"steps": [{"name": "invalid"}]}));
            daily.edit("1 8 * * *", "UTC");
            daily.wait(70);
            assert_eq!(daily.created.len(), 1);
            daily.now = daily.now + seconds(3 * 3600);
            daily.edit(schedule, zone);
            if is_down_meanwhile {
                daily.restart();
            }
            daily.wait(10);
            daily.restart();
            daily.wait(10);
            assert_eq!(daily.created.len(), 1, "{schedule} {zone}");
            daily.now = daily.now + seconds(22 * 3600);
            daily.wait(10);
            assert_eq!(daily.created.len(), 2, "{schedule} {zone}");
        }
    }
}

#[test]
fn no_minute_runs_twice_when_the_clock_is_set() {
    for (jump, expected) in [(-120, 3 + 3), (3600, 3 + 1 + 5)] {
        let mut schedule = Schedule::every_minute(json!({}), json!({"steps": [{"name": "a", "script": "x"}]}));
        schedule.wait(190);
        schedule.skew = Jump { seconds: jump };
        schedule.wait(300);
        assert!(schedule.created.is_sorted_by(|earlier, later| earlier < later), "{:?}", schedule.created);
        assert_eq!(schedule.created.len(), expected, "{jump}");
    }
}

#[test]
fn a_schedule_that_waits_for_the_clock_to_catch_up_says_so() {
    let mut schedule = Schedule::every_minute(json!({}), json!({"steps": [{"name": "a", "script": "x"}]}));
    schedule.wait(70);
    schedule.skew = Jump { seconds: -600 };
    schedule.wait(10);
    let message = schedule.cron.status.message.clone().unwrap();
    assert!(message.starts_with("no run is due until after 2027-01-15T08:01:00Z"), "{message}");

    schedule.wait(600);
    assert_eq!(schedule.cron.status.message.as_deref(), Some("the next run is due at 2027-01-15T08:02:00Z"));
}

#[test]
fn a_removed_cron_job_creates_no_more_jobs() {
    let mut schedule = Schedule::every_minute(json!({}), json!({"steps": [{"name": "a", "script": "x"}]}));
    schedule.wait(61);
    schedule.stores_status = false;
    schedule.kube.watch.push_back(Input::CronJobRemoved { uid: "cron".into() });
    schedule.wait(180);
    assert_eq!(schedule.created.len(), 1);
}
