//! What the engine makes of the samples and totals of a task's GPUs.

use serde_json::{Value, json};

use super::reports::end_with;
use super::script::{Script, update};
use gpujob_core::api::{GpuUse, StepGpuUse, StepPhase, pack};
use gpujob_core::engine_io::{Cause, Effect, Input, MesosState, Update};
use gpujob_core::model::gpu::{GpuSample, GpuTotals};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::TaskAddress;
use gpujob_core::model::report::{Ending, Report, Sample};
use gpujob_core::model::time::seconds;

const GPUS: u64 = 8;

/// A job whose first step is running. `extra` has further fields of that step.
fn running(mut extra: Value) -> Script {
    extra["name"] = "a".into();
    extra["script"] = "x".into();
    if extra["resources"].is_null() {
        extra["resources"] = json!({"gpu": GPUS});
    }
    let mut script = Script::start(json!({"steps": [extra, {"name": "b", "script": "x"}]}));
    script.offer();
    confirm_running(&mut script);
    script.pass(1000);
    script.pass(1000);
    assert_eq!((script.step().phase, script.kube.jobs["job"].finalizers.len()), (StepPhase::Running, 1));
    script
}

fn live_tasks(script: &Script) -> Vec<TaskAddress> {
    script.status().live_tasks().map(TaskAddress::of).collect()
}

fn confirm_running(script: &mut Script) {
    for task in live_tasks(script) {
        script.engine.handle(script.clocks(), update(task, MesosState::Running));
    }
    script.pass(100);
}

/// The GPUs that have been used at all have never been idle.
fn totals(run_seconds: u64, never_used: u32) -> GpuTotals {
    GpuTotals {
        measured_millis: GPUS * run_seconds * 1000,
        idle_millis: u64::from(never_used) * run_seconds * 1000,
        mean_utilization_percent: 12,
        peak_memory_mib: Some(9000),
        total_memory_mib: Some(81_920),
        never_used,
    }
}

fn sampled(task: TaskAddress, totals: GpuTotals) -> Input {
    Input::Sampled { task, sample: Sample { gpu: Some(GpuSample { totals, all_idle_millis: 0 }), ..Sample::default() } }
}

/// Lets a minute pass, at the end of which every task sends these totals.
fn pass_minute(script: &mut Script, totals: GpuTotals) {
    script.now = script.now + seconds(57);
    confirm_running(script);
    script.pass(2900);
    for task in live_tasks(script) {
        script.give(sampled(task, totals));
    }
}

fn sum_of(script: &Script) -> StepGpuUse {
    script.step().gpu.as_deref().cloned().unwrap_or_default()
}

fn measured_seconds(used: Option<&GpuUse>) -> Option<u64> {
    used.map(|used| used.measured_seconds)
}

#[test]
fn samples_cause_no_write_and_no_turn_and_join_the_next_write() {
    let mut script = running(json!({}));
    script.config.reclaim_idle_after = Some(seconds(600));
    script.restart();
    let writes = script.writes;
    for minute in 1..=50 {
        pass_minute(&mut script, totals(60 * minute, 7));
        let deadline = script.engine.next_deadline();
        script.give(sampled(live_tasks(&script).remove(0), totals(60 * minute + 1, 7)));
        assert_eq!(script.engine.next_deadline(), deadline);
        assert!(deadline.unwrap().since(script.clocks().uptime).as_millis() > 250, "the job is due for a turn");
    }
    assert_eq!((script.writes, &script.step().tasks[0].gpu), (writes, &None));
    script.edit(|spec| spec.priority = Some(1));
    script.wait(2, Some(MesosState::Running));
    assert_eq!(script.writes, writes + 1);
    assert_eq!(measured_seconds(script.step().tasks[0].gpu.as_deref()), Some(GPUS * 3001));
}

#[test]
fn an_end_takes_the_report_or_else_the_last_sample_and_is_added_once() {
    for (reported, expected_seconds) in [(Some(totals(61, 7)), 61), (None, 50)] {
        let mut script = running(json!({}));
        pass_minute(&mut script, totals(50, 7));
        let Input::Update(mut end) = update(live_tasks(&script).remove(0), MesosState::Finished) else { panic!() };
        end.report = Some(Hidden(Box::new(Report { gpu: reported, ..Ending::Exited { code: 0 }.into() })));
        for _ in 0..2 {
            script.give(Input::Update(end.clone()));
            script.pass(5000);
            script.restart();
        }
        let sum = sum_of(&script);
        assert_eq!((sum.tasks, sum.gpus, sum.held_seconds), (1, GPUS, GPUS * 62));
        assert_eq!(measured_seconds(sum.measured.as_ref()), Some(GPUS * expected_seconds));
        assert_eq!(script.step().tasks[0].gpu.as_deref(), sum.measured.as_ref());
    }
}

#[test]
fn a_report_that_follows_the_masters_echo_corrects_the_use() {
    let mut script = running(json!({}));
    pass_minute(&mut script, totals(50, 7));
    let Input::Update(end) = update(live_tasks(&script).remove(0), MesosState::Finished) else { panic!() };
    script.give(Input::Update(Update { cause: Cause::Echo, uuid: None, ..end.clone() }));
    let report = Report { gpu: Some(totals(60, 6)), ..Ending::Exited { code: 0 }.into() };
    script.give(Input::Update(Update { report: Some(Hidden(Box::new(report))), ..end }));
    script.pass(5000);
    let sum = sum_of(&script);
    let used = sum.measured.unwrap();
    assert_eq!((sum.tasks, used.measured_seconds, used.idle_seconds, used.never_used), (1, GPUS * 60, 6 * 60, 6));
}

#[test]
fn a_task_without_gpus_has_no_use_whatever_it_claims() {
    let mut script = running(json!({"resources": {"gpu": 0}}));
    pass_minute(&mut script, totals(60, 7));
    let report = Report { gpu: Some(totals(60, 7)), ..Ending::Exited { code: 0 }.into() };
    end_with(&mut script, MesosState::Finished, report);
    assert_eq!((script.step().is_finished(), &script.step().gpu, &script.step().tasks[0].gpu), (true, &None, &None));
}

#[test]
fn the_use_of_a_step_lasts_as_long_as_its_count_of_attempts() {
    for is_other_work in [false, true] {
        let mut script = running(json!({}));
        pass_minute(&mut script, totals(60, 7));
        script.edit(|spec| {
            if is_other_work {
                spec.steps[0] = serde_json::from_value(json!({"name": "a", "script": "y"})).unwrap();
            } else {
                (spec.retry_id, spec.retry_from) = (Some("again".into()), Some("a".into()));
            }
        });
        script.report(MesosState::Killed);
        script.edit(|spec| (spec.retry_id, spec.retry_from) = (Some("once more".into()), Some("a".into())));
        let expected = if is_other_work { 0 } else { 1 };
        assert_eq!((script.step().attempts, sum_of(&script).tasks), (expected, expected));
    }
}

#[test]
fn gpus_that_were_never_used_get_one_event_after_an_hour_and_a_message_until_they_are() {
    let mut script = running(json!({"array": {"count": 3}}));
    let warning = "has run for over an hour and never used 7 of its 8 GPUs";
    let says_so = |script: &Script| script.status().message.as_ref().unwrap().contains(warning);
    let writes = script.writes;
    for minute in 1..=70 {
        if minute == 65 {
            script.restart();
        }
        pass_minute(&mut script, totals(60 * minute, 7));
        assert_eq!(says_so(&script), minute > 60, "minute {minute}");
    }
    assert_eq!(script.writes, writes + 1);
    for (minute, never_used) in [(71, 0), (72, 7), (73, 7)] {
        pass_minute(&mut script, totals(60 * minute, never_used));
    }
    assert!(!says_so(&script));

    let mut events = Vec::new();
    for effect in &script.unanswered {
        if let Effect::Notify { notice, .. } = effect
            && notice.reason == "IdleGpus"
        {
            events.push(notice);
        }
    }
    assert!(events.len() == 1 && events[0].warning && events[0].message.contains(warning), "{events:?}");
}

#[test]
fn the_use_of_the_widest_array_fits_in_status() {
    let mut script = running(json!({"array": {"count": 1000, "parallelism": 1000}}));
    assert_eq!(live_tasks(&script).len(), 1000);
    script.now = script.now + seconds(1_000_000);
    confirm_running(&mut script);
    let mut random = fastrand::Rng::with_seed(0);
    for task in live_tasks(&script) {
        let scattered = GpuTotals {
            mean_utilization_percent: random.u32(..100),
            peak_memory_mib: Some(random.u64(..81_920)),
            ..totals(random.u64(1..1_000_000), random.u32(..8))
        };
        script.engine.handle(script.clocks(), sampled(task, scattered));
    }
    script.edit(|spec| spec.priority = Some(1));
    assert!(script.step().tasks.iter().all(|task| task.gpu.is_some()));
    let bytes = serde_json::to_vec(&pack(script.status().clone())).unwrap().len();
    assert!(bytes < 128 << 10, "{bytes} bytes");
}
