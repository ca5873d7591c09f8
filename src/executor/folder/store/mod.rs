//! Reads uploads, artifacts and environments from the store. No error has a ticket's path or URL, since either grants access.

mod download;
mod failure;
mod fetcher;
mod listing;
mod ticket;
mod trees;

#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use gpujob_contract::instructions::{Given, GivenTree, Source};

use self::download::{Download, Patience, Settings};
use self::failure::folder_failure;
pub use self::failure::{Subject, Unreadable, damaged};
use self::ticket::Ticket;
pub use self::trees::StoredTree;

pub struct Store<'a> {
    sandbox: &'a Path,
    settings: Arc<Settings>,
}

pub enum Opened {
    Archive(Box<dyn Read>),
    Tree(StoredTree),
}

impl<'a> Store<'a> {
    pub fn new(sandbox: &'a Path, authorities: Option<&str>) -> Self {
        Self { sandbox, settings: Settings::new(authorities, Patience::USUAL) }
    }

    /// Fails at once if the store cannot be reached or refuses.
    pub fn open(&self, given: &Given) -> io::Result<Opened> {
        match given {
            Given::Tree(tree) => Ok(Opened::Tree(self.open_tree(tree)?)),
            Given::Archive(Source::Path(path)) => {
                let file = File::open(self.sandbox.join(path)).map_err(folder_failure)?;
                Ok(Opened::Archive(Box::new(StoredFile(file))))
            }
            Given::Archive(Source::Url(url)) => {
                let mut download = Download::new(self.settings.clone())?;
                download.start(url)?;
                Ok(Opened::Archive(Box::new(download)))
            }
        }
    }

    pub fn open_tree(&self, tree: &GivenTree) -> io::Result<StoredTree> {
        StoredTree::open(Ticket::open(self.sandbox, &tree.ticket, &self.settings)?, tree.digest)
    }
}

struct StoredFile(File);

impl Read for StoredFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(folder_failure)
    }
}
