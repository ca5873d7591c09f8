//! What an upload sends and the server accepts. The jobs are only created, so these tests need no controller.

use std::fs;
use std::process::Command;

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::harness::*;

/// Sends the file through the documented API, as a client other than `gpujob` would. Returns its digest.
pub fn send_archive(bed: &Testbed, file: &str) -> String {
    let archive = fs::read(file).unwrap();
    let (digest, size) = (format!("sha256:{:x}", Sha256::digest(&archive)), archive.len());
    let uploads = format!("{}/namespaces/default/uploads", testbed::SERVER_API);
    let ask = || -> Value {
        let request = json!({"digest": digest, "size": size}).to_string();
        serde_json::from_str(&bed.kube.try_kubectl(&["create", "--raw", &uploads, "-f", "-"], &request).unwrap())
            .unwrap()
    };
    let parts = Vec::from_iter(archive.chunks(4 << 20));
    for number in ask()["missingParts"].as_array().unwrap() {
        let part = bed.dir.write("part", parts[number.as_u64().unwrap() as usize]);
        let uri = format!("{uploads}/{digest}?part={number}&size={size}");
        bed.kube.try_kubectl(&["replace", "--validate=false", "--raw", &uri, "-f", &part], "").unwrap();
    }
    until("the parts to be joined", || ask()["stored"] == true);
    digest
}

fn is_stored(bed: &Testbed, digest: &Value) -> bool {
    bed.kube.read(&format!("{}/namespaces/default/uploads/{}", testbed::SERVER_API, digest.as_str().unwrap())).is_ok()
}

#[test]
fn an_edit_sends_little_and_an_unchanged_folder_almost_nothing() {
    let bed = Testbed::start(&[]);
    let _server = bed.server(&[&bed.folder_store(), "--max-upload=1Gi"]);
    for number in 0..3000 {
        bed.dir.write(&format!("project/package-{}/module-{number}.py", number % 30), noise(5000));
    }
    bed.dir.write("project/weights", noise(9 << 20));
    let proxy = Proxy::tcp(bed.kube.port);
    let kubeconfig = bed.kube.kubeconfig_for(proxy.port, None);
    let bytes_to_run = |name: &str, note: &str| {
        let before = proxy.passed_bytes();
        let line = format!("--kubeconfig {kubeconfig} run --detach --name {name} --upload project -- true");
        assert_says(command(&bed, &line).exits(0).stderr, &[note]);
        let spec = &bed.kube.job(name).unwrap()["spec"];
        assert!(is_stored(&bed, &spec["upload"]));
        assert_eq!(spec["steps"][0]["saveChanges"]["maxSize"], "1Gi");
        proxy.passed_bytes() - before
    };
    assert!(bytes_to_run("first", "uploaded 3001 files (23.31 MiB)\n") > 23 << 20);
    assert!(bytes_to_run("same", "the store has these 3001 files") < 50_000);
    bed.dir.write("project/package-7/module-7.py", "lr = 1\n");
    assert!(bytes_to_run("edited", "of which the store lacked") < 1_000_000);
}

#[test]
fn a_command_saves_its_changes_only_if_there_is_a_store() {
    for (has_store, max_size) in [(true, json!("5Gi")), (false, Value::Null)] {
        let bed = Testbed::start(&[]);
        let store = bed.folder_store();
        let _server = if has_store { bed.server(&[&store]) } else { bed.server(&[]) };
        assert_eq!(command(&bed, "run --detach --name job -- true").exits(0).stderr, "gpujob/job created\n");
        assert_eq!(bed.kube.job("job").unwrap()["spec"]["steps"][0]["saveChanges"]["maxSize"], max_size);
    }
}

#[test]
fn a_full_quota_refuses_an_upload_of_either_form_and_leaves_room_for_a_smaller_one() {
    let bed = Testbed::start(&[]);
    quota(&bed, "team", "storage: 6Mi");
    let _server = bed.server(&[&bed.folder_store()]);
    bed.dir.write("large/data", noise(13 << 20));
    let refusal = command(&bed, "-n team run --detach --name job --upload large -- true").exits(3).stderr;
    assert_says(&refusal, &["--upload", "spec.storage"]);
    assert!(!refusal.contains("still trying") && bed.kube.job("team/job").is_err(), "{refusal}");

    let request = json!({"digest": format!("sha256:{:064}", 0), "size": 13 << 20}).to_string();
    let uploads = format!("{}/namespaces/team/uploads", testbed::SERVER_API);
    assert_says(
        bed.kube.try_kubectl(&["create", "--raw", &uploads, "-f", "-"], &request).unwrap_err(),
        &["spec.storage"],
    );

    bed.dir.write("small/data", noise(5 << 20));
    command(&bed, "-n team run --detach --upload small -- true").exits(0);
}

#[test]
fn the_folder_of_a_released_archive_is_no_new_code_until_it_changes() {
    let bed = Testbed::start(&[]);
    let released = format!("{}/tests/released/188dff8/store", env!("CARGO_MANIFEST_DIR"));
    let store = bed.folder_store();
    testbed::run(Command::new("cp").arg("-r").arg(released).arg(&bed.dir.path), "").unwrap();
    let _server = bed.server(&[&store]);
    let name = &files_under(&bed, "store/uploads")[0];
    let archive = json!(format!("sha256:{}", name.split('.').nth(1).unwrap()));
    let mut unpack = Command::new("tar");
    unpack.arg("-xf").arg(bed.dir.path.join("store/uploads").join(name)).args(["-C", &bed.dir.open_folder("project")]);
    testbed::run(&mut unpack, "").unwrap();

    let manifests = |upload: &Value| {
        let job = json!({"upload": upload, "steps": [{"name": "a", "script": "true"}]});
        let specs = [
            ("GpuCronJob", json!({"schedule": "@yearly", "jobTemplate": {"spec": job}})),
            ("GpuService", json!({"upload": upload, "template": {"script": "true"}})),
            ("GpuJob", job),
        ];
        let manifest = |(kind, spec): (&str, Value)| {
            let object =
                json!({"apiVersion": "gpujob.dev/v1", "kind": kind, "metadata": {"name": "old"}, "spec": spec});
            format!("---\n{object}\n")
        };
        specs.map(manifest).concat()
    };
    gpujob(&bed, &["run", "-f", "-", "--detach"], &manifests(&archive)).exits(0);
    let run =
        || gpujob(&bed, &["run", "-f", "-", "--detach", "--upload", "project"], &manifests(&Value::Null)).exits(0);
    let generations = || bed.kube.kubectl("get gj,gcj,gs -o jsonpath={.items[*].metadata.generation}");
    assert_says(run().stderr, &["the store has these 2 files"]);
    assert_eq!(generations(), "1 1 1");
    assert!(is_stored(&bed, &archive));

    bed.dir.write("project/checkpoint", "11\n");
    assert_says(run().stderr, &["uploaded 2 files"]);
    assert_eq!(generations(), "2 2 2");
}
