//! Names the commands in a script that will not work as they did. It looks only at words, and parses no shell code.

use std::collections::BTreeSet;

use super::directives::{Directives, Place};

const SLURM_COMMANDS: [&str; 10] =
    ["sacct", "sacctmgr", "salloc", "sattach", "sbatch", "sbcast", "scancel", "sinfo", "squeue", "sstat"];
const MPI_LAUNCHERS: [&str; 3] = ["mpirun", "mpiexec", "ibrun"];
const BEFORE_A_COMMAND: [&str; 9] = ["if", "then", "else", "do", "while", "until", "!", "time", "exec"];

struct Line<'a> {
    number: usize,
    text: &'a str,
}

impl Line<'_> {
    /// The words of each command, beginning with the program's name.
    fn commands(&self) -> impl Iterator<Item = Vec<&str>> {
        let words_of = |command| {
            let words = str::split_whitespace(command).skip_while(|word| BEFORE_A_COMMAND.contains(word));
            words.collect()
        };
        self.text.split([';', '|', '&', '(', ')', '`', '{', '\'', '"']).map(words_of)
    }
}

fn lines(script: &str) -> impl Iterator<Item = Line<'_>> {
    let all = (1..).zip(script.lines()).map(|(number, text)| Line { number, text: text.trim() });
    all.filter(|line| !line.text.starts_with('#'))
}

pub fn uses_srun(script: &str) -> bool {
    lines(script).any(|line| line.text.contains("srun"))
}

/// Each kind of trouble is named once, at its first line.
pub fn add_notes(directives: &mut Directives, script: &str, nodes: u32, tasks: u32) {
    let uses_srun = uses_srun(script);
    let mut noted = BTreeSet::new();
    for line in lines(script) {
        let mut notes: Vec<String> = line.commands().filter_map(|words| note_on_command(&words, nodes)).collect();
        if line.text.contains("srun") && line.text.ends_with('&') && tasks > 1 && asks_for_a_part(line.text) {
            notes.push(
                "srun: steps start at once and share the first node's CPUs and GPUs, unless -w names another".into(),
            );
        }
        if tasks > 1 && uses_srun && is_about_mpi(line.text) {
            notes.push("MPI: srun starts plain processes, which do not find each other as MPI ranks".into());
        }
        for note in notes {
            if noted.insert(note.clone()) {
                directives.note_at(Place::Line(line.number), note);
            }
        }
    }
    if nodes > 1 && !uses_srun {
        directives.note_at(Place::WholeScript, "only srun starts work on the other nodes, and the script has none");
    }
}

fn asks_for_a_part(line: &str) -> bool {
    [" -n", " -N", " --ntasks", " --nodes", " --exclusive", " --exact"].iter().any(|option| line.contains(option))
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
