use std::collections::BTreeMap;

use super::key::{KeyFinder, MAX_PATHS, MAX_TEXT_BYTES, Upload};
use super::stored::{self, Built};
use super::texts;
use crate::model::digest::ContentDigest;
use crate::model::python::{Declaration, Environments};
use crate::model::results::RecordPlace;
use crate::model::store_requests::FindEnvironment;
use gpujob_contract::python::{MAX_PLATFORMS, Platform};
use gpujob_contract::tree::{Entry, Kind, Root, Shape, compare_paths};

/// A step's inputs. A path that starts with `$` is a variable, and one with `+` is among `files`. A content that starts
/// with `->` is a link.
#[derive(Clone)]
struct Case {
    declaration: Declaration,
    inputs: BTreeMap<String, Vec<u8>>,
}

struct Outcome {
    key: ContentDigest,
    bytes_read: u64,
}

impl Case {
    fn new(declaration: Declaration, inputs: &[(&str, &str)]) -> Self {
        Self { declaration, inputs: inputs.iter().map(|(path, text)| ((*path).into(), (*text).into())).collect() }
    }

    fn with(&self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        let mut case = self.clone();
        case.inputs.insert(path.into(), content.into());
        case
    }

    fn run(&self, is_listed: bool) -> Result<Outcome, String> {
        let (mut files, mut variables, mut kinds) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        for (path, content) in &self.inputs {
            if let Some(name) = path.strip_prefix('$') {
                variables.insert(name.into(), String::from_utf8_lossy(content).into());
            } else if let Some(path) = path.strip_prefix('+') {
                files.insert(path.into(), content.clone());
            } else {
                kinds.extend(path.match_indices('/').map(|(slash, _)| (&path[..slash], Kind::Folder)));
                let file = Kind::File { size: content.len() as u64, is_executable: false };
                kinds.insert(path, content.strip_prefix(b"->").map_or(file, |to| Kind::Link { target: to.into() }));
            }
        }
        let mut entries = Vec::from_iter(kinds.into_iter().map(|(path, kind)| Entry { path: path.into(), kind }));
        entries.sort_by(|one, other| compare_paths(&one.path, &other.path));
        let mut contents = Vec::new();
        for entry in entries.iter().filter(|entry| entry.size() > 0) {
            contents.extend_from_slice(&self.inputs[str::from_utf8(&entry.path).unwrap()]);
        }
        let root = Root::build(Shape::Folder, &entries, &contents[..], |_, _| Ok(())).unwrap();
        let request = FindEnvironment {
            place: RecordPlace { run: 1, step: "a.python".into(), index: None, launch: 0 },
            declaration: self.declaration.clone(),
            basis: ContentDigest::of(b""),
            upload: if entries.is_empty() { None } else { Some(ContentDigest::of(&root.encode())) },
            files,
            variables,
        };
        let upload = if is_listed { Upload::Listed { entries, contents: &root.contents } } else { Upload::Unlisted };
        let mut finder = KeyFinder::new(&request, upload).map_err(|refusal| refusal.detail)?;
        let mut bytes_read = 0;
        while let Some(range) = finder.next_read() {
            bytes_read += range.end - range.start;
            finder.take(&contents[range.start as usize..range.end as usize]);
        }
        Ok(Outcome { key: finder.finish(), bytes_read })
    }

    fn key(&self) -> ContentDigest {
        self.run(true).unwrap().key
    }

    /// Both lists have paths with spaces between them. Each path is added, or else gets another line.
    #[track_caller]
    fn check(&self, counted: &str, ignored: &str) {
        for (paths, counts) in [(counted, true), (ignored, false)] {
            for path in paths.split_whitespace() {
                let edited = [self.inputs.get(path).map_or(&[][..], Vec::as_slice), b"\nx"].concat();
                assert_eq!(self.with(path, edited).key() != self.key(), counts, "{path}");
            }
        }
    }
}

fn project(inputs: &[(&str, &str)]) -> Case {
    Case::new(Declaration::Project(".".into()), inputs)
}

fn requirements(text: &str) -> Case {
    Case::new(Declaration::Requirements("r.txt".into()), &[("r.txt", text)])
}

fn packages(package: &str) -> Case {
    Case::new(Declaration::Packages(vec![package.into()]), &[])
}

fn script(text: &str) -> Case {
    Case::new(Declaration::Script("bin/s.py".into()), &[("bin/s.py", text)])
}

#[test]
fn a_project_counts_with_its_packaging_files_and_without_its_code() {
    let pyproject = r#"
        [project]
        readme = "README.md"
        license = {file = "LICENSE.txt"}
        # see notes.txt
        [tool.setuptools.package-data]
        a = ["table.csv"]
        [tool.setuptools.dynamic]
        dependencies = {file = ["deps/base.in"]}
        [tool.ruff.lint]
        exclude = ["config.yaml", "main.py"]"#;
    project(&[("pyproject.toml", pyproject), ("env/pyvenv.cfg", ""), ("deps/base.in", "-c pins")]).check(
        "pyproject.toml +pyproject.toml uv.lock poetry.lock uv.toml .python-version setup.cfg lib/setup.py lib/pyproject.toml \
         deps/base.in deps/pins w/a-1-py3-none-any.whl w/a-1.0.tar.gz env/src/a/setup.py",
        "main.py +main.py a/__init__.py README.md LICENSE.txt notes.txt a/table.csv config.yaml data.zip \
         requirements.txt env/lib/a/setup.py node_modules/a/setup.py x/site-packages/a-1.whl",
    );
}

#[test]
fn a_setup_script_counts_with_what_it_could_read() {
    let setup = r#"setup(package_data={"a": ["t.csv"]}, version=read("VERSION"), x=env["WITH_X"], y=f"{n}.txt")"#;
    project(&[("setup.py", setup)]).check("VERSION requirements/gpu.txt $WITH_X", "a/t.csv vocabulary.txt $WITH_Y");
    let setup = "import os, needs\nfrom a.meta import pins\nexec(open('a/version.py').read())";
    project(&[("setup.py", setup)]).check("needs.py src/a/meta.py a/meta/pins.py a/version.py", "a/train.py main.py");
}

#[test]
fn requirements_count_with_all_that_they_include() {
    for (text, path) in [
        ("-r base.txt", "base.txt"),
        ("-rbase.txt\r\n", "base.txt"),
        ("--constraint=sub\\base.txt", "sub/base.txt"),
        ("-r \\\n  README.deps", "README.deps"),
        ("-r \"my base.txt\"", "my base.txt"),
        ("-r r-${KIND}.txt", "r-gpu.txt"),
        ("./vendor/a.zip", "vendor/a.zip"),
    ] {
        let little = [0xff, 0xfe].into_iter().chain(text.encode_utf16().flat_map(u16::to_le_bytes));
        let big = [0xfe, 0xff].into_iter().chain(text.encode_utf16().flat_map(u16::to_be_bytes));
        for bytes in [text.into(), format!("\u{feff}{text}").into(), Vec::from_iter(little), Vec::from_iter(big)] {
            let case = requirements("").with("r.txt", bytes).with("$KIND", "gpu").with(path, "-r r.txt\n-c last.txt");
            assert_ne!(case.key(), case.with(path, "numpy").key(), "{text}");
            case.check("r.txt last.txt setup.py", "other.txt main.py");
        }
    }
}

#[test]
fn of_a_script_only_the_block_counts() {
    let text = "#!/bin/python\n# /// script\n# dependencies = ['a']\n#\n# ///\n# Trains.\nprint(1)\n";
    let case = script(text).with("pyproject.toml", "[project]");
    case.check("bin/s.py.lock uv.toml bin/.python-version", "bin/s.py pyproject.toml uv.lock a-1.whl other/uv.toml");
    for same in
        [text.replace('\n', "\r\n"), text.replace("Trains", "Tests"), text.replace("#!/bin/python\n", "\u{feff}")]
    {
        assert_eq!(case.with("bin/s.py", same).key(), case.key());
    }
    for other in [text.replace("'a'", "'b'"), text.replace("# ///\n", ""), "print(1)".into()] {
        assert_ne!(case.with("bin/s.py", other).key(), case.key());
    }
    assert_ne!(case.with("pyproject.toml", "[[tool.uv.index]]\nurl = 'x'").key(), case.key());
    script(&text.replace("#\n", "# tool.uv.sources.a = {path = '../a'}\n")).check("a/pyproject.toml", "a/a.py");
}

#[test]
fn a_list_of_packages_counts_with_the_local_ones_that_it_names() {
    packages("numpy==2.*").check("uv.toml .python-version", "pyproject.toml a/setup.py a/uv.toml a-1.whl main.py");
    assert_eq!(packages("numpy").key(), packages("numpy").with("main.py", "").key());
    assert_ne!(packages("numpy").key(), packages("torch").key());
    for local in [".", ".[dev]", "./libs/a", "libs/a", "a @ file://${PROJECT_ROOT}/libs/a"] {
        packages(local).with("libs/a/setup.py", "").check("pyproject.toml libs/a/setup.py", "libs/a/a.py");
    }
    packages("w/a-1%2Bcpu.whl").check("w/a-1+cpu.whl", "w/b-1.whl");
    packages("a").with("$UV_FIND_LINKS", "w").check("w/a-1.whl w/a-1.zip", "w/data.zip");
    packages("a").with("uv.toml", "find-links = ['w']").check("w/a-1.whl", "setup.py");
    packages("a").with("$UV_CONSTRAINT", "pins.txt").check("pins.txt", "other.txt");
}

#[test]
fn only_variables_that_steer_a_build_count() {
    requirements("-i https://${HOST}/simple").check(
        "$HOST $UV_INDEX $PIP_INDEX_URL $PATH $CC $CXXFLAGS $CMAKE_ARGS $CUDA_HOME $TORCH_CUDA_ARCH_LIST",
        "$RATE $UV_HTTP_TIMEOUT $UV_CACHE_DIR $CMAKE_BUILD_PARALLEL_LEVEL $MAX_JOBS $XLA_FLAGS $CUDA_VISIBLE_DEVICES",
    );
}

#[test]
fn links_are_followed_within_the_upload() {
    let case = requirements("->now/../now/list").with("now", "->v1").with("v1/list", "a").with("v2/list", "a");
    case.check("v1/list", "v2/list");
    assert_ne!(case.key(), case.with("now", "->v2").key());
    let case = requirements("-r now/list").with("now", "->v1").with("v1/list", "a").with("v2/list", "b");
    assert_ne!(case.key(), case.with("now", "->v2").key());
    assert_ne!(requirements("->/shared/a.txt").key(), requirements("->/shared/b.txt").key());
    assert!(requirements("->r.txt").run(true).is_err());
}

#[test]
fn a_large_file_counts_by_its_blobs_and_is_not_read() {
    let case = requirements("model.bin").with("a-1.whl", vec![1; 2 << 20]).with("model.bin", vec![2; 2 << 20]);
    assert_eq!(case.run(true).unwrap().bytes_read, 9);
    case.check("a-1.whl model.bin", "a-0.py b.py");
}

#[test]
fn past_a_bound_everything_counts() {
    let mut many = requirements("");
    many.inputs.extend((0..MAX_PATHS).map(|number| (format!("{number}.whl"), Vec::new())));
    let huge = requirements("").with("uv.lock", vec![b' '; MAX_TEXT_BYTES as usize + 1]);
    let swelling = requirements(&"${A}".repeat(10_000)).with("$A", "a".repeat(1000));
    let mut tangled = requirements("").with("loop", format!("->{0}/../{0}/../loop", "d".repeat(1000)));
    tangled.inputs.insert(format!("{}/a", "d".repeat(1000)), Vec::new());
    tangled.inputs.extend((0..200).map(|number| (number.to_string(), "->loop".into())));
    for case in [many, huge, swelling, tangled] {
        assert!(case.run(true).unwrap().bytes_read < 100_000);
        case.check("main.py", "");
    }
    let archive = |case: Case| case.run(false).unwrap().key;
    for path in ["main.py", "+a.txt", "$RATE"] {
        assert_ne!(archive(requirements("")), archive(requirements("").with(path, "x")), "{path}");
    }
}

#[test]
fn a_declared_file_that_is_missing_is_refused_with_the_fix() {
    let of = |path: &str, inputs| Case::new(Declaration::Requirements(path.into()), inputs);
    for (case, expected) in [
        (project(&[]), "python.project needs pyproject.toml, but the job has no upload; send the folder with"),
        (project(&[("app/sub/pyproject.toml", "")]), "did you mean app/sub/pyproject.toml?"),
        (of("requirement.txt", &[("requirements.txt", "")]), "did you mean requirements.txt?"),
        (of("r.txt", &[("main.py", "")]), "files; check the folder of gpujob run --upload, and that no .gitignore"),
        (of("deps", &[("deps/a.txt", "")]), "python.requirements needs deps, which is a folder"),
        (Case::new(Declaration::Script("s.py".into()), &[]), "python.script needs s.py"),
    ] {
        let detail = case.run(true).err().unwrap();
        assert!(detail.contains(expected), "{detail}");
    }
    assert!(of("a/r.txt", &[("+a/r.txt", "")]).run(true).is_ok());
}

#[test]
fn a_pyproject_with_only_the_settings_of_tools_declares_no_project() {
    for (text, expected) in [
        ("[project]", true),
        ("[tool.ruff]\r\n[ project ] # ours\r\n", true),
        ("project.name = 'a'", true),
        ("[tool.uv.workspace]", true),
        ("[tool.poetry.dependencies]", true),
        ("[tool.ruff]\nproject = 1\n# [project]", false),
        ("[build-system]\n[projects]", false),
    ] {
        assert_eq!(texts::declares_project(text), expected, "{text}");
    }
}

fn platform(number: usize) -> Platform {
    format!("cpython-3.{number}-x86_64-musl").try_into().unwrap()
}

fn environments(versions: &str, platforms: impl Iterator<Item = usize>) -> Environments {
    let versions = ContentDigest::of(versions.as_bytes());
    Environments { versions, by_platform: platforms.map(|number| (platform(number), versions)).collect() }
}

#[test]
fn environments_are_merged_only_with_the_same_versions_and_up_to_the_limit() {
    let new = ContentDigest::of(b"new");
    let built = || Built { platform: platform(0), environment: new, versions: new };
    let own = stored::with_known(built(), Some(&environments("old", 0..2))).unwrap();
    assert_eq!((own.versions, own.by_platform[&platform(0)]), (ContentDigest::of(b"old"), new));
    assert_eq!(stored::with_cached(own.clone(), Some(environments("other", 0..4))), own);

    let all = stored::with_cached(own, Some(environments("old", (0..1).chain(10..20))));
    assert_eq!((all.by_platform.len(), all.by_platform[&platform(0)]), (MAX_PLATFORMS, new));
    assert!(all.by_platform.contains_key(&platform(1)));
    assert_eq!(stored::environments_in(&stored::record_of(&all)), Some(all));
    assert!(stored::with_known(built(), Some(&environments("old", 1..=MAX_PLATFORMS))).is_err());
}
