//! Opens a folder or a bucket.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::signer::Signer;
use object_store::{Certificate, ClientOptions, ObjectMeta, ObjectStore, RetryConfig};
use reqwest::{Method, Url};
use tokio::sync::Semaphore;

use super::error::StoreError;
use super::folder::{Durability, PRIVATE_MODE};
use super::meter::Meters;
use super::tickets::{self, Tickets};
use gpujob_core::model::time::Moment;

/// With these modes a task's user can open a ticket whose name it knows, and can list or read nothing else.
const FOLDER_MODES: [(&str, u32); 11] = [
    ("collection", PRIVATE_MODE),
    ("objects", PRIVATE_MODE),
    ("archives", PRIVATE_MODE),
    ("held", PRIVATE_MODE),
    ("records", PRIVATE_MODE),
    ("cache", PRIVATE_MODE),
    ("uploads", PRIVATE_MODE),
    ("parts", PRIVATE_MODE),
    ("logs", PRIVATE_MODE),
    ("unused", PRIVATE_MODE),
    (tickets::FOLDER, tickets::FOLDER_MODE),
];
const DEFAULT_QUOTA: u64 = 1 << 40;
const FOLDER_TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds the calls that open the folder, because each call to a hung file server keeps a thread.
static FOLDER_CALLS: Semaphore = Semaphore::const_new(16);

#[derive(Clone)]
pub struct Store {
    backend: Arc<Backend>,
    pub(super) tickets: Tickets,
    pub(super) meters: Meters,
    /// In bytes, for a namespace that has no `GpuQuota.spec.storage`.
    pub(super) default_quota: u64,
}

enum Backend {
    Folder(PathBuf),
    Bucket { s3: AmazonS3, prefix: Path },
}

pub struct BucketSettings {
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// Whether to ask the cloud's metadata service for credentials if no access key is set.
    pub allows_cloud_credentials: bool,
}

impl Store {
    /// Makes no request, so that an unreachable store does not keep a program from starting. No error quotes the URL.
    pub fn new(url: &str, settings: BucketSettings) -> Result<Self, String> {
        let wrong_form = "must be s3://BUCKET/PREFIX or file:///PATH";
        let url = Url::parse(url).map_err(|_| wrong_form)?;
        let backend = match (url.scheme(), url.host_str()) {
            ("file", _) => Backend::Folder(url.to_file_path().map_err(|()| wrong_form)?),
            ("s3", Some(bucket)) if url.username().is_empty() => {
                let prefix = Path::from_url_path(url.path()).map_err(|_| wrong_form)?;
                Backend::Bucket { s3: connect(bucket, settings)?, prefix }
            }
            _ => return Err(wrong_form.into()),
        };
        let tickets = Tickets::new()?;
        Ok(Self { backend: Arc::new(backend), tickets, meters: Meters::default(), default_quota: DEFAULT_QUOTA })
    }

    /// `new` takes the keys from the environment, which a test cannot set.
    #[cfg(test)]
    pub(super) fn of_bucket(s3: AmazonS3) -> Self {
        let backend = Arc::new(Backend::Bucket { s3, prefix: "site".into() });
        Self { backend, tickets: Tickets::new().unwrap(), meters: Meters::default(), default_quota: DEFAULT_QUOTA }
    }

    pub fn with_default_quota(self, bytes: u64) -> Self {
        Self { default_quota: bytes, ..self }
    }

    pub(super) async fn objects(&self) -> Result<Arc<dyn ObjectStore>, StoreError> {
        self.open(Durability::Unsynced).await
    }

    pub(super) async fn open(&self, durability: Durability) -> Result<Arc<dyn ObjectStore>, StoreError> {
        let folder = match &*self.backend {
            Backend::Bucket { s3, prefix } => return Ok(Arc::new(PrefixStore::new(s3.clone(), prefix.clone()))),
            Backend::Folder(folder) => folder,
        };
        let open = async {
            let (permit, folder) = (FOLDER_CALLS.acquire().await, folder.clone());
            let open_and_release = move || {
                let opened = open_folder(&folder);
                drop(permit);
                opened
            };
            tokio::task::spawn_blocking(open_and_release).await?
        };
        match tokio::time::timeout(FOLDER_TIMEOUT, open).await {
            Ok(Ok(objects)) => Ok(Arc::new(objects.with_fsync(durability == Durability::Synced))),
            Ok(Err(error)) => Err(StoreError::Unusable(format!("{}: {error}", folder.display()))),
            Err(_) => Err(StoreError::Unusable(format!("{} does not answer", folder.display()))),
        }
    }

    pub(super) fn folder(&self) -> Option<&std::path::Path> {
        match &*self.backend {
            Backend::Folder(folder) => Some(folder),
            Backend::Bucket { .. } => None,
        }
    }

    /// Identifies the credentials that sign URLs now. Temporary credentials get a new identity when they are renewed.
    pub(super) async fn signer(&self) -> Result<String, StoreError> {
        match &*self.backend {
            Backend::Folder(_) => Ok(String::new()),
            Backend::Bucket { s3, .. } => Ok(s3.credentials().get_credential().await?.key_id.clone()),
        }
    }

    /// Returns the address at which an agent can read `key`: a signed URL, or a path, which only works for a ticket.
    pub(super) async fn address_for_agents(&self, key: &Path) -> Result<String, StoreError> {
        match &*self.backend {
            Backend::Folder(folder) => Ok(folder.join(key.as_ref()).display().to_string()),
            Backend::Bucket { s3, prefix } => {
                let whole_key = Path::from_iter(prefix.parts().chain(key.parts()));
                Ok(s3.signed_url(Method::GET, &whole_key, tickets::SIGNATURE_LIFETIME).await?.into())
            }
        }
    }
}

pub(super) fn written(object: &ObjectMeta) -> Moment {
    Moment(object.last_modified.timestamp_millis())
}

/// Never creates `folder` itself, so that nothing is written to the local disk while the mount is missing.
fn open_folder(folder: &std::path::Path) -> std::io::Result<LocalFileSystem> {
    for (name, mode) in FOLDER_MODES {
        let path = folder.join(name);
        if let Err(error) = fs::create_dir(&path)
            && !path.is_dir()
        {
            return Err(error);
        }
        if fs::metadata(&path)?.permissions().mode() & 0o777 != mode {
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
        }
    }
    Ok(LocalFileSystem::new_with_prefix(folder)?.with_automatic_cleanup(true))
}

fn connect(bucket: &str, settings: BucketSettings) -> Result<AmazonS3, String> {
    // Retry only briefly. Every caller retries by itself, and a user may be waiting for the error.
    let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
    if builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_none() && !settings.allows_cloud_credentials {
        return Err("needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or else --store-cloud-credentials".into());
    }
    if let Some(file) = settings.ca_file {
        let options =
            options_trusting(&file).ok_or("needs a --store-ca-file that can be read and has PEM certificates")?;
        builder = builder.with_client_options(options);
    }
    if let Some(endpoint) = settings.endpoint {
        if !Url::parse(&endpoint).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
            return Err("needs a --store-endpoint that starts with http:// or https://".into());
        }
        builder = builder.with_allow_http(endpoint.starts_with("http:")).with_endpoint(endpoint);
    }
    if let Some(region) = settings.region {
        builder = builder.with_region(region);
    }
    builder.build().map_err(|error| format!("cannot be used: {error}"))
}

/// Reads the `AWS_*` variables again, because the result replaces the options that the builder took from them.
fn options_trusting(ca_file: &std::path::Path) -> Option<ClientOptions> {
    let authorities = Certificate::from_pem_bundle(&fs::read(ca_file).ok()?).ok().filter(|all| !all.is_empty())?;
    let mut options = authorities.into_iter().fold(ClientOptions::new(), ClientOptions::with_root_certificate);
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if let (true, Ok(AmazonS3ConfigKey::Client(key))) = (name.starts_with("AWS_"), name.to_lowercase().parse()) {
            options = options.with_config(key, value.to_string_lossy());
        }
    }
    Some(options)
}
