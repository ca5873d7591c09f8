//! Checks a task's readings of its GPUs, and sums them up. The step can forge the readings.

use super::protocol::{GpuUsage, OneGpu};
use gpujob_contract::gpu::{GpuReading, LiveGpus};
use gpujob_core::api::MAX_MEMORY_MIB;
use gpujob_core::model::text;
use gpujob_edges::mesos::sandbox::gpus::GpusFile;

/// The executor replaces the file every 1 to 10 seconds while it has readings, so older ones are not shown as live.
const MAX_AGE_SECONDS: f64 = 60.0;

const NO_FILE: &str = "the task has left no readings; it has only just started, runs its image's entrypoint, or was \
                       launched by an earlier release";
const NO_READINGS: &str = "there are no current readings";
const FORGED: &str = "the step has overwritten the readings in .gpujob.task";

pub fn unknown(problem: &str) -> GpuUsage {
    GpuUsage { problem: Some(text::line(problem)), ..GpuUsage::default() }
}

/// `agent_time` is the Unix time by the agent's clock, if the agent has told it.
pub fn of_file(file: GpusFile, gpus: u32, agent_time: Option<f64>) -> GpuUsage {
    let (content, modified) = match file {
        GpusFile::Missing => return unknown(NO_FILE),
        GpusFile::Malformed => return unknown(FORGED),
        GpusFile::Read { content, modified } => (content, modified),
    };
    if content.readings.is_empty() {
        return unknown(content.problem.as_deref().unwrap_or(NO_READINGS));
    }
    if content.readings.len() != gpus as usize || !content.readings.iter().all(is_possible) {
        return unknown(FORGED);
    }
    if agent_time.is_some_and(|now| now - modified as f64 > MAX_AGE_SECONDS) {
        return unknown(NO_READINGS);
    }
    sum_up(&content)
}

fn is_possible(reading: &GpuReading) -> bool {
    reading.utilization_percent <= Some(100)
        && reading.used_memory_mib.max(reading.total_memory_mib) <= Some(MAX_MEMORY_MIB)
}

/// `content` must have readings.
fn sum_up(content: &LiveGpus) -> GpuUsage {
    let LiveGpus { readings, problem, sample } = content;
    let total_percent: Option<u32> = readings.iter().map(|reading| reading.utilization_percent).sum();
    let fullest = readings.iter().max_by_key(|reading| reading.used_memory_mib);
    let idle_seconds = sample.map(|sample| sample.all_idle_millis / 1000);
    let one_gpu = |reading: &GpuReading| OneGpu {
        utilization_percent: reading.utilization_percent,
        used_memory_mib: reading.used_memory_mib,
        total_memory_mib: reading.total_memory_mib,
    };
    GpuUsage {
        // Round up, so that 0% means that no GPU is busy.
        utilization_percent: total_percent.map(|total| total.div_ceil(readings.len() as u32)),
        used_memory_mib: fullest.and_then(|reading| reading.used_memory_mib),
        total_memory_mib: fullest.and_then(|reading| reading.total_memory_mib),
        idle_seconds: if total_percent.is_some() { idle_seconds } else { None },
        readings: readings.iter().map(one_gpu).collect(),
        problem: problem.as_deref().map(text::line),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn reading(percent: Option<u32>, used: u64) -> Value {
        json!({"utilization_percent": percent, "used_memory_mib": used, "total_memory_mib": 8000})
    }

    fn of_two_gpus(content: Value, agent_time: Option<f64>) -> GpuUsage {
        of_file(GpusFile::Read { content: serde_json::from_value(content).unwrap(), modified: 1000 }, 2, agent_time)
    }

    #[test]
    fn a_task_shows_its_mean_utilization_and_its_fullest_gpu_and_is_idle_only_if_every_gpu_is_measured() {
        for (first, second, idle_millis, utilization, idle_seconds) in [
            (Some(90), Some(10), 0, Some(50), Some(0)),
            (Some(1), Some(0), 0, Some(1), Some(0)),
            (Some(0), Some(0), 61_900, Some(0), Some(61)),
            (Some(0), None, 61_900, None, None),
        ] {
            let readings = [reading(first, 700), reading(second, 3)];
            let usage = of_two_gpus(json!({"readings": readings, "sample": {"all_idle_millis": idle_millis}}), None);
            assert_eq!((usage.utilization_percent, usage.idle_seconds), (utilization, idle_seconds));
            assert_eq!((usage.used_memory_mib, usage.total_memory_mib), (Some(700), Some(8000)));
            assert_eq!(usage.readings[1].utilization_percent, second);
        }
    }

    #[test]
    fn readings_that_are_old_or_impossible_are_unknown_and_a_problem_is_one_short_line() {
        let good = reading(Some(5), 5);
        let sample = json!({"all_idle_millis": 5000});
        for (content, agent_time, problem) in [
            (json!({"problem": "no\x1b[2J\ntool", "sample": sample}), 9000.0, "no [2J tool"),
            (json!({"problem": "x".repeat(9000)}), 1000.0, &("x".repeat(597) + "...")),
            (json!({}), 1000.0, NO_READINGS),
            (json!({"readings": [good, good], "sample": sample}), 1061.0, NO_READINGS),
            (json!({"readings": [good, good, good]}), 1000.0, FORGED),
            (json!({"readings": [good, reading(Some(u32::MAX), 5)]}), 1000.0, FORGED),
            (json!({"readings": [good, reading(Some(5), u64::MAX)]}), 1000.0, FORGED),
        ] {
            let expected = GpuUsage { problem: Some(problem.into()), ..GpuUsage::default() };
            assert_eq!(of_two_gpus(content, Some(agent_time)), expected);
        }
    }
}
