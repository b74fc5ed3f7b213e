//! Compressed replies.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use http::header::{CONTENT_ENCODING, HeaderMap};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use super::transport::Chunks;

const CHUNK_BYTES: usize = 32 * 1024;
/// Beyond its first `UNLIMITED_BYTES`, a body may expand by this factor. Ordinary JSON and text stay below 50.
const MAX_EXPANSION: u64 = 250;
const UNLIMITED_BYTES: u64 = 4 << 20;

/// The body, decompressed if the headers say that it needs it.
pub fn decompress_body(chunks: Chunks, headers: &HeaderMap) -> impl Stream<Item = io::Result<Bytes>> + Unpin + use<> {
    // A HEAD response has `Content-Encoding` but no body.
    let encoding = headers.get(CONTENT_ENCODING).filter(|_| !chunks.is_empty());
    let name = encoding.map_or(Vec::new(), |name| name.as_bytes().to_ascii_lowercase());
    if !matches!(&*name, b"gzip" | b"x-gzip" | b"zstd" | b"deflate" | b"br") {
        return chunks.left_stream();
    }
    let compressed_size = Arc::new(AtomicU64::new(0));
    let counter = compressed_size.clone();
    let compressed =
        StreamReader::new(chunks.inspect_ok(move |chunk| _ = counter.fetch_add(chunk.len() as u64, Relaxed)));
    let reader: Box<dyn AsyncRead + Send + Unpin> = match &*name {
        b"zstd" => {
            let mut decoder = ZstdDecoder::new(compressed);
            decoder.multiple_members(true);
            Box::new(decoder)
        }
        b"deflate" => Box::new(ZlibDecoder::new(compressed)),
        b"br" => Box::new(BrotliDecoder::new(compressed)),
        _ => {
            let mut decoder = GzipDecoder::new(compressed);
            decoder.multiple_members(true);
            Box::new(decoder)
        }
    };
    let mut decompressed_size = 0;
    let check_expansion = move |chunk: io::Result<Bytes>| {
        decompressed_size += chunk.as_ref().map_or(0, Bytes::len) as u64;
        if decompressed_size > UNLIMITED_BYTES + compressed_size.load(Relaxed) * MAX_EXPANSION {
            let message = format!(
                "it expands to more than {MAX_EXPANSION} times its compressed size, which is the limit; \
                 headers.Accept-Encoding = \"identity\" requests it uncompressed"
            );
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        chunk
    };
    ReaderStream::with_capacity(reader, CHUNK_BYTES).map(check_expansion).right_stream()
}
