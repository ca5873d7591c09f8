//! Gathers the outputs of a job's steps and indexes into one table.
//!
//! Status has the outputs of the latest run's steps that are no arrays. Only the store has all others.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::access::protocol::{Results, ResultsQuery};
use crate::access::{ErrorKind, status_of};
use crate::connect::{Gateway, Kubernetes};
use gpujob_core::api::JobStatus;
use gpujob_core::model::objects::JobObject;

/// `status --outputs -o json` prints these, so their fields never change. The texts are as the step wrote them.
#[skip_serializing_none]
#[derive(Default, Serialize)]
pub struct OutputRow {
    pub step: String,
    pub index: Option<u32>,
    /// `$GPUJOB_VALUE`
    pub value: Option<String>,
    pub outputs: BTreeMap<String, String>,
}

pub struct Request<'a> {
    pub job: &'a str,
    pub step: Option<&'a str>,
    /// The default is the latest.
    pub run: Option<u32>,
}

/// The rows are in the order of the steps, and then of the indexes.
pub async fn read(kubernetes: &Kubernetes, request: &Request<'_>) -> Result<Vec<OutputRow>> {
    let job = kubernetes.job_if_any(request.job).await?;
    let Some(job) = &job else {
        kubernetes.refuse_service(request.job).await?;
        return read_stored_run(kubernetes, request).await;
    };
    let status = status_of(job)?;
    match request.run {
        Some(run) if run > status.run => bail!("{} has no run {run}; its latest is {}", request.job, status.run),
        Some(run) if run < status.run => read_stored_run(kubernetes, request).await,
        _ => read_latest_run(kubernetes, request, job, status).await,
    }
}

async fn read_latest_run(
    kubernetes: &Kubernetes,
    request: &Request<'_>,
    job: &JobObject,
    status: &JobStatus,
) -> Result<Vec<OutputRow>> {
    check_step(request, status.steps.iter().map(|step| step.name.as_str()).collect())?;
    let declared = job.spec.as_ref().map_or(&[][..], |spec| &spec.steps);
    let mut gateway = None;
    let mut rows = Vec::new();
    for step in status.steps.iter().filter(|step| request.step.is_none_or(|name| name == step.name)) {
        let has_outputs = declared.iter().any(|declared| declared.name == step.name && declared.outputs.is_some());
        if !step.outputs.is_empty() {
            rows.push(OutputRow { step: step.name.clone(), outputs: step.outputs.clone(), ..OutputRow::default() });
        } else if has_outputs && !step.completed_indexes.is_empty() {
            if gateway.is_none() {
                gateway = Gateway::of_server(kubernetes).await;
            }
            let gateway = gateway.as_ref().context(NO_SERVER)?;
            let query = ResultsQuery {
                uid: Some(job.job.uid.clone()),
                step: Some(step.name.clone()),
                ..ResultsQuery::default()
            };
            let of_step = rows_of(&step.name, gateway.results(request.job, query).await?);
            let missing = (step.completed_indexes.count() as usize).saturating_sub(of_step.len());
            if missing > 0 {
                kubernetes
                    .events
                    .note(format!("warning: the store lacks the outputs of {missing} of the indexes of {}", step.name));
            }
            rows.extend(of_step);
        }
    }
    Ok(rows)
}

const NO_SERVER: &str =
    "those outputs are in the store, and the cluster has no gpujob server to read it (in Helm, server.enabled)";

async fn read_stored_run(kubernetes: &Kubernetes, request: &Request<'_>) -> Result<Vec<OutputRow>> {
    let Some(gateway) = Gateway::of_server(kubernetes).await else {
        kubernetes.job(request.job).await?;
        bail!(NO_SERVER);
    };
    let of_run = ResultsQuery { run: request.run, ..ResultsQuery::default() };
    let Results { uid, run, steps, .. } = match gateway.results(request.job, of_run).await {
        Err(error) if error.kind == ErrorKind::NotFound => {
            kubernetes.job(request.job).await?;
            return Err(error.into());
        }
        results => results?,
    };
    ensure!(!steps.is_empty(), "the store has nothing of run {run} of {}", request.job);
    check_step(request, steps.iter().map(String::as_str).collect())?;
    let mut rows = Vec::new();
    for step in steps.iter().filter(|step| request.step.is_none_or(|name| name == *step)) {
        let query = ResultsQuery {
            uid: Some(uid.clone()),
            run: Some(run),
            step: Some(step.clone()),
            ..ResultsQuery::default()
        };
        let results = gateway.results(request.job, query).await?;
        let succeeded = results.records.iter().filter(|stored| !stored.record.has_failed);
        let doubt =
            succeeded.filter_map(|stored| stored.later_attempt.as_ref()).next().map(|later| later.doubt(step, run));
        let of_step = rows_of(step, results);
        if let Some(doubt) = doubt
            && !of_step.is_empty()
        {
            kubernetes.events.note(format!("warning: outputs of {step} are {doubt}"));
        }
        rows.extend(of_step);
    }
    Ok(rows)
}

fn check_step(request: &Request, steps: Vec<&str>) -> Result<()> {
    let is_known = request.step.is_none_or(|step| steps.contains(&step));
    ensure!(is_known, "{} has no such step; it has {}", request.job, steps.join(", "));
    Ok(())
}

fn rows_of(step: &str, results: Results) -> Vec<OutputRow> {
    let succeeded = results.records.into_iter().filter(|stored| !stored.record.has_failed);
    let stored = succeeded.flat_map(|stored| stored.record.rows).filter(|row| !row.outputs.is_empty());
    let mut rows = Vec::from_iter(stored.map(|row| OutputRow {
        step: step.into(),
        index: row.index,
        value: row.value,
        outputs: row.outputs,
    }));
    rows.sort_by_key(|row| row.index);
    rows
}

pub fn output_names(rows: &[OutputRow]) -> Vec<&str> {
    BTreeSet::from_iter(rows.iter().flat_map(|row| row.outputs.keys()).map(String::as_str)).into_iter().collect()
}

/// Numbers come before other texts, in either direction.
enum SortKey {
    Number(f64),
    Text(String),
    /// A missing or empty text, or NaN.
    Last,
}

impl SortKey {
    fn of(text: Option<String>) -> Self {
        let Some(text) = text else { return Self::Last };
        match text.trim().parse::<f64>() {
            Ok(number) if number.is_nan() => Self::Last,
            Ok(number) => Self::Number(number),
            Err(_) if text.trim().is_empty() => Self::Last,
            Err(_) => Self::Text(text),
        }
    }

    fn compare(&self, other: &Self, is_descending: bool) -> Ordering {
        let order = match (self, other) {
            (Self::Number(one), Self::Number(other)) => one.total_cmp(other),
            (Self::Text(one), Self::Text(other)) => one.cmp(other),
            (Self::Last, Self::Last) => return Ordering::Equal,
            (Self::Number(_), _) | (_, Self::Last) => return Ordering::Less,
            (_, Self::Number(_)) | (Self::Last, _) => return Ordering::Greater,
        };
        if is_descending { order.reverse() } else { order }
    }
}

/// `column` is an output's name, or else `step`, `index` or `value`. Equal rows keep their order.
pub fn sort(rows: Vec<OutputRow>, column: &str, is_descending: bool) -> Result<Vec<OutputRow>> {
    let names = output_names(&rows);
    let is_output = names.contains(&column);
    ensure!(
        is_output || rows.is_empty() || ["step", "index", "value"].contains(&column),
        "there is no column {column} to sort by; there are step, index, value, {}",
        names.join(", ")
    );
    let cell = |row: &OutputRow| match column {
        _ if is_output => row.outputs.get(column).cloned(),
        "step" => Some(row.step.clone()),
        "index" => row.index.map(|index| index.to_string()),
        _ => row.value.clone(),
    };
    let mut keyed = Vec::from_iter(rows.into_iter().map(|row| (SortKey::of(cell(&row)), row)));
    keyed.sort_by(|(one, _), (other, _)| one.compare(other, is_descending));
    Ok(keyed.into_iter().map(|(_, row)| row).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows() -> Vec<OutputRow> {
        let losses =
            [Some("10"), Some("nan"), Some(" 9e-1"), None, Some("diverged"), Some("-inf"), Some("10.0"), Some("")];
        let row = |(index, loss): (u32, Option<&str>)| OutputRow {
            index: Some(index),
            value: Some(["b", "a"][index as usize % 2].into()),
            outputs: loss.map(|loss| ("loss".into(), loss.into())).into_iter().collect(),
            ..OutputRow::default()
        };
        (0..).zip(losses).map(row).collect()
    }

    #[test]
    fn numbers_sort_as_numbers_and_nan_and_missing_come_last_either_way() {
        for (column, is_descending, order) in [
            ("loss", false, [5, 2, 0, 6, 4, 1, 3, 7]),
            ("loss", true, [0, 6, 2, 5, 4, 1, 3, 7]),
            ("value", false, [1, 3, 5, 7, 0, 2, 4, 6]),
            ("index", true, [7, 6, 5, 4, 3, 2, 1, 0]),
        ] {
            let sorted = sort(rows(), column, is_descending).unwrap();
            assert_eq!(Vec::from_iter(sorted.iter().filter_map(|row| row.index)), order, "{column} {is_descending}");
        }
        assert!(sort(rows(), "los", false).is_err_and(|error| error.to_string().ends_with("value, loss")));
    }
}
