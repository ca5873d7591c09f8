//! One kube-apiserver and its etcd.

use std::fs::{self, Permissions};
use std::io::BufReader;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use ureq::Body;
use ureq::http::Response;
use ureq::tls::{TlsConfig, TlsProvider};

use super::etcd::Etcd;
use crate::{Daemon, Workdir, eventually, free_port, run, tool};

/// A client for the test's own servers on loopback, which checks no certificate.
pub(crate) fn loopback_client() -> ureq::Agent {
    let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).disable_verification(true).build();
    let config = ureq::Agent::config_builder().tls_config(tls).proxy(None).http_status_as_error(false);
    config.timeout_global(Some(Duration::from_secs(60))).build().new_agent()
}

pub(super) struct ApiServer {
    pub version: String,
    pub port: u16,
    /// The administrator's bearer token.
    pub token: String,
    /// Holds the API server's keys and certificates.
    pub folder: PathBuf,
    pub daemon: Daemon,
    pub etcd: Etcd,
    client: ureq::Agent,
    /// Last, so that the folder is removed after the daemons have ended.
    _dir: Workdir,
}

impl ApiServer {
    /// Returns once the API server is ready.
    pub fn start(version: &str, flags: &[&str]) -> Self {
        let dir = Workdir::default();
        let folder = dir.path.join("kube");
        fs::create_dir(&folder).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
        let openssl = |arguments: &str| {
            run(Command::new(tool("openssl")).args(arguments.split(' ')).current_dir(&folder), "").unwrap()
        };
        openssl("ecparam -name prime256v1 -genkey -noout -out accounts.key");
        let new_certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30";
        openssl(&format!("{new_certificate} -subj /CN=proxy-authority -keyout proxy-ca.key -out proxy-ca.crt"));
        openssl(&format!(
            "{new_certificate} -subj /CN=aggregator -CA proxy-ca.crt -CAkey proxy-ca.key -keyout proxy.key -out proxy.crt"
        ));
        // kube-apiserver would make itself an RSA key, which is slow to make and slow in every handshake.
        openssl(&format!(
            "{new_certificate} -subj /CN=apiserver -addext subjectAltName=IP:127.0.0.1,DNS:localhost \
             -keyout apiserver.key -out apiserver.crt"
        ));
        let token = openssl("rand -hex 16").trim().to_owned();
        dir.write("kube/tokens.csv", format!("{token},admin,1,system:masters\n"));

        let etcd = Etcd::start(&dir, &folder);
        let port = free_port();
        let mut command = Command::new(tool(&format!("kube-apiserver-{version}")));
        command.current_dir(&folder).args([format!("--etcd-servers={}", etcd.url), format!("--secure-port={port}")]);
        command.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=apiserver.crt",
            "--tls-private-key-file=apiserver.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=testbed",
            "--requestheader-client-ca-file=proxy-ca.crt",
            "--requestheader-allowed-names=aggregator",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            "--proxy-client-cert-file=proxy.crt",
            "--proxy-client-key-file=proxy.key",
        ]);
        // Go collects garbage less often with this, which trades memory for CPU time.
        command.args(flags).env("GOGC", "400");
        let daemon = dir.daemon("apiserver", command);
        let server =
            Self { version: version.into(), port, token, folder, daemon, etcd, client: loopback_client(), _dir: dir };
        server.await_ready();
        server
    }

    /// Waits until the API server has created the objects that every cluster starts with.
    pub fn await_ready(&self) {
        eventually("the API server", || {
            let status = self.get("/readyz")?.status();
            if !status.is_success() {
                return Err(status.to_string());
            }
            self.read("/api/v1/namespaces/default/services/kubernetes")?;
            self.read("/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication")
        });
    }

    fn url(&self, path: &str) -> String {
        format!("https://127.0.0.1:{}{path}", self.port)
    }

    fn get(&self, path: &str) -> Result<Response<Body>, String> {
        let request = self.client.get(self.url(path));
        request.header("Authorization", format!("Bearer {}", self.token)).call().map_err(|error| error.to_string())
    }

    pub fn read(&self, path: &str) -> Result<Value, String> {
        let mut response = self.get(path)?;
        let body: Value = serde_json::from_reader(BufReader::new(response.body_mut().as_reader()))
            .map_err(|error| error.to_string())?;
        if response.status().is_success() { Ok(body) } else { Err(body.to_string()) }
    }

    pub fn patch(&self, path: &str, content_type: &str, patch: &str) -> Result<(), String> {
        let request = self.client.patch(self.url(path)).content_type(content_type);
        let response = request.header("Authorization", format!("Bearer {}", self.token)).send(patch);
        let mut response = response.map_err(|error| error.to_string())?;
        // The answer is not parsed, since a test may send a spec that is nested too deeply for serde_json.
        let answer = response.body_mut().read_to_string().map_err(|error| error.to_string())?;
        if response.status().is_success() { Ok(()) } else { Err(answer) }
    }
}
