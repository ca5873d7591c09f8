//! A real S3 server, SeaweedFS, with one bucket. It checks every signature.

use std::process::Command;

use serde_json::json;

use crate::{Daemon, Workdir, eventually, free_port, run, tool};

/// Every controller and server of a test has these, so none ever asks a cloud's metadata service.
pub const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "testbed"), ("AWS_SECRET_ACCESS_KEY", "testbed-secret-key")];

pub struct S3 {
    pub port: u16,
    pub daemon: Daemon,
}

impl S3 {
    pub fn start(dir: &Workdir) -> Self {
        let [(_, key), (_, secret)] = KEYS;
        let credentials = json!([{"accessKey": key, "secretKey": secret}]);
        let identities = json!({"identities": [{"name": "testbed", "credentials": credentials, "actions": ["Admin"]}]});
        let folder = dir.open_folder("s3");
        let port = free_port();
        let mut command = Command::new(tool("weed"));
        command.current_dir(&folder).args(["server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false"]);
        command.args(["-master.volumeSizeLimitMB=512", "-volume.max=40", "-volume.minFreeSpace=100MiB"]);
        command.args(["-master.raftHashicorp", "-master.electionTimeout=1s", "-filer.localSocket=filer.sock"]);
        command.args(["-s3", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"]).arg(format!("-s3.port={port}"));
        command.arg(format!("-s3.config={}", dir.write("s3.json", identities.to_string())));
        for flag in ["master.port", "volume.port", "filer.port"] {
            command.args([format!("-{flag}={}", free_port()), format!("-{flag}.grpc={}", free_port())]);
        }
        command.arg(format!("-s3.port.grpc={}", free_port()));
        let s3 = Self { port, daemon: dir.daemon("s3", command) };
        eventually("S3 to take an object", || {
            s3.put("bucket").ok();
            s3.put("bucket/probe")
        });
        s3
    }

    fn put(&self, path: &str) -> Result<String, String> {
        let [(_, key), (_, secret)] = KEYS;
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*", "-X", "PUT", "--aws-sigv4", "aws:amz:us-east-1:s3"]);
        curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--user", &format!("{key}:{secret}")]);
        run(curl.arg(format!("http://127.0.0.1:{}/{path}", self.port)), "")
    }

    /// The flags for a store in the bucket. `port` is the server's own, or a proxy's.
    pub fn flags(port: u16) -> [String; 2] {
        ["--store=s3://bucket/site".into(), format!("--store-endpoint=http://127.0.0.1:{port}")]
    }
}
