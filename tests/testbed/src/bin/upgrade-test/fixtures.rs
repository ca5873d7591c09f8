//! Saves what a release has stored, for `tests/released`.

use std::fs;
use std::path::Path;
use std::process::Command;

use testbed::run;

use crate::cluster::Cluster;

/// The archives of the other jobs have the same form.
const KEPT_OF_THE_STORE: [&str; 4] = ["uploads", "objects", "logs/default/deleted", "logs/default/mended"];

pub fn save(cluster: &Cluster, folder: &Path) {
    let kube = &cluster.bed.kube;
    fs::create_dir_all(folder).unwrap();
    // An earlier release lacks some of these.
    let mut objects = Vec::new();
    for resource in ["gpujobs", "gpucronjobs", "gpuquotas", "gpuservices"] {
        if let Ok(list) = kube.read(&format!("/apis/gpujob.dev/v1/{resource}")) {
            objects.extend(list["items"].as_array().unwrap().clone());
        }
    }
    for name in ["gpujob-framework", "gpujob-history"] {
        objects.extend(kube.read(&format!("/api/v1/namespaces/default/configmaps/{name}")));
    }
    for object in objects {
        let kind = object["kind"].as_str().unwrap().to_lowercase();
        let name = object["metadata"]["name"].as_str().unwrap();
        fs::write(folder.join(format!("{kind}-{name}.json")), format!("{object:#}\n")).unwrap();
    }

    let root = &cluster.bed.dir.path;
    for path in KEPT_OF_THE_STORE.map(|key| format!("store/{key}")) {
        if root.join(&path).exists() {
            let mut copy = Command::new("cp");
            copy.current_dir(root).args(["-r", "--parents", &path]).arg(folder.canonicalize().unwrap());
            run(&mut copy, "").unwrap();
        }
    }
}
