//! `gpujob executor`

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::Args;

#[derive(Args)]
pub struct Flags {
    /// The file to write, with mode 755. Tasks that run the file's previous content are not disturbed
    #[arg(long, value_name = "FILE")]
    write: PathBuf,
}

pub fn run(flags: Flags, executor: Option<&[u8]>) -> anyhow::Result<()> {
    let executor = executor.context("only a gpujob that is built for Linux carries the executor; run this there")?;
    let path = flags.write;
    // A rename would replace a device such as /dev/stdout, where the user means to write to it.
    if fs::metadata(&path).is_ok_and(|existing| !existing.is_file()) {
        bail!("{} is not a regular file; name the file to write, as in /usr/local/bin/gpujob-executor", path.display());
    }
    replace(&path, executor).with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a new file and renames it, since a running program cannot be overwritten, and no agent may start half of one.
fn replace(path: &Path, program: &[u8]) -> io::Result<()> {
    let unfinished = path.with_file_name(format!(".gpujob-executor.{:016x}", fastrand::u64(..)));
    let mut file = File::create_new(&unfinished)?;
    let result = write_program(&mut file, program);
    // Linux refuses to run a file that is open for writing, so the file is closed before it gets its name.
    drop(file);
    let result = result.and_then(|()| fs::rename(&unfinished, path));
    if result.is_err() {
        let _ = fs::remove_file(&unfinished);
    }
    result
}

fn write_program(file: &mut File, program: &[u8]) -> io::Result<()> {
    file.write_all(program)?;
    #[cfg(unix)]
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    file.sync_all()
}
