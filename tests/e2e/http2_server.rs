//! An HTTP/2 server that writes its frames itself, so that a test decides the fate of each stream.

use std::collections::{HashMap, VecDeque};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use paceline_tests::TestDirectory;

use crate::http_sockets::{create_certificates, create_server_config, read_request, spawn_tcp_server};

const PREFACE_LENGTH: usize = 24;
const FRAME_HEADER_LENGTH: usize = 9;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
/// On SETTINGS and PING, this flag is ACK.
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
/// `:status: 200` in HPACK's static table.
const STATUS_200: u8 = 0x88;

pub const INTERNAL_ERROR: u32 = 2;
pub const REFUSED_STREAM: u32 = 7;
pub const HTTP_1_1_REQUIRED: u32 = 13;

/// What happens to a request that has arrived whole.
pub enum Fate {
    RespondAfter(Duration),
    /// Responds, and ignores every later stream after a GOAWAY with this error code.
    GoAway(u32),
    Reset(u32),
    /// Processes the request, and closes the connection with no response to any open stream.
    Disconnect,
}

#[derive(Default)]
pub struct Log {
    /// The `id` in the body of each request that had its effect.
    pub processed_ids: Vec<usize>,
    pub ignored_count: usize,
    pub connection_count: usize,
    pub http1_request_count: usize,
    /// The most streams that one connection had open.
    pub peak_stream_count: usize,
}

/// Receives the number of the request on its connection, from 1, and the number of that connection's open streams.
type Decide = dyn Fn(usize, usize) -> Fate + Send + Sync;

pub struct Http2Server {
    pub url: String,
    pub log: Arc<Mutex<Log>>,
}

impl Http2Server {
    /// Writes `ca.pem` to `directory`.
    pub fn start(
        directory: &TestDirectory,
        stream_limit: u32,
        decide: impl Fn(usize, usize) -> Fate + Send + Sync + 'static,
    ) -> Self {
        create_certificates(directory);
        let mut config = create_server_config(directory, false);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let (config, log) = (Arc::new(config), Arc::<Mutex<Log>>::default());
        let server_log = log.clone();
        let port = spawn_tcp_server(move |mut socket| {
            let mut connection = rustls::ServerConnection::new(config.clone()).unwrap();
            socket.set_nodelay(true).unwrap();
            if connection.complete_io(&mut socket).is_err() {
                return;
            }
            server_log.lock().unwrap().connection_count += 1;
            let mut stream = rustls::StreamOwned::new(connection, socket);
            if stream.conn.alpn_protocol() == Some(b"h2") {
                let _client_disconnected = serve_streams(&mut stream, stream_limit, &decide, &server_log);
                return;
            }
            while read_request(&mut stream) {
                server_log.lock().unwrap().http1_request_count += 1;
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").unwrap();
            }
        });
        Self { url: format!("https://127.0.0.1:{port}/"), log }
    }

    pub fn get_sorted_ids(&self) -> Vec<usize> {
        let mut ids = self.log.lock().unwrap().processed_ids.clone();
        ids.sort_unstable();
        ids
    }
}

fn write_frame(stream: &mut impl Write, kind: u8, flags: u8, stream_id: u32, payload: &[u8]) -> std::io::Result<()> {
    stream.write_all(
        &[&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream_id.to_be_bytes(), payload].concat(),
    )
}

/// Removes the first frame from `buffer`, if it is whole. Returns its type, flags, stream id and payload.
fn take_frame(buffer: &mut Vec<u8>) -> Option<(u8, u8, u32, Vec<u8>)> {
    let [a, b, c, kind, flags, stream_id @ ..] = *buffer.first_chunk::<FRAME_HEADER_LENGTH>()?;
    let end = FRAME_HEADER_LENGTH + u32::from_be_bytes([0, a, b, c]) as usize;
    let payload = buffer.get(FRAME_HEADER_LENGTH..end)?.to_vec();
    buffer.drain(..end);
    Some((kind, flags, u32::from_be_bytes(stream_id), payload))
}

fn serve_streams(
    stream: &mut rustls::StreamOwned<rustls::ServerConnection, TcpStream>,
    stream_limit: u32,
    decide: &Decide,
    log: &Mutex<Log>,
) -> std::io::Result<()> {
    write_frame(stream, SETTINGS, 0, 0, &[&[0, 3], &stream_limit.to_be_bytes()[..]].concat())?;
    write_frame(stream, WINDOW_UPDATE, 0, 0, &(1_u32 << 30).to_be_bytes())?;
    stream.read_exact(&mut [0; PREFACE_LENGTH])?;
    stream.sock.set_read_timeout(Some(Duration::from_millis(2)))?;
    let (mut buffer, mut bodies, mut due) = (Vec::new(), HashMap::<u32, Vec<u8>>::new(), VecDeque::new());
    let (mut request_count, mut last_stream_id) = (0, u32::MAX);
    loop {
        while let Some((_, stream_id)) = due.pop_front_if(|(time, _)| *time <= Instant::now()) {
            write_frame(stream, HEADERS, END_HEADERS | END_STREAM, stream_id, &[STATUS_200])?;
        }
        let mut chunk = [0; 16_384];
        match stream.read(&mut chunk) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            length => buffer.extend(&chunk[..length?]),
        }
        while let Some((kind, flags, stream_id, payload)) = take_frame(&mut buffer) {
            match (kind, flags & END_STREAM) {
                (SETTINGS, 0) => write_frame(stream, SETTINGS, END_STREAM, 0, &[])?,
                (PING, 0) => write_frame(stream, PING, END_STREAM, 0, &payload)?,
                (DATA, _) => bodies.entry(stream_id).or_default().extend(payload),
                _ => {}
            }
            let Some(body) = (kind == DATA && flags & END_STREAM != 0).then(|| bodies.remove(&stream_id)).flatten()
            else {
                continue;
            };
            let mut log = log.lock().unwrap();
            if stream_id > last_stream_id {
                log.ignored_count += 1;
                continue;
            }
            request_count += 1;
            log.peak_stream_count = log.peak_stream_count.max(due.len() + 1);
            let fate = decide(request_count, due.len() + 1);
            if !matches!(fate, Fate::Reset(REFUSED_STREAM | HTTP_1_1_REQUIRED)) {
                let body: serde_json::Value = serde_json::from_slice(&body).unwrap();
                log.processed_ids.push(body["id"].as_str().unwrap().parse().unwrap());
            }
            match fate {
                Fate::RespondAfter(delay) => due.push_back((Instant::now() + delay, stream_id)),
                Fate::GoAway(code) => {
                    last_stream_id = stream_id;
                    write_frame(stream, GOAWAY, 0, 0, &[stream_id, code].map(u32::to_be_bytes).concat())?;
                    due.push_back((Instant::now(), stream_id));
                }
                Fate::Reset(code) => write_frame(stream, RST_STREAM, 0, stream_id, &code.to_be_bytes())?,
                Fate::Disconnect => return Ok(()),
            }
        }
    }
}
