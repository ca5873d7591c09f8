//! Warns of steps that would not run what their author meant, and might still succeed.

use super::problem::Problem;
use super::tree::Node;

/// Prefixes of the names that Argo Workflows fills in as `{{NAME}}`. A step ported from Argo may still use them.
const PLACEHOLDER_STARTS: [&str; 6] = ["inputs.", "item}}", "parameters.", "steps.", "tasks.", "workflow."];

pub fn warnings(root: &Node) -> Vec<Problem> {
    let mut warnings = Vec::new();
    for (path, step) in steps_and_groups(root) {
        if let Some(script) = step.field("script")
            && let Some(warning) = warning(script)
        {
            warnings.push(Problem::at(script.line, format!("{path}.script {warning}")));
        }
        for (field, text) in texts_for_the_task(step) {
            if text.as_text().is_some_and(has_placeholder) {
                let advice = "has a {{...}} that nothing fills in; put the value in inputs, and read that variable";
                warnings.push(Problem::at(text.line, format!("{path}.{field} {advice}")));
            }
        }
    }
    warnings
}

fn steps_and_groups(root: &Node) -> Vec<(String, &Node)> {
    let steps = match root.field("kind").and_then(Node::as_text) {
        Some("GpuJob") => items_at(root, "", "spec.steps"),
        Some("GpuCronJob") => items_at(root, "", "spec.jobTemplate.spec.steps"),
        Some("GpuService") => {
            node_at(root, "spec.template").map(|step| ("spec.template".into(), step)).into_iter().collect()
        }
        _ => Vec::new(),
    };
    let mut all = Vec::new();
    for (path, step) in steps {
        let groups = items_at(step, &format!("{path}."), "groups");
        all.push((path, step));
        all.extend(groups);
    }
    all
}

fn items_at<'a>(parent: &'a Node, prefix: &str, path: &str) -> Vec<(String, &'a Node)> {
    let items = node_at(parent, path).and_then(Node::as_list).unwrap_or_default().iter().enumerate();
    items.map(|(index, item)| (format!("{prefix}{path}[{index}]"), item)).collect()
}

/// The step's script, arguments and variables' values, each with its path within the step.
fn texts_for_the_task(step: &Node) -> Vec<(String, &Node)> {
    let mut texts = Vec::new();
    texts.extend(step.field("script").map(|script| ("script".into(), script)));
    texts.extend(items_at(step, "", "command"));
    texts.extend(items_at(step, "", "args"));
    for (path, variable) in items_at(step, "", "env") {
        texts.extend(variable.field("value").map(|value| (format!("{path}.value"), value)));
    }
    texts
}

fn has_placeholder(text: &str) -> bool {
    let mut after_braces = text.split("{{").skip(1).map(str::trim_start);
    after_braces.any(|rest| PLACEHOLDER_STARTS.iter().any(|start| rest.starts_with(start)))
}

fn node_at<'a>(root: &'a Node, path: &str) -> Option<&'a Node> {
    path.split('.').try_fold(root, |node, name| node.field(name))
}

fn warning(script: &Node) -> Option<&'static str> {
    let lines: Vec<&str> = script.as_text()?.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    if script.is_folded && lines.iter().copied().any(has_comment_of_several_words) {
        Some("is folded by >, so a comment swallows the lines after it; write script: | to keep the lines")
    } else if lines.iter().all(|line| line.starts_with('#')) {
        Some("has only comments, so it runs nothing; if it is meant to have several lines, write script: |")
    } else {
        None
    }
}

/// Whether YAML's folding may have joined a command onto a comment. Folding joins lines with a space, so a comment of
/// one word, such as a lone `#!` line, is safe.
fn has_comment_of_several_words(line: &str) -> bool {
    (line.starts_with('#') && line.contains(' ')) || line.contains(" # ")
}
