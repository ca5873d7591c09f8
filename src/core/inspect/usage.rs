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
    pub rows: Vec<Row>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "UsageRow")]
pub struct Row {
    pub day: String,
    pub namespace: String,
    pub model: String,
    pub gpu_seconds: u64,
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
                    usage.add(Row {
                        day: sanitize(day),
                        namespace: sanitize(namespace),
                        model: sanitize(model),
                        gpu_seconds,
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
        self.rows.push(row);
    }
}
