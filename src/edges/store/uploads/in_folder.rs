//! Uploads to a folder. Each part is written once, at its offset in one file, and that file is then renamed.
//!
//! After the upload's own bytes, the file has one mark byte for each part, which is set when that part has arrived.
//! Every change is made under the file's lock, and a marked part is never written again. So what was hashed is what is
//! stored.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::arriving::{Arriving, Assembly, PART_POLL_PERIOD};
use crate::store::folder::{self, Durability};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::upload::PART_BYTES;

const READ_BYTES: usize = 256 << 10;

pub struct PartFile {
    upload: Arriving,
    path: PathBuf,
    store: PathBuf,
}

impl PartFile {
    pub fn new(folder: &Path, upload: &Arriving) -> Self {
        let path = folder.join(upload.parts().as_ref());
        Self { upload: upload.clone(), path, store: folder.into() }
    }

    fn open(&self) -> io::Result<File> {
        File::options().read(true).write(true).create(true).truncate(false).open(&self.path)
    }

    /// Whether the open file is still the one at `path`, since another replica may have renamed or deleted it. The
    /// caller must have locked the file.
    fn is_current(&self, file: &File) -> io::Result<bool> {
        let inode = file.metadata()?.ino();
        Ok(fs::metadata(&self.path).is_ok_and(|named| named.ino() == inode))
    }

    fn has_part(&self, file: &File, number: u64) -> io::Result<bool> {
        let mut mark = [0];
        file.read_at(&mut mark, self.upload.size + number)?;
        Ok(mark != [0])
    }

    pub fn arrived(&self) -> io::Result<BTreeSet<u64>> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeSet::new()),
            file => file?,
        };
        let mut numbers = BTreeSet::new();
        for number in 0..self.upload.part_count() {
            if self.has_part(&file, number)? {
                numbers.insert(number);
            }
        }
        Ok(numbers)
    }

    pub fn put(&self, number: u64, part: &[u8]) -> io::Result<()> {
        let file = self.open()?;
        file.lock()?;
        if self.is_current(&file)? && !self.has_part(&file, number)? {
            file.write_all_at(part, number * PART_BYTES)?;
            file.write_all_at(&[1], self.upload.size + number)?;
        }
        Ok(())
    }

    pub fn assemble(&self, patience: Duration) -> io::Result<Assembly> {
        let file = self.open()?;
        let mut hasher = Sha256::new();
        for number in 0..self.upload.part_count() {
            if !self.await_part(&file, number, patience)? {
                return Ok(Assembly::PartMissing);
            }
            io::copy(
                &mut BufReader::with_capacity(READ_BYTES, (&file).take(self.upload.part_size(number))),
                &mut hasher,
            )?;
        }
        let digest = ContentDigest::from(hasher);
        if digest != self.upload.key.digest {
            return Ok(Assembly::Mismatch(digest));
        }
        file.lock()?;
        if !self.is_current(&file)? {
            return Ok(Assembly::PartMissing);
        }
        file.set_len(self.upload.size)?;
        file.sync_all()?;
        folder::move_in(&self.store, &self.path, self.upload.key.object().as_ref(), Durability::Synced)?;
        Ok(Assembly::Stored)
    }

    fn await_part(&self, file: &File, number: u64, patience: Duration) -> io::Result<bool> {
        let deadline = Instant::now() + patience;
        loop {
            // Lock even to read, because on NFS only a lock makes another machine's writes visible.
            file.lock_shared()?;
            let (has_part, is_current) = (self.has_part(file, number), self.is_current(file));
            file.unlock()?;
            if has_part? {
                return Ok(true);
            }
            // Give up on a deleted file at once, since its disk space is not freed while it is open.
            if !is_current? || Instant::now() >= deadline {
                return Ok(false);
            }
            std::thread::sleep(PART_POLL_PERIOD);
        }
    }

    pub fn delete(&self) -> io::Result<()> {
        let file = self.open()?;
        file.lock()?;
        if self.is_current(&file)? { fs::remove_file(&self.path) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::uploads::UploadKey;

    #[test]
    fn parts_come_in_any_order_and_none_can_be_replaced() {
        let dir = testbed::Workdir::default();
        dir.open_folder("parts");
        let data: Vec<u8> = (0..PART_BYTES + 3).map(|position| position as u8).collect();
        let (first, last) = data.split_at(PART_BYTES as usize);
        let key = UploadKey { namespace: "a".into(), digest: ContentDigest::of(&data) };
        let file = PartFile::new(&dir.path, &Arriving { key, size: data.len() as u64 });
        file.put(1, last).unwrap();
        assert_eq!(file.arrived().unwrap(), [1].into());
        assert!(file.assemble(Duration::ZERO).unwrap() == Assembly::PartMissing);
        file.put(0, first).unwrap();
        file.put(1, b"bad").unwrap();
        assert!(file.assemble(Duration::ZERO).unwrap() == Assembly::Stored);
        file.put(1, b"bad").unwrap();
        assert!(fs::read(dir.path.join(file.upload.key.object().as_ref())).unwrap() == data);
    }
}
