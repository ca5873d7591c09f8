//! What one object can make the controller and `gpujob validate` allocate, and the limits that bound it.

use serde_json::{Value, json};

use super::run_seeds;
use super::script::Script;
use gpujob_core::api::decode_spec;
use gpujob_core::engine_io::{Input, MesosState};
use gpujob_core::model::ids::JobRef;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;
use gpujob_import::manifest::{File, Judge};
use simulation::costly_specs;

const MOST_BYTES_HELD: u64 = 20_000_000;
/// Bytes that are freed again cost time, and unlike time they are the same on every machine.
const MOST_BYTES_IN_ALL: u64 = 300_000_000;
/// `validate` also holds the file's tree with its lines, and what the CEL rules work on.
const MOST_BYTES_TO_VALIDATE: u64 = 100_000_000;

fn policy() -> Policy {
    Policy { allowed_host_paths: vec!["/data".parse().unwrap()], ..Policy::default() }
}

fn plan(json: &str) -> Result<Plan, String> {
    Plan::new(&decode_spec(json)?, &JobRef::default(), &policy()).map_err(|error| error.to_string())
}

/// From the object's JSON to its launch, or to the status that refuses it. Returns whether it was valid.
fn admit_within_budget(json: &str) -> bool {
    let mut script = Script::start(json!({"suspend": true, "steps": [{"name": "a", "script": "x"}]}));
    script.config.policy = policy();
    script.restart();
    let mut object = script.kube.jobs["job"].clone();
    object.job.uid = "costly".into();
    let now = script.clocks();
    let cost = allocation_counter::measure(|| {
        object.spec = decode_spec(json);
        script.engine.handle(now, Input::JobSeen(Box::new(object)));
        script.engine.handle(now, Input::AgentsListed(None));
        script.engine.handle(now, super::script::offers(1));
        script.engine.advance(now);
    });
    let is_valid = plan(json).is_ok();
    assert!(cost.bytes_max <= MOST_BYTES_HELD && cost.bytes_total <= MOST_BYTES_IN_ALL, "{cost:?}, valid: {is_valid}");
    is_valid
}

#[test]
fn no_spec_costs_the_controller_more_than_its_budget() {
    let valid = run_seeds(60, |seed, _| admit_within_budget(&costly_specs::generate(seed)).into());
    assert!(valid >= 30 || !super::has_usual_seeds(), "only {valid} of the specs were valid");
}

#[test]
fn no_spec_costs_validate_more_than_its_budget_and_the_schema_admits_them_all() {
    run_seeds(12, |seed, _| {
        let spec = costly_specs::generate(seed);
        let head = r#""apiVersion": "gpujob.dev/v1", "kind": "GpuJob", "metadata": {"name": "job"}"#;
        let file = format!(r#"{{{head}, "spec": {spec}}}"#);
        let mut errors = Vec::new();
        let cost = allocation_counter::measure(|| {
            let file = File::read(file.as_bytes()).unwrap();
            errors = Judge::new(policy(), "default").errors(&file.documents[0].value);
        });
        assert!(cost.bytes_max <= MOST_BYTES_TO_VALIDATE, "{cost:?}");
        assert_eq!(errors.first().map(ToString::to_string), plan(&spec).err());
        0
    });
}

fn hundred_steps(defaults: Value, fields: Value) -> String {
    let step = |index| {
        let mut step = fields.clone();
        step["name"] = format!("s{index}").into();
        step["command"] = json!(["true"]);
        step
    };
    json!({"defaults": defaults, "steps": (0..100).map(step).collect::<Vec<_>>()}).to_string()
}

#[test]
fn the_steps_share_their_defaults() {
    let rule = json!({"attribute": "rack", "operator": "Matches", "values": vec!["a{1000}"; 256]});
    for defaults in
        [json!({"constraints": vec![rule; 32]}), json!({"files": [{"name": "data", "content": "x".repeat(100_000)}]})]
    {
        let json = hundred_steps(defaults, json!({}));
        let mut kept = None;
        let cost = allocation_counter::measure(|| kept = Some(plan(&json).unwrap()));
        assert!(cost.bytes_current < 1_000_000, "{cost:?}");
        assert!(admit_within_budget(&json));
    }
}

#[test]
fn a_spec_past_a_limit_is_refused_with_the_field_and_a_fix() {
    let patterns: Vec<String> = (0..100).map(|index| format!("a{{1000}}{index}")).collect();
    let rule = json!({"attribute": "rack", "operator": "Matches", "values": patterns});
    for (defaults, fields, field, fix) in [
        (json!({"constraints": [rule]}), json!({}), "spec.defaults.constraints[0].values ", "list the values with In"),
        (json!({"agentSelector": {"a": "x".repeat(200_000)}}), json!({}), "spec.defaults ", "set on each step only"),
        (json!({}), json!({"args": vec![""; 2000]}), "spec has more than", "long lists to a file"),
        (
            json!({"resources": {"custom": {"x".repeat(254): 1}}}),
            json!({}),
            "spec.defaults.resources.custom ",
            "use the one",
        ),
    ] {
        let json = hundred_steps(defaults, fields);
        let error = plan(&json).unwrap_err();
        assert!(error.starts_with(field) && error.contains(fix), "{error}");
        assert!(!admit_within_budget(&json));
    }
}

/// A hundred steps that are all ready at once.
fn workflow(parameter: String, fields: impl Fn(usize) -> Value) -> String {
    let step = |index| {
        let mut step = fields(index);
        step["name"] = format!("s{index}").into();
        step["command"] = json!(["true"]);
        step["needs"] = json!([]);
        step
    };
    json!({"parameters": {"p": parameter}, "steps": (0..100).map(step).collect::<Vec<_>>()}).to_string()
}

#[test]
fn no_workflow_costs_more_than_the_budget_whether_it_is_valid_or_not() {
    let inputs = |count: usize, text: &dyn Fn(usize) -> String| json!({"inputs": Value::from_iter((0..count).map(|index| (format!("V{index}"), text(index))))});
    let values_from = |text: &str| json!({"array": {"valuesFrom": text}});
    let in_first = |count: usize, fields: Value| move |step| if step < count { fields.clone() } else { json!({}) };
    let letters = "parameters.p.split('').map(x, x + x).filter(x, x == 'b')";
    for (case, json, is_valid) in [
        ("many inputs", workflow("x".into(), |_| inputs(64, &|index| format!("parameters.p + '{index}'"))), true),
        ("many texts", workflow("x".into(), |step| inputs(64, &|index| format!("{step} + {index}"))), false),
        ("large inputs", workflow("x".repeat(50_000), |_| inputs(1, &|_| "parameters.p".into())), true),
        ("too large inputs", workflow("x".repeat(60_000), in_first(20, inputs(64, &|_| "parameters.p".into()))), false),
        ("many values", workflow("x\n".repeat(10_000), in_first(12, values_from("parameters.p"))), true),
        ("too many values", workflow("x\n".repeat(10_000), |_| values_from("parameters.p")), false),
        ("large values", workflow(format!("{}\n", "x".repeat(599)).repeat(100), |_| values_from("parameters.p")), true),
        ("loops", workflow("x".repeat(32_000), in_first(2, values_from(letters))), true),
        ("too many loops", workflow("x".repeat(32_000), |_| values_from(letters)), false),
        ("long text", workflow("x".repeat(65_000), in_first(1, inputs(1, &|_| ["parameters.p"; 35].join("+")))), false),
    ] {
        assert_eq!(admit_within_budget(&json), is_valid, "{case}");
    }
}

#[test]
fn no_artifacts_or_uses_cost_more_than_the_budget() {
    for (artifacts_per_step, of_other_job, is_valid) in [(7, false, true), (8, false, false), (1, true, false)] {
        let json = costly_specs::with_results(artifacts_per_step, of_other_job);
        assert_eq!(admit_within_budget(&json), is_valid, "{artifacts_per_step} {of_other_job}");
    }
}

#[test]
fn a_job_that_has_ended_holds_its_status_only_once() {
    let steps: Vec<Value> = (0..20).map(|index| json!({"name": format!("s{index}"), "command": ["true"]})).collect();
    let mut script = Script::start(json!({"steps": steps}));
    let bytes_of_engine = |script: &mut Script| {
        let blank = super::world::engine(script.clocks());
        let engine = std::mem::replace(&mut script.engine, blank);
        -allocation_counter::measure(|| drop(engine)).bytes_current
    };
    let bytes_of_status = |script: &Script| {
        let status = script.status().clone();
        -allocation_counter::measure(|| drop(status)).bytes_current
    };
    let measure = |script: &mut Script| {
        script.wait(2, None);
        (bytes_of_engine(script), bytes_of_status(script))
    };
    let (engine_before, status_before) = measure(&mut script);
    script.restart();
    while !script.status().is_finished() {
        script.offer();
        script.report(MesosState::Finished);
    }
    let (engine_after, status_after) = measure(&mut script);
    // A job that waits holds its status both as it is and as it is stored.
    let apart_from_status = engine_before - 2 * status_before;
    let copies = (engine_after - apart_from_status) as f64 / status_after as f64;
    assert!((0.8..1.5).contains(&copies), "the engine holds {copies:.2} times the status");
}
