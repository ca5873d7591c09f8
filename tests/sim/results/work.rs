//! The jobs that users write, and the result of running a task.
//!
//! A result is a hash of what the task is given. Nothing here uses the engine's plans or its cache keys.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::launches::instructions;
use gpujob_contract::instructions::{Action, Given};
use gpujob_core::api::GpuJobSpec;
use gpujob_core::engine_io::TaskLaunch;
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::JobUid;

pub const ARTIFACT: &str = "made";
pub const OUTPUT: &str = "sum";
pub const USED_PATH: &str = "data";
/// Of the variables that a task gets, only these can change its result.
const READ_VARIABLES: [&str; 6] = ["MODE", "RATE", "SEEN", "NNODES", "GPUJOB_INDEX", "GPUJOB_VALUE"];

#[derive(Clone, Debug, Default)]
pub struct JobWork {
    pub steps: Vec<StepWork>,
    pub upload: Option<ContentDigest>,
    /// The parameter `rate`.
    pub rate: u8,
    /// All arrays have these values, so any two can be linked by index.
    pub values: Vec<String>,
    pub after: Option<JobUid>,
    pub run_id: Option<String>,
    pub retry_id: Option<String>,
    pub retry_from: Option<usize>,
    pub is_suspended: bool,
    pub is_cancelled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Single,
    Gang,
    Array,
}

/// What a step takes from another. A number is the position of an earlier step.
#[derive(Clone, Debug, PartialEq)]
pub enum Link {
    None,
    Artifact(usize),
    /// The step needs the whole array, and each index uses its own part.
    IndexAfterAll(usize),
    /// Each index needs and uses only the same index.
    Index(usize),
    Output(usize),
    Lines(usize),
    /// The artifact of that job's first step.
    OtherJob(JobUid),
}

#[derive(Clone, Debug)]
pub struct StepWork {
    pub form: Form,
    pub link: Link,
    pub script: u8,
    /// The result does not depend on `script`, so an edit gives the same bytes again.
    pub is_steady: bool,
    pub mode: u8,
    pub file: u8,
    pub artifact_path: Option<&'static str>,
    pub has_output: bool,
    pub reads_rate: bool,
    pub reads_config_map: bool,
    pub reads_secret: bool,
    pub is_cached: bool,
    pub saves_changes: bool,
    pub relaunches: bool,
    pub retry_limit: u32,
    pub max_failed: u32,
    pub gpus: u32,
}

impl Link {
    pub fn source(&self) -> Option<usize> {
        match *self {
            Self::Artifact(source)
            | Self::IndexAfterAll(source)
            | Self::Index(source)
            | Self::Output(source)
            | Self::Lines(source) => Some(source),
            Self::None | Self::OtherJob(_) => None,
        }
    }
}

pub fn step_name(position: usize) -> String {
    format!("s{position}")
}

pub fn position_of(step: &str) -> usize {
    step[1..].parse().unwrap()
}

pub fn upload(number: u8) -> ContentDigest {
    ContentDigest::of(&[number])
}

impl JobWork {
    pub fn draw(random: &mut Rng) -> Self {
        let mut work = Self { values: vec!["a".into(), "b".into()], ..Self::default() };
        work.upload = (random.u8(..4) > 0).then(|| upload(0));
        for _ in 0..random.u8(1..=4) {
            let step = StepWork::draw(random, &work.steps);
            work.steps.push(step);
        }
        work
    }

    /// The step and its descendants.
    pub fn positions_from(&self, first: usize) -> Vec<usize> {
        let mut positions = vec![first];
        for (position, step) in self.steps.iter().enumerate() {
            if step.link.source().is_some_and(|source| positions.contains(&source)) {
                positions.push(position);
            }
        }
        positions
    }

    pub fn spec(&self) -> GpuJobSpec {
        let steps = self.steps.iter().enumerate().map(|(position, step)| step.spec(position, &self.values));
        let spec = json!({
            "steps": Vec::from_iter(steps),
            "upload": self.upload,
            "parameters": {"rate": self.rate.to_string()},
            "after": self.after.as_ref().map(|job| json!([{"job": job, "when": "Always"}])),
            "runId": self.run_id,
            "retryId": self.retry_id,
            "retryFrom": self.retry_from.map(step_name),
            "suspend": self.is_suspended,
            "cancel": self.is_cancelled,
        });
        serde_json::from_value(spec).unwrap()
    }
}

impl StepWork {
    fn draw(random: &mut Rng, earlier: &[Self]) -> Self {
        let form = random.choice([Form::Single, Form::Single, Form::Gang, Form::Array, Form::Array]).unwrap();
        let mut links = vec![Link::None];
        for (position, source) in earlier.iter().enumerate() {
            let is_array = source.form == Form::Array;
            if source.has_output && !is_array {
                links.push(Link::Output(position));
            }
            if source.artifact_path.is_none() {
                continue;
            }
            links.extend([Link::Artifact(position), Link::Artifact(position)]);
            if form == Form::Array && !is_array {
                links.push(Link::Lines(position));
            } else if form == Form::Array && !matches!(source.link, Link::Lines(_)) {
                links.extend([Link::Index(position), Link::Index(position), Link::IndexAfterAll(position)]);
            }
        }
        let link = random.choice(links).unwrap();
        let mut step = Self {
            form,
            is_cached: false,
            link,
            script: 0,
            is_steady: random.u8(..3) == 0,
            mode: 0,
            file: 0,
            artifact_path: (random.u8(..8) > 0).then_some("out"),
            has_output: random.u8(..3) == 0,
            reads_rate: random.bool(),
            reads_config_map: random.bool(),
            reads_secret: random.bool(),
            saves_changes: random.u8(..8) == 0,
            relaunches: random.u8(..5) == 0,
            retry_limit: random.u32(..2),
            max_failed: random.u32(..2),
            gpus: random.u32(..2),
        };
        step.is_cached = step.can_be_cached() && random.u8(..6) > 0;
        step
    }

    pub fn can_be_cached(&self) -> bool {
        !self.saves_changes && !matches!(self.link, Link::IndexAfterAll(_) | Link::Index(_))
    }

    fn script(&self) -> String {
        format!("{} {}", if self.is_steady { "steady" } else { "run" }, self.script)
    }

    fn spec(&self, position: usize, values: &[String]) -> Value {
        let mut step = json!({
            "name": step_name(position),
            "needs": Vec::from_iter(self.link.source().map(step_name)),
            "image": "trainer",
            "script": self.script(),
            "env": [{"name": "MODE", "value": self.mode.to_string()}],
            "files": [{"name": "notes", "content": self.file.to_string()}],
            "artifacts": self.artifact_path.map(|path| json!({ARTIFACT: path})),
            "outputs": self.has_output.then_some([OUTPUT]),
            "cache": self.is_cached,
            "saveChanges": self.saves_changes.then(|| json!({"maxSize": "1Gi"})),
            "nodes": (self.form == Form::Gang).then_some(2),
            "resources": {"gpu": self.gpus, "cpu": "500m"},
            "retries": {
                "limit": self.retry_limit,
                "backoffSeconds": 2,
                "onUnreachable": if self.relaunches { "Relaunch" } else { "Wait" },
            },
        });
        let mut sources = Vec::new();
        sources.extend(self.reads_config_map.then(|| json!({"configMapRef": {"name": "settings"}})));
        sources.extend(self.reads_secret.then(|| json!({"secretRef": {"name": "login"}})));
        step["envFrom"] = json!(sources);
        if self.reads_rate {
            step["inputs"]["RATE"] = json!("parameters.rate");
        }
        if self.form == Form::Array {
            step["array"] = json!({"values": values, "parallelism": 2, "maxFailed": self.max_failed});
        }
        let source = step_name(self.link.source().unwrap_or(0));
        let mut used = json!({"step": source, "artifact": ARTIFACT, "path": USED_PATH});
        match &self.link {
            Link::None => return step,
            Link::Output(_) => {
                step["inputs"]["SEEN"] = json!(format!("steps.{source}.outputs.{OUTPUT}"));
                return step;
            }
            Link::Lines(_) => {
                step["array"]["values"] = Value::Null;
                step["array"]["valuesFrom"] = json!(format!("steps.{source}.artifacts.{ARTIFACT}"));
                return step;
            }
            Link::Artifact(_) => {}
            Link::IndexAfterAll(_) => used["perIndex"] = json!(true),
            Link::Index(_) => {
                used["perIndex"] = json!(true);
                step["needs"] = json!([{"step": source, "perIndex": true}]);
            }
            Link::OtherJob(job) => used["job"] = json!(job),
        }
        step["uses"] = json!([used]);
        step
    }
}

/// What a task is given that can change without its step running again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Surroundings {
    /// From the ConfigMap.
    pub setting: Option<String>,
    /// From the Secret.
    pub token: Option<String>,
    /// The number of the image's push.
    pub push: u32,
    pub upload: Option<ContentDigest>,
}

/// All that a task's result depends on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inputs {
    pub namespace: String,
    pub script: String,
    pub variables: BTreeMap<String, String>,
    pub files: BTreeMap<String, Vec<u8>>,
    pub used: BTreeMap<String, ContentDigest>,
    pub artifact_paths: BTreeMap<String, String>,
    pub outputs: Vec<String>,
    pub surroundings: Surroundings,
}

/// What a task that succeeds leaves.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Made {
    pub artifacts: BTreeMap<String, ContentDigest>,
    pub outputs: BTreeMap<String, String>,
}

impl Inputs {
    /// What the spec alone gives every task of the step.
    pub fn of_spec(namespace: &str, work: &JobWork, position: usize) -> Self {
        let step = &work.steps[position];
        let mut variables = BTreeMap::from([("MODE".into(), step.mode.to_string())]);
        variables.extend(step.reads_rate.then(|| ("RATE".into(), work.rate.to_string())));
        variables.extend((step.form == Form::Gang).then(|| ("NNODES".into(), "2".into())));
        Self {
            namespace: namespace.into(),
            script: step.script(),
            variables,
            files: [("notes".into(), step.file.to_string().into())].into(),
            artifact_paths: step.artifact_path.iter().map(|path| (ARTIFACT.into(), path.to_string())).collect(),
            outputs: Vec::from_iter(step.has_output.then(|| OUTPUT.into())),
            ..Self::default()
        }
    }

    pub fn of_launch(launch: &TaskLaunch) -> Self {
        let instructions = instructions(launch).unwrap();
        let (contents, program) = (&instructions.contents, instructions.program.as_ref().unwrap());
        let Action::Script(script) = &program.action else { panic!("{} has no script", launch.name) };
        let variable = |name: &str| program.variables.get(name).cloned();
        let image = &launch.program.0.image.as_ref().unwrap().name;
        let upload = contents.upload.as_ref().map(|upload| match &upload.present {
            Given::Tree(tree) => tree.digest,
            Given::Archive(_) => panic!("{} got an archive", launch.name),
        });
        let used = BTreeMap::from_iter(contents.uses.iter().map(|used| (used.path.clone(), used.tree.digest)));
        assert_eq!(used.len(), contents.uses.len(), "{} gets two artifacts at one path", launch.name);
        Self {
            namespace: variable("GPUJOB_NAMESPACE").unwrap(),
            script: script.text.trim().into(),
            variables: READ_VARIABLES.iter().filter_map(|name| Some((name.to_string(), variable(name)?))).collect(),
            files: contents.files.iter().map(|file| (file.path.clone(), file.content.clone())).collect(),
            used,
            artifact_paths: program.staging.as_ref().map(|staging| staging.artifacts.clone()).unwrap_or_default(),
            outputs: program.outputs.clone(),
            surroundings: Surroundings {
                setting: variable("SETTING"),
                token: variable("TOKEN"),
                push: image.rsplit('/').next().unwrap().parse().unwrap(),
                upload,
            },
        }
    }

    pub fn run(&self) -> Made {
        let mut read = self.clone();
        if read.script.starts_with("steady") {
            read.script.clear();
        }
        let digest = ContentDigest::of(format!("{read:?}").as_bytes());
        Made {
            artifacts: self.artifact_paths.keys().map(|name| (name.clone(), digest)).collect(),
            outputs: self.outputs.iter().map(|name| (name.clone(), digest.hex()[..12].into())).collect(),
        }
    }
}

/// The lines of the artifact with this digest.
pub fn lines_of(artifact: ContentDigest) -> Vec<String> {
    (0..=usize::from(artifact.0[0] % 3)).map(|line| artifact.hex()[4 * line..][..4].into()).collect()
}

/// The digest of an array's artifact, which has one tree for each index.
pub fn digest_of_indexes(trees: &BTreeMap<u32, ContentDigest>) -> ContentDigest {
    ContentDigest::of(format!("{trees:?}").as_bytes())
}
