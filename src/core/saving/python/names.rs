//! What the name of a file or of a variable says about its part in a build.

use super::files::name_of;

/// A folder with one of these can be installed.
pub const PROJECT_FILES: [&str; 2] = ["pyproject.toml", "setup.py"];
/// uv looks for these in a folder and in those above it.
pub const SETTINGS_FILES: [&str; 3] = ["uv.toml", ".python-version", ".python-versions"];

const SOURCE_ARCHIVES: [&str; 7] = [".tar.gz", ".tgz", ".zip", ".tar", ".tar.bz2", ".tar.xz", ".tar.zst"];
const CODE_AND_PROSE: [&str; 6] = [".py", ".pyi", ".pyc", ".ipynb", ".md", ".rst"];
const PROSE_STEMS: [&str; 7] = ["README", "LICENSE", "LICENCE", "COPYING", "NOTICE", "AUTHORS", "CHANGELOG"];

const BUILD_VARIABLES: [&str; 24] = [
    "AR",
    "CC",
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "CPP",
    "CUDAARCHS",
    "CUDACXX",
    "CUDAHOSTCXX",
    "CUDA_HOME",
    "CUDA_PATH",
    "CXX",
    "C_INCLUDE_PATH",
    "FC",
    "FORCE_CMAKE",
    "LD",
    "LDSHARED",
    "LD_LIBRARY_PATH",
    "LIBRARY_PATH",
    "MPICC",
    "PATH",
    "PKG_CONFIG_PATH",
    "PYENV_VERSION",
    "ROCM_HOME",
    "ROCM_PATH",
];
const BUILD_PREFIXES: [&str; 7] = ["CMAKE_", "SKBUILD_", "SETUPTOOLS_", "MATURIN_", "DS_BUILD_", "BUILD_WITH", "NVCC_"];
const BUILD_SUFFIXES: [&str; 6] =
    ["FLAGS", "_ARCH_LIST", "_ROCM_ARCH", "FORCE_CUDA", "_FORCE_BUILD", "_SKIP_CUDA_BUILD"];
/// A variable with one of these in its name only changes how fast a build is, what it prints, or how a program runs.
const TUNING: [&str; 13] = [
    "_CACHE",
    "_COLOR",
    "_CONCURRENT_",
    "_LINK_MODE",
    "_PARALLEL_LEVEL",
    "_PROGRESS",
    "_QUIET",
    "_RETRIES",
    "_THREAD",
    "_TIMEOUT",
    "_VERBOSE",
    "_VERSION_CHECK",
    "XLA_FLAGS",
];

/// Whether the file describes a project, or says how to install one.
pub fn is_of_project(path: &str) -> bool {
    let name = name_of(path);
    PROJECT_FILES.contains(&name)
        || SETTINGS_FILES.contains(&name)
        || matches!(name, "uv.lock" | "poetry.lock" | "pdm.lock" | "setup.cfg")
}

/// Whether a search of the file's folder would take the file for a package. A source archive is named NAME-VERSION.
pub fn is_distribution(path: &str) -> bool {
    let name = name_of(path);
    let has_version = name.split('-').skip(1).any(|part| part.starts_with(|first: char| first.is_ascii_digit()));
    name.ends_with(".whl") || has_version && has_ending(name, &SOURCE_ARCHIVES)
}

pub fn is_code_or_prose(path: &str) -> bool {
    let name = name_of(path);
    let upper_case = name.to_ascii_uppercase();
    has_ending(name, &CODE_AND_PROSE) || PROSE_STEMS.iter().any(|stem| upper_case.starts_with(stem))
}

pub fn looks_like_requirements(path: &str) -> bool {
    has_ending(path, &[".txt", ".in"]) && (path.contains("requirements") || path.contains("constraints"))
}

fn has_ending(name: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| name.ends_with(ending))
}

pub fn steers_build(variable: &str) -> bool {
    let is_of_build = is_of_installer(variable)
        || BUILD_VARIABLES.contains(&variable)
        || BUILD_PREFIXES.iter().any(|prefix| variable.starts_with(prefix))
        || has_ending(variable, &BUILD_SUFFIXES);
    is_of_build && !TUNING.iter().any(|part| variable.contains(part))
}

/// The value of such a variable can name a file, as that of `UV_CONSTRAINT` does.
pub fn is_of_installer(variable: &str) -> bool {
    variable.starts_with("UV_") || variable.starts_with("PIP_")
}
