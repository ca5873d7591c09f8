//! Works out the key of a Python environment from the files and variables that decide its packages.
//!
//! A stale hit is a wrong result, and a needless build only costs time. So the key takes in whatever could matter, such
//! as every file whose name is a word of a file in the key. Code is left out, since local folders are installed editable.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::files::{Content, Files, Target, folder_of, folders_above, join, name_of};
use super::names::{self, PROJECT_FILES, SETTINGS_FILES};
use super::texts::{self, Mention};
use crate::api::Reason;
use crate::model::digest::ContentDigest;
use crate::model::python::Declaration;
use crate::model::store_requests::FindEnvironment;
use crate::model::{spelling, text};
use crate::saving::refusal::Refusal;
use gpujob_contract::tree::{Entry, Piece};

/// Past any of these four bounds, the key has the whole upload, all `files` and all variables.
pub const MAX_LISTING_BYTES: u64 = 16 << 20;
pub(super) const MAX_TEXT_BYTES: u64 = 8 << 20;
const MAX_BYTES_READ: u64 = 64 << 20;
pub(super) const MAX_PATHS: usize = 2000;
/// A larger file shares no blob with other files, so the digests of its blobs stand for it.
const MAX_SMALL_BYTES: u64 = 1 << 20;
const MAX_SUGGESTIONS_TRIED: usize = 5000;

pub enum Upload<'a> {
    /// A step without an upload has no entries.
    Listed { entries: Vec<Entry>, contents: &'a [Piece] },
    /// A tar archive, or a tree whose listing has over `MAX_LISTING_BYTES`.
    Unlisted,
}

/// What counts of a file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
enum Part {
    /// Its bytes, and the files that it names.
    Text,
    /// As `Text` if it is a small text, and else only its bytes.
    Unknown,
    Bytes,
    ScriptBlock,
    UvSettings,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Input {
    path: String,
    part: Part,
}

/// The caller answers each `next_read` with `take`, and then calls `finish`.
pub struct KeyFinder<'a> {
    request: &'a FindEnvironment,
    files: Files<'a>,
    pieces: &'a [Piece],
    /// The paths that no text has named yet, by the last word of their names.
    unmentioned: BTreeMap<String, Vec<String>>,
    /// The same for the paths that no `-r` or `-c` has named yet.
    unincluded: BTreeMap<String, Vec<String>>,
    project_folder_names: BTreeSet<String>,
    has_projects: bool,
    has_distributions: bool,
    has_requirements_files: bool,
    seen: BTreeSet<Input>,
    waiting: Vec<Input>,
    being_read: Option<Input>,
    bytes_read: u64,
    is_past_bounds: bool,
    /// Where each path that was taken in leads.
    targets: BTreeMap<String, String>,
    digests: BTreeMap<Input, ContentDigest>,
    variables: BTreeSet<&'a str>,
}

impl<'a> KeyFinder<'a> {
    /// A refusal's detail follows "STEP cannot run: ".
    pub fn new(request: &'a FindEnvironment, upload: Upload<'a>) -> Result<Self, Refusal> {
        let is_past_bounds = matches!(upload, Upload::Unlisted);
        let (entries, pieces) = match upload {
            Upload::Listed { entries, contents } => (entries, contents),
            Upload::Unlisted => (Vec::new(), &[][..]),
        };
        let files = Files::new(entries, &request.files);
        if !is_past_bounds {
            check_declared(request, &files)?;
        }
        let mut by_last_word = BTreeMap::<String, Vec<String>>::new();
        let mut project_folder_names = BTreeSet::new();
        for path in files.own_paths() {
            by_last_word.entry(last_word(path).into()).or_default().push(path.into());
            if PROJECT_FILES.contains(&name_of(path)) {
                project_folder_names.insert(last_word(folder_of(path)).into());
            }
        }
        let mut finder = Self {
            request,
            files,
            pieces,
            unmentioned: by_last_word.clone(),
            unincluded: by_last_word,
            project_folder_names,
            has_projects: false,
            has_distributions: false,
            has_requirements_files: false,
            seen: BTreeSet::new(),
            waiting: Vec::new(),
            being_read: None,
            bytes_read: 0,
            is_past_bounds,
            targets: BTreeMap::new(),
            digests: BTreeMap::new(),
            variables: BTreeSet::new(),
        };
        finder.add_declaration();
        finder.add_variables();
        Ok(finder)
    }

    fn add_declaration(&mut self) {
        match &self.request.declaration {
            Declaration::Project(folder) => {
                for name in PROJECT_FILES {
                    self.add(join(folder, name), Part::Text);
                }
                self.add_projects();
            }
            Declaration::Requirements(path) => {
                self.add(path.clone(), Part::Text);
                self.add_projects();
            }
            Declaration::Script(path) => {
                self.add(path.clone(), Part::ScriptBlock);
                self.add_surroundings_of_script(path);
                if let Target::File { path: real_path, .. } = self.files.resolve(path) {
                    self.add_surroundings_of_script(&real_path);
                }
            }
            Declaration::Packages(packages) => {
                self.add_settings("");
                self.follow(&packages.join("\n"));
            }
        }
    }

    fn add_surroundings_of_script(&mut self, script: &str) {
        self.add(format!("{script}.lock"), Part::Text);
        folders_above(script).for_each(|folder| self.add_settings(folder));
    }

    fn add_settings(&mut self, folder: &str) {
        for name in SETTINGS_FILES {
            self.add(join(folder, name), Part::Text);
        }
        self.add(join(folder, "pyproject.toml"), Part::UvSettings);
    }

    fn add_variables(&mut self) {
        for (name, value) in self.request.variables.iter().filter(|(name, _)| names::steers_build(name)) {
            self.variables.insert(name);
            if names::is_of_installer(name) {
                self.follow(&format!("{name} {value}"));
            }
        }
    }

    /// Takes in all projects and not only those that are named, since a workspace finds its members by patterns.
    fn add_projects(&mut self) {
        if std::mem::replace(&mut self.has_projects, true) {
            return;
        }
        self.add_all(Part::Text, |files, path| {
            names::is_of_project(path) || files.is_link(path) && is_project_folder(files, path)
        });
        self.add_distributions();
    }

    fn add_distributions(&mut self) {
        if !std::mem::replace(&mut self.has_distributions, true) {
            self.add_all(Part::Bytes, |_, path| names::is_distribution(path));
        }
    }

    fn add_all(&mut self, part: Part, is_wanted: impl Fn(&Files, &str) -> bool) {
        let wanted = self.files.own_paths().filter(|path| is_wanted(&self.files, path));
        for path in Vec::from_iter(wanted.take(MAX_PATHS + 1).map(String::from)) {
            self.add(path, part);
        }
    }

    fn add(&mut self, path: String, part: Part) {
        let input = Input { path, part };
        if self.seen.len() >= MAX_PATHS {
            self.is_past_bounds = true;
        } else if self.seen.insert(input.clone()) {
            self.waiting.push(input);
        }
    }

    /// Takes in the variables and files that `text` names.
    fn follow(&mut self, text: &str) {
        let note = |name| {
            self.variables.insert(name);
        };
        let Some(expanded) = texts::expand(text, &self.request.variables, MAX_TEXT_BYTES as usize, note) else {
            self.is_past_bounds = true;
            return;
        };
        self.count_read(expanded.len().saturating_sub(text.len()) as u64);
        texts::visit_mentions(&expanded, |mention| self.follow_mention(mention));
    }

    fn follow_mention(&mut self, Mention { word, is_included }: Mention) {
        if is_included {
            for path in self.unincluded.remove(word).unwrap_or_default() {
                self.add(path, Part::Text);
            }
        }
        for path in self.unmentioned.remove(word).unwrap_or_default() {
            if names::is_distribution(&path) {
                self.add(path, Part::Bytes);
            } else if names::looks_like_requirements(&path) {
                self.add(path, Part::Text);
            } else if self.files.is_link(&path) && is_project_folder(&self.files, &path) {
                self.add_projects();
            } else if !names::is_code_or_prose(&path) {
                self.add(path, Part::Unknown);
            }
        }
        if self.has_projects {
            return;
        }
        if matches!(word, "." | ".." | "file" | "path" | "editable") || self.project_folder_names.contains(word) {
            self.add_projects();
        } else if ["find-links", "FIND_LINKS", "index", "INDEX"].iter().any(|sign| word.contains(sign)) {
            self.add_distributions();
        }
    }

    /// A setup.py is a program, which can read any variable, take its requirements from a module of the project, and put
    /// together the name of a requirements file.
    fn follow_setup_script(&mut self, folder: &str, text: &str) {
        for module in texts::imported_modules(text) {
            for file in [format!("{module}.py"), format!("{module}/__init__.py")] {
                self.add(join(folder, &file), Part::Bytes);
                self.add(join(folder, &format!("src/{file}")), Part::Bytes);
            }
        }
        for name in texts::words(text).filter(|word| word.ends_with(".py") && *word != "__init__.py") {
            for path in self.unincluded.get(name).cloned().unwrap_or_default() {
                self.add(path, Part::Bytes);
            }
        }
        let variables = &self.request.variables;
        let named = texts::words(text).filter_map(|word| variables.get_key_value(word));
        self.variables.extend(named.map(|(name, _)| name.as_str()));
        if !std::mem::replace(&mut self.has_requirements_files, true) {
            self.add_all(Part::Text, |_, path| names::looks_like_requirements(path));
        }
    }

    fn count_read(&mut self, bytes: u64) {
        self.bytes_read = self.bytes_read.saturating_add(bytes);
        self.is_past_bounds |= self.bytes_read > MAX_BYTES_READ;
    }

    /// The range of the upload's contents that is needed next.
    pub fn next_read(&mut self) -> Option<Range<u64>> {
        while !self.is_past_bounds {
            let input = self.waiting.pop()?;
            let (real_path, content) = match self.files.resolve(&input.path) {
                Target::File { path, content } => (path, content),
                Target::Folder { path } | Target::Outside { path } => {
                    self.targets.insert(input.path, path);
                    continue;
                }
                Target::Nothing => continue,
            };
            if real_path != input.path {
                self.targets.insert(input.path.clone(), real_path);
            }
            let range = match content {
                Content::Given(bytes) => {
                    self.count_read(bytes.len() as u64);
                    self.add_content(input, bytes);
                    continue;
                }
                Content::Uploaded(range) => range,
            };
            let size = range.end - range.start;
            if size > MAX_SMALL_BYTES && matches!(input.part, Part::Bytes | Part::Unknown) {
                self.digests.insert(input, digest_of_pieces(self.pieces, &range));
                continue;
            }
            self.count_read(size);
            self.is_past_bounds |= size > MAX_TEXT_BYTES;
            if !self.is_past_bounds {
                self.being_read = Some(input);
                return Some(range);
            }
        }
        None
    }

    /// `bytes` are those that `next_read` has asked for.
    pub fn take(&mut self, bytes: &[u8]) {
        if let Some(input) = self.being_read.take() {
            self.add_content(input, bytes);
        }
    }

    fn add_content(&mut self, input: Input, bytes: &[u8]) {
        match input.part {
            Part::Bytes => {}
            Part::ScriptBlock => return self.add_excerpt(input, &texts::script_block(&texts::decode(bytes))),
            Part::UvSettings => return self.add_excerpt(input, &texts::uv_settings(&texts::decode(bytes))),
            Part::Text | Part::Unknown => {
                let text = texts::decode(bytes);
                if input.part == Part::Text || !text.contains('\0') {
                    self.follow(&text);
                }
                if name_of(&input.path) == "setup.py" {
                    self.follow_setup_script(folder_of(&input.path), &text);
                }
            }
        }
        self.digests.insert(input, ContentDigest::of(bytes));
    }

    fn add_excerpt(&mut self, input: Input, excerpt: &str) {
        if !excerpt.is_empty() {
            self.follow(excerpt);
            self.digests.insert(input, ContentDigest::of(excerpt.as_bytes()));
        }
    }

    pub fn finish(self) -> ContentDigest {
        let FindEnvironment { declaration, basis, upload, files, variables, .. } = self.request;
        let inputs = if self.is_past_bounds || self.files.has_given_up() {
            let files = Vec::from_iter(files.iter().map(|(path, bytes)| (path, ContentDigest::of(bytes))));
            json!(["all", upload, files, variables])
        } else {
            let variables = Vec::from_iter(variables.iter().filter(|(name, _)| self.variables.contains(name.as_str())));
            json!(["chosen", self.targets, Vec::from_iter(&self.digests), variables])
        };
        ContentDigest::of(json!(["python environment", basis, declaration, inputs]).to_string().as_bytes())
    }
}

/// A name with spaces is found by its last word.
fn last_word(path: &str) -> &str {
    texts::words(name_of(path)).next_back().unwrap_or_default()
}

fn is_project_folder(files: &Files, folder: &str) -> bool {
    PROJECT_FILES.iter().any(|name| could_be_file(files, &join(folder, name)))
}

fn could_be_file(files: &Files, path: &str) -> bool {
    matches!(files.resolve(path), Target::File { .. } | Target::Outside { .. })
}

/// Equal digests mean equal bytes, however the tree was cut into pieces.
fn digest_of_pieces(pieces: &[Piece], range: &Range<u64>) -> ContentDigest {
    let mut hasher = Sha256::new_with_prefix("pieces");
    let mut start = 0;
    for piece in pieces {
        let end = start + piece.size();
        if start < range.end && range.start < end {
            hasher.update(match piece {
                Piece::Blob(blob) => blob.digest.0,
                Piece::Inline(bytes) => ContentDigest::of(bytes).0,
            });
            hasher.update(range.start.saturating_sub(start).to_be_bytes());
            hasher.update((range.end.min(end) - start).to_be_bytes());
        }
        start = end;
    }
    hasher.into()
}

fn check_declared(request: &FindEnvironment, files: &Files) -> Result<(), Refusal> {
    let (field, wanted) = match &request.declaration {
        Declaration::Project(folder) if !is_project_folder(files, folder) => {
            ("project", join(folder, PROJECT_FILES[0]))
        }
        Declaration::Requirements(path) if !could_be_file(files, path) => ("requirements", path.clone()),
        Declaration::Script(path) if !could_be_file(files, path) => ("script", path.clone()),
        _ => return Ok(()),
    };
    let fix = if matches!(files.resolve(&wanted), Target::Folder { .. }) {
        "which is a folder; name a file, or use python.project".into()
    } else if request.upload.is_none() {
        "but the job has no upload; send the folder with gpujob run --upload, or add the file to the step's files"
            .into()
    } else {
        let suggestion = similar_path(files, &wanted).map(|path| format!("did you mean {path:.200}? Otherwise "));
        format!(
            "which is neither in the upload nor in the step's files; {}check the folder of gpujob run --upload, and \
             that no .gitignore or .gpujobignore names the file",
            suggestion.unwrap_or_default()
        )
    };
    let detail = text::line(&format!("python.{field} needs {wanted:.200}, {fix}"));
    Err(Refusal { reason: Reason::EnvironmentFailed, detail })
}

/// A path that is spelt almost the same, or else the shortest with the same name.
fn similar_path<'a>(files: &'a Files, wanted: &str) -> Option<&'a str> {
    let others = || files.own_paths().filter(|path| *path != wanted);
    let of_similar_length = others().filter(|path| path.len().abs_diff(wanted.len()) <= 4);
    spelling::similar_name(wanted, &Vec::from_iter(of_similar_length.take(MAX_SUGGESTIONS_TRIED)))
        .or_else(|| others().filter(|path| name_of(path) == name_of(wanted)).min_by_key(|path| path.len()))
}
