//! One entry of a step's `groups`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::check::Check;
use super::limits::{IMAGE_NAME, LABEL, MAX_NODES, MAX_PORTS};
use super::settings::{Constraint, EnvVar, Resources, StepSettings};

/// Members that are alike. What a group does not set is the step's.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!(has(self.script) && has(self.command))", "message": "set either script or command, not both"},
    {"rule": "!(has(self.script) && has(self.args))", "message": "args go with command; write them into the script"},
]))]
pub struct Group {
    /// The group's name: lower-case letters, digits and dashes, unique within the step.
    #[schemars(length(min = 1, max = 63), pattern(LABEL))]
    pub name: String,
    /// How many members it has. Defaults to 1. A step's groups may have 256 in all.
    #[schemars(range(min = 1, max = MAX_NODES))]
    pub count: Option<u32>,
    /// When true, its members are stopped once all other members have succeeded, and that is no failure.
    pub helper: Option<bool>,
    /// In place of the step's script or command.
    #[schemars(length(min = 1))]
    pub script: Option<String>,
    /// In place of the step's script or command, and of its args.
    #[schemars(length(min = 1, max = 1024))]
    pub command: Option<Vec<String>>,
    /// In place of the step's args.
    #[schemars(length(max = 4096))]
    pub args: Option<Vec<String>>,
    /// In place of the step's image.
    #[schemars(length(max = 512), pattern(IMAGE_NAME))]
    pub image: Option<String>,
    /// Environment variables, which are merged with the step's by name.
    #[schemars(length(max = 32))]
    pub env: Option<Vec<EnvVar>>,
    /// What each member is given, merged with the step's resources by key.
    pub resources: Option<Resources>,
    /// Attributes that each member's agent must have, merged with the step's by key.
    #[schemars(extend("maxProperties" = 32))]
    pub agent_selector: Option<BTreeMap<String, String>>,
    /// Conditions on each member's agent, besides the step's.
    #[schemars(length(max = 32))]
    pub constraints: Option<Vec<Constraint>>,
    /// Names of ports for each member, besides the step's.
    #[schemars(length(max = MAX_PORTS), inner(length(min = 1, max = 63), pattern(LABEL)))]
    pub ports: Option<Vec<String>>,
    /// In place of the step's readiness.
    pub readiness: Option<Check>,
    /// In place of the step's liveness.
    pub liveness: Option<Check>,
}

impl Group {
    pub fn count(&self) -> u32 {
        self.count.unwrap_or(1)
    }

    /// Those of its fields that a step has among its settings.
    pub fn settings(&self) -> StepSettings {
        StepSettings {
            image: self.image.clone(),
            env: self.env.clone(),
            resources: self.resources.clone(),
            agent_selector: self.agent_selector.clone(),
            constraints: self.constraints.clone(),
            ..StepSettings::default()
        }
    }
}
