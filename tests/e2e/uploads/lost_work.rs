//! A person and a job work on the same files in random order, with the real program on a real cluster. A model says after each
//! action what both sides must hold, so no byte that either wrote goes without `--force`, and no task without `--replace`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};

use crate::harness::*;

const PATHS: &[&str] = &["train.py", "model", "ckpt/last"];
/// A history mostly waits for the cluster, so several run at once.
const PEOPLE: usize = 4;
const HISTORIES_EACH: u32 = 2;
const ACTIONS: usize = 35;

#[derive(Clone, Copy, Debug)]
enum Action {
    Edit(&'static str),
    Delete(&'static str),
    StepWrites(&'static str),
    StepExits(u8),
    Run {
        replace: bool,
        from: bool,
    },
    /// Without a path it copies the whole workspace.
    Copy {
        path: Option<&'static str>,
        force: bool,
    },
    Retry,
}

fn actions() -> impl Strategy<Value = Vec<Action>> {
    let seldom = || prop::bool::weighted(0.3);
    let action = prop_oneof![
        6 => select(PATHS).prop_map(Action::Edit),
        1 => select(PATHS).prop_map(Action::Delete),
        5 => select(PATHS).prop_map(Action::StepWrites),
        3 => select(&[0, 1, 1][..]).prop_map(Action::StepExits),
        6 => (seldom(), seldom()).prop_map(|(replace, from)| Action::Run { replace, from }),
        4 => (prop::option::weighted(0.3, select(PATHS)), seldom()).prop_map(|(path, force)| Action::Copy { path, force }),
        1 => Just(Action::Retry),
    ];
    prop::collection::vec(action, ACTIONS)
}

/// What the model expects in one file.
#[derive(Clone, Debug, PartialEq)]
struct Content {
    text: String,
    /// `cp` or an upload has put it there, and not a person or a step.
    is_copy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Running,
    Failed,
    Succeeded,
}

type Files = BTreeMap<&'static str, Content>;

struct History<'a> {
    bed: &'a Testbed,
    job: String,
    manifest: String,
    project: PathBuf,
    here: Files,
    there: Files,
    phase: Phase,
    /// How often the step has started.
    starts: usize,
    /// Every file of the project as it was last uploaded.
    uploaded: BTreeMap<String, Vec<u8>>,
    writes: u32,
}

impl<'a> History<'a> {
    fn start(bed: &'a Testbed, job: String) -> Self {
        let script = "MARK; until mv @DIR/$GPUJOB_NAME.code $GPUJOB_SCRATCH/code 2>/dev/null; do sleep 0.1; done; \
                      exit $(cat $GPUJOB_SCRATCH/code)";
        let spec = format!("workspace: {{sharedPath: @DIR}}, steps: [{{name: train, script: '{script}'}}]");
        bed.dir.write(&format!("{job}/ckpt/README"), "The folder is never empty.");
        let mut history = Self {
            bed,
            manifest: bed.manifest(&job, &spec),
            project: bed.dir.path.join(&job),
            job,
            here: Files::new(),
            there: Files::new(),
            phase: Phase::Failed,
            starts: 0,
            uploaded: BTreeMap::new(),
            writes: 0,
        };
        for action in [Action::Edit(PATHS[0]), Action::Edit(PATHS[1]), Action::Run { replace: false, from: false }] {
            history.act(action);
        }
        history
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Edit(path) => {
                let content = self.write(&self.project.join(path), "the person");
                self.here.insert(path, content);
            }
            Action::Delete(path) => {
                fs::remove_file(self.project.join(path)).ok();
                self.here.remove(path);
            }
            Action::StepWrites(path) if self.phase == Phase::Running => {
                let content = self.write(&self.workspace().join(path), "the step");
                self.there.insert(path, content);
            }
            Action::StepExits(code) if self.phase == Phase::Running => {
                let order = self.bed.dir.write(&format!("files/{}.new", self.job), code.to_string());
                fs::rename(&order, Path::new(&order).with_extension("code")).unwrap();
                self.phase = if code == 0 { Phase::Succeeded } else { Phase::Failed };
                self.bed.ends(&self.job, &format!("{:?}", self.phase));
            }
            Action::StepWrites(_) | Action::StepExits(_) => {}
            Action::Run { replace, from } => self.run(replace, from),
            Action::Copy { path, force } => self.copy(path, force),
            Action::Retry => {
                let has_failed = self.phase == Phase::Failed;
                command(self.bed, &format!("retry {}", self.job)).exits(if has_failed { 0 } else { 3 });
                if has_failed {
                    self.await_start();
                }
            }
        }
    }

    /// Each write has a text of its own, and all have one length and one time.
    fn write(&mut self, file: &Path, writer: &str) -> Content {
        self.writes += 1;
        let text = format!("{writer:>10} wrote {:03}", self.writes);
        fs::write(file, &text).unwrap();
        fs::File::open(file).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        Content { text, is_copy: false }
    }

    fn run(&mut self, replace: bool, from: bool) {
        let read = |path: String| (path.clone(), fs::read(self.project.join(path)).unwrap());
        // A copy of the workspace has the running step's script, which no upload takes.
        let paths = files_under(self.bed, &self.job).into_iter().filter(|path| !path.starts_with(".gpujob-"));
        let project: BTreeMap<String, Vec<u8>> = paths.map(read).collect();
        let is_new = project != self.uploaded;
        let is_refused = match self.phase {
            Phase::Running => (is_new || from) && !replace,
            Phase::Succeeded => is_new && !from,
            Phase::Failed => false,
        };
        let mut arguments = vec!["run", "-f", "-", "--detach", "--upload", &self.job];
        arguments.extend(replace.then_some("--replace").into_iter().chain(from.then_some("--from=train")));
        let ran = gpujob(self.bed, &arguments, &self.manifest).exits(if is_refused { 3 } else { 0 });
        if is_refused || !is_new && !from {
            assert_eq!(ran.stderr.contains("nothing ran"), self.phase != Phase::Running, "{}", ran.stderr);
            return;
        }
        if is_new {
            self.there.retain(|_, content| !content.is_copy);
            for (path, Content { text, .. }) in &self.here {
                self.there.entry(path).or_insert(Content { text: text.clone(), is_copy: true });
            }
            self.uploaded = project;
        }
        self.await_start();
    }

    fn copy(&mut self, only: Option<&'static str>, force: bool) {
        let mut is_whole = only.is_none_or(|path| self.there.contains_key(path));
        for (path, Content { text, .. }) in self.there.iter().filter(|(path, _)| only.is_none_or(|only| only == **path))
        {
            match self.here.get(path) {
                Some(own) if !own.is_copy && own.text == *text => {}
                Some(own) if !own.is_copy && !force => is_whole = false,
                _ => drop(self.here.insert(path, Content { text: text.clone(), is_copy: true })),
            }
        }
        let (job, path, force) = (&self.job, only.unwrap_or(""), if force { " --force" } else { "" });
        command(self.bed, &format!("cp {job}:{path} {job}/{path}{force}")).exits(if is_whole { 0 } else { 3 });
    }

    fn await_start(&mut self) {
        self.phase = Phase::Running;
        self.starts += 1;
        self.bed.await_marks(&self.job, self.starts);
    }

    fn workspace(&self) -> PathBuf {
        let status = self.bed.await_status(&self.job, |status| status["workspace"]["path"].is_string());
        status["workspace"]["path"].as_str().unwrap().into()
    }

    fn check(&self, workspace: &Path) {
        for (side, folder, model) in
            [("project", self.project.as_path(), &self.here), ("workspace", workspace, &self.there)]
        {
            for path in PATHS {
                let expected = model.get(path).map(|content| content.text.clone());
                assert_eq!(fs::read_to_string(folder.join(path)).ok(), expected, "{path} in the {side}");
            }
        }
        assert_eq!(self.bed.marks(&self.job).len(), self.starts, "the step was started again unasked");
    }
}

#[test]
fn no_order_of_uploads_edits_copies_retries_and_submissions_loses_work() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let store = bed.folder_store();
    let _controller = bed.controller(&[&store, "--allow-host-path", &bed.dir.open_folder("files")]);
    let _server = bed.server(&[&store]);
    let jobs = AtomicU32::new(0);
    let play = |actions: Vec<Action>| {
        let mut history = History::start(&bed, format!("job-{}", jobs.fetch_add(1, Ordering::Relaxed)));
        let workspace = history.workspace();
        for action in actions {
            history.act(action);
            history.check(&workspace);
        }
        // A task that was stopped unasked could not end as it is told to.
        history.act(Action::StepExits(0));
        history.check(&workspace);
        Ok(())
    };
    // A history takes seconds, so a failure is reported as it was found.
    let config =
        || Config { cases: HISTORIES_EACH, max_shrink_iters: 0, failure_persistence: None, ..Config::default() };
    std::thread::scope(|scope| {
        for _ in 0..PEOPLE {
            scope.spawn(|| {
                TestRunner::new(config()).run(&actions(), play).unwrap_or_else(|failure| panic!("{failure}"))
            });
        }
    });
}
