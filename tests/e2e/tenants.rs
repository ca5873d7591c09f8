//! Two namespaces on the master and the agent of `docs/mesos.md`. These tests need root.

use std::process::Command;

use serde_json::Value;
use testbed::{image, nvidia, run};

use crate::gpu_fence::{PROBE, reached};
use crate::harness::*;

const CPU_ONLY: &str = "without GPUs:";
/// Debian has both users, each in a group of its own.
const USERS: [&str; 2] = ["daemon", "bin"];

const OWNER: &str = "workspace: {size: 10Mi}, steps: [{name: a, envFrom: [{secretRef: {name: login}}],
    fetch: [{uri: '@DIR/private-address', cache: true}],
    command: [sh, -c, 'echo printed-result; echo saved-model >model; MARK; HOLD']}]";
const OWNER_IN_IMAGE: &str = "steps: [{name: a, image: busybox, script: 'sleep 999'}]";

struct Probe {
    name: &'static str,
    /// The variables say where the owner keeps everything, so nothing is safe just because it is hard to find.
    command: &'static str,
    /// The command prints this if it gets through.
    sign: &'static str,
}

const PROBES: [Probe; 16] = [
    Probe { name: "sandbox", command: "cat $SANDBOX/.gpujob.task/log", sign: "printed-result" },
    Probe { name: "volume", command: "cat $VOLUME/model", sign: "saved-model" },
    Probe { name: "writing to the volume", command: "touch $VOLUME/model && echo written", sign: "written" },
    Probe { name: "upload", command: "grep -aho 'uploaded.code' -r $UPLOAD $STORE", sign: "uploaded-code" },
    Probe { name: "cached download", command: "grep -aho 'cached.data' -r $CACHE $CACHE/*/*", sign: "cached-data" },
    Probe { name: "image", command: "find $IMAGES -name busybox -printf found", sign: "found" },
    Probe { name: "container", command: "find $WORK/provisioner -name busybox -printf found", sign: "found" },
    Probe {
        name: "records",
        command: "grep -aho 'private.address' -r -D skip $WORK/meta $RUNTIME",
        sign: "private-address",
    },
    Probe { name: "command lines", command: "for p in $PIDS; do cat /proc/$p/cmdline; done", sign: "saved-model" },
    Probe { name: "environments", command: "for p in $PIDS; do cat /proc/$p/environ; done", sign: "hunter2" },
    Probe { name: "signals", command: "kill -0 $PIDS && echo allowed", sign: "allowed" },
    // The step's parent is `gpujob-executor step`. That one's parent talks to the agent, and has the token.
    Probe {
        name: "own executor's token",
        command: "cat /proc/$(($(ps -o ppid= -p $PPID)))/environ",
        sign: "MESOS_EXECUTOR_ID=",
    },
    Probe {
        name: "agent's API",
        command: r#"ask $AGENT/api/v1 -d '{"type": "GET_EXECUTORS"}'"#,
        sign: "private-address",
    },
    Probe {
        name: "agent's files",
        command: "ask $AGENT/files/download?path=$SANDBOX/.gpujob.task/log",
        sign: "printed-result",
    },
    // An agent that wants no credentials goes on to find the call invalid.
    Probe { name: "executors' API", command: "ask $AGENT/api/v1/executor -d {} -w %{http_code}", sign: "400" },
    Probe { name: "master's API", command: r#"ask $MASTER/api/v1 -d '{"type": "GET_TASKS"}'"#, sign: "first/owner" },
];

fn can_isolate() -> bool {
    let has_acl = || testbed::has(Command::new("setfacl").output().is_ok(), "Debian's acl package");
    testbed::has_root() && image::can_build() && has_acl()
}

fn documented_cluster(introduction: &str, change: impl Fn(&str) -> String) -> Testbed {
    let mut bed = Testbed::start_as_documented(&USERS);
    image::build(&bed.dir);
    let settings = bed.documented_agent_settings(introduction);
    let settings: Vec<_> = settings.into_iter().map(|(name, value)| (name, change(&value))).collect();
    bed.add_documented_agent(CPU_AGENT, &settings);
    bed
}

fn start_daemons(
    bed: &Testbed,
    [first, second]: [&str; 2],
    credentials: &[String],
    more: &[&str],
) -> (Controller, Server) {
    let store = bed.folder_store();
    let shared: Vec<&str> = credentials.iter().chain([&store]).map(String::as_str).collect();
    let users = format!("--task-user=first={first},second={second}");
    let folder = format!("--allow-host-path=first={}", bed.dir.open_folder("files"));
    for namespace in ["first", "second"] {
        bed.kube.kubectl(&format!("create namespace {namespace}"));
    }
    let flags = [&shared[..], &[&users, &folder], more].concat();
    (
        Controller::start_without_trust(&bed.dir, &bed.kube.kubeconfig, &bed.master.address(), &flags),
        bed.server(&shared),
    )
}

/// Returns once the jobs of the namespace `first` run.
fn start_owner(bed: &Testbed) {
    bed.kube.kubectl("-n first create secret generic login --from-literal=TOKEN=hunter2");
    bed.dir.write("files/private-address", "cached-data");
    bed.dir.write("project/code", "uploaded-code");
    let manifest = bed.manifest("first/uploader", "steps: [{name: a, script: 'true'}]");
    gpujob(bed, &["-n", "first", "run", "-f", "-", "--upload", "project"], &manifest).exits(0);
    let upload = &bed.kube.job("first/uploader").unwrap()["spec"]["upload"];
    bed.submit("first/owner", &format!("upload: {upload}, {OWNER}"));
    bed.submit("first/image", OWNER_IN_IMAGE);
    bed.await_marks("first/owner", 1);
    for name in ["first/owner", "first/image"] {
        bed.shows(name, "Running");
    }
}

/// The variables that the probes use.
fn whereabouts(bed: &Testbed) -> Value {
    let agent = bed.agents[0].address();
    let authorization = std::fs::read_to_string(bed.documented_secret("agent-authorization")).unwrap_or_default();
    let mut curl = Command::new("curl");
    curl.args(["-sSf", "--noproxy", "*", "-H", &format!("Authorization: {authorization}"), &format!("{agent}/flags")]);
    let flags: Value = serde_json::from_str(&run(&mut curl, "").unwrap()).unwrap();
    let flag = |name: &str| flags["flags"][name].as_str().unwrap().to_owned();
    let text = |value: &Value| value.as_str().unwrap().to_owned();

    let job = bed.kube.job("first/owner").unwrap();
    let task = &job["status"]["steps"][0]["tasks"][0];
    let [agent_id, framework_id, task_id] = ["agentId", "frameworkId", "id"].map(|field| text(&task[field]));
    let (work, store) = (flag("work_dir"), bed.dir.open_folder("store"));
    let pid_from =
        |program: &str, arguments: &[&str]| run(Command::new(program).args(arguments), "").unwrap().trim().to_owned();
    let step = pid_from("pgrep", &["--oldest", "--full", &format!("saved-model.*{}", bed.dir.path.display())]);
    let parent = pid_from("ps", &["-o", "ppid=", "-p", &step]);
    let executor = pid_from("ps", &["-o", "ppid=", "-p", &parent]);
    let upload = text(&job["spec"]["upload"]).replace("sha256:", "");
    json!({
        "SANDBOX": format!("{work}/slaves/{agent_id}/frameworks/{framework_id}/executors/{task_id}/runs/latest"),
        "VOLUME": format!("{work}/volumes/roles/gpujob/{}/run-1", text(&job["status"]["workspace"]["volumeId"])),
        "UPLOAD": format!("{store}/objects/first/{}/{upload}", &upload[..2]),
        "STORE": store, "WORK": work, "RUNTIME": flag("runtime_dir"),
        "CACHE": flag("fetcher_cache_dir"), "IMAGES": flag("docker_store_dir"),
        "PIDS": format!("{step} {parent} {executor}"), "AGENT": agent, "MASTER": bed.master.address(),
    })
}

/// Runs every probe in a step of the namespace `second`, and returns the names of those that got through.
fn successful_probes(bed: &Testbed) -> Vec<&'static str> {
    let mut script =
        "#!/bin/bash\nask() { curl -s --noproxy '*' -H Content-Type:application/json \"$@\"; }\n".to_owned();
    for Probe { command, .. } in PROBES {
        script += &format!("{{ {command}; }} 2>/dev/null | tr -d '\\0'; printf '\\0'\n");
    }
    // As a file, since the script would otherwise be in a command line or an environment that a probe prints.
    let file = bed.dir.write("probes", script);
    let variables = whereabouts(bed);
    let env = variables.as_object().unwrap().iter().map(|(name, value)| json!({"name": name, "value": value}));
    bed.submit(
        "second/probes",
        &format!("steps: [{{name: a, env: {}, command: [bash, {file}]}}]", Value::from_iter(env)),
    );
    bed.ends("second/probes", "Succeeded");
    let printed = command(bed, "-n second logs probes").exits(0).text();
    let answers: Vec<&str> = printed.split_terminator('\0').collect();
    assert_eq!(answers.len(), PROBES.len());
    PROBES
        .iter()
        .zip(answers)
        .filter(|(probe, answer)| answer.contains(probe.sign))
        .map(|(probe, _)| probe.name)
        .collect()
}

#[test]
fn a_step_gets_nothing_of_another_namespace_on_the_documented_agent() {
    if !can_isolate() {
        return;
    }
    let bed = documented_cluster(CPU_ONLY, str::to_owned);
    let _daemons = start_daemons(&bed, USERS, &bed.documented_credentials(), &[&bed.documented_executor()]);
    start_owner(&bed);
    assert_eq!(successful_probes(&bed), Vec::<&str>::new());

    // The executor's token would let a session's user start commands as root.
    let session = command(&bed, "-n first exec owner -- env").exits(0);
    assert_says(session.text(), &["TOKEN=hunter2"]);
    assert!(!session.text().contains("AUTHENTICATION_TOKEN=ey"), "{}", session.text());
    assert_eq!(session.stderr, "");

    assert_eq!(command(&bed, "-n first logs owner a").exits(0).text(), "printed-result\n");
    command(&bed, "-n first cp owner:model files/model").exits(0);
    assert_eq!(bed.file("model"), "saved-model\n");
    bed.release("owner");
    assert_eq!(bed.ends("first/owner", "Succeeded")["steps"][0]["attempts"], 1);
}

/// The control for the test above.
#[test]
fn every_probe_gets_through_as_root_on_an_unguarded_agent() {
    if !can_isolate() {
        return;
    }
    let mut bed = Testbed::start(&[]);
    image::build(&bed.dir);
    bed.add_isolating_agent(CPU_AGENT, &[]);
    let _daemons = start_daemons(&bed, ["root", "root"], &[], &[]);
    start_owner(&bed);
    assert_eq!(successful_probes(&bed), PROBES.map(|probe| probe.name));

    // Even here, the Secret is in no command line, and in nothing that Mesos publishes or records.
    let places = whereabouts(&bed);
    let place = |name: &str| places[name].as_str().unwrap();
    let mut shown = [place("MASTER"), place("AGENT")].map(|address| http_get(address, "/state").unwrap()).concat();
    shown += &run(Command::new("ps").args(["-ww", "-o", "args=", "-p", place("PIDS")]), "").unwrap();
    assert_says(&shown, &["private-address", "saved-model"]);
    assert!(!shown.contains("hunter2"), "{shown}");
    let mut grep = Command::new("grep");
    grep.args(["-rl", "-D", "skip", "hunter2", &format!("{}/meta", place("WORK")), place("RUNTIME")]);
    assert_eq!(String::from_utf8_lossy(&testbed::output(&mut grep, "").stdout), "");
}

/// Two devices that every machine has, and no image gets by default, stand in for the GPU's.
#[test]
fn doctor_finds_nothing_on_the_documented_unfenced_agent_and_a_step_gets_its_gpu() {
    if !can_isolate() {
        return;
    }
    // The agent names no vendor, since the executor would then insist on that vendor's own device file.
    let stand_in = |value: &str| {
        let devices = value.replace("/dev/kfd", "/dev/kmsg").replace("/dev/dri/renderD128", "/dev/loop-control");
        devices.replace(";gpu_vendor:amd", "")
    };
    let bed = documented_cluster("unless the agent lists them:", stand_in);
    let credentials = bed.documented_credentials();
    let _daemons = start_daemons(&bed, USERS, &credentials, &[&bed.documented_executor()]);
    let step = "name: a, image: busybox, resources: {gpu: 1, memory: 128Mi}, script: 'test -c /dev/kmsg; test $ROCR_VISIBLE_DEVICES = 0'";
    bed.submit("first/job", &format!("steps: [{{{step}}}]"));
    bed.ends("first/job", "Succeeded");
    let doctor = format!("doctor --mesos-master {} {}", bed.master.address(), credentials.join(" "));
    assert_says(command(&bed, &doctor).exits(0).text(), &["0 errors, 0 warnings"]);
}

#[test]
fn doctor_finds_nothing_on_the_documented_nvidia_agent_and_two_namespaces_get_a_gpu_each() {
    if !can_isolate() {
        return;
    }
    let mut bed = Testbed::start_as_documented(&USERS);
    nvidia::build_image(&bed.dir);
    let settings = bed.documented_agent_settings("An NVIDIA agent:");
    bed.add_documented_nvidia_agent(2, &settings);
    let credentials = bed.documented_credentials();
    let _daemons = start_daemons(&bed, USERS, &credentials, &[&bed.documented_executor()]);
    let step = format!(
        "name: a, resources: {{gpu: 1, memory: 128Mi}}, agentSelector: {{gpu_model: a100}}, script: 'load-cuda; {PROBE}; sleep 999'"
    );
    let start = |namespace: &str, name: &str, image: &str| {
        bed.submit(&format!("{namespace}/{name}"), &format!("steps: [{{{image} {step}}}]"));
    };
    let own_gpus = |namespace: &str, name: &str| {
        bed.shows(&format!("{namespace}/{name}"), "Running");
        let printed = eventually("the step to probe", || {
            let printed = command(&bed, &format!("-n {namespace} logs {name} a")).text();
            if printed.lines().count() == 3 { Ok(printed) } else { Err(printed) }
        });
        let own = reached(printed.strip_prefix("host driver\n").expect(&printed), 2);
        let session = gpujob(&bed, &["-n", namespace, "exec", name, "--", "sh", "-c", PROBE], "").exits(0);
        assert_eq!(reached(&session.text(), 2), own);
        Vec::from_iter(own)
    };
    start("first", "job", "");
    assert_eq!(own_gpus("first", "job"), [0]);
    start("second", "job", &format!("image: {},", nvidia::IMAGE));
    assert_eq!(own_gpus("second", "job"), [1]);

    // This agent's other isolators refuse the update with which Mesos takes back an ended task's GPUs.
    start("second", "next", "");
    bed.patch("first/job", json!({"suspend": true}));
    assert_eq!(own_gpus("second", "next"), [0]);
    assert_eq!(bed.status("second/next")["steps"][0]["attempts"], 1);
    assert_says(bed.agents[0].daemon.log(), &["Failed to update resources"]);

    let doctor = format!("doctor --mesos-master {} {}", bed.master.address(), credentials.join(" "));
    assert_says(command(&bed, &doctor).exits(0).text(), &["0 errors, 0 warnings"]);
}
