//! Puts a tally into words.

use super::tally::{Shape, Tally};
use crate::api::GpuUse;

/// Figures that cover at least this much of the time are given without a remark.
const ENOUGH_COVERAGE_PERCENT: u128 = 90;
/// The first reading takes a moment and times are in whole seconds, so this much of each GPU's time may lack readings.
const EXPECTED_GAP_SECONDS: u64 = 3;
const MIB_PER_GIB: u64 = 1024;

/// Such as `8 GPUs for 6 h, 12% busy; 7 were never used; peak 9 of 80 GiB`.
pub fn receipt(tally: &Tally) -> String {
    let held = held(tally);
    if tally.running_tasks > 0 {
        let ended = tally.without_live_tasks();
        if ended.tasks == 0 {
            return format!("{held}; use is given when a task ends");
        }
        return format!("{held}; already ended: {}", receipt(&ended));
    }
    let Some(measured) = &tally.measured else { return format!("{held}; use was not measured") };
    let mut clauses = vec![format!("{held}, {} busy", utilization(measured))];
    clauses.extend(never_used(tally, measured.never_used.into()));
    clauses.extend(peak(measured));
    clauses.extend(coverage(tally, measured));
    clauses.join("; ")
}

fn held(tally: &Tally) -> String {
    if tally.untimed_tasks > 0 {
        return tasks_and_gpus(tally);
    }
    let gpus = counted(tally.gpus, "GPU");
    let so_far = if tally.running_tasks > 0 { " so far" } else { "" };
    let mean_time = time(tally.held_seconds / tally.gpus.max(1));
    match (tally.shape, tally.gpus_per_task) {
        _ if tally.tasks == 1 => format!("{gpus} for {mean_time}{so_far}"),
        (Shape::Gang { attempts: ..=1 }, _) => {
            format!("{gpus} in {} for {mean_time}{so_far}", counted(tally.tasks, "task"))
        }
        (Shape::Gang { attempts }, _) => {
            format!("{}, {} in {attempts} attempts{so_far}", tasks_and_gpus(tally), gpu_time(tally.held_seconds))
        }
        (Shape::Attempts, Some(each)) => {
            let total_time = time(tally.held_seconds / each.max(1));
            format!("{} for {total_time} in {}{so_far}", counted(each, "GPU"), counted(tally.tasks, "attempt"))
        }
        _ => format!("{}, {}{so_far}", tasks_and_gpus(tally), gpu_time(tally.held_seconds)),
    }
}

fn tasks_and_gpus(tally: &Tally) -> String {
    let tasks = counted(tally.tasks, "task");
    match tally.gpus_per_task {
        Some(each) => format!("{tasks} of {}", counted(each, "GPU")),
        None => format!("{tasks} with {} in all", counted(tally.gpus, "GPU")),
    }
}

fn utilization(measured: &GpuUse) -> String {
    if measured.mean_utilization_percent == 0 && measured.idle_seconds < measured.measured_seconds {
        return "under 1%".into();
    }
    format!("{}%", measured.mean_utilization_percent)
}

fn never_used(tally: &Tally, unused: u64) -> Option<String> {
    if unused == 0 {
        return None;
    }
    let predicate = if unused == 1 { "was never used" } else { "were never used" };
    let held_all_at_once = tally.tasks == 1 || matches!(tally.shape, Shape::Gang { attempts: ..=1 });
    Some(if tally.gpus == 1 {
        format!("it {predicate}")
    } else if held_all_at_once {
        format!("{} {predicate}", number(unused))
    } else if tally.gpus_per_task == Some(1) {
        let tasks = counted(unused, if tally.shape == Shape::Attempts { "attempt" } else { "task" });
        format!("{tasks} never used {} GPU", if unused == 1 { "its" } else { "their" })
    } else {
        format!("{} of their {} GPUs {predicate}", number(unused), number(tally.gpus))
    })
}

fn peak(measured: &GpuUse) -> Option<String> {
    let peak = measured.peak_memory_mib?;
    let gibibytes = |mebibytes: u64| rounded(mebibytes as f64 / MIB_PER_GIB as f64);
    Some(match measured.total_memory_mib {
        Some(total) if peak < MIB_PER_GIB => format!("peak {peak} MiB of {} GiB", gibibytes(total)),
        Some(total) => format!("peak {} of {} GiB", gibibytes(peak), gibibytes(total)),
        None if peak < MIB_PER_GIB => format!("peak {peak} MiB"),
        None => format!("peak {} GiB", gibibytes(peak)),
    })
}

fn coverage(tally: &Tally, measured: &GpuUse) -> Option<String> {
    if tally.untimed_tasks > 0 {
        return Some(format!("these figures cover only {}", gpu_time(measured.measured_seconds)));
    }
    let gap = tally.held_seconds.saturating_sub(measured.measured_seconds);
    if gap <= tally.gpus.saturating_mul(EXPECTED_GAP_SECONDS) {
        return None;
    }
    match u128::from(measured.measured_seconds) * 100 / u128::from(tally.held_seconds) {
        ENOUGH_COVERAGE_PERCENT.. => None,
        0 => Some("these figures cover under 1% of the time".into()),
        percent => Some(format!("these figures cover {percent}% of the time")),
    }
}

fn time(seconds: u64) -> String {
    match seconds {
        0..60 => format!("{seconds} s"),
        60..3600 => format!("{} min", seconds / 60),
        _ => format!("{} h", rounded(seconds as f64 / 3600.0)),
    }
}

fn gpu_time(seconds: u64) -> String {
    match seconds {
        0..60 => counted(seconds, "GPU-second"),
        60..3600 => counted(seconds / 60, "GPU-minute"),
        _ => {
            let hours = rounded(seconds as f64 / 3600.0);
            format!("{hours} GPU-hour{}", if hours == "1" { "" } else { "s" })
        }
    }
}

/// Keeps one decimal below ten, unless that is zero.
fn rounded(value: f64) -> String {
    if value < 10.0 { ((value * 10.0).round() / 10.0).to_string() } else { number(value.round() as u64) }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// Separates thousands with commas.
fn number(value: u64) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", number(value / 1000), value % 1000) }
}
