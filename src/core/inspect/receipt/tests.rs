use serde_json::{Value, json};

use crate::inspect::report::Report;
use crate::model::objects::JobObject;
use crate::model::time::Moment;

const HOUR: u64 = 3600;
const NOW: u64 = 6 * HOUR;

fn at(second: u64) -> Value {
    json!(Moment(second as i64 * 1000).stamp())
}

/// A task of the step `a` that has succeeded after running from second 0.
fn ended(launch: u32, gpus: u32, seconds: u64) -> Value {
    json!({"id": format!("uid.a.{launch}"), "step": "a", "attempt": 1, "gpus": gpus, "launchTime": at(0),
        "startTime": at(0), "endTime": at(seconds), "state": "Ended", "reason": "Completed"})
}

fn running(launch: u32, gpus: u32) -> Value {
    with(ended(launch, gpus, 0), json!({"state": "Running", "endTime": null, "reason": null}))
}

fn with(mut object: Value, fields: Value) -> Value {
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

fn rank(index: u32, task: Value) -> Value {
    with(task, json!({"index": index}))
}

fn used(measured_seconds: u64, percent: u32, never_used: u32) -> Value {
    json!({"measuredSeconds": measured_seconds, "meanUtilizationPercent": percent, "neverUsed": never_used,
        "peakMemoryMiB": 9216, "totalMemoryMiB": 81559})
}

/// A step whose ended tasks have this sum.
fn summed(tasks: u32, gpus: u64, held_seconds: u64, measured: Value) -> Value {
    json!({"gpu": {"tasks": tasks, "gpus": gpus, "heldSeconds": held_seconds, "measured": measured}})
}

fn array(step: Value) -> Value {
    with(step, json!({"arraySize": 1000}))
}

fn report(spec: Value, status: Value) -> Report {
    let job = JobObject {
        job: Default::default(),
        version: 1,
        generation: 0,
        created: Moment(0),
        deleted: None,
        finalizers: Vec::new(),
        owner: None,
        healthy_when_running: false,
        spec: Ok(serde_json::from_value(spec).unwrap()),
        status: Ok(serde_json::from_value(status).unwrap()),
    };
    Report::new(&job, Moment(NOW as i64 * 1000))
}

fn receipt_with_spec(spec: Value, step: Value) -> String {
    let step = with(json!({"name": "a", "attempts": 1, "startTime": at(0)}), step);
    report(spec, json!({"steps": [step]})).gpu_receipt.join("\n")
}

fn receipt_of(step: Value) -> String {
    receipt_with_spec(json!({"steps": []}), step)
}

#[test]
fn an_ended_step_says_what_it_held_and_how_well_it_used_that() {
    let idle = with(used(300, 0, 1), json!({"idleSeconds": 300, "peakMemoryMiB": 3}));
    let gang = |attempts: u32, tasks: &[Value]| json!({"attempts": attempts, "tasks": tasks});
    let even_ranks = [rank(0, ended(1, 8, 1)), rank(1, ended(2, 8, 1))];
    let uneven_ranks = [rank(0, ended(1, 1, 1)), rank(1, ended(2, 3, 1))];
    for (step, expected) in [
        (
            summed(1, 8, 48 * HOUR, used(48 * HOUR, 12, 7)),
            "8 GPUs for 6 h, 12% busy; 7 were never used; peak 9 of 80 GiB",
        ),
        (summed(1, 1, 5400, used(5399, 97, 0)), "1 GPU for 1.5 h, 97% busy; peak 9 of 80 GiB"),
        (summed(1, 1, 300, idle), "1 GPU for 5 min, 0% busy; it was never used; peak 3 MiB of 80 GiB"),
        (summed(1, 2, 12, used(8, 0, 1)), "2 GPUs for 6 s, under 1% busy; 1 was never used; peak 9 of 80 GiB"),
        (summed(1, 1, 9, json!({"measuredSeconds": 9, "meanUtilizationPercent": 5})), "1 GPU for 9 s, 5% busy"),
        (
            summed(3, 24, 48 * HOUR, used(48 * HOUR, 12, 21)),
            "8 GPUs for 6 h in 3 attempts, 12% busy; 21 of their 24 GPUs were never used; peak 9 of 80 GiB",
        ),
        (
            summed(2, 2, 600, used(600, 40, 1)),
            "1 GPU for 10 min in 2 attempts, 40% busy; 1 attempt never used its GPU; peak 9 of 80 GiB",
        ),
        (
            with(summed(2, 16, 96 * HOUR, used(96 * HOUR, 45, 8)), gang(1, &even_ranks)),
            "16 GPUs in 2 tasks for 6 h, 45% busy; 8 were never used; peak 9 of 80 GiB",
        ),
        (
            with(summed(4, 32, 96 * HOUR, used(96 * HOUR, 90, 0)), gang(2, &even_ranks)),
            "4 tasks of 8 GPUs, 96 GPU-hours in 2 attempts, 90% busy; peak 9 of 80 GiB",
        ),
        (
            with(summed(4, 8, HOUR, used(HOUR, 90, 0)), gang(2, &uneven_ranks)),
            "4 tasks with 8 GPUs in all, 1 GPU-hour in 2 attempts, 90% busy; peak 9 of 80 GiB",
        ),
        (
            array(summed(1000, 1000, 42 * HOUR, used(42 * HOUR, 71, 37))),
            "1,000 tasks of 1 GPU, 42 GPU-hours, 71% busy; 37 tasks never used their GPU; peak 9 of 80 GiB",
        ),
        (
            array(summed(1000, 2000, 1200 * HOUR, used(1200 * HOUR, 50, 1000))),
            "1,000 tasks of 2 GPUs, 1,200 GPU-hours, 50% busy; 1,000 of their 2,000 GPUs were never used; peak 9 of 80 GiB",
        ),
    ] {
        assert_eq!(receipt_of(step), expected);
    }
}

#[test]
fn time_that_was_not_measured_is_named_and_never_shown_as_idle() {
    for (step, expected) in [
        (summed(1, 2, 600, Value::Null), "2 GPUs for 5 min; use was not measured"),
        (summed(1, 2, 600, used(0, 0, 2)), "2 GPUs for 5 min; use was not measured"),
        (array(summed(9, 9, 150, Value::Null)), "9 tasks of 1 GPU, 2 GPU-minutes; use was not measured"),
        (summed(1, 1, 1000, used(900, 80, 0)), "1 GPU for 16 min, 80% busy; peak 9 of 80 GiB"),
        (
            summed(1, 1, 1000, used(400, 80, 0)),
            "1 GPU for 16 min, 80% busy; peak 9 of 80 GiB; these figures cover 40% of the time",
        ),
        (
            summed(1, 1, 1000, used(4, 80, 0)),
            "1 GPU for 16 min, 80% busy; peak 9 of 80 GiB; these figures cover under 1% of the time",
        ),
    ] {
        assert_eq!(receipt_of(step), expected);
    }
}

#[test]
fn a_live_task_adds_its_time_and_never_the_use_that_status_last_had() {
    let measured = |task: Value, gpu: Value| with(task, json!({"gpu": gpu}));
    let fuller = with(used(NOW, 30, 0), json!({"peakMemoryMiB": 20000, "totalMemoryMiB": 40960}));
    for (step, expected) in [
        (json!({"tasks": [with(running(1, 2), json!({"state": "Launching", "startTime": null}))]}), ""),
        (json!({"tasks": [running(1, 0)]}), ""),
        (json!({"tasks": [running(1, 2)]}), "2 GPUs for 6 h so far; use is given when a task ends"),
        (
            json!({"tasks": [measured(running(1, 8), used(16, 0, 8))]}),
            "8 GPUs for 6 h so far; use is given when a task ends",
        ),
        (
            array(with(
                summed(9, 9, 9 * HOUR, used(9 * HOUR, 71, 2)),
                json!({"tasks": [measured(running(10, 1), used(2, 0, 1))]}),
            )),
            "10 tasks of 1 GPU, 15 GPU-hours so far; already ended: 9 tasks of 1 GPU, 9 GPU-hours, 71% busy; 2 tasks never used their GPU; peak 9 of 80 GiB",
        ),
        // The sum has the ended task already.
        (
            with(
                summed(1, 1, 2 * NOW, used(2 * NOW, 90, 0)),
                json!({"tasks": [ended(1, 1, 2 * NOW), measured(running(2, 1), fuller)]}),
            ),
            "1 GPU for 18 h in 2 attempts so far; already ended: 1 GPU for 12 h, 90% busy; peak 9 of 80 GiB",
        ),
    ] {
        assert_eq!(receipt_of(step), expected);
    }
}

#[test]
fn only_an_attempt_that_has_ended_has_its_own_use() {
    let tasks = [ended(1, 1, 9), running(2, 1)].map(|task| with(task, json!({"gpu": used(9, 5, 0)})));
    let report = report(json!({"steps": []}), json!({"steps": [{"name": "a", "attempts": 2, "tasks": tasks}]}));
    assert_eq!(Vec::from_iter(report.steps[0].attempts.iter().map(|attempt| attempt.gpu.is_some())), [true, false]);
}

#[test]
fn a_step_that_an_earlier_release_ran_is_told_from_its_records_and_its_spec() {
    let spec = |gpu: u32, fields: Value| json!({"defaults": {"resources": {"gpu": gpu}}, "steps": [with(json!({"name": "a"}), fields)]});
    let finished_array = array(json!({"completedIndexes": "0-999"}));
    let failed_rank = with(rank(1, ended(2, 8, 300)), json!({"reason": "ExitCode"}));
    for (spec, step, expected) in [
        (spec(2, json!({})), json!({"tasks": [ended(1, 2, 300)]}), "2 GPUs for 5 min; use was not measured"),
        // An edit has made the step run again.
        (spec(2, json!({})), json!({"startTime": null, "tasks": [ended(1, 2, 300)]}), ""),
        (spec(1, json!({})), finished_array.clone(), "1,000 tasks of 1 GPU; use was not measured"),
        (spec(1, json!({"resources": {"gpu": 0}})), finished_array.clone(), ""),
        (
            spec(1, json!({})),
            with(finished_array, summed(10, 10, 600, used(600, 80, 0))),
            "1,000 tasks of 1 GPU, 80% busy; peak 9 of 80 GiB; these figures cover only 10 GPU-minutes",
        ),
        (spec(8, json!({"nodes": 4})), json!({"tasks": [failed_rank]}), "4 tasks of 8 GPUs; use was not measured"),
    ] {
        assert_eq!(receipt_with_spec(spec, step), expected);
    }
}

#[test]
fn a_job_of_hundreds_of_steps_names_those_with_the_most_gpu_time_and_sums_up_the_others() {
    let step = |number: u64| {
        let seconds = if number.is_multiple_of(30) { HOUR + number } else { 60 };
        with(summed(1, 1, seconds, used(seconds, 50, 0)), json!({"name": format!("s{number}")}))
    };
    let lines = |steps: Vec<Value>| report(json!({"steps": []}), json!({"steps": steps})).gpu_receipt;
    assert_eq!(lines(vec![json!({"name": "cpu"}), step(1)]), ["s1: 1 GPU for 1 min, 50% busy; peak 9 of 80 GiB"]);
    assert!(lines((1..=10).map(step).collect())[9].starts_with("s10: "));

    let lines = lines((1..=270).map(step).collect());
    let names: Vec<&str> = lines.iter().map(|line| line.split_once(':').unwrap().0).collect();
    assert_eq!(names[..9], ["s30", "s60", "s90", "s120", "s150", "s180", "s210", "s240", "s270"]);
    assert_eq!(lines[9..], ["261 other steps: 261 tasks of 1 GPU, 4.4 GPU-hours, 50% busy; peak 9 of 80 GiB"]);
}

#[test]
fn a_status_with_the_largest_numbers_overflows_nothing() {
    let largest = with(used(u64::MAX, u32::MAX, u32::MAX), json!({"peakMemoryMiB": u64::MAX, "totalMemoryMiB": 0}));
    let tasks = json!({"tasks": [with(running(1, u32::MAX), json!({"gpu": largest}))]});
    assert!(receipt_of(with(summed(u32::MAX, u64::MAX, u64::MAX, largest.clone()), tasks)).contains("busy"));
    assert_eq!(receipt_of(summed(0, 0, u64::MAX, largest)), "");
}
