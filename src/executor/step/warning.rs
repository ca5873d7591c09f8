//! Sends the signal that warns of the time limit.
//!
//! The signal would end a process that has no handler for it, such as the shell of a script. So it goes to the processes
//! that have one, but not to their children, which may be workers that inherited it.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::processes::{Process, descendants, field};

/// Bash keeps its script open under this descriptor.
const SCRIPT_OF_BASH: &str = "fd/255";

#[derive(Clone, Copy, PartialEq)]
enum Handler {
    None,
    Sure,
    /// The process catches nearly every signal, as Go programs do, and Bash with an `EXIT` trap.
    Unsure,
}

/// Returns whether any process was signalled. The process groups `of_checks` get nothing.
pub fn send(signal: Signal, of_checks: &BTreeSet<Pid>) -> bool {
    let mut all = descendants();
    all.retain(|process| !of_checks.contains(&process.group));
    let handlers: Vec<_> = all.into_iter().map(|process| (handler_of(&process, signal), process)).collect();
    let recipients = recipients(&handlers);
    for process in &recipients {
        process.signal(signal);
    }
    !recipients.is_empty()
}

fn recipients(processes: &[(Handler, Process)]) -> Vec<&Process> {
    let is_any_sure = processes.iter().any(|(handler, _)| *handler == Handler::Sure);
    let wanted = if is_any_sure { Handler::Sure } else { Handler::Unsure };
    let mut chosen = Vec::from_iter(processes.iter().filter(|(own, _)| *own == wanted).map(|(_, process)| process));
    let pids = BTreeSet::from_iter(chosen.iter().map(|process| process.pid));
    chosen.retain(|process| !pids.contains(&process.parent));
    chosen
}

fn handler_of(process: &Process, signal: Signal) -> Handler {
    let status = process.read("status");
    let mask = field(&status, "SigCgt").and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
    let catches = |signal: Signal| mask >> (signal as u32 - 1) & 1 == 1;
    if !catches(signal) {
        Handler::None
    } else if !catches(Signal::SIGVTALRM) {
        Handler::Sure
    } else if script_of_bash(process).is_some_and(|script| !may_trap(&script, signal)) {
        // Bash catches the signal only to run its `EXIT` trap and end.
        Handler::None
    } else {
        Handler::Unsure
    }
}

/// The command line and the script file of a process, if the process is Bash.
fn script_of_bash(process: &Process) -> Option<String> {
    let folder = format!("/proc/{}", process.pid);
    fs::read_link(format!("{folder}/exe")).ok().filter(|program| program.ends_with("bash"))?;
    // Reading a script that comes through a pipe would take its text away from Bash.
    let is_file = fs::metadata(format!("{folder}/{SCRIPT_OF_BASH}")).is_ok_and(|script| script.is_file());
    let script = if is_file { process.read(SCRIPT_OF_BASH) } else { String::new() };
    Some(process.read("cmdline").replace('\0', "\n") + &script)
}

/// Whether the script names the signal, or has a `trap` whose last word is the signal's number or a variable.
fn may_trap(script: &str, signal: Signal) -> bool {
    let name = signal.as_str().trim_start_matches("SIG");
    let number = (signal as u32).to_string();
    script.lines().filter(|line| !line.trim_start().starts_with('#')).any(|line| {
        let words = Vec::from_iter(line.split([' ', '\t', ';']).filter(|word| !word.is_empty()));
        let has_unnamed_signal = words.contains(&&*number) || words.last().is_some_and(|word| word.contains('$'));
        line.to_uppercase().contains(name) || words.contains(&"trap") && has_unnamed_signal
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_process_with_a_handler_is_warned_and_an_unsure_one_only_if_there_is_no_other() {
        use Handler::{None, Sure, Unsure};
        // Each process is the child of the one before it.
        for (chain, expected) in [
            (&[None, Sure, Sure][..], &[2][..]),
            (&[Sure, None, Sure], &[1, 3]),
            (&[Unsure, Sure], &[2]),
            (&[Unsure, Unsure, None], &[1]),
            (&[None], &[]),
        ] {
            let process = |number| {
                let (pid, parent) = (Pid::from_raw(number), Pid::from_raw(number - 1));
                Process { pid, parent, group: pid, session: pid, name: String::new(), is_running: false, cpu_ticks: 0 }
            };
            let processes = Vec::from_iter(chain.iter().copied().zip((1..).map(process)));
            assert_eq!(Vec::from_iter(recipients(&processes).iter().map(|own| own.pid.as_raw())), expected);
        }
    }

    #[test]
    fn a_script_that_traps_only_its_exit_has_no_handler() {
        for (script, expected) in [
            ("trap 'rm -r $tmp' EXIT\nsleep 10", false),
            ("# USR1 comes before the limit\ntrap cleanup EXIT", false),
            ("trap save SIGUSR2 EXIT", false),
            ("trap save usr1", true),
            ("trap '\n  save\n' SIGUSR1", true),
            ("trap save 10", true),
            ("trap save \"$signal\"", true),
        ] {
            assert_eq!(may_trap(script, Signal::SIGUSR1), expected, "{script}");
        }
    }
}
