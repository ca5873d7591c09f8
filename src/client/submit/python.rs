//! `--python`: finds where a folder lists its Python packages, and writes that into manifests.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::upload::selection::{self, IGNORE_FILE};
use crate::events::Events;
use gpujob_core::api::Python;
use gpujob_core::plan::paths;
use gpujob_core::saving::python::texts;
use gpujob_import::manifest::Document;

const PYPROJECT: &str = "pyproject.toml";
const LOCK: &str = "uv.lock";
const REQUIREMENTS: &str = "requirements.txt";
const SETUP: &str = "setup.py";
const SETTINGS: [&str; 2] = ["uv.toml", ".python-version"];

struct Choice {
    python: Python,
    /// The file that lists the packages.
    file: String,
    /// The file that fixes their versions, if the folder has one.
    lock: Option<String>,
}

/// The `python` for an upload of `folder`. `command` is empty for manifests. A note says which file was taken.
pub fn find_python(folder: &Path, command: &[String], events: &Events) -> Result<Python> {
    let python = find_python_if_any(folder, command, events).context("--python")?;
    python.ok_or_else(|| nothing_listed(folder, command).context("--python"))
}

/// Gives `None` if the folder lists no packages.
pub fn find_python_if_any(folder: &Path, command: &[String], events: &Events) -> Result<Option<Python>> {
    let folder = folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?;
    ensure!(folder.is_dir(), "{} is no folder; upload the folder that it is in", folder.display());
    let Some(Choice { python, file, lock }) = choose(&folder, command)? else { return Ok(None) };
    let settings = SETTINGS.into_iter().filter(|name| folder.join(name).is_file());
    let wanted = Vec::from_iter([file.as_str()].into_iter().chain(lock.as_deref()).chain(settings));
    let left_out = left_out_of_upload(&folder, &wanted)?;
    let remedy =
        |name: &str| format!("the ignore rules leave {name} out of the upload; add the line !{name} to {IGNORE_FILE}");
    ensure!(!left_out.contains(file.as_str()), remedy(&file));

    let mut note = format!("the Python packages come from {file}");
    if let Some(lock) = lock.as_deref().filter(|lock| !left_out.contains(lock)) {
        note += &format!(" and {lock}");
    }
    if file == PYPROJECT && folder.join(REQUIREMENTS).is_file() {
        note += &format!(", and not from {REQUIREMENTS}");
    }
    events.note(note);
    for name in left_out {
        events.note(format!("warning: the versions may differ from yours, since {}", remedy(name)));
    }
    Ok(Some(python))
}

fn choose(folder: &Path, command: &[String]) -> Result<Option<Choice>> {
    let has = |name: &str| folder.join(name).is_file();
    let lock_if_any = |name: &str| if has(name) { Some(name.to_owned()) } else { None };
    let project = Python { project: Some(".".into()), ..Python::default() };
    let script = command.iter().find(|argument| argument.ends_with(".py")).and_then(|path| paths::relative(path).ok());
    if let Some(script) = script
        && has(&script)
        && !texts::script_block(&read(&folder.join(&script))?).is_empty()
    {
        let python = Python { script: Some(script.clone()), ..Python::default() };
        return Ok(Some(Choice { python, lock: lock_if_any(&format!("{script}.lock")), file: script }));
    }
    if has(PYPROJECT) && (has(LOCK) || texts::declares_project(&read(&folder.join(PYPROJECT))?)) {
        return Ok(Some(Choice { python: project, file: PYPROJECT.into(), lock: lock_if_any(LOCK) }));
    }
    if has(REQUIREMENTS) {
        let python = Python { requirements: Some(REQUIREMENTS.into()), ..Python::default() };
        return Ok(Some(Choice { python, file: REQUIREMENTS.into(), lock: None }));
    }
    if has(SETUP) {
        return Ok(Some(Choice { python: project, file: SETUP.into(), lock: None }));
    }
    Ok(None)
}

fn nothing_listed(folder: &Path, command: &[String]) -> anyhow::Error {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let of_command =
        if command.is_empty() { "" } else { ", and the command names no script there with a PEP 723 block" };
    anyhow!(
        "{} has no {PYPROJECT} with a [project] table or a {LOCK}, no {REQUIREMENTS} and no {SETUP}{of_command}; list \
         the packages in one of those, or name another folder with --upload",
        folder.display()
    )
}

fn read(file: &Path) -> Result<String> {
    let bytes = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(texts::decode(&bytes).into())
}

/// Gives no warnings about the folder, since the upload itself does.
fn left_out_of_upload<'a>(folder: &Path, files: &[&'a str]) -> Result<BTreeSet<&'a str>> {
    let mut left_out = BTreeSet::from_iter(files.iter().copied());
    selection::walk(
        folder,
        selection::Choice { is_automatic: true, ..Default::default() },
        &Events::default(),
        &mut |path, metadata| {
            if !metadata.is_dir() {
                // The path may be that of a link to a file's folder.
                let path = path.strip_prefix(folder)?;
                left_out.retain(|file| !Path::new(file).starts_with(path));
            }
            Ok(())
        },
    )?;
    Ok(left_out)
}

/// Changes only a GpuJob, a GpuCronJob or a GpuService, and none that has its own value. `file` has the document.
pub(super) fn set_default(document: &mut Document, python: &Python, file: &str, events: &Events) {
    let Some(pointer) = document.upload_holder_pointer() else { return };
    let field = if document.own_kind() == Some("GpuService") { "template" } else { "defaults" };
    let line = document.line();
    let Some(Value::Object(spec)) = document.value.pointer_mut(pointer) else { return };
    let settings = spec.entry(field).or_insert(Value::Null);
    if !settings["python"].is_null() {
        events.note(format!("{file}:{line}: {field}.python is set, so --python does not count here"));
    } else if settings.is_null() || settings.is_object() {
        settings["python"] = json!(python);
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::events::Event;
    use gpujob_import::manifest::File;

    const BLOCK: &str = "\u{feff}# /// script\r\n# dependencies = []\r\n# ///\r\n";

    /// The value in JSON and then the notes, or else the error.
    fn found(files: &[(&str, &str)], command: &str) -> String {
        let workdir = testbed::Workdir::default();
        let folder = PathBuf::from(workdir.open_folder("project"));
        for (name, text) in files {
            fs::write(folder.join(name), text).unwrap();
        }
        let notes = Arc::new(Mutex::new(String::new()));
        let written = notes.clone();
        let events = Events::new(move |event| {
            if let Event::Note(note) = event {
                *written.lock().unwrap() += &format!(" | {note}");
            }
        });
        match find_python(&folder, &Vec::from_iter(command.split_whitespace().map(String::from)), &events) {
            Ok(python) => format!("{}{}", json!(python), notes.lock().unwrap()),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn the_first_file_that_lists_packages_is_taken() {
        let (project, tools) = ((PYPROJECT, "[project]"), (PYPROJECT, "[tool.ruff]"));
        let (lock, requirements, setup) = ((LOCK, ""), (REQUIREMENTS, ""), (SETUP, ""));
        let (script, plain) = (("s.py", BLOCK), ("plain.py", ""));
        for (files, command, field, value, source) in [
            (&[script, project][..], "python -u ./s.py", "script", "s.py", "s.py"),
            (&[script, ("s.py.lock", "")], "./s.py", "script", "s.py", "s.py and s.py.lock"),
            (&[script, plain, project], "python plain.py s.py", "project", ".", PYPROJECT),
            (&[tools, lock], "", "project", ".", "pyproject.toml and uv.lock"),
            (&[project, requirements], "", "project", ".", "pyproject.toml, and not from requirements.txt"),
            (&[tools, requirements, setup], "python gone.py", "requirements", REQUIREMENTS, REQUIREMENTS),
            (&[tools, setup], "", "project", ".", SETUP),
        ] {
            let expected = format!("{} | the Python packages come from {source}", json!({field: value}));
            assert_eq!(found(files, command), expected);
        }
        let error = found(&[tools, script], "python ../project/s.py");
        assert!(error.starts_with("--python: ") && error.contains("no requirements.txt"), "{error}");
    }

    #[test]
    fn a_file_that_the_upload_leaves_out_is_named() {
        let project = [(PYPROJECT, "[project]"), (LOCK, ""), (".gitignore", "*.lock")];
        let notes = found(&project, "");
        assert!(notes.contains("pyproject.toml | warning: ") && notes.contains("add the line !uv.lock to"), "{notes}");
        let notes = found(&[&project[..], &[(IGNORE_FILE, "!uv.lock")]].concat(), "");
        assert!(notes.ends_with("pyproject.toml and uv.lock"), "{notes}");
        let error = found(&[(REQUIREMENTS, ""), (SETUP, ""), (".gitignore", "*.txt")], "");
        assert!(error.starts_with("--python: the ignore rules leave requirements.txt out"), "{error}");
    }

    #[test]
    fn the_value_is_set_where_a_manifest_has_none() {
        let python = Python { project: Some(".".into()), ..Python::default() };
        for (kind, spec, expected) in [
            ("GpuJob", "{}", "{defaults: {python: {project: .}}}"),
            ("GpuJob", "{defaults: {image: i}}", "{defaults: {image: i, python: {project: .}}}"),
            ("GpuJob", "{defaults: {python: {}}}", "{defaults: {python: {}}}"),
            ("GpuJob", "{defaults: [a]}", "{defaults: [a]}"),
            ("GpuCronJob", "{jobTemplate: {spec: {}}}", "{jobTemplate: {spec: {defaults: {python: {project: .}}}}}"),
            ("GpuService", "{template: {image: i}}", "{template: {image: i, python: {project: .}}}"),
            ("ConfigMap", "{}", "{}"),
        ] {
            let text = format!("apiVersion: gpujob.dev/v1alpha1\nkind: {kind}\nspec: {spec}");
            let mut document = File::read(text.as_bytes()).ok().unwrap().documents.remove(0);
            set_default(&mut document, &python, "job.yaml", &Events::default());
            assert_eq!(document.value["spec"], serde_yaml::from_str::<Value>(expected).unwrap(), "{text}");
        }
    }
}
