//! The sizes and the files that a user names. `-` is standard input.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use gpujob_import::manifest::MAX_FILE_BYTES;

pub struct Input {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl Input {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        if name == "-" {
            let bytes = read_limited(std::io::stdin()).context("cannot read -")?;
            return Ok(Self { name: "(stdin)".into(), bytes });
        }
        let bytes = File::open(path).and_then(read_limited).with_context(|| format!("cannot read {name}"))?;
        Ok(Self { name, bytes })
    }
}

/// Stops one byte past the size limit, so that the parser refuses an endless stream as it does a large file.
fn read_limited(source: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Replaces each folder with the manifests directly in it, as kubectl does.
pub fn expand_folders(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            files.extend(manifests_in(path)?);
        } else {
            files.push(path.clone());
        }
    }
    Ok(files)
}

fn manifests_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?;
    let mut files: Vec<PathBuf> =
        entries.flatten().map(|entry| entry.path()).filter(|file| is_manifest(file)).collect();
    anyhow::ensure!(!files.is_empty(), "{} holds no .yaml, .yml or .json file", folder.display());
    files.sort();
    Ok(files)
}

fn is_manifest(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "yaml" || extension == "yml" || extension == "json")
}
