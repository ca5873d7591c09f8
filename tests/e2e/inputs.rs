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
fn a_secret_is_read_at_launch_and_a_log_is_withheld_once_it_has_changed() {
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
    assert_says(&bed.ends("job", "Failed")["steps"][0]["logTail"], &["withheld"]);
}

#[test]
fn files_arrive_byte_for_byte_under_any_name() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let mut random = fastrand::Rng::with_seed(1);
    let binary = bed.dir.write("binary", (0..48 * 1024).map(|_| random.u8(..)).collect::<Vec<_>>());
    let quotes = bed.dir.write("quotes", "'\"\\\n".repeat(12 * 1024));
    let huge = bed.dir.write("huge", "x".repeat(200 * 1024));
    for (name, path) in [("binary", &binary), ("quotes", &quotes), ("huge", &huge)] {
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
    ["binary", "quotes", "names"].iter().for_each(|name| drop(bed.ends(name, "Succeeded")));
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
