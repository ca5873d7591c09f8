//! Archived output. A task has one object, in the format of `log_archive`.

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use object_store::ObjectMeta;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use tokio::io::AsyncWriteExt;

use super::backend::{Store, written};
use super::error::StoreError;
pub use super::log_archive::ArchivedFile;
use super::log_archive::{self, Reader};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::task::TaskLabel;
use gpujob_core::model::time::Moment;

/// S3's minimum size for one part of a multipart upload.
const WRITE_BYTES: usize = 5 << 20;
/// Takes the place of the index in the key of a task that has no index.
const NO_INDEX: &str = "-";

pub struct Archive {
    pub job_uid: JobUid,
    pub task: TaskLabel,
    object: ObjectMeta,
}

/// Which archives to list. An optional field counts only if all the fields before it are set.
pub struct Scope<'a> {
    pub namespace: &'a str,
    pub job_name: &'a str,
    pub job_uid: Option<&'a JobUid>,
    pub step: Option<&'a str>,
    /// `Some(None)` is for the tasks that have no index.
    pub index: Option<Option<u32>>,
}

impl Scope<'_> {
    fn prefix(&self) -> Path {
        let index = self.index.map(|index| index.map_or(NO_INDEX.into(), |index| index.to_string()));
        let narrower =
            [self.job_uid.map(JobUid::as_str), self.step, index.as_deref()].into_iter().map_while(|part| part);
        Path::from_iter(["logs", self.namespace, self.job_name].into_iter().chain(narrower))
    }
}

fn key(job: &JobRef, task: &TaskLabel) -> Path {
    let scope = Scope {
        namespace: &job.namespace,
        job_name: &job.name,
        job_uid: Some(&job.uid),
        step: Some(&task.step),
        index: Some(task.index),
    };
    let host = task.host.replace(|character: char| !character.is_ascii_alphanumeric() && character != '.', "-");
    scope.prefix().join(format!("{}_{}_{host:.200}", task.launch, task.attempt))
}

impl Archive {
    fn of(object: ObjectMeta) -> Option<Self> {
        let ["logs", _, _, uid, step, index, name] = object.location.as_ref().split('/').collect::<Vec<_>>()[..] else {
            return None;
        };
        let [launch, attempt, host] = name.split('_').collect::<Vec<_>>()[..] else { return None };
        let task = TaskLabel {
            step: step.into(),
            index: index.parse().ok(),
            attempt: attempt.parse().ok()?,
            launch: launch.parse().ok()?,
            host: host.into(),
        };
        Some(Self { job_uid: uid.into(), task, object })
    }

    pub fn written(&self) -> Moment {
        written(&self.object)
    }
}

impl Store {
    /// `content` yields the bytes of all the `files`. Nothing is stored if `content` fails.
    pub async fn archive_output<E: From<StoreError>>(
        &self,
        job: &JobRef,
        task: &TaskLabel,
        files: &[ArchivedFile],
        content: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> Result<(), E> {
        let objects = self.objects().await?;
        let mut writer = BufWriter::with_capacity(objects, key(job, task), WRITE_BYTES).with_max_concurrency(1);
        if let Err(error) = log_archive::write(&mut writer, files, content).await {
            // Ignore a failed abort, and report the original error.
            writer.abort().await.ok();
            return Err(error);
        }
        Ok(writer.shutdown().await.map_err(StoreError::from)?)
    }

    pub async fn archives(
        &self,
        scope: &Scope<'_>,
    ) -> Result<impl Stream<Item = Result<Archive, StoreError>> + Unpin + use<>, StoreError> {
        let objects = self.objects().await?.list(Some(&scope.prefix()));
        Ok(objects.err_into().try_filter_map(|object| std::future::ready(Ok(Archive::of(object)))))
    }

    /// Returns up to `length` bytes from `offset`, or from the first archived byte if that is later. Gives `None` if
    /// the task had no such file.
    pub async fn read_archive(
        &self,
        archive: &Archive,
        file_name: &str,
        offset: u64,
        length: u64,
    ) -> Result<Option<(ArchivedFile, Bytes)>, StoreError> {
        let objects = self.objects().await?;
        Reader::open(&*objects, &archive.object).await?.read(file_name, offset, length).await
    }
}
