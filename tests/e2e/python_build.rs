//! The program that builds a Python environment, with real uv and an index on loopback, but without a cluster.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use gpujob_contract::python::{DESCRIPTION_FILE, DIRECTORY_PLACEHOLDER, Description, ENVIRONMENT_PLACEHOLDER, PROBE};
use serde_json::Value;
use testbed::python_index::{PASSWORD, PYTHON, PythonIndex, USERNAME, has_python, uv_folder};

use crate::harness::*;

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/core/plan/program/build_environment");
const ENVIRONMENT: &str = ".gpujob-python/environment";
pub const UV_BUILD: &str = "[build-system]\nrequires = ['uv_build']\nbuild-backend = 'uv_build'\n";

/// A working directory, and a site's index that needs a login.
struct Builder {
    dir: Workdir,
    index: PythonIndex,
    work: PathBuf,
    variables: Vec<(&'static str, String)>,
    earlier_versions: Option<&'static str>,
}

impl Builder {
    fn new() -> Self {
        let dir = Workdir::default();
        let index = PythonIndex::start_with_login(&dir);
        add_packages(&index);
        let variables = vec![
            ("PATH", format!("{}:/usr/bin:/bin", uv_folder(&dir))),
            ("HOME", dir.open_folder("home")),
            ("GPUJOB_SCRATCH", dir.open_folder("scratch")),
            ("GPUJOB_CPUS", "0.5".into()),
            ("GPUJOB_PYTHON_INDEX_USERNAME", USERNAME.into()),
            ("GPUJOB_PYTHON_INDEX_PASSWORD", format!("{PASSWORD}\n")),
        ];
        Self { work: dir.open_folder("the work").into(), dir, index, variables, earlier_versions: None }
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        self.dir.write(&format!("the work/{path}"), content);
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.variables.clone()).current_dir(&self.work);
        command
    }

    /// Runs `uv lock` as on a laptop whose default index is `index`.
    fn lock(&self, index: &PythonIndex, arguments: &[&str]) {
        let mut uv = self.command("uv");
        testbed::run(uv.arg("lock").args(arguments).env("UV_DEFAULT_INDEX", &index.url), "").unwrap();
    }

    /// Returns the versions, or stderr.
    fn build(&self, declaration: Value) -> Result<String, String> {
        fs::remove_dir_all(self.work.join(".gpujob-python")).ok();
        self.write(".gpujob-python/earlier.txt", self.earlier_versions.unwrap_or_default());
        let settings = json!({
            "declaration": declaration, "index": self.index.url, "probe": PROBE, "descriptionFile": DESCRIPTION_FILE,
            "environmentPlaceholder": ENVIRONMENT_PLACEHOLDER, "directoryPlaceholder": DIRECTORY_PLACEHOLDER,
            "environment": ENVIRONMENT, "versions": ".gpujob-python/versions.txt",
            "earlierVersions": self.earlier_versions.map(|_| ".gpujob-python/earlier.txt"),
        });
        let mut python = self.command(PYTHON);
        python.args(["-I", "-B", PROGRAM]).env("GPUJOB_PYTHON_BUILD", settings.to_string());
        let output = testbed::output(&mut python, "");
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.stdout.is_empty() && !stderr.contains("Traceback") && !stderr.contains("hunter2"), "{stderr}");
        assert_eq!(fs::read_dir(self.dir.path.join("scratch")).unwrap().count(), 0);
        if !output.status.success() {
            return Err(stderr);
        }
        let versions = fs::read_to_string(self.work.join(".gpujob-python/versions.txt")).unwrap();
        assert!(stderr.ends_with(&versions), "{stderr}");
        Ok(versions)
    }

    /// Moves the working directory and the environment to long paths, completes the environment as the executor does,
    /// and runs a shell script there.
    fn run_elsewhere(self, script: &str) -> String {
        let task = PathBuf::from(self.dir.open_folder(&format!("{0}/{0}", "x".repeat(150))));
        let (environment, work) = (task.join("environment"), task.join("work"));
        fs::rename(self.work.join(ENVIRONMENT), &environment).unwrap();
        fs::rename(&self.work, &work).unwrap();
        let mut grep = Command::new("grep");
        let leaks = testbed::output(grep.args(["-rlE", "the( |%20)work|hunter2"]).arg(&environment), "").stdout;
        assert_eq!(String::from_utf8_lossy(&leaks), "");
        assert_eq!(testbed::run(Command::new("find").arg(&environment).args(["-type", "l"]), "").unwrap(), "");

        let description: Description =
            serde_json::from_slice(&fs::read(environment.join(DESCRIPTION_FILE)).unwrap()).unwrap();
        assert!(environment.join(description.site_packages).is_dir());
        for template in description.templates.iter().map(|path| environment.join(path)) {
            let text = fs::read_to_string(&template).unwrap();
            let text = text.replace(ENVIRONMENT_PLACEHOLDER, environment.to_str().unwrap());
            fs::write(template, text.replace(DIRECTORY_PLACEHOLDER, work.to_str().unwrap())).unwrap();
        }
        fs::write(environment.join("pyvenv.cfg"), "home = /usr/bin\ninclude-system-site-packages = false\n").unwrap();
        std::os::unix::fs::symlink(PYTHON, environment.join("bin/python")).unwrap();
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", &format!("exec 2>&1; {script}")]).current_dir(work).env_clear();
        let output = testbed::output(shell.env("PATH", format!("{}/bin:/usr/bin", environment.display())), "");
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Versions 1 and 2 of `alpha`, and `beta`, which needs `alpha`.
pub fn add_packages(index: &PythonIndex) {
    index.add("alpha", "1", &[]);
    index.add("alpha", "2", &[]);
    index.add("beta", "1", &["alpha"]);
}

pub fn project(name: &str, dependencies: &str) -> String {
    format!("[project]\nname = '{name}'\nversion = '1'\nrequires-python = '>=3.8'\ndependencies = [{dependencies}]\n")
}

pub fn script(python: &str, dependencies: &str) -> String {
    format!("# /// script\n# requires-python = '{python}'\n# dependencies = [{dependencies}]\n# ///\n")
}

#[test]
fn a_lock_from_another_index_is_obeyed_from_the_sites_index_until_it_is_stale() {
    if !has_python() {
        return;
    }
    let builder = Builder::new();
    let (public, own) = (PythonIndex::start(&builder.dir), PythonIndex::start(&builder.dir));
    add_packages(&public);
    own.add("gamma", "3", &[]);
    let rest = format!(
        "[dependency-groups]\ndev = ['beta']\nunused = ['alpha']\n[tool.uv.sources]\ngamma = {{index = 'own'}}\n\
         [[tool.uv.index]]\nname = 'own'\nurl = '{}'\nexplicit = true\n",
        own.url
    );
    builder.write("app/pyproject.toml", project("app", "'gamma'") + &rest);
    builder.write("task.py", script(">=3.8", "'alpha'"));
    builder.lock(&public, &["--project=app", "--upgrade-package=alpha==1"]);
    builder.lock(&public, &["--script=task.py", "--upgrade-package=alpha==1"]);
    let requests = public.requests().len();

    assert_eq!(builder.build(json!({"project": "app"})).unwrap(), "alpha==1\nbeta==1\ngamma==3\n");
    assert_eq!(builder.build(json!({"script": "task.py"})).unwrap(), "alpha==1\n");
    assert_eq!(public.requests().len(), requests);
    assert!(!own.requests().iter().any(|head| head.contains("authorization")));

    builder.write("app/pyproject.toml", project("app", "'gamma', 'alpha'") + &rest);
    assert_says(builder.build(json!({"project": "app"})).unwrap_err(), &["needs to be updated", "`uv lock`"]);
}

#[test]
fn without_a_lock_a_build_is_held_to_earlier_versions_and_a_projects_own_index_wins() {
    if !has_python() {
        return;
    }
    let mut builder = Builder::new();
    builder.write("app/pyproject.toml", project("app", "'beta'"));
    builder.write("task.py", script(">=3.8", "'beta'"));
    builder.earlier_versions = Some("alpha==1\nbeta==1\nunused==7\n");
    for declaration in [json!({"project": "app"}), json!({"script": "task.py"}), json!({"packages": ["beta"]})] {
        assert_eq!(builder.build(declaration).unwrap(), "alpha==1\nbeta==1\n");
    }

    builder.earlier_versions = None;
    let own = PythonIndex::start(&builder.dir);
    own.add("alpha", "0.5", &[]);
    let own_default = format!("[[tool.uv.index]]\nurl = '{}'\ndefault = true\n", own.url);
    builder.write("other/pyproject.toml", project("other", "'alpha'") + &own_default);
    builder.write("requirements.txt", "-r nested/index.txt\nalpha\n");
    builder.write("nested/index.txt", format!("--index-url {}\n", own.url));
    for declaration in [json!({"project": "other"}), json!({"requirements": "requirements.txt"})] {
        assert_eq!(builder.build(declaration).unwrap(), "alpha==0.5\n");
    }
}

#[test]
fn the_versions_in_poetrys_lock_are_kept() {
    if !has_python() {
        return;
    }
    let builder = Builder::new();
    let entry = |version: &str| format!("[[package]]\r\nname = \"alpha\"\r\nversion = \"{version}\"\r\n");
    builder.write("pyproject.toml", project("app", "'beta'"));
    builder.write("poetry.lock", entry("1"));
    assert_eq!(builder.build(json!({"project": "."})).unwrap(), "alpha==1\nbeta==1\n");
    fs::remove_file(builder.work.join("uv.lock")).unwrap();
    builder.write("poetry.lock", entry("1") + &entry("2"));
    assert_says(builder.build(json!({"project": "."})).unwrap_err(), &["several versions of alpha", "Export"]);
}

#[test]
fn a_login_in_a_url_is_not_kept_and_the_machines_settings_still_count() {
    if !has_python() {
        return;
    }
    let mut builder = Builder::new();
    builder.dir.write("etc/uv/uv.toml", "index-url = 'file:///replaced'\nresolution = 'lowest'\n");
    builder.variables.push(("XDG_CONFIG_DIRS", builder.dir.open_folder("etc")));
    let other = PythonIndex::start(&builder.dir);
    add_packages(&other);
    let url = other.url.replace("//", "//me:hunter2@").replace("simple", "files/beta-1-py3-none-any.whl");
    assert_eq!(builder.build(json!({"packages": [format!("beta @ {url}")]})).unwrap(), "alpha==1\nbeta==1\n");
    assert_eq!(builder.run_elsewhere("beta"), "beta 1\n");
}

#[test]
fn local_folders_come_from_each_tasks_upload_and_scripts_run_from_a_long_path() {
    if !has_python() {
        return;
    }
    let builder = Builder::new();
    let source = "[tool.uv.sources]\nshared = {path = 'libs/shared'}\n[project.scripts]\napp = 'app:main'\n";
    builder.write("pyproject.toml", project("app", "'beta', 'shared'") + source + UV_BUILD);
    builder.write("src/app/__init__.py", "import shared\ndef main(): print(shared.WORD)\n");
    builder.write("libs/shared/pyproject.toml", project("shared", "") + UV_BUILD);
    builder.write("libs/shared/src/shared/__init__.py", "WORD = 'old'\n");
    assert_eq!(builder.build(json!({"project": "."})).unwrap(), "alpha==2\nbeta==1\n");

    builder.write("libs/shared/src/shared/__init__.py", "WORD = 'edited'\n");
    // The flags of bytecode are 1 if it has a hash that is not checked.
    let flags = "python -B -c 'import alpha; print(open(alpha.__cached__, \"rb\").read()[4])'";
    assert_eq!(builder.run_elsewhere(&format!("{flags}; app; beta")), "1\nedited\nbeta 1\n");
}

#[test]
#[ignore = "costs CI too much CPU time"]
fn a_setuptools_project_keeps_its_generated_version_and_may_gain_packages() {
    if !has_python() {
        return;
    }
    let builder = Builder::new();
    builder.index.add_real("setuptools");
    let setup = "open('app/_version.py', 'w').write('NUMBER = 7')\nimport setuptools\n\
                 setuptools.setup(name='app', packages=['app'], install_requires=['alpha'], scripts=['tool'])\n";
    builder.write("setup.py", setup);
    builder.write("app/__init__.py", "from ._version import NUMBER\n");
    let tool = "#!/usr/bin/env python\n'Help'\nfrom __future__ import annotations\n\
                import app, added\nprint(__doc__, app.NUMBER)\n";
    builder.write("tool", tool);
    assert_eq!(builder.build(json!({"project": "."})).unwrap(), "alpha==2\n");

    fs::remove_file(builder.work.join("app/_version.py")).unwrap();
    builder.write("added/__init__.py", "");
    assert_eq!(builder.run_elsewhere("cd /; tool"), "Help 7\n");
}

#[test]
fn a_project_whose_build_makes_what_tasks_would_lack_is_refused() {
    if !has_python() {
        return;
    }
    let builder = Builder::new();
    let wheel = builder.index.add("app", "1", &[]);
    let backend = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n";
    builder.write("pyproject.toml", project("app", "") + backend);
    for (made, fix) in [("messages.py", "`!messages.py` in .gpujobignore"), ("fast.so", "uv build --wheel")] {
        let backend = format!(
            "import os, shutil\ndef build_editable(folder, *_):\n open({made:?}, 'w')\n \
             return os.path.basename(shutil.copy({wheel:?}, folder))\n"
        );
        builder.write("backend.py", backend);
        assert_says(builder.build(json!({"project": "."})).unwrap_err(), &[made, fix]);
    }
}

#[test]
fn what_cannot_be_built_says_why() {
    if !has_python() {
        return;
    }
    let mut builder = Builder::new();
    builder.write("requirements.txt", "-r absent.txt\n");
    builder.write("hashed.txt", format!("alpha==1 --hash=sha256:{}\n", "0".repeat(64)));
    builder.write("future/pyproject.toml", project("app", "").replace("3.8", "3.99"));
    builder.write("future.py", script(">=3.99", ""));
    for (declaration, parts) in [
        (json!({"project": "."}), ["no file pyproject.toml", "--upload"]),
        (json!({"requirements": "requirements.txt"}), ["absent.txt", ".gitignore"]),
        (json!({"requirements": "hashed.txt"}), ["Hash mismatch", "alpha==1"]),
        (json!({"project": "future"}), ["No interpreter found for Python >=3.99", "never downloads"]),
    ] {
        assert_says(builder.build(declaration).unwrap_err(), &parts);
    }

    builder.variables.push(("UV_PYTHON", PYTHON.into()));
    assert_says(builder.build(json!({"script": "future.py"})).unwrap_err(), &[">=3.99", "never downloads"]);
    builder.variables.push(("UV_PYTHON", "3.98".into()));
    assert_says(builder.build(json!({"packages": []})).unwrap_err(), &["No interpreter found for Python 3.98"]);
}

#[test]
fn a_download_of_uv_needs_the_login_and_the_published_hash() {
    if !has_python() {
        return;
    }
    let mut builder = Builder::new();
    builder.variables.push(("PATH", builder.dir.open_folder("empty")));
    let packages = || json!({"packages": ["alpha"]});
    assert_says(builder.build(packages()).unwrap_err(), &["no wheel of uv", "Install uv", "--python-index"]);

    let real = PythonIndex::start(&builder.dir).add_real("uv");
    let forged = builder.dir.write(real.file_name().unwrap().to_str().unwrap(), "forged");
    builder.index.add_file(forged.as_ref());
    assert_says(builder.build(packages()).unwrap_err(), &["does not have the SHA-256"]);

    builder.variables.push(("GPUJOB_PYTHON_INDEX_PASSWORD", "wrong".into()));
    assert_says(builder.build(packages()).unwrap_err(), &["401", "Secret gpujob-python-index"]);
}
