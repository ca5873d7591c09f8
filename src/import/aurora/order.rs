//! Sorts the processes of an Aurora task, since a step can need only earlier steps.

use std::collections::{BTreeMap, BTreeSet};

use super::process::Process;
use crate::shared::fields::Fields;
use gpujob_core::api::FieldError;

/// A process that has no place in the sequence yet.
struct Pending {
    process: Process,
    /// The names of the pending processes that must end before this one starts.
    waits_for: BTreeSet<String>,
    /// The positions in the sequence of the processes that must end first.
    needs: BTreeSet<usize>,
}

impl Pending {
    fn is_ready(&self) -> bool {
        self.waits_for.is_empty()
    }
}

pub struct Order {
    pub sequence: Vec<Process>,
    /// For each process, the positions of the processes that must end first.
    pub all_needs: Vec<BTreeSet<usize>>,
    some_could_overlap: bool,
}

/// A topological sort by the task's `constraints`, with the final processes last. Ephemeral processes are left out.
pub fn order(processes: Vec<Process>, task: &mut Fields) -> Result<Order, FieldError> {
    let mut pending = read_constraints(processes, task)?;
    let mut sequence = Vec::new();
    let mut all_needs = Vec::new();
    let mut some_could_overlap = false;
    while !pending.is_empty() {
        let Some(position) = next_position(&pending) else {
            return Err(task.error("constraints", "the order has a cycle"));
        };
        let Pending { process, needs, .. } = pending.remove(position);
        let another_is_ready =
            pending.iter().any(|other| other.is_ready() && other.process.is_final == process.is_final);
        // An ephemeral process is left out, so the processes that wait for it inherit its needs.
        let stands_for = if process.is_ephemeral { needs.clone() } else { BTreeSet::from([sequence.len()]) };
        for other in &mut pending {
            if other.waits_for.remove(&process.name) {
                other.needs.extend(&stands_for);
            }
        }
        if process.is_ephemeral {
            process.fields.leave_out(format!(
                "{:?} is ephemeral, and as a step could hold up the job for ever; start it within the step it serves",
                process.name
            ));
            continue;
        }
        if another_is_ready {
            some_could_overlap = true;
        }
        sequence.push(process);
        all_needs.push(needs);
    }
    Ok(Order { sequence, all_needs, some_could_overlap })
}

/// Puts the processes in the order of their steps.
pub fn sort(processes: Vec<Process>, task: &mut Fields, is_parallel: bool) -> Result<Vec<Process>, FieldError> {
    let Order { mut sequence, all_needs, some_could_overlap } = order(processes, task)?;
    // Zero means no limit.
    let max_concurrency = task.take::<u32>("max_concurrency")?.unwrap_or(0);
    if !some_could_overlap || max_concurrency == 1 {
        return Ok(sequence);
    }
    if !is_parallel {
        let names: Vec<_> = sequence.iter().map(|process| process.name.as_str()).collect();
        let note = format!(
            "those that ran side by side now run in turn: {}; --parallel keeps them side by side",
            names.join(", ")
        );
        task.note("processes", note);
        return Ok(sequence);
    }
    task.note(
        "processes",
        "run side by side as steps, but each asks for all of the task's resources, and starts when those are free; \
         lower each step's resources, and join processes that talk to each other into one step",
    );
    if max_concurrency > 1 {
        task.note("max_concurrency", "not carried over: every step whose needs are met runs");
    }
    set_needs(&mut sequence, all_needs);
    Ok(sequence)
}

/// Sets each process's `needs`. A final process that has none gets every ordinary process that no other needs.
fn set_needs(sequence: &mut [Process], all_needs: Vec<BTreeSet<usize>>) {
    let needed: BTreeSet<usize> = all_needs.iter().flatten().copied().collect();
    let is_last_ordinary = |position: &usize| !sequence[*position].is_final && !needed.contains(position);
    let last_ordinary: BTreeSet<usize> = (0..sequence.len()).filter(is_last_ordinary).collect();
    for (process, needs) in sequence.iter_mut().zip(all_needs) {
        process.needs = Some(if process.is_final && needs.is_empty() { last_ordinary.clone() } else { needs });
    }
}

/// Chooses the next ready process: ephemeral processes first, so that those waiting for them become ready, and final
/// processes last. Ties go by the written order.
fn next_position(pending: &[Pending]) -> Option<usize> {
    let ready = pending.iter().enumerate().filter(|(_, entry)| entry.is_ready());
    let (position, _) = ready.min_by_key(|(_, entry)| (entry.process.is_final, !entry.process.is_ephemeral))?;
    Some(position)
}

/// Pairs each process with those that the task's `constraints` put directly before it.
fn read_constraints(processes: Vec<Process>, task: &mut Fields) -> Result<Vec<Pending>, FieldError> {
    let mut by_name = BTreeMap::new();
    for process in &processes {
        if by_name.insert(&process.name, process).is_some() {
            return Err(process.fields.error("name", format!("repeats {:?}", process.name)));
        }
    }
    let mut predecessors: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for mut constraint in task.objects("constraints")? {
        let order: Vec<String> = constraint.take("order")?.unwrap_or_default();
        let mut previous: Option<&Process> = None;
        for name in order {
            let Some(&process) = by_name.get(&name) else {
                return Err(constraint.error("order", format!("there is no process {name:?}")));
            };
            if let Some(previous) = previous {
                if previous.is_final != process.is_final {
                    return Err(constraint.error("order", "mixes final processes with others"));
                }
                predecessors.entry(name).or_default().insert(previous.name.clone());
            }
            previous = Some(process);
        }
    }
    let mut pending = Vec::new();
    for process in processes {
        let waits_for = predecessors.remove(&process.name).unwrap_or_default();
        pending.push(Pending { process, waits_for, needs: BTreeSet::new() });
    }
    Ok(pending)
}
