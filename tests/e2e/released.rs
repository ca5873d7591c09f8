//! What the released commits stored still fits today's CRDs, and today's programs still read it.

use std::process::Command;

use serde_json::Value;

use crate::harness::*;

const RELEASES: [&str; 2] = ["02203ac", "188dff8"];

fn folder(release: &str) -> String {
    format!("{}/tests/released/{release}", env!("CARGO_MANIFEST_DIR"))
}

fn fixture(release: &str, file: &str) -> Value {
    serde_json::from_str(&std::fs::read_to_string(format!("{}/{file}", folder(release))).unwrap()).unwrap()
}

fn custom_resources(release: &str) -> Vec<Value> {
    let files =
        std::fs::read_dir(folder(release)).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    files.filter(|file| file.starts_with("gpu")).map(|file| fixture(release, &file)).collect()
}

/// The API server gives it a new UID.
fn create(bed: &Testbed, fixture: &Value) {
    let mut object = fixture.clone();
    object["metadata"] = json!({"name": fixture["metadata"]["name"]});
    bed.kube.try_kubectl(&["create", "--validate=strict", "-f", "-"], &object.to_string()).unwrap();
}

#[test]
pub fn todays_crds_keep_every_field_of_a_released_object() {
    let bed = Testbed::start(&[]);
    for release in RELEASES {
        for fixture in custom_resources(release) {
            create(&bed, &fixture);
            let (kind, name) = (fixture["kind"].as_str().unwrap(), fixture["metadata"]["name"].as_str().unwrap());
            let patch = json!([{"op": "add", "path": "/status", "value": fixture["status"]}]).to_string();
            let arguments = ["patch", kind, name, "--subresource=status", "--type=json", "-p", &patch, "-o", "json"];
            let stored: Value = serde_json::from_str(&bed.kube.try_kubectl(&arguments, "").unwrap()).unwrap();
            assert_eq!(
                (&stored["spec"], &stored["status"]),
                (&fixture["spec"], &fixture["status"]),
                "{release} {name}"
            );
        }
        bed.kube.kubectl("delete gj,gcj,gs,gpuquota --all");
    }
}

#[test]
fn a_released_framework_id_and_installation_are_kept() {
    for release in RELEASES {
        let bed = Testbed::start(&[CPU_AGENT]);
        let identity = fixture(release, "configmap-gpujob-framework.json");
        create(&bed, &identity);
        let _controller = bed.controller(&[]);
        bed.submit("job", "workspace: {size: 10Mi}, steps: [{name: a, script: 'true'}]");
        let status = bed.ends("job", "Succeeded");
        assert_eq!(status["steps"][0]["tasks"][0]["frameworkId"], identity["data"]["frameworkId"]);
        assert_says(&status["workspace"]["volumeId"], &[identity["data"]["installation"].as_str().unwrap()]);
    }
}

#[test]
fn a_released_store_still_gives_its_upload_and_its_archived_output() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let store = bed.folder_store();
    let mut copy = Command::new("cp");
    testbed::run(copy.arg("-r").arg(folder("188dff8") + "/store").arg(&bed.dir.path), "").unwrap();
    let (_controller, _server) = (bed.controller(&[&store]), bed.server(&[&store]));

    assert_eq!(command(&bed, "logs deleted").exits(0).text(), "archived\n");
    assert_says(command(&bed, "logs deleted --both").exits(0).text(), &["archived\n", "warned\n"]);
    assert_says(command(&bed, "logs deleted --stderr").exits(0).text(), &["warned\n"]);
    assert_says(command(&bed, "logs deleted --timestamps").exits(0).stderr, &["has no timestamps"]);
    assert_eq!(command(&bed, "logs mended second").exits(0).text(), "faulty code\n");

    let upload = &fixture("188dff8", "gpujob-mended.json")["spec"]["upload"];
    for (name, workspace) in [("sandbox", ""), ("volume", "workspace: {size: 10Mi},")] {
        bed.submit(name, &format!("upload: {upload}, {workspace} steps: [{{name: a, script: 'cat checkpoint'}}]"));
        bed.ends(name, "Succeeded");
        assert_eq!(command(&bed, &format!("logs {name} a")).exits(0).text(), "10\n");
    }
}
