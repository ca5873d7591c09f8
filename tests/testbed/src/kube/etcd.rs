//! The etcd behind an API server, whose keys the pool reads and deletes through etcd's JSON gateway.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Daemon, Workdir, free_port, tool};

/// etcd's default for `--max-txn-ops`.
const MOST_DELETIONS_IN_A_TRANSACTION: usize = 128;

/// Each key, with the revision at which the key was last written.
pub(super) type Revisions = BTreeMap<String, String>;

pub(super) struct Etcd {
    pub url: String,
    client: ureq::Agent,
    _daemon: Daemon,
}

impl Etcd {
    pub fn start(dir: &Workdir, folder: &Path) -> Self {
        let url = format!("http://127.0.0.1:{}", free_port());
        let mut command = Command::new(tool("etcd"));
        command.current_dir(folder).arg("--data-dir=etcd");
        command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
        command.arg(format!("--listen-peer-urls=http://127.0.0.1:{}", free_port()));
        // A test's objects need not survive a power cut.
        command.arg("--unsafe-no-fsync");
        let client = ureq::Agent::config_builder().proxy(None).build().new_agent();
        Self { url, client, _daemon: dir.daemon("etcd", command) }
    }

    fn call(&self, method: &str, request: &Value) -> Value {
        let response = self.client.post(format!("{}/v3/kv/{method}", self.url)).send(request.to_string());
        serde_json::from_reader(std::io::BufReader::new(response.unwrap().into_body().into_reader())).unwrap()
    }

    /// The keys of all Kubernetes objects.
    pub fn revisions(&self) -> Revisions {
        // In etcd, a prefix is the range up to the prefix with its last byte raised by one.
        let (first, end) = (BASE64_STANDARD.encode("/registry/"), BASE64_STANDARD.encode("/registry0"));
        let found = self.call("range", &json!({"key": first, "range_end": end, "keys_only": true}));
        let entry = |entry: &Value| {
            let key = BASE64_STANDARD.decode(entry["key"].as_str().unwrap()).unwrap();
            (String::from_utf8(key).unwrap(), entry["mod_revision"].as_str().unwrap().to_owned())
        };
        found["kvs"].as_array().unwrap().iter().map(entry).collect()
    }

    pub fn delete(&self, keys: &[&String]) {
        for keys in keys.chunks(MOST_DELETIONS_IN_A_TRANSACTION) {
            let deletion = |key: &&String| json!({"request_delete_range": {"key": BASE64_STANDARD.encode(key)}});
            self.call("txn", &json!({"success": keys.iter().map(deletion).collect::<Vec<_>>()}));
        }
    }
}
