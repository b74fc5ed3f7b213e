//! Times each format's reader, and measures its memory on 1 GB. Needs Linux, and 1.1 GB free in the temporary directory.
//!
//!     cargo run --release -p paceline-sources --example intake_speed

#[path = "../tests/formats/bucket.rs"]
mod bucket;
#[path = "../tests/formats/write.rs"]
mod write;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use paceline_engine::ports::{InputReader, ReadRequest};
use paceline_sources::{FileReader, create_file_input_ref};
use serde::{Deserialize, Serialize};

const HEADER: [&str; 5] = ["id", "email", "name", "plan", "note"];
const BARE: &str = "bare.csv";
/// Each file's name says how it is written and read.
const FILES: [&str; 10] = [
    BARE,
    "rows.csv",
    "utf16.csv",
    "rows.csv.gz",
    "rows.csv.zst",
    "rows.jsonl",
    "rows.json",
    "rows.parquet",
    "rows.xlsx",
    "rows.ods",
];

/// CPU time varies less than elapsed time on a busy machine.
#[derive(Serialize, Deserialize)]
struct Measurement {
    rows: u64,
    seconds: f64,
    cpu_seconds: f64,
    peak_bytes: f64,
}

fn main() {
    // Each measurement has a process of its own, so that the peak memory is its alone.
    if let Some(path) = std::env::args().nth(1) {
        return println!("{}", serde_json::to_string(&measure_read(Path::new(&path))).unwrap());
    }
    let directory = tempfile::tempdir().unwrap();
    println!("{:<14}{:>10}{:>7}{:>12}{:>12}{:>9}", "file", "rows", "MB", "rows/s", "rows/CPU s", "peak MB");
    let sizes = [100_000, 1_000_000].into_iter().flat_map(|rows| FILES.map(|name| (name, rows)));
    let gigabytes = [(BARE, 12_000_000), ("rows.csv", 12_000_000), ("rows.jsonl", 8_000_000), ("rows.json", 8_000_000)];
    for (name, rows) in sizes.chain(gigabytes) {
        let path = directory.path().join(name);
        generate_file(name, rows, &mut BufWriter::new(File::create(&path).unwrap()));
        let measurements = (0..if rows > 100_000 { 1 } else { 3 }).map(|_| measure_in_subprocess(&path));
        let best = measurements.min_by(|a, b| a.cpu_seconds.total_cmp(&b.cpu_seconds)).unwrap();
        assert_eq!(best.rows, rows);
        let (size, peak) = (path.metadata().unwrap().len() as f64 / 1e6, best.peak_bytes / 1e6);
        let [by_clock, by_cpu] = [best.seconds, best.cpu_seconds].map(|seconds| rows as f64 / seconds);
        println!("{name:<14}{rows:>10}{size:>7.0}{by_clock:>12.0}{by_cpu:>12.0}{peak:>9.0}");
        std::fs::remove_file(path).unwrap();
    }
}

fn measure_in_subprocess(path: &Path) -> Measurement {
    let output = Command::new(std::env::current_exe().unwrap()).arg(path).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn measure_read(path: &Path) -> Measurement {
    // Its thread must still be there when the processor time is added up.
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let (name, start) = (path.file_name().unwrap().to_str().unwrap(), Instant::now());
    let rows = if name == BARE { run_bare_csv_loop(path) } else { runtime.block_on(count_intake_rows(path, name)) };
    let seconds = start.elapsed().as_secs_f64();
    // The kernel brings a running thread's time up to date when it sleeps.
    std::thread::sleep(Duration::from_millis(1));
    let threads = std::fs::read_dir("/proc/self/task").expect("this needs Linux");
    let nanos: f64 = threads.map(|thread| parse_number_after("", &thread.unwrap().path().join("schedstat"))).sum();
    let peak_bytes = parse_number_after("VmHWM:", Path::new("/proc/self/status")) * 1024.0;
    Measurement { rows, seconds, cpu_seconds: nanos / 1e9, peak_bytes }
}

fn parse_number_after(label: &str, file: &Path) -> f64 {
    let text = std::fs::read_to_string(file).unwrap();
    text.split_once(label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn run_bare_csv_loop(path: &Path) -> u64 {
    let (mut reader, mut record) = (csv::Reader::from_path(path).unwrap(), csv::ByteRecord::new());
    std::iter::from_fn(|| reader.read_byte_record(&mut record).unwrap().then_some(1)).sum()
}

async fn count_intake_rows(path: &Path, name: &str) -> u64 {
    let input = create_file_input_ref(path, name).unwrap();
    let request = ReadRequest { input, settings: Default::default(), required_columns: Vec::new(), position: None };
    let files = FileReader::new(Arc::new(bucket::Bucket::with_object(Vec::new())));
    files
        .read_batches(request)
        .try_fold(0, async |rows, batch| Ok(rows + u64::from(batch.rows.row_count)))
        .await
        .unwrap()
}

fn build_row(number: u64) -> Vec<String> {
    let plan = ["free", "pro", "team"][number as usize % 3];
    let note = format!("Joined in week {}, by referral", number % 52);
    vec![format!("{number:08}"), format!("user{number}@example.com"), format!("Zoë {number}"), plan.into(), note]
}

fn generate_file(name: &str, rows: u64, out: &mut impl Write) {
    let table = || std::iter::once(HEADER.map(String::from).to_vec()).chain((0..rows).map(build_row));
    let in_memory = || {
        let mut csv = Vec::new();
        write_csv(table(), &mut csv);
        String::from_utf8(csv).unwrap()
    };
    let bytes = match name {
        BARE | "rows.csv" => return write_csv(table(), out),
        "rows.jsonl" => return write_json(rows, ["", "\n", "\n"], out),
        "rows.json" => return write_json(rows, ["[", ",", "]"], out),
        "utf16.csv" => write::encode_utf16(&in_memory(), u16::to_le_bytes),
        "rows.csv.gz" => write::compress_gzip(in_memory().as_bytes()),
        "rows.csv.zst" => write::compress_zstd(in_memory().as_bytes()),
        "rows.parquet" => write::build_parquet(table(), 100_000),
        "rows.xlsx" => write::build_xlsx(table()),
        _ => write::build_ods(table().map(|row| write::format_ods_row(&row))),
    };
    out.write_all(&bytes).unwrap();
}

fn write_csv(table: impl Iterator<Item = Vec<String>>, out: impl Write) {
    let mut writer = csv::Writer::from_writer(out);
    table.for_each(|row| writer.write_record(row).unwrap());
}

fn write_json(rows: u64, [open, between, close]: [&str; 3], out: &mut impl Write) {
    for number in 0..rows {
        let object: indexmap::IndexMap<&str, String> = HEADER.into_iter().zip(build_row(number)).collect();
        out.write_all(if number == 0 { open } else { between }.as_bytes()).unwrap();
        serde_json::to_writer(&mut *out, &object).unwrap();
    }
    out.write_all(close.as_bytes()).unwrap();
}
