//! etcd and kube-apiserver, written to through kubectl.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::BufReader;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use ureq::tls::{TlsConfig, TlsProvider};

use crate::process::FOLDER_VARIABLE;
use crate::{Daemon, Workdir, eventually, free_port, run, tool};

const NEWEST: &str = "1.34";
/// The oldest Kubernetes that the chart and the README promise.
pub const OLDEST_KUBERNETES: &str = "1.29";

thread_local! {
    /// Each test has a thread of its own.
    static VERSION: RefCell<String> = RefCell::new(std::env::var("GPUJOB_TESTBED_KUBERNETES").unwrap_or(NEWEST.into()));
}

/// Makes the API servers that this test starts from now on those of the oldest Kubernetes.
pub fn use_oldest_kubernetes() {
    VERSION.set(OLDEST_KUBERNETES.into());
}

/// For a test whose own set-up needs what the oldest Kubernetes lacks.
pub fn use_newest_kubernetes() {
    VERSION.set(NEWEST.into());
}

/// It checks no certificate, since the API server makes its own only after it has started.
pub(crate) fn loopback_client() -> ureq::Agent {
    let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).disable_verification(true).build();
    let config = ureq::Agent::config_builder().tls_config(tls).proxy(None).http_status_as_error(false);
    config.timeout_global(Some(Duration::from_secs(60))).build().new_agent()
}

pub struct Kube {
    pub port: u16,
    pub kubeconfig: String,
    pub apiserver: Daemon,
    /// It has the keys with which the API server shows itself to aggregated servers.
    pub folder: PathBuf,
    token: String,
    client: ureq::Agent,
    _etcd: Daemon,
}

impl Kube {
    /// Returns before it is ready, so that Mesos can start meanwhile.
    pub fn start(dir: &Workdir) -> Self {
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
        let token = openssl("rand -hex 16").trim().to_owned();
        dir.write("kube/tokens.csv", format!("{token},admin,1,system:masters\n"));

        let (port, store) = (free_port(), format!("http://127.0.0.1:{}", free_port()));
        let mut etcd = Command::new(tool("etcd"));
        etcd.current_dir(&folder).args([
            "--data-dir=etcd",
            "--listen-client-urls",
            &store,
            "--advertise-client-urls",
            &store,
        ]);
        etcd.arg(format!("--listen-peer-urls=http://127.0.0.1:{}", free_port()));
        let mut apiserver = Command::new(tool(&format!("kube-apiserver-{}", VERSION.with_borrow(String::clone))));
        apiserver.current_dir(&folder).args([format!("--etcd-servers={store}"), format!("--secure-port={port}")]).args(
            [
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--cert-dir=certs",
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
            ],
        );
        let (_etcd, apiserver) = (dir.daemon("etcd", etcd), dir.daemon("apiserver", apiserver));
        let mut kube =
            Self { port, kubeconfig: String::new(), apiserver, folder, token, client: loopback_client(), _etcd };
        kube.kubeconfig = kube.kubeconfig_for(port, None);
        kube
    }

    /// A kubeconfig that goes through another port, such as a proxy's, or uses another token than the administrator's.
    pub fn kubeconfig_for(&self, port: u16, token: Option<&str>) -> String {
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.authority()});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "testbed",
            "clusters": [{"name": "testbed", "cluster": cluster}],
            "users": [{"name": "user", "user": {"token": token.unwrap_or(&self.token)}}],
            "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "user", "namespace": "default"}}],
        });
        let account = token.map_or("admin".into(), |_| format!("account-{:08x}", fastrand::u32(..)));
        let path = self.folder.join(format!("{}-{port}.kubeconfig", account));
        fs::write(&path, config.to_string()).unwrap();
        path.display().to_string()
    }

    /// The authority that signs the API server's certificate.
    pub fn authority(&self) -> PathBuf {
        self.folder.join("certs/apiserver.crt")
    }

    pub fn await_ready(&self) {
        eventually("the API server", || self.read("/api/v1/namespaces/default"));
    }

    pub fn install_crd(&self, crd: &str) {
        self.try_kubectl(&["apply", "--server-side", "--force-conflicts", "--warnings-as-errors", "-f", "-"], crd)
            .unwrap();
        let kinds = if crd.contains("GpuService") { "gj,gpuquota,gcj,gs" } else { "gj,gpuquota,gcj" };
        eventually("the CRD to be served", || self.try_kubectl(&["get", kinds], ""));
    }

    /// For a program that talks to this API server, and is to end with it at the latest. The program keeps its state
    /// out of the real home folder.
    pub fn client_variables(&self) -> [(&str, &OsStr); 3] {
        let folder = self.folder.as_ref();
        [("KUBECONFIG", self.kubeconfig.as_ref()), (FOLDER_VARIABLE, folder), ("XDG_STATE_HOME", folder)]
    }

    pub fn try_kubectl(&self, arguments: &[&str], input: &str) -> Result<String, String> {
        let mut kubectl = Command::new(tool("kubectl"));
        kubectl.envs(self.client_variables()).env("KUBECACHEDIR", self.folder.join("cache"));
        run(kubectl.args(arguments), input)
    }

    /// Arguments are split at spaces.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(&arguments.split(' ').collect::<Vec<_>>(), "").unwrap()
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.try_kubectl(&["apply", "--server-side", "--force-conflicts", "-f", "-"], manifest).unwrap();
    }

    /// Runs the controllers that finish deleting a namespace, and that fill the roles `view` and `edit`.
    pub fn start_controller_manager(&self, dir: &Workdir) -> Daemon {
        self.start_controllers(dir, "namespace,clusterrole-aggregation")
    }

    /// It deletes the objects whose owners are gone.
    pub fn start_garbage_collector(&self, dir: &Workdir) -> Daemon {
        self.start_controllers(dir, "garbagecollector")
    }

    /// It acts on HorizontalPodAutoscalers.
    pub fn start_autoscaler(&self, dir: &Workdir) -> Daemon {
        self.start_controllers(dir, "horizontalpodautoscaling")
    }

    fn start_controllers(&self, dir: &Workdir, names: &str) -> Daemon {
        let mut command = Command::new(tool("kube-controller-manager"));
        command.args([
            "--kubeconfig",
            &self.kubeconfig,
            &format!("--controllers={names}"),
            "--leader-elect=false",
            "--secure-port=0",
        ]);
        dir.daemon("controller-manager", command)
    }

    /// A job named `NAME` in the default namespace, or `NAMESPACE/NAME`.
    pub fn job(&self, name: &str) -> Result<Value, String> {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        self.read(&format!("/apis/gpujob.dev/v1/namespaces/{namespace}/gpujobs/{name}"))
    }

    pub fn jobs(&self) -> Result<Vec<Value>, String> {
        Ok(self.read("/apis/gpujob.dev/v1/gpujobs")?["items"].as_array().cloned().unwrap_or_default())
    }

    /// Waits call this in a loop, and each start of kubectl would take a tenth of a second of CPU time.
    pub fn read(&self, path: &str) -> Result<Value, String> {
        let request = self.client.get(format!("https://127.0.0.1:{}{path}", self.port));
        let mut response = request
            .header("Authorization", format!("Bearer {}", self.token))
            .call()
            .map_err(|error| error.to_string())?;
        let body: Value = serde_json::from_reader(BufReader::new(response.body_mut().as_reader()))
            .map_err(|error| error.to_string())?;
        if response.status().is_success() { Ok(body) } else { Err(body.to_string()) }
    }
}
