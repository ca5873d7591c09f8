//! The fields that only a step has. `settings.rs` has those that `spec.defaults` can set too.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::check::Check;
use super::limits::{
    IMAGE_NAME, LABEL, MAX_EXPRESSION_LENGTH, MAX_FAILED, MAX_GROUPS, MAX_INDEXES, MAX_NODES, MAX_PARALLELISM,
    MAX_PORTS, MAX_VALUES, VALUE_NAME,
};
use super::results::{SaveChanges, Use, When};
use super::settings::{Constraint, EnvVar, Resources, StepSettings};

const DEFAULT_PARALLELISM: u32 = 100;

/// One step, run as one Mesos task that holds its resources only while it runs.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
// Atomic, so that an apply replaces a step whole and leaves no old field, and the API server tracks fewer owners.
#[schemars(extend("x-kubernetes-map-type" = "atomic", "x-kubernetes-validations" = [
    {"rule": "!(has(self.script) && has(self.command))", "message": "set either script or command, not both"},
    {"rule": "!(has(self.script) && has(self.args))", "message": "args go with command; write them into the script"},
    {"rule": "!(has(self.array) && has(self.nodes))", "message": "set either array or nodes, not both"},
    {"rule": "!has(self.groups) || !has(self.array) && !has(self.nodes)", "message": "groups go with neither array nor nodes; give each group a count"},
    {"rule": "!has(self.sameAttribute) || has(self.nodes) || has(self.groups)", "message": "sameAttribute needs nodes or groups"},
]))]
pub struct Step {
    /// The step's name: lower-case letters, digits and dashes, unique within the job.
    #[schemars(length(min = 1, max = 63), pattern(LABEL))]
    pub name: String,
    /// A script, run by the interpreter on its #! line, else by bash -eo pipefail, else by sh -e.
    #[schemars(length(min = 1))]
    pub script: Option<String>,
    /// The program and its arguments, passed unchanged: neither $VAR nor $(VAR) is expanded. With an image, leave out
    /// both this and script to run its entrypoint.
    #[schemars(length(min = 1, max = 1024))]
    pub command: Option<Vec<String>>,
    /// Further arguments for command, or for the image's entrypoint. An image with only a CMD runs the first word of
    /// that with these.
    #[schemars(length(max = 4096))]
    pub args: Option<Vec<String>>,
    /// The earlier steps that must end before this one starts. Defaults to the step before it, and [] means none. Steps
    /// whose needs are met run at the same time.
    #[schemars(length(max = 99))]
    pub needs: Option<Vec<Need>>,
    /// Runs the step if none of its ancestors failed (Succeeded, the default), if one did (Failed), or either way
    /// (Always). Its ancestors are the steps that it needs, those that they need, and so on.
    pub when: Option<When>,
    /// A CEL expression, such as parameters.publish == "true". If it is false the step is skipped, takes no resources,
    /// and holds up no other.
    #[serde(rename = "if")]
    #[schemars(length(min = 1, max = MAX_EXPRESSION_LENGTH))]
    pub condition: Option<String>,
    /// Environment variables whose values are CEL expressions over parameters and the ancestors' outputs, phase, reason
    /// and exitCode, such as {LR: parameters.lr, BEST: steps.pick.outputs.best}.
    #[schemars(extend(
        "maxProperties" = 64,
        "additionalProperties" = {"type": "string", "minLength": 1, "maxLength": MAX_EXPRESSION_LENGTH},
    ))]
    pub inputs: Option<BTreeMap<String, String>>,
    /// Runs the step once for each index, with GPUJOB_INDEX and GPUJOB_VALUE set.
    pub array: Option<Array>,
    /// Runs this many copies on different agents, with NODE_RANK, NNODES, MASTER_ADDR and MASTER_PORT set. All start or
    /// none does, and one failing stops the rest. Not together with workspace.size.
    #[schemars(range(min = 1, max = MAX_NODES))]
    pub nodes: Option<u32>,
    /// Kinds of members, such as a parameter server and its workers. All start or none does, they may share an agent, and
    /// one failing stops the rest. Each gets GPUJOB_GROUP, GPUJOB_GROUP_RANK, GPUJOB_PORT, and every group's host:port
    /// list as GPUJOB_GROUP_<NAME>. Not together with workspace.size.
    #[schemars(
        length(min = 1, max = MAX_GROUPS),
        extend("x-kubernetes-validations" = [
            {"rule": "self.all(group, self.exists_one(other, other.name == group.name))", "message": "two groups have the same name; give each its own"},
            {"rule": "self.exists(group, !has(group.helper) || !group.helper)", "message": "every group is a helper, so nothing would end the step; remove helper from one"},
        ])
    )]
    pub groups: Option<Vec<Group>>,
    /// With nodes or groups, an agent attribute such as rack. All members run on agents that have the same value for it.
    #[schemars(length(min = 1, max = 253))]
    pub same_attribute: Option<String>,
    /// Names of ports: lower-case letters, digits and dashes. Each task is given a free port of its agent for each, in
    /// GPUJOB_PORT_<NAME>, and status has their addresses.
    #[schemars(length(max = MAX_PORTS), inner(length(min = 1, max = 63), pattern(LABEL)))]
    pub ports: Option<Vec<String>>,
    /// Says whether a task is ready for requests. It stops nothing.
    pub readiness: Option<Check>,
    /// Stops a task that keeps failing it. The attempt then fails with the reason Unhealthy, and spends a retry.
    pub liveness: Option<Check>,
    /// Names of files that the step writes in $GPUJOB_OUTPUTS: letters, digits, _, - and dots. Their text is stored in
    /// status, up to 32Ki each and 64Ki for the job. With nodes they are rank 0's, and with groups those of the
    /// first member that is no helper. An array's are kept in the store instead.
    #[schemars(length(max = 32), inner(length(max = 63), pattern(VALUE_NAME)))]
    pub outputs: Option<Vec<String>>,
    /// Names for files or folders of the working directory, such as {model: model.pt}. They are kept in the store when
    /// the step succeeds, each index's apart. With nodes or groups they come from the same member as the outputs.
    #[schemars(extend(
        "maxProperties" = 32,
        "additionalProperties" = {"type": "string", "minLength": 1, "maxLength": 1024},
    ))]
    pub artifacts: Option<BTreeMap<String, String>>,
    /// Artifacts of ancestors or of other jobs, to put in the working directory on whichever agent the step gets.
    #[schemars(length(max = 32))]
    pub uses: Option<Vec<Use>>,
    /// When true, and this namespace has run the same work before, the step takes that run's artifacts and outputs and
    /// does not run. Not together with a workspace, volumes or fetch.
    pub cache: Option<bool>,
    /// Keeps in the store the files that the step has made or changed in its working directory, however it ends. gpujob
    /// run sets this for a command. Not together with a workspace.
    pub save_changes: Option<SaveChanges>,
    #[serde(flatten)]
    pub settings: StepSettings,
}

impl Step {
    /// How many tasks start together, in a step with `nodes` or `groups`.
    pub fn gang_size(&self) -> Option<u32> {
        match &self.groups {
            Some(groups) => Some(groups.iter().map(Group::count).fold(0, u32::saturating_add)),
            None => self.nodes,
        }
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.valuesFrom) ? !has(self.count) && !has(self.values) : has(self.count) != has(self.values)",
        "message": "set exactly one of count and values, or else valuesFrom",
    },
]))]
pub struct Array {
    /// The number of indexes, which count from 0.
    #[schemars(range(min = 1, max = MAX_INDEXES))]
    pub count: Option<u32>,
    /// Instead: one string for each index. Quote numbers.
    #[schemars(length(min = 1, max = MAX_VALUES))]
    pub values: Option<Vec<String>>,
    /// Instead: a CEL expression that gives a list, or text with one value a line, such as steps.split.outputs.shards.
    /// Or else just steps.STEP.artifacts.NAME, for the lines of that file. With no values, the step succeeds at once.
    #[schemars(length(min = 1, max = MAX_EXPRESSION_LENGTH))]
    pub values_from: Option<String>,
    /// The most indexes under way at once. Defaults to 100.
    #[schemars(range(min = 1, max = MAX_PARALLELISM))]
    pub parallelism: Option<u32>,
    /// The step succeeds with up to this many failed indexes. Defaults to 0.
    #[schemars(range(min = 0, max = MAX_FAILED))]
    pub max_failed: Option<u32>,
    /// Once more than maxFailed indexes have failed, Stop (the default) launches no more, and Continue runs all the
    /// others. The step fails either way.
    pub on_failure: Option<OnFailure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum OnFailure {
    Stop,
    Continue,
}

impl Array {
    /// `None` unless exactly one of `count` and `values` is set.
    pub fn size(&self) -> Option<u32> {
        self.count.xor(self.values.as_ref().map(|values| values.len() as u32))
    }

    pub fn parallelism(&self) -> u32 {
        self.parallelism.unwrap_or(DEFAULT_PARALLELISM).clamp(1, MAX_PARALLELISM)
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
#[serde(expecting = "must be a step's name, in quotes if it reads as a number, or {step: NAME, perIndex: true}")]
pub enum Need {
    Name(String),
    Detailed { step: String, per_index: Option<bool> },
}

impl Need {
    pub fn step(&self) -> &str {
        let (Self::Name(step) | Self::Detailed { step, .. }) = self;
        step
    }

    pub fn is_per_index(&self) -> bool {
        matches!(self, Self::Detailed { per_index: Some(true), .. })
    }
}

/// The schema has no type, because a CRD has no other way to allow both text and a map.
impl JsonSchema for Need {
    fn schema_name() -> Cow<'static, str> {
        "Need".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "The name of an earlier step, or {step: NAME, perIndex: true}.",
            "x-kubernetes-preserve-unknown-fields": true,
            "minLength": 1,
            "maxLength": 63,
            "required": ["step"],
            "properties": {
                "step": {"description": "The name of an earlier step.", "type": "string", "maxLength": 63},
                "perIndex": {
                    "description": "Between arrays of one size: index N starts when index N of that step has \
                                    succeeded, and is skipped if it has not.",
                    "type": "boolean",
                },
            },
        })
    }
}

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

    /// The group's fields that a step has in its `StepSettings`.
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
