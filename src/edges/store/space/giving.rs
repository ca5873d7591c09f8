//! Gives a task the means to read one tree or archive.

use object_store::PutPayloadMut;
use object_store::path::Path;

use super::handle::Space;
use super::reading::{Found, Object};
use super::tar_archive::ARCHIVE_GIVEN_FOR;
use crate::store::error::{StoreError, blocking};
use crate::store::folder::Durability;
use crate::store::{keys, tickets};
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::instructions::{Given, GivenTree, Source};
use gpujob_core::model::time::Moment;
use gpujob_core::model::upload_address::TICKET_PREFIX;

/// The list of signed URLs is in memory while it is written, and a URL with a session token takes kilobytes.
static LISTS_AT_ONCE: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(4);

impl Space {
    /// Makes the ticket with which a task can read this tree or archive, and nothing else. Gives `None` if the object
    /// or any of its blobs is missing. The first call for a large tree can take minutes, and goes on if it is dropped.
    pub async fn give(&self, digest: ContentDigest, now: Moment) -> Result<Option<Given>, StoreError> {
        let ticket = self.ticket_key_of_tree(digest, now).await?;
        if !self.has_ticket(&ticket).await? {
            match self.find(digest).await? {
                Found::Whole { object: Object::Tree(_), .. } => {}
                Found::Whole { object: Object::Archive { .. }, place } => {
                    return self.give_file(&place.key, now).await.map(Some);
                }
                Found::Damaged | Found::Nothing => return Ok(None),
            }
            let make = self.clone().make_ticket(digest, ticket.clone(), now);
            if !self.store.tickets.make_once(ticket.as_ref(), make).await? {
                return Ok(None);
            }
        }
        Ok(Some(Given::Tree(GivenTree { digest, ticket: self.source(&ticket).await? })))
    }

    /// Like `give`, but always gives an archive, which is made from a tree if necessary. Mesos's fetcher needs that.
    pub async fn give_as_archive(&self, digest: ContentDigest, now: Moment) -> Result<Option<Given>, StoreError> {
        let archive = keys::archive_of_tree(&self.namespace, digest);
        let head = self.store.head(&archive).await?;
        if !head.is_some_and(|head| self.owns(&head) && now.since(head.written) < ARCHIVE_GIVEN_FOR) {
            let root = match self.find(digest).await? {
                Found::Whole { object: Object::Tree(root), .. } => root,
                Found::Whole { object: Object::Archive { .. }, place } => {
                    return self.give_file(&place.key, now).await.map(Some);
                }
                Found::Damaged | Found::Nothing => return Ok(None),
            };
            let space = self.clone();
            let make = async move {
                match space.put_tar_archive(digest, &root).await {
                    Err(StoreError::Missing(_)) => Ok(false),
                    made => made.map(|()| true),
                }
            };
            // The hour is part of the name, so that an old outcome that nobody has seen does not count.
            let work = self.ticket_key(archive.as_ref(), "", now);
            if !self.store.tickets.make_once(work.as_ref(), make).await? {
                return Ok(None);
            }
        }
        self.give_file(&archive, now).await.map(Some)
    }

    /// New credentials get new tickets, since a signed URL ends with the credentials that have signed it.
    async fn ticket_key_of_tree(&self, digest: ContentDigest, now: Moment) -> Result<Path, StoreError> {
        let extension = if self.store.folder().is_some() { "" } else { ".ticket" };
        let subject = format!("{} {}", keys::object(&self.namespace, digest), self.store.signer().await?);
        Ok(self.ticket_key(&subject, extension, now))
    }

    fn ticket_key(&self, subject: &str, extension: &str, now: Moment) -> Path {
        let secret = self.store.tickets.secret_name(&format!("{subject} {}", self.created.0), now);
        // In a bucket the signature is the secret, and not the name.
        let prefix = if self.store.folder().is_some() { TICKET_PREFIX } else { "" };
        Path::from_iter([tickets::FOLDER, &tickets::hour_of(now).to_string(), &format!("{prefix}{secret}{extension}")])
    }

    async fn has_ticket(&self, ticket: &Path) -> Result<bool, StoreError> {
        Ok(self.store.head(ticket).await?.is_some())
    }

    async fn source(&self, key: &Path) -> Result<Source, StoreError> {
        let address = self.store.address_for_agents(key).await?;
        Ok(if self.store.folder().is_some() { Source::Path(address) } else { Source::Url(address) })
    }

    async fn give_file(&self, key: &Path, now: Moment) -> Result<Given, StoreError> {
        let Some(folder) = self.store.folder() else { return Ok(Given::Archive(self.source(key).await?)) };
        let ticket = self.ticket_key(key.as_ref(), ".tar", now);
        if !self.has_ticket(&ticket).await? {
            self.store.objects().await?;
            let (folder, object, name) = (folder.to_owned(), folder.join(key.as_ref()), ticket.to_string());
            blocking(move || tickets::issue(&folder, &name, now, |link| tickets::link_or_copy(&object, link))).await?;
        }
        Ok(Given::Archive(self.source(&ticket).await?))
    }

    /// Returns whether the tree was whole.
    async fn make_ticket(self, digest: ContentDigest, ticket: Path, now: Moment) -> Result<bool, StoreError> {
        let reach = self.reach([digest].into()).await?;
        if reach.lacks_tree || !self.missing_blobs(&reach).await?.is_empty() {
            return Ok(false);
        }
        let digests = reach.digests();
        let namespace = self.namespace.clone();
        let key_of = move |digest: ContentDigest| match reach.places.get(&digest) {
            Some(place) => place.key.clone(),
            None => keys::object(&namespace, digest),
        };
        let Some(folder) = self.store.folder().map(std::path::Path::to_owned) else {
            let _permit = LISTS_AT_ONCE.acquire().await;
            let mut lines = PutPayloadMut::new();
            for digest in digests {
                let url = self.store.address_for_agents(&key_of(digest)).await?;
                lines.extend_from_slice(format!("{} {url}\n", digest.hex()).as_bytes());
                // Signing never waits, so a large tree would keep all other work off this thread.
                tokio::task::coop::consume_budget().await;
            }
            self.store.put(&ticket, lines.freeze(), Durability::Unsynced).await?;
            return Ok(true);
        };
        // Opening the store makes the folder of tickets, with its mode.
        self.store.objects().await?;
        let issue = move || {
            tickets::issue(&folder, ticket.as_ref(), now, |links| {
                tickets::make_folder(links)?;
                let link =
                    |digest| tickets::link_or_copy(&folder.join(key_of(digest).as_ref()), &links.join(digest.hex()));
                digests.into_iter().try_for_each(link)
            })
        };
        blocking(issue).await?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use object_store::aws::AmazonS3Builder;

    use super::*;
    use crate::store::Store;

    #[tokio::test]
    async fn a_ticket_is_not_shared_beyond_its_credentials() {
        let tickets = tickets::Tickets::new().unwrap();
        let ticket_key = async |key_id: &str| {
            let bucket = AmazonS3Builder::new().with_bucket_name("bucket").with_endpoint("https://127.0.0.1");
            let bucket = bucket.with_access_key_id(key_id).with_secret_access_key("secret");
            let mut store = Store::of_bucket(bucket.build().unwrap());
            store.tickets = tickets.clone();
            let space = Space { store, namespace: "team".into(), created: Moment(0), quota: None };
            space.ticket_key_of_tree(ContentDigest([0; 32]), Moment(0)).await.unwrap()
        };
        assert_eq!(ticket_key("first").await, ticket_key("first").await);
        assert_ne!(ticket_key("first").await, ticket_key("renewed").await);
    }
}
