//! What a user can ask for beside the manifests.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{bail, ensure};
use serde_json::Value;

use gpujob_core::api::Python;
use gpujob_core::model::spelling;

#[derive(Default)]
pub struct Options {
    pub name: Option<String>,
    /// A manifest that names a namespace must name this one.
    pub required_namespace: Option<String>,
    pub parameters: Vec<Parameter>,
    /// Allows the change to stop running tasks.
    pub replace: bool,
    /// The step to run again, with all that follow from it.
    pub from: Option<String>,
    pub upload: Option<PathBuf>,
    /// For the steps that get no `python` from their manifest.
    pub python: Option<Python>,
    /// A folder with Python functions and their arguments, which `create` adds to the upload as `CALLS_FOLDER`.
    pub calls: Option<PathBuf>,
    /// The user has not asked for the upload. So `create` leaves out virtual environments, bytecode and files that usually
    /// hold secrets, even if no file says to ignore them.
    pub is_automatic: bool,
    pub commit: Option<String>,
}

#[derive(Clone)]
pub struct Parameter {
    pub name: String,
    pub value: String,
}

impl Options {
    /// Writes the name and the parameters into the input's GpuJobs. A parameter is set in each job that has it.
    pub(super) fn override_in(&self, mut jobs: Vec<&mut Value>) -> anyhow::Result<()> {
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
        for Parameter { name, value } in &self.parameters {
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
