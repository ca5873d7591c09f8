//! Reads an upload, which is a tree or a tar archive.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use tar::EntryType;

use super::found::{Item, Origin};
use super::ranges::RangeDownload;
use super::stored::{TreeListing, read_listings};
use super::view::View;
use crate::access::protocol::StoredTree;
use crate::access::{AccessResult, ErrorKind};
use crate::connect::Gateway;
use crate::events::{Event, Outage};
use gpujob_core::inspect::files::{Entry, Kind, normalise};

/// All entries get the time `modified`, since an upload keeps none.
pub async fn view_of_upload(gateway: &Gateway, job: &str, upload: StoredTree, modified: i64) -> AccessResult<View> {
    let mut view = View::new(modified);
    match read_listings(gateway, job, vec![upload.clone()]).await?.remove(&upload.digest) {
        Some(TreeListing::Tree { shape, entries }) => view.add_tree("", shape, &entries, upload),
        Some(TreeListing::Archive { size }) => {
            let archive = download_archive(gateway, job, upload, size).await?;
            add_archive(&mut view, archive, modified)
                .map_err(|error| ErrorKind::Failed.error(format!("the upload's archive cannot be read: {error}")))?;
        }
        None => {}
    }
    Ok(view)
}

/// An archive has no listing, so all of it is downloaded, to a temporary file without a name.
async fn download_archive(gateway: &Gateway, job: &str, upload: StoredTree, size: u64) -> AccessResult<File> {
    let folder = std::env::temp_dir();
    let cannot_write = |error: io::Error| {
        ErrorKind::Failed
            .error(format!("cannot keep the upload's archive in {}: {error}; set TMPDIR", folder.display()))
    };
    let path = folder.join(format!("gpujob-upload-{:016x}", fastrand::u64(..)));
    let mut file =
        File::options().read(true).write(true).create_new(true).mode(0o600).open(&path).map_err(cannot_write)?;
    fs::remove_file(&path).map_err(cannot_write)?;
    let events = &gateway.kubernetes.events;
    let _transfer = events.begin_transfer("reading the upload", size);
    let mut download = RangeDownload::new(job);
    download.add(&Arc::new(upload), 0..size);
    let outage = Outage::default();
    while let Some(bytes) = download.next_bytes(gateway, &outage).await? {
        file.write_all(&bytes).map_err(cannot_write)?;
        events.send(Event::BytesMoved(bytes.len() as u64));
    }
    Ok(file)
}

/// Fails for a path that leaves the archive's folder, as unpacking it for a task does.
fn add_archive(view: &mut View, mut file: File, modified: i64) -> io::Result<()> {
    file.rewind()?;
    let archive = Arc::new(file);
    let text = |bytes: &[u8]| String::from_utf8(bytes.into()).map_err(|_| io::Error::other("a name is not UTF-8"));
    for member in tar::Archive::new(&*archive).entries_with_seek()? {
        let member = member?;
        let path = normalise(&text(&member.path_bytes())?).map_err(io::Error::other)?;
        let target = member.link_name_bytes().map(|target| text(&target)).transpose()?;
        let mut entry = Entry::new(path, member.header().mode()? & 0o777, 0, modified);
        let mut origin = Origin::Archive { archive: archive.clone(), offset: member.raw_file_position() };
        match member.header().entry_type() {
            _ if entry.path.is_empty() => continue,
            EntryType::XGlobalHeader => continue,
            EntryType::Directory => entry.kind = Kind::Folder,
            EntryType::Regular | EntryType::Continuous => (entry.kind, entry.size) = (Kind::File, member.size()),
            EntryType::Symlink => (entry.kind, entry.target) = (Kind::Link, target),
            EntryType::Link => {
                if let Some(original) = target.and_then(|target| view.item(&normalise(&target).ok()?)) {
                    entry = Entry { path: entry.path, ..original.entry.clone() };
                    origin = original.origin.clone();
                }
            }
            _ => {}
        }
        view.add(Item { entry, origin });
    }
    Ok(())
}
