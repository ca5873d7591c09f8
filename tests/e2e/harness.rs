//! Short ways to say what most tests say.

use std::process::Command;

use serde_json::Value;
pub use serde_json::json;
pub use testbed::proxy::{self, Proxy};
pub use testbed::{Agent, Controller, Master, Server, Testbed, Workdir, eventually, until};

pub const CPU_AGENT: &str = "cpus:16;mem:65536;disk:10000";
pub const GPU_AGENT: &str = "cpus:16;mem:65536;disk:10000;gpus:4";

pub trait Jobs {
    /// `spec` is YAML, in which `MARK` is a command that notes the job, step and attempt in the ledger, `HOLD` is one
    /// that waits for `release`, and `@DIR` is a folder that any user can write to.
    fn manifest(&self, name: &str, spec: &str) -> String;
    fn submit(&self, name: &str, spec: &str);
    fn patch(&self, name: &str, spec: Value);
    fn status(&self, name: &str) -> Value;
    fn await_status(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Value;
    /// Waits for the job to end under its present spec, and insists on the phase.
    fn ends(&self, name: &str, phase: &str) -> Value;
    /// Waits for any step to show this reason, and returns that step.
    fn shows(&self, name: &str, reason: &str) -> Value;
    fn vanishes(&self, name: &str);
    /// `STEP:ATTEMPT` for each `MARK` of the job, in order.
    fn marks(&self, name: &str) -> Vec<String>;
    fn await_marks(&self, name: &str, count: usize);
    fn release(&self, name: &str);
    fn file(&self, name: &str) -> String;
}

fn split(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("default", name))
}

impl Jobs for Testbed {
    fn manifest(&self, name: &str, spec: &str) -> String {
        let (namespace, name) = split(name);
        let spec = spec
            .replace("MARK", "echo $GPUJOB_STEP:$GPUJOB_ATTEMPT >>@DIR/$GPUJOB_NAME.marks")
            .replace("HOLD", "until test -e @DIR/$GPUJOB_NAME.released; do sleep 0.25; done")
            .replace("@DIR", &self.dir.open_folder("files"));
        let head =
            format!("apiVersion: gpujob.dev/v1\nkind: GpuJob\nmetadata: {{name: {name}, namespace: {namespace}}}");
        format!("---\n{head}\nspec: {{{spec}}}\n")
    }

    #[track_caller]
    fn submit(&self, name: &str, spec: &str) {
        self.kube.apply_job(name, &self.manifest(name, spec));
    }

    #[track_caller]
    fn patch(&self, name: &str, spec: Value) {
        self.kube.patch_job(name, &json!({"spec": spec}));
    }

    fn status(&self, name: &str) -> Value {
        self.kube.job(name).unwrap()["status"].clone()
    }

    #[track_caller]
    fn await_status(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(name, || {
            let job = self.kube.job(name)?;
            let status = &job["status"];
            let current = status["observedGeneration"] == job["metadata"]["generation"];
            if current && holds(status) { Ok(status.clone()) } else { Err(status.to_string()) }
        })
    }

    #[track_caller]
    fn ends(&self, name: &str, phase: &str) -> Value {
        let status = self.await_status(name, |status| status["completionTime"].is_string());
        assert_eq!(status["phase"], phase, "{name}: {status:#}");
        status
    }

    #[track_caller]
    fn shows(&self, name: &str, reason: &str) -> Value {
        let find = |status: &Value| status["steps"].as_array()?.iter().find(|step| step["reason"] == reason).cloned();
        let status = self.await_status(name, |status| find(status).is_some() || status["completionTime"].is_string());
        find(&status).unwrap_or_else(|| panic!("{name} ended without showing {reason}: {status:#}"))
    }

    #[track_caller]
    fn vanishes(&self, name: &str) {
        eventually(name, || match self.kube.job(name) {
            Err(error) if error.contains("NotFound") => Ok(()),
            other => Err(other.map(|job| job.to_string())),
        });
    }

    fn marks(&self, name: &str) -> Vec<String> {
        self.file(&format!("{}.marks", split(name).1)).lines().map(Into::into).collect()
    }

    #[track_caller]
    fn await_marks(&self, name: &str, count: usize) {
        eventually(name, || {
            (self.marks(name).len() >= count)
                .then_some(())
                .ok_or_else(|| self.kube.job(name).map(|job| job.to_string()))
        });
    }

    fn release(&self, name: &str) {
        self.dir.write(&format!("files/{}.released", split(name).1), "");
    }

    fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.dir.path.join("files").join(name)).unwrap_or_default()
    }
}

#[track_caller]
pub fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in: {text}"));
}

pub fn column(status: &Value, field: &str) -> Value {
    status["steps"].as_array().unwrap().iter().map(|step| step[field].clone()).collect()
}

pub fn assert_nothing_left(master: &Master) {
    eventually("the master to hold nothing", || {
        let left = [master.tasks(), master.holdings(), master.resources("allocated_resources")].concat();
        if left.is_empty() { Ok(()) } else { Err(json!(left).to_string()) }
    });
}

/// A controller that must read each of its jobs and answer offers meanwhile has had its chance to do wrong.
pub fn run_another_job(bed: &Testbed, name: &str) {
    bed.submit(name, "steps: [{name: a, script: 'true'}]");
    bed.ends(name, "Succeeded");
}

/// Creates the namespace too.
pub fn quota(bed: &Testbed, namespace: &str, spec: &str) {
    bed.kube.apply(&format!(
        "---\n{{apiVersion: v1, kind: Namespace, metadata: {{name: {namespace}}}}}\n---\n\
         {{apiVersion: gpujob.dev/v1, kind: GpuQuota, metadata: {{name: share, namespace: {namespace}}}, spec: {{{spec}}}}}"
    ));
}

pub fn restart(controller: &mut Controller) {
    let before = controller.subscriptions();
    controller.daemon.kill();
    controller.daemon.start();
    until("the controller to subscribe again", || controller.subscriptions() > before);
}

/// A self-signed certificate for 127.0.0.1 and for the host `name`, and its key.
pub fn certificate(dir: &Workdir, name: &str) -> [String; 2] {
    let request = format!(
        "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} -addext subjectAltName=IP:127.0.0.1,DNS:{name} -keyout {name}.key -out {name}.crt"
    );
    testbed::run(Command::new(testbed::tool("openssl")).args(request.split(' ')).current_dir(&dir.path), "").unwrap();
    ["crt", "key"].map(|kind| dir.path.join(format!("{name}.{kind}")).display().to_string())
}

/// What a run of the `gpujob` program left.
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{:.4000}{}", self.text(), self.stderr);
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }
}

pub fn gpujob(bed: &Testbed, arguments: &[&str], input: &str) -> Ran {
    gpujob_as(&bed.kube.kubeconfig, bed, arguments, input)
}

/// Arguments are split at spaces, and relative paths start in the testbed's folder.
pub fn command(bed: &Testbed, line: &str) -> Ran {
    gpujob(bed, &line.split(' ').collect::<Vec<_>>(), "")
}

pub fn gpujob_as(kubeconfig: &str, bed: &Testbed, arguments: &[&str], input: &str) -> Ran {
    let mut command = Command::new("timeout");
    command.arg("240").arg(testbed::built("gpujob")).args(arguments).current_dir(&bed.dir.path);
    let output = testbed::output(command.envs(bed.kube.client_variables()).env("KUBECONFIG", kubeconfig), input);
    Ran { code: output.status.code(), stdout: output.stdout, stderr: String::from_utf8_lossy(&output.stderr).into() }
}

/// A cluster with one agent, a controller and a server, which share a store in a folder.
pub fn with_server(controller_flags: &[&str]) -> (Testbed, Controller, Server) {
    let bed = Testbed::start(&[GPU_AGENT]);
    let store = bed.folder_store();
    let controller = bed.controller(&[&[store.as_str()], controller_flags].concat());
    let server = bed.server(&[&store]);
    (bed, controller, server)
}

/// An agent's resources with ports that no other test uses, for tasks that really listen.
pub fn with_free_ports(resources: &str, count: usize) -> String {
    let ranges: Vec<String> = (0..count).map(|_| testbed::free_port()).map(|port| format!("{port}-{port}")).collect();
    format!("{resources};ports:[{}]", ranges.join(","))
}

/// The body of an answer with a status of success.
pub fn http_get(address: &str, path: &str) -> Result<String, String> {
    testbed::run(
        Command::new("curl").args(["-sSf", "--noproxy", "*", "-m", "10", &format!("http://{address}{path}")]),
        "",
    )
}

pub fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::fill(&mut bytes);
    bytes
}

/// The paths of the files under a folder of the testbed's, in order.
pub fn files_under(bed: &Testbed, folder: &str) -> Vec<String> {
    let mut find = Command::new("find");
    find.arg(bed.dir.path.join(folder)).args(["!", "-type", "d", "-printf", "%P\\0"]);
    let found = testbed::output(&mut find, "").stdout;
    let mut paths: Vec<String> = String::from_utf8_lossy(&found).split_terminator('\0').map(Into::into).collect();
    paths.sort();
    paths
}

/// Its log has both of its streams.
pub fn gpujob_daemon(bed: &Testbed, name: &str, arguments: &[&str]) -> testbed::Daemon {
    let mut command = Command::new(testbed::built("gpujob"));
    command.args(arguments).envs(bed.kube.client_variables()).current_dir(&bed.dir.path);
    bed.dir.daemon(name, command)
}

/// The testbed runs no namespace controller, so this does its work.
pub fn use_name_again(bed: &Testbed, namespace: &str) {
    bed.kube.kubectl(&format!("-n {namespace} delete gj --all"));
    bed.kube.kubectl(&format!("delete namespace {namespace} --wait=false"));
    let path = format!("/api/v1/namespaces/{namespace}");
    let mut object = bed.kube.read(&path).unwrap();
    object["spec"]["finalizers"] = json!([]);
    bed.kube.try_kubectl(&["replace", "--raw", &format!("{path}/finalize"), "-f", "-"], &object.to_string()).unwrap();
    until("the namespace to go", || bed.kube.read(&path).is_err());
    // The namespace controller waits five seconds before it deletes anything.
    let second = jiff::Timestamp::now().as_second();
    until("five seconds to pass", || jiff::Timestamp::now().as_second() > second + 4);
    bed.kube.kubectl(&format!("create namespace {namespace}"));
}
