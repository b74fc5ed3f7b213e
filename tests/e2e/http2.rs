//! The `http` step over HTTP/2: which failures leave a row in doubt, and which do not.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use paceline_tests::TestDirectory;
use serde_json::Value;

use crate::http_sockets::write_job;
use crate::http2_server::{Fate, HTTP_1_1_REQUIRED, Http2Server, INTERNAL_ERROR, REFUSED_STREAM};

const RESPOND: Fate = Fate::RespondAfter(Duration::ZERO);

fn run_job(directory: &TestDirectory, server: &Http2Server, keys: &str, row_count: usize) -> Value {
    write_job(directory, &server.url, &format!("ca = 'ca.pem'\n{keys}"), row_count);
    directory.run_job().parse_json()
}

#[track_caller]
fn assert_each_row_sent_once(summary: &Value, server: &Http2Server, row_count: usize) {
    assert_eq!((&summary["ok"], &summary["resent"]), (&row_count.into(), &0.into()), "{summary}");
    assert_eq!(server.get_sorted_ids(), Vec::from_iter(1..=row_count));
}

#[test]
fn requests_share_one_connection() {
    let directory = TestDirectory::new();
    let server = Http2Server::start(&directory, 128, |_, _| Fate::RespondAfter(Duration::from_millis(20)));
    assert_each_row_sent_once(&run_job(&directory, &server, "concurrency = 16", 600), &server, 600);
    let log = server.log.lock().unwrap();
    assert!(log.connection_count < 10 && log.peak_stream_count > 8, "{} connections", log.connection_count);
}

#[test]
fn streams_beyond_a_goaway_are_sent_again_without_doubt() {
    for error_code in [0, INTERNAL_ERROR] {
        let directory = TestDirectory::new();
        let decide = move |number, _| if number == 50 { Fate::GoAway(error_code) } else { RESPOND };
        let server = Http2Server::start(&directory, 128, decide);
        assert_each_row_sent_once(&run_job(&directory, &server, "concurrency = 16", 2000), &server, 2000);
        assert!(server.log.lock().unwrap().ignored_count > 0, "no stream was beyond a GOAWAY");
    }
}

#[test]
fn a_refused_stream_is_sent_again_without_doubt() {
    let directory = TestDirectory::new();
    let decide = |number, _| if number % 3 == 0 { Fate::Reset(REFUSED_STREAM) } else { RESPOND };
    let server = Http2Server::start(&directory, 128, decide);
    assert_each_row_sent_once(&run_job(&directory, &server, "", 300), &server, 300);
}

#[test]
fn a_server_that_refuses_every_stream_leaves_rows_pending() {
    let directory = TestDirectory::new();
    let server = Http2Server::start(&directory, 128, |_, _| Fate::Reset(REFUSED_STREAM));
    assert_eq!(run_job(&directory, &server, "retry.attempts = 1", 5)["pending"], 5);
}

#[test]
fn no_request_waits_behind_a_low_stream_limit() {
    for stream_limit in [1, 4] {
        let directory = TestDirectory::new();
        // A request that waited for a stream would time out.
        let server = Http2Server::start(&directory, stream_limit, |_, _| Fate::RespondAfter(Duration::from_secs(5)));
        assert_each_row_sent_once(&run_job(&directory, &server, "concurrency = 16\ntimeout = '9s'", 16), &server, 16);
        assert!(server.log.lock().unwrap().peak_stream_count <= stream_limit as usize);
    }
}

#[test]
fn a_lost_connection_leaves_only_its_open_streams_in_doubt() {
    let (directory, has_disconnected) = (TestDirectory::new(), AtomicBool::new(false));
    let server = Http2Server::start(&directory, 128, move |_, open_count| {
        match open_count >= 12 && !has_disconnected.swap(true, SeqCst) {
            true => Fate::Disconnect,
            false => Fate::RespondAfter(Duration::from_millis(200)),
        }
    });
    run_job(&directory, &server, "concurrency = 16", 200);
    let (ok, in_doubt) = (directory.get_rows_with_status("ok"), directory.get_rows_with_status("in_doubt"));
    assert!((12..=16).contains(&in_doubt.len()) && ok.len() + in_doubt.len() == 200, "{in_doubt:?}");
    let ids = server.get_sorted_ids();
    assert!(ids.is_sorted_by(|a, b| a < b), "a request was repeated");
    assert!(ok.iter().all(|row| ids.contains(row)));
}

#[test]
fn any_other_reset_leaves_its_row_in_doubt() {
    let directory = TestDirectory::new();
    let decide = |number, _| if number == 5 { Fate::Reset(INTERNAL_ERROR) } else { RESPOND };
    let server = Http2Server::start(&directory, 128, decide);
    assert_eq!(run_job(&directory, &server, "", 9)["in_doubt"], 1);
    assert_eq!(server.get_sorted_ids(), Vec::from_iter(1..=9));
}

#[test]
fn http1_is_used_if_the_server_requires_it_or_the_job_sets_the_host() {
    for keys in ["", "headers.Host = 'other.example.com'"] {
        let directory = TestDirectory::new();
        let fate = move |_, _| if keys.is_empty() { Fate::Reset(HTTP_1_1_REQUIRED) } else { RESPOND };
        let server = Http2Server::start(&directory, 128, fate);
        assert_eq!(run_job(&directory, &server, keys, 40)["ok"], 40);
        assert_eq!(server.log.lock().unwrap().http1_request_count, 40);
    }
}
