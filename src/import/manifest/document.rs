//! One object of a manifest file.

use serde_json::Value;

use super::problem::Problem;
use super::tree::Node;
use gpujob_core::api::FieldError;

const OWN_KINDS: [&str; 4] = ["GpuJob", "GpuCronJob", "GpuService", "GpuQuota"];

pub struct Document {
    pub value: Value,
    /// The same object, with the line of each of its fields.
    pub(super) root: Node,
}

impl Document {
    pub(super) fn new(root: Node) -> Self {
        Self { value: root.to_value(), root }
    }

    /// Places the error on the line of its field. A missing field gets the line of its nearest parent.
    pub(super) fn locate(&self, error: &FieldError) -> Problem {
        Problem::at(self.root.line_of(&error.path), error.to_string())
    }

    /// The line on which the object starts.
    pub fn line(&self) -> usize {
        self.root.line
    }

    /// Where the object has the spec of a job.
    pub fn job_spec_pointer(&self) -> Option<&'static str> {
        match self.own_kind()? {
            "GpuJob" => Some("/spec"),
            "GpuCronJob" => Some("/spec/jobTemplate/spec"),
            _ => None,
        }
    }

    /// Where the object has the spec with the field `upload`. Every kind that runs steps has one.
    pub fn upload_holder_pointer(&self) -> Option<&'static str> {
        if self.own_kind()? == "GpuService" { Some("/spec") } else { self.job_spec_pointer() }
    }

    /// The object's kind, if that is one of this project's.
    pub fn own_kind(&self) -> Option<&str> {
        self.value["kind"].as_str().filter(|kind| OWN_KINDS.contains(kind))
    }
}
