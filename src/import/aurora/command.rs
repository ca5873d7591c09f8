//! The command that runs a process's `cmdline`.

use super::bindings::{self, Binding};
use super::ports::Ports;
use crate::shared::fields::Fields;

const INSTANCE: &str = "{{mesos.instance}}";
/// Thermos makes every process read this file, once an earlier process has written it.
pub const THERMOS_PROFILE: &str = ".thermos_profile";
/// Thermos sets `HOME` to the working directory.
pub const SET_HOME: &str = r#"export HOME="$PWD""#;

/// A binding whose value only the running task knows.
struct RuntimeBinding {
    placeholder: &'static str,
    bash_value: &'static str,
    /// What the binding becomes, for the note to the user. `None` if the value is the same as in Aurora.
    becomes: Option<&'static str>,
}

const INSTANCE_OF_SERVICE: RuntimeBinding = RuntimeBinding {
    placeholder: INSTANCE,
    bash_value: "${GPUJOB_NAME##*-}",
    becomes: Some("the number at the end of the replica's name, which two replicas can share during a rollout"),
};

const RUNTIME_BINDINGS: [RuntimeBinding; 3] = [
    RuntimeBinding { placeholder: INSTANCE, bash_value: "$GPUJOB_INDEX", becomes: None },
    RuntimeBinding {
        placeholder: "{{mesos.hostname}}",
        bash_value: "$HOSTNAME",
        becomes: Some("the host's own name, which Mesos may know by another"),
    },
    RuntimeBinding {
        placeholder: "{{thermos.task_id}}",
        bash_value: "$GPUJOB_NAMESPACE-$GPUJOB_NAME-${GPUJOB_INDEX:-0}",
        becomes: Some("NAMESPACE-JOB-INDEX"),
    },
];

pub struct CommandContext<'a> {
    pub bindings: &'a [Binding],
    pub ports: &'a Ports,
    pub is_service: bool,
    pub is_array: bool,
    pub has_workspace: bool,
    /// Whether any process mentions [`THERMOS_PROFILE`].
    pub has_profile: bool,
}

/// The step's `command` for a process's `cmdline`.
///
/// Aurora replaces bindings before the shell reads the line, so they work inside any quotes. To do the same, a small
/// launcher script gets the line as an argument, replaces the bindings in that text, and then runs it.
pub fn build(cmdline: &str, process: &Fields, context: &CommandContext) -> Vec<String> {
    let (cmdline, setup) = line_and_setup(cmdline, process, context);
    if setup.is_empty() {
        return vec!["/bin/bash".into(), "-c".into(), format!("{SET_HOME}\n{cmdline}")];
    }
    let launcher = format!("line=$1\n{}\n{SET_HOME}\nexec /bin/bash -c \"$line\"", setup.join("\n"));
    vec!["/bin/bash".into(), "-c".into(), launcher, "launcher".into(), cmdline]
}

/// Returns `cmdline` with the bindings that are known now filled in, and the lines that a launcher must run before it.
/// Those lines expect `cmdline` in `$line`.
pub fn line_and_setup(cmdline: &str, process: &Fields, context: &CommandContext) -> (String, Vec<String>) {
    let mut cmdline = bindings::fill(cmdline, context.bindings);
    if !context.is_array && !context.is_service {
        cmdline = cmdline.replace(INSTANCE, "0");
    }
    let mut setup = runtime_replacements(&cmdline, process, context);
    if context.has_workspace && cmdline.contains("MESOS_SANDBOX") {
        process.note("cmdline", "$MESOS_SANDBOX is now each step's own; the working directory is what they share");
    }
    if context.is_array && context.has_workspace {
        setup.push(r#"mkdir -p "instance-$GPUJOB_INDEX" && cd "instance-$GPUJOB_INDEX" || exit"#.into());
    }
    if context.has_profile {
        setup.push(format!(r#"if [ -e {THERMOS_PROFILE} ]; then export BASH_ENV="$PWD/{THERMOS_PROFILE}"; fi"#));
    }
    (cmdline, setup)
}

/// The lines of the launcher that replace bindings in `$line`. A binding that cannot be replaced gets a note.
fn runtime_replacements(cmdline: &str, process: &Fields, context: &CommandContext) -> Vec<String> {
    let mut lines = Vec::new();
    for placeholder in bindings::find(cmdline) {
        let mut known = context.is_service.then_some(&INSTANCE_OF_SERVICE).into_iter().chain(&RUNTIME_BINDINGS);
        if let Some(value) = context.ports.bash_value(placeholder) {
            lines.push(format!("line=${{line//'{}'/{value}}}", placeholder.replace('\'', r"'\''")));
        } else if let Some(binding) = known.find(|binding| binding.placeholder == placeholder) {
            lines.push(format!("line=${{line//'{placeholder}'/{}}}", binding.bash_value));
            if let Some(becomes) = binding.becomes {
                process.note("cmdline", format!("{placeholder} becomes {becomes}"));
            }
        } else if placeholder.starts_with("{{thermos.ports[") {
            process.note("cmdline", format!("{placeholder} is left as written; --service gives it a port"));
        } else {
            process.note("cmdline", format!("{placeholder} is left as written: it has no value here"));
        }
    }
    lines
}
