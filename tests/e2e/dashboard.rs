//! `gpujob ui`, in a real browser.

use std::process::Command;

use testbed::browser::{Browser, ENTER, TAB};

use crate::harness::*;

const MARKUP: &str = "<img src=x onerror=window.hacked=1><b>bold</b>";

/// Its array succeeds with a failed index, so a retry would run `train` again.
pub const TOLERANT_JOB: &str = "steps: [{name: sweep, array: {count: 2, maxFailed: 1}, script: 'exit $GPUJOB_INDEX'},
                                        {name: train, script: 'MARK; HOLD'}]";

#[track_caller]
fn assert_no_markup_was_parsed(browser: &Browser) {
    assert_eq!(browser.evaluate("[window.hacked, document.querySelector('main img')]"), json!([null, null]));
}

#[track_caller]
fn assert_fits_a_phone(browser: &Browser) {
    let overflow = "[...document.querySelectorAll('html, .card')].filter((box) => box.scrollWidth > box.clientWidth)";
    assert_eq!(browser.evaluate(&format!("{overflow}.map((box) => box.innerText)")), json!([]));
}

#[test]
fn a_user_follows_a_log_retries_the_job_and_downloads_its_result() {
    if !Browser::is_installed() {
        return;
    }
    let (bed, _controller, _server) = with_server(&[]);
    let files = bed.dir.open_folder("files");
    let model = noise(3 << 20);
    bed.dir.write("files/model", &model);
    let script = format!(
        r#"cd {files}; if test -e mended; then cd -; mkdir out; cp {files}/model 'out/<i>é "1.pt'; echo mended; exit; fi
        printf '\033[31m%s\033[0m\n\r10%% done\r20%% done' '{MARKUP}'
        until test -e more; do sleep 0.1; done; printf '\r90%% done'
        until test -e fit.released; do sleep 0.1; done; printf '\n%s\n' '{MARKUP}' >&2; exit 3"#
    );
    let prepare =
        json!({"name": "prepare", "outputs": ["note"], "script": format!("echo '{MARKUP}' >$GPUJOB_OUTPUTS/note")});
    let train = json!({"name": "train", "script": script, "resources": {"gpu": 3}});
    bed.submit("fit", &format!("workspace: {{size: 100Mi}}, steps: [{prepare}, {train}]"));
    bed.submit("picky", &format!("steps: [{{name: a, script: x, agentSelector: {{rack: '{MARKUP}'}}}}]"));
    let dashboard = bed.dashboard(&bed.kube.kubeconfig, &[]);
    let browser = Browser::start(&bed.dir);

    browser.open(&dashboard.address);
    browser.await_text("table", MARKUP);
    assert_no_markup_was_parsed(&browser);
    browser.press("/fit");
    until("the search", || !browser.text("table").contains("picky"));
    assert_eq!(browser.evaluate("location.search"), "?search=fit");
    until("the keyboard to reach the job", || {
        browser.press(TAB);
        browser.text(":focus") == "fit"
    });
    browser.press(ENTER);
    browser.await_text(".graph", "train\nRunning");

    browser.click("Logs");
    assert_eq!(browser.await_text(".terminal", "20% done").trim(), format!("{MARKUP}\n20% done"));
    assert_eq!(
        browser.evaluate("getComputedStyle(document.querySelector('.terminal span')).color"),
        "rgb(255, 123, 123)"
    );
    bed.dir.write("files/more", "");
    assert_eq!(browser.await_text(".terminal", "90% done").trim(), format!("{MARKUP}\n90% done"));
    assert_no_markup_was_parsed(&browser);
    browser.reload();
    browser.await_text(".terminal", "90% done");

    browser.narrow();
    assert_fits_a_phone(&browser);
    browser.click("Cluster");
    browser.await_text(".holders", "fit\ndefault\n3");
    browser.await_text("main", "NoAgentMatches");
    assert_fits_a_phone(&browser);
    browser.click("fit");
    bed.release("fit");
    browser.await_text("#message", "exited with code 3");
    browser.await_text(".tail", MARKUP);
    assert_says(browser.text("#receipt"), &["train: 3 GPUs for", "use was not measured"]);
    assert_fits_a_phone(&browser);
    browser.click("prepare");
    browser.await_text(".texts", MARKUP);
    assert_no_markup_was_parsed(&browser);

    bed.dir.write("files/mended", "");
    browser.click("Retry");
    browser.await_text(".title", "Succeeded");
    assert_eq!(column(&bed.status("fit"), "phase"), json!(["Succeeded", "Succeeded"]));
    browser.click("Files");
    browser.click("out");
    browser.click("<i>é \"1.pt");
    let name = eventually("the download", || {
        let names = files_under(&bed, "browser/downloads");
        names.iter().find(|name| name.ends_with("1.pt")).cloned().ok_or((names, browser.text("file-list")))
    });
    assert!(name.contains('é') && std::fs::read(browser.downloads.join(name)).unwrap() == model);
    until("the reader to be deleted", || bed.kube.jobs().unwrap().len() == 2);

    let elsewhere = "performance.getEntriesByType('resource').filter((it) => !it.name.startsWith(location.origin))";
    assert_eq!(browser.evaluate(elsewhere), json!([]));

    browser.open(&dashboard.url("/jobs/default/picky"));
    browser.click("Suspend");
    browser.await_text(".title", "Suspended");
    browser.click("Resume");
    browser.await_text("#message", MARKUP);
    browser.click("Cancel");
    browser.click("Cancel the job");
    browser.await_text("#message", "cancelled");

    // Status keeps only the member that has ended a gang's attempt.
    let script = "echo member $GPUJOB_GROUP_RANK; MARK; test $GPUJOB_GROUP_RANK = 1 || sleep 999; HOLD; exit 1";
    bed.submit("gang", &format!("steps: [{{name: a, groups: [{{name: all, count: 2}}], script: '{script}'}}]"));
    bed.await_marks("gang", 2);
    bed.release("gang");
    bed.ends("gang", "Failed");
    browser.open(&dashboard.url("/jobs/default/gang?tab=logs&index=0"));
    browser.await_text(".terminal", "member 0");
    browser.open(&dashboard.url("/jobs/default/gang?tab=logs&index=2"));
    browser.await_text("main", "There is no such index");
}

#[test]
fn retry_names_the_work_that_it_would_repeat_and_asks_first() {
    if !Browser::is_installed() {
        return;
    }
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("job", TOLERANT_JOB);
    bed.await_marks("job", 1);
    let dashboard = bed.dashboard(&bed.kube.kubeconfig, &[]);
    let browser = Browser::start(&bed.dir);
    browser.open(&dashboard.address);
    browser.click("job");
    browser.click("Retry");
    browser.await_text("dialog", "A retry throws away the running work of train.");

    // The question was about running work, and the answer comes when that has finished.
    bed.release("job");
    bed.ends("job", "Succeeded");
    browser.click("Retry the job");
    browser.await_text("dialog", "changed meanwhile");
    browser.click("Close");
    browser.await_text(".title", "Succeeded");
    assert_eq!(bed.kube.job("job").unwrap()["metadata"]["generation"], 1);

    browser.click("Retry");
    browser.await_text("dialog", "A retry repeats the finished work of train.");
    browser.click("Retry the job");
    bed.await_marks("job", 2);
}

#[test]
fn the_page_acts_only_for_its_user_and_says_what_to_do_when_it_cannot() {
    if !Browser::is_installed() {
        return;
    }
    let mut bed = Testbed::start(&[]);
    quota(&bed, "team", "");
    for line in [
        "create serviceaccount viewer",
        "create role viewer --verb=get,list,watch --resource=gpujobs,gpuservices",
        "create rolebinding viewer --role=viewer --serviceaccount=team:viewer",
    ] {
        bed.kube.kubectl(&format!("-n team {line}"));
    }
    let viewer = bed.kube.kubeconfig_for(bed.kube.port, Some(bed.kube.kubectl("-n team create token viewer").trim()));
    let mut dashboard = bed.dashboard(&viewer, &[]);
    let browser = Browser::start(&bed.dir);

    browser.open(&dashboard.url("/"));
    browser.await_text("main", "Open the whole address");
    browser.open(&dashboard.address);
    browser.await_text("main", "Ask an administrator");
    until("the keyboard to reach the namespace", || {
        browser.press(TAB);
        browser.evaluate("document.activeElement.localName") == "input"
    });
    browser.press(&format!("team{ENTER}"));
    browser.await_text("main", "No jobs in team yet");
    bed.submit("team/first", "steps: [{name: a, script: x}]");
    browser.click("first");
    browser.click("Suspend");
    browser.await_text("dialog", "cannot patch");
    browser.click("Close");

    browser.click("Cluster");
    browser.await_text("main", "Only the jobs of namespace team");

    let status_of = |path: &str, options: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]).args(options);
        testbed::run(curl.arg(dashboard.url(path)), "").unwrap()
    };
    let bearer = format!("Authorization: Bearer {}", dashboard.token());
    let job = "/api/jobs/team/first";
    for (path, options, expected) in [
        (job, &["-H", &bearer][..], "200"),
        (job, &["-H", &bearer, "-H", "Host: localhost:8000", "-H", "Origin: http://localhost:8000"], "200"),
        (job, &[], "401"),
        (job, &["-H", "Authorization: Bearer AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"], "401"),
        ("/api/jobs/team/first/log?token=", &[], "401"),
        ("/api/cluster", &[], "401"),
        (job, &["-H", &bearer, "-H", "Host: example.org"], "403"),
        ("/", &["-H", "Host: localhost.example.org"], "403"),
        (job, &["-H", &bearer, "-H", "Origin: http://127.0.0.1:1"], "403"),
        (job, &["-H", &bearer, "-H", "Origin: null"], "403"),
        ("/api/jobs/team/..%2Fsecrets", &["-H", &bearer], "404"),
        ("/download/unknown", &[], "404"),
    ] {
        assert_eq!(status_of(path, options), expected, "{path} {options:?}");
    }

    // A click counts only for the job as it was shown.
    let shown: serde_json::Value = serde_json::from_str(&dashboard.get(job).unwrap()).unwrap();
    bed.kube.kubectl(r#"-n team patch gj first --type=merge -p {"spec":{"priority":1}}"#);
    let click = json!({"action": "Cancel", "version": shown["version"]}).to_string();
    let mut curl = Command::new("curl");
    curl.args(["-s", "--noproxy", "*", "-H", &bearer, "--json", &click, &dashboard.url(job)]);
    assert_says(testbed::run(&mut curl, "").unwrap(), &["changed meanwhile"]);

    bed.kube.apply("---\n{apiVersion: gpujob.dev/v1, kind: GpuService, metadata: {name: model, namespace: team}, spec: {template: {script: x}}}");
    browser.open(&dashboard.url("/services?namespace=team"));
    browser.await_text("table", "0/1");
    bed.kube.apiserver().kill();
    browser.await_text("#banner", "The cluster cannot be reached");
    assert_says(browser.text("table"), &["model"]);
    bed.kube.apiserver().start();
    bed.kube.await_ready();
    eventually("the deletion", || bed.kube.try_kubectl(&["-n", "team", "delete", "gs", "model"], ""));
    browser.await_text("main", "No services in team yet");
    assert_eq!(browser.text("#banner"), "");
    assert!(dashboard.daemon.terminate().success());
    browser.await_text("#banner", "Run gpujob ui again");
}
