use paceline_engine::Error;
use paceline_engine::ports::PortError;
use paceline_sources::create_file_input_ref;

use crate::bucket::Bucket;
use crate::{create_case, load_fixture, write};

#[test]
fn missing_file_and_directory_have_distinct_errors() {
    let directory = tempfile::tempdir().unwrap();
    assert_eq!(
        create_file_input_ref(&directory.path().join("a.csv"), "a.csv").unwrap_err().message,
        "there is no file a.csv"
    );
    assert_eq!(create_file_input_ref(directory.path(), "data").unwrap_err().message, "data is a directory");
}

#[test]
fn a_file_that_changes_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let (path, case) = (directory.path().join("in.csv"), create_case("in.csv", "a\nb\n"));
    std::fs::write(&path, &case.bytes).unwrap();
    let input_ref = create_file_input_ref(&path, "in.csv").unwrap();
    let read = || case.read_input(input_ref.clone(), Bucket::with_object(Vec::new()), None);
    assert_eq!(read().unwrap(), case.read_batches_from(None).unwrap());
    std::fs::write(&path, "a\nb\nc\n").unwrap();
    assert!(read().unwrap_err().to_string().contains("in.csv changed while it was being read"));
}

#[test]
fn a_replaced_object_is_refused_and_a_failed_read_is_left_to_be_retried() {
    let text = "a,b\n".to_owned() + &"1,2\n".repeat(50_000);
    let archive = create_case("in.csv.gz", write::compress_gzip(text.as_bytes()));
    for case in [create_case("in.csv", &text), archive, load_fixture("values.ods"), load_fixture("values.parquet")] {
        let read = |later_result| {
            let readable_bytes = case.bytes.len() as u64 - 1;
            case.read_input(
                case.create_input_ref(),
                Bucket { readable_bytes, later_result, ..Bucket::with_object(case.bytes.clone()) },
                None,
            )
        };
        assert!(matches!(read(Ok(None)), Err(Error::Validation(problem)) if problem.message.contains("changed")));
        assert!(matches!(read(Err(PortError("slow down".into()))), Err(Error::Port(_))), "{}", case.name);
    }
}

#[test]
fn archives_are_read_whole_or_refused() {
    for pack in [write::compress_gzip, write::compress_zstd] {
        let joined = [pack(b"a\nb\n"), pack(b"c\n")].concat();
        assert_eq!(create_case("stdin", joined).read_json_rows(), [r#"{"a":"b"}"#, r#"{"a":"c"}"#]);
        let packed = pack(b"a,b\n1,2\n3,4\n");
        for length in 4..packed.len() {
            create_case("in.csv.gz", &packed[..length]).assert_refused(&["cut short"]);
        }
    }
}
