//! Checks what `cargo bench-traces` judges the engine by: its reading of logs, and its baselines.

use super::baselines::{self, Baseline};
use super::log::{Job, Log, Machine};

const SWF: &str = "\
; Note: one job, the third, was cancelled, and the last outran its limit
; MaxProcs: 4
1 100 0 50 2 -1 -1 -1 60 -1 1 7 1 -1 -1 -1 -1 -1
2 130 5 9.5 4 -1 -1 3 -1 -1 1 8 1 -1 -1 -1 -1 -1
3 140 -1 -1 -1 -1 -1 1 60 -1 5 8 1 -1 -1 -1 -1 -1
4 120 0 70 1 -1 -1 1 60 -1 0 7 1 -1 -1 -1 -1 -1
";

const CSV: &str = "\
timestamp,duration,num_gpus,gpu_time,cluster
2017-10-01 23:59:50,30.0,1,30.0,one
2017-10-02 00:00:10,61.0,16,976.0,other
2017-10-02 00:00:20,5.0,2,10.0,one
";

fn job(submitted: u64, run_time: u64, time_limit: Option<u64>, gpus: u64) -> Job {
    Job { submitted, run_time, time_limit, gpus, tenant: 0 }
}

#[test]
fn both_formats_are_read() {
    let swf = Log::parse(SWF).unwrap();
    assert_eq!(swf.jobs, [job(0, 50, Some(60), 2), job(20, 60, Some(60), 1), job(30, 10, None, 3)]);
    assert_eq!((swf.tenants, swf.machine), (1, Machine { agents: 4, gpus_per_agent: 1 }));

    let csv = Log::parse(CSV).unwrap();
    assert_eq!(csv.jobs, [job(0, 30, None, 1), Job { tenant: 1, ..job(20, 61, None, 16) }, job(30, 5, None, 2)]);
    assert_eq!((csv.tenants, csv.machine.nodes_for(&csv.jobs[1])), (2, 2));
}

#[test]
fn a_log_that_was_saved_on_windows_gives_the_same_jobs() {
    for text in [SWF, CSV] {
        let saved = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
        assert_eq!(Log::parse(&saved).unwrap().jobs, Log::parse(text).unwrap().jobs);
    }
}

#[test]
fn a_damaged_log_is_refused_with_the_cause() {
    for (text, cause) in [
        (String::new(), "no job that ran"),
        (SWF.replace("9.5", "nine"), "line 4: column 4 is \"nine\", not a number"),
        (format!("{SWF}5 150 0"), "line 7: it has 3 columns"),
        (SWF.replace("9.5", "1e30"), "over ten years"),
        (CSV.replace("num_gpus", "gpus"), "the columns must be timestamp, duration, num_gpus and cluster"),
        (CSV.replace("2017-10-02 00:00:10", "yesterday"), "line 3"),
    ] {
        let error = format!("{:#}", Log::parse(&text).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn easy_lets_in_only_what_does_not_delay_the_first_in_the_queue() {
    let jobs = [
        job(0, 100, Some(100), 3),
        job(1, 10, Some(10), 4),
        // It would run past the start of the second job, which needs every agent.
        job(2, 10, Some(99), 1),
        job(3, 10, Some(97), 1),
    ];
    let machine = Machine { agents: 4, gpus_per_agent: 1 };
    assert_eq!(baselines::waits(Baseline::FirstInFirstOut, &jobs, machine), [0, 99, 108, 107]);
    assert_eq!(baselines::waits(Baseline::Easy, &jobs, machine), [0, 99, 108, 0]);
}

#[test]
fn a_baseline_fills_the_fullest_agent_and_splits_no_job() {
    let jobs = [job(0, 100, None, 4), job(1, 50, None, 2), job(2, 10, None, 8), job(3, 10, None, 9)];
    let machine = Machine { agents: 2, gpus_per_agent: 8 };
    assert_eq!(baselines::waits(Baseline::FirstInFirstOut, &jobs, machine), [0, 0, 0, 97]);
}
