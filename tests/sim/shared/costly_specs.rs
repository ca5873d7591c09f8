//! Generates specs that the API server would store, and that are as costly as their size allows.

use fastrand::Rng;
use serde_json::{Value, json};

/// A little under what etcd stores.
const LARGEST_BYTES: usize = 1400 << 10;

/// A field of a step that can hold much.
struct Field {
    path: &'static [&'static str],
    can_be_default: bool,
    most_items: usize,
    longest_text: usize,
    /// Makes an item from a text that no other item has.
    item: fn(String) -> Value,
    is_map: bool,
}

const LIST: Field =
    Field { path: &[], can_be_default: true, most_items: 1, longest_text: 200, item: Value::String, is_map: false };

const FIELDS: [Field; 18] = [
    Field { path: &["python", "packages"], most_items: 256, longest_text: 1000, ..LIST },
    Field { path: &["args"], can_be_default: false, most_items: 4096, longest_text: 100_000, ..LIST },
    Field { path: &["array", "values"], can_be_default: false, most_items: 10_000, longest_text: 40_000, ..LIST },
    Field { path: &["agentSelector"], most_items: 32, longest_text: 100_000, is_map: true, ..LIST },
    Field { path: &["resources", "custom"], most_items: 16, item: |_| json!(1), is_map: true, ..LIST },
    Field { path: &["constraints"], most_items: 32, longest_text: 500, item: |text| rule("NotIn", 256, &text), ..LIST },
    Field { path: &["constraints"], most_items: 32, longest_text: 500, item: |text| rule("Matches", 1, &text), ..LIST },
    Field {
        path: &["constraints"],
        most_items: 32,
        item: |text| rule("Matches", 256, &format!("a{{1000}}{text}")),
        ..LIST
    },
    Field { path: &["env"], most_items: 256, item: |text| json!({"name": text}), ..LIST },
    Field { path: &["env"], longest_text: 50_000, item: |text| json!({"name": "LARGE", "value": text}), ..LIST },
    Field {
        path: &["env"],
        most_items: 256,
        item: |text| json!({"name": text, "valueFrom": {"secretKeyRef": {"name": text, "key": "key"}}}),
        ..LIST
    },
    Field { path: &["envFrom"], most_items: 32, item: |text| json!({"configMapRef": {"name": text}}), ..LIST },
    Field { path: &["files"], longest_text: 110_000, item: |text| json!({"name": "large", "content": text}), ..LIST },
    Field { path: &["files"], most_items: 64, item: |text| json!({"name": text, "content": "\u{1}\"\n"}), ..LIST },
    Field {
        path: &["fetch"],
        most_items: 64,
        longest_text: 4000,
        item: |text| json!({"uri": format!("https://host/file?{text}"), "once": true}),
        ..LIST
    },
    Field { path: &["fetch"], most_items: 64, item: |text| json!({"uri": format!("https://host/{text}")}), ..LIST },
    Field {
        path: &["volumes"],
        most_items: 32,
        item: |text| json!({"hostPath": "/data", "mountPath": format!("/{text}")}),
        ..LIST
    },
    Field { path: &["retries", "onExitCodes"], most_items: 255, item: |_| json!(1), ..LIST },
];

fn rule(operator: &str, values: usize, text: &str) -> Value {
    let values: Vec<String> = (0..values).map(|index| format!("{index}{text}")).collect();
    json!({"attribute": "rack", "operator": operator, "values": values})
}

/// Costs are highest at the limits, so half of all sizes are the limit itself.
fn up_to(limit: usize, random: &mut Rng) -> usize {
    if random.bool() { limit } else { (limit as f64).powf(random.f64()) as usize }
}

/// Gives the JSON of a spec. It mounts only `/data`.
pub fn generate(seed: u64) -> String {
    let random = &mut Rng::with_seed(seed);
    let step = |index| json!({"name": format!("s{index}"), "command": ["true"]});
    let mut steps: Vec<Value> = (0..up_to(100, random)).map(step).collect();
    let mut defaults = json!({});
    let field_count = random.usize(1..=3);
    for _ in 0..field_count {
        let field = &FIELDS[random.usize(..FIELDS.len())];
        let is_default = field.can_be_default && random.bool();
        let owners = if is_default { std::slice::from_mut(&mut defaults) } else { &mut steps[..] };
        let bytes = up_to(LARGEST_BYTES / field_count, random).max(10_000) / owners.len();
        let count = up_to(field.most_items, random);
        let padding = "x".repeat(up_to(field.longest_text.min(bytes), random));
        for (number, owner) in owners.iter_mut().enumerate() {
            let texts = (0..count).map(|index| format!("t{number}x{index}{padding}"));
            fill(owner, field, texts, bytes);
        }
    }
    json!({"steps": steps, "defaults": defaults, "workspace": {"size": "1Gi"}}).to_string()
}

/// A spec whose steps can all run at once in one workspace, each with as many uses as it may have. Uses have to match
/// artifacts, so `generate` cannot fill them in at random.
pub fn with_results(artifacts_per_step: usize, are_uses_of_other_job: bool) -> String {
    let folder = "x/".repeat(150);
    let artifacts = Value::from_iter((0..artifacts_per_step).map(|index| (format!("a{index}"), folder.clone())));
    let job = are_uses_of_other_job.then_some("other");
    let used = |index| json!({"job": job, "step": "s0", "artifact": "a0", "path": format!("{folder}{index}")});
    let uses: Vec<Value> = (0..32).map(used).collect();
    let step = |index| json!({"name": format!("s{index}"), "command": ["true"], "artifacts": artifacts});
    let mut steps: Vec<Value> = (0..100).map(step).collect();
    for step in &mut steps[1..] {
        step["needs"] = json!(["s0"]);
        step["uses"] = json!(uses);
    }
    json!({"steps": steps, "workspace": {"size": "1Gi"}}).to_string()
}

/// Sets the field to as many items as fit in `bytes`, if any do.
fn fill(owner: &mut Value, field: &Field, texts: impl Iterator<Item = String>, bytes: usize) {
    let mut used = 0;
    let fits = |item: &Value| {
        used += item.to_string().len() + if field.is_map { 8 } else { 1 };
        used <= bytes
    };
    let items: Vec<Value> = texts.map(field.item).take_while(fits).collect();
    if items.is_empty() {
        return;
    }
    let place = field.path.iter().fold(owner, |parent, name| &mut parent[name]);
    *place = if field.is_map {
        items.into_iter().enumerate().map(|(index, item)| (format!("k{index}"), item)).collect()
    } else {
        items.into()
    };
}
