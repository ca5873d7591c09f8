//! People who create, edit, suspend, retry and delete jobs.

use serde_json::json;

use super::audit::{Job, Step};
use super::world::World;
use crate::api::GpuJobSpec;

impl World {
    pub fn create_job(&mut self) {
        let random = &mut self.random;
        let uid = format!("job{}", self.audit.jobs.len());
        let count = random.usize(1..=3);
        let mut step = |index| {
            Step::new(
                index == 2 && random.bool(),
                random.u8(..3) == 0,
                random.u32(..2),
                random.usize(..8).saturating_sub(5),
            )
        };
        let steps: Vec<Step> = (0..count).map(&mut step).collect();
        let written = steps.iter().enumerate().map(|(index, step)| {
            json!({
                "name": format!("s{index}"), "command": ["edition", "0"], "resources": {"gpu": random.u8(..=2)},
                "when": if step.always { "Always" } else { "Succeeded" },
                "envFrom": (random.u8(..4) == 0).then(|| json!([{"secretRef": {"name": "login"}}])),
                "retries": {"limit": step.retry_limit, "backoffSeconds": 2, "onUnreachable": if step.relaunches { "Relaunch" } else { "Wait" }},
            })
        });
        let mut spec = json!({"steps": written.collect::<Vec<_>>()});
        let releases_workspace = random.u8(..6) == 0;
        if releases_workspace || random.u8(..3) == 0 {
            spec["workspace"] = json!({"size": "10Mi", "releaseAfterSeconds": releases_workspace.then_some(3)});
        }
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
        let (index, fresh) = (self.random.usize(..job.steps.len()), Some(self.random.u64(..).to_string()));
        let allow = |steps: &mut [Step], credit: fn(&mut Step) -> &mut u32| {
            for step in steps {
                *credit(step) += 1;
                step.requests += 1;
            }
        };
        match self.random.u8(..10) {
            0 | 1 => {
                allow(&mut job.steps[index..], |step| &mut step.edits);
                job.steps[index].edition += 1;
                let command = Some(vec!["edition".into(), job.steps[index].edition.to_string()]);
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
                allow(&mut job.steps[index..], |step| &mut step.resumes);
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
