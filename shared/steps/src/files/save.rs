//! Saves a reply as a file, and never replaces a file that Paceline did not write or that has changed since.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use atomic_write_file::AtomicWriteFile;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use paceline_engine::{FileClaim, FileWriter, SavedFileRegistry};
use paceline_job::{Scope, json};
use tokio::fs;
use tokio::io::AsyncWriteExt;

use super::root::{FileRef, Root, open_file, open_object, resolve_inside_root};

/// The file to which one request saves its reply.
pub struct SaveTarget {
    pub file: FileRef,
    writer: FileWriter,
    registry: Arc<SavedFileRegistry>,
}

/// A reply on disk that is not visible under the target's name yet. Dropping it, or a kill, discards it.
pub struct StagedFile {
    pub size: u64,
    content_hash: String,
    content: StagedContent,
}

enum StagedContent {
    Local(AtomicWriteFile),
    /// An unlinked temporary file, to be uploaded.
    Upload(std::fs::File),
}

#[derive(Debug)]
pub enum SaveError {
    /// Saving would destroy another file, so another attempt cannot succeed.
    Conflict(String),
    Io(io::Error),
}

impl From<io::Error> for SaveError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl SaveTarget {
    pub fn new(file: FileRef, step_name: &str, scope: &Scope, registry: Arc<SavedFileRegistry>) -> Self {
        let get_run_field = |field| scope.get("run").and_then(|run| run.get_attr(field).ok()).unwrap_or_default();
        let label = match get_run_field("row").as_usize() {
            Some(row_number @ 1..) => format!("row {row_number} at step {step_name}"),
            _ => format!("step {step_name}"),
        };
        let item = scope.get("item").and_then(|item| json::to_bytes(&item).ok());
        let item_hash = item.map_or_default(|item| blake3::hash(&item).to_string());
        Self { file, writer: FileWriter { run_id: get_run_field("id").to_string(), label, item_hash }, registry }
    }

    /// Fails if the file would be in Paceline's state. Unlike the other methods, it creates no directory.
    pub async fn check_not_reserved(&self) -> Result<(), SaveError> {
        let Root::Directory(root) = &*self.file.root else {
            return self.check_location(&self.resolve_location().await?);
        };
        let path = root.join(&self.file.name);
        for ancestor in path.ancestors().skip(1) {
            if let (Ok(canonical), Ok(rest)) = (fs::canonicalize(ancestor).await, path.strip_prefix(ancestor)) {
                return self.check_location(&canonical.join(rest).to_string_lossy());
            }
        }
        Ok(())
    }

    fn check_location(&self, location: &str) -> Result<(), SaveError> {
        (!self.registry.is_reserved_location(location))
            .ok_or_else(|| SaveError::Conflict("it is part of Paceline's state; choose another name or `root`".into()))
    }

    /// Finds a conflict before a request with an effect is sent.
    pub async fn check_replaceable(&self) -> Result<(), SaveError> {
        self.claim_file_if_replaceable(&self.resolve_location().await?, None).await.map(drop)
    }

    pub async fn stage_content(
        &self,
        mut chunks: impl Stream<Item = io::Result<Bytes>> + Unpin,
    ) -> io::Result<StagedFile> {
        let content = match &*self.file.root {
            Root::Directory(root) => StagedContent::Local(AtomicWriteFile::open(self.create_parents(root).await?)?),
            Root::Bucket { .. } => StagedContent::Upload(tempfile::tempfile()?),
        };
        let mut file = fs::File::from_std(match &content {
            StagedContent::Local(file) => file.as_file().try_clone()?,
            StagedContent::Upload(file) => file.try_clone()?,
        });
        let mut hasher = blake3::Hasher::new();
        while let Some(chunk) = chunks.try_next().await? {
            file.write_all(&chunk).await?;
            hasher.update(&chunk);
        }
        file.flush().await?;
        Ok(StagedFile { size: hasher.count(), content_hash: hasher.finalize().to_string(), content })
    }

    /// Makes `staged` visible under the target's name, whole or not at all.
    pub async fn commit_file(&self, staged: StagedFile) -> Result<(), SaveError> {
        let location = self.resolve_location().await?;
        let existing_hash = self.claim_file_if_replaceable(&location, Some(&staged.content_hash)).await?;
        // Both hashes are recorded first, so that the file is recognised whichever side of the rename a kill is on.
        let hashes: Vec<String> = existing_hash.into_iter().chain([staged.content_hash]).collect();
        self.claim_location(&location, Some(&hashes)).await?;
        match (staged.content, &*self.file.root) {
            (StagedContent::Upload(file), Root::Bucket { objects, bucket, prefix }) => {
                let key = format!("{prefix}{}", self.file.name);
                objects.upload_file(bucket, &key, file).await.map_err(io::Error::other)?;
            }
            (StagedContent::Local(file), _) => {
                tokio::task::spawn_blocking(|| file.commit()).await.map_err(io::Error::other)??;
            }
            (StagedContent::Upload(_), Root::Directory(_)) => unreachable!("only a bucket stages an upload"),
        }
        Ok(())
    }

    /// Returns the hash of the existing file, if there is one. A file that equals `new_hash` loses nothing.
    async fn claim_file_if_replaceable(
        &self,
        location: &str,
        new_hash: Option<&str>,
    ) -> Result<Option<String>, SaveError> {
        self.check_location(location)?;
        let own_hashes = self.claim_location(location, None).await?;
        match self.hash_existing_file().await? {
            Some(hash) if !own_hashes.contains(&hash) && Some(hash.as_str()) != new_hash => Err(SaveError::Conflict(
                "a file of that name exists that Paceline did not write, or that was edited since; \
                 move it or choose another name"
                    .into(),
            )),
            existing_hash => Ok(existing_hash),
        }
    }

    async fn claim_location(&self, location: &str, new_hashes: Option<&[String]>) -> Result<Vec<String>, SaveError> {
        match self.registry.claim_file(location, &self.writer, new_hashes).await.map_err(io::Error::other)? {
            FileClaim::Granted { content_hashes } => Ok(content_hashes),
            FileClaim::Conflict { label } => {
                Err(SaveError::Conflict(format!("{label} saves to the same name; give each row its own `save` name")))
            }
        }
    }

    async fn hash_existing_file(&self) -> io::Result<Option<String>> {
        let mut existing = match &*self.file.root {
            Root::Directory(root) => match open_file(root, &self.file.name).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                opened => opened?,
            },
            Root::Bucket { objects, bucket, prefix } => {
                let key = format!("{prefix}{}", self.file.name);
                let object = objects.find_object(bucket, &key).await.map_err(io::Error::other)?;
                let Some(object) = object else { return Ok(None) };
                open_object(objects.clone(), object)
            }
        };
        let mut hasher = blake3::Hasher::new();
        while let Some(chunk) = existing.chunks.try_next().await? {
            hasher.update(&chunk);
        }
        Ok(Some(hasher.finalize().to_string()))
    }

    /// The canonical path or the S3 URL, which is the same for every spelling of the name.
    async fn resolve_location(&self) -> io::Result<String> {
        Ok(match &*self.file.root {
            Root::Directory(root) => self.create_parents(root).await?.display().to_string(),
            Root::Bucket { bucket, prefix, .. } => format!("s3://{bucket}/{prefix}{}", self.file.name),
        })
    }

    /// Returns the file's canonical path. Each directory is checked first, so none is created outside `root`.
    async fn create_parents(&self, root: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(root).await?;
        let mut parent = fs::canonicalize(root).await?;
        for component in Path::new(&self.file.name).parent().into_iter().flatten() {
            parent.push(component);
            if !self.registry.is_reserved_location(&parent.to_string_lossy()) {
                fs::create_dir_all(&parent).await?;
                parent = resolve_inside_root(root, &parent).await?;
            }
        }
        Ok(parent.join(self.file.get_base_name()))
    }
}
