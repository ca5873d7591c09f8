//! Renames that overwrite nothing, so that a file which is saved during a copy survives it.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

/// A file system without the flags of `renameat2`, such as NFS, answers with one of these.
const UNSUPPORTED: [Errno; 3] = [Errno::INVAL, Errno::NOSYS, Errno::NOTSUP];

/// Fails with `AlreadyExists` if the name `to` is taken.
pub fn to_free_name(from: &Path, to: &Path) -> io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        Err(error) if UNSUPPORTED.contains(&error) => to_free_name_without_flags(from, to),
        renamed => Ok(renamed?),
    }
}

/// Swaps the two names. `own` must be in a folder that nobody else writes to.
pub fn exchange(own: &Path, other: &Path) -> io::Result<()> {
    match renameat_with(CWD, own, CWD, other, RenameFlags::EXCHANGE) {
        Err(error) if UNSUPPORTED.contains(&error) => exchange_without_flags(own, other),
        renamed => Ok(renamed?),
    }
}

fn to_free_name_without_flags(from: &Path, to: &Path) -> io::Result<()> {
    if fs::hard_link(from, to).is_ok() {
        return fs::remove_file(from);
    }
    // The fallback is a check and a rename, since a folder cannot be hard-linked, nor can a file on some file systems.
    if to.symlink_metadata().is_ok() { Err(ErrorKind::AlreadyExists.into()) } else { fs::rename(from, to) }
}

fn exchange_without_flags(own: &Path, other: &Path) -> io::Result<()> {
    let aside = own.with_extension("aside");
    fs::rename(other, &aside)?;
    if let Err(error) = to_free_name_without_flags(own, other) {
        to_free_name_without_flags(&aside, other).ok();
        return Err(error);
    }
    fs::rename(aside, own)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Rename = fn(&Path, &Path) -> io::Result<()>;

    #[test]
    fn nothing_is_overwritten_with_or_without_the_kernels_flags() {
        let ways: [(Rename, Rename); 2] =
            [(to_free_name, exchange), (to_free_name_without_flags, exchange_without_flags)];
        for (to_free_name, exchange) in ways {
            let dir = testbed::Workdir::default();
            let [a, b, c, folder] = ["a", "b", "c", "folder"].map(|name| dir.path.join(name));
            for name in ["a", "b", "folder/inner"] {
                dir.write(name, name);
            }
            assert_eq!(to_free_name(&a, &b).unwrap_err().kind(), ErrorKind::AlreadyExists);
            exchange(&a, &b).unwrap();
            to_free_name(&a, &c).unwrap();
            exchange(&c, &folder).unwrap();
            let contents = [b, folder, c.join("inner")].map(|path| fs::read_to_string(path).unwrap());
            assert_eq!(contents, ["a", "b", "folder/inner"]);
            assert!(!a.exists());
        }
    }
}
