//! The executor against a real agent. What it does within a task is tested without a cluster, in `src/executor/tests`.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use testbed::{S3, image, run};

use crate::containers::isolating;
use crate::harness::*;

/// Writes the ids of the executor's two processes to the file `JOB.executor`, the outer one first.
const NOTE_EXECUTOR: &str = "echo $(cut -d \" \" -f 4 /proc/$PPID/stat) $PPID >@DIR/$GPUJOB_NAME.executor";

fn executor_pids(bed: &Testbed, job: &str) -> Vec<String> {
    bed.file(&format!("{job}.executor")).split_whitespace().map(Into::into).collect()
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn a_step_runs_in_an_image_that_holds_one_static_program() {
    let Some(bed) = isolating(&[]) else { return };
    image::build_with_one_program(&bed.dir, "lone");
    let store = bed.folder_store();
    let _controller = Controller::start_fetching(&bed.dir, &bed.kube.kubeconfig, &bed.master.address(), &[&store]);
    let _server = bed.server(&[&store]);
    bed.dir.write("project/données", "uploaded\n");
    let step =
        "name: a, image: lone, files: [{name: given, content: \"given\\n\"}], command: [/busybox, cat, données, given]";
    for (name, workspace) in [("plain", ""), ("shared", "workspace: {size: 10Mi},")] {
        let manifest = bed.manifest(name, &format!("{workspace} steps: [{{{step}}}]"));
        gpujob(&bed, &["run", "--upload", "project", "-f", "-"], &manifest).exits(0);
        assert_eq!(command(&bed, &format!("logs {name}")).exits(0).text(), "uploaded\ngiven\n");
    }

    let check = "readiness: {command: [/busybox, test, -e, ready], periodSeconds: 1}";
    bed.submit("live", &format!("steps: [{{name: a, image: lone, command: [/busybox, sleep, '999'], {check}}}]"));
    let readiness = |status: &serde_json::Value| status["steps"][0]["tasks"][0]["readiness"].clone();
    bed.await_status("live", |status| readiness(status)["result"] == "exit code 1");
    command(&bed, "exec live -- /busybox touch ready").exits(0);
    bed.await_status("live", |status| readiness(status)["ready"] == true);
}

#[test]
fn killing_either_process_of_the_executor_fails_its_task_truly_and_leaves_no_process() {
    // The posix launcher cannot find a task's processes, so only the executor can end them.
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&["--infrastructure-retries=0"]);
    let script =
        format!("{NOTE_EXECUTOR}; setsid sleep 9999 & echo $! $$ >@DIR/$GPUJOB_NAME.pids; echo busy; MARK; wait");
    for (position, name) in ["outer", "inner"].into_iter().enumerate() {
        bed.submit(name, &format!("steps: [{{name: a, script: '{script}'}}]"));
        bed.await_marks(name, 1);
        bed.shows(name, "Running");
        let executor = executor_pids(&bed, name);
        run(Command::new("kill").args(["-9", &executor[position]]), "").unwrap();
        let status = bed.ends(name, "Failed");
        assert_eq!(status["steps"][0]["reason"], "ExecutorLost", "{status:#}");
        let of_step = bed.file(&format!("{name}.pids"));
        until("its processes to go", || {
            !of_step.split_whitespace().chain(executor.iter().map(|pid| &**pid)).any(is_alive)
        });
        assert_eq!(command(&bed, &format!("logs {name}")).exits(0).text(), "busy\n");
    }
}

#[test]
fn results_are_kept_while_the_agent_is_down_even_past_its_recovery_timeout() {
    let mut bed = Testbed::start(&[]);
    bed.add_agent_with(CPU_AGENT, &[("MESOS_RECOVERY_TIMEOUT", "8secs")]);
    let _controller = bed.controller(&[]);
    let start = format!("{NOTE_EXECUTOR}; MARK; HOLD");
    bed.submit(
        "good",
        &format!("steps: [{{name: a, outputs: [loss], script: '{start}; echo 0.5 >$GPUJOB_OUTPUTS/loss'}}]"),
    );
    bed.submit("bad", &format!("steps: [{{name: a, script: '{start}; echo diverged >&2; exit 3'}}]"));
    bed.submit("endless", &format!("steps: [{{name: a, script: '{start}'}}]"));
    let jobs = ["good", "bad", "endless"];
    for name in jobs {
        bed.await_marks(name, 1);
        bed.shows(name, "Running");
    }
    bed.agents[0].daemon.kill();
    bed.release("good");
    bed.release("bad");
    // The step that is still running is stopped at the recovery timeout, which the other two results must outlast.
    until("the steps to end", || jobs.iter().all(|name| !is_alive(&executor_pids(&bed, name)[1])));
    bed.release("endless");
    bed.agents[0].daemon.start();

    assert_eq!(bed.ends("good", "Succeeded")["steps"][0]["outputs"]["loss"], "0.5");
    let failed = &bed.ends("bad", "Failed")["steps"][0];
    assert_eq!((&failed["exitCode"], &failed["logTail"]), (&json!(3), &json!("diverged")));
    assert_eq!(bed.ends("endless", "Succeeded")["pastAttempts"][0]["reason"], "AgentLost");
    assert_eq!(jobs.map(|name| bed.marks(name).len()), [1, 1, 2]);
}

#[test]
fn a_workspace_has_one_path_for_all_steps_so_a_venv_and_a_link_keep_working() {
    let Some(bed) = isolating(&[]) else { return };
    let _controller = bed.controller(&[]);
    let steps = json!([
        {"name": "make", "script": "/usr/bin/python3 -m venv --without-pip env; echo 900 >ckpt; ln -s $PWD/ckpt last"},
        {"name": "use", "script": ". env/bin/activate; test $(command -v python) -ef env/bin/python; grep 900 last"},
        {"name": "in", "image": "busybox", "script": "ln -s $PWD/ckpt inner"},
        {"name": "again", "image": "busybox", "script": "grep 900 inner"},
    ]);
    bed.submit("job", &format!("workspace: {{size: 50Mi}}, steps: {steps}"));
    bed.ends("job", "Succeeded");
}

#[test]
fn the_working_directory_holds_only_what_the_job_put_there_under_any_name() {
    let Some(bed) = isolating(&[]) else { return };
    let (files, data) = (bed.dir.open_folder("files"), bed.dir.open_folder("data"));
    let _controller = bed.controller(&["--allow-host-path", &format!("{files},{data}")]);
    bed.dir.write("data/stderr", "downloaded");
    run(Command::new("sh").args(["-c", "echo unpacked >stdout; tar -cf all.tar stdout"]).current_dir(&data), "")
        .unwrap();

    let empty = "test -z \"$(ls -A)\"; echo needle >mine; echo needle; grep -r needle .; cp -r . $GPUJOB_SCRATCH";
    bed.submit("sandbox", &format!("steps: [{{name: a, script: '{empty}'}}]"));
    bed.submit("workspace", &format!("workspace: {{size: 10Mi}}, steps: [{{name: a, script: '{empty}'}}]"));
    for (name, image) in [("names", None), ("names-in-image", Some("busybox"))] {
        let mut step = json!({
            "name": "a",
            "files": [{"name": ".gpujob.task", "content": "given"}],
            "fetch": [{"uri": format!("{data}/stderr")}, {"uri": format!("{data}/all.tar")}],
            "volumes": [{"hostPath": data, "mountPath": "gpujob-mounts"}],
            "script": "touch new; cat .gpujob.task stderr $MESOS_SANDBOX/stdout; find . -type f | LC_ALL=C sort | xargs",
        });
        if let Some(image) = image {
            step["image"] = image.into();
        }
        bed.submit(name, &format!("steps: [{step}]"));
    }
    let python = json!(
        "#!/usr/bin/env python3\nimport os, sys\nsys.dont_write_bytecode = True\nimport model\nprint(os.listdir())"
    );
    bed.submit("python", &format!("steps: [{{name: a, files: [{{name: model.py, content: ''}}], script: {python}}}]"));
    bed.submit("beside", "steps: [{name: a, files: [{name: x, content: found}], script: 'cat $(dirname $0)/x'}]");

    let listing = "./.gpujob.task ./all.tar ./gpujob-mounts/all.tar ./gpujob-mounts/stderr ./gpujob-mounts/stdout ./new \
                   ./stderr ./stdout";
    let named = format!("givendownloadedunpacked\n{listing}\n");
    for (name, printed) in [
        ("sandbox", "needle\n./mine:needle\n"),
        ("workspace", "needle\n./mine:needle\n"),
        ("names", &named),
        ("names-in-image", &named),
        ("python", "['model.py']\n"),
        ("beside", "found"),
    ] {
        bed.ends(name, "Succeeded");
        assert_eq!(command(&bed, &format!("logs {name}")).exits(0).text(), printed, "{name}");
    }
}

#[test]
fn a_slow_upload_does_not_count_against_the_agents_timeout_and_an_expired_address_costs_no_retry() {
    const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(10);
    let mut bed = Testbed::start(&[]);
    let timeout = format!("{}secs", REGISTRATION_TIMEOUT.as_secs());
    bed.add_agent_with(CPU_AGENT, &[("MESOS_EXECUTOR_REGISTRATION_TIMEOUT", &timeout)]);
    let s3 = S3::start(&bed.dir);
    let downloads = Arc::new(AtomicUsize::new(0));
    let counter = downloads.clone();
    let proxy = Proxy::http(s3.port, move |request| {
        if !request.head.contains("X-Amz-Signature=") {
            return None;
        }
        // An attempt reads its ticket, and then the tree's root.
        match counter.fetch_add(1, SeqCst) {
            0 => return Some("403 Forbidden".into()),
            1 => {}
            _ => std::thread::sleep(REGISTRATION_TIMEOUT + Duration::from_secs(1)),
        }
        None
    });
    let [store, endpoint] = S3::flags(proxy.port);
    let (_controller, _server) = (bed.controller(&[&store, &endpoint]), bed.server(&[&store, &endpoint]));
    bed.dir.write("project/data", "arrived");
    assert_eq!(command(&bed, "run --name job --upload project -- cat data").exits(0).text(), "arrived");
    let status = bed.status("job");
    assert_eq!(status["pastAttempts"][0]["reason"], "UploadExpired");
    assert_eq!((downloads.load(SeqCst), &status["steps"][0]["retriesUsed"]), (3, &json!(null)));
    assert!(!status.to_string().contains("X-Amz"), "{status}");
}

#[test]
fn a_step_can_have_a_mebibyte_of_text() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let step = |bytes: usize| {
        let variables = [json!({"name": "A", "value": "z".repeat(100_000)})];
        let script = format!("wc -c <data; echo ${{#A}} #{}", "x".repeat(300_000));
        json!({"name": "a", "script": script, "env": variables, "files": [{"name": "data", "content": "y".repeat(bytes)}]})
    };
    let manifest = |bytes| bed.manifest("job", &format!("steps: [{}]", step(bytes)));
    assert_says(gpujob(&bed, &["validate", "-f", "-"], &manifest(700_000)).exits(1).text(), &["at most 1024 KiB"]);
    gpujob(&bed, &["run", "-f", "-"], &manifest(600_000)).exits(0);
    assert_eq!(command(&bed, "logs job").exits(0).text(), "600000\n100000\n");
}
