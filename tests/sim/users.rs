//! People who create, edit, suspend, retry and delete jobs.

use serde_json::json;

use super::audit::{Form, Job, Step};
use super::world::World;
use crate::api::GpuJobSpec;

impl World {
    pub fn create_job(&mut self) {
        let random = &mut self.random;
        let uid = format!("job{}", self.audit.jobs.len());
        let releases_workspace = random.u8(..6) == 0;
        let has_workspace = releases_workspace || random.u8(..3) == 0;
        let (mut steps, mut written) = (Vec::new(), Vec::new());
        for position in 0..random.usize(1..=3) {
            let (form, lanes) = match random.u8(..5) {
                0 => (Form::Array, 3),
                1 if !has_workspace && self.mesos.agents.len() > 1 => (Form::Nodes, 2),
                _ => (Form::Single, 1),
            };
            let (always, relaunches, limit) = (position == 2 && random.bool(), random.u8(..3) == 0, random.u32(..2));
            steps
                .extend((0..lanes).map(|_| {
                    Step::new(position, form, always, relaunches, limit, random.usize(..8).saturating_sub(5))
                }));
            written.push(json!({
                "name": format!("s{position}"), "command": ["edition", "0"], "resources": {"gpu": random.u8(..=4 / lanes.max(2))},
                "when": if always { "Always" } else { "Succeeded" },
                "array": (form == Form::Array).then(|| json!({"count": lanes, "parallelism": 2})),
                "nodes": (form == Form::Nodes).then_some(lanes),
                "envFrom": (random.u8(..4) == 0).then(|| json!([{"secretRef": {"name": "login"}}])),
                "retries": {"limit": limit, "backoffSeconds": 2, "onUnreachable": if relaunches { "Relaunch" } else { "Wait" }},
            }));
        }
        let workspace =
            has_workspace.then(|| json!({"size": "10Mi", "releaseAfterSeconds": releases_workspace.then_some(3)}));
        let spec = json!({"steps": written, "workspace": workspace, "priority": random.u8(..2)});
        self.kube.create(&uid, serde_json::from_value(spec).unwrap(), self.now);
        self.audit.jobs.insert(uid, Job { steps, releases_workspace, ..Job::default() });
    }

    pub fn edit_spec(&mut self, uid: &str, edit: impl FnOnce(&mut GpuJobSpec)) {
        self.kube.change(uid, |job| {
            job.generation += 1;
            edit(job.spec.as_mut().unwrap());
        });
    }

    pub fn delete_job(&mut self, uid: &str, force: bool) {
        self.audit.jobs.get_mut(uid).unwrap().deleted = true;
        self.kube.change(uid, |job| {
            job.generation += 1;
            job.deleted.get_or_insert(self.now);
            job.finalizers.retain(|_| !force);
        });
    }

    pub fn act_as_a_user(&mut self) {
        let Some(uid) = self.random.choice(self.kube.jobs.keys()).cloned() else { return };
        let job = self.audit.jobs.get_mut(&uid).unwrap();
        let (index, fresh) =
            (job.steps[self.random.usize(..job.steps.len())].position, Some(self.random.u64(..).to_string()));
        let first = job.steps.partition_point(|step| step.position < index);
        let allow = |steps: &mut [Step], credit: fn(&mut Step) -> &mut u32| {
            for step in steps {
                *credit(step) += 1;
                step.requests += 1;
            }
        };
        match self.random.u8(..10) {
            0 | 1 => {
                allow(&mut job.steps[first..], |step| &mut step.edits);
                job.steps.iter_mut().filter(|step| step.position == index).for_each(|step| step.edition += 1);
                let command = Some(vec!["edition".into(), job.steps[first].edition.to_string()]);
                self.edit_spec(&uid, |spec| spec.steps[index].command = command);
            }
            2 => {
                allow(&mut job.steps, |step| &mut step.edits);
                self.edit_spec(&uid, |spec| spec.run_id = fresh);
            }
            3 => {
                allow(&mut job.steps, |step| &mut step.resumes);
                job.asked_to_resume = true;
                self.edit_spec(&uid, |spec| spec.retry_id = fresh);
            }
            4 => {
                allow(&mut job.steps[first..], |step| &mut step.resumes);
                let timeout = Some(self.random.u32(100_000..200_000));
                self.edit_spec(&uid, |spec| spec.steps[index].settings.timeout_seconds = timeout);
            }
            5 | 6 => {
                job.steps.iter_mut().for_each(|step| step.suspensions += 1);
                self.edit_spec(&uid, |spec| spec.suspend = Some(spec.suspend != Some(true)));
            }
            7 => {
                let force = self.random.bool();
                self.delete_job(&uid, force);
            }
            // A label.
            _ => drop(self.kube.change(&uid, |_| {})),
        }
    }
}
