//! Warns of a script's commands and variables that will not work as under Slurm. Matches words, and parses no shell.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex_lite::Regex;

use super::directives::{Directives, Place};

const SLURM_COMMANDS: [&str; 10] =
    ["sacct", "sacctmgr", "salloc", "sattach", "sbatch", "sbcast", "scancel", "sinfo", "squeue", "sstat"];
const MPI_LAUNCHERS: [&str; 3] = ["mpirun", "mpiexec", "ibrun"];
const BEFORE_A_COMMAND: [&str; 9] = ["if", "then", "else", "do", "while", "until", "!", "time", "exec"];

/// Variables that need no note: a shell or a step sets them, or scripts only append to them.
const USUAL_VARIABLES: &str = "BASH BASHPID BASH_REMATCH BASH_SOURCE CPATH CUDA_VISIBLE_DEVICES EUID HOME HOSTNAME IFS \
    LD_LIBRARY_PATH LINENO LOGNAME NF NR OLDPWD OMP_NUM_THREADS OPTARG OPTIND PATH PIPESTATUS PPID PWD PYTHONPATH RANDOM \
    REPLY SECONDS SHELL UID USER";
const MAX_NAMED_VARIABLES: usize = 10;
/// Matches a name in capitals (group 3), with any `$` (1) and `{` (2) before it, and the start of any default (4).
static VARIABLE: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(\$)?(\{)?\b([A-Z][A-Z0-9_]+)\b(:?[-=+])?").ok());

/// A line of the script, joined with its continuation lines.
struct Line {
    number: usize,
    text: String,
}

impl Line {
    /// The words of each command, beginning with the program's name.
    fn commands(&self) -> impl Iterator<Item = Vec<&str>> {
        let words_of = |command| {
            let words = str::split_whitespace(command).skip_while(|word| BEFORE_A_COMMAND.contains(word));
            words.collect()
        };
        self.text.split([';', '|', '&', '(', ')', '`', '{', '\'', '"']).map(words_of)
    }
}

fn lines(script: &str) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    for (number, text) in (1..).zip(script.lines().map(str::trim)).filter(|(_, text)| !text.starts_with('#')) {
        match lines.last_mut() {
            Some(last) if last.text.ends_with('\\') => {
                last.text.pop();
                last.text += text;
            }
            _ => lines.push(Line { number, text: text.into() }),
        }
    }
    lines
}

pub fn uses_srun(script: &str) -> bool {
    lines(script).iter().any(|line| line.text.contains("srun"))
}

/// Writes each distinct note once, at the first line that causes it.
pub fn add_notes(directives: &mut Directives, script: &str, nodes: u32, tasks: u32) {
    let uses_srun = uses_srun(script);
    let mut noted = BTreeSet::new();
    for line in lines(script) {
        let mut notes: Vec<String> = line.commands().filter_map(|words| note_on_command(&words, nodes)).collect();
        if line.text.contains("srun") && line.text.ends_with('&') && asks_for_a_part(&line.text) {
            notes.push(
                "srun: steps start at once and share the first node's CPUs and GPUs, unless -w names another".into(),
            );
        }
        if tasks > 1 && uses_srun && is_about_mpi(&line.text) {
            notes.push("MPI: srun starts plain processes, which do not find each other as MPI ranks".into());
        }
        for note in notes {
            if noted.insert(note.clone()) {
                directives.note_at(Place::Line(line.number), note);
            }
        }
    }
    if nodes > 1 && !uses_srun {
        directives.note_on_script("only srun starts work on the other nodes, and the script has none");
    }
}

/// Notes the variables that the script reads and nothing sets. Under Slurm they came from the caller or the site.
pub fn note_unset_variables(directives: &mut Directives, script: &str, is_set: impl Fn(&str) -> bool) {
    let Some(pattern) = &*VARIABLE else { return };
    let mut read = BTreeSet::new();
    let mut written = BTreeSet::new();
    let lines = lines(script);
    for found in lines.iter().flat_map(|line| pattern.captures_iter(&line.text)) {
        let has_default = found.get(2).is_some() && found.get(4).is_some();
        let names = if found.get(1).is_none() || has_default { &mut written } else { &mut read };
        names.extend(found.get(3).map(|name| name.as_str()));
    }
    let is_usual = |name: &str| name.starts_with("GPUJOB_") || USUAL_VARIABLES.split_whitespace().any(|it| it == name);
    let unset = read.difference(&written).copied().filter(|name| !is_usual(name) && !is_set(name));
    let names = unset.take(MAX_NAMED_VARIABLES).collect::<Vec<_>>().join(", ");
    if !names.is_empty() {
        let advice = "unless a file that it reads sets them, add --sbatch=--export=NAME=VALUE";
        directives.note_on_script(format!("the script uses variables that a step lacks: {names}; {advice}"));
    }
}

fn asks_for_a_part(line: &str) -> bool {
    let options = [" -n", " -N", " -G", " --ntasks", " --nodes", " --exclusive", " --exact", " --gres", " --gpus"];
    options.iter().any(|option| line.contains(option))
}

fn is_about_mpi(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let mut words = line.split(|character: char| !character.is_ascii_alphanumeric());
    words.any(|word| word.starts_with("mpi") || word.ends_with("mpi"))
}

fn note_on_command(words: &[&str], nodes: u32) -> Option<String> {
    match words {
        ["scontrol", "requeue", ..] => None,
        ["scontrol", "show", what, ..] if what.starts_with("hostname") => None,
        ["scontrol", ..] => Some("scontrol: it has only `show hostnames` and `requeue`".into()),
        ["module" | "ml", _, ..] => {
            Some("module: it is there only if the agents have it and the first line is #!/bin/bash -l".into())
        }
        ["srun", options @ ..] if options.iter().any(|it| it.starts_with("--container") || *it == "--multi-prog") => {
            Some(
                "srun: it fails with --multi-prog or --container options; for a container, give the step an image"
                    .into(),
            )
        }
        [program, ..] if SLURM_COMMANDS.contains(program) => {
            Some(format!("{program}: there is no such command in a step"))
        }
        [program, ..] if MPI_LAUNCHERS.contains(program) => {
            let limit =
                if nodes > 1 { "cannot reach the other nodes" } else { "may not start under Slurm's variables" };
            Some(format!("{program}: it {limit}"))
        }
        _ => None,
    }
}
