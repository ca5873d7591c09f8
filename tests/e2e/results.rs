//! Artifacts, `uses` and the cache, on real Mesos.

use std::fs;

use serde_json::Value;
use testbed::S3;

use crate::containers::isolating;
use crate::harness::*;

mod reading;
mod saving;
mod storage;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/results/sweep.yaml");
const ONE_GPU: &str = "cpus:4;mem:8192;disk:10000;gpus:1";

fn copied(bed: &Testbed, name: &str) -> String {
    fs::read_to_string(bed.dir.path.join(name)).unwrap()
}

/// The agent of each task of that job and step that the master has seen end.
fn agents_of(bed: &Testbed, step: &str) -> Vec<Value> {
    let tasks = bed.master.completed_tasks().into_iter();
    let own = tasks.filter(|task| task["name"].as_str().unwrap().starts_with(&format!("default/{step}")));
    own.map(|task| task["agent_id"].clone()).collect()
}

fn run_the_example(mut bed: Testbed, store: &[&str]) {
    let (_controller, _server) = (bed.controller(store), bed.server(store));
    command(&bed, &format!("run -f {EXAMPLE}")).exits(0);
    command(&bed, &format!("run -f {EXAMPLE} --name finer --set rates=0.002,0.03")).exits(0);
    assert_nothing_left(&bed.master);
    let (prepared_on, mut trained_on) = (agents_of(&bed, "rates/prepare"), agents_of(&bed, "rates/train"));
    trained_on.sort_by_key(Value::to_string);
    trained_on.dedup();
    assert!(trained_on.len() == 2 && !trained_on.contains(&prepared_on[0]), "{prepared_on:?} {trained_on:?}");
    assert_eq!(column(&bed.status("finer"), "reason"), json!(["Cached", "Completed", "Completed"]));
    assert!(agents_of(&bed, "finer/prepare").is_empty());
    assert_says(command(&bed, "status finer").exits(0).text(), &["the result of prepare of the job rates"]);

    bed.kube.kubectl("delete gj rates finer");
    for agent in &mut bed.agents {
        agent.power_off();
        fs::remove_dir_all(agent.folder.join("work")).unwrap();
    }
    let table = command(&bed, "status rates --outputs --sort loss -o csv").exits(0).text();
    let rates = Vec::from_iter(table.lines().map(|row| row.split(',').nth(2).unwrap()));
    assert_eq!(rates, ["value", "0.01", "0.05", "0.001", "0.0001"], "{table}");
    command(&bed, "cp rates:best.json .").exits(0);
    assert_says(copied(&bed, "best.json"), &["\"rate\": 0.01"]);
    command(&bed, "cp finer:model.json models --step train --all").exits(0);
    assert_eq!(files_under(&bed, "models"), ["0/model.json", "1/model.json"]);
    assert_says(copied(&bed, "models/1/model.json"), &["\"rate\": 0.03"]);
}

#[test]
fn the_example_passes_files_between_agents_through_a_folder_and_outlives_them() {
    let bed = Testbed::start(&[CPU_AGENT, ONE_GPU, ONE_GPU]);
    let store = bed.folder_store();
    run_the_example(bed, &[&store]);
}

#[test]
fn the_example_passes_files_between_agents_through_a_bucket_and_outlives_them() {
    let bed = Testbed::start(&[CPU_AGENT, ONE_GPU, ONE_GPU]);
    let s3 = S3::start(&bed.dir);
    run_the_example(bed, &S3::flags(s3.port).each_ref().map(String::as_str));
}

#[test]
fn the_cache_runs_equal_work_once_and_says_why_it_misses() {
    let (bed, _controller, _server) = with_server(&[]);
    bed.kube.kubectl("create configmap settings --from-literal=SEED=1");
    let spec = "steps: [
        {name: make, cache: true, envFrom: [{configMapRef: {name: settings}}], artifacts: {data: data}, outputs: [seed],
         script: 'MARK; HOLD; echo same >data; echo $SEED >$GPUJOB_OUTPUTS/seed'},
        {name: use, cache: true, uses: [{step: make, artifact: data}], script: 'MARK; grep same data'}]";
    let note = |status: &Value| status["steps"][0]["results"]["cacheNote"].clone();
    bed.submit("first", spec);
    bed.await_marks("first", 1);
    bed.submit("twin", spec);
    assert_says(&bed.shows("twin", "WaitingForStep")["message"], &["make of the job first", "the same work"]);
    bed.release("first");
    bed.ends("first", "Succeeded");
    assert_eq!(bed.ends("twin", "Succeeded")["steps"][0]["outputs"]["seed"], "1");
    assert_eq!(bed.marks("first").len() + bed.marks("twin").len(), 2);

    // The same bytes spare the descendant, although the step itself has run again.
    bed.kube.kubectl(r#"patch configmap settings -p {"data":{"SEED":"2"}}"#);
    bed.release("other");
    bed.submit("other", spec);
    let status = bed.ends("other", "Succeeded");
    assert_eq!(column(&status, "reason"), json!(["Completed", "Cached"]));
    assert_eq!(status["steps"][0]["outputs"]["seed"], "2");
    assert_says(note(&status), &["changed since its run in the job", "its ConfigMaps"]);

    command(&bed, "retry other --from make").exits(0);
    assert_eq!(column(&bed.ends("other", "Succeeded"), "reason"), json!(["Completed", "Cached"]));
    assert_eq!(bed.marks("other"), ["make:1", "make:2"]);

    fs::remove_dir_all(bed.dir.path.join("store/objects")).unwrap();
    bed.release("late");
    bed.submit("late", spec);
    assert_says(note(&bed.ends("late", "Succeeded")), &["no longer in the store"]);
    assert_eq!(bed.marks("late"), ["make:1"]);
}

#[test]
fn jobs_wait_for_each_other_and_indexes_get_their_own_files() {
    let (bed, _controller, _server) = with_server(&[]);
    bed.submit(
        "user",
        "workspace: {size: 10Mi},
         steps: [{name: a, uses: [{job: maker, step: second, artifact: out, path: in/all}], artifacts: {sum: sum},
                  script: 'cat in/all/*/out >sum; test $(stat -c %a in/all/0):$(stat -c %a in/all/0/out) = 555:444'}]",
    );
    bed.submit("follower", "after: [{job: user}], steps: [{name: a, script: MARK}]");
    assert_says(&bed.shows("user", "WaitingForJob")["message"], &["maker"]);
    bed.submit(
        "maker",
        r#"steps: [
          {name: list, artifacts: {names: names.txt}, script: 'printf "\xef\xbb\xbfa b\r\n\r\nc\r\nfail\r\n" >names.txt'},
          {name: first, array: {valuesFrom: steps.list.artifacts.names, maxFailed: 1}, artifacts: {out: out},
           script: 'test "$GPUJOB_VALUE" = fail || echo "$GPUJOB_VALUE" >out'},
          {name: second, needs: [{step: first, perIndex: true}], array: {valuesFrom: steps.list.artifacts.names},
           uses: [{step: first, artifact: out, path: own, perIndex: true}], artifacts: {out: out},
           script: 'tr a-z A-Z <own >out'}]"#,
    );
    let steps = &bed.ends("maker", "Succeeded")["steps"];
    assert_eq!([&steps[1]["failedIndexes"], &steps[2]["skippedIndexes"]], ["2", "2"]);
    assert_says(&steps[1]["logTail"], &["first/2", "exited with code 0, but", "out"]);
    bed.ends("follower", "Succeeded");
    assert_eq!(bed.status("user")["phase"], "Succeeded");
    bed.kube.kubectl("delete gj user");
    command(&bed, "cp user:sum .").exits(0);
    assert_eq!(copied(&bed, "sum"), "A B\nC\n");
}

#[test]
fn the_lines_of_an_artifact_drive_an_array_that_no_output_could() {
    let (bed, _controller, _server) = with_server(&[]);
    bed.submit(
        "job",
        "steps: [{name: list, artifacts: {paths: paths}, script: 'seq -f /data/samples/of/the/second/cohort/%.0f.fastq 1200 >paths'},
                 {name: each, array: {valuesFrom: steps.list.artifacts.paths, parallelism: 1}, script: 'echo $GPUJOB_VALUE >@DIR/value; MARK; HOLD'}]",
    );
    bed.await_marks("job", 1);
    assert_eq!(bed.status("job")["steps"][1]["arraySize"], 1200);
    assert_eq!(bed.file("value"), "/data/samples/of/the/second/cohort/1.fastq\n");
}

#[test]
fn a_step_in_an_image_gets_its_artifacts_and_nothing_else_of_the_store() {
    let Some(bed) = isolating(&[]) else { return };
    let store = bed.folder_store();
    let _controller = bed.controller(&[&store]);
    let folder = bed.dir.path.join("store").display().to_string();
    bed.submit(
        "job",
        &format!(
            "steps: [
              {{name: make, image: busybox, artifacts: {{given: given, withheld: withheld}},
                script: 'mkdir given; yes given | head -c 2000000 >given/large || true; ln -s large given/link; seq 99999 | sed s/^/withheld/ >withheld'}},
              {{name: inside, image: busybox, uses: [{{step: make, artifact: given}}],
                script: 'test $(wc -c <given/link) = 2000000; test $(readlink given/link) = large'}},
              {{name: outside, uses: [{{step: make, artifact: given}}],
                script: 'test -s given/large; if grep -rqs withheld {folder} || touch {folder}/objects/x; then exit 9; fi'}}]"
        ),
    );
    bed.ends("job", "Succeeded");
    let mut search = std::process::Command::new("grep");
    assert!(testbed::run(search.args(["-rq", "withheld9999", &folder]), "").is_ok());
}
