//! Writes the output files as multipart uploads, so that any invocation can continue them.

use bytes::Bytes;

use crate::chain::{Lease, publish_outputs};
use crate::model::{Error, MultipartState, MultipartUpload, OutputFile, Result};
use crate::output::{OutputBuffers, OutputSink};
use crate::ports::Part;
use crate::storage::{BoundedWriter, keys, retry_port_call};

pub(super) struct MultipartWriter<'a> {
    pub buffers: OutputBuffers,
    lease: &'a Lease<'a>,
    uploads: Vec<MultipartUpload>,
    /// Each write yields its file's index and the part's ETag.
    writes: BoundedWriter<'a, (usize, String)>,
}

impl OutputSink for MultipartWriter<'_> {
    fn get_buffers(&mut self) -> &mut OutputBuffers {
        &mut self.buffers
    }

    /// Parts start at fixed offsets, so a part that is uploaded twice has the same content.
    async fn flush_buffers(&mut self) -> Result<()> {
        let min_size = self.lease.storage.blobs.get_min_part_size();
        for file_index in 0..self.buffers.len() {
            // Later parts are larger, to stay within S3's 10,000.
            while let size = min_size * (1 + self.uploads[file_index].part_count as usize / 1000)
                && self.buffers[file_index].len() > size
            {
                let bytes = Bytes::copy_from_slice(self.buffers[file_index].drain(..size).as_slice());
                self.upload_part(file_index, bytes).await?;
            }
        }
        Ok(())
    }
}

impl<'a> MultipartWriter<'a> {
    pub fn new(lease: &'a Lease<'a>, MultipartState { mut uploads, pending_bytes }: MultipartState) -> Self {
        uploads.resize(OutputFile::ALL.len(), MultipartUpload::default());
        let buffers = std::array::from_fn(|index| pending_bytes.get(index).map_or_default(|bytes| bytes.to_vec()));
        Self { buffers, lease, uploads, writes: BoundedWriter::new() }
    }

    /// Waits for the parts in flight.
    pub async fn capture_state(&mut self) -> Result<MultipartState> {
        self.collect_etags().await?;
        let pending_bytes = self.buffers.iter().map(|buffer| buffer.clone().into()).collect();
        Ok(MultipartState { uploads: self.uploads.clone(), pending_bytes })
    }

    /// A file that has no upload keeps its whole content in `pending_bytes`.
    pub async fn upload_last_parts(mut self) -> Result<MultipartState> {
        let mut pending_bytes = Vec::from(std::mem::take(&mut self.buffers).map(Bytes::from));
        for (file_index, bytes) in pending_bytes.iter_mut().enumerate() {
            if self.uploads[file_index].id.is_some() && !bytes.is_empty() {
                self.upload_part(file_index, std::mem::take(bytes)).await?;
            }
        }
        self.collect_etags().await?;
        Ok(MultipartState { uploads: self.uploads, pending_bytes })
    }

    async fn upload_part(&mut self, file_index: usize, bytes: Bytes) -> Result<()> {
        let (blobs, upload) = (&self.lease.storage.blobs, &mut self.uploads[file_index]);
        let key = keys::build_output_key(self.lease.run.id, OutputFile::ALL[file_index].get_name());
        let upload_id = match &upload.id {
            Some(id) => id.clone(),
            None => upload.id.insert(retry_port_call(|| blobs.create_upload(&key)).await?).clone(),
        };
        let (number, offset) = (upload.part_count + 1, upload.uploaded_bytes);
        (upload.part_count, upload.uploaded_bytes) = (number, offset + bytes.len() as u64);
        let write = async move {
            let upload_part = || blobs.upload_part(&key, &upload_id, Part { number, offset, bytes: bytes.clone() });
            Ok((file_index, retry_port_call(upload_part).await?))
        };
        self.writes.start_write(write).await
    }

    async fn collect_etags(&mut self) -> Result<()> {
        for (file_index, etag) in self.writes.flush_writes().await? {
            self.uploads[file_index].part_etags.push(etag);
        }
        Ok(())
    }
}

/// Makes the files visible under their names. `state` must come from [`MultipartWriter::upload_last_parts`].
pub(super) async fn publish_files(lease: &Lease<'_>, state: MultipartState, is_table: bool) -> Result<()> {
    let (mut small_files, mut completions) = (Vec::new(), Vec::new());
    for (file, (mut upload, bytes)) in
        OutputFile::ALL.into_iter().zip(state.uploads.into_iter().zip(state.pending_bytes))
    {
        match upload.id.take() {
            Some(upload_id) => completions.push(complete_upload(lease, file, upload_id, upload)),
            None if file == OutputFile::FailedJson && is_table => {}
            None => small_files.push((file.get_name(), bytes)),
        }
    }
    futures::try_join!(futures::future::try_join_all(completions), publish_outputs(lease, small_files)).map(drop)
}

async fn complete_upload(
    lease: &Lease<'_>,
    file: OutputFile,
    upload_id: String,
    upload: MultipartUpload,
) -> Result<()> {
    let (blobs, key) = (&lease.storage.blobs, keys::build_output_key(lease.run.id, file.get_name()));
    // The upload no longer exists if an earlier invocation completed it and then crashed.
    let is_complete = retry_port_call(|| blobs.complete_upload(&key, &upload_id, &upload.part_etags)).await?
        || retry_port_call(|| blobs.find_blob(&key)).await?.is_some_and(|blob| blob.size == upload.uploaded_bytes);
    is_complete.ok_or_else(|| Error::Corrupt(blobs.get_location(&key)))
}
