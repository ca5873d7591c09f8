//! `after` and `uses[].job`: a job waits for another, by that job's stored status alone.

use serde_json::{Value, json};

use super::script::Script;
use gpujob_core::api::{GpuJobSpec, JobPhase, JobStatus, Reason, StepPhase};
use gpujob_core::engine_io::MesosState;
use gpujob_core::inspect::queue::Queue;
use gpujob_core::model::forecast::Snapshot;
use gpujob_core::model::ids::TaskAddress;
use gpujob_engine::forecast::forecast;

fn after(job: &str) -> Value {
    json!({"after": [{"job": job}], "steps": [{"name": "a", "script": "x"}, {"name": "b", "script": "x", "when": "Always"}]})
}

fn plain() -> Value {
    json!({"steps": [{"name": "a", "script": "x"}]})
}

/// Lets the writes that can wait be made.
fn settle(script: &mut Script) {
    for _ in 0..4 {
        script.pass(2000);
    }
}

fn create(script: &mut Script, name: &str, spec: Value) {
    script.kube.create(name, serde_json::from_value(spec).unwrap(), script.now);
    settle(script);
}

fn edit(script: &mut Script, name: &str, edit: impl FnOnce(&mut GpuJobSpec)) {
    script.kube.change(name, |job| {
        job.generation += 1;
        edit(job.spec.as_mut().unwrap());
    });
    settle(script);
}

fn delete(script: &mut Script, name: &str) {
    let now = script.now;
    script.kube.change(name, |job| job.deleted = Some(now));
    settle(script);
}

fn status<'a>(script: &'a Script, name: &str) -> &'a JobStatus {
    script.kube.jobs[name].status.as_ref().unwrap()
}

fn run_task(script: &mut Script, name: &str, end: MesosState) {
    script.offer();
    let task = TaskAddress::of(status(script, name).live_tasks().next().unwrap());
    script.report_about(task, end);
    settle(script);
}

#[track_caller]
fn assert_says(script: &Script, name: &str, reason: Reason, text: &str) {
    let status = status(script, name);
    assert_eq!(status.conditions[0].reason, reason.to_string(), "{:?}", status.message);
    assert!(status.message.as_ref().unwrap().contains(text), "{:?}", status.message);
}

#[test]
fn a_job_waits_until_after_holds_and_then_never_again_in_that_run() {
    for restarts in [false, true] {
        let mut script = Script::start(after("other"));
        let go_on = |script: &mut Script| {
            if restarts {
                script.restart();
            }
            settle(script);
        };
        go_on(&mut script);
        script.offer();
        assert_says(&script, "job", Reason::WaitingForJob, "the GpuJob other, which does not exist yet");
        create(&mut script, "other", plain());
        go_on(&mut script);
        assert_says(&script, "job", Reason::WaitingForJob, "which has not started");
        assert!(script.launches().is_empty());

        run_task(&mut script, "other", MesosState::Finished);
        delete(&mut script, "other");
        go_on(&mut script);
        for _ in 0..2 {
            run_task(&mut script, "job", MesosState::Finished);
        }
        assert_eq!(script.status().phase, Some(JobPhase::Succeeded));

        edit(&mut script, "job", |spec| spec.run_id = Some("again".into()));
        go_on(&mut script);
        assert_says(&script, "job", Reason::WaitingForJob, "does not exist yet");
    }
}

#[test]
fn the_wrong_end_fails_the_job_and_a_retry_or_an_edit_looks_afresh() {
    let mut script = Script::start(after("other"));
    create(&mut script, "other", plain());
    run_task(&mut script, "other", MesosState::Failed);
    assert_says(&script, "job", Reason::OtherJobFailed, "needs the GpuJob other to succeed, but it has failed");
    assert_eq!((script.status().phase, script.status().steps[1].phase), (Some(JobPhase::Failed), StepPhase::Skipped));

    // The other job's stored failure no longer counts once it is edited, even before its status says so.
    script.kube.change("other", |job| {
        job.generation += 1;
        job.spec.as_mut().unwrap().retry_id = Some("1".into());
    });
    script.kube.change("job", |job| {
        job.generation += 1;
        job.spec.as_mut().unwrap().retry_id = Some("1".into());
    });
    script.restart();
    settle(&mut script);
    assert_says(&script, "job", Reason::WaitingForJob, "other");

    run_task(&mut script, "other", MesosState::Failed);
    assert_eq!(script.status().phase, Some(JobPhase::Failed));
    edit(&mut script, "job", |spec| spec.after = None);
    run_task(&mut script, "job", MesosState::Finished);
    assert_eq!(script.step().phase, StepPhase::Succeeded);
}

#[test]
fn a_waiting_job_can_be_suspended_cancelled_and_run_out_of_time() {
    let mut script = Script::start(after("other"));
    edit(&mut script, "job", |spec| spec.suspend = Some(true));
    assert_eq!(script.status().phase, Some(JobPhase::Suspended));
    edit(&mut script, "job", |spec| spec.suspend = None);
    assert_says(&script, "job", Reason::WaitingForJob, "other");
    edit(&mut script, "job", |spec| spec.cancel = Some(true));
    assert_says(&script, "job", Reason::Cancelled, "cancelled");
    edit(&mut script, "job", |spec| {
        spec.cancel = None;
        spec.retry_id = Some("1".into());
        spec.active_deadline_seconds = Some(100);
    });
    assert_says(&script, "job", Reason::WaitingForJob, "other");
    script.wait(2, None);
    assert_says(&script, "job", Reason::DeadlineExceeded, "activeDeadlineSeconds");
}

fn using(job: &str, step: &str) -> Value {
    let uses = json!([{"job": job, "step": step, "artifact": "table"}]);
    json!({"steps": [{"name": "a", "script": "x", "uses": uses, "artifacts": {"table": "out"}}]})
}

#[test]
fn a_step_keeps_the_digest_of_another_jobs_artifact_until_it_is_repeated() {
    let mut script = Script::start(using("other", "a"));
    create(&mut script, "other", json!({"steps": [{"name": "a", "script": "x", "artifacts": {"table": "out"}}]}));
    assert_says(&script, "job", Reason::WaitingForJob, "the step a of the GpuJob other, which has not started");

    // An earlier leader has stored the other job's success.
    let digest = format!("sha256:{}", "1".repeat(64));
    script.kube.change("other", |job| {
        let status = job.status.as_mut().unwrap();
        let step = &mut status.steps[0];
        step.phase = StepPhase::Succeeded;
        step.results.get_or_insert_default().artifacts.insert("table".into(), digest.clone());
        status.records = status.count_records();
    });
    script.restart();
    settle(&mut script);
    delete(&mut script, "other");
    script.restart();
    settle(&mut script);
    assert_ne!(script.step().reason, Some(Reason::WaitingForJob));
    assert_eq!(script.step().results.as_ref().unwrap().used_of_other_jobs["table"], digest);

    edit(&mut script, "job", |spec| {
        spec.retry_id = Some("1".into());
        spec.retry_from = Some("a".into());
    });
    assert_says(&script, "job", Reason::WaitingForJob, "does not exist yet");
}

#[test]
fn jobs_that_wait_for_each_other_fail_with_the_field_and_the_cycle() {
    for is_closed_while_no_controller_runs in [false, true] {
        let mut script = Script::start(using("second", "a"));
        let mut second = after("third");
        second["steps"][0]["artifacts"] = json!({"table": "out"});
        create(&mut script, "second", second);
        create(&mut script, "bystander", after("elsewhere"));
        script.kube.create("third", serde_json::from_value(after("job")).unwrap(), script.now);
        if is_closed_while_no_controller_runs {
            script.restart();
        }
        settle(&mut script);
        let cycle = "spec.steps[0].uses makes jobs wait for each other (job -> second -> third -> job)";
        assert_says(&script, "job", Reason::OtherJobFailed, cycle);
        assert_says(
            &script,
            "third",
            Reason::OtherJobFailed,
            "spec.after[0] makes jobs wait for each other (third -> job",
        );
        assert_says(&script, "second", Reason::OtherJobFailed, "(second -> third");
        assert_says(&script, "bystander", Reason::WaitingForJob, "elsewhere");
    }
}

#[test]
fn a_job_that_waits_for_another_has_no_place_in_the_queue() {
    let mut script = Script::start(after("other"));
    script.config.has_store = true;
    script.restart();
    create(&mut script, "other", json!({"steps": [{"name": "a", "script": "x", "artifacts": {"table": "out"}}]}));
    create(&mut script, "user", using("other", "a"));
    script.kube.create("without-status", serde_json::from_value(after("other")).unwrap(), script.now);
    let (jobs, now) = (Vec::from_iter(script.kube.jobs.values().cloned()), script.now);
    let snapshot = Snapshot {
        now,
        jobs: jobs.iter().collect(),
        quotas: Default::default(),
        agents: None,
        history: &Default::default(),
    };
    let queue = Queue::new(&jobs, &forecast(snapshot), now);
    let rows = queue.waiting.iter().map(|row| format!("{} {:?} {}", row.step.job, row.place, row.step.reason));
    assert_eq!(Vec::from_iter(rows), ["other Some(1) Queued", "job None WaitingForJob", "user None WaitingForJob"]);
}
