//! The files that a user names, or `-` for standard input.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::manifest::MAX_FILE_BYTES;

pub struct Input {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl Input {
    /// Stops just past the limit on size, so that an endless stream is refused too.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let (name, mut bytes) = (path.display().to_string(), Vec::new());
        let source: std::io::Result<Box<dyn Read>> = match name.as_str() {
            "-" => Ok(Box::new(std::io::stdin())),
            _ => File::open(path).map(|file| Box::new(file) as _),
        };
        source
            .and_then(|source| source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        Ok(Self { name: if name == "-" { "(stdin)".into() } else { name }, bytes })
    }
}

/// As with kubectl, a folder stands for the manifests directly in it.
pub fn expand(paths: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = path.read_dir().with_context(|| format!("cannot read {}", path.display()))?;
        let is_manifest =
            |file: &PathBuf| file.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json");
        let mut found: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).filter(is_manifest).collect();
        anyhow::ensure!(!found.is_empty(), "{} holds no .yaml, .yml or .json file", path.display());
        found.sort();
        files.extend(found);
    }
    Ok(files)
}
