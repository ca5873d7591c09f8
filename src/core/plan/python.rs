//! A step's Python environment.

use std::sync::Arc;

use super::action::check_no_nul;
use super::paths;
use super::policy::Policy;
use crate::api::{FieldError, InField, Python};
use crate::model::python::{Declaration, Site};

/// The build gets the list in one variable, as JSON, and Linux allows a variable 128 KiB.
const MAX_BYTES_OF_PACKAGES: usize = 16 << 10;

#[derive(Clone, Debug)]
pub struct PythonPlan {
    pub declaration: Declaration,
    pub site: Arc<Site>,
}

impl PythonPlan {
    /// Gives `None` for `{}`, with which a step does without the defaults' environment. An error's path starts at
    /// `python`.
    pub fn new(written: &Python, policy: &Policy) -> Result<Option<Arc<Self>>, FieldError> {
        let declaration = match written {
            Python { project: None, requirements: None, script: None, packages: None } => return Ok(None),
            Python { project: Some(path), requirements: None, script: None, packages: None } => {
                Declaration::Project(paths::in_working_directory(path).in_field("python.project")?)
            }
            Python { project: None, requirements: Some(path), script: None, packages: None } => {
                Declaration::Requirements(file_path(path).in_field("python.requirements")?)
            }
            Python { project: None, requirements: None, script: Some(path), packages: None } => {
                Declaration::Script(file_path(path).in_field("python.script")?)
            }
            Python { project: None, requirements: None, script: None, packages: Some(packages) } => {
                check_packages(packages)?;
                Declaration::Packages(packages.clone())
            }
            _ => {
                return Err(FieldError::new(
                    "python",
                    "must have only one of project, requirements, script and packages",
                ));
            }
        };
        Ok(Some(Arc::new(Self { declaration, site: policy.python.clone() })))
    }
}

fn file_path(written: &str) -> Result<String, String> {
    let path = paths::in_working_directory(written)?;
    if path == "." { Err("is a folder; name a file in it".into()) } else { Ok(path) }
}

fn check_packages(packages: &[String]) -> Result<(), FieldError> {
    check_no_nul("python.packages", packages)?;
    if packages.iter().map(String::len).sum::<usize>() > MAX_BYTES_OF_PACKAGES {
        let message = format!("takes over {} KiB; use a requirements file", MAX_BYTES_OF_PACKAGES >> 10);
        return Err(FieldError::new("python.packages", message));
    }
    for (index, package) in packages.iter().enumerate() {
        if package.trim().is_empty() || package.trim_start().starts_with('-') || package.contains(['\n', '\r']) {
            let message = "must be one requirement, such as numpy>=2; for options, use a requirements file";
            return Err(FieldError::new(format!("python.packages[{index}]"), message));
        }
    }
    Ok(())
}
