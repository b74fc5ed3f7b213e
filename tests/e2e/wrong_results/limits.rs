//! Small inputs and responses that expand to a huge size.

use std::io::Write;
use std::sync::Arc;

use paceline_tests::{MockApi, Output, Process, Response, TestDirectory, get_executable_path};
use parquet::data_type::BoolType;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::workbooks::{build_xlsx, format_row};
use super::{assert_row_error, create_directory};

fn run_with_memory_limit(directory: &TestDirectory, input: &str) -> Output {
    let mut command = directory.create_command("sh");
    command.args(["-c", r#"ulimit -d 524288 && exec "$0" run job.toml "$1" --out out"#]);
    Process::spawn(command.arg(get_executable_path("paceline")).arg(input)).wait()
}

fn run_on_input(content: Vec<u8>) -> Output {
    let directory = TestDirectory::new();
    directory.write_file("job.toml", "[[steps]]\ntype = 'filter'\nkeep = 'false'");
    directory.write_file("input", content);
    run_with_memory_limit(&directory, "input")
}

/// A Parquet file with a list of booleans of each of `lengths`.
fn build_parquet_lists(lengths: &[usize]) -> Vec<u8> {
    let schema = Arc::new(parse_message_type("message rows { repeated boolean flags; }").unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    for &length in lengths {
        let (definition_levels, mut repetition_levels) = (vec![1; length], vec![1; length]);
        repetition_levels[0] = 0;
        column
            .typed::<BoolType>()
            .write_batch(&vec![false; length], Some(&definition_levels), Some(&repetition_levels))
            .unwrap();
    }
    column.close().unwrap();
    group.close().unwrap();
    file.into_inner().unwrap()
}

#[test]
fn parquet_list_is_limited_for_each_row() {
    let lengths: Vec<usize> = (1..100).collect();
    run_on_input(build_parquet_lists(&[&lengths[..], &[10_000_000], &lengths].concat()))
        .assert_exit_code(2)
        .assert_output_contains("256 MiB");
    run_on_input(build_parquet_lists(&[&lengths[..], &[1500; 1500]].concat())).assert_exit_code(0);
}

#[test]
fn workbook_expansion_is_limited() {
    let (header, shared_cell) = (format_row("", &["text"]), format_row("", &[r#"<c t="s"><v>0</v></c>"#]));
    for (rows, shared_strings, expected) in [
        (format_row("", &[&"x".repeat(40 << 20)]), String::new(), "cells of 16 MiB"),
        (String::new(), "<si><t>a</t></si>".repeat(8_000_000), "100 times its size"),
        (shared_cell.repeat(860), format!("<si><t>{}</t></si>", "x".repeat(1 << 20)), "1000 times its size"),
    ] {
        run_on_input(build_xlsx(&format!("{header}{rows}"), "", &shared_strings))
            .assert_exit_code(2)
            .assert_output_contains(expected);
    }
}

#[test]
fn response_expansion_is_limited() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all("0,".repeat(1 << 19).as_bytes()).unwrap();
    let gzip_megabyte = encoder.finish().unwrap();
    for (keys, megabytes) in [("root = 'files'\nsave = 'reply'", 800), ("output = 'reply.body | length'", 15)] {
        let body = gzip_megabyte.repeat(megabytes);
        let api = MockApi::new(move |_| Response::new(200, body.clone()).with_header("content-encoding", "gzip"));
        let directory = create_directory(&api, &format!("method = 'GET'\n{keys}"), "a\nb\n");
        run_with_memory_limit(&directory, "rows.csv").assert_exit_code(3);
        assert_row_error(&directory, 1, "250 times its compressed size");
        assert!(api.get_request_count() == 1 && !directory.get_path("files/reply").exists());
    }
}
