//! `gpujob server`, registered with the API server as an aggregated API.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::json;

use crate::kube::loopback_client;
use crate::process::NO_PUBLIC_AUTHORITIES;
use crate::{Daemon, Kube, Testbed, Workdir, built, eventually, free_port, run, tool};

pub const SERVER_API: &str = "/apis/subresources.gpujob.dev/v1";

pub struct Server {
    pub daemon: Daemon,
    pub port: u16,
}

/// A certificate and its key, for the Service of this name in the default namespace.
pub fn service_certificate(dir: &Workdir, service: &str) -> [String; 2] {
    let [certificate, key] = ["crt", "key"].map(|kind| dir.path.join(format!("{service}.{kind}")));
    if !certificate.exists() {
        let request = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30 -subj /CN={service} \
             -addext subjectAltName=DNS:{service}.default.svc,IP:127.0.0.1 -keyout {service}.key -out {service}.crt"
        );
        run(Command::new(tool("openssl")).args(request.split(' ')).current_dir(&dir.path), "").unwrap();
    }
    [certificate, key].map(|path| path.display().to_string())
}

impl Kube {
    /// There is no kubelet, so the Service leads to this machine by name.
    pub fn register_api(&self, dir: &Workdir, group: &str, service: &str, port: u16) {
        use base64::Engine;
        let [certificate, _] = service_certificate(dir, service);
        let authority = base64::prelude::BASE64_STANDARD.encode(std::fs::read(certificate).unwrap());
        let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
            {
                "apiVersion": "v1", "kind": "Service", "metadata": {"name": service},
                "spec": {"type": "ExternalName", "externalName": "localhost"},
            },
            {
                "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": format!("v1.{group}")},
                "spec": {
                    "group": group, "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100,
                    "service": {"namespace": "default", "name": service, "port": port}, "caBundle": authority,
                },
            },
        ]});
        self.apply(&objects.to_string());
        eventually(group, || self.read(&format!("/apis/{group}/v1")));
    }
}

impl Server {
    /// It is not registered, so it gets no requests yet.
    pub fn start(bed: &Testbed, flags: &[&str]) -> Self {
        let port = free_port();
        let [certificate, key] = service_certificate(&bed.dir, "gpujob-server");
        let mut command = Command::new(built("gpujob"));
        command.args(["server", "--mesos-master", &bed.master.address(), "--address", &format!("127.0.0.1:{port}")]);
        command.args(["--tls-cert-file", &certificate, "--tls-key-file", &key]).args(flags);
        command.env("KUBECONFIG", &bed.kube.kubeconfig).envs(crate::s3::KEYS).envs([NO_PUBLIC_AUTHORITIES]);
        let server = Self { daemon: bed.dir.daemon(&format!("server-{port}"), command), port };
        eventually("the server to be ready", || {
            match loopback_client().get(format!("https://127.0.0.1:{port}/readyz")).call() {
                Ok(response) if response.status().is_success() => Ok(()),
                _ => Err(server.daemon.log()),
            }
        });
        server
    }
}

impl Testbed {
    pub fn server(&self, flags: &[&str]) -> Server {
        let server = Server::start(self, flags);
        self.register_server(server.port);
        server
    }

    pub fn register_server(&self, port: u16) {
        self.kube.register_api(&self.dir, "subresources.gpujob.dev", "gpujob-server", port);
    }

    /// The flag for a store in the folder `store`.
    pub fn folder_store(&self) -> String {
        format!("--store=file://{}", self.dir.open_folder("store"))
    }

    /// The flag for the agents' cache of Python environments, in the folder `python-cache`.
    pub fn python_cache(&self) -> String {
        let folder = self.dir.open_folder("python-cache");
        fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
        format!("--python-cache={folder}")
    }
}
