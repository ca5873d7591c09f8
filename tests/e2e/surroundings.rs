//! What works in a container or a login shell works in a step.

use std::process::Command;

use testbed::{image, run};

use crate::containers::isolating;
use crate::harness::*;

fn script_job(bed: &Testbed, name: &str, fields: &str, script: &str) {
    bed.submit(name, &format!("steps: [{{name: a, script: {}, {fields}}}]", json!(script)));
}

#[track_caller]
fn stdout_after_success(bed: &Testbed, name: &str) -> String {
    bed.ends(name, "Succeeded");
    gpujob(bed, &["logs", name, "a"], "").exits(0).text()
}

#[test]
fn a_step_has_a_home_a_user_a_scratch_folder_and_room_for_open_files() {
    let Some(bed) = isolating(&[]) else { return };
    let _controller = bed.controller(&["--allow-user=root"]);
    let python = "#!/usr/bin/env python3
import getpass, os, resource
os.makedirs(os.path.expanduser('~/.cache/x'))
open(os.environ['GPUJOB_SCRATCH'] + '/file', 'x')
soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
print(getpass.getuser(), os.environ['LOGNAME'], soft == min(hard, 1 << 20), sorted(os.listdir('/proc/self/fd')), os.environ['GPUJOB_UID'])";
    run(Command::new("prlimit").args(["--nofile=1024:", "--pid", &bed.agents[0].daemon.pid().to_string()]), "")
        .unwrap();
    script_job(&bed, "python", "", python);
    script_job(&bed, "image", "image: busybox", "mkdir -p ~/.cache/x $GPUJOB_SCRATCH/x; echo $USER $LOGNAME $HOME");
    script_job(&bed, "dotfile", "files: [{name: .gpujob, content: mine}]", "cat .gpujob");
    script_job(&bed, "root", "runAsUser: root", "echo $USER $HOME");
    let own = "env: [{name: HOME, value: /mine}, {name: USER, value: me}, {name: PYTHONUNBUFFERED, value: ''}, {name: OMP_NUM_THREADS, value: '7'}]";
    let show = "echo $HOME $USER [$PYTHONUNBUFFERED] $OMP_NUM_THREADS";
    script_job(&bed, "own", own, show);
    image::build_with(
        &bed.dir,
        "settled",
        json!({"Env": ["PATH=/bin", "HOME=/its", "USER=it", "PYTHONUNBUFFERED=", "OMP_NUM_THREADS=5"]}),
    );
    script_job(&bed, "settled", "image: settled", show);

    let uid = bed.kube.job("python").unwrap()["metadata"]["uid"].as_str().unwrap().to_owned();
    // The fourth descriptor is the one that lists them.
    assert_eq!(stdout_after_success(&bed, "python"), format!("nobody nobody True ['0', '1', '2', '3'] {uid}\n"));
    assert_eq!(stdout_after_success(&bed, "image"), "nobody nobody /mnt/mesos/sandbox/.gpujob.task/home\n");
    assert_eq!(stdout_after_success(&bed, "dotfile"), "mine");
    assert_eq!(stdout_after_success(&bed, "root"), "root /root\n");
    assert_eq!(stdout_after_success(&bed, "own"), "/mine me [] 7\n");
    assert_eq!(stdout_after_success(&bed, "settled"), "/its it [] 5\n");
}

#[test]
fn thread_pools_are_told_their_size_and_python_prints_at_once() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    let cases = [("cpu: 1", 1), ("cpu: 0.5", 1), ("cpu: 2.9", 2), ("cpu: 7, gpu: 2", 3), ("cpu: 1, gpu: 2", 1)];
    for (index, (resources, _)) in cases.iter().enumerate() {
        script_job(&bed, &format!("job-{index}"), &format!("resources: {{{resources}}}"), "echo $OMP_NUM_THREADS");
    }
    for (index, (resources, threads)) in cases.iter().enumerate() {
        assert_eq!(stdout_after_success(&bed, &format!("job-{index}")), format!("{threads}\n"), "{resources}");
    }
    script_job(&bed, "python", "", "#!/usr/bin/env python3\nimport time\nprint('epoch 1')\ntime.sleep(9999)");
    until("the line, while the step runs", || gpujob(&bed, &["logs", "python", "a"], "").text() == "epoch 1\n");
}

#[test]
fn output_and_pipes_are_whole_and_leftovers_delay_nothing_under_every_shell() {
    let Some(bed) = isolating(&[]) else { return };
    let _controller = bed.controller(&[]);
    let numbers: String = (1..=100).map(|number| format!("{number}\n")).collect();
    for shell in ["busybox", "dash", "bash"] {
        image::build_with_shell(&bed.dir, shell);
        // The second step sees what the first has finished. Each leftover would outlast the test.
        let first = "seq 100; echo note >/dev/stdout; echo aside >/dev/stderr
sleep 9999 &
setsid sleep 9999 &
env -i /bin/setsid /bin/sleep 9999 &
(while :; do :; done) &
tail -f /dev/null | cat &
exec 5> >(cat >late.tmp; sleep 2 </dev/null; mv late.tmp late)
sleep 9999 &
echo late >&5
seq 300000 > >(cat >$GPUJOB_SCRATCH/all; sort -n <$GPUJOB_SCRATCH/all >staged)
seq 300000 > >(sort -n | cat >sorted)";
        let steps = json!([
            {"name": "a", "script": first, "files": [{"name": "it's $(a) file", "content": "\u{0}"}], "env": [{"name": "IFS", "value": "1"}]},
            {"name": "b", "script": "test $(wc -l <sorted) = 300000; cmp sorted staged; grep -q late late; test $(wc -c <it*) = 1; ls -A"},
        ]);
        bed.submit(shell, &format!("workspace: {{size: 50Mi}}, defaults: {{image: with-{shell}}}, steps: {steps}"));
    }
    for shell in ["busybox", "dash", "bash"] {
        assert_eq!(stdout_after_success(&bed, shell), format!("{numbers}note\n"), "{shell}");
        let stderr = gpujob(&bed, &["logs", shell, "a", "--stderr"], "").exits(0).text();
        assert_eq!(stderr, "aside\n");
        assert_eq!(gpujob(&bed, &["logs", shell, "b"], "").text(), "it's $(a) file\nlate\nsorted\nstaged\n");
    }
}

#[test]
fn a_process_substitution_is_waited_for_and_an_idle_daemon_on_a_pipe_fails_the_step() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let grace = "terminationGracePeriodSeconds: 8";
    script_job(&bed, "sort", "", "seq 3000000 > >(sort -n >@DIR/sorted.txt)");
    // Like an upload, it outlasts the grace period on next to no CPU time.
    let slow = "for i in $(seq 10); do head -c 2000000 >>@DIR/uploaded; sleep 1; done";
    script_job(&bed, "upload", grace, &format!("head -c 20000000 /dev/zero > >(cat >all; {{ {slow}; }} <all)"));
    script_job(&bed, "daemon", grace, "echo settings | sleep 9999 &");
    bed.ends("sort", "Succeeded");
    assert_eq!(bed.file("sorted.txt").lines().count(), 3_000_000);
    bed.ends("upload", "Succeeded");
    assert_eq!(bed.file("uploaded").len(), 20_000_000);
    let step = &bed.ends("daemon", "Failed")["steps"][0];
    assert_eq!(step["reason"], "LeftoverProcess");
    assert_says(&step["message"], &["sleep", "</dev/null"]);
}

#[test]
fn shared_memory_is_at_least_what_was_asked_or_the_step_says_why_not() {
    let Some(mut bed) = isolating(&[("MESOS_ATTRIBUTES", "shm:plain")]) else { return };
    bed.add_isolating_agent(
        GPU_AGENT,
        &[("MESOS_ATTRIBUTES", "shm:small"), ("MESOS_DEFAULT_CONTAINER_SHM_SIZE", "64MB")],
    );
    let _controller = bed.controller(&[]);
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap();
    let half_of_ram = memory.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 2048;
    let cases = [
        ("plain", 2047),
        ("plain", 2048),
        ("plain", 5120),
        ("plain", 8192),
        ("plain", 1 << 29),
        ("small", 2047),
        ("small", 2048),
    ];
    for (agent, size) in cases {
        let fields = format!("image: busybox, agentSelector: {{shm: {agent}}}, resources: {{sharedMemory: {size}Mi}}");
        script_job(&bed, &format!("{agent}-{size}"), &fields, "df -Pm /dev/shm | awk 'NR == 2 {print $2}'");
    }
    for (agent, size) in cases {
        let name = format!("{agent}-{size}");
        if size < 2048 || agent == "plain" && size <= half_of_ram {
            assert!(stdout_after_success(&bed, &name).trim().parse::<u64>().unwrap() >= size, "{name}");
        } else {
            let parts = ["/dev/shm has", "resources.sharedMemory asks for", "--default_container_shm_size"];
            assert_says(&bed.ends(&name, "Failed")["message"], &parts);
        }
    }
}

#[test]
fn a_workspace_holds_just_what_a_sandbox_would() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let store = bed.dir.open_folder("store");
    let pack = "mkdir -p code/empty code/private; cd code; ln -s ../results/best.pt best; ln -s nowhere ../dangling
        echo x >old; touch -d 2020-02-02 old; ln old twin; echo y >tool; chmod 750 tool; chmod 700 private; echo z >.hidden
        cd ..; tar -czf code.tgz code dangling";
    run(Command::new("sh").args(["-ec", pack]).current_dir(&store), "").unwrap();
    let _controller = bed.controller(&["--allow-host-path", &store]);
    let list = "find code dangling -printf '%p %y %m %l\\n' -type f -printf '%p %n %TY\\n' | sort";
    let step = |name: &str, more: &str| {
        format!("{{name: {name}, fetch: [{{uri: {store}/code.tgz}}], script: {}, {more}}}", json!(list))
    };
    bed.submit("sandbox", &format!("steps: [{}]", step("a", "")));
    let steps =
        [step("a", ""), step("wide", "array: {count: 4}").replace("find", "sleep 1; : find"), step("again", "")];
    bed.submit("workspace", &format!("workspace: {{sharedPath: {store}}}, steps: [{}]", steps.join(",")));
    let expected = stdout_after_success(&bed, "sandbox");
    assert_says(&expected, &["dangling l 777 nowhere", "code/old 2 2020", "code/private d 700"]);
    assert_eq!(stdout_after_success(&bed, "workspace"), expected);
    assert_eq!(gpujob(&bed, &["logs", "workspace", "again"], "").text(), expected);
    let folder = bed.status("workspace")["workspace"]["path"].as_str().unwrap().to_owned();
    assert_eq!(run(Command::new("ls").args(["-A", &folder]), "").unwrap(), "code\ncode.tgz\ndangling\n");
}

#[test]
fn an_index_that_starts_late_replaces_no_folder_that_another_is_in() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let store = bed.dir.open_folder("store");
    run(Command::new("sh").args(["-ec", "mkdir out; tar -czf code.tgz out"]).current_dir(&store), "").unwrap();
    let _controller = bed.controller(&["--allow-host-path", &store]);
    // Index 1 leaves only once index 0 is inside, and index 2 then takes its place.
    let script = "case $GPUJOB_INDEX in
        0) cd out; touch ../inside; until test -e ../late; do sleep 0.1; done; echo kept >result ;;
        1) until test -e inside; do sleep 0.1; done ;;
        2) touch late ;;
        esac";
    let steps = json!([
        {"name": "a", "array": {"count": 3, "parallelism": 2}, "fetch": [{"uri": format!("{store}/code.tgz")}], "script": script},
        {"name": "b", "script": "grep kept out/result"},
    ]);
    bed.submit("job", &format!("workspace: {{size: 10Mi}}, steps: {steps}"));
    bed.ends("job", "Succeeded");
}

/// The sizes are the most that `gpujob validate` of commit 02203ac lets pass.
#[test]
fn the_largest_steps_that_were_released_still_launch_under_the_longest_names() {
    let Some(bed) = isolating(&[("MESOS_ATTRIBUTES", "gpu_isolation:none")]) else { return };
    let _controller = bed.controller(&[]);
    let text = |bytes: usize| "x".repeat(bytes);
    let steps = [
        json!({"name": "command", "command": ["true", text(121_915)]}),
        json!({"name": "a", "script": format!("#!/bin/sh\n#{}", text(121_744))}),
        json!({"name": "env", "command": ["true"], "env": [{"name": "A", "value": text(60_893)}]}),
        json!({"name": "file", "command": ["true"], "files": [{"name": "f", "content": text(121_827)}]}),
        json!({"name": "image", "image": "busybox", "command": ["true", text(109_627)]}),
        json!({"name": text(63), "nodes": 1, "resources": {"gpu": 4}, "command": ["true", text(121_915 - 128)]}),
    ];
    let namespace = text(63);
    bed.kube.kubectl(&format!("create namespace {namespace}"));
    let name = format!("{namespace}/{}", [text(63), text(63), text(63), text(61)].join("."));
    bed.submit(&name, &format!("steps: {}", json!(steps)));
    bed.ends(&name, "Succeeded");
}
