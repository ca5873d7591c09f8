//! Images, mounts and stopping, under the `linux` launcher. These need root.

use testbed::image;

use crate::harness::*;

pub fn isolating(agent_flags: &[(&str, &str)]) -> Option<Testbed> {
    (testbed::has_root() && image::can_build()).then(|| {
        let mut bed = Testbed::start(&[]);
        image::build(&bed.dir);
        bed.add_isolating_agent(GPU_AGENT, agent_flags);
        bed
    })
}

#[test]
fn a_workflow_runs_once_inside_an_image_with_a_host_mount_and_shared_memory() {
    let Some(bed) = isolating(&[]) else { return };
    let (files, shared, data) = (bed.dir.open_folder("files"), bed.dir.open_folder("nfs"), bed.dir.open_folder("data"));
    bed.dir.write("data/input", "42");
    bed.dir.write("nfs/neighbour", "");
    bed.kube.kubectl("create secret generic login --from-literal=TOKEN=hunter2");
    let mut controller = bed.controller(&["--allow-host-path", &format!("{files},{shared},{data}")]);
    let spec = |workspace: &str| {
        format!(
            "workspace: {{{workspace}}},
             defaults: {{image: busybox, volumes: [{{hostPath: '@DIR', mountPath: '@DIR'}}, {{hostPath: {data}, mountPath: in/data, readOnly: true}}]}},
             steps: [
               {{name: prepare, script: 'MARK; cp in/data/input x; touch in/data/no && exit 9; test $FROM_IMAGE = yes; test $(id -u) != 0; test ! -e {shared}; test ! -e ../../neighbour'}},
               {{name: train, resources: {{gpu: 1, sharedMemory: 96Mi}}, envFrom: [{{secretRef: {{name: login}}}}], retries: {{limit: 1, backoffSeconds: 0}},
                 script: 'MARK; HOLD; df -m /dev/shm | grep -w 96; test -e checkpoint || (cp x checkpoint; echo $TOKEN >&2; exit 1); echo $(cat checkpoint) $TOKEN >model'}},
               {{name: report, command: [sh, -c, 'MARK; cp model @DIR/$GPUJOB_NAME']}}]"
        )
    };
    let jobs = [("volume", spec("size: 10Mi")), ("shared", spec(&format!("sharedPath: {shared}")))];
    let apply_until = |holds: &dyn Fn(&str) -> bool| {
        until("both jobs", || {
            jobs.iter().for_each(|(name, spec)| bed.submit(name, spec));
            jobs.iter().all(|(name, _)| holds(name) || bed.status(name)["phase"] == "Failed")
        })
    };
    apply_until(&|name| bed.marks(name).len() == 2);
    assert_eq!(bed.master.gpus_held(), 2.0, "{:#}", json!(bed.kube.jobs().unwrap()));
    let executors = bed.master.call(&json!({"type": "GET_EXECUTORS"}))["get_executors"]["executors"].clone();
    assert!(executors.as_array().unwrap().len() >= 2, "{executors:#}");
    for task in bed.master.tasks() {
        let own =
            executors.as_array().unwrap().iter().find(|own| own["executor_info"]["executor_id"] == task["task_id"]);
        let container = &own.unwrap()["executor_info"]["container"];
        assert!(container["type"] == "MESOS" && container["mesos"]["image"]["docker"]["name"] == image::NAME);
    }
    restart(&mut controller);
    jobs.iter().for_each(|(name, _)| bed.release(name));
    apply_until(&|name| bed.status(name)["phase"] == "Succeeded");
    for (name, _) in &jobs {
        bed.ends(name, "Succeeded");
        assert_eq!(bed.marks(name), ["prepare:1", "train:1", "train:2", "report:1"]);
        assert_eq!(bed.file(name), "42 hunter2\n");
    }
}

#[test]
fn entrypoints_pulls_and_loader_variables() {
    let Some(bed) = isolating(&[]) else { return };
    let _controller = bed.controller(&["--allow-host-path", &bed.dir.open_folder("files")]);
    bed.kube.kubectl(
        "create secret docker-registry pull --docker-server=registry.invalid --docker-username=a --docker-password=b",
    );
    let submit = |name: &str, fields: &str| {
        bed.submit(name, &format!("steps: [{{name: a, volumes: [{{hostPath: '@DIR', mountPath: '@DIR'}}], {fields}}}]"))
    };
    submit(
        "entrypoint",
        "image: busybox, imagePullSecret: pull, args: ['echo $PWD $A >@DIR/entrypoint'], env: [{name: A, value: b}]",
    );
    submit("refused", "image: busybox, env: [{name: LD_PRELOAD, value: /x.so}]");
    submit("missing", "image: no-such-image, script: 'true'");
    // Through the real launcher, close to the limit that the controller allows an entrypoint.
    submit("full", &format!("image: busybox, args: ['true', {}]", "x".repeat(107 * 1024)));
    submit(
        "loader",
        "image: busybox, script: 'echo $LD_LIBRARY_PATH >@DIR/loader; MARK; HOLD', env: [{name: LD_LIBRARY_PATH, value: /mine}]",
    );

    bed.await_marks("loader", 1);
    assert_eq!(bed.file("loader"), "/mine\n");
    let task = bed.status("loader")["steps"][0]["tasks"][0]["id"].as_str().unwrap().to_owned();
    let read =
        |process: &std::fs::DirEntry, name| std::fs::read_to_string(process.path().join(name)).unwrap_or_default();
    let mut executors =
        std::fs::read_dir("/proc").unwrap().flatten().filter(|process| read(process, "comm") == "gpujob-executor\n");
    let environment =
        executors.find_map(|process| Some(read(&process, "environ")).filter(|all| all.contains(&task))).unwrap();
    assert!(!environment.contains("LD_LIBRARY_PATH"));

    bed.ends("full", "Succeeded");
    bed.ends("entrypoint", "Succeeded");
    assert_eq!(bed.file("entrypoint"), "/home b\n");
    assert!(
        json!([bed.master.tasks(), bed.master.completed_tasks()]).to_string().contains(r#""config":{"type":"VALUE""#)
    );
    assert_says(&bed.ends("refused", "Failed")["message"], &["spec.steps[0].env", "LD_PRELOAD"]);
    assert_eq!(bed.ends("missing", "Failed")["steps"][0]["reason"], "ImagePullFailed");
}

#[test]
fn a_pull_that_takes_too_long_has_its_own_reason() {
    let Some(bed) = isolating(&[("MESOS_EXECUTOR_REGISTRATION_TIMEOUT", "2secs")]) else { return };
    // Reading a pipe blocks until someone opens its other end.
    let archive = bed.dir.path.join("registry/slow.tar");
    testbed::run(std::process::Command::new("mkfifo").arg(&archive), "").unwrap();
    let _controller = bed.controller(&[]);
    bed.submit("job", "steps: [{name: a, image: slow, script: 'true', timeoutSeconds: 1}]");
    until("the agent to give up", || bed.agents[0].daemon.log().contains("did not register within"));
    drop(std::fs::File::options().read(true).write(true).open(&archive));
    let step = bed.ends("job", "Failed")["steps"][0].clone();
    assert_eq!(step["reason"], "StartTimeout");
    assert_says(&step["message"], &["--executor_registration_timeout"]);
}

#[test]
fn a_stop_leaves_time_for_a_checkpoint_whatever_shell_is_in_between() {
    let Some(bed) = isolating(&[]) else { return };
    let _controller = bed.controller(&["--allow-host-path", &bed.dir.open_folder("files")]);
    let files = "files: [{name: train, content: \"#!/bin/sh\\ntrap 'sleep 20; echo saved >>@DIR/$GPUJOB_NAME; exit' TERM; MARK; sleep 999 & wait\"}]";
    let next = "echo went on >>@DIR/$GPUJOB_NAME";
    let forms = [
        ("direct", "command: [./train]".to_owned()),
        ("script", format!("script: './train; {next}'")),
        ("session", format!("script: 'setsid -w ./train; {next}'")),
        ("nested", format!("command: [sh, -c, 'sh -c \"./train; {next}\"; {next}']")),
        (
            "image",
            format!("script: './train; {next}', image: busybox, volumes: [{{hostPath: '@DIR', mountPath: '@DIR'}}]"),
        ),
    ];
    for (name, form) in &forms {
        bed.submit(name, &format!("steps: [{{name: a, {files}, {form}, terminationGracePeriodSeconds: 600}}]"));
    }
    bed.submit(
        "stubborn",
        "steps: [{name: a, script: 'trap \"\" TERM; MARK; sleep 999', terminationGracePeriodSeconds: 1}]",
    );
    for name in forms.iter().map(|(name, _)| *name).chain(["stubborn"]) {
        bed.await_marks(name, 1);
        bed.patch(name, json!({"suspend": true}));
    }
    for (name, _) in &forms {
        bed.await_status(name, |status| status["phase"] == "Suspended");
        assert_eq!(bed.file(name), "saved\n", "{name}");
    }
    assert_nothing_left(&bed.master);
}

#[test]
fn a_missing_host_path_is_named_whatever_words_are_in_it() {
    let Some(bed) = isolating(&[]) else { return };
    let _controller = bed.controller(&["--allow-host-path", &bed.dir.open_folder("files")]);
    let volumes = "volumes: [{hostPath: '@DIR/imagenet', mountPath: data}]";
    for (job, image) in [("plain", ""), ("in-image", "image: busybox,")] {
        bed.submit(job, &format!("steps: [{{name: a, {image} {volumes}, script: 'true'}}]"));
        let step = &bed.ends(job, "Failed")["steps"][0];
        assert_eq!(step["reason"], "LaunchFailed");
        assert_says(&step["message"], &["the agent has no /", "files/imagenet; mend the volume's hostPath"]);
    }
}
