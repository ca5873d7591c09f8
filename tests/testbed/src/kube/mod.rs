//! A test's API server, and the ways in which the test reads and writes objects.

mod api_server;
mod etcd;
mod pool;

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use self::api_server::ApiServer;
pub(crate) use self::api_server::loopback_client;
use self::pool::CleanState;
use crate::process::{FOLDER_VARIABLE, NO_PUBLIC_AUTHORITIES};
use crate::{Daemon, Testbed, Workdir, eventually, run, tool};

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

pub struct Kube {
    pub port: u16,
    pub kubeconfig: String,
    /// The test's own folder, with copies of the keys with which the API server shows itself to aggregated servers.
    pub folder: PathBuf,
    /// `None` only while this value is being dropped.
    server: Option<ApiServer>,
    /// Set if the API server is to go back to the pool.
    clean_state: Option<CleanState>,
}

impl Kube {
    /// An API server with our CRDs, which other tests use before and after this one.
    pub fn lease(dir: &Workdir) -> Self {
        if pool::is_reachable()
            && let Some((server, clean_state)) = VERSION.with_borrow(|version| pool::take(version))
        {
            return Self::new(dir, server, Some(clean_state));
        }
        let mut kube = Self::start(dir, &[]);
        kube.install_crd(Testbed::crd());
        if pool::is_reachable() {
            eventually("the CRDs' API group", || {
                kube.read("/apis/apiregistration.k8s.io/v1/apiservices/v1.gpujob.dev")
            });
            kube.clean_state = Some(CleanState::of(kube.server()));
        }
        kube
    }

    /// A new API server without our CRDs, which no other test will use. `flags` are added to kube-apiserver's.
    pub fn start(dir: &Workdir, flags: &[&str]) -> Self {
        Self::new(dir, VERSION.with_borrow(|version| ApiServer::start(version, flags)), None)
    }

    fn new(dir: &Workdir, server: ApiServer, clean_state: Option<CleanState>) -> Self {
        let folder = dir.path.join("kube");
        fs::create_dir(&folder).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
        for name in ["proxy-ca.crt", "proxy-ca.key", "proxy.crt", "proxy.key"] {
            fs::copy(server.folder.join(name), folder.join(name)).unwrap();
        }
        let mut kube = Self { port: server.port, kubeconfig: String::new(), folder, server: Some(server), clean_state };
        kube.kubeconfig = kube.kubeconfig_for(kube.port, None);
        kube
    }

    fn server(&self) -> &ApiServer {
        self.server.as_ref().unwrap()
    }

    /// The API server's process, for a test that kills or restarts it. The API server then serves no other test.
    pub fn apiserver(&mut self) -> &mut Daemon {
        self.clean_state = None;
        &mut self.server.as_mut().unwrap().daemon
    }

    /// A kubeconfig that goes through another port, such as a proxy's, or uses another token than the administrator's.
    pub fn kubeconfig_for(&self, port: u16, token: Option<&str>) -> String {
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.authority()});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "testbed",
            "clusters": [{"name": "testbed", "cluster": cluster}],
            "users": [{"name": "user", "user": {"token": token.unwrap_or(&self.server().token)}}],
            "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "user", "namespace": "default"}}],
        });
        let account = token.map_or("admin".into(), |_| format!("account-{:08x}", fastrand::u32(..)));
        let path = self.folder.join(format!("{}-{port}.kubeconfig", account));
        fs::write(&path, config.to_string()).unwrap();
        path.display().to_string()
    }

    /// The authority that signs the API server's certificate.
    pub fn authority(&self) -> PathBuf {
        self.server().folder.join("apiserver.crt")
    }

    pub fn await_ready(&self) {
        self.server().await_ready();
    }

    pub fn install_crd(&self, crd: &str) {
        self.try_kubectl(&["apply", "--server-side", "--force-conflicts", "--warnings-as-errors", "-f", "-"], crd)
            .unwrap();
        let kinds = if crd.contains("GpuService") { "gj,gpuquota,gcj,gs" } else { "gj,gpuquota,gcj" };
        eventually("the CRD to be served", || self.try_kubectl(&["get", kinds], ""));
    }

    /// For a program that talks to this API server, and is to end with it at the latest. The program keeps its state
    /// out of the real home folder.
    pub fn client_variables(&self) -> [(&str, &OsStr); 4] {
        let folder = self.folder.as_ref();
        [
            ("KUBECONFIG", self.kubeconfig.as_ref()),
            (FOLDER_VARIABLE, folder),
            ("XDG_STATE_HOME", folder),
            (NO_PUBLIC_AUTHORITIES.0, NO_PUBLIC_AUTHORITIES.1.as_ref()),
        ]
    }

    pub fn try_kubectl(&self, arguments: &[&str], input: &str) -> Result<String, String> {
        let mut kubectl = Command::new(tool("kubectl"));
        kubectl.envs(self.client_variables()).env("KUBECACHEDIR", self.folder.join("cache"));
        // kubectl ends within moments, so collecting its garbage would only cost CPU time.
        run(kubectl.env("GOGC", "off").env("GOMEMLIMIT", "1GiB").args(arguments), input)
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
        self.read(&job_path(name))
    }

    /// Sends the request that [`Self::apply`] would send for one job, without the cost of starting kubectl.
    #[track_caller]
    pub fn apply_job(&self, name: &str, manifest: &str) {
        let path = format!("{}?fieldManager=kubectl&fieldValidation=Strict&force=true", job_path(name));
        self.server().patch(&path, "application/apply-patch+yaml", manifest).unwrap();
    }

    /// Sends the request that `kubectl patch --type=merge` would send.
    #[track_caller]
    pub fn patch_job(&self, name: &str, patch: &Value) {
        let path = format!("{}?fieldManager=kubectl-patch", job_path(name));
        self.server().patch(&path, "application/merge-patch+json", &patch.to_string()).unwrap();
    }

    pub fn jobs(&self) -> Result<Vec<Value>, String> {
        Ok(self.read("/apis/gpujob.dev/v1/gpujobs")?["items"].as_array().cloned().unwrap_or_default())
    }

    /// Waits call this in a loop, and each start of kubectl would take a tenth of a second of CPU time.
    pub fn read(&self, path: &str) -> Result<Value, String> {
        self.server().read(path)
    }

    /// Begins a request whose body never arrives, and returns once the API server has ended it for taking too long.
    pub fn await_request_timeout(&self) {
        let mut curl = Command::new("curl");
        curl.args(["-sk", "--noproxy", "*", "--http1.1", "--max-time", "120", "-X", "POST"]);
        curl.args(["-H", &format!("Authorization: Bearer {}", self.server().token)]);
        curl.args(["-H", "Content-Type: application/json", "-H", "Content-Length: 9", "-H", "Connection: close"]);
        curl.arg(format!("https://127.0.0.1:{}/api/v1/namespaces/default/configmaps", self.port));
        let answer: Value = serde_json::from_str(&run(&mut curl, "").unwrap()).unwrap();
        assert_eq!(answer["reason"], "Timeout", "{answer}");
    }
}

fn job_path(name: &str) -> String {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    format!("/apis/gpujob.dev/v1/namespaces/{namespace}/gpujobs/{name}")
}

impl Drop for Kube {
    fn drop(&mut self) {
        // A failed test keeps its API server's logs, so that server is not used again.
        if let (Some(server), Some(clean_state)) = (self.server.take(), self.clean_state.take())
            && !std::thread::panicking()
        {
            pool::give_back(server, clean_state);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_test_finds_nothing_of_the_last_and_never_gets_an_api_server_that_was_changed() {
        let lease = || {
            let dir = Workdir::default();
            (Kube::lease(&dir), dir)
        };
        let (first, _dir) = lease();
        let port = first.port;
        first.kubectl("create namespace team");
        first.apply(
            "---\n{apiVersion: gpujob.dev/v1, kind: GpuJob, metadata: {name: job, finalizers: [gpujob.dev/kept]},
             spec: {steps: [{name: a, script: x}]}}",
        );
        drop(first);

        let (second, _dir) = lease();
        assert_eq!(second.port, port);
        assert_eq!(second.jobs().unwrap().len(), 0);
        assert!(second.read("/api/v1/namespaces/team").unwrap_err().contains("NotFound"));
        second.kubectl("label namespace default changed=yes");
        drop(second);

        assert_ne!(lease().0.port, port);
    }
}
