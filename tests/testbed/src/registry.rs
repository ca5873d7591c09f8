//! A real image registry on loopback: Debian's `docker-registry`.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Daemon, Workdir, eventually, free_port, has, image, run};

pub const USERNAME: &str = "robot";
pub const PASSWORD: &str = "hunter2";
/// The two as an htpasswd line, with bcrypt.
const ACCOUNT: &str = "robot:$2b$04$D2c6ypHMNGkgTi73EFuI6ubSuN1mDeBpUQHaniCRRhcDP7WtwpsF.";

#[derive(Clone, Copy)]
pub enum Format {
    Docker,
    Oci,
}

pub struct Registry {
    pub port: u16,
    url: String,
    _daemon: Daemon,
}

impl Registry {
    pub fn is_installed() -> bool {
        let runs = |program| Command::new(program).arg("--version").output().is_ok();
        has(runs("docker-registry") && runs("curl"), "Debian's docker-registry and curl")
    }

    /// `tls` is a certificate and its key.
    pub fn start(dir: &Workdir, needs_login: bool, tls: Option<&[String; 2]>) -> Self {
        let port = free_port();
        let mut config = json!({
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": dir.open_folder(&format!("registry-{port}"))}},
            "http": {"addr": format!("127.0.0.1:{port}"), "relativeurls": true},
        });
        if needs_login {
            config["auth"] = json!({"htpasswd": {"realm": "testbed", "path": dir.write("htpasswd", ACCOUNT)}});
        }
        if let Some([certificate, key]) = tls {
            config["http"]["tls"] = json!({"certificate": certificate, "key": key});
        }
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(dir.write(&format!("registry-{port}.yml"), config.to_string()));
        let _daemon = dir.daemon(&format!("registry-{port}"), command);
        eventually("the registry to listen", || TcpStream::connect(("127.0.0.1", port)));
        let scheme = if tls.is_some() { "https" } else { "http" };
        Self { port, url: format!("{scheme}://127.0.0.1:{port}"), _daemon }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Pushes BusyBox as `repository:tag`, with `version` in the file `/version`.
    pub fn push(&self, dir: &Workdir, repository: &str, tag: &str, version: &str, format: Format) {
        let [manifest_type, config_type, layer_type] = match format {
            Format::Docker => [
                "application/vnd.docker.distribution.manifest.v2+json",
                "application/vnd.docker.container.image.v1+json",
                "application/vnd.docker.image.rootfs.diff.tar.gzip",
            ],
            Format::Oci => [
                "application/vnd.oci.image.manifest.v1+json",
                "application/vnd.oci.image.config.v1+json",
                "application/vnd.oci.image.layer.v1.tar+gzip",
            ],
        };
        let layer = image::layer(dir, &format!("echo {version} >version"));
        let config = json!({
            "architecture": "amd64", "os": "linux", "config": {"Env": ["PATH=/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [digest(&layer)]},
        });
        run(Command::new("gzip").arg("-1").arg(&layer), "").unwrap();
        let (config_file, manifest_file) = (layer.with_file_name("config"), layer.with_file_name("manifest"));
        std::fs::write(&config_file, config.to_string()).unwrap();
        let manifest = json!({
            "schemaVersion": 2, "mediaType": manifest_type,
            "config": self.push_blob(repository, &config_file, config_type),
            "layers": [self.push_blob(repository, &layer.with_extension("tar.gz"), layer_type)],
        });
        std::fs::write(&manifest_file, manifest.to_string()).unwrap();
        self.put(&format!("/v2/{repository}/manifests/{tag}"), &manifest_file, manifest_type);
    }

    /// Returns its entry for a manifest.
    fn push_blob(&self, repository: &str, file: &Path, media_type: &str) -> Value {
        let head = run(self.curl(&format!("/v2/{repository}/blobs/uploads/")).args(["-i", "-X", "POST"]), "").unwrap();
        let location = head.lines().find_map(|line| line.strip_prefix("Location: ")).unwrap();
        let digest = digest(file);
        self.put(&format!("{location}&digest={digest}"), file, "application/octet-stream");
        json!({"mediaType": media_type, "size": file.metadata().unwrap().len(), "digest": digest})
    }

    fn put(&self, path: &str, file: &Path, content_type: &str) {
        run(self.curl(path).args(["-H", &format!("Content-Type: {content_type}"), "-T"]).arg(file), "").unwrap();
    }

    fn curl(&self, path: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--http1.1", "--insecure", "--noproxy", "*", "-u", &format!("{USERNAME}:{PASSWORD}")]);
        curl.arg(format!("{}{path}", self.url));
        curl
    }
}

fn digest(file: &Path) -> String {
    format!("sha256:{:.64}", run(Command::new("sha256sum").arg(file), "").unwrap())
}
