//! Who can read what the store has.

use std::fs;

use testbed::{S3, SERVER_API};

use crate::harness::*;

#[test]
fn a_namespace_inherits_neither_logs_nor_uploads_with_its_name() {
    let (bed, _controller, _server) = with_server(&[]);
    bed.kube.kubectl("create namespace team");
    bed.dir.write("project/file", "secret");
    command(&bed, "-n team run --name job --upload project -- cat file").exits(0);
    let old = bed.kube.job("team/job").unwrap();
    let (uid, upload) = (old["metadata"]["uid"].as_str().unwrap(), old["spec"]["upload"].as_str().unwrap());
    assert_nothing_left(&bed.master);
    bed.kube.kubectl("-n team delete gj job");
    assert_eq!(command(&bed, "-n team logs job").exits(0).text(), "secret");
    // This job's output cannot be archived until the name has its new owner.
    let (store, away) = (bed.dir.path.join("store"), bed.dir.path.join("away"));
    fs::rename(&store, &away).unwrap();
    command(&bed, "-n team run --name late -- echo secret").exits(0);
    use_name_again(&bed, "team");
    fs::rename(&away, &store).unwrap();
    assert_nothing_left(&bed.master);

    for job in ["job", "late"] {
        assert_says(command(&bed, &format!("-n team logs {job}")).exits(3).stderr, &["there is no GpuJob"]);
    }
    let read = |path: &str| bed.kube.read(&format!("{SERVER_API}/namespaces/team/{path}"));
    assert_says(read(&format!("uploads/{upload}")).unwrap_err(), &["has no upload"]);
    bed.submit("team/job", &format!("upload: '{upload}', steps: [{{name: a, script: 'cat file'}}]"));
    bed.shows("team/job", "MissingReference");
    assert_eq!(read(&format!("gpujobs/job/log?uid={uid}")).unwrap()["tasks"], json!([]));
    assert_says(read(&format!("gpujobs/job/log?uid={uid}&step=main&launch=1")).unwrap_err(), &["not archived"]);

    // The new owner can store the same files, and keeps its own output.
    assert_says(command(&bed, "-n team run --name own --upload project -- echo own").exits(0).stderr, &["uploaded"]);
    assert_nothing_left(&bed.master);
    bed.kube.kubectl("-n team delete gj own");
    assert_eq!(command(&bed, "-n team logs own").exits(0).text(), "own\n");
}

/// Runs a step with an upload, and looks for a secret after `lead` in every way to read the output.
///
/// Mesos's fetcher logs an upload's address only for an entrypoint, so this step logs an `address` in the same place.
fn assert_address_is_masked(bed: &Testbed, address: &str, lead: &str) {
    bed.dir.write("project/file", "code");
    let secret = &"5e".repeat(32);
    let line = bed.dir.write("files/line", format!("Fetching URI '{address}{lead}{secret}'\n"));
    let script = format!("cat {line} >>$MESOS_SANDBOX/../stderr; cat file; env; HOLD; exit 1");
    let manifest = bed.manifest("job", &format!("steps: [{{name: a, script: '{script}'}}]"));
    let _runner =
        gpujob_daemon(bed, "runner", &["run", "--upload", "project", "-f", &bed.dir.write("job.yaml", manifest)]);
    until("the step's output", || command(bed, "logs job").text().starts_with("code"));

    let assert_masked = |job_exists: bool| {
        let mut ways = vec![" --mesos-stderr", "", " --stderr", " --both"];
        ways.extend(job_exists.then_some(" --mesos-stderr --direct"));
        let texts = Vec::from_iter(ways.iter().map(|flags| command(bed, &format!("logs job{flags}")).exits(0).text()));
        for text in &texts {
            assert_eq!(text.matches(lead).count(), text.matches(&format!("{lead}****")).count(), "{text}");
        }
        let offset = texts[0].find(lead).unwrap() + lead.len() + 1;
        let log = format!("{SERVER_API}/namespaces/default/gpujobs/job/log");
        let uid = bed.kube.read(&log).unwrap()["uid"].as_str().unwrap().to_owned();
        let piece = format!("{log}?step=a&launch=1&file=stderr&offset={offset}&length=9&uid={uid}");
        assert_eq!(bed.kube.kubectl(&format!("get --raw {piece}")), "*********");
    };
    assert_masked(true);
    bed.release("job");
    bed.ends("job", "Failed");
    let status = bed.await_status("job", |status| status["steps"][0]["logTail"].is_string());
    assert!(!status.to_string().contains(lead), "{status}");
    assert_nothing_left(&bed.master);
    bed.kube.kubectl("delete gj job");
    assert_masked(false);
}

#[test]
fn no_log_and_no_archive_shows_a_signed_url() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let s3 = S3::start(&bed.dir);
    let [store, endpoint] = S3::flags(s3.port);
    let (_controller, _server) = (bed.controller(&[&store, &endpoint]), bed.server(&[&store, &endpoint]));
    assert_address_is_masked(&bed, &format!("https://s3/uploads/default.{:064}.tar?", 0), "X-Amz-Signature=");
}

#[test]
fn a_task_fetches_from_a_folder_by_a_secret_name_and_cannot_open_an_upload_by_its_digest() {
    let Some(bed) = crate::containers::isolating(&[]) else { return };
    let store = bed.folder_store();
    let (_controller, _server) = (bed.controller(&[&store]), bed.server(&[&store]));
    assert_address_is_masked(&bed, "/store/tickets/1/", "gpujob-ticket-");
    let folder = bed.dir.path.join("store").display().to_string();
    let script = format!("cat {folder}/objects/{}; ls {folder}/tickets", files_under(&bed, "store/objects")[0]);
    let ran = gpujob(&bed, &["run", "--", "sh", "-c", &script], "").exits(1);
    assert_eq!((ran.text().as_str(), ran.stderr.matches("Permission denied").count()), ("", 2), "{}", ran.stderr);
}
