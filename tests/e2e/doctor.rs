//! `gpujob doctor`

use crate::harness::*;

#[test]
fn doctor_names_each_fault_and_its_fix() {
    let dir = Workdir::default();
    let accounts = json!({"credentials": [{"principal": "robot", "secret": "hunter2"}]});
    let accounts = format!("file://{}", dir.write("accounts", accounts.to_string()));
    let mut bed = Testbed::start_in(dir, &[("MESOS_ROLES", "gpujob,other")], &[GPU_AGENT]);
    let examine = |bed: &Testbed, more: &[&str], code| {
        let findings = gpujob(bed, &[&["doctor", "-o", "json"], more].concat(), "").exits(code).json();
        let findings = findings.as_array().unwrap().clone();
        assert!(findings.iter().all(|finding| (finding["level"] == "ok") == finding["fix"].is_null()));
        move |check: &str, level: &str| {
            json!(
                findings.iter().filter(|found| found["check"] == check && found["level"] == level).collect::<Vec<_>>()
            )
        }
    };
    let master = ["--mesos-master", &bed.master.address()];
    assert_says(examine(&bed, &master, 1)("leader", "error"), &["no Lease gpujob"]);

    let mut misled = bed.controller(&["--mesos-role=unknown"]);
    until("a leader", || misled.leads());
    let found = examine(&bed, &master, 1);
    assert_says(found("role", "error"), &["--roles: gpujob,other"]);
    assert_says(found("gpus", "error"), &["without gpu/nvidia or gpu_isolation:none", &bed.agents[0].address()]);
    assert_says(found("isolators", "warning"), &["add cgroups/cpu,cgroups/mem to --isolation"]);
    let open =
        ["master lets anyone who can reach it use /api/v1/scheduler, /api/v1, /flags", "may use /api/v1, /flags"];
    assert_says(found("authentication", "error"), &open);
    let unguarded = ["--authenticate_frameworks", "--authenticate_agents", "--authenticate_http_executors"];
    assert_says(found("authentication", "error"), &unguarded);
    assert_says(found("isolators", "error"), &["add namespaces/pid", "add linux/nnp"]);
    assert_says(found("executor", "warning"), &["a step's fetch", "--executor_registration_timeout"]);
    assert_says(found("users", "error"), &["--switch_user"]);
    misled.daemon.kill();
    assert_says(examine(&bed, &master, 1)("leader", "error"), &["no controller renews"]);

    let guarded = [("MESOS_AUTHENTICATE_HTTP_READONLY", "true"), ("MESOS_AUTHENTICATE_HTTP_READWRITE", "true")];
    let frameworks = [("MESOS_AUTHENTICATE_HTTP_FRAMEWORKS", "true"), ("MESOS_HTTP_FRAMEWORK_AUTHENTICATORS", "basic")];
    bed.master = Master::start(&bed.dir, &[&guarded[..], &frameworks, &[("MESOS_CREDENTIALS", &accounts)]].concat());
    let own = [("MESOS_HTTP_CREDENTIALS", &accounts[..]), ("MESOS_ATTRIBUTES", "gpu_isolation:none")];
    let resources = "cpus:1;mem:1024;gpus:1;gpus(other):1";
    let _agent = Agent::start(&bed.dir, &bed.master.address(), resources, &[guarded, own].concat());
    let header = bed.dir.write("header", "Basic cm9ib3Q6aHVudGVyMg==");
    let controller = bed.controller(&["--mesos-authorization-file", &header, "--mesos-principal=robot"]);
    until("a subscription", || controller.subscriptions() > 0);
    assert_says(examine(&bed, &[], 1)("credentials", "error"), &["401"]);
    let master = bed.master.address();
    let all = ["--mesos-master", &master, "--mesos-authorization-file", &header, "--agent-authorization-file", &header];
    until("the agent to register", || examine(&bed, &all, 1)("agents", "ok") != json!([]));
    let found = examine(&bed, &all, 1);
    assert_says(found("role", "warning"), &["reserved to a role"]);
    assert_says(found("credentials", "ok"), &["accepts"]);
    assert!(!found("authentication", "error").to_string().contains("/api/v1"));
    assert_eq!(found("agents", "warning"), json!([]));

    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/weight";
    bed.kube.kubectl(&format!(r#"patch crd gpuquotas.gpujob.dev --type=json -p [{{"op":"remove","path":"{field}"}}]"#));
    assert_says(examine(&bed, &all, 1)("crds", "error"), &["lacks spec.weight", "gpujob crd"]);
}

#[test]
fn doctor_finds_unfenced_gpus_that_are_out_of_reach_and_the_documented_flags_mend_it() {
    if !(testbed::has_root() && testbed::image::can_build()) {
        return;
    }
    let mut bed = Testbed::start(&[]);
    testbed::image::build(&bed.dir);
    // The kernel's log stands in for a GPU: every machine has it, and no image gets it by default.
    let access = json!({"read": true, "write": true});
    let allowed = json!({"allowed_devices": [{"device": {"path": "/dev/kmsg"}, "access": access}]}).to_string();
    let isolation = "filesystem/linux,docker/runtime,cgroups/devices";
    bed.add_isolating_agent(GPU_AGENT, &[("MESOS_ISOLATION", isolation), ("MESOS_ATTRIBUTES", "gpu_isolation:none")]);
    bed.add_isolating_agent(
        GPU_AGENT,
        &[
            ("MESOS_ISOLATION", &format!("{isolation},linux/devices")),
            ("MESOS_ATTRIBUTES", "gpu_isolation:none;gpu_vendor:amd"),
            ("MESOS_ALLOWED_DEVICES", &allowed),
        ],
    );
    let controller = bed.controller(&[]);
    until("a subscription", || controller.subscriptions() > 0);
    let findings = gpujob(&bed, &["doctor", "-o", "json"], "").exits(1).json();
    let on_gpus: Vec<_> = findings.as_array().unwrap().iter().filter(|finding| finding["check"] == "gpus").collect();
    assert_says(json!(on_gpus), &["cgroups/devices denies", "has no device files", "linux/devices"]);
    assert!(on_gpus.iter().all(|finding| finding["agents"] == json!([bed.agents[0].address()])), "{on_gpus:?}");

    for (job, operator, phase) in [("plain", "DoesNotExist", "Failed"), ("mended", "Exists", "Succeeded")] {
        let agent = format!("constraints: [{{attribute: gpu_vendor, operator: {operator}}}]");
        bed.submit(job, &format!("steps: [{{name: a, image: busybox, {agent}, script: 'test -c /dev/kmsg'}}]"));
        bed.ends(job, phase);
    }
}

#[test]
fn doctor_lists_the_volume_of_a_vanished_job_and_its_files_are_where_it_says() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let mut controller = bed.controller(&[]);
    for name in ["vanishes", "stays"] {
        bed.submit(name, "workspace: {size: 10Mi}, steps: [{name: a, script: 'echo $GPUJOB_NAME >model'}]");
        bed.ends(name, "Succeeded");
    }
    controller.daemon.terminate();
    bed.kube.kubectl(r#"patch gj vanishes --type=merge -p {"metadata":{"finalizers":null}}"#);
    bed.kube.kubectl("delete gj vanishes");
    let _controller = bed.controller(&[]);
    run_another_job(&bed, "other");

    let findings = command(&bed, "doctor -o json").json();
    let on_volumes: Vec<_> = findings.as_array().unwrap().iter().filter(|found| found["check"] == "volumes").collect();
    let [finding] = on_volumes[..] else { panic!("{findings:#}") };
    assert_eq!(finding["agents"], json!([bed.agents[0].address()]));
    let folder = finding["fix"].as_str().unwrap().split(' ').find(|word| word.starts_with("volumes/")).unwrap();
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &format!("cat {folder}/run-1/model")]).current_dir(bed.agents[0].folder.join("work"));
    assert_eq!(testbed::run(&mut shell, "").unwrap(), "vanishes\n");
}
