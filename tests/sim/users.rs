//! People who create, edit, suspend, retry and delete jobs.

use serde_json::json;

use super::expected::{Form, Job, Lane, Step};
use super::order::Order;
use super::world::{NAMESPACES, World};
use gpujob_core::api::{self, GpuJobSpec};
use gpujob_core::model::time::seconds;

/// More tasks than status lists in plain, so that some are packed.
const WIDE_ARRAY: usize = 22;

impl World {
    pub fn create_job(&mut self) {
        let uid = format!("job{}", self.audit.jobs.len());
        let releases_workspace = self.random.u8(..6) == 0;
        let has_workspace = releases_workspace || self.random.u8(..3) == 0;
        let mut steps = Vec::new();
        let mut written = Vec::new();
        let step_count = if self.has_workflows { self.random.usize(2..=6) } else { self.random.usize(1..=3) };
        for number in 0..step_count {
            let (step, spec) = self.invent_step(number, has_workspace, 1);
            steps.push(step);
            written.push(spec);
        }
        let workspace = json!({"size": "10Mi", "releaseAfterSeconds": releases_workspace.then_some(3)});
        let deadline = (self.random.u8(..8) == 0).then(|| self.random.u32(5..60));
        let spec = json!({
            "steps": written,
            "workspace": has_workspace.then_some(workspace),
            "priority": self.random.u8(..2),
            "activeDeadlineSeconds": deadline,
        });
        let namespace = self.random.choice(NAMESPACES).unwrap();
        let mut spec: GpuJobSpec = serde_json::from_value(spec).unwrap();
        let mut job = Job {
            namespace: namespace.into(),
            created: self.now,
            deadline: deadline.map(seconds),
            steps,
            releases_workspace,
            is_workflow: self.has_workflows,
            ..Job::default()
        };
        if job.is_workflow {
            for index in 0..step_count {
                self.connect_step(&mut job, &mut spec, index);
            }
        }
        job.orders.insert(1, Order::of(&spec));
        self.kube.create_in(namespace, &uid, spec, self.now);
        self.audit.jobs.insert(uid.into(), job);
    }

    pub fn invent_step(&mut self, number: usize, has_workspace: bool, generation: i64) -> (Step, api::Step) {
        let random = &mut self.random;
        let (form, tasks) = match random.u8(..100) {
            0 => (Form::Array, WIDE_ARRAY),
            1..20 => (Form::Array, 3),
            45..60 if self.has_workflows => (Form::Array, 3),
            20..45 if !has_workspace && self.mesos.agents.len() > 1 => (Form::Gang, 2),
            _ => (Form::Single, 1),
        };
        let has_groups = form == Form::Gang && random.bool();
        let has_helper = has_groups && random.bool();
        let retry_limit = random.u32(..2);
        let lanes = if form == Form::Array { tasks } else { 1 };
        let step = Step {
            name: format!("s{number}"),
            form,
            has_helper,
            always: number == 2 && random.bool(),
            relaunches: random.u8(..3) == 0,
            retry_limit,
            timeout: (random.u8(..6) == 0).then(|| seconds(random.u32(2..10))),
            has_queue_timeout: random.u8(..20) == 0,
            failures: (0..tasks).map(|_| random.usize(..8).saturating_sub(5)).collect(),
            edition: 0,
            has_outputs: false,
            source: None,
            added_in: generation,
            removed_in: None,
            lanes: (0..lanes).map(|_| Lane { retries: retry_limit, ..Lane::default() }).collect(),
        };
        let (resources, parallelism) = match tasks {
            WIDE_ARRAY => (json!({"cpu": "100m", "memory": "64Mi"}), WIDE_ARRAY),
            3 => (json!({"gpu": random.u8(..=1)}), 2),
            _ => (json!({"gpu": random.u8(..=2)}), 1),
        };
        let mut groups = vec![json!({"name": "chief"}), json!({"name": "worker", "resources": {"cpu": "1500m"}})];
        if has_helper {
            groups.push(json!({"name": "server", "helper": true, "resources": {"gpu": 0, "cpu": "100m"}}));
        }
        let spec = json!({
            "name": step.name,
            "command": ["edition", "0"],
            "image": self.image_proxy.as_ref().map(|_| "trainer"),
            "resources": resources,
            "when": if step.always { "Always" } else { "Succeeded" },
            "array": (form == Form::Array).then(|| json!({"count": tasks, "parallelism": parallelism})),
            "nodes": (form == Form::Gang && !has_groups).then_some(tasks),
            "groups": has_groups.then_some(groups),
            "envFrom": (random.u8(..4) == 0).then(|| json!([{"secretRef": {"name": "login"}}])),
            "timeoutSeconds": step.timeout.map(|timeout| timeout.as_secs()),
            "queueTimeoutSeconds": step.has_queue_timeout.then_some(8),
            "retries": {
                "limit": retry_limit,
                "backoffSeconds": 2,
                "onUnreachable": if step.relaunches { "Relaunch" } else { "Wait" },
            },
        });
        (step, serde_json::from_value(spec).unwrap())
    }

    pub fn edit_spec(&mut self, uid: &str, edit: impl FnOnce(&mut GpuJobSpec)) {
        let edited = self.kube.change(uid, |job| {
            job.generation += 1;
            edit(job.spec.as_mut().unwrap());
        });
        let edited = edited.unwrap();
        self.audit.jobs.get_mut(uid).unwrap().orders.insert(edited.generation, Order::of(&edited.spec.unwrap()));
    }

    /// Takes back an invalid edit, which is a step without a name. Returns whether there was one.
    pub fn mend_spec(&mut self, uid: &str) -> bool {
        let is_invalid = self.kube.jobs[uid].spec.as_ref().unwrap().steps.iter().any(|step| step.name.is_empty());
        if is_invalid {
            self.edit_spec(uid, |spec| spec.steps.retain(|step| !step.name.is_empty()));
        }
        is_invalid
    }

    pub fn delete_job(&mut self, uid: &str, force: bool) {
        self.audit.jobs.get_mut(uid).unwrap().deleted = true;
        self.kube.change(uid, |job| {
            job.generation += 1;
            job.deleted.get_or_insert(self.now);
            if force {
                job.finalizers.clear();
            }
        });
    }

    pub fn act_as_a_user(&mut self) {
        let Some(uid) = self.random.choice(self.kube.jobs.keys()).cloned() else { return };
        if self.mend_spec(&uid) {
            return;
        }
        let spec = self.kube.jobs[&uid].spec.clone().unwrap();
        let next_generation = self.kube.jobs[&uid].generation + 1;
        let job = self.audit.jobs.get_mut(&uid).unwrap();
        let index = self.random.usize(..spec.steps.len());
        // The audit's list also has the steps that were removed.
        let position = job.steps.iter().position(|step| step.name == spec.steps[index].name).unwrap();
        let fresh_id = Some(self.random.u64(..).to_string());
        match self.random.u8(..15) {
            0 | 1 | 4 | 5 | 9 | 10 | 13 if job.is_workflow => self.edit_workflow(&uid),
            0 | 1 => {
                job.allow_rerun(&job.names_from(position));
                job.steps[position].edition += 1;
                let command = vec!["edition".into(), job.steps[position].edition.to_string()];
                self.edit_spec(&uid, |spec| spec.steps[index].command = Some(command));
            }
            2 => {
                job.allow_rerun(&job.names());
                self.edit_spec(&uid, |spec| spec.run_id = fresh_id);
            }
            3 => {
                job.allow_resume(&job.names());
                job.asked_to_resume = true;
                self.edit_spec(&uid, |spec| (spec.retry_id, spec.retry_from) = (fresh_id, None));
            }
            4 | 5 => {
                job.allow_resume(&job.names_from(position));
                let grace = Some(self.random.u32(100..100_000));
                self.edit_spec(&uid, |spec| spec.steps[index].settings.termination_grace_period_seconds = grace);
            }
            6 | 7 => {
                job.allow_suspension();
                self.edit_spec(&uid, |spec| spec.suspend = Some(spec.suspend != Some(true)));
            }
            8 => {
                let force = self.random.bool();
                self.delete_job(&uid, force);
            }
            9 => {
                job.allow_rerun(&job.names_from(position));
                let number = job.steps.len();
                let (step, written) = self.invent_step(number, spec.workspace.is_some(), next_generation);
                self.audit.jobs.get_mut(&uid).unwrap().steps.insert(position, step);
                self.edit_spec(&uid, |spec| spec.steps.insert(index, written));
            }
            10 if spec.steps.len() > 1 => {
                job.allow_rerun(&job.names_from(position + 1));
                job.steps[position].removed_in = Some(next_generation);
                self.edit_spec(&uid, |spec| drop(spec.steps.remove(index)));
            }
            11 | 12 => self.edit_spec(&uid, |spec| spec.steps.push(api::Step::default())),
            // A label changes.
            _ => drop(self.kube.change(&uid, |_| {})),
        }
    }
}
