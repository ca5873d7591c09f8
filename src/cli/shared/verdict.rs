//! The result of a command that ran to its end.

/// Decides the exit code. A command that cannot be carried out returns an error instead.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Passed,
    /// A job or a check failed.
    Failed,
    /// The exit code is that of a command which ran in a task.
    Exited(u8),
}

impl Verdict {
    pub fn passed_if(condition: bool) -> Self {
        if condition { Self::Passed } else { Self::Failed }
    }
}
