//! A cluster whose controller and server are first a release's, and then today's.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::{Value, json};
use testbed::{Controller, Daemon, Testbed, built, eventually, free_port, output, run, service_certificate, until};

const AGENT: &str = "cpus:32;mem:65536;disk:10000;gpus:4;fpga:2;licence:{a,b}";

pub struct Cluster {
    program: PathBuf,
    has_store: bool,
    /// The controller, and the server if there is a store.
    daemons: Vec<Daemon>,
    /// A folder that all agents share.
    files: String,
    pub bed: Testbed,
}

impl Cluster {
    /// Installs the release's CRDs, and starts none of its daemons yet.
    pub fn start(released_program: PathBuf, has_store: bool) -> Self {
        let mut bed = Testbed::start_with_own_api_server(&[], &[]);
        bed.kube.kubectl("delete crd --all");
        bed.kube.install_crd(&run(Command::new(&released_program).arg("crd"), "").unwrap());
        for _ in 0..2 {
            bed.add_agent_with(AGENT, &[("MESOS_ATTRIBUTES", "gpu_model:a100;cuda:12.4;gpu_isolation:none")]);
        }
        let files = bed.dir.open_folder("files");
        bed.dir.write("files/input", "42");
        Self { program: released_program, has_store, daemons: Vec::new(), files, bed }
    }

    pub fn start_daemons(&mut self, controller_flags: &[&str]) {
        for mut daemon in self.daemons.drain(..) {
            assert!(daemon.terminate().success());
        }
        let bed = &self.bed;
        let store = bed.folder_store();
        let mut flags = [&["--allow-host-path", &self.files, "--lease-duration-seconds=15"], controller_flags].concat();
        if self.has_store {
            flags.push(&store);
            self.daemons.push(self.start_server(&store));
        }
        let (dir, kubeconfig, master) = (&bed.dir, &bed.kube.kubeconfig, &bed.master.address());
        let controller = if self.program == built("gpujob") {
            Controller::start_without_trust(dir, kubeconfig, master, &flags)
        } else {
            Controller::start_program(&self.program, dir, kubeconfig, master, &flags)
        };
        self.daemons.push(controller.daemon);
    }

    fn start_server(&self, store: &str) -> Daemon {
        let bed = &self.bed;
        let port = free_port();
        let [certificate, key] = service_certificate(&bed.dir, "gpujob-server");
        let mut command = Command::new(&self.program);
        command.args(["server", "--mesos-master", &bed.master.address(), "--address", &format!("127.0.0.1:{port}")]);
        command.args(["--tls-cert-file", &certificate, "--tls-key-file", &key, store]);
        command.env("KUBECONFIG", &bed.kube.kubeconfig);
        let daemon = bed.dir.daemon(&format!("server-{port}"), command);
        bed.register_server(port);
        daemon
    }

    /// Checks that today's controller leaves every task, digest and id as it finds them.
    pub fn upgrade(&mut self) {
        let tasks = self.running_tasks();
        let digests = self.digests();
        let identity = self.identity();

        self.bed.kube.install_crd(Testbed::crd());
        self.program = built("gpujob");
        self.start_daemons(&[]);
        // A controller that has run a job has read all the others, and has had its chance to do wrong.
        self.bed.kube.apply(
            "---\n{apiVersion: gpujob.dev/v1, kind: GpuJob, metadata: {name: new}, spec: {steps: [{name: a, script: 'true'}]}}",
        );
        self.await_phase("new", "Succeeded");
        self.bed.kube.kubectl("delete gj new");

        assert_eq!(self.running_tasks(), tasks);
        assert_eq!(self.digests(), digests);
        assert_eq!(self.identity(), identity);
    }

    /// Ends every `HOLD`, and adds the agent that some jobs wait for.
    pub fn let_tasks_end(&mut self) {
        self.bed.dir.write("files/upgraded", "");
        self.bed.add_agent_with("cpus:1;mem:1024", &[("MESOS_ATTRIBUTES", "gpu_model:h100")]);
    }

    pub fn delete_everything(&self) {
        self.bed.kube.kubectl("delete gs,gj --all --all-namespaces --wait=false");
        until("every job and volume to go", || {
            self.bed.kube.jobs().unwrap().is_empty() && self.bed.master.holdings().is_empty()
        });
    }

    /// In manifests, `MARK` notes that a task has begun, `HOLD` waits for the upgrade, and `@DIR` is the shared folder.
    pub fn fill_in(&self, manifests: &str) -> String {
        manifests
            .replace("MARK", "echo $GPUJOB_NAME/$GPUJOB_STEP/$GPUJOB_INDEX$NODE_RANK/$GPUJOB_ATTEMPT >>@DIR/marks")
            .replace("HOLD", "until test -e @DIR/upgraded; do sleep 1; done")
            .replace("@DIR", &self.files)
    }

    /// Runs a command of the program that is installed now. Arguments are split at spaces.
    pub fn gpujob(&self, arguments: &str) -> Output {
        let mut command = Command::new("timeout");
        command.arg("600").arg(&self.program).args(arguments.split(' ')).current_dir(&self.bed.dir.path);
        output(command.envs(self.bed.kube.client_variables()), "")
    }

    /// Each is `JOB/STEP/INDEX/ATTEMPT`.
    pub fn marks(&self) -> Vec<String> {
        let ledger = fs::read_to_string(format!("{}/marks", self.files)).unwrap_or_default();
        ledger.lines().map(String::from).collect()
    }

    pub fn running_tasks(&self) -> Vec<String> {
        let running = self.bed.master.tasks().into_iter().filter(|task| task["state"] == "TASK_RUNNING");
        let mut ids: Vec<String> = running.map(|task| task["task_id"]["value"].to_string()).collect();
        ids.sort();
        ids
    }

    fn identity(&self) -> [String; 2] {
        ["frameworkId", "installation"]
            .map(|key| self.bed.kube.kubectl(&format!("get configmap gpujob-framework -o jsonpath={{.data.{key}}}")))
    }

    fn digests(&self) -> BTreeMap<String, Vec<Value>> {
        let mut digests = BTreeMap::new();
        for job in self.bed.kube.jobs().unwrap() {
            let steps = job["status"]["steps"].as_array().cloned().unwrap_or_default();
            let of_steps = steps.iter().map(|step| json!([step["workHash"], step["settingsHash"], step["valuesHash"]]));
            digests.insert(job["metadata"]["name"].to_string(), of_steps.collect());
        }
        digests
    }

    pub fn await_job(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(name, || {
            let job = self.bed.kube.job(name)?;
            if holds(&job) { Ok(job) } else { Err(job["status"].to_string()) }
        })
    }

    pub fn await_phase(&self, name: &str, phase: &str) -> Value {
        self.await_job(name, |job| job["status"]["phase"] == phase)
    }
}
