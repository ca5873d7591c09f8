//! People who write and edit jobs with branches, parameters, outputs and conditions.
//!
//! The output of a task is its own id, so the audit can tell which attempt a value came from.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::expected::{Form, Job, Step};
use super::order::{Order, switch_of};
use super::world::World;
use gpujob_core::api::{self, GpuJobSpec, JobStatus, Need, StepPhase};
use gpujob_core::engine_io::{Input, OutputsFound};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{JobUid, TaskId};
use gpujob_core::model::outputs::Output;
use gpujob_core::model::references::References;

const ROWS: usize = 3;

fn has_rows(step: &Step) -> bool {
    step.form == Form::Array && step.lanes.len() == ROWS
}

pub fn outputs_of(task_id: &TaskId) -> BTreeMap<String, Output> {
    let rows: Vec<String> = (0..ROWS).map(|row| format!("{row}{task_id}")).collect();
    let file = |text: String| Output::of_file(format!("{text}\n").as_bytes());
    [("id".into(), file(task_id.to_string())), ("rows".into(), file(rows.join("\n")))].into()
}

fn output_or(step: &str, output: &str, otherwise: &str) -> String {
    format!("has(steps.{step}.outputs.{output}) ? steps.{step}.outputs.{output} : '{otherwise}'")
}

impl World {
    /// Gives the step at `index` of the spec its needs and its expressions. The audit must already list it.
    pub fn connect_step(&mut self, job: &mut Job, spec: &mut GpuJobSpec, index: usize) {
        let random = &mut self.random;
        let name = spec.steps[index].name.clone();
        let own = job.step(&name);
        let mut needs = Vec::new();
        for earlier in &spec.steps[..index] {
            let may_be_per_index = has_rows(own) && !own.always && has_rows(job.step(&earlier.name));
            if may_be_per_index && random.u8(..3) > 0 {
                needs.push(Need::Detailed { step: earlier.name.clone(), per_index: Some(true) });
            } else if random.u8(..5) < 2 {
                needs.push(Need::Name(earlier.name.clone()));
            }
        }
        spec.steps[index].needs = Some(needs);

        let awaited = Order::of(spec).place(&name).unwrap().awaited.clone();
        let with_outputs: Vec<&String> = awaited.iter().filter(|name| job.step(name).has_outputs).collect();
        let source = random.choice(with_outputs).cloned();
        let has_rows = has_rows(own);
        let step = job.steps.iter_mut().find(|step| step.name == name).unwrap();
        let written = &mut spec.steps[index];
        let parameters = spec.parameters.get_or_insert_default();
        let inputs = written.inputs.get_or_insert_default();
        if step.form != Form::Array && random.u8(..4) > 0 {
            step.has_outputs = true;
            written.outputs = Some(vec!["id".into(), "rows".into()]);
        }
        if let Some(source) = &source {
            inputs.insert("SEEN".into(), output_or(source, "id", ""));
            if has_rows && random.bool() {
                let array = written.array.as_mut().unwrap();
                (array.count, array.values_from) = (None, Some(output_or(source, "rows", "0\\n1\\n2")));
            }
        }
        step.source = source;
        if random.bool() {
            parameters.insert(name.clone(), "0".into());
            inputs.insert("EDITION".into(), format!("parameters.{name}"));
        }
        if random.u8(..4) == 0 {
            parameters.insert(switch_of(&name), if random.bool() { "yes" } else { "no" }.into());
            written.condition = Some(format!("parameters.{} == 'yes'", switch_of(&name)));
        }
    }

    /// Only the descendants of what is changed get leave to run again.
    pub fn edit_workflow(&mut self, uid: &str) {
        let mut spec = self.kube.jobs[uid].spec.clone().unwrap();
        let next_generation = self.kube.jobs[uid].generation + 1;
        let mut job = self.audit.jobs.remove(uid).unwrap();
        let index = self.random.usize(..spec.steps.len());
        let name = spec.steps[index].name.clone();
        let following = Order::of(&spec).with_descendants(&name);
        let parameters = spec.parameters.get_or_insert_default();
        match self.random.u8(..12) {
            0..=3 => {
                job.allow_rerun(&following);
                let step = job.steps.iter_mut().find(|step| step.name == name).unwrap();
                step.edition += 1;
                match parameters.get_mut(&name) {
                    Some(parameter) => *parameter = step.edition.to_string(),
                    None => spec.steps[index].command = Some(vec!["edition".into(), step.edition.to_string()]),
                }
            }
            4 | 5 if parameters.contains_key(&switch_of(&name)) => {
                job.allow_rerun(&following);
                let switch = parameters.get_mut(&switch_of(&name)).unwrap();
                *switch = if switch == "yes" { "no" } else { "yes" }.into();
            }
            6 => {
                job.allow_rerun(&following);
                job.allow_resume(&job.names());
                job.asked_to_resume = true;
                spec.retry_id = Some(self.random.u64(..).to_string());
                spec.retry_from = Some(name);
            }
            7 => {
                job.allow_resume(&following);
                spec.steps[index].settings.termination_grace_period_seconds = Some(self.random.u32(100..100_000));
            }
            8 => {
                let (step, written) = self.invent_step(job.steps.len(), spec.workspace.is_some(), next_generation);
                job.steps.push(step);
                spec.steps.insert(index, api::Step { needs: Some(Vec::new()), ..written });
                self.connect_step(&mut job, &mut spec, index);
            }
            9 if following.len() == 1 && spec.steps.len() > 1 && spec.retry_from.as_ref() != Some(&name) => {
                job.was_disturbed = true;
                job.steps.iter_mut().find(|step| step.name == name).unwrap().removed_in = Some(next_generation);
                spec.steps.remove(index);
            }
            10 if index > 0 => {
                let needed = spec.steps[self.random.usize(..index)].name.clone();
                let needs = spec.steps[index].needs.as_mut().unwrap();
                if needs.iter().all(|need| need.step() != needed) {
                    job.allow_rerun(&following);
                    needs.push(Need::Name(needed));
                }
            }
            _ => drop(parameters.insert("unused".into(), next_generation.to_string())),
        }
        self.audit.jobs.insert(uid.into(), job);
        self.edit_spec(uid, |edited| *edited = spec);
    }

    /// An agent may remove a sandbox as soon as the task's end is acknowledged, and this one does.
    pub fn read_outputs(&self, uid: JobUid, task_id: TaskId, fails: bool) -> Input {
        let files = if fails || !self.mesos.can_read_sandbox(&task_id) {
            Err("no answer".into())
        } else {
            Ok(Hidden(outputs_of(&task_id)))
        };
        Input::OutputsRead { uid, found: OutputsFound { task_id, files, secrets: Ok(References::new()) } }
    }

    /// A success whose outputs are still wanted may be acknowledged only once they are stored.
    pub fn check_acknowledgement_of_success(&self, task_id: &TaskId) {
        let uid = task_id.job().unwrap();
        let Some(object) = self.kube.jobs.get(uid).filter(|object| object.deleted.is_none()) else { return };
        let status: &JobStatus = object.status.as_ref().unwrap();
        for step in status.steps.iter().filter(|step| self.audit.jobs[uid].step(&step.name).has_outputs) {
            let gives_outputs = step.tasks.iter().any(|task| task.id == *task_id && task.index.unwrap_or(0) == 0);
            if gives_outputs && step.phase == StepPhase::Running {
                assert_eq!(
                    json!(step.outputs)["id"],
                    Value::from(task_id.as_str()),
                    "acknowledged before its outputs are stored"
                );
            }
        }
    }
}
