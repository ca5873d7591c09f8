//! Steps with `python`, from the upload to a task with GPUs. `python_build.rs` has the cases that need no cluster.

use std::process::Command;

use serde_json::Value;
use testbed::image;
use testbed::python_index::{PASSWORD, PythonIndex, USERNAME, has_python, uv_folder};

use crate::containers::isolating;
use crate::harness::*;
use crate::python_build::{UV_BUILD, add_packages, project, script};

fn daemons(bed: &Testbed, index: &PythonIndex) -> (Controller, Server) {
    let store = bed.folder_store();
    let cache = bed.python_cache();
    (bed.controller(&[&store, &cache, &format!("--python-index={}", index.url)]), bed.server(&[&store]))
}

fn run_uploaded(bed: &Testbed, name: &str, spec: &str) -> Ran {
    gpujob(bed, &["run", "-f", "-", "--upload", "project", "--logs"], &bed.manifest(name, spec))
}

/// The ended tasks that built environments, as the master has them.
pub fn builds(bed: &Testbed) -> Vec<Value> {
    let jobs = bed.kube.jobs().unwrap();
    let steps = jobs.iter().flat_map(|job| job["status"]["steps"].as_array().unwrap());
    let ids = Vec::from_iter(steps.filter_map(|step| step["python"]["build"]["id"].as_str()));
    eventually("the master to list the builds", || {
        let mut tasks = bed.master.completed_tasks();
        tasks.retain(|task| ids.contains(&task["task_id"]["value"].as_str().unwrap()));
        if tasks.len() == ids.len() { Ok(tasks) } else { Err(format!("{ids:?}")) }
    })
}

pub fn has_gpus(task: &Value) -> bool {
    task["resources"].as_array().unwrap().iter().any(|resource| resource["name"] == "gpus")
}

/// As PowerShell's `>` saves a text.
fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn each_form_is_built_once_without_a_gpu_and_the_code_comes_from_the_upload() {
    if !has_python() {
        return;
    }
    let mut bed = Testbed::start(&[]);
    let uv = uv_folder(&bed.dir);
    let variables = json!({"PATH": format!("{uv}:/usr/bin:/bin")}).to_string();
    for _ in 0..2 {
        bed.add_agent_with(GPU_AGENT, &[("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &variables)]);
    }
    let (index, extra) = (PythonIndex::start(&bed.dir), PythonIndex::start(&bed.dir));
    add_packages(&index);
    extra.add("gamma", "3", &[]);
    let _daemons = daemons(&bed, &index);

    let write = |path: &str, content: &[u8]| bed.dir.write(&format!("project/{path}"), content);
    let write_code = |word: &str| {
        write("src/app/__init__.py", format!("import alpha\ndef main(): print('{word}', alpha.VERSION)\n").as_bytes());
        write(
            "task.py",
            format!("{}import beta\nprint('{word}', beta.VERSION)\n", script(">=3.8", "'beta'")).as_bytes(),
        );
    };
    write_code("first");
    write(
        "pyproject.toml",
        (project("app", "'alpha'") + "[project.scripts]\napp = 'app:main'\n" + UV_BUILD).as_bytes(),
    );
    write("unlocked/pyproject.toml", project("unlocked", "'alpha'").as_bytes());
    write("requirements.txt", &utf16(&format!("--extra-index-url {}\n-r lists/more.txt\n-e .\n", extra.url)));
    write("lists/more.txt", "\u{feff}gamma\r\n".as_bytes());
    let mut lock = Command::new(format!("{uv}/uv"));
    lock.args(["lock", "--no-cache", "--upgrade-package=alpha==1", "--default-index", &index.url]);
    testbed::run(lock.env_clear().env("PATH", "/usr/bin").current_dir(bed.dir.path.join("project")), "").unwrap();

    let spec = "defaults: {python: {project: .}, resources: {gpu: 1}}, steps: [
        {name: locked, needs: [], command: [app]},
        {name: unlocked, needs: [], python: {project: unlocked}, command: [alpha]},
        {name: windows, needs: [], python: {requirements: requirements.txt}, script: 'echo $(app) $(gamma)'},
        {name: script, needs: [], python: {script: task.py}, command: [python, task.py]},
        {name: array, needs: [], array: {count: 2}, script: 'echo array $(app)'},
        {name: gang, needs: [], nodes: 2, script: 'echo gang $(app)'}]";
    let assert_runs = |job: &str| {
        let output = run_uploaded(&bed, job, spec).exits(0).text();
        let lines = [format!("[locked] {job} 1"), format!("[windows] {job} 2 gamma 3"), format!("[script] {job} 1")];
        assert_says(&output, &["[unlocked] alpha 2", &lines[0], &lines[1], &lines[2]]);
        for step in ["array", "gang"] {
            assert_eq!(output.matches(&format!("{step} {job} 1")).count(), 2, "{output}");
        }
        output
    };
    assert_says(assert_runs("first"), &["gamma==3"]);
    let built = builds(&bed);
    assert!(built.len() == 4 && !built.iter().any(has_gpus), "{built:?}");

    let requests = index.requests().len();
    write_code("second");
    assert_runs("second");
    assert_eq!((builds(&bed).len(), index.requests().len()), (4, requests));

    bed.submit("unmet", "steps: [{name: a, python: {packages: [alpha==7]}, resources: {gpu: 1}, script: MARK}]");
    let step = bed.ends("unmet", "Failed")["steps"][0].clone();
    assert_eq!(step["reason"], "EnvironmentFailed");
    assert_says(&step["logTail"], &["No solution found", "there is no version of alpha==7"]);
    assert!(bed.marks("unmet").is_empty() && !builds(&bed).iter().any(has_gpus));
    assert_nothing_left(&bed.master);
}

#[test]
fn uv_comes_from_an_index_with_a_login_and_the_environment_works_in_an_image_and_a_workspace() {
    if !has_python() {
        return;
    }
    let Some(bed) = isolating(&[("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", r#"{"PATH": "/usr/bin:/bin"}"#)]) else {
        return;
    };
    image::build_with_python(&bed.dir);
    let index = PythonIndex::start_with_login(&bed.dir);
    add_packages(&index);
    index.add_real("uv");
    let login = json!({"username": USERNAME, "password": PASSWORD});
    let metadata = json!({"name": "gpujob-python-index"});
    bed.kube
        .apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": login}).to_string());
    let _daemons = daemons(&bed, &index);

    bed.dir.write("project/pyproject.toml", project("app", "'beta'") + UV_BUILD);
    bed.dir.write("project/src/app/__init__.py", "WORD = 'uploaded'\n");
    let spec = r#"workspace: {size: 10Mi}, defaults: {image: python, python: {project: .}}, steps: [
        {name: a, script: 'beta >made; env | grep hunter2 && exit 9; python -c "import app; print(app.WORD)"'},
        {name: b, resources: {gpu: 1}, script: 'echo $(cat made) $(alpha); python -v -c "import alpha" 2>&1 | grep alpha; python -c "import alpha, os; print(os.path.realpath(alpha.__file__))"'}]"#;
    let ran = run_uploaded(&bed, "job", spec).exits(0);
    let output = ran.text() + &ran.stderr;
    assert_says(&output, &["Downloading uv", "[a] uploaded", "[b] beta 1 alpha 2", "alpha/__pycache__/__init__"]);
    assert_says(&output, &[".gpujob.python/gpujob-python-"]);
    assert!(
        !output.contains("hunter2") && !output.contains("for this task alone") && !output.contains("could not create"),
        "{output}"
    );
    assert_eq!(index.downloads().iter().filter(|name| name.starts_with("uv-")).count(), 1);
}

#[test]
#[ignore = "needs GPUJOB_TEST_PYTHON with another minor version of Python than Debian's"]
fn an_agent_with_another_python_gets_a_build_with_the_same_versions() {
    let mut bed = Testbed::start(&[]);
    let uv = uv_folder(&bed.dir);
    let other = std::env::var("GPUJOB_TEST_PYTHON").unwrap();
    let add_agent = |bed: &mut Testbed, host: &str, resources: &str, prefix: &str| {
        let variables = json!({"PATH": format!("{uv}:{prefix}/bin")}).to_string();
        bed.add_agent_with(
            resources,
            &[("MESOS_HOSTNAME", host), ("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &variables)],
        );
    };
    add_agent(&mut bed, "127.0.0.1", CPU_AGENT, "/usr");
    let index = PythonIndex::start(&bed.dir);
    add_packages(&index);
    let _daemons = daemons(&bed, &index);
    let step = "name: a, python: {packages: [beta]}, command: [alpha]";
    bed.submit("first", &format!("steps: [{{{step}}}]"));
    bed.ends("first", "Succeeded");

    index.add("alpha", "3", &[]);
    add_agent(&mut bed, "localhost", GPU_AGENT, &other);
    bed.submit("second", &format!("steps: [{{{step}, resources: {{gpu: 1}}}}]"));
    let status = bed.ends("second", "Succeeded");
    assert_eq!(status["steps"][0]["python"]["environments"].as_object().unwrap().len(), 2);
    assert_says(command(&bed, "logs second a").exits(0).text(), &["alpha 2"]);
}
