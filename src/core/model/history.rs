//! What the controller remembers apart from the jobs. It is stored as JSON in the ConfigMap `NAME-history`.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::ids::{AgentId, JobUid};
use super::time::{Moment, hours};

const DAYS_KEPT: u32 = 400;
/// These limits keep `History` below 800 KiB. A row is one GPU model of one namespace on one day.
const MAX_ROWS: usize = 5000;
/// The rows of held and of idle time together. This limit takes effect only where names are very long.
const MAX_BYTES_OF_ROWS: usize = 640 << 10;
/// What a row takes besides its two names: the number, and the JSON around them.
const BYTES_AROUND_NAMES: usize = 30;
const MAX_AVERAGES: usize = 1000;
const MAX_MODEL_LENGTH: usize = 32;
/// Smaller averages are dropped, since they no longer change the order of the queue.
const SMALLEST_AVERAGE: f64 = 1e-6;
const DAY_MILLISECONDS: i64 = 86_400_000;

type ByModel = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct History {
    /// The Unix time up to which GPU use has been counted.
    pub counted_until: i64,
    /// The average number of GPUs that each namespace has held, with exponentially less weight on older use.
    pub average_gpus: BTreeMap<String, f64>,
    /// By the day in UTC, then by namespace, then by GPU model.
    pub gpu_seconds: BTreeMap<String, BTreeMap<String, ByModel>>,
    /// The part of `gpu_seconds` in which the GPUs were measured and idle.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub idle_gpu_seconds: BTreeMap<String, BTreeMap<String, ByModel>>,
    pub quarantines: Quarantines,
    /// This includes those that have lately ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu_quarantines: Vec<GpuQuarantine>,
    /// The Unix time at which each leaked volume was noticed, by the UID of its vanished job.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub leaked_volumes: LeakedVolumes,
    #[serde(flatten)]
    pub first_uses: FirstUses,
    /// The controller's flags, so that the command line can put the queue in the same order.
    pub rules: Option<StoredRules>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct StoredRules {
    pub drain_after_seconds: u32,
    /// 0 means never.
    pub promote_after_hours: u32,
    pub min_run_seconds: u32,
    /// 0 means that past use does not count.
    pub share_half_life_hours: u32,
}

/// The namespace that first used, and so owns, each Unix user and each image pulled with credentials.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct FirstUses {
    /// The owning namespace, by the user's name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub users: BTreeMap<String, String>,
    /// The owning namespace, by image name without tag. The name `*` means every image, and the owner `*` several.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub private_images: BTreeMap<String, String>,
    /// When each namespace was created, in Unix time. A different time shows that a new namespace has taken the name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub namespaces_created: BTreeMap<String, i64>,
}

pub type LeakedVolumes = BTreeMap<JobUid, i64>;

pub type Quarantines = BTreeMap<AgentId, Quarantine>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Quarantine {
    /// In Unix time.
    pub until: i64,
}

impl Quarantine {
    pub fn until(&self) -> Moment {
        Moment(self.until.saturating_mul(1000))
    }
}

/// Keeps steps with GPUs off an agent on which a task has reported a bad GPU.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuQuarantine {
    pub agent_id: AgentId,
    pub host: String,
    /// The task's namespace, whose steps wait rather than use the agent's GPUs.
    pub namespace: String,
    /// Other namespaces avoid the agent's GPUs too, with the steps that can run elsewhere.
    pub is_for_all: bool,
    /// A clause, such as "the GPU at 00000000:3B:00.0 is missing".
    pub cause: String,
    /// In Unix time.
    pub until: i64,
    /// How many quarantines for this agent and namespace came shortly before this one.
    pub repeats: u32,
}

impl GpuQuarantine {
    pub fn until(&self) -> Moment {
        Moment(self.until.saturating_mul(1000))
    }
}

/// Some GPUs that a namespace has held for some time.
pub struct Use<'a> {
    pub namespace: &'a str,
    pub model: &'a str,
    pub gpus: u64,
    pub from: Moment,
    pub until: Moment,
}

/// GPUs multiplied by the seconds for which they were idle, since the last count.
pub struct IdleUse<'a> {
    pub namespace: &'a str,
    pub model: &'a str,
    pub gpu_seconds: u64,
}

pub fn day_of(moment: Moment) -> Date {
    moment.stamp().0.to_zoned(TimeZone::UTC).date()
}

/// The model's name is cut and filtered to bound the stored size, since an agent's attribute can be any text.
fn stored_name_of(model: &str) -> String {
    let is_plain = |character: &char| character.is_ascii_alphanumeric() || " _.,/-".contains(*character);
    model.chars().filter(is_plain).take(MAX_MODEL_LENGTH).collect()
}

fn stored_size_of(day: &BTreeMap<String, ByModel>) -> usize {
    let of_namespace = |(namespace, models): (&String, &ByModel)| -> usize {
        models.keys().map(|model| namespace.len() + model.len() + BYTES_AROUND_NAMES).sum()
    };
    day.iter().map(of_namespace).sum()
}

impl History {
    pub fn counted_until(&self) -> Moment {
        Moment(self.counted_until.saturating_mul(1000))
    }

    /// Adds the GPU use between `counted_until` and `now`. Without a `half_life`, no averages are kept.
    pub fn count<'a>(&mut self, uses: impl Iterator<Item = Use<'a>>, now: Moment, half_life: Option<Duration>) {
        let now = Moment::from(&now.stamp());
        let start = self.counted_until().max(now - hours(24 * DAYS_KEPT));
        let weight_of = |time: Moment| match half_life {
            Some(half_life) => 0.5_f64.powf(now.since(time).div_duration_f64(half_life)),
            None => 0.0,
        };
        for average in self.average_gpus.values_mut() {
            *average *= weight_of(start);
        }
        for whole in uses {
            let part = Use { from: whole.from.max(start), until: whole.until.min(now), ..whole };
            if part.gpus > 0 && part.from < part.until {
                *self.average_gpus.entry(part.namespace.into()).or_default() +=
                    part.gpus as f64 * (weight_of(part.until) - weight_of(part.from));
                self.add_to_days(&part);
            }
        }
        self.counted_until = now.0 / 1000;
        self.trim_averages();
        self.trim_days(now);
    }

    /// Adds idle time to the held time that `count` has counted up to `now`. No day gets more idle than held time: what
    /// today has no room for was measured before midnight, and what yesterday has no room for either is dropped.
    pub fn count_idle<'a>(&mut self, uses: impl Iterator<Item = IdleUse<'a>>, now: Moment) {
        let days = [now, now - hours(24)].map(|moment| day_of(moment).to_string());
        for IdleUse { namespace, model, gpu_seconds } in uses {
            let model = stored_name_of(model);
            let mut left = gpu_seconds;
            for day in &days {
                let held = self.gpu_seconds.get(day).and_then(|namespaces| namespaces.get(namespace)?.get(&model));
                if let Some(held) = held
                    && left > 0
                {
                    let models = self.idle_gpu_seconds.entry(day.clone()).or_default().entry(namespace.into());
                    let idle = models.or_default().entry(model.clone()).or_default();
                    let added = left.min(held.saturating_sub(*idle));
                    *idle += added;
                    left -= added;
                }
            }
        }
        self.trim_days(now);
    }

    fn add_to_days(&mut self, used: &Use) {
        let model = stored_name_of(used.model);
        let mut from = used.from;
        while from < used.until {
            let next_day = Moment((from.0.div_euclid(DAY_MILLISECONDS) + 1) * DAY_MILLISECONDS);
            let day = self.gpu_seconds.entry(day_of(from).to_string()).or_default();
            let seconds = day.entry(used.namespace.into()).or_default().entry(model.clone()).or_default();
            *seconds = seconds.saturating_add(used.gpus.saturating_mul(used.until.min(next_day).since(from).as_secs()));
            from = next_day;
        }
    }

    fn trim_averages(&mut self) {
        self.average_gpus.retain(|_, average| average.is_finite() && *average >= SMALLEST_AVERAGE);
        if self.average_gpus.len() > MAX_AVERAGES {
            let mut largest: Vec<(String, f64)> = std::mem::take(&mut self.average_gpus).into_iter().collect();
            largest.sort_by(|(_, one), (_, other)| other.total_cmp(one));
            self.average_gpus.extend(largest.into_iter().take(MAX_AVERAGES));
        }
    }

    fn trim_days(&mut self, now: Moment) {
        self.gpu_seconds = self.gpu_seconds.split_off(&day_of(now - hours(24 * DAYS_KEPT)).to_string());
        self.idle_gpu_seconds.retain(|day, _| self.gpu_seconds.contains_key(day));
        let rows_of = |day: &BTreeMap<String, ByModel>| day.values().map(ByModel::len).sum::<usize>();
        let mut rows: usize = self.gpu_seconds.values().map(rows_of).sum();
        let mut bytes: usize =
            self.gpu_seconds.values().chain(self.idle_gpu_seconds.values()).map(stored_size_of).sum();
        while (rows > MAX_ROWS || bytes > MAX_BYTES_OF_ROWS)
            && let Some((day, oldest)) = self.gpu_seconds.pop_first()
        {
            rows -= rows_of(&oldest);
            bytes -= stored_size_of(&oldest) + self.idle_gpu_seconds.remove(&day).as_ref().map_or(0, stored_size_of);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::seconds;

    /// The start of 2027-01-15 in UTC.
    const MIDNIGHT: Moment = Moment(1_799_971_200_000);

    fn held(namespace: &str, from: Moment, until: Moment) -> Use<'_> {
        Use { namespace, model: "a100", gpus: 2, from, until }
    }

    #[test]
    fn a_use_is_split_at_midnight_and_never_counted_twice() {
        let mut history = History::default();
        let start = MIDNIGHT - seconds(10);
        for until in [MIDNIGHT + seconds(5), MIDNIGHT + seconds(30)] {
            history.count([held("team", start, until)].into_iter(), until, None);
        }
        let days: Vec<_> = history.gpu_seconds.iter().map(|(day, all)| (day.as_str(), all["team"]["a100"])).collect();
        assert_eq!(days, [("2027-01-14", 20), ("2027-01-15", 60)]);
        assert!(history.average_gpus.is_empty());
    }

    #[test]
    fn idle_time_never_exceeds_the_held_time_of_its_day() {
        let now = MIDNIGHT + seconds(5);
        for (gpu_seconds, expected) in [(8, &[8][..]), (24, &[14, 10]), (u64::MAX, &[20, 10])] {
            let mut history = History::default();
            history.count([held("team", MIDNIGHT - seconds(10), now)].into_iter(), now, None);
            let idle = |namespace| IdleUse { namespace, model: "a100", gpu_seconds };
            history.count_idle([idle("team"), idle("holds-nothing")].into_iter(), now);
            let rows = history.idle_gpu_seconds.values().flat_map(BTreeMap::values).flat_map(ByModel::values);
            assert_eq!(Vec::from_iter(rows.copied()), expected);
        }
    }

    #[test]
    fn an_average_gets_halfway_in_one_half_life() {
        let half_life = Some(hours(10));
        let mut history = History::default();
        history.count([held("team", MIDNIGHT - hours(10), MIDNIGHT)].into_iter(), MIDNIGHT, half_life);
        assert_eq!(history.average_gpus["team"], 1.0);
        history.count([].into_iter(), MIDNIGHT + hours(10), half_life);
        assert_eq!(history.average_gpus["team"], 0.5);
    }

    #[test]
    fn the_oldest_days_go_to_keep_it_within_a_config_map() {
        let namespaces: Vec<String> = (0..1500).map(|number| format!("{number:063}")).collect();
        let model = "\u{1}m".repeat(500);
        let long = |namespace| Use { model: &model, gpus: 1 << 30, ..held(namespace, MIDNIGHT - hours(240), MIDNIGHT) };
        let mut history = History::default();
        history.count(namespaces.iter().map(String::as_str).map(long), MIDNIGHT, Some(hours(1)));
        assert_eq!(Vec::from_iter(history.gpu_seconds.keys()), ["2027-01-12", "2027-01-13", "2027-01-14"]);
        assert!(serde_json::to_vec(&history).unwrap().len() < 800 << 10);

        let idle = |namespace| IdleUse { namespace, model: &model, gpu_seconds: u64::MAX };
        history.count_idle(namespaces.iter().map(String::as_str).map(idle), MIDNIGHT);
        assert_eq!(Vec::from_iter(history.gpu_seconds.keys()), ["2027-01-13", "2027-01-14"]);
        assert_eq!(Vec::from_iter(history.idle_gpu_seconds.keys()), ["2027-01-14"]);
        assert!(serde_json::to_vec(&history).unwrap().len() < 800 << 10);
    }
}
