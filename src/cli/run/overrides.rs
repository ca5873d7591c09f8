//! `--name` and `--set`, which make another experiment of the same manifest.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use clap::Args;
use serde_json::Value;

use crate::shared::kubernetes::parse_job_name;
use gpujob_core::model::spelling;

#[derive(Args)]
pub struct Overrides {
    /// The job's name [default: the manifest's, or else run- and a random ending]
    #[arg(long, value_parser = parse_job_name)]
    pub name: Option<String>,
    /// Another value for one of the manifest's spec.parameters (repeatable)
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_assignment, conflicts_with = "command")]
    set: Vec<Assignment>,
}

#[derive(Clone)]
struct Assignment {
    name: String,
    value: String,
}

fn parse_assignment(text: &str) -> Result<Assignment, &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as lr=1e-3")?;
    Ok(Assignment { name: name.into(), value: value.into() })
}

impl Overrides {
    /// `jobs` are the GpuJobs of the input. A parameter is set in each that has it.
    pub fn apply(&self, mut jobs: Vec<&mut Value>) -> anyhow::Result<()> {
        if let Some(name) = &self.name {
            ensure!(jobs.len() == 1, "--name is for one GpuJob, and the input has {}", jobs.len());
            let Some(object) = jobs[0].as_object_mut() else { return Ok(()) };
            if let Value::Object(metadata) = object.entry("metadata").or_insert(Value::Object(Default::default())) {
                metadata.insert("name".into(), name.as_str().into());
                metadata.remove("generateName");
            }
        }
        let mut parameters: Vec<_> =
            jobs.into_iter().filter_map(|job| job.pointer_mut("/spec/parameters")?.as_object_mut()).collect();
        for Assignment { name, value } in &self.set {
            let known: BTreeSet<&str> = parameters.iter().flat_map(|all| all.keys()).map(String::as_str).collect();
            if known.is_empty() {
                bail!("--set {name}: the GpuJob has no parameters; add {name} to its spec.parameters");
            }
            if !known.contains(name.as_str()) {
                bail!(
                    "--set {name}: spec.parameters has no such name; {}",
                    spelling::suggestion(name, &Vec::from_iter(known))
                );
            }
            for parameter in parameters.iter_mut().filter_map(|all| all.get_mut(name)) {
                *parameter = value.as_str().into();
            }
        }
        Ok(())
    }
}
