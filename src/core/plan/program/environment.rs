//! The task that builds a step's Python environment.
//!
//! The task has the step's image, user, variables, files, volumes and upload, and so no more rights than the step.

use std::sync::Arc;

use serde_json::json;

use crate::plan::action::Action;
use crate::plan::references::{GivenArtifact, Inputs};
use crate::plan::results::ResultsPlan;
use crate::plan::step::{GangPlan, StepKind, StepPlan};
use gpujob_contract::python::{
    DESCRIPTION_FILE, DIRECTORY_PLACEHOLDER, ENVIRONMENT, ENVIRONMENT_PLACEHOLDER, PROBE, VERSIONS,
};

const MODULES: [(&str, &str); 11] = [
    ("__main__.py", include_str!("build_environment/__main__.py")),
    ("build.py", include_str!("build_environment/build.py")),
    ("distributions.py", include_str!("build_environment/distributions.py")),
    ("editable.py", include_str!("build_environment/editable.py")),
    ("install.py", include_str!("build_environment/install.py")),
    ("interpreter.py", include_str!("build_environment/interpreter.py")),
    ("lock.py", include_str!("build_environment/lock.py")),
    ("package_index.py", include_str!("build_environment/package_index.py")),
    ("portable.py", include_str!("build_environment/portable.py")),
    ("uv_download.py", include_str!("build_environment/uv_download.py")),
    ("uv_program.py", include_str!("build_environment/uv_program.py")),
];
const PROGRAM_PATH: &str = ".gpujob-python/program";
const ENVIRONMENT_PATH: &str = ".gpujob-python/environment";
const VERSIONS_PATH: &str = ".gpujob-python/versions.txt";
const EARLIER_VERSIONS_PATH: &str = ".gpujob-python/earlier.txt";

/// The build as if it were a step by itself, with that step's inputs.
pub fn as_step(step: &StepPlan, inputs: &Inputs) -> (StepPlan, Inputs) {
    let artifacts = [(ENVIRONMENT.into(), ENVIRONMENT_PATH.into()), (VERSIONS.into(), VERSIONS_PATH.into())].into();
    let build = StepPlan {
        action: Action::Command(["python3", "-I", PROGRAM_PATH].map(String::from).into()),
        results: Some(Arc::new(ResultsPlan { artifacts, ..ResultsPlan::default() })),
        kind: StepKind::Single,
        python: None,
        workspace: None,
        fetch: Vec::new(),
        outputs: Vec::new(),
        shared_memory_mib: None,
        timeout: None,
        idle_timeout: None,
        ..step.first_worker().clone()
    };

    let mut inputs = inputs.of_task(step, step.gang().map(GangPlan::first_worker));
    let earlier = inputs.python.earlier_versions.take();
    let order = json!({
        "declaration": step.python.as_ref().map(|python| &python.declaration),
        "index": step.python.as_ref().and_then(|python| python.site.index.as_ref()),
        "probe": PROBE,
        "environmentPlaceholder": ENVIRONMENT_PLACEHOLDER,
        "directoryPlaceholder": DIRECTORY_PLACEHOLDER,
        "descriptionFile": DESCRIPTION_FILE,
        "environment": ENVIRONMENT_PATH,
        "versions": VERSIONS_PATH,
        "earlierVersions": earlier.is_some().then_some(EARLIER_VERSIONS_PATH),
    });
    inputs.environment.insert("GPUJOB_PYTHON_BUILD".into(), order.to_string());
    inputs.files.extend(MODULES.map(|(name, text)| (format!("{PROGRAM_PATH}/{name}"), text.into())));
    inputs.uses =
        Vec::from_iter(earlier.map(|tree| GivenArtifact { path: EARLIER_VERSIONS_PATH.into(), index: None, tree }));
    for (key, variable) in [("username", "GPUJOB_PYTHON_INDEX_USERNAME"), ("password", "GPUJOB_PYTHON_INDEX_PASSWORD")]
    {
        if let Some(value) = inputs.python.index_login.remove(key) {
            inputs.secrets.push(value.clone());
            inputs.environment.insert(variable.into(), value);
        }
    }
    (build, inputs)
}
