//! `--constraint`, `--nodelist` and `--exclude`, as conditions on the agent.

use super::directives::Directives;
use super::values::hosts;
use gpujob_core::api::{Constraint, Operator};

/// Agents list their features by repeating this attribute.
const FEATURES: &str = "features";
const HOSTS: &str = "up to 256 names, such as gpu[01-04],gpu07";

pub struct Placement {
    pub constraints: Vec<Constraint>,
    pub listed_nodes: Option<u32>,
}

pub fn read(directives: &mut Directives) -> Result<Placement, String> {
    let mut placement = Placement { constraints: Vec::new(), listed_nodes: None };
    let constraint =
        |attribute: &str, operator, values| Constraint { attribute: attribute.into(), operator, values: Some(values) };
    if let Some(directive) = directives.take("constraint").filter(|directive| !directive.value.is_empty()) {
        if let Some(clauses) = clauses(&directive.value) {
            placement.constraints.extend(clauses.into_iter().map(|any_of| constraint(FEATURES, Operator::In, any_of)));
            directives.note(&directive, format!("the agents need each as an attribute, as in {FEATURES}:a100"));
        } else {
            directives.note(&directive, "not carried over: only a&b, a|b and (a|b)&c are; add constraints to the step");
        }
    }
    for (name, operator) in [("nodelist", Operator::In), ("exclude", Operator::NotIn)] {
        let Some(directive) = directives.take(name) else { continue };
        let names = directive.parse(hosts, HOSTS)?;
        if names.is_empty() {
            continue;
        }
        if operator == Operator::In {
            placement.listed_nodes = Some(names.len() as u32);
        }
        directives.note(&directive, "the names have to be the agents' whole host names, as Mesos has them");
        placement.constraints.push(constraint("hostname", operator, names));
    }
    Ok(placement)
}

/// Parses `--constraint` into lists of features. A node needs one feature of each list.
fn clauses(expression: &str) -> Option<Vec<Vec<String>>> {
    let parts: Vec<&str> = expression.split(['&', ',']).collect();
    let mut clauses = Vec::new();
    for part in &parts {
        let enclosed = part.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        // Refuse a mix of `&` and `|` without parentheses. Slurm reads it left to right, which does not fit these
        // lists.
        if enclosed.is_none() && part.contains('|') && parts.len() > 1 {
            return None;
        }
        let features: Vec<String> = enclosed.unwrap_or(part).split('|').map(Into::into).collect();
        let is_name = |feature: &String| {
            !feature.is_empty() && feature.chars().all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it))
        };
        if !features.iter().all(is_name) {
            return None;
        }
        clauses.push(features);
    }
    Some(clauses)
}
