//! What commit 02203ac stored still fits today's CRDs, and still says who the installation is.

use serde_json::Value;

use crate::harness::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/02203ac");

fn fixtures() -> Vec<Value> {
    let texts = std::fs::read_dir(FOLDER).unwrap().map(|entry| std::fs::read_to_string(entry.unwrap().path()).unwrap());
    texts.map(|text| serde_json::from_str(&text).unwrap()).collect()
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
    for fixture in fixtures().iter().filter(|fixture| fixture["kind"] != "ConfigMap") {
        create(&bed, fixture);
        let (kind, name) = (fixture["kind"].as_str().unwrap(), fixture["metadata"]["name"].as_str().unwrap());
        let patch = json!([{"op": "add", "path": "/status", "value": fixture["status"]}]).to_string();
        let arguments = ["patch", kind, name, "--subresource=status", "--type=json", "-p", &patch, "-o", "json"];
        let stored: Value = serde_json::from_str(&bed.kube.try_kubectl(&arguments, "").unwrap()).unwrap();
        assert_eq!((&stored["spec"], &stored["status"]), (&fixture["spec"], &fixture["status"]), "{name}");
    }
}

#[test]
fn a_released_framework_id_and_installation_are_kept() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let identity = fixtures().into_iter().find(|fixture| fixture["kind"] == "ConfigMap").unwrap();
    create(&bed, &identity);
    let _controller = bed.controller(&[]);
    bed.submit("job", "workspace: {size: 10Mi}, steps: [{name: a, script: 'true'}]");
    let status = bed.ends("job", "Succeeded");
    assert_eq!(status["steps"][0]["tasks"][0]["frameworkId"], identity["data"]["frameworkId"]);
    assert_says(&status["workspace"]["volumeId"], &[identity["data"]["installation"].as_str().unwrap()]);
}
