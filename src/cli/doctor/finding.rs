//! The result of one check, and how it is printed.

use console::style;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::view::text::Canvas;
use gpujob_core::inspect::text::sanitize;

const MAX_AGENTS_NAMED: usize = 5;
/// As wide as the word "warning" and the gap after it, so that a finding's lines align.
const INDENT: &str = "         ";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[skip_serializing_none]
#[derive(Serialize)]
pub struct Finding {
    pub level: Level,
    check: &'static str,
    pub message: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub agents: Vec<String>,
    fix: Option<String>,
}

/// The constructors make sure that every warning and every error names its fix.
impl Finding {
    pub fn ok(check: &'static str, message: impl ToString) -> Self {
        Self { level: Level::Ok, check, message: sanitize(&message.to_string()), agents: Vec::new(), fix: None }
    }

    pub fn warning(check: &'static str, message: impl ToString, fix: impl ToString) -> Self {
        Self { level: Level::Warning, fix: Some(sanitize(&fix.to_string())), ..Self::ok(check, message) }
    }

    pub fn error(check: &'static str, message: impl ToString, fix: impl ToString) -> Self {
        Self { level: Level::Error, ..Self::warning(check, message, fix) }
    }

    pub fn lines(&self, canvas: Canvas) -> Vec<String> {
        let level = match self.level {
            Level::Ok => style("ok     ").green(),
            Level::Warning => style("warning").yellow(),
            Level::Error => style("error  ").red(),
        };
        let mut lines = canvas.wrap(INDENT, &format!("{}: {}", self.check, self.message));
        if let Some(first) = lines.first_mut() {
            *first = format!("{level}  {}", first.trim_start());
        }
        if !self.agents.is_empty() {
            lines.extend(canvas.wrap(INDENT, &format!("on: {}", self.agent_list())));
        }
        if let Some(fix) = &self.fix {
            lines.extend(canvas.wrap(INDENT, &format!("fix: {fix}")));
        }
        lines
    }

    fn agent_list(&self) -> String {
        if self.agents.len() <= MAX_AGENTS_NAMED {
            return self.agents.join(", ");
        }
        let (named, others) = self.agents.split_at(MAX_AGENTS_NAMED);
        format!("{}, and {} more", named.join(", "), others.len())
    }
}
