//! Gives a finished copy its real name. An existing file of that name is replaced only by force, or if an earlier `cp`
//! wrote the file and nobody has changed it.

use std::fmt::Debug;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::record::{Fingerprint, Record};
use super::rename;

pub struct Placer {
    pub record: Record,
    pub force: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placed {
    Written,
    /// The same bytes were there already. The file is not recorded as a copy, since a person may have written it.
    Same,
    /// Something else is there, and stays.
    Refused,
}

impl Placer {
    /// Moves `new` to `place`, or else deletes `new`. `new` is a file, a link or an empty folder, in a folder that
    /// nobody else writes to.
    pub fn place(&mut self, new: &Path, place: &Path) -> io::Result<Placed> {
        let fingerprint = Fingerprint::of(new)?;
        let placed = match rename::to_free_name(new, place) {
            Ok(()) => Placed::Written,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let placed = self.place_over(new, fingerprint.as_ref(), place)?;
                if new.symlink_metadata()?.is_dir() {
                    fs::remove_dir_all(new)?
                } else {
                    fs::remove_file(new)?
                }
                placed
            }
            Err(error) => return Err(error),
        };
        if let (Placed::Written, Some(fingerprint)) = (placed, fingerprint) {
            self.record.add(place, fingerprint);
        }
        Ok(placed)
    }

    /// The quick way for a whole download whose fingerprint is known. Returns false, and leaves `new`, if `place` is taken.
    pub fn place_if_free(&mut self, new: &Path, place: &Path, fingerprint: Fingerprint) -> io::Result<bool> {
        match rename::to_free_name(new, place) {
            Ok(()) => self.record.add(place, fingerprint),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Leaves the file that is kept at `place`, and the other at `new` for the caller to delete.
    fn place_over(&mut self, new: &Path, fingerprint: Option<&Fingerprint>, place: &Path) -> io::Result<Placed> {
        if self.is_earlier_copy(place, place) {
            self.replace_earlier_copy(new, place)
        } else if has_same_bytes(place, new, fingerprint) {
            Ok(Placed::Same)
        } else if self.force {
            rename::exchange(new, place).map(|()| Placed::Written)
        } else {
            Ok(Placed::Refused)
        }
    }

    /// Checks the old file again after the swap, because an editor may have saved it since the first check.
    fn replace_earlier_copy(&mut self, new: &Path, place: &Path) -> io::Result<Placed> {
        rename::exchange(new, place)?;
        if self.force || self.is_earlier_copy(new, place) {
            return Ok(Placed::Written);
        }
        rename::exchange(new, place).map(|()| Placed::Refused)
    }

    /// Whether everything at `path` is what `cp` last wrote at `recorded_path`. An unreadable file counts as changed.
    fn is_earlier_copy(&mut self, path: &Path, recorded_path: &Path) -> bool {
        if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            let Ok(mut entries) = fs::read_dir(path) else { return false };
            return entries.all(|entry| {
                entry.is_ok_and(|entry| self.is_earlier_copy(&entry.path(), &recorded_path.join(entry.file_name())))
            });
        }
        let Some(written) = self.record.last_written(recorded_path) else { return false };
        Fingerprint::of(path).is_ok_and(|found| found.as_ref() == Some(written))
    }
}

fn has_same_bytes(place: &Path, new: &Path, fingerprint: Option<&Fingerprint>) -> bool {
    let size = |path: &Path| path.symlink_metadata().ok().map(|metadata| metadata.len());
    fingerprint.is_some()
        && size(place) == size(new)
        && Fingerprint::of(place).is_ok_and(|found| found.as_ref() == fingerprint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_saved_between_the_check_and_the_rename_gets_its_name_back() {
        let dir = testbed::Workdir::default();
        let placer = || Placer { record: Record::new(Some(dir.path.join("state"))), force: false };
        let (new, place) = (dir.path.join("new"), dir.path.join("train.py"));
        dir.write("new", "first copy");
        let mut first = placer();
        assert_eq!(first.place(&new, &place).unwrap(), Placed::Written);
        first.record.save().unwrap();

        let mut second = placer();
        dir.write("new", "second copy");
        assert!(second.is_earlier_copy(&place, &place));
        dir.write("train.py", "an edit");
        assert_eq!(second.replace_earlier_copy(&new, &place).unwrap(), Placed::Refused);
        assert_eq!(fs::read_to_string(place).unwrap(), "an edit");
    }
}
