//! Hours of waiting, on the engine's own clock.

use serde_json::json;

use super::script::Script;
use gpujob_core::api::Reason;
use gpujob_core::engine_io::{Call, MesosState};
use gpujob_core::model::time::{Jump, Moment};

#[test]
fn a_timeout_counts_only_the_run_time_of_one_attempt_and_survives_a_restart() {
    let mut script = Script::start(
        json!({"steps": [{"name": "a", "script": "x", "timeoutSeconds": 3600, "retries": {"limit": 1}}]}),
    );
    for run_minutes in [61, 59] {
        script.wait(120, None);
        script.offer();
        script.wait(20, Some(MesosState::Starting));
        script.report(MesosState::Running);
        script.wait(30, Some(MesosState::Running));
        script.restart();
        script.killed = false;
        script.wait(run_minutes - 30, Some(MesosState::Running));
        assert_eq!(script.killed, run_minutes > 60);
        script.report(if script.killed { MesosState::Killed } else { MesosState::Finished });
    }
    assert_eq!(
        (script.status().past_attempts[0].reason.clone(), script.step().reason.clone()),
        (Some(Reason::Timeout), Some(Reason::Completed))
    );
}

#[test]
fn a_timeout_that_is_added_later_stops_the_running_attempt_unless_an_earlier_release_has_seen_it() {
    for was_seen in [false, true] {
        let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x"}]}));
        script.offer();
        script.wait(120, Some(MesosState::Running));
        script.kube.change("job", |job| {
            job.generation += i64::from(!was_seen);
            job.spec.as_mut().unwrap().steps[0].settings.timeout_seconds = Some(60);
        });
        script.restart();
        script.wait(5, Some(MesosState::Running));
        assert_eq!(script.killed, !was_seen);
    }
}

#[test]
fn a_restart_does_not_reset_the_wait_for_resources() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x", "queueTimeoutSeconds": 3600}]}));
    script.wait(59, None);
    script.restart();
    assert!(!script.status().is_finished());
    script.wait(2, None);
    assert_eq!(script.step().reason, Some(Reason::QueueTimeout));
}

#[test]
fn a_task_that_mesos_never_answers_about_becomes_unreachable_and_the_deadline_still_ends_it() {
    let mut script = Script::start(
        json!({"activeDeadlineSeconds": 7200, "steps": [{"name": "a", "script": "x", "timeoutSeconds": 3600}]}),
    );
    script.offer();
    script.report(MesosState::Running);
    script.wait(119, None);
    assert_eq!(script.step().reason, Some(Reason::Unreachable));
    script.wait(2, None);
    assert!(script.status().is_finished());
}

#[test]
fn deleting_a_job_that_never_ran_does_not_make_it_succeed() {
    let mut script = Script::start(json!({"steps": [{"name": "nothing-to-run"}]}));
    let before = script.status().clone();
    script.kube.change("job", |job| {
        (job.generation, job.deleted, job.finalizers) = (2, Some(Moment(0)), vec!["someone/else".into()])
    });
    script.wait(1, None);
    assert_eq!(*script.status(), before);
}

/// The wall clock is set back, and in another run forward, by more than any limit here.
const JUMPS: [Jump; 2] = [Jump { seconds: -86_400 }, Jump { seconds: 86_400 }];

#[test]
fn a_step_is_launched_after_the_clock_is_set() {
    for jump in JUMPS {
        let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x", "queueTimeoutSeconds": 3600}]}));
        script.wait(1, None);
        script.skew = jump;
        script.calls.clear();
        script.wait(1, None);
        assert!(script.calls.iter().any(|call| matches!(call, Call::Revive)), "{jump:?}");
        script.offer();
        assert_eq!(script.launches().len(), 1, "{jump:?}");
        assert_eq!(script.step().tasks[0].launch_time, Some(script.clocks().wall.stamp()));
    }
}

#[test]
fn a_new_leader_whose_clock_is_behind_launches_what_is_queued() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x"}]}));
    script.wait(1, None);
    script.skew = JUMPS[0];
    script.restart();
    script.offer();
    assert_eq!(script.launches().len(), 1);
}

#[test]
fn limits_keep_their_length_when_the_clock_is_set_and_after_a_restart() {
    let timeout = json!({"steps": [{"name": "a", "script": "x", "timeoutSeconds": 3600}]});
    let deadline = json!({"activeDeadlineSeconds": 3600, "steps": [{"name": "a", "script": "x"}]});
    for jump in JUMPS {
        for spec in [&timeout, &deadline] {
            let mut script = Script::start(spec.clone());
            script.offer();
            script.report(MesosState::Running);
            script.wait(20, Some(MesosState::Running));
            script.skew = jump;
            script.wait(20, Some(MesosState::Running));
            script.restart();
            script.wait(19, Some(MesosState::Running));
            assert!(!script.killed, "{jump:?} {spec}");
            script.wait(2, Some(MesosState::Running));
            assert!(script.killed, "{jump:?} {spec}");
        }
    }
}

#[test]
fn a_result_is_kept_for_its_ttl_when_the_clock_is_set() {
    for jump in JUMPS {
        let mut script =
            Script::start(json!({"ttlSecondsAfterFinished": 3600, "steps": [{"name": "a", "script": "x"}]}));
        script.offer();
        script.report(MesosState::Finished);
        script.skew = jump;
        script.wait(59, None);
        assert!(!script.is_deleted, "{jump:?}");
        script.wait(2, None);
        assert!(script.is_deleted, "{jump:?}");
    }
}

impl Script {
    /// A leader takes over with a clock that is a day behind, and then the clock is put right.
    fn correct_the_clock_of_a_new_leader(&mut self) {
        self.skew = JUMPS[0];
        self.restart();
        self.skew = Jump::default();
    }
}

#[test]
fn a_clock_that_is_put_right_does_not_put_a_timeout_off_by_its_error() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x", "timeoutSeconds": 3600}]}));
    script.offer();
    script.report(MesosState::Running);
    script.correct_the_clock_of_a_new_leader();
    script.wait(59, Some(MesosState::Running));
    assert!(!script.killed);
    script.wait(3, Some(MesosState::Running));
    assert!(script.killed);
}

#[test]
fn a_clock_that_is_put_right_does_not_put_a_retry_off_by_its_error() {
    let mut script = Script::start(
        json!({"steps": [{"name": "a", "script": "x", "retries": {"limit": 1, "backoffSeconds": 3600}}]}),
    );
    script.offer();
    script.report(MesosState::Failed);
    script.correct_the_clock_of_a_new_leader();
    for (minutes, launches) in [(59, 0), (3, 1)] {
        script.wait(minutes, None);
        script.calls.clear();
        script.offer();
        assert_eq!(script.launches().len(), launches);
    }
}

#[test]
fn a_clock_that_is_put_right_does_not_put_a_ttl_off_by_its_error() {
    let mut script = Script::start(json!({"ttlSecondsAfterFinished": 3600, "steps": [{"name": "a", "script": "x"}]}));
    script.offer();
    script.report(MesosState::Finished);
    script.correct_the_clock_of_a_new_leader();
    script.wait(59, None);
    assert!(!script.is_deleted);
    script.wait(3, None);
    assert!(script.is_deleted);
}
