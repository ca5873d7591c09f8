//! Chooses among the workspace, the step that is meant, and the other steps.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};

use super::scope::{Purpose, Search};
use super::task::OfTask;
use crate::access::protocol::FilesQuery;
use crate::access::{AccessError, AccessResult, ErrorKind};
use crate::connect::Gateway;
use crate::files::found::Found;
use crate::files::listing::Lister;
use crate::files::source::{Pick, Source};
use crate::files::stored::StoredStep;
use gpujob_core::api::TaskRecord;

const STEPS_AT_ONCE: usize = 2;

/// Finds a path for a caller that does its own waiting, as a web page does: no agent is waited for, and `Found::waiting`
/// may be set. The path is no pattern. The caller must close `reader` if it has asked to read the files.
pub async fn browse(gateway: &Gateway, source: &Source, reader: &str, is_to_read: bool) -> AccessResult<Found> {
    let job = gateway.job_if_any(&source.job).await?;
    let lister = Lister::new(gateway, &source.job, Some(reader));
    let purpose = if is_to_read { Purpose::Copy } else { Purpose::List };
    Search::new(&lister, source, job.as_deref(), None, purpose)?.find().await
}

impl Search<'_> {
    pub async fn find(&self) -> AccessResult<Found> {
        if self.source.is_code {
            return self.find_in_code().await;
        }
        if !self.defaults_to_workspace() {
            return self.find_in_steps().await;
        }
        let error = if self.source.pick == Pick::Unnamed {
            let workspace = FilesQuery { run: self.source.run, ..FilesQuery::default() };
            match self.lister.find(&workspace, &self.wanted, true).await {
                Err(error) if error.kind == ErrorKind::NotFound => error,
                listed => return listed,
            }
        } else {
            ErrorKind::Invalid.error("all indexes share the workspace; for one's sandbox, add --step")
        };
        match self.find_in_steps().await {
            Ok(mut found) => {
                if error.kind == ErrorKind::NotFound {
                    found.notes.insert(0, format!("taken from the store, and not from the workspace: {error}"));
                }
                Ok(found)
            }
            Err(of_store) if of_store.kind == ErrorKind::NotFound => Err(error),
            Err(of_store) if of_store.kind == ErrorKind::Invalid => Err(of_store),
            Err(of_store) => Err(error.kind.error(format!("{error}; and {of_store}"))),
        }
    }

    fn is_running(&self, name: &str, index: u32) -> bool {
        let is_it = |task: &TaskRecord| task.is_live() && task.index.unwrap_or(0) == index;
        self.step_status(name).is_some_and(|step| step.tasks.iter().any(is_it))
    }

    async fn find_in_steps(&self) -> AccessResult<Found> {
        let (step, others) = self.steps().await?;
        let is_array = self.step_status(&step).is_some_and(|step| step.array_size.is_some());
        let nothing_stored = || StoredStep { is_array, ..StoredStep::default() };
        let is_running = match self.source.pick {
            Pick::Index(index) => self.is_running(&step, index),
            Pick::Unnamed => !is_array && self.is_running(&step, 0),
            Pick::All => false,
        };
        // A store that fails must not keep a sandbox from being read.
        let mut store_error = None;
        let stored = if is_running {
            nothing_stored()
        } else {
            self.stored_by(&step).await.unwrap_or_else(|error| {
                store_error = Some(error);
                nothing_stored()
            })
        };
        let lacks_index = self.lacks_index(&step, &stored);
        let error = match self.find_in_step(&step, stored).await {
            Ok(found) => return lacks_index.map_or(Ok(found), Err),
            Err(error) => error,
        };
        if let Some(store_error) = &store_error {
            if !self.has_sandboxes(&step) {
                return Err(store_error.clone());
            }
        } else if error.kind == ErrorKind::NotFound
            // The whole folder of one step is no stand-in for that of another.
            && !(self.source.path.is_empty() && self.has_sandboxes(&step))
            && let Some(found) = self.find_in_other_steps(&step, &others).await?
        {
            return Ok(found);
        }
        if let Some(lacks_index) = lacks_index {
            return Err(lacks_index);
        }
        // The step may have its own file of that name, so no other step's file stands in while the agent is away.
        if error.kind == ErrorKind::Unreachable && !others.is_empty() {
            return Err(error.kind.error(format!("{error}; for the files of another step than {step}, add --step")));
        }
        Err(match store_error {
            Some(of_store) => error.kind.error(format!("{error}; and the store cannot be read: {of_store}")),
            None => error,
        })
    }

    /// The error for a copy of an array that does not say which indexes are meant.
    fn lacks_index(&self, step: &str, stored: &StoredStep) -> Option<AccessError> {
        if !stored.is_array || self.source.pick != Pick::Unnamed || self.purpose != Purpose::Copy {
            return None;
        }
        Some(
            ErrorKind::Invalid
                .error(format!("{step} is an array; add --index N for one index's files, or --all for each one's")),
        )
    }

    /// Looks only in the store. Gives `None` if no other step has stored the path.
    async fn find_in_other_steps(&self, last: &str, others: &[String]) -> AccessResult<Option<Found>> {
        let searches = Vec::from_iter(others.iter().map(|step| self.stored_by(step)));
        let outcomes: Vec<_> = stream::iter(searches).buffered(STEPS_AT_ONCE).collect().await;
        let mut holders = BTreeMap::new();
        for (step, stored) in others.iter().zip(outcomes) {
            let stored = stored?;
            let fits_pick = stored.is_array || self.source.pick == Pick::Unnamed;
            if fits_pick && !stored.files.is_empty() {
                holders.insert(step.as_str(), stored);
            }
        }
        if holders.len() > 1 {
            let names = Vec::from_iter(holders.into_keys()).join(", ");
            return Err(
                ErrorKind::Invalid.error(format!("several steps have stored it: {names}; name one with --step"))
            );
        }
        let Some((step, stored)) = holders.pop_first() else { return Ok(None) };
        if let Some(error) = self.lacks_index(step, &stored) {
            return Err(error);
        }
        let mut found = self.find_in_step(step, stored).await?;
        found.notes.insert(0, format!("found in the step {step}, and not in {last}"));
        Ok(Some(found))
    }

    async fn find_in_step(&self, step: &str, mut stored: StoredStep) -> AccessResult<Found> {
        let index = match self.source.pick {
            Pick::All => return self.find_in_all_indexes(step, stored).await,
            Pick::Index(index) => index,
            Pick::Unnamed if self.purpose == Purpose::List && self.has_sandboxes(step) => 0,
            Pick::Unnamed => stored.indexes.first().copied().unwrap_or(0),
        };
        let task = FilesQuery { step: Some(step.into()), index: Some(index), ..FilesQuery::default() };
        // A copy that lacks its index will be refused anyway.
        let may_wait = self.lacks_index(step, &stored).is_none();
        let of_task = self.find_in_task(task, stored.files.remove(&index), may_wait).await;
        let OfTask { mut found, caveats } = of_task.map_err(|error| match stored.refusals.remove(&index) {
            Some(refusal) if error.kind == ErrorKind::NotFound => refusal,
            _ => error,
        })?;
        let subject = if stored.is_array { format!("index {index} of {step}") } else { format!("the step {step}") };
        if stored.is_array && self.source.pick == Pick::Unnamed {
            found.notes.push(format!("this is {subject}; --index and --all show the others"));
        }
        found.notes.extend(caveats.into_iter().map(|caveat| caveat.explain(self.step_status(step), &subject)));
        Ok(found)
    }
}
