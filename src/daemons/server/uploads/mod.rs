//! Receives uploads. `gpujob run` sends a tree, and other clients may send one tar archive in parts.

mod archive_tree;
mod archives;
mod bounds;
mod trees;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use kube::Client;
use moka::sync::Cache;

use self::archives::Archives;
use self::bounds::Bounds;
use self::trees::Trees;
use gpujob_client::access::protocol::{PutQuery, TreeContent, UploadRequest, UploadState};
use gpujob_client::access::{AccessResult, ErrorKind};
use gpujob_edges::clock;
use gpujob_edges::spaces::space_of;
use gpujob_edges::store::uploads::{Arriving, UploadKey};
use gpujob_edges::store::{Object, Space, Store};

/// A namespace's age and quota are cached, since a fast client sends a hundred requests a second.
const SPACE_LIFETIME: Duration = Duration::from_secs(5);
const SPACES_KEPT: u64 = 1000;

pub struct Uploads {
    client: Client,
    store: Store,
    spaces: Cache<String, Space>,
    bounds: Arc<Bounds>,
    archives: Archives,
    trees: Trees,
}

impl Uploads {
    pub fn new(client: Client, store: Store, max_bytes: u64) -> Self {
        let bounds = Arc::new(Bounds::new(max_bytes));
        Self {
            client,
            spaces: Cache::builder().time_to_live(SPACE_LIFETIME).max_capacity(SPACES_KEPT).build(),
            archives: Archives::new(store.clone(), bounds.clone()),
            trees: Trees::new(bounds.clone()),
            store,
            bounds,
        }
    }

    pub async fn get(&self, key: UploadKey) -> AccessResult<UploadState> {
        let space = self.current_space(&key.namespace).await?;
        let is_stored = match space.object(key.digest).await? {
            Some(Object::Archive { .. }) => true,
            Some(Object::Tree(_)) => self.trees.is_stored(space, key.digest).await?,
            None => false,
        };
        if is_stored {
            return Ok(UploadState { stored: true, ..self.bounds.state() });
        }
        Err(ErrorKind::NotFound.error(format!("namespace {} has no upload {}", key.namespace, key.digest)))
    }

    pub async fn create(&self, namespace: &str, request: UploadRequest) -> AccessResult<UploadState> {
        self.bounds.check_size(request.size)?;
        // A request without a digest only asks for the size limit, and `gpujob run` may not have made the namespace yet.
        let Some(digest) = request.digest else { return Ok(self.bounds.state()) };
        let space = self.current_space(namespace).await?;
        if request.find_equal_tree {
            return self.trees.equal_tree(space, digest).await;
        }
        match request.tree_check {
            Some(check) => self.trees.check(space, digest, check).await,
            None => self.archives.create(&space, digest, request.size).await,
        }
    }

    pub async fn put(&self, key: UploadKey, query: PutQuery, body: Body) -> AccessResult<()> {
        let space = match self.spaces.get(&key.namespace) {
            Some(space) => space,
            None => self.current_space(&key.namespace).await?,
        };
        match query {
            PutQuery { tree: None, part: Some(number), size: Some(size) } => {
                self.archives.put_part(&space, &Arriving { key, size }, number, body).await
            }
            PutQuery { tree: Some(content), part: None, size: None } => match content {
                TreeContent::Root => self.trees.put_root(&space, key.digest, body).await,
                TreeContent::Blobs => {
                    space.renew_hold(key.digest, clock::wall()).await?;
                    self.trees.put_blobs(&space, body).await
                }
            },
            _ => Err(ErrorKind::Invalid.error("the query needs either part and size, or else tree")),
        }
    }

    async fn current_space(&self, namespace: &str) -> AccessResult<Space> {
        let space = space_of(&self.client, &self.store, namespace).await?;
        let space = space.ok_or_else(|| ErrorKind::NotFound.error(format!("there is no namespace {namespace}")))?;
        self.spaces.insert(namespace.into(), space.clone());
        Ok(space)
    }
}
