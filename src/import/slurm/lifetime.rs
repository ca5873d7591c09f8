//! The time limit, the signal before it, and requeueing.

use super::directives::{Directives, Place};
use super::values::{limit_in_seconds, number};
use super::variables::Variables;
use gpujob_core::api::Retries;
use gpujob_core::model::task::EXIT_TRY_AGAIN;

const MAX_REQUEUES: u32 = 100;
const DEFAULT_WARNING_SECONDS: u32 = 60;
/// The signals that `runtime/srun.sh` passes on, with their numbers on Linux.
#[rustfmt::skip]
const SIGNALS: [(&str, u32); 9] = [
    ("HUP", 1), ("INT", 2), ("QUIT", 3), ("USR1", 10), ("USR2", 12), ("ALRM", 14), ("TERM", 15),
    ("URG", 23), ("XCPU", 24),
];

struct Signal {
    name: &'static str,
    is_for_shell: bool,
    seconds: u32,
}

pub fn read_limit(directives: &mut Directives) -> Result<Option<u32>, String> {
    let expected = "minutes, or a time such as 30:00, 4:00:00 or 2-12:00";
    Ok(directives.take_parsed("time", limit_in_seconds, expected)?.filter(|seconds| *seconds > 0))
}

/// Leaves `--signal` to the scripts in `runtime/`. A step's `warning` cannot replace it: that field has only two
/// signals, and does not signal the same processes as Slurm.
pub fn read_signal(
    directives: &mut Directives,
    limit: Option<u32>,
    uses_srun: bool,
    variables: &mut Variables,
) -> Result<(), String> {
    let Some(directive) = directives.take("signal") else { return Ok(()) };
    let names = SIGNALS.map(|(name, _)| name).join(", ");
    let Signal { name, is_for_shell, seconds } =
        directive.parse(parse_signal, &format!("like B:USR1@120, with one of {names}"))?;
    if limit.is_none_or(|limit| limit <= seconds) {
        directives.note(&directive, format!("not carried over: it needs a --time of more than {seconds} seconds"));
        return Ok(());
    }
    if !is_for_shell && !uses_srun {
        directives
            .note(&directive, "as under Slurm, only the tasks of srun get it; for the script's shell, put B: first");
    }
    variables.set("SBATCH_SIGNAL", format!("{}{name}@{seconds}", if is_for_shell { "B:" } else { "" }));
    Ok(())
}

fn parse_signal(text: &str) -> Option<Signal> {
    let text = text.to_ascii_uppercase();
    let (flags, rest) = text.split_once(':').unwrap_or(("", &text));
    let (signal, seconds) = match rest.split_once('@') {
        Some((signal, seconds)) => (signal, number(seconds)?),
        None => (rest, DEFAULT_WARNING_SECONDS),
    };
    let is_named =
        |(name, code): &(&str, u32)| *name == signal.trim_start_matches("SIG") || number(signal) == Some(*code);
    let (name, _) = SIGNALS.into_iter().find(is_named)?;
    let is_known = ["", "B", "R", "BR", "RB"].contains(&flags);
    if is_known { Some(Signal { name, is_for_shell: flags.contains('B'), seconds }) } else { None }
}

/// Retries only a script that asks to be requeued. `onTimeout: Continue` would also repeat a script that has given up.
pub fn read_requeue(directives: &mut Directives, variables: &mut Variables) -> Option<Retries> {
    let allowed_at: Option<Place> = directives.take("requeue").map(|directive| directive.place);
    if let Some(refusal) = directives.take("no-requeue").filter(|refusal| Some(refusal.place) >= allowed_at) {
        directives.note(&refusal, "the script still runs again if its agent is lost");
        variables.set("SBATCH_NO_REQUEUE", 1);
        return None;
    }
    Some(Retries {
        limit: Some(MAX_REQUEUES),
        backoff_seconds: Some(0),
        on_exit_codes: Some(vec![EXIT_TRY_AGAIN]),
        ..Retries::default()
    })
}
