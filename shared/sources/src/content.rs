//! Random access to a local file or an S3 object, which must not change while it is read.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use bytes::{Buf, Bytes};
use paceline_engine::ports::{Object, ObjectStore};
use paceline_engine::{Error, InputRef, Result};
use paceline_job::Problem;
use tokio::runtime::Handle;

use crate::channel::{Sender, create_cancelled_error};

/// Records the size and modification time of the file at `path`. `name` is used in messages.
pub fn create_file_input_ref(path: &Path, name: &str) -> Result<InputRef, Problem> {
    let metadata = path.metadata().map_err(|error| create_read_problem(name, &error))?;
    if metadata.is_dir() {
        return Err(Problem::new(format!("{name} is a directory")).help("name one file in it"));
    }
    if !metadata.is_file() {
        return Err(Problem::new(format!("{name} is not a regular file")).help("pipe it in, with - as the input"));
    }
    let path = std::path::absolute(path).map_err(|error| create_read_problem(name, &error))?;
    Ok(InputRef::File { name: name.to_owned(), path, stamp: get_fingerprint(&metadata) })
}

fn get_fingerprint(metadata: &Metadata) -> String {
    let modified = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    format!("{}-{}", metadata.len(), modified.unwrap_or_default().as_nanos())
}

fn create_read_problem(name: &str, error: &io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::NotFound => Problem::new(format!("there is no file {name}")).help("check the path"),
        _ => Problem::new(format!("{name} cannot be read: {error}")),
    }
}

fn create_input_changed_error(name: &str) -> Error {
    let problem = Problem::new(format!("{name} changed while it was being read"));
    problem.help("run the job again once it has been written in full").into()
}

#[derive(Clone)]
pub struct Content(Arc<ContentState>);

struct ContentState {
    name: String,
    size: u64,
    storage: Storage,
    /// Closed when the consumer drops the stream.
    sender: Sender,
    /// The first read error, stored here because parser libraries wrap or discard I/O errors.
    failure: Mutex<Option<Error>>,
}

enum Storage {
    File { file: Mutex<File>, stamp: String },
    Object { objects: Arc<dyn ObjectStore>, object: Object },
}

impl Content {
    pub fn open(input_ref: &InputRef, objects: Arc<dyn ObjectStore>, sender: Sender) -> Result<Self> {
        let (size, storage) = match input_ref {
            InputRef::File { name, path, stamp: expected_fingerprint } => {
                let file = File::open(path).map_err(|error| create_read_problem(name, &error))?;
                let metadata = file.metadata().map_err(|error| create_read_problem(name, &error))?;
                if get_fingerprint(&metadata) != *expected_fingerprint {
                    return Err(create_input_changed_error(name));
                }
                (metadata.len(), Storage::File { file: Mutex::new(file), stamp: expected_fingerprint.clone() })
            }
            InputRef::Object { object, .. } => (object.size, Storage::Object { objects, object: object.clone() }),
            InputRef::Source => return Err(Problem::new("a source is not a file").into()),
        };
        Ok(Self(Arc::new(ContentState {
            name: input_ref.get_name().to_owned(),
            size,
            storage,
            sender,
            failure: Mutex::default(),
        })))
    }

    pub fn get_size(&self) -> u64 {
        self.0.size
    }

    pub fn take_read_error(&self) -> Option<Error> {
        self.0.failure.lock().expect("the lock is not poisoned").take()
    }

    /// Up to `length` bytes; fewer only at the end.
    pub fn read_at(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        let range = offset..offset.saturating_add(length as u64).min(self.0.size);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        self.fetch_range(range).map_err(|error| {
            self.0.failure.lock().expect("the lock is not poisoned").get_or_insert(error);
            io::Error::other("the input could not be read")
        })
    }

    fn fetch_range(&self, range: Range<u64>) -> Result<Bytes> {
        let ContentState { name, storage, sender, .. } = &*self.0;
        let length = (range.end - range.start) as usize;
        let bytes = match storage {
            _ if sender.is_closed() => return Err(create_cancelled_error().into()),
            Storage::File { file, stamp: expected_fingerprint } => {
                let mut file = &*file.lock().expect("the lock is not poisoned");
                let mut bytes = Vec::with_capacity(length);
                let read = file.seek(SeekFrom::Start(range.start)).and_then(|_| {
                    file.take(length as u64).read_to_end(&mut bytes)?;
                    file.metadata()
                });
                (get_fingerprint(&read.map_err(|error| create_read_problem(name, &error))?) == *expected_fingerprint)
                    .then(|| bytes.into())
            }
            Storage::Object { objects, object } => Handle::current().block_on(async {
                tokio::select! {
                    biased;
                    () = sender.closed() => Err(create_cancelled_error()),
                    read = objects.read_object_range(object, range) => read,
                }
            })?,
        };
        bytes.filter(|bytes| bytes.len() == length).ok_or_else(|| create_input_changed_error(name))
    }

    pub fn create_reader(&self, offset: u64) -> ContentReader {
        ContentReader { content: self.clone(), offset, block: Bytes::new(), block_size: FIRST_BLOCK }
    }
}

const FIRST_BLOCK: usize = 64 << 10;

/// Reads in growing blocks, so that a short read is cheap and a long read needs few requests.
#[derive(Clone)]
pub struct ContentReader {
    content: Content,
    offset: u64,
    /// The bytes from `offset` on that have been fetched.
    block: Bytes,
    block_size: usize,
}

impl Read for ContentReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.block.is_empty() {
            self.block = self.content.read_at(self.offset, self.block_size)?;
            let largest = if matches!(self.content.0.storage, Storage::File { .. }) { FIRST_BLOCK } else { 8 << 20 };
            self.block_size = (self.block_size * 4).min(largest);
        }
        let length = out.len().min(self.block.len());
        self.block.copy_to_slice(&mut out[..length]);
        self.offset += length as u64;
        Ok(length)
    }
}

impl Seek for ContentReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let offset = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(by) => self.content.get_size().checked_add_signed(by),
            SeekFrom::Current(by) => self.offset.checked_add_signed(by),
        };
        let offset = offset.ok_or(io::ErrorKind::InvalidInput)?;
        match offset.checked_sub(self.offset).filter(|ahead| *ahead <= self.block.len() as u64) {
            Some(ahead) => self.block.advance(ahead as usize),
            None => (self.block, self.block_size) = (Bytes::new(), FIRST_BLOCK),
        }
        self.offset = offset;
        Ok(offset)
    }
}
