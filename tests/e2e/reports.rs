//! What the controller makes of an executor that reports, and of one that its agent cannot fetch or run.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn an_agent_without_the_executor_costs_no_retry_and_the_message_names_the_fix() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let missing = format!("--executor-path={}/gpujob-executor", bed.dir.open_folder("empty"));
    let _controller = bed.controller(&[&missing, "--infrastructure-retries=1"]);
    bed.submit("job", "steps: [{name: a, script: MARK, retries: {limit: 3}}]");
    let step = &bed.ends("job", "Failed")["steps"][0];
    assert_eq!(
        (&step["reason"], &step["retriesUsed"], &step["infrastructureFailures"]),
        (&json!("ExecutorUnavailable"), &Value::Null, &json!(2))
    );
    assert_says(&step["message"], &["Failed to execute", "--executor-path"]);
    assert_nothing_left(&bed.master);
}

#[test]
fn a_download_of_the_jobs_own_is_not_taken_for_the_executors() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&["--allow-host-path=/no/such"]);
    bed.submit("job", "steps: [{name: a, script: MARK, fetch: [{uri: '/no/such/gpujob-executor'}]}]");
    let step = &bed.ends("job", "Failed")["steps"][0];
    assert_eq!((&step["reason"], &step["infrastructureFailures"]), (&json!("FetchFailed"), &Value::Null));
    assert_says(&step["message"], &["could not download", "/no/such/gpujob-executor"]);
}
