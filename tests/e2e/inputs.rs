//! Secrets, ConfigMaps, files and downloads reach the step, and secrets go nowhere else.

use crate::harness::*;

#[test]
fn a_step_waits_for_what_it_names_and_its_secrets_stay_out_of_sight() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let controller = bed.controller(&[]);
    bed.kube.kubectl("create namespace other");
    bed.kube.kubectl("-n other create secret generic login --from-literal=token=not-ours");
    bed.submit(
        "job",
        "steps: [{name: a, script: 'echo $TOKEN $APP_MODE ${MAYBE-unset} | tee @DIR/seen >&2; exit 1',
          env: [{name: TOKEN, valueFrom: {secretKeyRef: {name: login, key: token}}},
                {name: MAYBE, valueFrom: {configMapKeyRef: {name: nowhere, key: x, optional: true}}}],
          envFrom: [{prefix: APP_, configMapRef: {name: settings}}]}]",
    );
    let waits_for = |what: &str| bed.await_status("job", |status| status["message"] == format!("a waits for {what}"));
    waits_for("ConfigMap settings, which does not exist");
    bed.kube.kubectl("create configmap settings --from-literal=MODE=fast --from-literal=not.a.name=x");
    waits_for("Secret login, which does not exist");
    bed.kube.kubectl("create secret generic login --from-literal=user=me");
    waits_for("key token of Secret login, which has no such key");
    bed.kube.kubectl(r#"patch secret login -p {"stringData":{"token":"hunter2"}}"#);

    assert_eq!(bed.ends("job", "Failed")["steps"][0]["logTail"], "*** fast unset");
    assert_eq!(bed.file("seen"), "hunter2 fast unset\n");
    until("the last Event", || bed.kube.kubectl("get events").contains("exited with code 1"));
    let shown = [bed.kube.kubectl("get gj,events -o json"), controller.daemon.log()].concat();
    assert!(!shown.contains("hunter2") && !shown.contains("aHVudGVyMg"), "{shown}");
}

#[test]
fn a_secret_is_read_at_launch_and_stays_masked_once_it_has_changed() {
    let bed = Testbed::start(&["cpus:1;mem:4096"]);
    let _controller = bed.controller(&[]);
    let set = |value: &str| {
        bed.kube.apply(&format!(
            "---\n{{apiVersion: v1, kind: Secret, metadata: {{name: login}}, stringData: {{TOKEN: {value}}}}}"
        ))
    };
    set("first-value");
    bed.submit("blocker", "steps: [{name: a, script: HOLD}]");
    bed.shows("blocker", "Running");
    bed.submit("job", "steps: [{name: a, script: 'echo $TOKEN | tee @DIR/seen >&2; MARK; HOLD; exit 1', envFrom: [{secretRef: {name: login}}]}]");
    bed.shows("job", "ClusterBusy");
    set("second-value");
    bed.release("blocker");
    bed.await_marks("job", 1);
    assert_eq!(bed.file("seen"), "second-value\n");
    set("third-value");
    bed.release("job");
    assert_eq!(bed.ends("job", "Failed")["steps"][0]["logTail"], "***");
}

#[test]
fn files_arrive_byte_for_byte_under_any_name() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let mut random = fastrand::Rng::with_seed(1);
    let binary = bed.dir.write("binary", (0..48 * 1024).map(|_| random.u8(..)).collect::<Vec<_>>());
    let quotes = bed.dir.write("quotes", "'\"\\\n".repeat(12 * 1024));
    let large = bed.dir.write("large", "x".repeat(600 * 1024));
    for (name, path) in [("binary", &binary), ("quotes", &quotes), ("large", &large)] {
        bed.kube.kubectl(&format!("create configmap {name} --from-file={path}"));
        bed.submit(
            name,
            &format!("steps: [{{name: a, files: [{{configMap: {name}}}], command: [cmp, {name}, {path}]}}]"),
        );
    }
    bed.submit(
        "names",
        r##"steps: [{name: a, script: "#!/usr/bin/env python3\nimport os, pkg.helper\nos.system('./run; cat ./-* >@DIR/odd')",
          files: [{name: pkg/helper.py, content: ""}, {name: run, content: "#!/bin/sh\nMARK"},
                  {name: "-n '; touch pwned; '$(touch pwned) `x`", content: "%s \\n $(touch pwned)'"}]}]"##,
    );
    bed.kube.kubectl(&format!("create configmap more --from-file=more={large}"));
    bed.submit("huge", "steps: [{name: a, files: [{configMap: large}, {configMap: more}], script: 'true'}]");
    ["binary", "quotes", "large", "names"].iter().for_each(|name| drop(bed.ends(name, "Succeeded")));
    assert_eq!((bed.file("odd"), bed.marks("names").len()), (r"%s \n $(touch pwned)'".into(), 1));
    assert_eq!(
        testbed::run(
            std::process::Command::new("find").arg(&bed.dir.path).args(["-ignore_readdir_race", "-name", "pwned"]),
            ""
        )
        .unwrap(),
        ""
    );
    assert_says(&bed.ends("huge", "Failed")["message"], &["too large", "fetch"]);
}

#[test]
fn downloads_end_up_in_the_working_directory() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let store = bed.dir.open_folder("store");
    bed.dir.write("store/data/set.txt", "rows");
    bed.dir.write("store/tool", "#!/bin/sh\necho tool ran");
    testbed::run(std::process::Command::new("tar").args(["-czf", "data.tgz", "data"]).current_dir(&store), "").unwrap();
    let web = Proxy::http(bed.master.port, |_| Some("200 OK".into()));
    let _controller = bed.controller(&["--allow-host-path", &store]);
    let fetch = format!(
        "fetch: [{{uri: {store}/data.tgz, cache: true}}, {{uri: 'file://{store}/tool', executable: true, outputFile: bin/tool}}, {{uri: 'http://{}/.hidden'}}]",
        web.address()
    );
    let check = "test -e .hidden; echo $(cat data/set.txt) $(bin/tool) >>@DIR/$GPUJOB_NAME";
    bed.submit("sandbox", &format!("steps: [{{name: a, {fetch}, script: '{check}'}}]"));
    bed.submit("workspace", &format!("workspace: {{size: 10Mi}}, steps: [{{name: a, {fetch}, script: '{check}'}}, {{name: b, {fetch}, script: 'test ! -e stderr'}}, {{name: c, script: '{check}'}}]"));
    for (name, times) in [("sandbox", 1), ("workspace", 2)] {
        bed.ends(name, "Succeeded");
        assert_eq!(bed.file(name), "rows tool ran\n".repeat(times));
    }
}

/// Serves the files of a folder on loopback, and logs each request.
fn serve(bed: &Testbed, folder: &str) -> (String, testbed::Daemon) {
    let port = testbed::free_port();
    let mut server = std::process::Command::new("python3");
    server.args(["-um", "http.server", "--bind", "127.0.0.1", "--directory", folder, &port.to_string()]);
    let server = bed.dir.daemon("web", server);
    eventually("the web server", || std::net::TcpStream::connect(("127.0.0.1", port)));
    (format!("http://127.0.0.1:{port}"), server)
}

fn pack(bed: &Testbed, name: &str, content: &str) -> String {
    let store = bed.dir.open_folder("store");
    bed.dir.write(&format!("store/{name}/file"), content);
    let arguments = ["-czf", &format!("{name}.tgz"), name];
    testbed::run(std::process::Command::new("tar").args(arguments).current_dir(&store), "").unwrap();
    store
}

#[test]
fn a_download_is_named_and_unpacked_without_its_query() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let (url, server) = serve(&bed, &pack(&bed, "data", "rows"));
    let _controller = bed.controller(&[]);
    for (job, more, check) in [("plain", "", "test -f data.tgz"), ("cached", "cache: true", "true")] {
        let fetch = format!("fetch: [{{uri: '{url}/data.tgz?expires=1&signature=long/and/slashed', {more}}}]");
        bed.submit(job, &format!("steps: [{{name: a, {fetch}, script: 'grep rows data/file; {check}'}}]"));
        bed.ends(job, "Succeeded");
    }
    assert_says(server.log(), &["GET /data.tgz?expires=1&signature=long/and/slashed HTTP"]);
    assert!(!server.log().contains('#'));
}

#[test]
fn a_download_marked_once_undoes_no_work_of_its_run() {
    let bed = Testbed::start(&[GPU_AGENT]);
    pack(&bed, "code", "code\n");
    let (url, server) = serve(&bed, &pack(&bed, "model", "base\n"));
    let shared = bed.dir.open_folder("nfs");
    let mut controller = bed.controller(&["--allow-host-path", &shared]);
    let requests = |job: &str| server.log().matches(&format!("GET /model.tgz?{job} ")).count();
    for (job, workspace) in [("volume", "size: 10Mi".to_owned()), ("shared", format!("sharedPath: {shared}"))] {
        let spec = |run: &str, last: &str| {
            format!(
                "runId: {run}, workspace: {{{workspace}}},
                 defaults: {{fetch: [{{uri: '{url}/model.tgz?{job}', once: true}}, {{uri: '{url}/code.tgz'}}]}},
                 steps: [
                   {{name: a, resources: {{gpu: 1}}, retries: {{limit: 1, backoffSeconds: 0}},
                     script: 'echo a | tee -a model/file code/file; test $GPUJOB_ATTEMPT = 2'}},
                   {{name: b, array: {{count: 2}}, script: 'echo b >>model/file'}},
                   {{name: c, script: 'echo {last} $(cat model/file code/file) >@DIR/$GPUJOB_NAME'}}]"
            )
        };
        bed.submit(job, &spec("first", "then"));
        assert_eq!(column(&bed.ends(job, "Succeeded"), "attempts"), json!([2, 2, 1]));
        assert_eq!((bed.file(job), requests(job)), ("then base a a b b code a a\n".into(), 1));

        restart(&mut controller);
        bed.submit(job, &spec("first", "edited"));
        bed.ends(job, "Succeeded");
        assert_eq!((bed.file(job), requests(job)), ("edited base a a b b code a a\n".into(), 1));

        bed.submit(job, &spec("second", "afresh"));
        bed.ends(job, "Succeeded");
        assert_eq!((bed.file(job), requests(job)), ("afresh base a a b b code a a\n".into(), 2));
    }

    let fetch = |once: bool| format!("fetch: [{{uri: '{url}/model.tgz?earlier', once: {once}}}]");
    let steps = format!(
        "[{{name: a, {}, script: 'echo a >model/file'}}, {{name: b, {}, script: 'grep -x a model/file'}}]",
        fetch(false),
        fetch(true)
    );
    bed.submit("earlier", &format!("workspace: {{size: 10Mi}}, steps: {steps}"));
    bed.submit(
        "sandbox",
        &format!(
            "defaults: {{{}}}, steps: [{{name: a, script: 'cat model/file'}}, {{name: b, script: 'cat model/file'}}]",
            fetch(true)
        ),
    );
    let missing = format!("fetch: [{{uri: '{url}/none', once: true}}], retries: {{limit: 1, backoffSeconds: 0}}");
    bed.submit(
        "missing",
        &format!("workspace: {{size: 10Mi}}, steps: [{{name: a, array: {{count: 2}}, {missing}, script: MARK}}]"),
    );
    bed.ends("earlier", "Succeeded");
    bed.ends("sandbox", "Succeeded");
    let added_later = |once: bool| {
        let download = |name: &str| json!([{"uri": format!("{url}/{name}.tgz"), "once": once}]);
        let steps = json!([
            {"name": "a", "fetch": download("code"), "script": "MARK"},
            {"name": "b", "fetch": download("model"), "script": "grep -x b model/file || { echo b >model/file; false; }"},
        ]);
        bed.submit("later", &format!("workspace: {{size: 10Mi}}, steps: {steps}"));
    };
    added_later(false);
    bed.ends("later", "Failed");
    added_later(true);
    assert_eq!(column(&bed.ends("later", "Succeeded"), "attempts"), json!([1, 2]));
    assert_eq!(bed.marks("later").len(), 1);
    let step = bed.ends("missing", "Failed")["steps"][0].clone();
    assert_eq!(
        (&step["reason"], &step["retriesUsed"], bed.marks("missing").len()),
        (&json!("FetchFailed"), &json!(1), 0)
    );
    assert_says(&step["message"], &["/none: received HTTP return code 404"]);
}
