//! GPU-hours from the history. `gpujob usage -o json` prints these types.

use std::collections::BTreeMap;

use jiff::civil::Date;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::Serialize;

use super::text::sanitize;
use crate::model::history::History;

#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// The first day that was asked for, in UTC.
    pub since: String,
    pub counted_until: Option<Time>,
    pub gpu_hours: f64,
    pub namespaces: BTreeMap<String, f64>,
    pub models: BTreeMap<String, f64>,
    pub days: BTreeMap<String, f64>,
    pub idle: IdleHours,
    pub rows: Vec<Row>,
}

/// The part of the GPU-hours in which the GPUs were measured and idle. Where no idle time was measured there is no
/// figure, since the history does not tell GPUs that were busy from those that were not measured.
#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IdleHours {
    pub gpu_hours: Option<f64>,
    pub namespaces: BTreeMap<String, f64>,
    pub models: BTreeMap<String, f64>,
    pub days: BTreeMap<String, f64>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "UsageRow")]
pub struct Row {
    pub day: String,
    pub namespace: String,
    pub model: String,
    pub gpu_seconds: u64,
    /// `None` if no idle time was measured.
    pub idle_gpu_seconds: Option<u64>,
}

impl Usage {
    /// Counts every namespace, unless `only_namespace` is given.
    pub fn new(history: &History, since: Date, only_namespace: Option<&str>) -> Self {
        let counted_until = (history.counted_until > 0).then(|| history.counted_until().stamp());
        let mut usage = Self { since: since.to_string(), counted_until, ..Self::default() };
        for (day, namespaces) in history.gpu_seconds.range(since.to_string()..) {
            for (namespace, models) in namespaces {
                if only_namespace.is_some_and(|only| only != namespace) {
                    continue;
                }
                for (model, &gpu_seconds) in models {
                    let idle_seconds = history.idle_gpu_seconds.get(day).and_then(|day| day.get(namespace)?.get(model));
                    usage.add(Row {
                        day: sanitize(day),
                        namespace: sanitize(namespace),
                        model: sanitize(model),
                        gpu_seconds,
                        idle_gpu_seconds: idle_seconds.map(|idle| gpu_seconds.min(*idle)),
                    });
                }
            }
        }
        usage
    }

    fn add(&mut self, row: Row) {
        let hours = row.gpu_seconds as f64 / 3600.0;
        self.gpu_hours += hours;
        *self.namespaces.entry(row.namespace.clone()).or_default() += hours;
        *self.models.entry(row.model.clone()).or_default() += hours;
        *self.days.entry(row.day.clone()).or_default() += hours;
        self.idle.add(&row);
        self.rows.push(row);
    }
}

impl IdleHours {
    fn add(&mut self, row: &Row) {
        let Some(seconds) = row.idle_gpu_seconds else { return };
        let hours = seconds as f64 / 3600.0;
        *self.gpu_hours.get_or_insert_default() += hours;
        *self.namespaces.entry(row.namespace.clone()).or_default() += hours;
        *self.models.entry(row.model.clone()).or_default() += hours;
        *self.days.entry(row.day.clone()).or_default() += hours;
    }
}
