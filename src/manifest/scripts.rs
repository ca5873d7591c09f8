//! Warns of scripts that would run less than their author wrote, and still succeed.

use super::tree::{Content, Node};
use super::{Document, Problem};

pub fn warnings(document: &Document) -> Vec<Problem> {
    let spec_path: &[&str] = match document.own_kind() {
        Some("GpuJob") => &["spec"],
        Some("GpuCronJob") => &["spec", "jobTemplate", "spec"],
        _ => return Vec::new(),
    };
    let spec = spec_path.iter().try_fold(&document.root, |node, name| node.field(name));
    let Some(Content::List(steps)) = spec.and_then(|spec| spec.field("steps")).map(|steps| &steps.content) else {
        return Vec::new();
    };
    let mut warnings = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        if let Some(script) = step.field("script")
            && let Some(problem) = problem(script)
        {
            warnings.push(Problem::at(script.line, format!("{}.steps[{index}].script {problem}", spec_path.join("."))));
        }
    }
    warnings
}

fn problem(script: &Node) -> Option<&'static str> {
    let Content::Scalar(value) = &script.content else { return None };
    let text = value.as_str()?;
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    // A comment of one word, such as a #! line alone in its paragraph, has swallowed nothing.
    let swallows = |line: &str| line.starts_with('#') && line.contains(' ') || line.contains(" # ");
    if script.is_folded && lines.clone().any(swallows) {
        Some("is folded by >, so a comment swallows the lines after it; write script: | to keep the lines")
    } else if lines.all(|line| line.starts_with('#')) {
        Some("has only comments, so it runs nothing; if it is meant to have several lines, write script: |")
    } else {
        None
    }
}
