use std::sync::Arc;

use super::job::Plan;
use super::policy::Policy;
use super::python_sources::Sources;
use super::references;
use super::step::StepPlan;
use crate::model::amounts::ResourceKind;
use crate::model::hidden::Hidden;
use crate::model::ids::JobRef;
use crate::model::python::Declaration;
use crate::model::references::{Contents, ReferenceKind};
use crate::model::time::seconds;

fn plan(yaml: &str) -> Result<Plan, String> {
    let allowed_host_paths = vec!["/data/sets/".parse().unwrap(), "other=/other".parse().unwrap()];
    let policy = Policy { allowed_host_paths, ..Policy::default() };
    let job = JobRef { uid: "uid".into(), namespace: "team".into(), name: "job".into() };
    Plan::new(&serde_yaml::from_str(yaml).unwrap(), &job, &policy).map_err(|error| error.to_string())
}

fn step(fields: &str) -> Result<Arc<StepPlan>, String> {
    plan(&format!("steps: [{{name: a, {fields}}}]")).map(|plan| plan.steps[0].clone())
}

#[test]
fn defaults_merge_by_key_or_add_up() {
    let plan = plan(
        "{defaults: {resources: {cpu: 2, gpu: 1}, env: [{name: A, value: x}, {name: B, value: x}], files: [{configMap: one}], timeoutSeconds: 5},
          steps: [{name: a, script: x, resources: {gpu: 0}, env: [{name: B, value: y}], files: [{configMap: two}]}]}",
    );
    let step = &plan.unwrap().steps[0];
    assert_eq!(ResourceKind::ALL.map(|kind| step.shape.need[kind]), [0, 1_024_000, 2000, 0]);
    assert_eq!(step.env.iter().map(|variable| variable.value.as_deref().unwrap()).collect::<Vec<_>>(), ["x", "y"]);
    assert_eq!((step.files.len(), step.timeout, step.user.as_str()), (2, Some(seconds(5)), "nobody"));
}

/// A changed digest would make the next edit of any stored job run that job from the start.
#[test]
fn digests_are_the_same_in_every_release() {
    let step = step(
        "command: [a], args: [b], image: i, env: [{name: A, value: x}, {name: B, valueFrom: {secretKeyRef: {name: s, key: k}}}],
         envFrom: [{configMapRef: {name: c}}], files: [{name: f, content: x}], fetch: [{uri: 'http://h/f', cache: true}],
         volumes: [{hostPath: /data/sets, mountPath: d}], runAsUser: nobody, retries: {limit: 1}, resources: {gpu: 1}",
    );
    let step = step.unwrap();
    assert_eq!(
        (step.work_hash.as_str(), step.settings_hash.as_str()),
        ("552130d7c1790f8a85855450", "525d5170c5cb8b2446c56c58")
    );
}

#[test]
fn only_what_a_step_does_is_its_work() {
    let script_with = |fields: &str| step(&format!("script: x, {fields}")).unwrap();
    let base = script_with("");
    for same in ["python: {}", "env: []", "resources: {cpu: 1000m, memory: 1024Mi}", "when: Succeeded", "retries: {}"] {
        let edited = script_with(same);
        assert!(edited.work_hash == base.work_hash && edited.settings_hash == base.settings_hash, "{same}");
    }
    for how in [
        "resources: {gpu: 1}",
        "timeoutSeconds: 1",
        "queueTimeoutSeconds: 1",
        "retries: {limit: 1}",
        "imagePullSecret: s",
        "when: Always",
    ] {
        let edited = script_with(how);
        assert!(edited.work_hash == base.work_hash && edited.settings_hash != base.settings_hash, "{how}");
    }
    for what in [
        "python: {project: .}",
        "image: i",
        "env: [{name: A}]",
        "files: [{configMap: c}]",
        "fetch: [{uri: 'http://h/f'}]",
        "runAsUser: nobody",
    ] {
        assert_ne!(script_with(what).work_hash, base.work_hash, "{what}");
    }
}

#[test]
fn a_step_takes_the_python_of_the_defaults_unless_it_has_its_own() {
    let plan = plan(
        "{defaults: {python: {project: ./lib/}},
          steps: [{name: a, script: x}, {name: b, script: x, python: {packages: [numpy]}}, {name: c, image: i, python: {}}]}",
    );
    let steps = plan.unwrap().steps;
    assert_eq!(
        Vec::from_iter(steps.iter().map(|step| step.python.as_ref().map(|python| python.declaration.clone()))),
        [Some(Declaration::Project("lib".into())), Some(Declaration::Packages(vec!["numpy".into()])), None]
    );
}

#[test]
fn a_python_that_cannot_be_built_or_given_names_its_field() {
    let many = format!("script: x, python: {{packages: [{}]}}", vec!["n".repeat(1000); 17].join(","));
    for (fields, says) in [
        ("script: x, python: {project: ., script: a.py}", "steps[0].python must have only one"),
        ("script: x, python: {project: /home/me}", "python.project must be relative"),
        ("script: x, python: {requirements: ../r.txt}", "python.requirements"),
        ("script: x, python: {script: .}", "python.script is a folder"),
        ("script: x, python: {packages: [numpy, --pre]}", "python.packages[1] must be one requirement"),
        (&many, "python.packages takes over 16 KiB"),
        ("image: i, python: {project: .}", "set command, or python: {}"),
        ("script: x, python: {project: .}, groups: [{name: a, image: i}, {name: b}]", "different images"),
    ] {
        let problem = step(fields).unwrap_err();
        assert!(problem.contains(says), "{problem}");
    }
}

#[test]
fn an_environment_goes_by_which_secret_a_variable_is_from_and_never_by_its_value() {
    let env =
        "env: [{name: UV_PYTHON, value: same}, {name: UV_INDEX, valueFrom: {secretKeyRef: {name: s, key: UV_PYTHON}}}]";
    let step =
        step(&format!("script: x, python: {{packages: []}}, envFrom: [{{secretRef: {{name: s}}}}], {env}")).unwrap();
    let secret = Contents { data: Hidden([("UV_PYTHON".into(), "same".into())].into()), ..Contents::default() };
    let found = [((ReferenceKind::Secret, "s".into()), Arc::new(secret))].into();
    let variables = Sources::new(&step, &references::resolve(&step, &found).unwrap().inputs).variables;
    assert_eq!([&variables["UV_INDEX"], &variables["UV_PYTHON"]], ["secret:s/UV_PYTHON", "same"]);
}

#[test]
fn host_paths_are_compared_by_whole_normalised_components() {
    let mount = |path: &str| {
        step(&format!("script: x, volumes: [{{hostPath: '{path}', mountPath: d}}]"))
            .map(|step| step.volumes[0].host_path.clone())
    };
    assert_eq!(mount("/data//./sets/a/"), Ok("/data/sets/a".into()));
    assert_eq!(mount("/data/sets/gpujob_team_job_uid"), Ok("/data/sets/gpujob_team_job_uid".into()));
    for path in [
        "/data",
        "/data/sets2",
        "/data/sets/../../etc",
        "/other",
        "/",
        "data/sets",
        "/data/sets/gpujob_other_job_uid",
        "/data/sets/gpujob_i_other_uid_1",
    ] {
        assert!(mount(path).is_err_and(|error| error.starts_with("spec.steps[0].volumes[0].hostPath")), "{path}");
    }
}

#[test]
fn no_name_or_url_leads_out_of_the_working_directory_or_onto_the_host() {
    for (fields, field) in [
        ("files: [{name: ../x, content: x}]", "files[0].name"),
        ("files: [{name: /etc/x, content: x}]", "files[0].name"),
        ("fetch: [{uri: 'http://h/f', outputFile: a/../../x}]", "fetch[0].outputFile"),
        ("fetch: [{uri: 'http://h/'}]", "fetch[0].uri"),
        ("fetch: [{uri: etc/shadow}]", "fetch[0].uri"),
        ("fetch: [{uri: 'file:/etc/shadow'}]", "fetch[0].uri"),
        ("fetch: [{uri: 'FILE:///etc/shadow'}]", "fetch[0].uri"),
        ("fetch: [{uri: 'file://localhost/etc/shadow'}]", "fetch[0].uri"),
        ("fetch: [{uri: 'viewfs:///etc/shadow'}]", "fetch[0].uri"),
        ("volumes: [{hostPath: /data/sets, mountPath: ../x}]", "volumes[0].mountPath"),
        ("volumes: [{hostPath: /data/sets, mountPath: /}]", "volumes[0].mountPath"),
        ("image: a/../../x", "image"),
    ] {
        let error = step(&format!("script: x, {fields}")).expect_err(fields);
        assert!(error.starts_with(&format!("spec.steps[0].{field} ")), "{error}");
    }
}

#[test]
fn an_entrypoint_is_refused_what_needs_our_executor() {
    assert!(step("image: i, args: [a], env: [{name: EPOCHS, value: '3'}]").is_ok());
    for name in ["LD_PRELOAD", "PATH", "GLOG_log_dir", "GLIBC_TUNABLES", "OPENSSL_CONF"] {
        assert!(step(&format!("image: i, env: [{{name: {name}}}]")).is_err_and(|error| error.contains(name)));
        assert!(step(&format!("image: i, command: [a], env: [{{name: {name}}}]")).is_ok());
    }
    for fields in [
        "fetch: [{uri: 'http://h/gpujob-workspace'}]",
        "fetch: [{uri: 'http://h/f', outputFile: stderr}]",
        "volumes: [{hostPath: /data/sets, mountPath: stdout/x}]",
        "liveness: {command: [x]}",
    ] {
        assert!(step(&format!("image: i, {fields}")).is_err_and(|error| error.contains("command")), "{fields}");
        assert!(step(&format!("image: i, command: [a], {fields}")).is_ok(), "{fields}");
    }
    assert!(step("image: i, files: [{configMap: c}]").is_err_and(|error| error.contains("set command")));
    assert!(
        plan("{workspace: {size: 1Gi}, steps: [{name: a, image: i}]}")
            .is_err_and(|error| error.contains("set command"))
    );
}

#[test]
fn a_warning_or_a_continuation_needs_a_time_limit_that_it_fits() {
    let warning = "warning: {signal: USR1, seconds: 60}";
    for (fields, error) in [
        (format!("script: x, {warning}"), "spec.steps[0].warning needs a time limit to warn of; set timeoutSeconds"),
        ("script: x, retries: {onTimeout: Continue}".into(), "spec.steps[0].retries.onTimeout needs a time limit"),
        (format!("script: x, timeoutSeconds: 60, {warning}"), "spec.steps[0].warning.seconds is 60, and a has a"),
        (format!("image: i, timeoutSeconds: 61, {warning}"), "spec.steps[0] runs its image's entrypoint"),
    ] {
        let found = step(&fields).err().unwrap_or_default();
        assert!(found.starts_with(error), "{found}");
    }
    assert!(step(&format!("script: x, timeoutSeconds: 61, {warning}")).is_ok());

    let with_default = |fields: &str| plan(&format!("{{defaults: {{{warning}}}, steps: [{{name: a, {fields}}}]}}"));
    assert!(with_default("script: x").is_ok(), "a default does not oblige every step to have a limit");
    let too_long = with_default("script: x, timeoutSeconds: 30");
    assert!(too_long.is_err_and(|error| error.starts_with("spec.defaults.warning.seconds is 60")));
}

/// The text of a placement rule in the settings digest must not change when messages are reworded.
#[test]
fn the_digest_of_placement_rules_is_the_same_in_every_release() {
    let step = step(
        "script: x, agentSelector: {zone: b, model: a100, blank: ''},
         constraints: [
           {attribute: rack, operator: In, values: [r1, 'r2 ']}, {attribute: rack, operator: NotIn, values: [r3, r4]},
           {attribute: ib, operator: Exists}, {attribute: spot, operator: DoesNotExist},
           {attribute: cuda, operator: Gt, values: ['11.8']}, {attribute: cuda, operator: Lt, values: ['13']},
           {attribute: hostname, operator: Matches, values: ['gpu-[0-9]+']}]",
    );
    assert_eq!(step.unwrap().settings_hash, "9c63d4a00ff85a435d83f9ed");
}

#[test]
fn a_group_takes_from_its_step_what_it_does_not_set() {
    let step = step(
        "command: [a], args: [b], ports: [web], resources: {cpu: 2, gpu: 1}, env: [{name: A, value: x}], groups: [
           {name: same}, {name: other-args, args: [c]},
           {name: own, count: 2, command: [d], ports: [admin], resources: {gpu: 0}, env: [{name: A, value: y}]}]",
    );
    let describe = |member: &StepPlan| {
        let amounts = [ResourceKind::Cpu, ResourceKind::Gpu].map(|kind| member.shape.need[kind] / 1000);
        format!("{:?} {:?} {amounts:?} {}", member.action, member.ports(), member.env[0].value.as_ref().unwrap())
    };
    assert_eq!(
        step.unwrap().task_plans().map(describe).collect::<Vec<_>>(),
        [
            r#"Command(["a", "b"]) ["web"] [2, 1] x"#,
            r#"Command(["a", "c"]) ["web"] [2, 1] x"#,
            r#"Command(["d"]) ["web", "admin"] [2, 0] y"#,
        ]
    );
}

#[test]
fn what_a_group_runs_is_work_and_what_it_is_given_is_not() {
    let with = |fields: &str| step(&format!("script: x, ports: [web], groups: [{{name: g, {fields}}}]")).unwrap();
    let base = with("");
    for (fields, is_same_work, has_same_settings) in [
        ("count: 1, helper: false, env: []", true, true),
        ("resources: {gpu: 1}", true, false),
        ("agentSelector: {rack: r1}", true, false),
        ("liveness: {tcp: {port: web}}", true, false),
        ("count: 2", false, true),
        ("script: y", false, true),
        ("env: [{name: A}]", false, true),
    ] {
        let edited = with(fields);
        let seen = (edited.work_hash == base.work_hash, edited.settings_hash == base.settings_hash);
        assert_eq!(seen, (is_same_work, has_same_settings), "{fields}");
    }
}

#[test]
fn faults_in_groups_ports_and_checks_name_their_field() {
    for (fields, expected) in [
        ("script: x, groups: [{name: g}, {name: g}]", r#"groups[1].name repeats "g""#),
        ("script: x, groups: [{name: rank}]", "groups[0].name cannot be rank"),
        ("script: x, groups: [{name: g, helper: true}]", "groups are all helpers"),
        (
            "script: x, groups: [{name: g, count: 256}, {name: h}]",
            "groups must each have a count of 1 or more, and 256",
        ),
        ("script: x, nodes: 2, groups: [{name: g}]", "groups go with neither array nor nodes"),
        ("groups: [{name: g, script: x}, {name: h}]", "groups[1] has nothing to run"),
        ("script: x, sameAttribute: rack", "sameAttribute needs nodes or groups"),
        (
            "script: x, ports: [a], env: [{name: P, valueFrom: {port: b}}]",
            r#"env[P].valueFrom.port is "b", which is not in ports"#,
        ),
        ("script: x, ports: [a], groups: [{name: g, ports: [a]}]", "groups[0].ports[0] repeats a"),
        (
            "script: x, ports: [a, b], readiness: {http: {port: c}}",
            r#"readiness.http.port is "c", which is not in ports; add it there, or use one of a, b"#,
        ),
        (
            "script: x, liveness: {tcp: {port: a}}, groups: [{name: g, ports: [a]}, {name: h}]",
            r#"liveness.tcp.port is "a", which is not in ports"#,
        ),
        (
            "script: x, ports: [a], liveness: {http: {port: a, path: 'a b'}}",
            "liveness.http.path must start with a slash",
        ),
        ("script: x, readiness: {command: [x], startupSeconds: 1}", "readiness.startupSeconds is only for liveness"),
        ("image: i, liveness: {command: [x]}", "liveness.command would run as root"),
        (
            "image: i, ports: [a], readiness: {http: {port: a}}, env: [{name: HOME}]",
            "env: HOME would steer the http check",
        ),
    ] {
        let error = step(fields).map(drop).unwrap_err();
        assert!(error.starts_with(&format!("spec.steps[0].{expected}")), "{fields}: {error}");
    }
}

/// The steps `make`, `rows` and `apart`, and then a step with these fields that needs `rows` and so `make`.
fn after_producers(fields: &str, job_fields: &str) -> Result<Plan, String> {
    let needs = if fields.contains("needs") { "" } else { "needs: [rows]," };
    plan(&format!(
        "{{steps: [{{name: make, script: x, artifacts: {{table: out, long-list: out/list}}}},
           {{name: rows, script: x, array: {{count: 2}}, artifacts: {{model: .}}, outputs: [loss]}},
           {{name: apart, script: x, needs: []}}, {{name: last, command: [x], {needs} {fields}}}], {job_fields}}}"
    ))
}

const PER_INDEX_OF_ROWS: &str = "array: {count: 2}, needs: [{step: rows, perIndex: true}]";

#[test]
fn the_paths_of_results_are_normalised_and_values_can_come_from_an_artifact() {
    let fields = r#"artifacts: {all: ./, part: a//b/}, array: {valuesFrom: 'steps.make.artifacts["long-list"]'},
        uses: [{step: make, artifact: table}, {step: rows, artifact: model, path: ./tab/, perIndex: true}]"#;
    let step = after_producers(fields, "").unwrap().steps.remove(3);
    let results = step.results();
    assert_eq!(Vec::from_iter(results.artifacts.values()), [".", "a/b"]);
    assert_eq!(Vec::from_iter(results.uses.iter().map(|used| &used.path)), ["tab", "table"]);
    assert_eq!(results.values_from.as_ref().unwrap().artifact, "long-list");
    assert!(step.expressions.is_none() && step.awaits_values());
    let uses = "uses: [{step: make, artifact: table}, {step: rows, artifact: model, perIndex: true}]";
    assert!(after_producers(&format!("{PER_INDEX_OF_ROWS}, {uses}"), "").is_ok());
}

#[test]
fn faults_in_results_name_their_field_and_a_fix() {
    let table_at = |path: &str| format!("uses: [{{step: make, artifact: table, path: '{path}'}}]");
    let per_index = "uses: [{step: rows, artifact: model, perIndex: true}]";
    let values_from = |text: &str| format!("array: {{valuesFrom: '{text}'}}");
    let volume = "volumes: [{hostPath: /data/sets, mountPath: ./d}]";
    for (fields, field, fix) in [
        ("artifacts: {'a b': x}", "artifacts: ", "use up to 63 letters"),
        ("artifacts: {a: /x}", "artifacts.a ", "relative to the working directory"),
        ("artifacts: {a: x/../..}", "artifacts.a ", "write the path in full"),
        ("artifacts: {a: ./.gpujob.task/log}", "artifacts.a ", "reserved"),
        (&table_at("./"), "uses[0].path ", "name a file or a folder"),
        ("uses: [{step: maek, artifact: table}]", "uses[0].step ", "did you mean make?"),
        ("uses: [{step: make, artifact: tabel}]", "uses[0].artifact ", "did you mean table?"),
        ("uses: [{step: apart, artifact: a}]", "uses[0].step ", "add apart to needs"),
        ("needs: [apart], uses: [{step: apart, artifact: a}]", "uses[0].artifact ", "give it artifacts: {a: PATH}"),
        ("uses: [{step: last, artifact: a}]", "uses[0].step ", "the step itself"),
        ("uses: [{job: job, step: make, artifact: table}]", "uses[0].job ", "this job itself"),
        ("uses: [{job: j, step: s, artifact: a, perIndex: true}]", "uses[0].perIndex ", "remove perIndex"),
        ("uses: [{job: j, step: s, artifact: a, path: b/c}, {job: j, step: s, artifact: b}]", "uses[1].path ", "b/c"),
        (&format!("files: [{{name: ./d/f, content: x}}], {}", table_at("d")), "uses[0].path ", "d/f of files"),
        (&format!("{volume}, {}", table_at("d/e")), "uses[0].path ", "d of volumes"),
        (per_index, "uses[0].perIndex ", "last is no array"),
        (&format!("array: {{count: 3}}, {per_index}"), "uses[0].perIndex: ", "arrays of one size"),
        (&format!("{PER_INDEX_OF_ROWS}, uses: [{{step: rows, artifact: model}}]"), "uses[0].step ", "add perIndex"),
        (&values_from("steps.make.artifacts.tabel"), "array.valuesFrom ", "did you mean table?"),
        (&values_from("steps.apart.artifacts.a"), "array.valuesFrom ", "add apart to needs"),
        (&values_from("steps.rows.artifacts.model"), "array.valuesFrom ", "an array"),
        (&values_from("steps.make.artifacts.long-list"), "array.valuesFrom ", r#"write artifacts["long-list"]"#),
        (&values_from("steps.make.artifacts.table.split(\",\")"), "array.valuesFrom ", "an artifact is a file"),
        (&values_from("has(steps.make.artifacts.table)"), "array.valuesFrom ", "an artifact is a file"),
        ("inputs: {A: steps.make.artifacts.table}", "inputs.A ", "name it in uses"),
        ("inputs: {A: steps.rows.outputs.loss}", "inputs.A ", "gpujob status --outputs"),
        (&format!("cache: true, {volume}"), "cache ", "volumes"),
        ("cache: true, fetch: [{uri: 'http://h/f'}]", "cache ", "fetch it into an artifact"),
        ("cache: true, saveChanges: {maxSize: 1Gi}", "cache ", "saveChanges"),
        (&format!("cache: true, {PER_INDEX_OF_ROWS}"), "cache ", "cached as a whole"),
        (&format!("cache: true, array: {{count: 2}}, {per_index}"), "cache ", "cached as a whole"),
    ] {
        let error = after_producers(fields, "").map(drop).expect_err(fields);
        assert!(error.starts_with(&format!("spec.steps[3].{field}")) && error.contains(fix), "{fields}: {error}");
    }
    for fields in ["cache: true", "saveChanges: {maxSize: 1Gi}", "artifacts: {a: a}, array: {count: 2}"] {
        let job = format!("{{workspace: {{size: 1Gi}}, steps: [{{name: a, script: x, {fields}}}]}}");
        let error = plan(&job).map(drop).expect_err(fields);
        let field = fields.split(':').next().unwrap();
        assert!(error.starts_with(&format!("spec.steps[0].{field} ")) && error.contains("a workspace"), "{error}");
    }
    for fields in ["artifacts: {a: a}", "saveChanges: {maxSize: 1Gi}", "uses: [{job: j, step: s, artifact: a}]"] {
        assert!(step(&format!("image: i, {fields}")).is_err_and(|error| error.ends_with("set command")), "{fields}");
    }
}

#[test]
fn steps_that_run_at_once_in_a_workspace_share_a_path_only_for_one_artifact() {
    for (needs, artifact, path, is_valid) in [
        ("", "x", "d", true),
        ("", "y", "d", false),
        ("", "x", "d/e", false),
        ("", "y", "d-e", true),
        ("a", "y", "d", true),
    ] {
        let planned = plan(&format!(
            "{{workspace: {{size: 1Gi}}, steps: [{{name: a, script: x, uses: [{{job: j, step: s, artifact: x, path: d}}]}},
              {{name: b, script: x, needs: [{needs}], uses: [{{job: j, step: s, artifact: {artifact}, path: {path}}}]}}]}}"
        ));
        assert_eq!(planned.is_ok(), is_valid, "{needs} {artifact} {path}");
    }
}

#[test]
fn a_cached_step_needs_its_images_digest_or_an_image_proxy() {
    for (fields, lacks_image_proxy, is_valid) in [
        ("image: 'i:1'", true, false),
        ("groups: [{name: g}, {name: h, image: i}]", true, false),
        ("image: 'i:1'", false, true),
        ("image: 'i@sha256:0123'", true, true),
        ("", true, true),
    ] {
        let spec = serde_yaml::from_str(&format!("steps: [{{name: a, script: x, cache: true, {fields}}}]")).unwrap();
        let planned = Plan::new(&spec, &JobRef::default(), &Policy { lacks_image_proxy, ..Policy::default() });
        assert_eq!(planned.is_ok(), is_valid, "{fields}");
    }
}

#[test]
fn after_names_each_other_job_once() {
    for (after, expected) in [
        ("{job: job}", "spec.after[0].job is job, this job itself"),
        ("{job: a}, {job: a}", "spec.after[1].job repeats a"),
    ] {
        let error = after_producers("", &format!("after: [{after}]")).map(drop).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}
