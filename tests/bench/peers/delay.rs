//! Responds to each request after 50 ms: `delay PORT`. `GET /count` has the format of nginx's `stub_status`.
//!
//! The timers of Node and nginx add 1 to 2 ms, which limits even wrk to about 95% of concurrency divided by latency.
//! `thread::sleep` adds a tenth of that.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

static REQUEST_COUNT: AtomicU64 = AtomicU64::new(0);

fn main() -> io::Result<()> {
    let port = std::env::args().nth(1).unwrap_or_default();
    for socket in TcpListener::bind(format!("127.0.0.1:{port}"))?.incoming().flatten() {
        std::thread::spawn(move || serve_connection(&socket));
    }
    Ok(())
}

fn serve_connection(mut socket: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(socket);
    loop {
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(request_line) = head.first() else { return Ok(()) };
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        reader.read_exact(&mut vec![0; length.unwrap_or(0)])?;
        let count = REQUEST_COUNT.fetch_add(1, Ordering::Relaxed) + 1;
        let body =
            if request_line.starts_with("GET /count") { format!("\n\n0 0 {count}") } else { r#"{"ok":true}"#.into() };
        let response =
            format!("HTTP/1.1 200 OK\r\nconnection: keep-alive\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        std::thread::sleep(Duration::from_millis(50));
        socket.write_all(response.as_bytes())?;
    }
}
