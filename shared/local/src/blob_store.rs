//! Blobs as files. A name that starts with a dot is an unfinished upload.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use paceline_engine::OutputFile;
use paceline_engine::ports::{BlobKey, BlobMetadata, BlobStore, Page, Part, PortError, PortResult};
use tokio::sync::Semaphore;

use crate::disk::{self, ignore_not_found};
use crate::disk_reserve::DiskReserve;
use crate::output_directory::{OutputDirectory, PreservedFile};
use crate::state_layout::{STATE_ENTRIES, is_dedicated_directory};

/// Each call occupies a thread, whose memory is not returned, and a disk gains nothing from more.
static DISK_PERMITS: Semaphore = Semaphore::const_new(4);
/// An upload's file has this prefix and six random characters.
const UPLOAD_PREFIX: &str = ".tmp";

pub(crate) struct FileBlobStore {
    root: PathBuf,
    reserve: Arc<DiskReserve>,
    preserved_files: Mutex<Vec<PreservedFile>>,
}

impl FileBlobStore {
    pub fn new(root: PathBuf, reserve: Arc<DiskReserve>) -> Self {
        Self { root, reserve, preserved_files: Mutex::default() }
    }

    pub fn take_preserved_files(&self) -> Vec<PreservedFile> {
        std::mem::take(&mut self.preserved_files.lock().expect("the lock is not poisoned"))
    }

    fn record_preserved_files(&self, files: impl IntoIterator<Item = PreservedFile>) {
        self.preserved_files.lock().expect("the lock is not poisoned").extend(files);
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        key: &BlobKey,
        operation: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> PortResult<T> {
        let (path, reserve) = (self.root.join(&**key), self.reserve.clone());
        let run = move || {
            let result = operation(&path);
            if let Err(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) =
                result.as_ref().map_err(io::Error::kind)
            {
                reserve.release_space();
            }
            result.map_err(disk::to_port_error(&path))
        };
        let _permit = DISK_PERMITS.acquire().await;
        tokio::task::spawn_blocking(run).await.map_err(|error| PortError(error.to_string()))?
    }
}

/// If `path` is one of a run's outputs, which users open and edit, returns its directory and name.
fn open_output_directory(path: &Path) -> io::Result<Option<(OutputDirectory, &'static str)>> {
    let name = OutputFile::list_all_names().find(|name| path.ends_with(Path::new("out").join(name)));
    let Some((parent, name)) = path.parent().zip(name) else { return Ok(None) };
    let directory = OutputDirectory::new(parent);
    directory.adopt_unrecorded_files(OutputFile::list_all_names(), OutputFile::SUMMARY)?;
    Ok(Some((directory, name)))
}

fn write_blob(path: &Path, bytes: &[u8]) -> io::Result<Vec<PreservedFile>> {
    let Some((directory, name)) = open_output_directory(path)? else {
        return disk::write_atomically(path, bytes).map(|()| Vec::new());
    };
    disk::create_parents(path)?;
    directory.commit_files(vec![directory.stage_bytes(name, bytes)?])
}

fn read_metadata(path: &Path) -> io::Result<Option<BlobMetadata>> {
    let build_etag = |file: &fs::Metadata| format!("{}-{}.{}", file.ino(), file.mtime(), file.mtime_nsec());
    Ok(ignore_not_found(fs::metadata(path))?.map(|file| BlobMetadata { size: file.len(), etag: build_etag(&file) }))
}

/// Symbolic links are neither followed nor listed, since Paceline creates none.
fn collect_files(directory: &Path, prefix: &str, files: &mut Vec<(String, u64)>) -> io::Result<()> {
    for entry in ignore_not_found(fs::read_dir(directory))?.into_iter().flatten() {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        match ignore_not_found(entry.metadata())?.filter(|_| !name.starts_with('.')) {
            Some(metadata) if metadata.is_dir() => collect_files(&entry.path(), &format!("{prefix}/{name}"), files)?,
            Some(metadata) if metadata.is_file() => files.push((format!("{prefix}/{name}"), metadata.len())),
            _ => {}
        }
    }
    Ok(())
}

/// Removes unfinished uploads, output manifests and empty directories. Any other file keeps its directory.
fn remove_leftovers(directory: &Path) -> io::Result<()> {
    for entry in ignore_not_found(fs::read_dir(directory))?.into_iter().flatten() {
        let entry = entry?;
        let is_upload = entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix(UPLOAD_PREFIX))
            .is_some_and(|random| random.len() == 6 && random.bytes().all(|byte| byte.is_ascii_alphanumeric()));
        if entry.file_type()?.is_dir() {
            remove_leftovers(&entry.path())?;
        } else if is_upload {
            fs::remove_file(entry.path())?;
        }
    }
    OutputDirectory::new(directory).delete_manifest()?;
    match ignore_not_found(fs::remove_dir(directory)) {
        Err(error) if error.kind() != io::ErrorKind::DirectoryNotEmpty => Err(error),
        _ => Ok(()),
    }
}

#[async_trait]
impl BlobStore for FileBlobStore {
    async fn put_blob(&self, key: &BlobKey, bytes: Bytes) -> PortResult<()> {
        self.record_preserved_files(self.run_blocking(key, move |path| write_blob(path, &bytes)).await?);
        Ok(())
    }

    async fn get_blob(&self, key: &BlobKey) -> PortResult<Option<Bytes>> {
        self.run_blocking(key, |path| ignore_not_found(fs::read(path).map(Bytes::from))).await
    }

    async fn get_blob_range(&self, key: &BlobKey, offset: u64, length: u64) -> PortResult<Bytes> {
        self.run_blocking(key, move |path| {
            let mut file = File::open(path)?;
            let mut bytes = Vec::with_capacity(length.min(file.metadata()?.len()) as usize);
            file.seek(SeekFrom::Start(offset))?;
            file.take(length).read_to_end(&mut bytes)?;
            Ok(bytes.into())
        })
        .await
    }

    async fn find_blob(&self, key: &BlobKey) -> PortResult<Option<BlobMetadata>> {
        self.run_blocking(key, read_metadata).await
    }

    /// One process at a time holds a run's lock, so no write comes between the check and this one.
    async fn replace_blob(&self, key: &BlobKey, etag: Option<&str>, bytes: Bytes) -> PortResult<bool> {
        if self.find_blob(key).await?.map(|blob| blob.etag).as_deref() != etag {
            return Ok(false);
        }
        self.put_blob(key, bytes).await.map(|()| true)
    }

    async fn list_blobs(&self, prefix: &BlobKey, after: Option<&str>) -> PortResult<Page<u64>> {
        let (prefix_text, after) = (prefix.to_string(), after.unwrap_or_default().to_owned());
        self.run_blocking(prefix, move |path| {
            let mut entries = Vec::new();
            collect_files(path, &prefix_text, &mut entries)?;
            entries.retain(|(name, _)| *name > after);
            entries.sort();
            Ok(Page { entries, next: None })
        })
        .await
    }

    async fn delete_blob(&self, key: &BlobKey) -> PortResult<()> {
        let delete = |path: &Path| match open_output_directory(path)? {
            Some((directory, name)) => directory.delete_file(name),
            None => ignore_not_found(fs::remove_file(path)).map(|_| None),
        };
        self.record_preserved_files(self.run_blocking(key, delete).await?);
        Ok(())
    }

    async fn delete_unfinished_uploads_and_directories(&self, prefix: &BlobKey) -> PortResult<()> {
        self.run_blocking(prefix, remove_leftovers).await
    }

    fn get_min_part_size(&self) -> usize {
        1 << 20
    }

    async fn create_upload(&self, key: &BlobKey) -> PortResult<String> {
        self.run_blocking(key, |path| {
            disk::create_parents(path)?;
            let file = tempfile::Builder::new()
                .prefix(UPLOAD_PREFIX)
                .rand_bytes(6)
                .tempfile_in(path.parent().unwrap_or(path))?;
            let upload_path = file.keep()?.1;
            disk::sync_parent(&upload_path)?;
            Ok(upload_path.file_name().unwrap_or_default().to_string_lossy().into_owned())
        })
        .await
    }

    async fn upload_part(&self, key: &BlobKey, upload_id: &str, part: Part) -> PortResult<String> {
        let upload_name = parse_upload_id(upload_id)?;
        self.run_blocking(key, move |path| {
            let file = File::options().write(true).open(path.with_file_name(upload_name))?;
            file.write_all_at(&part.bytes, part.offset)?;
            file.sync_data().map(|()| String::new())
        })
        .await
    }

    async fn complete_upload(&self, key: &BlobKey, upload_id: &str, _part_etags: &[String]) -> PortResult<bool> {
        let upload_name = parse_upload_id(upload_id)?;
        let complete = move |path: &Path| {
            let upload_path = path.with_file_name(upload_name);
            ignore_not_found(match open_output_directory(path)? {
                Some((directory, name)) => directory.commit_by_rename(&upload_path, name),
                None => fs::rename(upload_path, path).and_then(|()| disk::sync_parent(path)).map(|()| Vec::new()),
            })
        };
        Ok(self.run_blocking(key, complete).await?.map(|preserved| self.record_preserved_files(preserved)).is_some())
    }

    fn is_reserved_location(&self, location: &str) -> bool {
        let Ok(root) = self.root.canonicalize() else { return false };
        let entry = Path::new(location).strip_prefix(root).ok().and_then(|relative| relative.iter().next()?.to_str());
        entry.is_some_and(|entry| STATE_ENTRIES.contains(&entry) || is_dedicated_directory(&self.root))
    }

    fn get_location(&self, key: &BlobKey) -> String {
        self.root.join(&**key).display().to_string()
    }
}

/// An upload id comes from stored state, and is used as a file name.
fn parse_upload_id(upload_id: &str) -> PortResult<String> {
    let is_valid = upload_id.starts_with(UPLOAD_PREFIX) && !upload_id.contains('/');
    is_valid.then(|| upload_id.to_owned()).ok_or_else(|| PortError(format!("`{upload_id}` is not an upload id")))
}
