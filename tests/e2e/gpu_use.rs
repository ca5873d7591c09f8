//! The use and the health of GPUs, under Mesos's real `gpu/nvidia` isolator. The tests that use it need root.

use serde_json::Value;
use testbed::nvidia::{self, Gpu};

use crate::gpu_fence::fenced_cluster;
use crate::harness::*;

const BUSY: Gpu = Gpu::Used { percent: 96, memory_mib: 9216 };

fn events(bed: &Testbed, job: &str) -> String {
    bed.kube.kubectl(&format!("get events --field-selector involvedObject.name={job} -o wide"))
}

fn receipt(bed: &Testbed, job: &str) -> String {
    command(bed, &format!("status {job}")).text().lines().last().unwrap().into()
}

/// Waits until `top` shows this of the job's task.
fn await_top(bed: &Testbed, job: &str, holds: impl Fn(&Value) -> bool) {
    eventually("top", || {
        let tasks = command(bed, &format!("top {job} -o json")).exits(0).json();
        if holds(&tasks[0]["gpu"]) { Ok(()) } else { Err(tasks.to_string()) }
    });
}

#[test]
fn a_busy_an_idle_and_an_unmeasured_task_get_their_receipts_and_only_the_idle_one_yields_when_a_step_waits() {
    let Some((bed, gpus)) = fenced_cluster(4) else { return };
    let files = bed.dir.open_folder("files");
    // Samples of memory do cause writes.
    let controller =
        bed.controller(&["--reclaim-idle-minutes=0.1", "--memory-sample-seconds=0", "--allow-host-path", &files]);
    let _server = bed.server(&[]);
    let start = |name: &str, count: u32, fields: &str, first: &str| {
        let script = format!("{first}; MARK; HOLD");
        bed.submit(name, &format!("steps: [{{name: a, resources: {{gpu: {count}}}, {fields} script: '{script}'}}]"));
    };
    // The isolator hands out the lowest free GPU, so the first job gets the one in MIG mode.
    gpus.set(0, Gpu::Mig);
    start("unmeasured", 1, "", "true");
    bed.await_marks("unmeasured", 1);
    let in_image = format!("image: {}, volumes: [{{hostPath: '@DIR', mountPath: '@DIR'}}],", nvidia::IMAGE);
    gpus.set(1, Gpu::Used { percent: 96, memory_mib: 0 });
    start("busy", 2, &in_image, &nvidia::play(&[BUSY, Gpu::Idle]));
    bed.await_marks("busy", 1);
    await_top(&bed, "busy", |gpu| gpu["usedMemoryMiB"] == 9216);
    start("idle", 1, "", "trap \"echo saved >@DIR/saved; exit 1\" TERM");
    for job in ["busy", "unmeasured"] {
        bed.shows(job, "Running");
    }
    let revisions = || ["busy", "unmeasured"].map(|job| bed.status(job)["revision"].clone());
    let before = revisions();

    // Nobody waits, so the idle task runs on for twice its time. Samples have caused no write meanwhile.
    await_top(&bed, "idle", |gpu| gpu["idleSeconds"].as_u64() >= Some(12));
    let step = bed.shows("idle", "Running");
    assert_eq!((&step["attempts"], &step["tasks"][0]["stopReason"]), (&json!(1), &Value::Null));
    assert_says(events(&bed, "idle"), &["ReclaimWarning"]);
    assert_eq!(revisions(), before);

    start("waiter", 1, "", &nvidia::play(&[BUSY]));
    bed.await_marks("waiter", 1);
    assert_eq!(bed.file("saved"), "saved\n");
    let yielded = bed.status("idle");
    assert_eq!(yielded["pastAttempts"][0]["reason"], "Reclaimed", "{yielded:#}");
    assert_says(receipt(&bed, "idle"), &["1 GPU for", " 0% busy", "never used"]);

    // Another step waits for longer than any task would need to be idle, and takes none.
    start("latecomer", 1, "", "true");
    bed.shows("latecomer", "ClusterBusy");
    let end = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(8);
    until("the time for reclaiming to pass", || jiff::Timestamp::now() > end);
    assert!(bed.marks("latecomer").is_empty());
    bed.release("latecomer");
    for job in ["busy", "unmeasured", "waiter", "idle"] {
        bed.release(job);
        let status = bed.ends(job, "Succeeded");
        assert_eq!(status["steps"][0]["attempts"], if job == "idle" { 2 } else { 1 }, "{job}");
    }
    assert_says(receipt(&bed, "busy"), &["2 GPUs for", "48% busy", "1 was never used", "peak 9 of 80 GiB"]);
    assert_says(receipt(&bed, "unmeasured"), &["1 GPU for", "use was not measured"]);
    let [busy, unmeasured] = ["busy", "unmeasured"].map(|job| bed.status(job)["steps"][0]["tasks"][0]["gpu"].clone());
    assert_eq!((&busy["peakMemoryMiB"], unmeasured), (&json!(9216), Value::Null));
    assert!(busy["idleSeconds"].as_u64() >= Some(10), "{busy}");
    assert_says(controller.get("/metrics"), &["gpujob_reclaimed_tasks_total{job_namespace=\"default\"} 1"]);
    eventually("idle hours", || {
        let usage = command(&bed, "usage -o json").exits(0).json();
        let [idle, held] = ["idleGpuSeconds", "gpuSeconds"].map(|field| usage["rows"][0][field].as_u64());
        if idle >= Some(20) && idle < held { Ok(()) } else { Err(usage) }
    });
}

#[test]
fn an_agent_with_a_lost_gpu_fails_no_job_of_a_sweep_and_is_named_with_its_cause() {
    let Some((mut bed, broken)) = fenced_cluster(2) else { return };
    broken.set(0, Gpu::Lost);
    let _controller = bed.controller(&["--infrastructure-retries=0"]);
    let sweep = "steps: [{name: a, array: {count: 12}, resources: {gpu: 1}, script: 'echo $GPUJOB_INDEX >>@DIR/ran'}]";
    bed.submit("sweep", sweep);
    let cause = "the GPU at 0000:1A:00.0 is missing";
    assert_says(&bed.shows("sweep", "HeldBack")["message"], &["127.0.0.1", cause]);

    bed.add_fenced_agent(2, &[]);
    let status = bed.ends("sweep", "Succeeded");
    assert_eq!(status["pastAttempts"][0]["reason"], "BadGpu");
    let mut ran = Vec::from_iter(bed.file("ran").lines().map(|index| index.parse::<u32>().unwrap()));
    ran.sort();
    assert_eq!(ran, Vec::from_iter(0..12));
    eventually("the Event", || Some(events(&bed, "sweep")).filter(|all| all.contains("AgentQuarantined")).ok_or(""));
    assert_says(events(&bed, "sweep"), &[cause]);
    let capacity = format!("capacity --mesos-master {}", bed.master.address());
    until("capacity to name the cause", || command(&bed, &capacity).text().contains(cause));
}

#[test]
fn a_gpu_that_is_lost_in_a_run_costs_no_retry_and_a_jobs_own_failure_blames_no_gpu() {
    let Some((mut bed, _gpus)) = fenced_cluster(1) else { return };
    let _controller = bed.controller(&[]);
    let full = nvidia::play(&[Gpu::Used { percent: 100, memory_mib: 81900 }]);
    bed.submit("own", &format!("steps: [{{name: a, resources: {{gpu: 1}}, script: '{full}; exit 1'}}]"));
    assert_eq!(bed.ends("own", "Failed")["steps"][0]["reason"], "ExitCode");

    let lost = nvidia::play(&[Gpu::Lost]);
    let script = format!("MARK; if [ $GPUJOB_ATTEMPT = 1 ]; then {lost}; exit 1; fi");
    bed.submit("unlucky", &format!("steps: [{{name: a, resources: {{gpu: 1}}, script: '{script}'}}]"));
    bed.shows("unlucky", "HeldBack");
    bed.add_fenced_agent(1, &[]);
    let status = bed.ends("unlucky", "Succeeded");
    assert_eq!((&status["pastAttempts"][0]["reason"], bed.marks("unlucky").len()), (&json!("BadGpu"), 2));
}

/// NCCL's usual symptoms: the rank with the lost GPU hangs, and its peer crashes or hangs too.
#[test]
fn a_rank_that_hangs_on_a_lost_gpu_costs_its_gang_no_retry() {
    let Some((mut bed, _gpus)) = fenced_cluster(2) else { return };
    let _others = [(); 2].map(|()| bed.add_fenced_agent(2, &[]));
    let _controller = bed.controller(&[]);
    let lost = nvidia::play(&[Gpu::Lost]);
    for (namespace, peer, limit) in [("crash", "exit 1", ""), ("hang", "HOLD", "idleTimeoutSeconds: 2,")] {
        bed.kube.kubectl(&format!("create namespace {namespace}"));
        let script = format!(
            "test $GPUJOB_ATTEMPT = 1 || exit 0; if test $NODE_RANK = 1; then {lost}; MARK; HOLD; fi; \
             until test -s @DIR/$GPUJOB_NAME.marks; do echo waiting; sleep 0.1; done; {peer}"
        );
        let job = format!("{namespace}/{namespace}");
        bed.submit(&job, &format!("steps: [{{name: a, nodes: 2, {limit} resources: {{gpu: 1}}, script: '{script}'}}]"));
        let status = bed.await_status(&job, |status| status["phase"] == "Succeeded");
        assert_says(&status["pastAttempts"], &["BadGpu"]);
        assert_eq!(
            (&status["steps"][0]["attempts"], &status["steps"][0]["infrastructureFailures"]),
            (&json!(2), &json!(1))
        );
    }
}

#[test]
fn an_agent_can_turn_the_checks_off_and_its_gpus_are_still_measured() {
    let mut bed = Testbed::start(&[]);
    let attributes = ("MESOS_ATTRIBUTES", "gpu_isolation:none;gpu_checks:none");
    bed.add_unfenced_agent(CPU_AGENT, 1, &[attributes]).set(0, Gpu::UncorrectedErrors(3));
    let _controller = bed.controller(&[]);
    // The step waits for two measured seconds, because status records whole seconds and a first sample may be shorter.
    let script =
        r#"until grep -Eqs "measured_millis.:([2-9][0-9]{3}|[0-9]{5})" ../.gpujob.task/gpus; do sleep 0.2; done"#;
    bed.submit("job", &format!("steps: [{{name: a, resources: {{gpu: 1}}, script: '{script}'}}]"));
    assert_eq!(bed.shows("job", "Completed")["tasks"][0]["gpu"]["neverUsed"], 1);
}
