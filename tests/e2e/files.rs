//! `gpujob ls`, `cp` and `top`.

mod stored;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::containers::isolating;
use crate::harness::*;

/// It leaves every kind of thing that a working directory can have.
const FILL: &str = r#"mkdir -p out/deep/er out/empty; seq 100000 >out/deep/er/numbers; touch out/nothing; echo x >"out/a+b &c%20#?é"
    printf "x" >"$(printf "out/two\\nlines\\033[2J")"; echo "echo hi" >out/run; chmod +x out/run; mkfifo out/pipe
    ln -s deep/er/numbers out/latest; ln -s .. out/deep/up; ln -s /etc/passwd out/stolen; ln -s /etc out/etc; echo $GPUJOB_NAME >top"#;
const PLAIN_FILES: [&str; 5] = ["a+b &c%20#?é", "deep/er/numbers", "nothing", "run", "two\nlines\x1b[2J"];

fn submit_filling(bed: &Testbed, name: &str, fields: &str, then: &str) {
    let script = bed.dir.write("files/fill.sh", FILL);
    bed.submit(name, &format!("{fields} steps: [{{name: a, script: 'sh -e {script}; MARK; {then}'}}]"));
    bed.await_marks(name, 1);
}

/// `flags` ends with a space unless it is empty.
fn assert_copies(bed: &Testbed, flags: &str, job: &str, keeps_links: bool) {
    let run = |verb: &str, rest: &str| command(bed, &format!("{verb} {flags}{job}{rest}"));
    let listing = run("ls", ":out").exits(0).text();
    assert_says(&listing, &["deep/ ", "nothing", "two"]);
    assert!(!listing.contains('\x1b') && !listing.contains("numbers  5"), "{listing}");
    assert_eq!(run("ls", ":out/deep/er/numbers -o json").exits(0).json()[0]["size"], 588_895);

    let copy = format!("copy-{:x}", fastrand::u32(..));
    let warnings = run("cp", &format!(":out {copy}")).exits(0).stderr;
    assert_says(warnings, &["out/stolen, which is a link that leaves", "out/etc, which is a link", "out/pipe"]);
    let mut expected = [&PLAIN_FILES[..], if keeps_links { &["latest", "deep/up"] } else { &["latest"] }].concat();
    expected.sort();
    assert_eq!(files_under(bed, &copy), expected);
    let copy = bed.dir.path.join(copy);
    assert_eq!(
        fs::read_to_string(copy.join("latest")).unwrap(),
        (1..=100_000).map(|n| format!("{n}\n")).collect::<String>()
    );
    let is_executable = |name| copy.join(name).metadata().unwrap().permissions().mode() & 0o100 != 0;
    assert!(copy.join("empty").is_dir() && is_executable("run") && !is_executable("nothing"));

    run("cp", &format!(":top {}", copy.display())).exits(0);
    assert_eq!(fs::read_to_string(copy.join("top")).unwrap(), format!("{job}\n"));
    run("cp", ":out/latest renamed").exits(0);
    assert_eq!(fs::metadata(bed.dir.path.join("renamed")).unwrap().len(), 588_895);
    for (path, complaint) in [
        ("out/stolen", "link that leaves"),
        ("out/etc", "link that leaves"),
        ("out/etc/passwd", "link that leaves"),
        ("out/absent/file", "no such file"),
        ("out/pipe", "no file or folder"),
    ] {
        assert_says(run("cp", &format!(":{path} refused")).exits(3).stderr, &[complaint]);
        assert!(!bed.dir.path.join("refused").exists(), "{path}");
    }
}

fn assert_no_reader_is_left(bed: &Testbed) {
    until("the readers to go", || bed.kube.kubectl("get gj -l gpujob.dev/reader -o name").is_empty());
    let copies = bed.agents.iter().flat_map(|agent| files_under(bed, agent.folder.to_str().unwrap()));
    assert_eq!(Vec::from_iter(copies.filter(|name| name.contains("copy.own"))), [""; 0]);
}

#[test]
fn files_come_out_of_a_volume_a_shared_folder_and_a_sandbox_while_the_job_runs_and_after() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let shared = bed.dir.open_folder("nfs");
    let _controller = bed.controller(&["--allow-host-path", &shared]);
    let _server = bed.server(&[]);
    submit_filling(&bed, "volume", "workspace: {size: 10Mi},", "HOLD");
    submit_filling(&bed, "shared", &format!("workspace: {{sharedPath: {shared}}},"), "HOLD");
    submit_filling(&bed, "sandbox", "", "true");
    assert_copies(&bed, "", "volume", true);
    assert_copies(&bed, "", "shared", true);
    assert_copies(&bed, "", "sandbox", false);
    assert!(!command(&bed, "ls volume --step a").exits(0).text().contains("stdout"));
    bed.release("volume");
    bed.ends("volume", "Succeeded");
    assert_copies(&bed, "--direct ", "volume", true);
    for (name, workspace) in [("moved", "size: 10Mi".into()), ("moved-shared", format!("sharedPath: {shared}"))] {
        let script = "cd ..; mv run-1 old; ln -s /etc run-1";
        bed.submit(name, &format!("workspace: {{{workspace}}}, steps: [{{name: a, script: '{script}'}}]"));
        bed.ends(name, "Succeeded");
        assert_says(command(&bed, &format!("cp {name}:passwd .")).exits(3).stderr, &["link that leaves"]);
    }
    assert_no_reader_is_left(&bed);
    assert!(bed.master.completed_tasks().iter().all(|task| !task["resources"].to_string().contains("gpus")));

    bed.submit("array", "steps: [{name: a, array: {count: 2}, script: 'echo $GPUJOB_INDEX >result'}]");
    bed.ends("array", "Succeeded");
    for index in ["1", "0"] {
        command(&bed, &format!("cp array:result . --index {index}")).exits(0);
        assert_eq!(fs::read_to_string(bed.dir.path.join("result")).unwrap().trim(), index);
    }
    assert_says(command(&bed, "cp array:result .").exits(3).stderr, &["a is an array", "--index", "--all"]);
    command(&bed, "cp array:res* each --all").exits(0);
    assert_eq!(files_under(&bed, "each"), ["0/result", "1/result"]);
    assert_eq!(fs::read_to_string(bed.dir.path.join("each/1/result")).unwrap(), "1\n");
    for job in ["volume", "sandbox"] {
        command(&bed, &format!("cp {job}:out/**/n* matches-{job}")).exits(0);
        assert_eq!(files_under(&bed, &format!("matches-{job}")), ["deep/er/numbers", "nothing"]);
    }
    bed.dir.write("out/run", "edited");
    assert_says(command(&bed, "cp volume:out .").exits(3).stderr, &["out/run differs here", "--force"]);
    assert_eq!(fs::read_to_string(bed.dir.path.join("out/run")).unwrap(), "edited");
    command(&bed, "cp volume:out . --force").exits(0);
    assert_eq!(fs::read_to_string(bed.dir.path.join("out/run")).unwrap(), "echo hi\n");
    assert_says(command(&bed, "cp result volume:out").exits(2).stderr, &["run --upload sends files"]);
    assert_says(command(&bed, "ls volume --index 1").exits(3).stderr, &["add --step"]);
    assert_says(command(&bed, "cp volume:../run-2 .").exits(2).stderr, &["leaves the working directory"]);
    assert_says(command(&bed, "run --upload . -- true").exits(3).stderr, &["has no store", "store.url"]);
}

#[test]
fn a_copy_keeps_what_was_edited_while_the_job_waited_and_can_be_uploaded_again() {
    let (bed, _controller, _server) = with_server(&[]);
    let read = |name: &str| fs::read_to_string(bed.dir.path.join("project").join(name)).unwrap();
    bed.dir.write("project/train.py", "old code");
    let manifest = bed
        .manifest("job", "suspend: true, steps: [{name: a, script: 'echo 1 >model; echo mine >stdout; echo trained'}]");
    gpujob(&bed, &["run", "-f", "-", "--upload", "project", "--detach"], &manifest).exits(0);
    bed.dir.write("project/train.py", "new code");
    command(&bed, "resume job").exits(0);
    bed.ends("job", "Succeeded");
    for line in ["cp job project", "cp job:train.py project", "cp job:model project/train.py"] {
        assert_says(command(&bed, line).exits(3).stderr, &["project/train.py differs here", "--force"]);
        assert_eq!([read("train.py"), read("model")], ["new code", "1\n"]);
    }
    assert_eq!(files_under(&bed, "project"), ["model", "stdout", "train.py"]);

    let line = ["run", "--name", "next", "--upload", "project", "--", "sh", "-c", "cat stdout train.py; echo 2 >model"];
    let next = gpujob(&bed, &line, "").exits(0);
    assert_eq!(next.text(), "mine\nnew code");
    command(&bed, "cp next project").exits(0);
    assert_eq!(read("model"), "2\n");
}

#[test]
fn a_step_may_use_the_names_of_mesoss_and_gpujobs_own_files() {
    let (bed, _controller, _server) = with_server(&[]);
    let names = [".gpujob.task/log", "gpujob-work/file", "gpujob-workspace/file", "stderr", "stdout"];
    for name in names {
        bed.dir.write(&format!("project/{name}"), name);
    }
    let ran = command(&bed, "run --name job --upload project -- cat .gpujob.task/log").exits(0);
    assert_eq!(ran.text(), names[0]);
    command(&bed, "cp job copy").exits(0);
    assert_eq!(files_under(&bed, "copy"), names);
    for name in names {
        command(&bed, &format!("cp --force job:{name} one")).exits(0);
        assert_eq!(fs::read_to_string(bed.dir.path.join("one")).unwrap(), name);
    }
}

#[test]
fn ls_and_cp_wait_for_an_agent_that_restarts() {
    let (mut bed, _controller, _server) = with_server(&[]);
    let data = noise(40 << 20);
    bed.dir.write("files/data", &data);
    bed.submit("job", "steps: [{name: a, script: 'cp @DIR/data .; MARK; HOLD'}]");
    bed.await_marks("job", 1);
    let proxy = Proxy::tcp(bed.kube.port);
    let kubeconfig = bed.kube.kubeconfig_for(proxy.port, None);
    proxy.hold_after(1 << 20);
    let under_way = gpujob_daemon(&bed, "under-way", &["--kubeconfig", &kubeconfig, "cp", "job:data", "first"]);
    until("a part of it to arrive", || proxy.is_holding());
    bed.agents[0].daemon.kill();
    proxy.cut();
    proxy.mend();
    let mut commands = [
        under_way,
        gpujob_daemon(&bed, "cp", &["cp", "job:data", "second"]),
        gpujob_daemon(&bed, "ls", &["ls", "job"]),
        gpujob_daemon(&bed, "direct", &["ls", "--direct", "job"]),
    ];
    until("each command to wait", || commands.iter().all(|command| command.log().contains("still trying")));
    bed.agents[0].daemon.start();
    for command in &mut commands {
        assert!(command.wait().success(), "{}", command.log());
    }
    assert_says(commands[2].log(), &["40.00 MiB"]);
    for copy in ["first", "second"] {
        assert!(fs::read(bed.dir.path.join(copy)).unwrap() == data);
    }
}

#[test]
fn a_mounted_volume_is_read_in_place_as_its_user_and_even_when_the_job_fills_its_agent() {
    let Some(bed) = isolating(&[]) else { return };
    let _controller = bed.controller(&["--allow-user=daemon"]);
    let _server = bed.server(&[]);
    submit_filling(
        &bed,
        "job",
        "workspace: {size: 10Mi}, defaults: {runAsUser: daemon, resources: {cpu: 16}},",
        "HOLD",
    );
    command(&bed, "cp job:top .").exits(0);
    assert_eq!(fs::read_to_string(bed.dir.path.join("top")).unwrap(), "job\n");
    assert_says(command(&bed, "cp job:out/stolen .").exits(3).stderr, &["link that leaves"]);
    bed.release("job");
    bed.ends("job", "Succeeded");
    assert_copies(&bed, "", "job", true);
    assert_no_reader_is_left(&bed);
}

#[test]
fn a_copy_goes_on_after_a_cut_and_after_a_kill_and_its_reader_ends_by_itself() {
    const MIB: u64 = 1 << 20;
    let (bed, _controller, _server) = with_server(&[]);
    let data = noise(40 * MIB as usize);
    bed.dir.write("files/data", &data);
    bed.submit("job", "workspace: {size: 100Mi}, steps: [{name: a, script: 'cp @DIR/data .'}]");
    bed.ends("job", "Succeeded");
    let proxy = Proxy::tcp(bed.kube.port);
    let line = format!("--kubeconfig {} cp job:data out/", bed.kube.kubeconfig_for(proxy.port, None));
    proxy.hold_after(10 * MIB);
    let mut first = gpujob_daemon(&bed, "first", &line.split(' ').collect::<Vec<_>>());
    until("a part of it to arrive", || proxy.is_holding());
    proxy.cut();
    until("the command to notice", || first.log().contains("still trying"));
    proxy.hold_after(10 * MIB);
    until("more of it to arrive", || proxy.is_holding());
    first.kill();
    proxy.cut();
    proxy.mend();
    assert!(!bed.dir.path.join("out/data").exists());

    // Nobody extends this reader's deadline any more. It is brought forward, to spare the test five minutes.
    let reader = bed.kube.kubectl("get gj -l gpujob.dev/reader -o jsonpath={.items[0].metadata.name}");
    assert_eq!(bed.kube.job(&reader).unwrap()["spec"]["activeDeadlineSeconds"], 300);
    bed.patch(&reader, json!({"activeDeadlineSeconds": 1}));
    let before = proxy.passed_bytes();
    assert_says(command(&bed, &line).exits(0).stderr, &["going on from what was copied before"]);
    assert!(proxy.passed_bytes() - before < 35 * MIB);
    assert_eq!(files_under(&bed, "out"), ["data"]);
    assert!(fs::read(bed.dir.path.join("out/data")).unwrap() == data);
    assert_no_reader_is_left(&bed);
}

#[test]
fn an_earlier_runs_folder_of_a_workspace_can_be_copied() {
    let (bed, _controller, _server) = with_server(&[]);
    bed.submit("job", "workspace: {size: 10Mi}, steps: [{name: a, script: 'basename $PWD >result'}]");
    bed.ends("job", "Succeeded");
    bed.patch("job", json!({"runId": "again"}));
    bed.ends("job", "Succeeded");
    for (flags, text) in [("", "run-2\n"), (" --run 1", "run-1\n")] {
        command(&bed, &format!("cp job:result .{flags}")).exits(0);
        assert_eq!(fs::read_to_string(bed.dir.path.join("result")).unwrap(), text);
    }
    assert_says(command(&bed, "ls job --run 3").exits(3).stderr, &["no run 3"]);
}

#[test]
fn an_index_that_the_master_has_forgotten_is_found_through_the_archive_or_its_agent() {
    let bed = Testbed::start_in(Workdir::default(), &[("MESOS_MAX_COMPLETED_TASKS_PER_FRAMEWORK", "1")], &[GPU_AGENT]);
    let store = bed.folder_store();
    let _controller = bed.controller(&[&store]);
    let _server = bed.server(&[&store]);
    bed.submit("job", "steps: [{name: a, array: {count: 2}, script: 'echo $GPUJOB_INDEX >result'}]");
    bed.ends("job", "Succeeded");
    assert_nothing_left(&bed.master);
    run_another_job(&bed, "other");
    assert_nothing_left(&bed.master);
    assert!(bed.master.completed_tasks().iter().all(|task| !task["name"].to_string().contains("/job/")));
    // Only the server reads the archive.
    let direct = format!("--direct --mesos-master {}", bed.master.address());
    for (flags, path, text) in [
        ("--index 1".into(), "result", "1\n"),
        (format!("--index 0 {direct}"), "result", "0\n"),
        ("--all".into(), "1/result", "1\n"),
    ] {
        command(&bed, &format!("cp job:result . {flags}")).exits(0);
        assert_eq!(fs::read_to_string(bed.dir.path.join(path)).unwrap(), text);
    }
}

#[test]
fn a_file_that_vanishes_during_a_copy_is_left_out_and_named() {
    let (bed, _controller, _server) = with_server(&[]);
    // The large files take all of the command's downloads, so the last file is not asked for before they have arrived.
    let fill =
        "mkdir out; for n in $(seq 9); do truncate -s 8M out/$n; done; truncate -s 1M out/old; echo x >out/small";
    bed.submit("job", &format!("steps: [{{name: a, script: '{fill}; MARK; HOLD; rm out/old'}}]"));
    bed.await_marks("job", 1);
    let proxy = Proxy::tcp(bed.kube.port);
    let kubeconfig = bed.kube.kubeconfig_for(proxy.port, None);
    proxy.hold_after(1 << 20);
    let mut copy = gpujob_daemon(&bed, "cp", &["--kubeconfig", &kubeconfig, "cp", "job:out", "."]);
    until("a part of it to arrive", || proxy.is_holding());
    bed.release("job");
    bed.ends("job", "Succeeded");
    proxy.cut();
    proxy.mend();
    assert!(copy.wait().success(), "{}", copy.log());
    assert_says(copy.log(), &["left out job:out/old, which has vanished", "copied 10 files"]);
}

#[test]
fn top_shows_what_a_task_uses_and_its_attempt_keeps_the_peak() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&["--memory-sample-seconds=1"]);
    let program = "import os, time\ndata = b'x' * (200 << 20)\nopen('@DIR/allocated', 'w').write('all')\nwhile not os.path.exists('@DIR/job.released'): sum(range(10**5)); time.sleep(0.01)";
    bed.submit(
        "job",
        &format!("steps: [{{name: a, resources: {{cpu: 2, gpu: 1}}, command: [python3, -c, {}]}}]", json!(program)),
    );
    until("the step to allocate its memory", || bed.file("allocated") == "all");
    // A sample can fall within the allocation. The executor and status then each ignore further growth of up to a tenth.
    bed.await_status("job", |status| status["steps"][0]["tasks"][0]["peakMemoryMiB"].as_u64() >= Some(165));
    let task = &command(&bed, "top -o json").exits(0).json()[0];
    assert!((200..400).contains(&task["usedMemoryMiB"].as_u64().unwrap()), "{task}");
    until("some use of the CPU", || {
        command(&bed, "top job -o json").exits(0).json()[0]["usedCpuMillis"].as_u64() > Some(0)
    });
    assert_says(command(&bed, "top job").exits(0).text(), &["PEAK", "job  a     127.0.0.1  1", "1Gi"]);
    bed.release("job");
    bed.ends("job", "Succeeded");
    let peak = command(&bed, "status job -o json").exits(0).json()["steps"][0]["attempts"][0]["peakMemoryMiB"].as_u64();
    assert!((200..400).contains(&peak.unwrap()));
    assert_says(command(&bed, "top").exits(0).stderr, &["No task is running"]);
    assert_says(command(&bed, "run --upload . -- true").exits(3).stderr, &["no gpujob server", "server.enabled"]);
}

/// The agent has no `nvidia-smi`, so the executor has no readings of its own to write.
#[test]
fn top_shows_the_readings_in_a_sandbox_and_survives_whatever_a_step_puts_in_their_place() {
    let (bed, _controller, _server) = with_server(&[]);
    let reading = json!({"utilization_percent": 0, "used_memory_mib": 9216, "total_memory_mib": 81920});
    let idle = json!({"readings": [reading], "sample": {"all_idle_millis": 3_900_000}});
    bed.dir.write("files/idle", idle.to_string());
    bed.dir.write("files/escapes", json!({"problem": "gone\x1b[2J"}).to_string());
    let script = "cd ../.gpujob.task; until test -e @DIR/job.released; do
        case $GPUJOB_INDEX in
            0) cp @DIR/idle new;;
            1) if test -e @DIR/later; then truncate -s 1G new; else cp @DIR/escapes new; fi;;
            2) mkfifo new;;
            3) ln -s @DIR/idle new;;
        esac
        mv new gpus; sleep 0.25; done";
    bed.submit(
        "job",
        &format!("steps: [{{name: a, array: {{count: 4}}, resources: {{gpu: 1}}, script: {}}}]", json!(script)),
    );
    let await_notes = |line: &str, notes: &[&str]| {
        eventually(line, || {
            let top = command(&bed, line).exits(0);
            let is_complete = top.text().contains("1h05m") && notes.iter().all(|note| top.stderr.contains(note));
            if is_complete { Ok(top) } else { Err(top.stderr) }
        })
    };
    for line in ["top job", "top job --direct"] {
        let top = await_notes(
            line,
            &["job/a/1 is not known: gone [2J", "job/a/2 and 1 more task is not known: the task has left no"],
        );
        let text = top.text();
        let gpu_cells = text.lines().map(|row| row.split_whitespace().skip(9).collect::<Vec<_>>().join(" "));
        assert_eq!(
            Vec::from_iter(gpu_cells),
            ["GPU-BUSY GPU-MEMORY OF IDLE", "0% 9Gi 80Gi 1h05m", "- - - -", "- - - -", "- - - -"]
        );
    }
    bed.dir.write("files/later", "");
    await_notes("top job", &["job/a/1 is not known: the step has overwritten"]);
    // The step keeps replacing the file, so any one look can miss the readings.
    let tasks = eventually("the readings in JSON", || {
        let tasks = command(&bed, "top job -o json").exits(0).json();
        if tasks[0]["gpu"]["readings"][0].is_object() { Ok(tasks) } else { Err(tasks.to_string()) }
    });
    let reading = json!({"utilizationPercent": 0, "usedMemoryMiB": 9216, "totalMemoryMiB": 81920});
    assert_eq!((&tasks[0]["gpu"]["readings"], &tasks[0]["gpu"]["idleSeconds"]), (&json!([reading]), &json!(3900)));

    // The file tells `top` alone. Status knows only what the executor has reported.
    assert_says(
        command(&bed, "status job").exits(0).text(),
        &["4 tasks of 1 GPU", "use is given when a task ends", "gpujob top job"],
    );
    bed.release("job");
    for line in ["watch job", "status job"] {
        let text = command(&bed, line).exits(0).text();
        assert_says(text.lines().last().unwrap(), &["4 tasks of 1 GPU", "; use was not measured"]);
    }
}

#[test]
fn a_file_that_is_being_replaced_comes_whole_and_folders_that_look_alike_are_no_links() {
    let (bed, _controller, _server) = with_server(&[]);
    let script = "mkdir -p out/sub/sub; touch -d 2020-01-01 out/v out/sub/v out/sub/sub/v out/sub/sub out/sub; n=0
        until test -e @DIR/job.released; do n=$((n + 1)); (seq $n; echo END) >new; mv new out/model; touch @DIR/ready; done";
    bed.submit("job", &format!("steps: [{{name: a, script: {}}}]", json!(script)));
    until("the first model", || bed.dir.path.join("files/ready").exists());
    for _ in 0..5 {
        command(&bed, "cp job:out .").exits(0);
        assert!(fs::read_to_string(bed.dir.path.join("out/model")).unwrap().ends_with("END\n"));
    }
    assert_eq!(files_under(&bed, "out"), ["model", "sub/sub/v", "sub/v", "v"]);
    let changed = "files?action=read&step=a&launch=1&path=out/model&offset=1&size=2";
    let refusal = bed.kube.read(&format!("{}/namespaces/default/gpujobs/job/{changed}", testbed::SERVER_API));
    assert_says(refusal.unwrap_err(), &["it has changed"]);
    bed.release("job");

    let deep = "d=$(printf %0240d 0); for _ in $(seq 14); do mkdir $d; cd $d; done; mkdir f; (cd f; touch $(seq 1000)); for n in $(seq 9); do ln -s f l$n; done";
    gpujob(&bed, &["run", "--name", "deep", "--", "sh", "-c", deep], "").exits(0);
    assert_says(command(&bed, "cp deep out").exits(3).stderr, &["too many long paths"]);
}

#[test]
fn a_workspace_can_be_read_while_its_agent_is_reserved() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&["--drain-after-seconds=0"]);
    bed.submit("done", "workspace: {size: 10Mi}, steps: [{name: a, script: 'touch result'}]");
    bed.ends("done", "Succeeded");
    for (name, gpus, reason) in [("blocker", 1, "Running"), ("large", 4, "ClusterBusy"), ("small", 1, "HeldBack")] {
        bed.submit(name, &format!("steps: [{{name: a, script: HOLD, resources: {{gpu: {gpus}}}}}]"));
        bed.shows(name, reason);
    }
    assert_says(command(&bed, "ls done").exits(0).text(), &["result"]);

    let dashboard = bed.dashboard(&bed.kube.kubeconfig, &[]);
    eventually("the dashboard to show the reservation", || {
        let page: serde_json::Value = serde_json::from_str(&dashboard.get("/api/cluster")?).unwrap();
        let agent = &page["agents"][0];
        let is_shown = agent["reservedFor"]["job"] == "large" && agent["holders"][0]["job"] == "blocker";
        if is_shown { Ok(()) } else { Err(agent.to_string()) }
    });
}
