//! Jobs under tools that apply them again and again, and judge their health.

use std::process::Command;

use serde_json::Value;
use testbed::{run, tool};

use crate::chart::helm;
use crate::harness::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/gitops");

fn lua(value: &Value) -> String {
    match value {
        Value::Object(fields) => format!(
            "{{{}}}",
            fields.iter().map(|(key, value)| format!("[{key:?}]={},", lua(value))).collect::<String>()
        ),
        Value::Array(items) => format!("{{{}}}", items.iter().map(|item| lua(item) + ",").collect::<String>()),
        Value::Null => "nil".into(),
        other => other.to_string(),
    }
}

/// What Argo CD makes of the job, and the conditions that are true, which are all that kstatus reads.
fn health(bed: &Testbed, name: &str) -> String {
    health_of(&bed.kube.job(name).unwrap())
}

pub fn health_of(job: &Value) -> String {
    let script = format!("obj = {}; io.write(dofile('{EXAMPLES}/argocd/health.lua').status)", lua(job));
    let conditions =
        job["status"]["conditions"].as_array().into_iter().flatten().filter(|condition| condition["status"] == "True");
    let argo = run(Command::new(tool("lua")).arg("-"), &script).unwrap();
    conditions.fold(argo, |text, condition| format!("{text} {}", condition["type"].as_str().unwrap()))
}

#[test]
fn every_phase_has_the_right_health() {
    let bed = Testbed::start(&[CPU_AGENT]);
    bed.submit("job", "steps: [{name: a, script: HOLD, resources: {gpu: 1}}]");
    bed.kube.kubectl("annotate gj job gpujob.dev/healthy-when=Running");
    assert_eq!(health(&bed, "job"), "Progressing");
    let mut controller = bed.controller(&[]);
    let reaches = |phase: &str, expected: &str| {
        bed.await_status("job", |status| status["phase"] == phase);
        assert_eq!(health(&bed, "job"), expected);
    };
    reaches("Pending", "Progressing Reconciling");
    bed.submit("job", "steps: [{name: a, script: HOLD}]");
    reaches("Running", "Healthy Ready");
    bed.kube.kubectl("annotate gj job gpujob.dev/healthy-when-");
    until("the annotation's removal to show", || health(&bed, "job") == "Progressing Reconciling");
    bed.patch("job", json!({"suspend": true}));
    reaches("Suspended", "Suspended Reconciling Suspended");
    bed.release("job");
    bed.patch("job", json!({"suspend": false}));
    reaches("Succeeded", "Healthy Ready Complete");
    controller.daemon.terminate();
    bed.submit("job", "steps: [{name: a, script: 'exit 1'}]");
    assert!(health(&bed, "job").starts_with("Progressing"));
    controller.daemon.start();
    reaches("Failed", "Degraded Stalled Failed");
}

#[test]
fn helm_waits_for_the_result_of_a_job_in_a_chart() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let install = |name: &str, script: &str, seconds: u32| {
        bed.dir.write(&format!("{name}/Chart.yaml"), "{apiVersion: v2, name: job, version: 1.0.0}");
        bed.dir.write(
            &format!("{name}/templates/job.yaml"),
            bed.manifest(name, &format!("steps: [{{name: a, script: '{script}'}}]")),
        );
        helm(&bed, &format!("install {name} {}/{name} --wait --timeout {seconds}s", bed.dir.path.display()))
    };
    assert_says(install("unseen", "true", 5).unwrap_err(), &["InProgress", "deadline exceeded"]);
    let _controller = bed.controller(&[]);
    install("good", "sleep 3; MARK", 120).unwrap();
    assert_eq!((&bed.status("good")["phase"], bed.marks("good").len()), (&json!("Succeeded"), 1));
    let failure = install("bad", "exit 3", 120).unwrap_err();
    assert!(failure.contains("Failed") && !failure.contains("deadline"), "{failure}");
}

#[test]
fn applying_in_a_loop_runs_a_job_once_and_never_shows_a_diff() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let manifest = bed.manifest("job", "workspace: {size: 10Mi}, steps: [{name: a, script: 'MARK; HOLD', resources: {cpu: 0.5}}, {name: b, script: MARK}]");
    let sync_until = |holds: &dyn Fn(&Value) -> bool| {
        until("the job", || {
            let held = bed.kube.job("job").is_ok_and(|job| holds(&job["status"]));
            bed.kube.try_kubectl(&["apply", "--server-side", "-f", "-"], &manifest).unwrap();
            // A status write between kubectl's read and its dry run shows as a diff of status, and passes.
            held && bed.kube.try_kubectl(&["diff", "--server-side", "-f", "-"], &manifest) == Ok(String::new())
        })
    };
    sync_until(&|_| true);
    let _controller = bed.controller(&[]);
    sync_until(&|status| status["phase"] == "Running");
    bed.release("job");
    sync_until(&|status| status["phase"] == "Succeeded");
    run_another_job(&bed, "other");
    assert_eq!(
        (bed.marks("job"), &bed.kube.job("job").unwrap()["metadata"]["generation"]),
        (vec!["a:1".into(), "b:1".into()], &json!(1))
    );
}

#[test]
fn editing_a_script_under_kustomize_reruns_from_its_step() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    run(Command::new("cp").args(["-r", &format!("{EXAMPLES}/job")]).arg(&bed.dir.path), "").unwrap();
    let sync = || {
        bed.kube.apply(&run(Command::new(tool("kustomize")).arg("build").arg(bed.dir.path.join("job")), "").unwrap());
        column(&bed.ends("pipeline", "Succeeded"), "tasks")
    };
    let before = sync();
    bed.dir.write("job/train.sh", "#!/bin/sh\nwc -c <data.txt >model.txt\n");
    let after = sync();
    assert_eq!([0, 1, 2].map(|step| before[step] == after[step]), [true, false, false]);
}

#[test]
fn a_cron_job_catches_up_once_follows_its_policy_and_survives_a_restart() {
    let bed = Testbed::start(&[CPU_AGENT]);
    // The latest New Year's Day is its one due time, however often the test looks.
    let cron = |name: &str, fields: &str| {
        let template =
            "{metadata: {labels: {from: NAME}}, spec: {steps: [{name: a, script: 'echo NAME >>@DIR/runs; HOLD'}]}}"
                .replace("NAME", name);
        bed.kube.apply(
            &bed.manifest(name, &format!("{fields}, jobTemplate: {template}"))
                .replace("kind: GpuJob", "kind: GpuCronJob")
                .replace("$GPUJOB_NAME", name),
        );
        bed.kube.kubectl(&format!(r#"patch gcj {name} --subresource=status --type=merge -p {{"status":{{"lastScheduleTime":"1525-01-01T00:00:00Z"}}}}"#));
    };
    let says = |name: &str, text: &str| {
        eventually(name, || {
            Some(bed.kube.kubectl(&format!("get gcj {name} -o wide")))
                .filter(|row| !row.contains(text))
                .map_or(Ok(()), Err)
        })
    };
    let jobs = |name: &str| {
        bed.kube.kubectl(&format!("get gj -l from={name} -o name")).lines().map(String::from).collect::<Vec<_>>()
    };
    let patch = |name: &str, spec: Value| {
        bed.kube
            .try_kubectl(&["patch", "gcj", name, "--type=merge", "-p", &json!({"spec": spec}).to_string()], "")
            .unwrap()
    };
    cron("paused", "schedule: '@yearly', timeZone: Europe/Berlin, suspend: true, concurrencyPolicy: Forbid");
    cron("late", "schedule: '@yearly', startingDeadlineSeconds: 0");
    cron("wrong", "schedule: '@yearly', timeZone: Berlin");
    let mut controller = bed.controller(&[]);
    says("paused", "suspended");
    says("late", "missed its startingDeadlineSeconds");
    says("wrong", "spec.timeZone must be");

    patch("paused", json!({"suspend": false}));
    until("the catch-up", || !bed.file("runs").is_empty());
    controller.daemon.kill();
    bed.kube.kubectl(r#"patch gcj paused --subresource=status --type=merge -p {"status":{"lastScheduleTime":"1525-01-01T00:00:00Z"}}"#);
    restart(&mut controller);
    until("the time to be recorded again", || {
        !bed.kube.kubectl("get gcj paused -o jsonpath={.status.lastScheduleTime}").starts_with("1525")
    });
    let first = jobs("paused");
    assert_eq!((first.len(), bed.file("runs")), (1, "paused\n".into()));

    patch("paused", json!({"schedule": "* * * * *"}));
    says("paused", "waits for paused-");
    patch("paused", json!({"concurrencyPolicy": "Replace", "successfulJobsHistoryLimit": 0}));
    until("the replacement", || bed.file("runs").lines().count() >= 2 && !jobs("paused").contains(&first[0]));
    bed.release("paused");
    until("a success", || !bed.kube.kubectl("get gcj paused -o jsonpath={.status.lastSuccessfulTime}").is_empty());
    until("the history to be cleared", || jobs("paused").is_empty());
}

#[test]
fn a_late_write_of_a_cron_jobs_status_does_not_undo_a_newer_one() {
    let bed = Testbed::start(&[]);
    let api = Proxy::tcp(bed.kube.port);
    let kubeconfig = bed.kube.kubeconfig_for(api.port, None);
    let _controller =
        Controller::start(&bed.dir, &kubeconfig, &bed.master.address(), &["--lease-duration-seconds=600"]);
    let apply = |name: &str| {
        let spec = "schedule: '@yearly', jobTemplate: {spec: {steps: [{name: a, script: 'true'}]}}";
        bed.kube.apply(&bed.manifest(name, spec).replace("kind: GpuJob", "kind: GpuCronJob"));
    };
    apply("first");
    until("the controller to report", || bed.kube.kubectl("get gcj first -o wide").contains("the next run is due"));

    // The controller hears of the new object, and its first write is held on the way.
    api.hold_after(1);
    apply("second");
    until("the write to be held", || api.is_holding());
    bed.kube.kubectl(
        r#"patch gcj second --subresource=status --type=merge -p {"status":{"lastScheduleTime":"2020-01-01T00:00:00Z"}}"#,
    );
    api.mend();
    until("the run that was missed since then", || bed.kube.kubectl("get gj -o name").contains("/second-"));
}

#[test]
fn a_cron_job_that_cannot_work_shows_it_in_a_condition_a_column_and_an_event() {
    let bed = Testbed::start(&[]);
    let _controller = bed.controller(&[]);
    let apply = |name: &str, schedule: &str, step: &str| {
        let spec = format!("schedule: '{schedule}', jobTemplate: {{spec: {{steps: [{{name: a, {step}}}]}}}}");
        bed.kube.apply(&bed.manifest(name, &spec).replace("kind: GpuJob", "kind: GpuCronJob"));
    };
    let shows = |name: &str, ready: &str| {
        eventually(name, || {
            let table = bed.kube.kubectl(&format!("get gcj {name}"));
            let last_column: Vec<_> = table.lines().filter_map(|line| line.split_whitespace().last()).collect();
            if last_column == ["READY", ready] { Ok(()) } else { Err(table) }
        });
        bed.kube.kubectl(&format!("get gcj {name} -o jsonpath={{.status.conditions}}"))
    };
    apply("quartz", "0 0 2 * * ?", "script: x");
    apply("empty", "@yearly", "");
    for (name, problem) in [
        ("quartz", "spec.schedule must be five cron fields"),
        ("empty", "spec.jobTemplate.spec.steps[0] has nothing to run"),
    ] {
        assert_says(shows(name, "False"), &["Stalled", "InvalidSpec", problem]);
        let events = || {
            bed.kube.kubectl(&format!(
                "get events --field-selector involvedObject.kind=GpuCronJob,involvedObject.name={name}"
            ))
        };
        until("the Event", || events().contains(problem));
        assert_eq!(events().matches("Warning").count(), 1);
    }
    apply("quartz", "0 2 * * *", "script: x");
    assert!(!shows("quartz", "True").contains("Stalled"));
}
