//! `gpujob run` and `retry` for a job that exists.

use std::process::Command;
use std::sync::{Arc, Barrier, Once};

use testbed::Daemon;

use crate::dashboard::TOLERANT_JOB;
use crate::harness::*;

/// Notes the step, its index and the uploaded version in the job's marks.
const NOTE_VERSION: &str = "echo $GPUJOB_STEP$GPUJOB_INDEX:$(cat version) >>@DIR/$GPUJOB_NAME.marks";

fn start_run(bed: &Testbed, name: &str, flags: &str) -> Daemon {
    gpujob_daemon(bed, name, &Vec::from_iter(format!("run -f job.yaml {flags}").split_whitespace()))
}

fn config_map(content: &str) -> String {
    format!(
        "---\n{}\n",
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, "data": {"run.sh": content}})
    )
}

fn stored_script(bed: &Testbed) -> String {
    bed.kube.kubectl(r"get configmap code -o jsonpath={.data.run\.sh}")
}

#[test]
fn a_new_upload_is_refused_while_tasks_run_and_replace_runs_every_live_step_with_it() {
    let (bed, _controller, _server) = with_server(&[]);
    let steps = format!(
        "workspace: {{size: 10Mi}}, steps: [{{name: done, script: '{NOTE_VERSION}'}},
            {{name: sweep, array: {{count: 2, parallelism: 1}}, script: '{NOTE_VERSION}; test $GPUJOB_INDEX = 0 || HOLD'}},
            {{name: side, needs: [done], script: '{NOTE_VERSION}; HOLD'}}]"
    );
    bed.dir.write("job.yaml", config_map("first") + &bed.manifest("job", &steps));
    bed.dir.write("project/version", "1");
    let mut first = start_run(&bed, "first", "--upload project");
    bed.await_marks("job", 4);
    assert_eq!(command(&bed, "run -f job.yaml --upload project --detach").exits(0).text(), "job\n");

    bed.dir.write("job.yaml", config_map("second") + &bed.manifest("job", &steps));
    bed.dir.write("project/version", "2");
    let refusal = command(&bed, "run -f job.yaml --upload project").exits(3).stderr;
    assert_says(&refusal, &["job is running side, sweep", "a new upload", "--name", "--replace"]);
    assert!(!refusal.contains("uploaded") && !refusal.contains("applied"), "{refusal}");
    assert_eq!(
        (stored_script(&bed).as_str(), &bed.kube.job("job").unwrap()["metadata"]["generation"]),
        ("first", &json!(1))
    );

    let mut second = start_run(&bed, "second", "--upload project --replace");
    assert_eq!(first.wait().code(), Some(1));
    assert_says(first.log(), &["another edit has replaced the work of job", "another upload"]);
    bed.await_marks("job", 7);
    bed.release("job");
    assert!(second.wait().success(), "{}", second.log());
    let mut marks = bed.marks("job");
    marks.sort();
    assert_eq!(marks, ["done:1", "side:1", "side:2", "sweep0:1", "sweep0:2", "sweep1:1", "sweep1:2"]);
    assert_says(second.log(), &["stopping the tasks of side, sweep", "the results of done are from earlier code"]);

    let upload = bed.kube.job("job").unwrap()["spec"]["upload"].clone();
    let status = command(&bed, "status job").exits(0).text();
    assert_says(status, &["UPLOAD", "(earlier)", &upload.as_str().unwrap()[7..15], "the results of done are from"]);
    let report = command(&bed, "status job -o json").exits(0).json();
    assert_eq!(report["steps"][2]["attempts"].as_array().unwrap().last().unwrap()["upload"], upload);
}

#[test]
fn a_failed_array_names_its_indexes_of_earlier_code_and_the_files_that_the_upload_kept() {
    let (bed, _controller, _server) = with_server(&[]);
    let script = "echo 900 >ckpt; test $GPUJOB_INDEX -lt $(cat version)";
    let steps = format!(
        "workspace: {{size: 10Mi}}, steps: [{{name: a, array: {{count: 3, parallelism: 1}}, script: '{script}'}}]"
    );
    bed.dir.write("job.yaml", bed.manifest("job", &steps));
    bed.dir.write("project/ckpt", "10");
    bed.dir.write("project/version", "2");
    command(&bed, "run -f job.yaml --upload project").exits(1);
    bed.dir.write("project/ckpt", "20");
    bed.dir.write("project/version", "3");
    let told = ["the results of a (indexes 0-1) are from earlier code", "which has what a step wrote: ckpt"];
    assert_says(command(&bed, "run -f job.yaml --upload project").exits(0).stderr, &told);
    assert_says(command(&bed, "status job").exits(0).text(), &told);
}

#[test]
fn a_job_that_has_ended_says_that_nothing_ran_and_keeps_its_commit() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let write = |script: &str| {
        let job = bed.manifest("job", "steps: [{name: a, files: [{configMap: code}], script: 'MARK; sh run.sh'}]");
        bed.dir.write("code/job.yaml", config_map(script) + &job);
    };
    let git = |line: &str| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=a", "-c", "user.email=a@example.org"]).args(line.split(' '));
        testbed::run(git.current_dir(bed.dir.path.join("code")), "").unwrap().trim().to_owned()
    };
    let commit = || bed.kube.job("job").unwrap()["metadata"]["annotations"]["gpujob.dev/commit"].clone();
    let run = |flags: &str| command(&bed, &format!("run -f code/job.yaml{flags}"));
    write("exit 1");
    for line in ["init -q", "add .", "commit -qm first"] {
        git(line);
    }
    let head = git("rev-parse HEAD");
    assert!(!run("").exits(1).stderr.contains("nothing ran"));
    assert_eq!(commit(), head);

    write("exit 0");
    assert_says(run("").exits(1).stderr, &["nothing ran", "the ConfigMap code", "gpujob retry job"]);
    assert_eq!(commit(), head);
    run(" --from a").exits(0);
    assert_eq!(commit(), format!("{head}-dirty"));
    assert_says(run("").exits(0).stderr, &["nothing ran: job has succeeded already", "--from STEP"]);

    write("exit 7");
    assert_says(run("").exits(3).stderr, &["nothing ran", "the ConfigMap code", "--name", "--from STEP"]);
    assert_eq!(stored_script(&bed), "exit 0");
    assert_says(run(" --from b").exits(3).stderr, &["no such step; it has a"]);
    assert_says(run(" --from a").exits(1).text(), &["exited with code 7"]);
    assert_eq!(bed.marks("job"), ["a:1", "a:2", "a:3"]);
}

#[test]
fn an_edit_that_would_stop_a_task_needs_replace_and_no_watcher_takes_the_new_result_for_its_own() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.dir.write("job.yaml", bed.manifest("job", "steps: [{name: a, script: 'MARK; HOLD'}]"));
    let mut watchers = vec![start_run(&bed, "first", "")];
    bed.await_marks("job", 1);
    watchers.push(gpujob_daemon(&bed, "watch", &["watch", "job"]));
    until("the watch to show the job", || watchers[1].log().contains("Running"));

    bed.dir.write("job.yaml", bed.manifest("job", "steps: [{name: a, script: MARK}]"));
    assert_says(command(&bed, "run -f job.yaml").exits(3).stderr, &["job is running a", "--name", "--replace"]);
    command(&bed, "run -f job.yaml --name other").exits(0);
    assert!(watchers.iter_mut().all(Daemon::is_running));
    command(&bed, "run -f job.yaml --replace").exits(0);
    for mut watcher in watchers {
        assert_eq!(watcher.wait().code(), Some(1));
        assert_says(watcher.log(), &["another edit has replaced", "its step a was changed"]);
    }
}

#[test]
fn a_submission_that_is_overtaken_after_its_decision_decides_again() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    for job in ["applied", "patched"] {
        run_another_job(&bed, job);
    }
    // A field of another tool makes the command replace the spec, in place of applying it.
    bed.patch("patched", json!({"priority": 1}));
    for job in ["new", "applied", "patched"] {
        let file = bed.dir.write("job.yaml", bed.manifest(job, "steps: [{name: a, script: 'echo mine'}]"));
        let rival = || {
            bed.submit(job, "steps: [{name: a, script: 'MARK; HOLD'}]");
            bed.await_marks(job, 1);
        };
        let ran = run_overtaken(&bed, &file, rival);
        assert_says(ran.exits(3).stderr, &[&format!("{job} is running a")]);
        bed.release(job);
        assert_eq!(bed.ends(job, "Succeeded")["steps"][0]["attempts"], 1);
    }
}

/// Holds back the command's first real write until `rival` has returned.
fn run_overtaken(bed: &Testbed, file: &str, rival: impl FnOnce()) -> Ran {
    let meeting = Arc::new(Barrier::new(2));
    let (proxys_meeting, once) = (meeting.clone(), Once::new());
    let api = TamperedApi::start(bed, move |request| {
        if request.head.starts_with("PATCH") && !request.head.contains("dryRun") {
            once.call_once(|| {
                proxys_meeting.wait();
                proxys_meeting.wait();
            });
        }
        None
    });
    std::thread::scope(|scope| {
        let command = scope.spawn(|| gpujob_as(&api.kubeconfig, bed, &["run", "-f", file], ""));
        meeting.wait();
        rival();
        meeting.wait();
        command.join().unwrap()
    })
}

#[test]
fn a_job_whose_status_never_rests_can_still_be_replaced() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("job", "steps: [{name: a, script: 'MARK; HOLD'}]");
    bed.await_marks("job", 1);
    let api = TamperedApi::start(&bed, |request| {
        let conflict = json!({"kind": "Status", "status": "Failure", "reason": "Conflict", "code": 409});
        let is_fenced = String::from_utf8_lossy(&request.body).contains("resourceVersion");
        is_fenced.then(|| format!("409 Conflict\r\nContent-Type: application/json\r\n\r\n{conflict}"))
    });
    let edited =
        bed.manifest("job", "steps: [{name: a, script: MARK}]").replace("namespace: default", "labels: {a: b}");
    gpujob_as(&api.kubeconfig, &bed, &["run", "-f", "-", "--replace"], &edited).exits(0);
    assert_eq!((bed.marks("job").len(), &bed.kube.job("job").unwrap()["metadata"]["labels"]["a"]), (2, &json!("b")));
}

/// The testbed's API server without TLS, behind a proxy that can delay or answer each request.
struct TamperedApi {
    kubeconfig: String,
    _proxy: Proxy,
    _kubectl: Daemon,
}

impl TamperedApi {
    fn start(bed: &Testbed, tamper: impl Fn(&proxy::Request) -> Option<String> + Send + Sync + 'static) -> Self {
        let port = testbed::free_port();
        let mut kubectl = Command::new(testbed::tool("kubectl"));
        kubectl.args(["proxy", "--address=127.0.0.1", &format!("--port={port}")]).envs(bed.kube.client_variables());
        let kubectl = bed.dir.daemon(&format!("kubectl-{port}"), kubectl);
        until("kubectl to serve the API", || kubectl.log().contains("Starting to serve"));
        let proxy = Proxy::http(port, tamper);
        let kubeconfig = json!({
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": {"server": format!("http://{}", proxy.address())}}],
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        });
        Self {
            kubeconfig: bed.dir.write("tampered.kubeconfig", kubeconfig.to_string()),
            _proxy: proxy,
            _kubectl: kubectl,
        }
    }
}

#[test]
fn retry_names_the_work_that_it_would_repeat_and_asks_first() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("job", TOLERANT_JOB);
    bed.await_marks("job", 1);
    let generation = || bed.kube.job("job").unwrap()["metadata"]["generation"].clone();
    let on_terminal = |line: &str, answer: &str| {
        let mut script = Command::new("script");
        script.args(["-qefc", &format!("{} {line}", testbed::built("gpujob").display()), "/dev/null"]);
        let output = testbed::output(script.envs(bed.kube.client_variables()), answer);
        Ran { code: output.status.code(), stdout: output.stdout, stderr: String::new() }
    };
    let running = "throws away the running work of train";
    assert_says(gpujob(&bed, &["retry", "job"], "y\n").exits(3).stderr, &[running, "--yes"]);
    for line in ["retry job", "retry job --from sweep"] {
        assert_says(on_terminal(line, "\n").exits(3).text(), &[running, "[y/N]"]);
    }
    bed.release("job");
    bed.ends("job", "Succeeded");
    assert_says(command(&bed, "retry job").exits(3).stderr, &["repeats the finished work of train"]);
    assert_eq!(generation(), 1);

    on_terminal("retry job", "y\n").exits(0);
    bed.ends("job", "Succeeded");
    for line in ["retry job --yes", "retry job --from train"] {
        command(&bed, line).exits(0);
        bed.ends("job", "Succeeded");
    }
    assert_eq!(bed.marks("job"), ["train:1", "train:2", "train:3", "train:4"]);
}

#[test]
fn output_that_cannot_be_read_never_gives_exit_code_0() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let script = "echo lost; rm $MESOS_SANDBOX/../.gpujob.task/log";
    let told = ["has succeeded, but some of its output could not be read"];
    assert_says(gpujob(&bed, &["run", "--", "sh", "-c", script], "").exits(3).stderr, &told);
    let manifest = bed.manifest("job", &format!("steps: [{{name: a, script: '{script}'}}]"));
    assert_says(gpujob(&bed, &["run", "-f", "-", "--logs"], &manifest).exits(3).stderr, &told);
}

#[test]
fn a_cron_job_and_a_service_get_the_upload() {
    let (bed, _controller, _server) = with_server(&[]);
    bed.dir.write("project/version", "1");
    let script = format!("cat version >>{}/$GPUJOB_STEP.marks", bed.dir.open_folder("files"));
    let apply = |kind: &str, spec: serde_json::Value| {
        let manifest = json!({"apiVersion": "gpujob.dev/v1", "kind": kind, "metadata": {"name": "own"}, "spec": spec});
        let ran = gpujob(&bed, &["run", "-f", "-", "--upload", "project"], &manifest.to_string()).exits(0);
        assert_says(ran.stderr, &[&format!("{}/own applied", kind.to_lowercase())]);
        assert_says(gpujob(&bed, &["run", "-f", "-"], &manifest.to_string()).exits(3).stderr, &["removes the upload"]);
    };
    let steps = json!([{"name": "nightly", "script": script}]);
    apply("GpuCronJob", json!({"schedule": "* * * * *", "jobTemplate": {"spec": {"steps": steps}}}));
    let serve = format!("cat version >>{}/served; sleep 999", bed.dir.open_folder("files"));
    for served in ["1", "12"] {
        apply("GpuService", json!({"template": {"script": serve}, "minReadySeconds": 0, "stopDelaySeconds": 0}));
        until("the replica to read its upload", || bed.file("served") == served);
        bed.dir.write("project/version", "2");
    }
    until("the cron job to read its upload", || bed.file("nightly.marks").starts_with('1'));
}

#[test]
fn a_second_job_cannot_change_the_script_of_the_first() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let job = bed.manifest(
        "job",
        "steps: [{name: a, script: 'MARK; HOLD'}, {name: b, files: [{configMap: code}], script: 'true'}]",
    );
    bed.dir.write("job.yaml", config_map("first") + &job);
    command(&bed, "run -f job.yaml --detach").exits(0);
    bed.await_marks("job", 1);
    bed.dir.write("job.yaml", config_map("second") + &job);
    let refusal = command(&bed, "run -f job.yaml --name other --detach").exits(3).stderr;
    assert_says(refusal, &["the ConfigMap code, which job still has to run with"]);
    assert_eq!(stored_script(&bed), "first");
    bed.release("job");
    bed.ends("job", "Succeeded");
    command(&bed, "run -f job.yaml --name other --detach").exits(0);
}
