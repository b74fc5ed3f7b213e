//! A directory of files that users may edit. A file is replaced or deleted only while it is as Paceline wrote it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::disk::{ignore_not_found, sync_parent};

/// Maps each file's name to the hashes of the contents that Paceline wrote there.
const MANIFEST_NAME: &str = ".paceline-outputs.json";

type Manifest = BTreeMap<String, Vec<String>>;

pub struct OutputDirectory {
    path: PathBuf,
}

/// A file that is not visible under its name yet. Dropping it, or a kill, discards it.
pub struct StagedOutput {
    name: String,
    file: AtomicWriteFile,
    hasher: ContentHasher,
}

/// A file that was edited, or that Paceline did not write.
#[derive(Debug)]
pub struct PreservedFile {
    pub original_path: PathBuf,
    /// `None` if it was kept in place.
    pub new_path: Option<PathBuf>,
}

/// It has to detect only edits, so it need not be cryptographic.
#[derive(Default)]
struct ContentHasher(twox_hash::XxHash64);

impl ContentHasher {
    fn format_hash(&self) -> String {
        format!("{}-{:016x}", self.0.total_len(), self.0.finish())
    }
}

impl Write for ContentHasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for StagedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written_count = self.file.write(bytes)?;
        self.hasher.write_all(&bytes[..written_count])?;
        Ok(written_count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl StagedOutput {
    pub fn is_empty(&self) -> bool {
        self.hasher.0.total_len() == 0
    }

    fn compute_hash(&self) -> String {
        self.hasher.format_hash()
    }
}

impl OutputDirectory {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    pub fn stage_file(&self, name: &str) -> io::Result<StagedOutput> {
        fs::create_dir_all(&self.path)?;
        let file = AtomicWriteFile::open(self.path.join(name))?;
        Ok(StagedOutput { name: name.to_owned(), file, hasher: ContentHasher::default() })
    }

    pub fn stage_bytes(&self, name: &str, bytes: &[u8]) -> io::Result<StagedOutput> {
        let mut staged = self.stage_file(name)?;
        staged.write_all(bytes).map(|()| staged)
    }

    /// Makes each file visible under its name. A foreign file of that name is renamed first.
    pub fn commit_files(&self, files: Vec<StagedOutput>) -> io::Result<Vec<PreservedFile>> {
        let hashes = files.iter().map(|staged| (staged.name.clone(), staged.compute_hash())).collect();
        self.replace_files(hashes, || files.into_iter().try_for_each(|staged| staged.file.commit()))
    }

    /// Like [`Self::commit_files`], for a finished file at `source` in this directory.
    pub(crate) fn commit_by_rename(&self, source: &Path, name: &str) -> io::Result<Vec<PreservedFile>> {
        let target = self.path.join(name);
        let rename = || fs::rename(source, &target).and_then(|()| sync_parent(&target));
        self.replace_files(vec![(name.to_owned(), hash_file(source)?)], rename)
    }

    /// Returns the file if it is foreign, in which case it stays.
    pub fn delete_file(&self, name: &str) -> io::Result<Option<PreservedFile>> {
        let path = self.path.join(name);
        if ignore_not_found(fs::symlink_metadata(&path))?.is_none() {
            return Ok(None);
        }
        let (_lock, mut manifest) = self.lock_manifest()?;
        if !self.hash_existing_file(name)?.is_some_and(|hash| is_hash_in_manifest(&manifest, name, &hash)) {
            return Ok(Some(PreservedFile { original_path: path, new_path: None }));
        }
        fs::remove_file(path)?;
        manifest.remove(name);
        self.write_manifest(&manifest).map(|()| None)
    }

    /// Whether `copy` differs from what Paceline wrote here under the same name. False if that is not recorded.
    pub fn is_edited_copy(&self, copy: &StagedOutput) -> io::Result<bool> {
        let (_lock, manifest) = self.lock_manifest()?;
        Ok(manifest.contains_key(&copy.name) && !is_hash_in_manifest(&manifest, &copy.name, &copy.compute_hash()))
    }

    /// Records `names` as Paceline's, if the directory was written before manifests existed.
    ///
    /// Those versions wrote `last_name` within moments of the other files, so a file that is much newer was edited.
    pub(crate) fn adopt_unrecorded_files(
        &self,
        names: impl Iterator<Item = &'static str>,
        last_name: &str,
    ) -> io::Result<()> {
        const MAX_WRITE_INTERVAL: std::time::Duration = std::time::Duration::from_secs(2);
        let get_mtime = |name: &str| fs::metadata(self.path.join(name)).and_then(|metadata| metadata.modified()).ok();
        let Some(written_at) = get_mtime(last_name).filter(|_| !self.path.join(MANIFEST_NAME).exists()) else {
            return Ok(());
        };
        let (_lock, mut manifest) = self.lock_manifest()?;
        for name in names.filter(|name| get_mtime(name).is_some_and(|mtime| mtime <= written_at + MAX_WRITE_INTERVAL)) {
            manifest.entry(name.to_owned()).or_insert(vec![hash_file(&self.path.join(name))?]);
        }
        self.write_manifest(&manifest)
    }

    /// Deletes the manifest, for a directory whose outputs have been deleted.
    pub(crate) fn delete_manifest(&self) -> io::Result<()> {
        ignore_not_found(fs::remove_file(self.path.join(MANIFEST_NAME))).map(drop)
    }

    fn replace_files(
        &self,
        new_hashes: Vec<(String, String)>,
        replace: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Vec<PreservedFile>> {
        let ((_lock, mut manifest), mut preserved) = (self.lock_manifest()?, Vec::new());
        for (name, new_hash) in new_hashes {
            let is_replaceable = |hash: &String| *hash == new_hash || is_hash_in_manifest(&manifest, &name, hash);
            let old_hash = self.hash_existing_file(&name)?.filter(is_replaceable);
            if old_hash.is_none() && fs::symlink_metadata(self.path.join(&name)).is_ok() {
                preserved.push(self.rename_foreign_file(&name)?);
            }
            // Both hashes are recorded first, so that the file is recognised whichever side of the rename a kill is on.
            manifest.insert(name, old_hash.into_iter().chain([new_hash]).collect());
        }
        self.write_manifest(&manifest)?;
        replace().map(|()| preserved)
    }

    /// `failed.csv` becomes `failed.edited-1.csv`, or the first such name that is free.
    fn rename_foreign_file(&self, name: &str) -> io::Result<PreservedFile> {
        let (original_path, (stem, extension)) = (self.path.join(name), name.rsplit_once('.').unwrap_or((name, "")));
        let mut candidates = (1_u64..).map(|number| self.path.join(format!("{stem}.edited-{number}.{extension}")));
        let new_path = candidates.find(|path| fs::symlink_metadata(path).is_err()).expect("some name is free");
        fs::rename(&original_path, &new_path)?;
        Ok(PreservedFile { original_path, new_path: Some(new_path) })
    }

    /// `None` unless `name` is a regular file.
    fn hash_existing_file(&self, name: &str) -> io::Result<Option<String>> {
        let path = self.path.join(name);
        let metadata = ignore_not_found(fs::symlink_metadata(&path))?;
        metadata.filter(fs::Metadata::is_file).map(|_| hash_file(&path)).transpose()
    }

    /// An unreadable manifest counts as empty, which makes every file foreign.
    fn lock_manifest(&self) -> io::Result<(File, Manifest)> {
        let lock = File::open(&self.path)?;
        // Without the lock, which some network file systems lack, a race can only make a file look foreign.
        let _ = lock.lock();
        let json = ignore_not_found(fs::read(self.path.join(MANIFEST_NAME)))?.unwrap_or_default();
        Ok((lock, serde_json::from_slice(&json).unwrap_or_default()))
    }

    fn write_manifest(&self, manifest: &Manifest) -> io::Result<()> {
        self.stage_bytes(MANIFEST_NAME, &serde_json::to_vec(manifest)?)?.file.commit()
    }
}

fn is_hash_in_manifest(manifest: &Manifest, name: &str, hash: &String) -> bool {
    manifest.get(name).is_some_and(|hashes| hashes.contains(hash))
}

fn hash_file(path: &Path) -> io::Result<String> {
    let mut hasher = ContentHasher::default();
    io::copy(&mut BufReader::with_capacity(64 << 10, File::open(path)?), &mut hasher)?;
    Ok(hasher.format_hash())
}
