//! The Python package. Its tests are in `tests/python`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use testbed::{built, run, tool};

use crate::harness::*;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
/// The agents have this Python too.
const PYTHON: &str = "/usr/bin/python3";

fn has_python() -> bool {
    testbed::has(Path::new(PYTHON).exists(), PYTHON)
}

fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    run(Command::new("cp").arg("-R").args([from.as_ref(), to.as_ref()]), "").unwrap();
}

/// A virtual environment that is laid out as the wheel would leave it. Returns its Python.
fn assemble_environment(dir: &Workdir) -> PathBuf {
    let folder = dir.path.join("venv");
    run(Command::new(PYTHON).args(["-m", "venv", "--without-pip"]).arg(&folder), "").unwrap();
    let version = std::fs::read_dir(folder.join("lib")).unwrap().next().unwrap().unwrap();
    let packages = version.path().join("site-packages");
    copy(format!("{SOURCE}/src/python/gpujob"), &packages);
    copy(testbed::cloudpickle(), &packages);
    std::os::unix::fs::symlink(built("gpujob"), folder.join("bin/gpujob")).unwrap();
    folder.join("bin/python")
}

/// Returns stdout.
#[track_caller]
fn run_python(bed: &Testbed, python: &Path, folder: &str, arguments: &[&str]) -> String {
    let mut command = Command::new("timeout");
    command.arg("900").arg(python).args(arguments).current_dir(bed.dir.path.join(folder));
    command.envs(bed.kube.client_variables()).env("KUBECTL", tool("kubectl"));
    let output = testbed::output(command.env("SHARED", bed.dir.open_folder("files")), "");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout
}

#[test]
fn calls_are_packed_run_and_loaded_without_a_cluster() {
    if !has_python() {
        return;
    }
    let dir = Workdir::default();
    let mut command = Command::new(assemble_environment(&dir));
    run(command.arg(format!("{SOURCE}/tests/python/without_cluster.py")), "")
        .unwrap_or_else(|output| panic!("{output}"));
}

#[test]
fn functions_commands_and_manifests_run_on_a_cluster() {
    if !has_python() {
        return;
    }
    let (bed, _controller, _server) = with_server(&[]);
    bed.dir.write("project/requirements.txt", "");
    bed.dir.write("project/src/shapes.py", "def area(side):\n    return side * side\n");
    bed.dir.write("project/scripts/data.txt", "rows");
    copy(format!("{SOURCE}/tests/python/on_cluster.py"), bed.dir.path.join("project/scripts"));
    run_python(&bed, &assemble_environment(&bed.dir), "project/scripts", &["on_cluster.py"]);
    assert_nothing_left(&bed.master);
}

#[test]
#[ignore = "it runs 1,000 tasks"]
fn a_map_of_1000_calls_makes_one_job() {
    let (bed, _controller, _server) = with_server(&[]);
    let chunksize = std::env::var("GPUJOB_TEST_CHUNKSIZE").unwrap_or("1".into());
    let script = format!(
        "import gpujob\nsquares = gpujob.Executor().map(lambda n: n * n, range(1000), chunksize={chunksize})\n\
         assert list(squares) == [n * n for n in range(1000)]"
    );
    bed.dir.write("project/squares.py", script);
    let (python, start) = (assemble_environment(&bed.dir), Instant::now());
    run_python(&bed, &python, "project", &["squares.py"]);
    println!("1,000 calls in chunks of {chunksize} took {:.1?}", start.elapsed());
    assert_eq!(bed.kube.kubectl("get gj -o name").lines().count(), 1);
}

#[test]
#[ignore = "it needs a wheel in GPUJOB_TEST_WHEEL, and a package index with NumPy and Jupyter"]
fn the_wheel_alone_runs_the_example_from_a_script_and_from_a_notebook() {
    let wheel = std::env::var("GPUJOB_TEST_WHEEL").expect("GPUJOB_TEST_WHEEL should be the path that .ci/wheel prints");
    let mut bed = Testbed::start(&[]);
    let mut variables = json!({"PATH": "/usr/bin:/bin"});
    if let Ok(authorities) = std::env::var("SSL_CERT_FILE") {
        variables["SSL_CERT_FILE"] = authorities.into();
    }
    bed.add_agent_with(GPU_AGENT, &[("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &variables.to_string())]);
    let (store, cache) = (bed.folder_store(), bed.python_cache());
    let (_controller, _server) = (bed.controller(&[&store, &cache]), bed.server(&[&store]));
    let folder = bed.dir.path.join("venv");
    run(Command::new(PYTHON).args(["-m", "venv"]).arg(&folder), "").unwrap();
    let python = folder.join("bin/python");
    let install = ["-m", "pip", "install", "-q", "--no-compile", &wheel, "numpy", "nbclient", "ipykernel"];
    run(Command::new(&python).args(install), "").unwrap();
    assert!(run(Command::new(PYTHON).args(["-c", "import numpy"]), "").is_err(), "the agents have NumPy already");
    copy(format!("{SOURCE}/examples/python"), bed.dir.path.join("project"));

    assert_says(run_python(&bed, &python, "project", &["sweep.py"]), &["[3. 1.]"]);
    println!("{}", run_python(&bed, &python, "project", &[&format!("{SOURCE}/tests/python/in_notebook.py")]));
    assert_says(run_python(&bed, &folder.join("bin/gpujob"), "project", &["status"]), &["train-", "Succeeded"]);
}
