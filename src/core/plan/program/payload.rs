//! The part of a launch that the job decides: its command or script, its files and its variables.

use super::attempt::Task;
use super::script;
use super::workspace::{enter_workspace, place_downloads, unlink_parents};
use super::wrapper::Wrapper;
use crate::plan::action::Action;
use crate::plan::references::Inputs;
use crate::plan::step::StepPlan;

pub struct Payload {
    /// The instructions that set the step up. Empty for an entrypoint, which runs without the wrapper.
    pub wrapper: Wrapper,
    pub argv: Vec<String>,
    pub environment: Vec<(String, String)>,
}

impl Payload {
    pub fn new(step: &StepPlan, inputs: &Inputs, task: &Task) -> Self {
        let mut wrapper = Wrapper::default();
        let argv = match &step.action {
            Action::Entrypoint(arguments) => {
                let environment = inputs.environment.clone().into_iter().collect();
                return Self { wrapper, argv: arguments.clone(), environment };
            }
            Action::Command(argv) => {
                set_up_working_directory(&mut wrapper, step, inputs, task);
                argv.clone()
            }
            Action::Script(script) => {
                set_up_working_directory(&mut wrapper, step, inputs, task);
                add_script(&mut wrapper, &step.name, task, script)
            }
        };
        let environment = export_variables(&mut wrapper, inputs);
        Self { wrapper, argv, environment }
    }
}

fn set_up_working_directory(wrapper: &mut Wrapper, step: &StepPlan, inputs: &Inputs, task: &Task) {
    if task.run_path.is_some() {
        enter_workspace(wrapper, task, step.image.is_some());
        if step.downloads_into_workspace() {
            place_downloads(wrapper, task);
        }
    } else if step.upload.is_some() {
        wrapper.add("unpack", &[""]);
    }
    for mount in step.workspace_contribution().linked_mounts() {
        unlink_parents(wrapper, task, mount.link);
        wrapper.add("link", &[&format!("./{}", mount.link), &mount.target()]);
    }
    for (name, content) in &inputs.files {
        unlink_parents(wrapper, task, name);
        wrapper.add_file(name, &script::clean_file(name, content));
    }
    if task.lender_folder.is_some() {
        wrapper.add("linkall", &[]);
    }
}

/// Has the wrapper write the script to a file, and returns the command that runs that file.
fn add_script(wrapper: &mut Wrapper, step_name: &str, task: &Task, script: &str) -> Vec<String> {
    // The file is in the working directory so that Python can import the modules beside it. Each index has its own
    // file, since a task deletes the file on exit.
    let mut file_name = format!(".gpujob-{step_name}");
    if let Some(index) = task.index {
        file_name += &format!("_{index}");
    }
    if let Some(uid) = &task.borrower {
        file_name += &format!("_{uid}");
    }
    let script = script::clean(script);
    wrapper.add_file(&file_name, script.as_bytes());

    // The #! line is read here rather than by the kernel, since the file system may be mounted noexec.
    let mut argv = script::interpreter(&script).unwrap_or_default();
    if argv.is_empty() {
        wrapper.add("shell", &[]);
    }
    argv.push(format!("./{file_name}"));
    wrapper.script_file = file_name;
    argv
}

/// Returns the task's environment under numbered names (`GPUJOB_0`), which the wrapper exports as the real names. This
/// hides the job's variables from the Mesos executor, which inherits the environment and may be root.
fn export_variables(wrapper: &mut Wrapper, inputs: &Inputs) -> Vec<(String, String)> {
    let mut environment = Vec::new();
    for (number, (name, value)) in inputs.environment.iter().enumerate() {
        wrapper.add("export", &[name, &number.to_string()]);
        environment.push((format!("GPUJOB_{number}"), value.clone()));
    }
    environment
}
