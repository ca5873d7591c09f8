//! `gpujob validate`

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde::Serialize;

use super::graph::Workflow;
use crate::shared::flags::{KubeFlags, PolicyFlags};
use crate::shared::output::{self, OutputFlag, Verdict};
use crate::view::text::Canvas;
use gpujob_client::submit::input::{self, Input};
use gpujob_core::api::decode_spec;
use gpujob_core::inspect::text::{counted, sanitize};
use gpujob_core::model::ids::JobRef;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;
use gpujob_import::manifest::{Document, File, Judge, Problem, WaitingJobs};

#[derive(Args)]
pub struct Flags {
    /// Manifests, folders of them, or - for standard input
    #[arg(required_unless_present = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The same, as kubectl takes them
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// Draw which steps need which: --graph for the terminal, or --graph=mermaid
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "text", conflicts_with = "format", value_name = "FORM")]
    graph: Option<GraphForm>,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    policy: PolicyFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum GraphForm {
    Text,
    Mermaid,
}

#[derive(Default, Serialize)]
struct Report {
    checked: usize,
    /// The number of objects of kinds other than gpujob's.
    skipped: usize,
    errors: Vec<Finding>,
    warnings: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    file: String,
    #[serde(flatten)]
    problem: Problem,
}

pub fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<Verdict> {
    let namespace = kube.namespace.as_deref().unwrap_or("default");
    let judge = Judge::new(flags.policy.into(), namespace);
    let mut waiting_jobs = WaitingJobs::new(namespace);
    let mut report = Report::default();
    let mut graphs = Vec::new();
    for path in input::expand_folders(&[flags.files, flags.filename].concat())? {
        let input = Input::read(&path)?;
        let valid = report.check_file(&input, &judge);
        if let Some(form) = flags.graph {
            graphs.extend(valid.iter().filter_map(|document| draw(document, form)));
        }
        for document in valid {
            waiting_jobs.add(&input.name, document);
        }
    }
    let in_cycles = waiting_jobs.cycles().into_iter();
    report.errors.extend(in_cycles.map(|(file, problem)| Finding { file: file.into(), problem }));
    // Empty input is an error, since it usually means that an earlier command in the pipe has failed.
    anyhow::ensure!(report.checked + report.skipped + report.errors.len() > 0, "the input holds no object");
    if flags.graph.is_some() {
        // Only the graphs go to stdout, so that the output can be saved as a file.
        output::print(graphs.join(&String::new()))?;
        report.lines().iter().for_each(output::note);
    } else {
        flags.output.print(&report, || report.lines())?;
    }
    Ok(Verdict::passed_if(report.errors.is_empty()))
}

/// Gives `None` for an object that has no steps.
fn draw(document: &Document, form: GraphForm) -> Option<Vec<String>> {
    let spec = decode_spec(&document.value.pointer(document.job_spec_pointer()?)?.to_string()).ok()?;
    let plan = Plan::new(&spec, &JobRef::default(), &Policy::unlimited()).ok()?;
    let workflow = Workflow { steps: &spec.steps, plan: &plan };
    let name = sanitize(document.value["metadata"]["name"].as_str().unwrap_or_default());
    Some(match form {
        GraphForm::Text => [vec![format!("{name}:")], workflow.for_terminal(Canvas::of_stdout())].concat(),
        GraphForm::Mermaid => workflow.as_mermaid(),
    })
}

impl Report {
    /// Returns the objects that have no error.
    fn check_file(&mut self, input: &Input, judge: &Judge) -> Vec<Document> {
        let finding = |problem| Finding { file: input.name.clone(), problem };
        let file = match File::read(&input.bytes) {
            Ok(file) => file,
            Err(problem) => {
                self.errors.push(finding(problem));
                return Vec::new();
            }
        };
        self.warnings.extend(file.warnings.into_iter().map(finding));
        let mut valid = Vec::new();
        for document in file.documents {
            let problems = judge.problems(&document);
            if document.own_kind().is_none() && problems.is_empty() {
                self.skipped += 1;
            } else {
                self.checked += 1;
            }
            if problems.is_empty() {
                valid.push(document);
            }
            self.errors.extend(problems.into_iter().map(finding));
        }
        valid
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        lines.extend(self.warnings.iter().map(|finding| finding.line("warning")));
        lines.extend(self.errors.iter().map(|finding| finding.line("error")));
        lines.push(self.summary());
        lines
    }

    fn summary(&self) -> String {
        let skipped =
            if self.skipped > 0 { format!(", {} of other kinds skipped", self.skipped) } else { String::new() };
        format!("{} checked{skipped}: {}", counted(self.checked, "object"), counted(self.errors.len(), "error"))
    }
}

impl Finding {
    fn line(&self, level: &str) -> String {
        sanitize(&format!("{}:{}: {level}: {}", self.file, self.problem.line, self.problem.message))
    }
}
