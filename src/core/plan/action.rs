//! What a task runs: a script, a command, or its image's entrypoint.

use crate::api::{FieldError, Group, Step};

#[derive(Clone, Debug)]
pub enum Action {
    Script(String),
    Command(Vec<String>),
    /// The arguments for the image's own program.
    Entrypoint(Vec<String>),
}

/// The fields of a step or a group that say what a task runs.
pub struct ActionFields<'a> {
    script: &'a Option<String>,
    command: &'a Option<Vec<String>>,
    args: &'a Option<Vec<String>>,
}

impl<'a> ActionFields<'a> {
    pub fn of_step(step: &'a Step) -> Self {
        Self { script: &step.script, command: &step.command, args: &step.args }
    }

    pub fn of_group(group: &'a Group, step: &'a Step) -> Self {
        if group.script.is_some() || group.command.is_some() {
            Self { script: &group.script, command: &group.command, args: &group.args }
        } else if group.args.is_some() {
            Self { args: &group.args, ..Self::of_step(step) }
        } else {
            Self::of_step(step)
        }
    }
}

pub fn plan_action(path: &str, written: ActionFields, has_image: bool) -> Result<Action, FieldError> {
    check_no_nul(&format!("{path}.script"), written.script)?;
    check_no_nul(&format!("{path}.command"), written.command.iter().flatten())?;
    check_no_nul(&format!("{path}.args"), written.args.iter().flatten())?;
    let args = written.args.clone().unwrap_or_default();

    if let Some(script) = written.script {
        if written.command.is_some() || !args.is_empty() {
            return Err(FieldError::new(path, "must have either script, or command and args, not both"));
        }
        return Ok(Action::Script(script.clone()));
    }
    if let Some(command) = written.command {
        check_program_name(&format!("{path}.command"), command)?;
        return Ok(Action::Command([command.clone(), args].concat()));
    }
    if has_image {
        return Ok(Action::Entrypoint(args));
    }
    Err(FieldError::new(path, "has nothing to run; set script, command or image"))
}

pub fn check_no_nul<'a>(field: &str, texts: impl IntoIterator<Item = &'a String>) -> Result<(), FieldError> {
    if texts.into_iter().any(|text| text.contains('\0')) {
        return Err(FieldError::new(field, "contains a NUL character, which no program can be given; remove it"));
    }
    Ok(())
}

pub fn check_program_name(field: &str, command: &[String]) -> Result<(), FieldError> {
    if command.first().is_none_or(|program| program.is_empty() || program.starts_with('-')) {
        return Err(FieldError::new(field, "must start with a program's name"));
    }
    Ok(())
}
