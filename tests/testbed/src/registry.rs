//! A real image registry on loopback: Debian's `docker-registry`.

mod side_hosts;

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::{Daemon, Workdir, eventually, free_port, has, image, run};
pub use side_hosts::{SideHost, reply};

pub const USERNAME: &str = "robot";
pub const PASSWORD: &str = "hunter2";
/// The two as an htpasswd line, with bcrypt.
const ACCOUNT: &str = "robot:$2b$04$D2c6ypHMNGkgTi73EFuI6ubSuN1mDeBpUQHaniCRRhcDP7WtwpsF.";
/// This machine's architecture, as images name it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Docker,
    Oci,
    OciWithZstd,
}

/// BusyBox, in one layer.
pub struct Image<'a> {
    pub format: Format,
    pub architecture: &'a str,
    /// The image's `Env`, `Entrypoint` and so on.
    pub config: Value,
    /// Shell commands that are run in the image's root folder, to add or change files.
    pub changes: &'a str,
}

impl Default for Image<'_> {
    fn default() -> Self {
        Self { format: Format::Oci, architecture: ARCHITECTURE, config: json!({"Env": ["PATH=/bin"]}), changes: "" }
    }
}

pub struct Pushed {
    pub digest: String,
    pub layer_digest: String,
    /// The digest of the layer without its compression.
    pub diff_id: String,
    index_entry: Value,
}

pub struct Registry {
    pub port: u16,
    pub daemon: Daemon,
    url: String,
    storage: String,
}

impl Registry {
    pub fn is_installed() -> bool {
        let runs = |program| Command::new(program).arg("--version").output().is_ok();
        has(runs("docker-registry") && runs("curl") && runs("zstd"), "Debian's docker-registry, curl and zstd")
    }

    /// `tls` is a certificate and its key.
    pub fn start(dir: &Workdir, needs_login: bool, tls: Option<&[String; 2]>) -> Self {
        let storage = dir.open_folder(&format!("registry-{:x}", fastrand::u32(..)));
        Self::launch(dir, storage, if needs_login { login_settings(dir) } else { json!({}) }, tls)
    }

    /// Another registry with the same images, which needs the login.
    pub fn twin_with_login(&self, dir: &Workdir) -> Self {
        Self::launch(dir, self.storage.clone(), login_settings(dir), None)
    }

    /// Another registry with the same images. It needs a token for `repository`, which the side host gives for the login.
    pub fn twin_with_tokens(&self, dir: &Workdir, repository: &str) -> (Self, SideHost) {
        let (host, settings) = SideHost::for_tokens(dir, repository);
        (Self::launch(dir, self.storage.clone(), json!({"auth": {"token": settings}}), None), host)
    }

    /// Another registry with the same images. It needs the login, and redirects to the side host for every blob.
    pub fn twin_with_redirects(&self, dir: &Workdir) -> (Self, SideHost) {
        let host = SideHost::for_files(self.storage.clone());
        let mut settings = login_settings(dir);
        let options = json!({"baseurl": format!("http://{}", host.address)});
        settings["middleware"] = json!({"storage": [{"name": "redirect", "options": options}]});
        (Self::launch(dir, self.storage.clone(), settings, None), host)
    }

    fn launch(dir: &Workdir, storage: String, mut config: Value, tls: Option<&[String; 2]>) -> Self {
        let port = free_port();
        config["version"] = json!(0.1);
        config["storage"] = json!({"filesystem": {"rootdirectory": storage}});
        config["http"] = json!({"addr": format!("127.0.0.1:{port}"), "relativeurls": true});
        if let Some([certificate, key]) = tls {
            config["http"]["tls"] = json!({"certificate": certificate, "key": key});
        }
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(dir.write(&format!("registry-{port}.yml"), config.to_string()));
        let daemon = dir.daemon(&format!("registry-{port}"), command);
        eventually("the registry to listen", || TcpStream::connect(("127.0.0.1", port)));
        let scheme = if tls.is_some() { "https" } else { "http" };
        Self { port, daemon, url: format!("{scheme}://127.0.0.1:{port}"), storage }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Where the registry keeps a blob. It serves that file unchecked.
    pub fn blob_file(&self, digest: &str) -> PathBuf {
        let hex = digest.trim_start_matches("sha256:");
        format!("{}/docker/registry/v2/blobs/sha256/{hex:.2}/{hex}/data", self.storage).into()
    }

    /// Pushes BusyBox as `repository:tag`, with `version` in the file `/version`.
    pub fn push(&self, dir: &Workdir, repository: &str, tag: &str, version: &str, format: Format) -> Pushed {
        let changes = &format!("echo {version} >version");
        self.push_image(dir, repository, tag, &Image { format, changes, ..Image::default() })
    }

    pub fn push_image(&self, dir: &Workdir, repository: &str, tag: &str, image: &Image) -> Pushed {
        let [manifest_type, config_type] = match image.format {
            Format::Docker => [
                "application/vnd.docker.distribution.manifest.v2+json",
                "application/vnd.docker.container.image.v1+json",
            ],
            Format::Oci | Format::OciWithZstd => {
                ["application/vnd.oci.image.manifest.v1+json", "application/vnd.oci.image.config.v1+json"]
            }
        };
        let [compressor, extension, layer_type] = match image.format {
            Format::Docker => ["gzip", "tar.gz", "application/vnd.docker.image.rootfs.diff.tar.gzip"],
            Format::Oci => ["gzip", "tar.gz", "application/vnd.oci.image.layer.v1.tar+gzip"],
            Format::OciWithZstd => ["zstd", "tar.zst", "application/vnd.oci.image.layer.v1.tar+zstd"],
        };
        let archive = image::layer(dir, image.changes);
        let diff_id = digest(&archive);
        let config = json!({
            "architecture": image.architecture, "os": "linux", "config": image.config,
            "rootfs": {"type": "layers", "diff_ids": [diff_id]},
        });
        run(Command::new(compressor).arg("-1").arg(&archive), "").unwrap();
        let config_file = archive.with_file_name("config");
        std::fs::write(&config_file, config.to_string()).unwrap();
        let layer = self.push_blob(repository, &archive.with_extension(extension), layer_type);
        let manifest = json!({
            "schemaVersion": 2, "mediaType": manifest_type,
            "config": self.push_blob(repository, &config_file, config_type), "layers": [layer],
        });
        let mut index_entry = self.push_manifest(dir, repository, tag, &manifest);
        index_entry["platform"] = json!({"os": "linux", "architecture": image.architecture});
        let digest_in = |entry: &Value| entry["digest"].as_str().unwrap().to_owned();
        Pushed { digest: digest_in(&index_entry), layer_digest: digest_in(&layer), diff_id, index_entry }
    }

    /// Pushes an OCI index of images that are in `repository`, and returns its digest.
    pub fn push_index(&self, dir: &Workdir, repository: &str, tag: &str, images: &[Pushed]) -> String {
        let entries: Vec<_> = images.iter().map(|image| &image.index_entry).collect();
        let index =
            json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": entries});
        self.push_manifest(dir, repository, tag, &index)["digest"].as_str().unwrap().into()
    }

    /// Returns its entry for an index.
    fn push_manifest(&self, dir: &Workdir, repository: &str, tag: &str, manifest: &Value) -> Value {
        let file = PathBuf::from(dir.write(&format!("manifest-{:x}", fastrand::u64(..)), manifest.to_string()));
        let media_type = manifest["mediaType"].as_str().unwrap();
        self.put(&format!("/v2/{repository}/manifests/{tag}"), &file, media_type);
        json!({"mediaType": media_type, "size": file.metadata().unwrap().len(), "digest": digest(&file)})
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

fn login_settings(dir: &Workdir) -> Value {
    let accounts = dir.write(&format!("htpasswd-{:x}", fastrand::u32(..)), ACCOUNT);
    json!({"auth": {"htpasswd": {"realm": "testbed", "path": accounts}}})
}
