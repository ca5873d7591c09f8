//! Jobs in every phase and of every kind, and what must be true of them after an upgrade.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testbed::{Controller, Testbed, eventually, run, until};

const JOBS: &str = include_str!("jobs.yaml");
const AGENT: &str = "cpus:32;mem:65536;disk:10000;gpus:4;fpga:2;licence:{a,b}";
/// The jobs whose tasks run through the upgrade, and how many they have.
const UNDER_WAY: [(&str, usize); 5] = [("running", 1), ("array", 30), ("nodes", 2), ("volume", 1), ("shared", 1)];

pub struct Scenario {
    controller: Controller,
    files: String,
    bed: Testbed,
}

impl Scenario {
    /// Returns when every job has come to rest under the released program.
    pub fn start(released_program: &Path) -> Self {
        let mut bed = Testbed::start(&[]);
        bed.kube.kubectl("delete crd --all");
        bed.kube.install_crd(&run(Command::new(released_program).arg("crd"), "").unwrap());
        for _ in 0..2 {
            bed.add_agent_with(AGENT, &[("MESOS_ATTRIBUTES", "gpu_model:a100;cuda:12.4;gpu_isolation:none")]);
        }
        let files = bed.dir.open_folder("files");
        bed.dir.write("files/input", "42");
        let manifests = JOBS
            .replace("MARK", "echo $GPUJOB_NAME/$GPUJOB_STEP/$GPUJOB_INDEX$NODE_RANK/$GPUJOB_ATTEMPT >>@DIR/marks")
            .replace("HOLD", "until test -e @DIR/upgraded; do sleep 1; done")
            .replace("@DIR", &files);
        bed.kube.apply(&manifests);
        // The latest New Year's Day then counts as a missed run.
        bed.kube.kubectl(
            r#"patch gcj yearly --subresource=status --type=merge -p {"status":{"lastScheduleTime":"2020-01-01T00:00:00Z"}}"#,
        );
        // Started only now, since its first write of the cron job's status could undo that patch.
        let flags = ["--allow-host-path", &files, "--lease-duration-seconds=15"];
        let controller =
            Controller::start_program(released_program, &bed.dir, &bed.kube.kubeconfig, &bed.master.address(), &flags);
        let scenario = Self { controller, files, bed };
        scenario.await_rest();
        scenario
    }

    fn await_rest(&self) {
        until("the step that is to be suspended", || self.marks().contains(&"suspended/second//1".into()));
        self.bed.kube.kubectl(r#"patch gj suspended --type=merge -p {"spec":{"suspend":true}}"#);
        for (name, phase) in [
            ("succeeded", "Succeeded"),
            ("failed", "Failed"),
            ("invalid", "Failed"),
            ("pending", "Pending"),
            ("suspended", "Suspended"),
        ] {
            self.await_job(name, |job| job["status"]["phase"] == phase);
        }
        for name in ["running", "volume", "shared"] {
            self.await_job(name, |job| job["status"]["steps"][1]["phase"] == "Running");
        }
        self.await_job("nodes", |job| job["status"]["phase"] == "Running");
        self.await_job("array", |job| {
            job["status"]["message"] == "first: 3 of 40 indexes succeeded, 1 failed, 30 under way"
        });
        for (name, _) in UNDER_WAY {
            self.await_job(name, |job| job["metadata"]["finalizers"].is_array());
        }
        until("the cron job's run", || {
            !self.bed.kube.kubectl("get gcj yearly -o jsonpath={.status.lastSuccessfulTime}").is_empty()
        });
        let expected: usize = UNDER_WAY.iter().map(|(_, count)| count).sum();
        until("every task to run", || self.running_tasks().len() == expected);
    }

    pub fn save_fixtures(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        let mut objects = Vec::new();
        for resource in ["gpujobs", "gpucronjobs", "gpuquotas"] {
            let list = self.bed.kube.read(&format!("/apis/gpujob.dev/v1/{resource}")).unwrap();
            objects.extend(list["items"].as_array().unwrap().clone());
        }
        objects.push(self.bed.kube.read("/api/v1/namespaces/default/configmaps/gpujob-framework").unwrap());
        for object in objects {
            let kind = object["kind"].as_str().unwrap().to_lowercase();
            let name = object["metadata"]["name"].as_str().unwrap();
            fs::write(folder.join(format!("{kind}-{name}.json")), format!("{object:#}\n")).unwrap();
        }
    }

    pub fn upgrade(&mut self) {
        let tasks = self.running_tasks();
        let digests = self.digests();
        let identity = self.bed.kube.kubectl("get configmap gpujob-framework -o jsonpath={.data}");

        self.bed.kube.install_crd(&Testbed::crd());
        assert!(self.controller.daemon.terminate().success());
        self.controller = self.bed.controller(&["--allow-host-path", &self.files, "--lease-duration-seconds=15"]);
        // A controller that has run a job has read all the others, and has had its chance to do wrong.
        self.bed.kube.apply(
            "---\n{apiVersion: gpujob.dev/v1, kind: GpuJob, metadata: {name: new}, spec: {steps: [{name: a, script: 'true'}]}}",
        );
        self.await_job("new", |job| job["status"]["phase"] == "Succeeded");
        self.bed.kube.kubectl("delete gj new");

        assert_eq!(self.running_tasks(), tasks);
        assert_eq!(self.digests(), digests);
        assert_eq!(self.bed.kube.kubectl("get configmap gpujob-framework -o jsonpath={.data}"), identity);
    }

    pub fn finish(&mut self) {
        self.bed.dir.write("files/upgraded", "");
        self.bed.kube.kubectl(r#"patch gj suspended --type=merge -p {"spec":{"suspend":false}}"#);
        self.bed.add_agent_with("cpus:1;mem:1024", &[("MESOS_ATTRIBUTES", "gpu_model:h100")]);
        for name in ["succeeded", "pending", "suspended", "array", "nodes", "volume", "shared"] {
            self.await_job(name, |job| job["status"]["phase"] == "Succeeded");
        }
        let failed = self.await_job("running", |job| job["status"]["phase"] == "Failed");
        assert_eq!(failed["status"]["steps"][1]["logTail"], "gave up with ***");

        let mut marks = self.marks();
        marks.sort();
        assert_eq!(marks, self.expected_marks());

        self.bed.kube.kubectl("delete gj --all --wait=false");
        until("every job and the volume to go", || {
            self.bed.kube.jobs().unwrap().is_empty() && self.bed.master.holdings().is_empty()
        });
    }

    /// Each is `JOB/STEP/INDEX/ATTEMPT`.
    fn expected_marks(&self) -> Vec<String> {
        let cron_run = self.bed.kube.kubectl("get gj -l from=yearly -o jsonpath={.items[*].metadata.name}");
        let mut marks = vec![format!("{cron_run}/first//1")];
        marks.extend((0..40).map(|index| format!("array/first/{index}/1")));
        let others = "succeeded/first//1 succeeded/values/0/1 succeeded/values/1/1
            failed/first//1 failed/first//2 failed/tidy//1
            pending/first//1
            suspended/first//1 suspended/second//1 suspended/second//2
            running/first//1 running/second//1
            nodes/first/0/1 nodes/first/1/1
            volume/first//1 volume/second//1 volume/third//1
            shared/first//1 shared/second//1 shared/third//1";
        marks.extend(others.split_whitespace().map(String::from));
        marks.sort();
        marks
    }

    fn marks(&self) -> Vec<String> {
        let ledger = fs::read_to_string(format!("{}/marks", self.files)).unwrap_or_default();
        ledger.lines().map(String::from).collect()
    }

    fn running_tasks(&self) -> Vec<String> {
        let running = self.bed.master.tasks().into_iter().filter(|task| task["state"] == "TASK_RUNNING");
        let mut ids: Vec<String> = running.map(|task| task["task_id"]["value"].to_string()).collect();
        ids.sort();
        ids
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

    fn await_job(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(name, || {
            let job = self.bed.kube.job(name)?;
            if holds(&job) { Ok(job) } else { Err(job["status"].to_string()) }
        })
    }
}
