//! Which files of a folder are uploaded. `.gpujobignore` decides first, and then Git.
//!
//! In a repository, `git` lists the files. The `.gitignore` patterns are read here only for folders without listed
//! files, and wherever Git gives no answer.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::events::Events;
use crate::files::UNFINISHED_COPY_PREFIX;
use crate::submit::git;
use gpujob_contract::sandbox::{BYTECODE_FOLDER, OWN_NAME_PREFIX};
use gpujob_core::plan::paths::SANDBOX_NAMES;

pub const IGNORE_FILE: &str = ".gpujobignore";
const SECRET_NAMES: [&str; 8] = [".aws", ".env", ".envrc", ".git-credentials", ".kube", ".netrc", ".pypirc", ".ssh"];
const SECRET_PREFIXES: [&str; 4] = [".env.", "id_ecdsa", "id_ed25519", "id_rsa"];
const SECRET_ENDINGS: [&str; 3] = [".key", ".pem", "kubeconfig"];

/// What is left out beside the ignored files.
#[derive(Clone, Copy, Default)]
pub struct Choice {
    pub has_entrypoint: bool,
    pub is_automatic: bool,
}

#[derive(Clone, Default)]
struct Rules {
    /// Both lists run from the outermost folder's patterns to this folder's.
    own_patterns: Vec<Rc<Gitignore>>,
    git_patterns: Vec<Rc<Gitignore>>,
    /// The paths in `!` lines of `.gpujobignore`. Their parent folders are entered even if Git ignores them.
    wanted_paths: Vec<PathBuf>,
    git_answer: Option<Rc<GitAnswer>>,
    /// A pattern of `.gitignore` names this folder or one above it.
    is_ignored_by_git: bool,
    /// A `!` line of `.gpujobignore` matches this folder or one above it, which overrules Git.
    is_brought_back: bool,
    choice: Choice,
    events: Events,
}

struct GitAnswer {
    /// For each folder, the files that Git lists in it and the folders that have any.
    names: BTreeMap<PathBuf, BTreeSet<OsString>>,
    /// False if Git ignores the very folder that is uploaded. Git then lists only tracked files, and the patterns
    /// decide about the others.
    is_complete: bool,
}

/// Calls `visit` for each path that is uploaded, in the order of the names. `top` is absolute and has no links.
pub fn walk(
    top: &Path,
    choice: Choice,
    events: &Events,
    visit: &mut impl FnMut(&Path, &Metadata) -> Result<()>,
) -> Result<()> {
    let mut rules = Rules { choice, events: events.clone(), ..Rules::default() };
    rules.git_patterns.push(Rc::new(GitignoreBuilder::new(top).build_global().0));
    // The ignore files above the folder count only within a repository, and only up to its top.
    if let Some(repository) = top.ancestors().find(|above| is_repository(above))
        && repository != top
    {
        let above: Vec<&Path> = top.ancestors().skip(1).take_while(|above| above.starts_with(repository)).collect();
        for folder in above.into_iter().rev() {
            rules.read_patterns(folder)?;
        }
        rules.git_answer = GitAnswer::ask(top, !git::ignores(top), events);
    }
    walk_folder(top, true, rules, visit)
}

/// As `walk`, but leaves out nothing, and visits `top` too.
pub fn walk_whole(top: &Path, visit: &mut impl FnMut(&Path, &Metadata) -> Result<()>) -> Result<()> {
    let cannot_read = || format!("cannot read {}", top.display());
    let metadata = top.symlink_metadata().with_context(cannot_read)?;
    visit(top, &metadata)?;
    if metadata.is_dir() {
        let mut names = BTreeSet::new();
        for entry in fs::read_dir(top).with_context(cannot_read)? {
            names.insert(entry?.file_name());
        }
        names.iter().try_for_each(|name| walk_whole(&top.join(name), visit))?;
    }
    Ok(())
}

fn walk_folder(
    folder: &Path,
    is_top: bool,
    mut rules: Rules,
    visit: &mut impl FnMut(&Path, &Metadata) -> Result<()>,
) -> Result<()> {
    if is_repository(folder) && !rules.is_brought_back {
        rules.git_answer = GitAnswer::ask(folder, true, &rules.events);
    }
    rules.read_patterns(folder)?;
    // Git's names count too, because a disk that ignores case may spell a tracked file in another way.
    let mut names = rules.git_answer.as_ref().and_then(|answer| answer.names.get(folder)).cloned().unwrap_or_default();
    for entry in fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))? {
        names.insert(entry?.file_name());
    }
    for name in names.iter().filter(|name| !is_never_uploaded(name)) {
        let path = folder.join(name);
        let metadata = match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            metadata => metadata.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if !rules.selects(&path, metadata.is_dir()) {
            continue;
        }
        if is_top && is_reserved(name, rules.choice.has_entrypoint) {
            let name = name.display();
            rules.events.note(format!("warning: {name} is left out, since a step's working directory uses that name"));
            continue;
        }
        let is_wanted = || is_ignored_by(&rules.own_patterns, &path, metadata.is_dir()) == Some(false);
        if rules.choice.is_automatic && may_hold_secrets(name) && !is_wanted() {
            let name = name.display();
            let fix = format!("to send it, add the line !{name} to {IGNORE_FILE}, and else the line {name}");
            rules.events.note(format!("warning: {name} is left out, since it may hold secrets; {fix}"));
            continue;
        }
        visit(&path, &metadata)?;
        if metadata.is_dir() {
            walk_folder(&path, false, rules.for_subfolder(&path), visit)?;
        }
    }
    Ok(())
}

fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

/// Whether an uploaded file of this name would overwrite a task's own. For a step that runs its image's entrypoint,
/// Mesos unpacks the upload into the sandbox itself, beside the task's output.
fn is_reserved(name: &OsStr, has_entrypoint: bool) -> bool {
    name.as_encoded_bytes().starts_with(OWN_NAME_PREFIX.as_bytes())
        || has_entrypoint && SANDBOX_NAMES.iter().any(|reserved| name == *reserved)
}

/// Whether the folder is a virtual environment, one of conda's, or a cache of Python's or Jupyter's.
fn is_installed(folder: &Path) -> bool {
    [BYTECODE_FOLDER, ".ipynb_checkpoints"].iter().any(|name| folder.ends_with(name))
        || ["pyvenv.cfg", "conda-meta"].iter().any(|name| folder.join(name).exists())
}

fn may_hold_secrets(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    SECRET_NAMES.contains(&&*name)
        || SECRET_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !name.ends_with(".py")
        || SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

fn is_never_uploaded(name: &OsStr) -> bool {
    name == ".git" || name.as_encoded_bytes().starts_with(UNFINISHED_COPY_PREFIX.as_bytes())
}

impl Rules {
    fn selects(&self, path: &Path, is_folder: bool) -> bool {
        if let Some(is_ignored) = is_ignored_by(&self.own_patterns, path, is_folder) {
            return !is_ignored;
        }
        if self.choice.is_automatic && is_folder && is_installed(path) {
            return false;
        }
        if self.is_brought_back || is_folder && self.wanted_paths.iter().any(|wanted| wanted.starts_with(path)) {
            return true;
        }
        match &self.git_answer {
            Some(answer) if answer.lists(path) => true,
            Some(answer) if answer.is_complete && !is_folder => false,
            _ => !self.git_patterns_ignore(path, is_folder),
        }
    }

    fn git_patterns_ignore(&self, path: &Path, is_folder: bool) -> bool {
        self.is_ignored_by_git || is_ignored_by(&self.git_patterns, path, is_folder) == Some(true)
    }

    fn for_subfolder(&self, path: &Path) -> Self {
        Self {
            is_ignored_by_git: self.git_patterns_ignore(path, true),
            is_brought_back: self.is_brought_back || is_ignored_by(&self.own_patterns, path, true) == Some(false),
            ..self.clone()
        }
    }

    fn read_patterns(&mut self, folder: &Path) -> Result<()> {
        for name in [".git/info/exclude", ".gitignore"] {
            if let Some(text) = read_ignore_file(&folder.join(name))? {
                self.git_patterns.push(patterns(folder, &text, &self.events)?);
            }
        }
        if let Some(text) = read_ignore_file(&folder.join(IGNORE_FILE))? {
            self.own_patterns.push(patterns(folder, &text, &self.events)?);
            let wanted = text.lines().filter_map(|line| line.trim_end().strip_prefix('!'));
            self.wanted_paths.extend(wanted.map(|path| folder.join(path.trim_start_matches('/'))));
        }
        Ok(())
    }
}

/// The innermost file with a matching pattern decides. `None` means that no pattern matches.
fn is_ignored_by(files: &[Rc<Gitignore>], path: &Path, is_folder: bool) -> Option<bool> {
    let mut matches = files.iter().rev().map(|patterns| patterns.matched(path, is_folder));
    matches.find(|found| !found.is_none()).map(|found| found.is_ignore())
}

/// An undecodable file is an error, since skipping it would upload what it excludes.
fn read_ignore_file(file: &Path) -> Result<Option<String>> {
    if !file.is_file() {
        return Ok(None);
    }
    let text = fs::read_to_string(file)
        .with_context(|| format!("cannot use {}, which has to be saved as UTF-8", file.display()))?;
    Ok(Some(text.trim_start_matches('\u{feff}').into()))
}

fn patterns(folder: &Path, text: &str, events: &Events) -> Result<Rc<Gitignore>> {
    let mut builder = GitignoreBuilder::new(folder);
    for line in text.lines() {
        if let Err(problem) = builder.add_line(None, line) {
            events.note(format!("warning: {}: {problem}", folder.display()));
        }
    }
    Ok(Rc::new(builder.build()?))
}

impl GitAnswer {
    fn ask(folder: &Path, is_complete: bool, events: &Events) -> Option<Rc<Self>> {
        let files = match git::files(folder) {
            Ok(files) => files,
            Err(error) => {
                let folder = folder.display();
                events.note(format!(
                    "warning: in {folder}, what .gitignore names is left out even if it is tracked: {error:#}"
                ));
                return None;
            }
        };
        let mut names = BTreeMap::<PathBuf, BTreeSet<OsString>>::new();
        for path in files.iter().flat_map(|file| file.ancestors()) {
            if let (Some(parent), Some(name)) = (path.parent(), path.file_name()) {
                names.entry(folder.join(parent)).or_default().insert(name.into());
            }
        }
        Some(Rc::new(Self { names, is_complete }))
    }

    fn lists(&self, path: &Path) -> bool {
        let names = path.parent().and_then(|folder| self.names.get(folder));
        names.zip(path.file_name()).is_some_and(|(names, name)| names.contains(name))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Runs the script in a new folder, and lists what an upload of `top` has, but for the ignore files.
    fn selected(script: &str, top: &str) -> String {
        selected_for(script, top, false)
    }

    fn selected_for(script: &str, top: &str, has_entrypoint: bool) -> String {
        let dir = testbed::Workdir::default();
        let project = PathBuf::from(dir.open_folder("project")).canonicalize().unwrap();
        let new = r#"new() { for file; do mkdir -p "$(dirname "$file")"; touch "$file"; done; }"#;
        testbed::run(Command::new("sh").args(["-ec", &format!("{new}\n{script}")]).current_dir(&project), "").unwrap();
        let top = project.join(top).canonicalize().unwrap();
        let mut paths = Vec::new();
        walk(&top, Choice { has_entrypoint, ..Choice::default() }, &Events::default(), &mut |path, metadata| {
            paths.push(format!("{}{}", path.strip_prefix(&top)?.display(), if metadata.is_dir() { "/" } else { "" }));
            Ok(())
        })
        .unwrap();
        paths.retain(|path| !path.ends_with("ignore"));
        paths.join(" ")
    }

    #[test]
    fn a_repository_gives_what_git_lists_with_tracked_files() {
        for (script, top, expected) in [
            ("new config.json other.json; echo '*.json' >.gitignore; git add -f config.json", ".", "config.json"),
            ("new d/in d/out d/e/out; echo d/ >.gitignore; git add -f d/in", ".", "d/ d/in"),
            ("new gone here; git add .; rm gone", ".", "here"),
            ("new a b; echo '{a,b}' >.gitignore", ".", "a b"),
            ("new a b; echo a >.git/info/exclude", ".", "b"),
            ("new a b; echo a >.git/mine; git config core.excludesFile $PWD/.git/mine", ".", "b"),
            ("new logs/a.log venv/a; mkdir empty; printf '*.log\nvenv' >.gitignore", ".", "empty/ logs/"),
            ("new s/a.json s/b.json s/c; echo '*.json' >.gitignore; git add -f s/a.json", "s", "a.json c"),
            ("new build/a build/b.log; printf 'build\n*.log' >.gitignore", "build", "a"),
            ("new s/a s/b; cd s; git init -q; echo '[ab]' >.gitignore; git add -f a", ".", "s/ s/a"),
            ("new a b; git add .; echo a >.gpujobignore", ".", "b"),
        ] {
            assert_eq!(selected(&format!("git init -q; {script}"), top), expected, "{script}");
        }
    }

    #[test]
    fn gpujobignore_brings_back_a_whole_folder_or_one_file_in_or_outside_a_repository() {
        let whole = "data/ data/a data/b.tmp data/sub/ data/sub/c";
        for start in ["git init -q", "true"] {
            for (of_git, own, expected) in [
                ("data/*", "", "data/"),
                ("data/*", "!data/", whole),
                ("data/", "!data/", whole),
                ("data/\nc\n*.tmp", "!/data", whole),
                ("data/*", "!data/\n*.tmp", "data/ data/a data/sub/ data/sub/c"),
                ("data/", "!data/sub/c", "data/ data/sub/ data/sub/c"),
                ("data/", "!*.tmp", ""),
            ] {
                let script = format!(
                    "{start}; new data/a data/b.tmp data/sub/c; echo '{of_git}' >.gitignore; echo '{own}' >.gpujobignore"
                );
                assert_eq!(selected(&script, "."), expected, "{script}");
            }
        }
    }

    #[test]
    fn scripts_and_unfinished_copies_are_left_out_and_mesoss_names_only_for_an_entrypoint() {
        let script = "new stdout stderr .gpujob-train a/stdout a/.gpujob-cp-12/lock";
        assert_eq!(selected_for(script, ".", false), "a/ a/stdout stderr stdout");
        assert_eq!(selected_for(script, ".", true), "a/ a/stdout");
    }
}
