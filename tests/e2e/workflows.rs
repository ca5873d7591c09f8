//! Branches, parameters, outputs and conditions.

use serde_json::Value;

use crate::harness::*;

const SWEEP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/workflows/sweep.yaml");
const SCREEN: &str = include_str!("../../examples/workflows/screen.yaml");

/// The names of the tasks that the master has seen end, without their job's, in order of name.
fn tasks_run(bed: &Testbed, job: &str) -> Vec<String> {
    let prefix = format!("default/{job}/");
    let name = |task: &Value| Some(task["name"].as_str()?.strip_prefix(&prefix)?.to_owned());
    let mut names: Vec<String> = bed.master.completed_tasks().iter().filter_map(name).collect();
    names.sort();
    names
}

#[test]
fn the_examples_run_and_only_what_changed_runs_again() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    sweep_then_publish(&bed);
    screen_row_by_row(&bed);
}

fn sweep_then_publish(bed: &Testbed) {
    command(bed, &format!("run -f {SWEEP} --name exp")).exits(0);
    let status = bed.status("exp");
    assert_eq!(column(&status, "attempts"), json!([1, 4, 1, 1, 0, 1]));
    assert_eq!(status["steps"][4]["reason"], "ConditionFalse");
    assert_eq!(status["steps"][0]["outputs"]["rates"], "0.00012\n0.0012\n0.012\n0.062");
    assert_says(command(bed, "logs exp report").exits(0).text(), &["training Succeeded", "publishing Skipped"]);
    let shown = command(bed, "status exp").exits(0).text();
    assert_says(
        shown,
        &[
            "3      Succeeded  0.062",
            "pick      model   model-3.json",
            "epochs     30",
            "parameters.publish is \"false\"",
        ],
    );

    command(bed, &format!("run -f {SWEEP} --name exp --set publish=true")).exits(0);
    assert_eq!(bed.status("exp")["launches"], 8 + 2);
    assert_says(command(bed, "logs exp publish").exits(0).text(), &["'model-3.json' -> 'published.json'"]);

    let ran = command(bed, &format!("run -f {SWEEP} --name exp --set publish=true --set epochs=1 --logs")).exits(0);
    assert_says(ran.text(), &["publishing Succeeded"]);
    let later = bed.status("exp");
    assert_eq!(later["launches"], 10 + 7);
    for untouched in [0, 3] {
        assert_eq!(later["steps"][untouched], status["steps"][untouched]);
    }
    assert_says(command(bed, &format!("run -f {SWEEP} --set epoch=1")).exits(3).stderr, &["did you mean epochs?"]);
}

fn screen_row_by_row(bed: &Testbed) {
    // The first row's alignment is made slow, so that the others overtake it.
    let hold = format!(
        "until test $GPUJOB_INDEX != 0 -o -e {}/screen.released; do sleep 0.1; done",
        bed.dir.open_folder("files")
    );
    let manifest = SCREEN.replace("script: python3 align.py", &format!("script: '{hold}; python3 align.py'"));
    bed.kube.apply(&manifest);
    let status = bed.await_status("screen", |status| status["steps"][1]["completedIndexes"] == "1,3");
    assert_eq!(column(&status, "phase"), json!(["Running", "Pending", "Waiting"]));
    let status = bed.await_status("screen", |status| status["steps"][1]["skippedIndexes"] == "2");
    assert_eq!(status["currentStep"], "align,score");
    assert_says(&status["steps"][1]["message"], &["the rest wait for align"]);
    bed.release("screen");
    let status = bed.ends("screen", "Succeeded");
    assert!(status["steps"][2]["outputs"]["ranking"].as_str().unwrap().starts_with("0.82 MKVAYLAKQRQLSFVKAHFSRQ\n"));
    let all_but_score_2 = ["align/0", "align/1", "align/2", "align/3", "rank", "score/0", "score/1", "score/3"];
    until("the master to have every task", || tasks_run(bed, "screen") == all_but_score_2);
    assert_says(command(bed, "logs screen score --index 2").exits(3).stderr, &["index 2 was skipped"]);

    // A row that is added takes one more GPU, and no other row does.
    bed.kube.apply(&manifest.replace("TDRLKLILAKERT\n", "TDRLKLILAKERT\n      MKTAYIAK\n"));
    let status = bed.ends("screen", "Succeeded");
    assert_eq!((&status["launches"], &status["steps"][1]["completedIndexes"]), (&json!(8 + 3), &json!("0-1,3-4")));

    // The scores of rows that are gone stay in the workspace, and not in the ranking.
    bed.patch("screen", json!({"parameters": {"sequences": "MKTAYIAK"}}));
    assert_eq!(bed.ends("screen", "Succeeded")["steps"][2]["outputs"]["ranking"], "1.00 MKTAYIAK");
}

#[test]
fn outputs_survive_the_controller_being_killed_at_each_point_after_the_steps_end() {
    let mut bed = Testbed::start(&[GPU_AGENT]);
    let mut controller = bed.controller(&[]);
    bed.submit(
        "job",
        "steps: [{name: a, outputs: [best], retries: {limit: 3}, script: 'MARK; HOLD; echo $RANDOM$RANDOM | tee @DIR/written >$GPUJOB_OUTPUTS/best'},
                 {name: b, inputs: {BEST: steps.a.outputs.best}, script: 'MARK; echo $BEST >@DIR/seen'}]",
    );
    bed.await_marks("job", 1);
    bed.shows("job", "Running");

    // The controller is sent the step's end, and dies before it has stored anything.
    controller.daemon.pause();
    bed.release("job");
    until("the step to end", || bed.master.tasks().iter().any(|task| task["state"] == "TASK_FINISHED"));
    controller.daemon.kill();

    // The next one learns of the success from the master, and stores that while its read of the agent hangs.
    bed.agents[0].daemon.pause();
    controller.daemon.start();
    let step = bed.shows("job", "ReadingOutputs");
    assert_eq!((&step["phase"], &step["outputs"]), (&json!("Running"), &Value::Null));
    controller.daemon.kill();
    assert_eq!(bed.master.tasks().len(), 1, "the end was acknowledged");

    // The agent restarts too before a third controller reads them.
    bed.agents[0].daemon.kill();
    bed.agents[0].daemon.start();
    controller.daemon.start();
    let status = bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1", "b:1"]);
    assert_eq!(format!("{}\n", status["steps"][0]["outputs"]["best"].as_str().unwrap()), bed.file("written"));
    assert_eq!(bed.file("seen"), bed.file("written"));
    assert_nothing_left(&bed.master);
}

#[test]
fn values_stay_text_and_what_is_wrong_with_one_fails_only_its_own_branch() {
    let bed = Testbed::start(&[GPU_AGENT, GPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.kube.kubectl("create secret generic login --from-literal=TOKEN=hunter2");
    let writes = |name: &str, script: &str| {
        format!(
            "{{name: {name}, needs: [], outputs: [x], retries: {{limit: 1, backoffSeconds: 0}}, envFrom: [{{secretRef: {{name: login}}}}], script: 'cd $GPUJOB_OUTPUTS; {script}'}}"
        )
    };
    let steps = [
        writes("missing", "touch y"),
        writes("no-folder", "rmdir $PWD"),
        writes("large", "seq 100000 >x"),
        writes("secret", "echo token=$TOKEN >x"),
        writes("pipe", "mkfifo x"),
        writes("link", "ln -s /etc/passwd x"),
        writes("empty", "touch x"),
        "{name: ranks, needs: [], nodes: 2, outputs: [x], script: 'printf ''%s\\n'' ''$(touch @DIR/ran)`touch @DIR/ran`\";'' $NODE_RANK >$GPUJOB_OUTPUTS/x'}".into(),
        "{name: echo, inputs: {X: steps.ranks.outputs.x}, script: 'printf %s \"$X\" >@DIR/seen'}".into(),
        "{name: none, needs: [empty], array: {valuesFrom: steps.empty.outputs.x}, script: 'false'}".into(),
        "{name: number, needs: [empty], inputs: {NUMBER: int(steps.empty.outputs.x)}, script: 'true'}".into(),
        "{name: two, needs: [ranks], array: {valuesFrom: steps.ranks.outputs.x}, script: 'echo \"$GPUJOB_VALUE\"'}".into(),
        "{name: three, needs: [{step: two, perIndex: true}], array: {count: 3}, script: 'true'}".into(),
        "{name: mail, needs: [missing], when: Always, inputs: {WHY: steps.missing.reason}, script: 'echo $WHY >@DIR/why'}".into(),
    ];
    bed.submit("job", &format!("steps: [{}]", steps.join(", ")));
    let status = bed.ends("job", "Failed");
    let reasons = json!([
        "OutputMissing",
        "OutputMissing",
        "OutputInvalid",
        "OutputInvalid",
        "OutputInvalid",
        "OutputInvalid",
        "Completed",
        "Completed",
        "Completed",
        "Completed",
        "ExpressionFailed",
        "Completed",
        "ArraySizeMismatch",
        "Completed",
    ]);
    assert_eq!(column(&status, "reason"), reasons, "{status:#}");
    assert_eq!(column(&status, "attempts"), json!([1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 2, 0, 1]));
    assert_says(
        &status,
        &[
            "no file $GPUJOB_OUTPUTS/x",
            "larger than 32 KiB",
            "from a Secret",
            "not a plain file",
            "inputs.NUMBER cannot",
        ],
    );
    assert!(!status.to_string().contains("hunter2") && !status.to_string().contains("root:"));
    let files = bed.dir.open_folder("files");
    assert_eq!(bed.file("seen"), format!("$(touch {files}/ran)`touch {files}/ran`\";\n0"));
    assert_eq!(
        (files_under(&bed, "files"), bed.file("why")),
        (vec!["seen".into(), "why".into()], "OutputMissing\n".into())
    );
    assert_nothing_left(&bed.master);

    mistakes_are_refused_with_their_field(&bed);
}

fn mistakes_are_refused_with_their_field(bed: &Testbed) {
    let job = |fields: &str| {
        format!(
            "parameters: {{rate: '1'}}, steps: [{{name: split, outputs: [shards], script: x}}, {{name: align, array: {{count: 2}}, script: x}}, {{name: use, script: x, {fields}}}, {{name: last, script: x}}]"
        )
    };
    for (spec, field) in [
        (job("").replace("'1'", "3e-4"), "spec.parameters.rate"),
        (job("inputs: {SIZE: 3}"), "spec.steps[2].inputs.SIZE"),
        (job("if: true"), "spec.steps[2].if"),
        (job(&format!("if: '{}'", "true && ".repeat(70) + "true")), "spec.steps[2].if"),
        (job("array: {count: 2, valuesFrom: parameters.rate}"), "spec.steps[2].array"),
        (job("uses: [{step: split}]"), "spec.steps[2].uses[0].artifact"),
        (job("outputs: [../stdout]"), "spec.steps[2].outputs[0]"),
        (job("needs: [{perIndex: true}]"), "spec.steps[2].needs[0].step"),
    ] {
        let manifest = bed.manifest("refused", &spec);
        assert_says(bed.kube.try_kubectl(&["create", "-f", "-"], &manifest).expect_err(&spec), &[field]);
        assert_says(gpujob(bed, &["validate", "-"], &manifest).exits(1).text(), &[field]);
    }
    let loops = "steps.split.outputs.shards.split(\"\").map(x, steps.split.outputs.shards)";
    let cases = [
        ("needs: [last]", "spec.steps[2].needs[0] is last, which comes later"),
        ("needs: [splt]", "which is no step; did you mean split?"),
        ("needs: [1]", "spec.steps[2].needs[0]: must be a step's name, in quotes"),
        (
            "inputs: {A: parameters.rat}",
            "inputs.A uses parameters.rat, which spec.parameters lacks; did you mean rate?",
        ),
        ("inputs: {A: steps.split.outputs.shard}", "has no such output; did you mean shards?"),
        ("inputs: {N: parameters.rate}", "spec.steps[2].inputs: a name reads as false"),
        ("needs: [], inputs: {A: steps.split.phase}", "add split to needs"),
        ("if: 'parameters.rate =='", "spec.steps[2].if does not parse"),
        ("if: steps.split.phase == \"Failed\"", "add when: Always"),
        ("if: parameters.rate > 0", "convert with int(...)"),
        (&format!("array: {{valuesFrom: '{loops}'}}"), "spec.steps[2].array.valuesFrom costs too much"),
        ("array: {count: 3}, needs: [{step: align, perIndex: true}]", "use has 3 indexes and align has 2"),
    ];
    let manifests: Vec<String> =
        (0..).zip(&cases).map(|(number, (fields, _))| bed.manifest(&format!("bad-{number}"), &job(fields))).collect();
    bed.kube.apply(&manifests.concat());
    let validated = gpujob(bed, &["validate", "-"], &manifests.concat()).exits(1).text();
    for (number, (_, message)) in cases.iter().enumerate() {
        assert_says(&validated, &[message]);
        let status = bed.ends(&format!("bad-{number}"), "Failed");
        assert_says(status["message"].as_str().unwrap(), &[message]);
        assert_eq!(status["launches"], 0);
    }
}

#[test]
fn a_quota_a_suspension_and_a_cancellation_apply_to_every_branch_on_one_volume() {
    let bed = Testbed::start(&[GPU_AGENT, GPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.kube.apply("{apiVersion: gpujob.dev/v1, kind: GpuQuota, metadata: {name: cap}, spec: {gpu: 2}}");
    let branch = |name| {
        format!(
            "{{name: {name}, needs: [], resources: {{gpu: 1}}, script: 'touch {name}; echo from {name}; MARK; HOLD'}}"
        )
    };
    let last = "{name: last, needs: [a, b, c], when: Always, script: 'ls >@DIR/listed'}";
    bed.submit(
        "job",
        &format!("workspace: {{size: 10Mi}}, steps: [{}, {last}]", ["a", "b", "c"].map(branch).join(", ")),
    );
    bed.await_marks("job", 2);
    let status = bed
        .await_status("job", |status| column(status, "reason") == json!(["Running", "Running", "QuotaExceeded", null]));
    assert_eq!((&status["currentStep"], &status["gpus"]), (&json!("a,b,c"), &json!(2)));
    assert_says(&status["message"], &["other steps: 2 running"]);
    let follower = gpujob_daemon(&bed, "logs", &["logs", "-f", "job"]);
    until("the output of both branches", || ["from a", "from b"].iter().all(|line| follower.log().contains(line)));

    bed.patch("job", json!({"suspend": true}));
    bed.await_status("job", |status| status["phase"] == "Suspended" && status["gpus"] == 0);
    bed.patch("job", json!({"suspend": false}));
    bed.await_marks("job", 4);
    command(&bed, "cancel job").exits(0);
    assert_eq!(
        column(&bed.ends("job", "Failed"), "reason"),
        json!(["Cancelled", "Cancelled", "Cancelled", "ConditionNotMet"])
    );

    bed.release("job");
    bed.patch("job", json!({"cancel": null, "retryId": "again"}));
    bed.ends("job", "Succeeded");
    assert_eq!(
        (
            bed.file("listed"),
            bed.master
                .resources("total_resources")
                .iter()
                .filter(|resource| resource["disk"]["persistence"].is_object())
                .count()
        ),
        ("a\nb\nc\n".into(), 1)
    );
    bed.kube.kubectl("delete gj job");
    assert_nothing_left(&bed.master);
}

#[test]
fn an_output_with_windows_line_endings_gives_every_index() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit(
        "job",
        r#"steps: [{name: list, outputs: [files], script: 'printf "a.csv\r\nb.csv\r\nc.txt\r\nd.csv\r\n" >$GPUJOB_OUTPUTS/files'},
             {name: each, script: 'echo $GPUJOB_VALUE >>@DIR/values',
              array: {parallelism: 1, valuesFrom: 'steps.list.outputs.files.split("\n").filter(n, n.endsWith(".csv"))'}}]"#,
    );
    bed.ends("job", "Succeeded");
    assert_eq!(bed.file("values"), "a.csv\nb.csv\nd.csv\n");
}
