//! The values that an expression can name.

use std::fmt;

use cel::Value;

use crate::api::{MAX_INDEXES, StepStatus};
use crate::model::spelling;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reference {
    Parameter(String),
    Step { step: String, fact: Fact },
}

/// Something that is known of a step when it has ended.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fact {
    Output(String),
    Phase,
    Reason,
    ExitCode,
    CompletedIndexes,
}

impl Reference {
    /// `path` is a dotted name such as `steps.a.outputs.b`, split at the dots.
    pub fn parse(path: &[&str]) -> Result<Self, String> {
        let of_step = |step: &str, fact| Ok(Self::Step { step: step.into(), fact });
        let fix = match *path {
            ["parameters", name] => return Ok(Self::Parameter(name.into())),
            ["steps", step, "outputs", name] => return of_step(step, Fact::Output(name.into())),
            ["steps", step, "phase"] => return of_step(step, Fact::Phase),
            ["steps", step, "reason"] => return of_step(step, Fact::Reason),
            ["steps", step, "exitCode"] => return of_step(step, Fact::ExitCode),
            ["steps", step, "completedIndexes"] => return of_step(step, Fact::CompletedIndexes),
            ["parameters", ..] => "write parameters.NAME".into(),
            ["steps", _, "outputs", ..] => "write steps.STEP.outputs.NAME".into(),
            ["steps", _, fact, ..] if spelling::similar_name(fact, &["artifacts"]).is_some() => {
                "an artifact is a file, so name it in uses, or let array.valuesFrom be just steps.STEP.artifacts.NAME".into()
            }
            ["steps", _, fact, ..] => spelling::suggestion(fact, &["outputs", "phase", "reason", "exitCode", "completedIndexes"]),
            ["steps", ..] => "write steps.STEP.outputs.NAME, or steps.STEP.phase".into(),
            _ => match path.first().and_then(|root| spelling::similar_name(root, &["parameters", "steps"])) {
                Some(root) => format!("did you mean {root}?"),
                None => "write parameters.NAME or steps.STEP.outputs.NAME, and put plain text in quotes within the expression".into(),
            },
        };
        Err(format!("uses {}, which is no value; {fix}", path.join(".")))
    }

    /// The evaluator's variable for the value. Its name has a dot or a bracket, so it cannot clash with a user's.
    pub fn variable(&self) -> String {
        self.to_string()
    }

    /// The evaluator's variable for whether the value exists.
    pub fn presence_variable(&self) -> String {
        format!("has({self})")
    }
}

impl Fact {
    /// Gives `None` for an output of a step that has not succeeded, and for the exit code of one that has not run.
    pub fn value_in(&self, step: &StepStatus) -> Option<Value> {
        match self {
            Self::Output(name) => step.outputs.get(name).map(|text| text.as_str().into()),
            Self::Phase => Some(format!("{:?}", step.phase).into()),
            Self::Reason => Some(step.reason.as_ref().map(ToString::to_string).unwrap_or_default().into()),
            Self::ExitCode => step.exit_code.map(|code| Value::Int(code.into())),
            Self::CompletedIndexes => {
                let indexes = step.completed_indexes.iter().take(MAX_INDEXES as usize);
                Some(indexes.map(|index| index.to_string()).collect::<Vec<_>>().join("\n").into())
            }
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Parameter(name) => write!(f, "parameters{}", selector(name)),
            Self::Step { step, fact } => {
                write!(f, "steps{}", selector(step))?;
                match fact {
                    Fact::Output(name) => write!(f, ".outputs{}", selector(name)),
                    Fact::Phase => f.write_str(".phase"),
                    Fact::Reason => f.write_str(".reason"),
                    Fact::ExitCode => f.write_str(".exitCode"),
                    Fact::CompletedIndexes => f.write_str(".completedIndexes"),
                }
            }
        }
    }
}

/// How an expression has to write a name: `.split`, but `["pick-best"]`.
pub fn selector(name: &str) -> String {
    if crate::plan::variables::is_name(name) { format!(".{name}") } else { format!("[{name:?}]") }
}
