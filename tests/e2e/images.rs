//! Pulls from a real registry, and what a step finds in an image. These need root.

use testbed::image;
use testbed::registry::{Format, PASSWORD, Registry, USERNAME};

use crate::containers::isolating;
use crate::harness::*;

/// Its agent pulls from the registry that an image names, and by default from the one that is returned.
fn with_registry(needs_login: bool) -> Option<(Testbed, Registry)> {
    if !(testbed::has_root() && image::can_build() && Registry::is_installed()) {
        return None;
    }
    let mut bed = Testbed::start(&[]);
    let registry = Registry::start(&bed.dir, needs_login, None);
    bed.add_isolating_agent(GPU_AGENT, &[("MESOS_DOCKER_REGISTRY", &format!("http://{}", registry.address()))]);
    Some((bed, registry))
}

#[track_caller]
fn version_run_by(bed: &Testbed, job: &str, fields: &str) -> String {
    bed.submit(job, &format!("steps: [{{name: a, command: [cat, /version], {fields}}}]"));
    bed.ends(job, "Succeeded");
    gpujob(bed, &["logs", job, "a"], "").exits(0).text().trim().into()
}

#[test]
fn a_pushed_image_is_run_as_the_pull_policy_says() {
    let Some((bed, registry)) = with_registry(false) else { return };
    let _controller = bed.controller(&[]);
    let name = format!("{}/trainer", registry.address());
    let push = |version| ["latest", "1.0"].map(|tag| registry.push(&bed.dir, "trainer", tag, version, Format::Docker));
    push("old");
    for (job, tag) in [("first", ""), ("second", ":latest"), ("third", ":1.0")] {
        assert_eq!(version_run_by(&bed, job, &format!("image: '{name}{tag}'")), "old");
    }
    push("new");
    for (job, fields, expected) in [
        ("kept", ":latest', imagePullPolicy: IfNotPresent", "old"),
        ("latest", ":latest'", "new"),
        ("untagged", "'", "new"),
        ("tagged", ":1.0'", "old"),
        ("always", ":1.0', imagePullPolicy: Always", "new"),
    ] {
        assert_eq!(version_run_by(&bed, job, &format!("image: '{name}{fields}")), expected, "{job}");
    }
    // The policy is part of how a step is run, so it repeats no step that has succeeded.
    assert_eq!(version_run_by(&bed, "tagged", &format!("image: '{name}:1.0', imagePullPolicy: Always")), "old");

    registry.push(&bed.dir, "modern", "1.0", "oci", Format::Oci);
    bed.submit("oci", "steps: [{name: a, image: 'modern:1.0', script: 'true'}]");
    let step = bed.ends("oci", "Failed")["steps"][0].clone();
    assert_eq!((&step["reason"], &step["logTail"]), (&json!("ImagePullFailed"), &json!(null)));
    assert_says(&step["message"], &["OCI format", "--image-proxy", "skopeo copy --format v2s2"]);
}

#[test]
fn a_private_image_needs_a_pull_secret_in_either_form() {
    let Some((bed, registry)) = with_registry(true) else { return };
    let controller = bed.controller(&[]);
    let host = registry.address();
    registry.push(&bed.dir, "private", "latest", "secret", Format::Docker);
    for (name, password) in [("usual", PASSWORD), ("wrong", "not-hunter2")] {
        bed.kube.kubectl(&format!(
            "create secret docker-registry {name} --docker-server={host} --docker-username={USERNAME} --docker-password={password}"
        ));
    }
    let config = json!({"auths": {&host: {"username": USERNAME, "password": PASSWORD}}});
    bed.kube.kubectl(&format!(
        "create secret generic plain --type=kubernetes.io/dockerconfigjson --from-literal=.dockerconfigjson={config}"
    ));
    for secret in ["plain", "usual"] {
        assert_eq!(
            version_run_by(&bed, secret, &format!("image: '{host}/private', imagePullSecret: {secret}")),
            "secret"
        );
    }
    for (job, fields) in [("anonymous", ""), ("wrong", "imagePullSecret: wrong")] {
        bed.submit(job, &format!("steps: [{{name: a, image: '{host}/private', script: 'true', {fields}}}]"));
        assert_says(&bed.ends(job, "Failed")["message"], &["the registry refused access", "imagePullSecret"]);
    }
    assert!(![bed.kube.kubectl("get gj,events -o json"), controller.daemon.log()].concat().contains(PASSWORD));
}

/// Mesos pulls with curl, whose own settings lead Docker Hub's address to the test's registry and any other nowhere.
#[test]
fn docker_hub_is_reached_under_the_names_that_docker_takes() {
    if !(testbed::has_root() && image::can_build() && Registry::is_installed()) {
        return;
    }
    let mut bed = Testbed::start(&[]);
    let tls = certificate(&bed.dir, "registry-1.docker.io");
    let hub = Registry::start(&bed.dir, false, Some(&tls));
    let settings = format!(
        "connect-to = registry-1.docker.io:443:{}\nconnect-to = ::127.0.0.1:{}\ncacert = {}\nnoproxy = *\nhttp1.1\n",
        hub.address(),
        testbed::free_port(),
        tls[0]
    );
    bed.dir.write("curl/.curlrc", settings);
    let default_registry = format!("http://127.0.0.1:{}", testbed::free_port());
    let curl_home = bed.dir.open_folder("curl");
    bed.add_isolating_agent(GPU_AGENT, &[("CURL_HOME", &curl_home), ("MESOS_DOCKER_REGISTRY", &default_registry)]);
    let _controller = bed.controller(&[]);
    hub.push(&bed.dir, "pytorch/pytorch", "latest", "torch", Format::Docker);
    hub.push(&bed.dir, "library/python", "3", "python", Format::Docker);
    assert_eq!(version_run_by(&bed, "torch", "image: docker.io/pytorch/pytorch"), "torch");
    assert_eq!(version_run_by(&bed, "python", "image: 'index.docker.io/python:3'"), "python");
}

/// The manual says both, since neither is what Docker does.
#[test]
fn an_entrypoint_step_runs_the_first_word_of_cmd_and_shows_its_variables_to_ps() {
    let Some(bed) = isolating(&[]) else { return };
    let _controller = bed.controller(&[]);
    image::build_with(&bed.dir, "cmd", json!({"Env": ["PATH=/bin"], "Cmd": ["/bin/echo", "default"]}));
    bed.submit("cmd", "steps: [{name: a, image: cmd, args: [python, train.py]}]");
    bed.ends("cmd", "Succeeded");
    assert_eq!(gpujob(&bed, &["logs", "cmd", "a"], "").text(), "python train.py\n");

    for (job, action, is_shown) in
        [("entrypoint", "args: ['echo up; sleep 9999']", true), ("wrapped", "script: 'echo up; sleep 9999'", false)]
    {
        let value = format!("{:x}", fastrand::u128(..));
        bed.kube.kubectl(&format!("create secret generic {job} --from-literal=TOKEN={value}"));
        bed.submit(
            job,
            &format!("steps: [{{name: a, image: busybox, {action}, envFrom: [{{secretRef: {{name: {job}}}}}]}}]"),
        );
        until("the step to run", || gpujob(&bed, &["logs", job, "a"], "").text() == "up\n");
        let processes = testbed::run(std::process::Command::new("ps").args(["-eww", "-o", "args"]), "").unwrap();
        assert_eq!(processes.contains(&value), is_shown, "{job}");
    }
}

#[test]
fn the_agents_copy_of_a_private_image_is_not_for_another_namespace() {
    let Some((bed, registry)) = with_registry(true) else { return };
    let flags = ["--task-user=other=daemon", "--trusted-namespaces=default,friend"];
    let mut controller = bed.controller(&flags);
    let host = registry.address();
    registry.push(&bed.dir, "private", "1.0", "secret", Format::Docker);
    bed.kube.kubectl(&format!(
        "create secret docker-registry login --docker-server={host} --docker-username={USERNAME} --docker-password={PASSWORD}"
    ));
    let image = format!("image: '{host}/private:1.0', imagePullPolicy: IfNotPresent");
    assert_eq!(version_run_by(&bed, "own", &format!("{image}, imagePullSecret: login")), "secret");
    bed.kube.kubectl("delete gj own");
    restart(&mut controller);
    for namespace in ["other", "friend"] {
        quota(&bed, namespace, "");
        bed.submit(&format!("{namespace}/job"), &format!("steps: [{{name: a, {image}, command: [cat, /version]}}]"));
    }
    assert_says(&bed.ends("other/job", "Failed")["message"], &["the registry refused access"]);
    bed.ends("friend/job", "Succeeded");
}
