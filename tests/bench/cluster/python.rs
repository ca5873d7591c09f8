//! How soon a Python program starts in its step's environment, beside steps that install the same wheels themselves.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use serde_json::{Value, json};
use testbed::python_index::{PYTHON, PythonIndex, uv_folder};
use testbed::{Testbed, run, within};

use crate::median;
use crate::table::{Table, Target};
use crate::transfer::settle;

/// Names a folder with the wheels of PyTorch, NumPy and all that those need.
const WHEELS_VARIABLE: &str = "GPUJOB_BENCH_WHEELS";
/// Names the `python3` that the wheels are for, which every user must be able to run.
const PYTHON_VARIABLE: &str = "GPUJOB_BENCH_PYTHON";
const ROUNDS: usize = 3;
const WARM_ROUNDS: usize = 7;
const LONGEST_JOB: Duration = Duration::from_secs(900);
/// Imports the module that is its first argument, and writes two times to the file that is its second.
const PROGRAM: &str = "\
import time
first_line = time.time()
import sys
__import__(sys.argv[1])
with open(sys.argv[2], 'w') as file:
    print(first_line, time.time(), file=file)
";

struct Cluster {
    bed: Testbed,
    index: PythonIndex,
    /// The steps' `PATH`, which has the interpreter and uv.
    path: String,
    cache: PathBuf,
}

/// Seconds from the job's creation.
#[derive(Clone, Copy)]
struct Times {
    first_line: f64,
    imported: f64,
}

pub fn measure(table: &mut Table) {
    let Some(wheels) = env::var_os(WHEELS_VARIABLE) else {
        return eprintln!("Skipping Python environments, since {WHEELS_VARIABLE} is not set");
    };
    eprintln!("Measuring: Python environments");
    crate::build_stand_ins();
    let cluster = Cluster::start(Path::new(&wheels));
    let _controller = cluster.bed.controller(&[
        &cluster.bed.folder_store(),
        &format!("--python-index={}", cluster.index.url),
        &format!("--python-cache={}", cluster.cache.display()),
    ]);
    // The first job would also wait for the controller to subscribe.
    cluster.time_without_environment();
    measure_package(&cluster, table, "NumPy", "numpy", Target::None);
    measure_package(&cluster, table, "PyTorch", "torch", Target::AtMost(0.5));
}

fn measure_package(cluster: &Cluster, table: &mut Table, title: &str, package: &str, cold_target: Target) {
    let url = &cluster.index.url;
    let with_pip = format!("python3 -m venv own; own/bin/pip install -q --no-cache-dir -i {url} {package}");
    let with_uv = format!("uv venv -q own; uv pip install -q --no-cache -p own --default-index {url} {package}");

    settle(&cluster.bed);
    let first = cluster.time_in_environment(package);
    let (mut cold, mut pip, mut uv) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        pip.push(cluster.time_installing(&with_pip, package));
        uv.push(cluster.time_installing(&with_uv, package));
        cluster.empty_cache();
        settle(&cluster.bed);
        let downloads = cluster.index.downloads();
        cold.push(cluster.time_in_environment(package));
        assert_eq!(cluster.index.downloads(), downloads, "the environment was built again");
    }
    settle(&cluster.bed);
    let (mut bare, mut warm) = (Vec::new(), Vec::new());
    for _ in 0..WARM_ROUNDS {
        bare.push(cluster.time_without_environment());
        warm.push(cluster.time_in_environment(package));
    }

    let first_lines = |rounds: &[Times]| Vec::from_iter(rounds.iter().map(|times| times.first_line));
    let imports = |rounds: &[Times]| Vec::from_iter(rounds.iter().map(|times| times.imported));
    let work = format!("{title}, an agent that has the environment: first line, s");
    table.compare_rounds(&work, first_lines(&warm), "no environment", first_lines(&bare), Target::None);
    let delays = warm.iter().zip(&bare).map(|(warm, bare)| warm.first_line - bare.first_line);
    table.state("… later than with no environment, s", median(delays.collect()), Target::AtMost(0.3));
    table.compare("… imported, s", median(imports(&warm)), "pip install", median(imports(&pip)), Target::None);

    let work = format!("{title}, an agent with an empty cache: first line, s");
    table.compare_rounds(&work, first_lines(&cold), "pip install", first_lines(&pip), cold_target);
    table.compare_rounds("… first line, s", first_lines(&cold), "uv pip install", first_lines(&uv), Target::None);
    table.compare_rounds("… imported, s", imports(&cold), "pip install", imports(&pip), Target::None);
    table.compare_rounds("… imported, s", imports(&cold), "uv pip install", imports(&uv), Target::None);

    let work = format!("{title}, the first job with its build: first line, s");
    table.compare(&work, first.first_line, "pip install", median(first_lines(&pip)), Target::None);
    table.compare("… imported, s", first.imported, "pip install", median(imports(&pip)), Target::None);
}

impl Cluster {
    fn start(wheels: &Path) -> Self {
        let mut bed = Testbed::start_with_own_api_server(&[], &[]);
        // This agent runs steps as `nobody`. Root would get its environment in a slower way.
        bed.add_isolating_agent("cpus:4;mem:16384;disk:100000", &[]);
        let index = PythonIndex::start(&bed.dir);
        for entry in fs::read_dir(wheels).unwrap() {
            let path = entry.unwrap().path();
            if path.extension() == Some(OsStr::new("whl")) {
                index.add_file(&path);
            }
        }
        let python = PathBuf::from(env::var_os(PYTHON_VARIABLE).unwrap_or(PYTHON.into()));
        let path = format!("{}:{}:/usr/bin:/bin", uv_folder(&bed.dir), python.parent().unwrap().display());
        let cache = bed.dir.path.join("python-cache");
        run(Command::new("mkdir").args(["-m", "1777"]).arg(&cache), "").unwrap();
        Self { bed, index, path, cache }
    }

    fn empty_cache(&self) {
        let folders = Vec::from_iter(fs::read_dir(&self.cache).unwrap().map(|entry| entry.unwrap().path()));
        assert_eq!(folders.len(), 1, "the agent has not used its cache");
        fs::remove_dir_all(&folders[0]).unwrap();
    }

    fn time_without_environment(&self) -> Times {
        self.time(json!({}), "python3", "sys")
    }

    fn time_in_environment(&self, package: &str) -> Times {
        self.time(json!({"python": {"packages": [package]}}), "python3", package)
    }

    /// `install` is a shell command that makes the virtual environment `own`.
    fn time_installing(&self, install: &str, package: &str) -> Times {
        settle(&self.bed);
        self.time(json!({}), &format!("{install}; own/bin/python"), package)
    }

    /// Runs `step` with a script in which the shell command `python` gets `PROGRAM`.
    fn time(&self, mut step: Value, python: &str, module: &str) -> Times {
        let name = format!("job-{:x}", fastrand::u32(..));
        let file = format!("{}/{name}", self.bed.dir.open_folder("times"));
        step["name"] = json!("a");
        step["resources"] = json!({"cpu": 2, "memory": "4Gi"});
        step["env"] = json!([{"name": "PATH", "value": self.path}, {"name": "PROGRAM", "value": PROGRAM}]);
        // The installed files are removed, or the job would go on to save them as the step's changes.
        step["script"] = json!(format!("{python} -c \"$PROGRAM\" {module} {file}; rm -rf own"));
        let job = json!({"apiVersion": "gpujob.dev/v1", "kind": "GpuJob", "metadata": {"name": name}, "spec": {"steps": [step]}});

        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        self.bed.kube.apply_job(&name, &job.to_string());
        within(LONGEST_JOB, "the job to succeed", || {
            let status = self.bed.kube.job(&name).unwrap()["status"].take();
            assert!(status["phase"] != "Failed", "{status:#}");
            if status["phase"] == "Succeeded" { Ok(()) } else { Err(status) }
        });
        let written = fs::read_to_string(file).unwrap();
        let mut seconds = written.split_whitespace().map(|time| time.parse::<f64>().unwrap() - created);
        Times { first_line: seconds.next().unwrap(), imported: seconds.next().unwrap() }
    }
}
