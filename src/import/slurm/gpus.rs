//! Reads sbatch's options that ask for GPUs.

use super::directives::{Directive, Directives, excerpt};
use super::values::number;

#[derive(Clone, Copy, PartialEq)]
pub enum Per {
    Job,
    Node,
    Task,
}

pub struct GpuRequest {
    pub per: Per,
    pub count: u32,
    pub model: Option<String>,
    pub directive: Directive,
}

/// Requests for GPUs per node come first in the result.
pub fn read(directives: &mut Directives) -> Result<Vec<GpuRequest>, String> {
    let mut requests = Vec::new();
    if let Some(directive) = directives.take("gres") {
        for entry in directive.value.split(',').filter(|entry| !entry.eq_ignore_ascii_case("none")) {
            let entry = entry.trim_start_matches("gres:").trim_start_matches("gres/");
            let (kind, amount) = entry.split_once([':', '=']).unwrap_or((entry, "1"));
            if kind != "gpu" {
                let advice = "if the agents offer such a resource, ask for it in resources.custom";
                directives.note(&directive, format!("{} is not carried over: {advice}", excerpt(kind)));
            } else if requests.is_empty() {
                requests.push(request(Per::Node, Directive { value: amount.into(), ..directive.clone() })?);
            } else {
                return Err(directive.error("names GPUs twice, and a step has one kind; remove one"));
            }
        }
    }
    for (name, per) in [("gpus-per-node", Per::Node), ("gpus", Per::Job), ("gpus-per-task", Per::Task)] {
        if let Some(directive) = directives.take(name) {
            requests.push(request(per, directive)?);
        }
    }
    Ok(requests)
}

fn request(per: Per, directive: Directive) -> Result<GpuRequest, String> {
    let (model, count) = directive.parse(model_and_count, "a number of GPUs of one type, such as 2 or a100:2")?;
    Ok(GpuRequest { per, count, model, directive })
}

fn model_and_count(text: &str) -> Option<(Option<String>, u32)> {
    let (model, count) = match text.split_once([':', '=']) {
        Some((model, count)) => (model, number(count)?),
        None if text.bytes().all(|byte| byte.is_ascii_digit()) => return Some((None, number(text)?)),
        None => (text, 1),
    };
    let is_name = model.starts_with(|first: char| first.is_ascii_alphanumeric()) && !model.contains([',', '$', '{']);
    if is_name { Some((Some(model.into()), count)) } else { None }
}
