//! Ids that are stored as text. Each kind is a type, so that one kind cannot be passed for another.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The types have no doc comments, because those would reach the schemas.
macro_rules! ids {
    ($($name:ident),*) => {$(
        #[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize, JsonSchema)]
        #[serde(transparent)]
        #[schemars(inline)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str { &self.0 }
        }
        impl Deref for $name {
            type Target = str;
            fn deref(&self) -> &str { &self.0 }
        }
        impl Borrow<str> for $name {
            fn borrow(&self) -> &str { &self.0 }
        }
        impl From<String> for $name {
            fn from(text: String) -> Self { Self(text) }
        }
        impl From<&str> for $name {
            fn from(text: &str) -> Self { Self(text.into()) }
        }
        impl From<$name> for String {
            fn from(id: $name) -> Self { id.0 }
        }
        impl PartialEq<str> for $name {
            fn eq(&self, text: &str) -> bool { self.0 == text }
        }
        impl PartialEq<&str> for $name {
            fn eq(&self, text: &&str) -> bool { self.0 == *text }
        }
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result { fmt::Display::fmt(&self.0, f) }
        }
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result { fmt::Debug::fmt(&self.0, f) }
        }
    )*};
}

ids!(JobUid, TaskId, AgentId, OfferId);

impl TaskId {
    /// `UID.STEP.NUMBER`, where the number is the job's launch counter.
    pub fn new(job: &JobUid, step: &str, launch: u64) -> Self {
        Self(format!("{job}.{step}.{launch}"))
    }

    /// The id of a task that never exists, as launches count from 1. Reconciling it on an agent shows that agent's state.
    pub fn agent_probe(job: &JobUid) -> Self {
        Self::new(job, "workspace", 0)
    }

    fn job_and_launch(&self) -> Option<(&str, u64)> {
        let (job, _) = self.split_once('.')?;
        let (_, launch) = self.rsplit_once('.')?;
        Some((job, launch.parse().ok()?))
    }

    /// The text of the job's UID.
    pub fn job(&self) -> Option<&str> {
        self.job_and_launch().map(|(job, _)| job)
    }

    pub fn step(&self) -> Option<&str> {
        self.split('.').nth(1)
    }

    /// Gives 0 for an id of another format.
    pub fn launch(&self) -> u64 {
        self.job_and_launch().map_or(0, |(_, launch)| launch)
    }
}
