//! Draws which steps of a job need which, for a terminal or as Mermaid.

use renderdag::{Ancestor, GraphRowRenderer, Renderer};

use crate::view::text::Canvas;
use gpujob_core::api::{After, Step, When};
use gpujob_core::inspect::text::{counted, sanitize};
use gpujob_core::plan::results::{ArtifactName, UsePlan};
use gpujob_core::plan::{Plan, StepSet};

/// Parallel steps with the same needs and followers share one row if there are more than this.
const WIDEST_FAN: usize = 4;

pub struct Workflow<'a> {
    pub steps: &'a [Step],
    pub plan: &'a Plan,
}

impl Workflow<'_> {
    pub fn for_terminal(&self, canvas: Canvas) -> Vec<String> {
        let builder =
            GraphRowRenderer::new().output().with_min_row_height(1).with_stagger_consecutive_disconnected_nodes(true);
        let mut renderer: Box<dyn Renderer<usize, Output = String>> =
            if canvas.is_terminal { Box::new(builder.build_box_drawing()) } else { Box::new(builder.build_ascii()) };
        let rows = self.rows();
        let name_width = rows.iter().map(|row| self.steps[row[0]].name.len()).max().unwrap_or(0);
        let mut drawing = String::new();
        for row in &rows {
            let followers = self.followers(row[0]);
            let below = rows.iter().map(|row| row[0]).filter(|first| followers.contains(*first));
            let name = &self.steps[row[0]].name;
            let label = match row[..] {
                [only] => format!("{name:name_width$}  {}", self.remarks(only).join("; ")),
                [.., last] => format!("{name} to {}: {} steps at once", self.steps[last].name, row.len()),
                [] => String::new(),
            };
            drawing +=
                &renderer.next_row(row[0], below.map(Ancestor::Parent).collect(), canvas.glyph("●", "o").into(), label);
        }
        let after = self.plan.after.iter().map(|after| sanitize(&format!("after {}", describe_after(after))));
        after.chain(drawing.lines().map(String::from)).map(|line| canvas.fit(line.trim_end())).collect()
    }

    /// The positions of the steps in each row.
    fn rows(&self) -> Vec<Vec<usize>> {
        let place = |position: usize| (self.plan.graph.node(position).needs, self.followers(position));
        let positions: Vec<usize> = (0..self.steps.len()).collect();
        let mut rows = Vec::new();
        for fan in positions.chunk_by(|one, other| place(*one) == place(*other)) {
            if fan.len() > WIDEST_FAN {
                rows.push(fan.to_vec());
            } else {
                rows.extend(fan.iter().map(|position| vec![*position]));
            }
        }
        rows
    }

    /// The steps that directly need the step at `position`.
    fn followers(&self, position: usize) -> StepSet {
        let mut followers = StepSet::default();
        for later in position + 1..self.steps.len() {
            if self.plan.graph.node(later).needs.contains(position) {
                followers.insert(later);
            }
        }
        followers
    }

    pub fn as_mermaid(&self) -> Vec<String> {
        let mut lines = vec!["flowchart TD".into()];
        for (position, step) in self.steps.iter().enumerate() {
            let label: Vec<String> = [step.name.clone()]
                .into_iter()
                .chain(self.remarks(position))
                .map(|line| escape_for_mermaid(&line))
                .collect();
            // The ids are numbers, because a step's name such as `end` would be a keyword in Mermaid.
            lines.push(format!("  step{position}[\"{}\"]", label.join("<br>")));
            let node = self.plan.graph.node(position);
            for needed in node.needs.iter() {
                let arrow = if node.per_index.contains(needed) { "-. per index .->" } else { "-->" };
                lines.push(format!("  step{needed} {arrow} step{position}"));
            }
        }
        if !self.plan.after.is_empty() {
            let jobs: Vec<String> =
                self.plan.after.iter().map(|after| escape_for_mermaid(&describe_after(after))).collect();
            lines.push(format!("  after([\"after {}\"])", jobs.join("<br>and ")));
            let first_steps = (0..self.steps.len()).filter(|position| self.plan.graph.node(*position).needs.is_empty());
            lines.extend(first_steps.map(|position| format!("  after --> step{position}")));
        }
        lines
    }

    fn remarks(&self, position: usize) -> Vec<String> {
        let step = &self.steps[position];
        let plan = &self.plan.steps[position];
        let mut remarks = Vec::new();
        if position > 0 && self.plan.graph.node(position).needs.is_empty() {
            remarks.push("needs no step".into());
        }
        if let Some(size) = plan.known_size() {
            remarks.push(format!("array of {size}"));
        } else if let Some(values_from) = step.array.as_ref().and_then(|array| array.values_from.as_ref()) {
            remarks.push(format!("array of {values_from}"));
        }
        for source in self.plan.graph.node(position).per_index.iter() {
            remarks.push(format!("per index of {}", self.steps[source].name));
        }
        let groups = plan.gang().map_or(&[][..], |gang| &gang.groups);
        let mut gpus = plan.shape.need.gpus().whole();
        if step.groups.is_some() {
            gpus = groups.iter().map(|group| group.member.shape.need.gpus().whole() * u64::from(group.count)).sum();
        }
        for group in groups {
            remarks.push(match &group.name {
                Some(name) => format!("{} in {name}", group.count),
                None => counted(group.count as usize, "node"),
            });
        }
        if gpus > 0 {
            remarks.push(counted(gpus as usize, "GPU"));
        }
        if plan.when != When::Succeeded {
            remarks.push(format!("when {:?}", plan.when));
        }
        remarks.extend(step.condition.as_ref().map(|condition| format!("if {}", condition.trim())));
        if !plan.outputs.is_empty() {
            remarks.push(format!("outputs {}", plan.outputs.join(", ")));
        }
        let results = plan.results();
        if !results.uses.is_empty() {
            remarks.push(format!("uses {}", Vec::from_iter(results.uses.iter().map(describe_use)).join(", ")));
        }
        if !results.artifacts.is_empty() {
            remarks.push(format!("artifacts {}", Vec::from_iter(results.artifacts.keys().cloned()).join(", ")));
        }
        if results.is_cached {
            remarks.push("cached".into());
        }
        remarks.iter().map(|remark| sanitize(remark)).collect()
    }
}

fn describe_use(used: &UsePlan) -> String {
    let ArtifactName { step, artifact } = &used.source;
    match &used.job {
        Some(job) => format!("{artifact} of {step} in the job {job}"),
        None if used.is_per_index => format!("{artifact} of {step} per index"),
        None => format!("{artifact} of {step}"),
    }
}

fn describe_after(after: &After) -> String {
    let end = match after.when.unwrap_or_default() {
        When::Succeeded => "succeeded",
        When::Failed => "failed",
        When::Always => "ended",
    };
    format!("the job {} has {end}", after.job)
}

/// Mermaid reads markup and directives in a label, so any character that could start one is written as its code.
fn escape_for_mermaid(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_alphanumeric() || " .,-_=()".contains(character) {
            escaped.push(character);
        } else {
            escaped += &format!("#{};", u32::from(character));
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::api::GpuJobSpec;
    use gpujob_core::plan::policy::Policy;

    fn drawn(steps: &[String], draw: fn(&Workflow) -> Vec<String>) -> Vec<String> {
        let steps: Vec<String> = steps.iter().map(|step| format!("{{script: x, name: {step}}}")).collect();
        let spec: GpuJobSpec = serde_yaml::from_str(&format!("steps: [{}]", steps.join(", "))).unwrap();
        let plan = Plan::new(&spec, &Default::default(), &Policy::unlimited()).unwrap();
        draw(&Workflow { steps: &spec.steps, plan: &plan })
    }

    fn in_a_pipe(workflow: &Workflow) -> Vec<String> {
        workflow.for_terminal(Canvas { is_terminal: false, width: 80, height: 24 })
    }

    #[test]
    fn branches_part_and_meet_and_a_wide_fan_is_one_row() {
        let diamond =
            ["a", "b, resources: {gpu: 2}", "c, needs: [a]", "d, needs: [b, c], when: Always"].map(String::from);
        assert_eq!(
            drawn(&diamond, in_a_pipe),
            ["o    a", "|\\", "o |  b  2 GPUs", "| o  c", "|/", "o  d  when Always"]
        );
        let fan: Vec<String> =
            (0..99).map(|index| if index == 0 { "a".into() } else { format!("s{index}, needs: [a]") }).collect();
        assert_eq!(drawn(&fan, in_a_pipe), ["o  a", "o  s1 to s98: 98 steps at once"]);
    }

    #[test]
    fn results_and_other_jobs_are_shown() {
        let yaml = "{after: [{job: j, when: Always}], steps: [{name: a, script: x, artifacts: {t: t}, cache: true},
            {name: b, script: x, uses: [{step: a, artifact: t}, {job: j, step: s, artifact: u}]}]}";
        let spec: GpuJobSpec = serde_yaml::from_str(yaml).unwrap();
        let plan = Plan::new(&spec, &Default::default(), &Policy::unlimited()).unwrap();
        let workflow = Workflow { steps: &spec.steps, plan: &plan };
        assert_eq!(
            in_a_pipe(&workflow),
            ["after the job j has ended", "o  a  artifacts t; cached", "o  b  uses t of a, u of s in the job j"]
        );
        assert_eq!(workflow.as_mermaid()[4..], ["  after([\"after the job j has ended\"])", "  after --> step0"]);
    }

    #[test]
    fn a_condition_stays_text_in_mermaid() {
        let steps = ["end".into(), r#"b, if: '"<b>" == "`%%"'"#.into()];
        let label = "  step1[\"b<br>if #34;#60;b#62;#34; == #34;#96;#37;#37;#34;\"]";
        assert_eq!(
            drawn(&steps, |workflow| workflow.as_mermaid()),
            ["flowchart TD", "  step0[\"end\"]", label, "  step0 --> step1"]
        );
    }
}
