//! Aurora's `{{mustache}}` bindings, and the command that runs a process's `cmdline`.

use std::collections::BTreeSet;

use regex_lite::Regex;

use super::fields::Fields;

const INSTANCE: &str = "{{mesos.instance}}";
pub const PROFILE: &str = ".thermos_profile";
/// Thermos makes the working directory the home.
const SET_HOME: &str = r#"export HOME="$PWD""#;

/// What only the running task knows: the binding, its value in bash, and a note.
const LATE: [(&str, &str, Option<&str>); 3] = [
    (INSTANCE, "$GPUJOB_INDEX", None),
    ("{{mesos.hostname}}", "$HOSTNAME", Some("the host's own name, which Mesos may know by another")),
    ("{{thermos.task_id}}", "$GPUJOB_NAMESPACE-$GPUJOB_NAME-${GPUJOB_INDEX:-0}", Some("NAMESPACE-JOB-INDEX")),
];

/// What a job's processes have in common.
pub struct Surroundings {
    /// Bindings whose values are in the input, without their braces.
    pub known: Vec<(&'static str, String)>,
    pub is_array: bool,
    pub has_workspace: bool,
    /// Some process names the file that Thermos has every later one read.
    pub has_profile: bool,
}

pub fn fill(text: &str, known: &[(&str, String)]) -> String {
    known.iter().fold(text.into(), |text, (name, value)| text.replace(&format!("{{{{{name}}}}}"), value))
}

pub fn find(text: &str) -> BTreeSet<&str> {
    let Ok(pattern) = Regex::new(r"\{\{[^{}]+\}\}") else { return BTreeSet::new() };
    pattern.find_iter(text).map(|found| found.as_str()).collect()
}

/// Aurora replaces bindings before the shell reads the line, so they work inside any quotes. To do the same, a launcher
/// gets the line as an argument and replaces them in that text.
pub fn command(cmdline: &str, process: &Fields, around: &Surroundings) -> Vec<String> {
    let mut cmdline = fill(cmdline, &around.known);
    if !around.is_array {
        cmdline = cmdline.replace(INSTANCE, "0");
    }
    let mut launcher = Vec::new();
    for binding in find(&cmdline) {
        match LATE.iter().find(|(late, ..)| *late == binding) {
            Some((_, value, note)) => {
                launcher.push(format!("line=${{line//'{binding}'/{value}}}"));
                note.inspect(|note| process.note("cmdline", format!("{binding} becomes {note}")));
            }
            None if binding.starts_with("{{thermos.ports[") => {
                process.note("cmdline", format!("{binding} is left as written: a step gets no ports, so choose one"))
            }
            None => process.note("cmdline", format!("{binding} is left as written: it has no value here")),
        }
    }
    if around.has_workspace && cmdline.contains("MESOS_SANDBOX") {
        process.note("cmdline", "$MESOS_SANDBOX is now each step's own; the working directory is what they share");
    }
    if around.is_array && around.has_workspace {
        launcher.push(r#"mkdir -p "instance-$GPUJOB_INDEX" && cd "instance-$GPUJOB_INDEX" || exit"#.into());
    }
    if around.has_profile {
        launcher.push(format!(r#"if [ -e {PROFILE} ]; then export BASH_ENV="$PWD/{PROFILE}"; fi"#));
    }
    let bash = |line: String| vec!["/bin/bash".to_owned(), "-c".into(), line];
    if launcher.is_empty() {
        return bash(format!("{SET_HOME}\n{cmdline}"));
    }
    let launcher = format!("line=$1\n{}\n{SET_HOME}\nexec /bin/bash -c \"$line\"", launcher.join("\n"));
    [bash(launcher), vec!["launcher".into(), cmdline]].concat()
}
