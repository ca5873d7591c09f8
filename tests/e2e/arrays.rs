//! Array steps.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use testbed::hollow::{self, Ending};

use crate::harness::*;

#[test]
fn two_thousand_indexes_run_once_each_across_a_crash_and_a_retry_reruns_only_the_failed() {
    let bed = Testbed::start(&[]);
    let runs = Arc::new(Mutex::new(BTreeMap::<u32, u32>::new()));
    let counted = runs.clone();
    let fails = |index| matches!(index, 42 | 1000..=1002 | 1999);
    hollow::start(bed.master.port, move |name, _| {
        let index = name.strip_prefix("default/job/a/").unwrap().parse().unwrap();
        let count = *counted.lock().unwrap().entry(index).and_modify(|count| *count += 1).or_insert(1);
        Ending::exit(u8::from(fails(index) && count == 1))
    });
    let mut controller = bed.controller(&["--lease-duration-seconds=15"]);
    bed.submit("job", "steps: [{name: a, script: x, array: {count: 2000, parallelism: 1000, maxFailed: 5}}]");
    let (mut largest, mut crashed) = (0, false);
    eventually("the array", || {
        let status = bed.status("job");
        largest = largest.max(status.to_string().len());
        if !crashed && runs.lock().unwrap().len() > 600 {
            crashed = true;
            restart(&mut controller);
        }
        status["completionTime"].is_string().then_some(()).ok_or(status["message"].to_string())
    });
    let status = bed.ends("job", "Succeeded");
    let step = &status["steps"][0];
    println!("the largest status had {largest} bytes, and {} writes were made", status["revision"]);
    assert_eq!(
        (&step["completedIndexes"], &step["failedIndexes"]),
        (&json!("0-41,43-999,1003-1998"), &json!("42,1000-1002,1999"))
    );
    assert!(largest < 256 * 1024 && status["revision"].as_u64().unwrap() < 600);
    assert!(crashed && *runs.lock().unwrap() == (0..2000).map(|index| (index, 1)).collect());

    bed.patch("job", json!({"retryId": "again"}));
    assert_eq!(bed.ends("job", "Succeeded")["steps"][0]["completedIndexes"], "0-1999");
    assert!(*runs.lock().unwrap() == (0..2000).map(|index| (index, 1 + u32::from(fails(index)))).collect());
}

#[test]
fn an_array_that_grows_runs_only_its_new_indexes_and_what_follows() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let mut seen = 0;
    let mut apply = |values: &str, expected: &str| {
        let script = "echo $GPUJOB_INDEX=$GPUJOB_VALUE >>@DIR/runs";
        bed.submit("job", &format!("steps: [{{name: a, script: '{script}', array: {{values: [{values}], parallelism: 1}}}}, {{name: b, script: 'echo then >>@DIR/runs'}}]"));
        bed.ends("job", "Succeeded");
        let runs = bed.file("runs").replace('\n', " ");
        assert_eq!(runs[seen..].trim(), expected);
        seen = runs.len();
    };
    apply("a, '$(b)'", "0=a 1=$(b) then");
    apply("a, '$(b)', c", "2=c then");
    apply("a, x", "0=a 1=x then");

    for count in [2, 3] {
        bed.submit("tolerant", &format!("steps: [{{name: a, script: 'MARK; test $GPUJOB_INDEX != 0', array: {{count: {count}, maxFailed: {count}}}}}]"));
        assert_eq!(
            (&bed.ends("tolerant", "Succeeded")["steps"][0]["failedIndexes"], bed.marks("tolerant").len()),
            (&json!("0"), count)
        );
        let message = format!("succeeded; 1 of {count} indexes of a failed, which maxFailed allows");
        assert_eq!(bed.status("tolerant")["message"], message);
    }
}

#[test]
fn retries_count_for_each_index_and_too_many_failures_stop_new_launches() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("flaky", "steps: [{name: a, script: 'MARK; test $GPUJOB_ATTEMPT = 2', array: {count: 4}, retries: {limit: 1, backoffSeconds: 1}}]");
    bed.submit("broken", "steps: [{name: a, script: 'MARK; echo no $GPUJOB_INDEX >&2; exit 3', array: {count: 50, parallelism: 1, maxFailed: 1}}, {name: b, script: MARK}]");
    assert_eq!(
        (&bed.ends("flaky", "Succeeded")["steps"][0]["completedIndexes"], bed.marks("flaky").len()),
        (&json!("0-3"), 8)
    );
    let step = bed.ends("broken", "Failed")["steps"][0].clone();
    assert_eq!(
        [&step["reason"], &step["failedIndexes"], &step["logTail"]],
        [&json!("IndexesFailed"), &json!("0-1"), &json!("no 0")]
    );
    assert_eq!(bed.marks("broken").len(), 2);
}

#[test]
fn with_continue_all_indexes_run_and_the_step_still_fails() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    for (job, completed) in [("Stop", json!("0")), ("Continue", json!("0,2-3"))] {
        let array = format!("{{count: 4, parallelism: 1, onFailure: {job}}}");
        let name = job.to_lowercase();
        bed.submit(&name, &format!("steps: [{{name: a, array: {array}, script: 'test $GPUJOB_INDEX != 1'}}]"));
        let step = &bed.ends(&name, "Failed")["steps"][0];
        assert_eq!(json!([step["reason"], step["completedIndexes"]]), json!(["IndexesFailed", completed]));
    }
}
