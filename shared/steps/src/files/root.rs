//! Resolves file names against a step's `root`, which no name can leave, and opens the files.

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use paceline_engine::ports::{Object, ObjectStore};
use paceline_engine::step::{Attempt, Cause, Failure};
use paceline_job::{Compiler, Problem, Text};
use tokio::fs;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use crate::Services;
use crate::net::create_row_failure;

const FILE_CHUNK: usize = 64 << 10;
const OBJECT_CHUNK: u64 = 2 << 20;

pub enum Root {
    Directory(PathBuf),
    /// The prefix is empty or ends in a slash.
    Bucket {
        objects: Arc<dyn ObjectStore>,
        bucket: String,
        prefix: String,
    },
}

#[derive(Clone)]
pub struct FileRef {
    pub(super) root: Arc<Root>,
    /// Relative to the root.
    pub name: String,
}

pub struct OpenFile {
    pub size: u64,
    pub chunks: BoxStream<'static, io::Result<Bytes>>,
}

impl Root {
    /// `usage_span` locates the key that references a file, for the error if `root` is not set.
    pub fn compile(
        root: &Option<Text>,
        usage_span: std::ops::Range<usize>,
        compiler: &mut Compiler<'_>,
        services: &Services,
    ) -> Result<Arc<Self>, Problem> {
        let Some(root) = root else {
            let problem = compiler.job.create_problem(usage_span, "a step that uses files needs a `root`");
            return Err(problem
                .help("add root = \"DIRECTORY\" or root = \"s3://BUCKET/PREFIX\"; file names are relative to it"));
        };
        let location = compiler.constant(root)?;
        let Some(path) = location.strip_prefix("s3://") else {
            return Ok(Arc::new(Root::Directory(compiler.job.directory.join(location))));
        };
        let path = format!("{}/", path.trim_end_matches('/'));
        let (bucket, prefix) = path.split_once('/').expect("it ends in a slash");
        Ok(Arc::new(Root::Bucket { objects: services.objects.clone(), bucket: bucket.into(), prefix: prefix.into() }))
    }

    /// `name` is relative to the root, or an absolute path or URL under it.
    pub fn resolve_file(self: &Arc<Self>, name: &str) -> Result<FileRef, String> {
        let relative = match &**self {
            Root::Directory(directory) => Path::new(name).strip_prefix(directory).ok().and_then(Path::to_str),
            Root::Bucket { bucket, prefix, .. } => name.strip_prefix(&format!("s3://{bucket}/{prefix}")),
        };
        let relative = relative.unwrap_or(name);
        let stays_inside =
            Path::new(relative).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if !stays_inside || relative.starts_with("s3://") {
            return Err(format!("`{name}` is outside the step's `root`"));
        }
        if matches!(relative.rsplit('/').next(), Some("" | ".")) {
            return Err(format!("`{name}` is not the name of a file"));
        }
        Ok(FileRef { root: self.clone(), name: relative.to_owned() })
    }
}

impl FileRef {
    pub fn get_base_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    /// The name and, for a local file, the size and modification time.
    pub fn describe_version(&self) -> String {
        let Root::Directory(directory) = &*self.root else { return self.name.clone() };
        let metadata = std::fs::metadata(directory.join(&self.name)).ok();
        let modified_at =
            metadata.as_ref().and_then(|metadata| metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok());
        format!(
            "{} {} {}",
            self.name,
            metadata.map_or(0, |metadata| metadata.len()),
            modified_at.unwrap_or_default().as_nanos()
        )
    }

    pub fn guess_media_type(&self) -> &'static str {
        mime_guess::from_path(&self.name).first_raw().unwrap_or("application/octet-stream")
    }

    pub async fn open(&self, attempt: &Attempt) -> Result<OpenFile, Failure> {
        let message = |reason: &dyn std::fmt::Display| format!("cannot read {}: {reason}", self.name);
        match &*self.root {
            Root::Directory(directory) => open_file(directory, &self.name)
                .await
                .map_err(|error| create_row_failure(attempt, "file", message(&error))),
            Root::Bucket { objects, bucket, prefix } => {
                match objects.find_object(bucket, &format!("{prefix}{}", self.name)).await {
                    Ok(Some(object)) => Ok(open_object(objects.clone(), object)),
                    Ok(None) => Err(create_row_failure(attempt, "file", message(&"there is no such object"))),
                    Err(error) => Err(Failure::new(Cause::Unavailable, "file", message(&error))),
                }
            }
        }
    }
}

/// Follows links, and refuses one that leaves the root.
pub(super) async fn resolve_inside_root(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let real = fs::canonicalize(path).await?;
    match real.starts_with(fs::canonicalize(root).await?) {
        true => Ok(real),
        false => Err(io::Error::other("a link leads outside the step's `root`")),
    }
}

pub(super) async fn open_file(root: &Path, name: &str) -> io::Result<OpenFile> {
    let path = resolve_inside_root(root, &root.join(name)).await?;
    let metadata = fs::metadata(&path).await?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let file = fs::File::open(path).await?.take(metadata.len());
    Ok(OpenFile { size: metadata.len(), chunks: ReaderStream::with_capacity(file, FILE_CHUNK).boxed() })
}

pub(super) fn open_object(objects: Arc<dyn ObjectStore>, object: Object) -> OpenFile {
    let size = object.size;
    let read = move |start: u64| {
        let (objects, object) = (objects.clone(), object.clone());
        async move {
            let chunk = objects
                .read_object_range(&object, start..size.min(start + OBJECT_CHUNK))
                .await
                .map_err(io::Error::other)?;
            chunk.ok_or_else(|| io::Error::other("the object changed while it was being read"))
        }
    };
    OpenFile { size, chunks: stream::iter((0..size).step_by(OBJECT_CHUNK as usize)).then(read).boxed() }
}
