//! Adds readings up to a task's totals.

use std::time::Duration;

use gpujob_contract::gpu::{GpuReading, GpuSample, GpuTotals};

#[derive(Default)]
pub struct Meter {
    /// `None` at first, and after a gap.
    last: Option<Round>,
    /// For each GPU.
    was_used: Vec<bool>,
    totals: GpuTotals,
    /// The sum of each reading's utilization in percent, multiplied by the milliseconds that the reading covers.
    utilization_sum: u64,
    all_idle_millis: u64,
}

struct Round {
    time: Duration,
    readings: Vec<GpuReading>,
}

impl Meter {
    /// `time` counts from any fixed moment. A round without every GPU's utilization is a gap.
    pub fn add(&mut self, time: Duration, readings: &[GpuReading]) {
        if readings.iter().any(|reading| reading.utilization_percent.is_none()) {
            return self.note_gap();
        }
        let last = self.last.replace(Round { time, readings: readings.into() });
        let millis = last.as_ref().map_or(0, |last| time.saturating_sub(last.time).as_millis() as u64);
        self.was_used.resize(readings.len(), false);
        self.all_idle_millis += millis;
        for (position, reading) in readings.iter().enumerate() {
            let utilization = reading.utilization_percent.unwrap_or_default();
            let before = last.as_ref().and_then(|last| last.readings.get(position)).unwrap_or(reading);
            self.totals.measured_millis += millis;
            self.utilization_sum += u64::from(utilization) * millis;
            let has_traffic = reading.memory_traffic_percent.is_some_and(|percent| percent > 0);
            if utilization == 0 && !has_traffic && reading.used_memory_mib == before.used_memory_mib {
                self.totals.idle_millis += millis;
            } else {
                self.was_used[position] = true;
                self.all_idle_millis = 0;
            }
            if reading.used_memory_mib > self.totals.peak_memory_mib {
                self.totals.peak_memory_mib = reading.used_memory_mib;
                self.totals.total_memory_mib = reading.total_memory_mib;
            }
        }
    }

    /// The time from the last round to the next is neither idle nor busy.
    pub fn note_gap(&mut self) {
        self.last = None;
        self.all_idle_millis = 0;
    }

    /// Gives `None` until some time has been measured.
    pub fn sample(&self) -> Option<GpuSample> {
        let measured_millis = self.totals.measured_millis;
        let rounded_mean = (self.utilization_sum + measured_millis / 2).checked_div(measured_millis)?;
        let totals = GpuTotals {
            mean_utilization_percent: rounded_mean as u32,
            never_used: self.was_used.iter().filter(|was_used| !**was_used).count() as u32,
            ..self.totals
        };
        Some(GpuSample { totals, all_idle_millis: self.all_idle_millis })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(utilization: u32, memory: u64) -> GpuReading {
        GpuReading {
            utilization_percent: Some(utilization),
            used_memory_mib: Some(memory),
            total_memory_mib: Some(80),
            memory_traffic_percent: Some(0),
        }
    }

    #[test]
    fn each_gpu_counts_for_the_time_that_its_readings_cover() {
        let mut meter = Meter::default();
        meter.add(Duration::ZERO, &[reading(0, 1), reading(0, 1)]);
        assert_eq!(meter.sample(), None);
        meter.add(Duration::from_secs(3), &[reading(100, 9), reading(0, 1)]);
        meter.add(Duration::from_secs(4), &[reading(0, 9), reading(0, 1)]);
        let totals = GpuTotals {
            measured_millis: 8000,
            idle_millis: 5000,
            mean_utilization_percent: 38,
            peak_memory_mib: Some(9),
            total_memory_mib: Some(80),
            never_used: 1,
        };
        assert_eq!(meter.sample(), Some(GpuSample { totals, all_idle_millis: 1000 }));
    }

    #[test]
    fn any_use_of_memory_or_a_gap_ends_the_idle_time_and_a_gap_is_not_measured() {
        let unknown = GpuReading { utilization_percent: None, ..reading(0, 2) };
        let mut meter = Meter::default();
        meter.add(Duration::ZERO, &[reading(0, 1)]);
        for (second, reading, all_idle_seconds, measured_seconds) in [
            (1, reading(0, 1), 1, 1),
            (2, reading(0, 1), 2, 2),
            (3, reading(0, 2), 0, 3),
            (4, reading(0, 2), 1, 4),
            (5, unknown, 0, 4),
            (60, reading(0, 2), 0, 4),
            (61, reading(0, 2), 1, 5),
            (62, GpuReading { memory_traffic_percent: Some(3), ..reading(0, 2) }, 0, 6),
        ] {
            meter.add(Duration::from_secs(second), &[reading]);
            let sample = meter.sample().unwrap();
            assert_eq!(sample.all_idle_millis / 1000, all_idle_seconds, "second {second}");
            assert_eq!(sample.totals.measured_millis / 1000, measured_seconds, "second {second}");
        }
    }
}
