use fastrand::Rng;
use paceline_engine::Error;
use paceline_engine::ports::SEGMENT_ROWS;
use serde_json::{Map, Value};

use crate::{Case, create_case, decode_batch, format_row_json, load_fixture, write};

const DELIMITERS: [u8; 4] = *b",;\t|";

/// A header, and non-blank rows of text with special characters.
fn generate_table(random: &mut Rng, rows: usize, longest: usize) -> Vec<Vec<String>> {
    const PIECES: [&str; 16] =
        ["a", "007", "é", "€", " ", ",", ";", "\t", "|", "\"", "\n", "\r\n", "\\", "'", "=", "<"];
    let width = random.usize(1..6);
    let mut row = || {
        let mut cell = || (0..random.usize(..longest)).map(|_| PIECES[random.usize(..PIECES.len())]).collect();
        let mut row: Vec<String> = std::iter::repeat_with(&mut cell).take(width).collect();
        row[random.usize(..width)].push('x');
        row
    };
    let header = (b'a'..).take(width).map(|letter| format!("name_{}", char::from(letter))).collect();
    std::iter::once(header).chain(std::iter::repeat_with(&mut row).take(rows)).collect()
}

fn format_json_objects(table: &[Vec<String>]) -> Vec<String> {
    let object =
        |row: &Vec<String>| table[0].iter().cloned().zip(row.iter().cloned().map(Value::from)).collect::<Map<_, _>>();
    table[1..].iter().map(|row| Value::from(object(row)).to_string()).collect()
}

fn format_csv(random: &mut Rng, table: &[Vec<String>], delimiter: u8) -> String {
    use csv::{QuoteStyle, Terminator};
    let mut writer = csv::WriterBuilder::new()
        .delimiter(delimiter)
        .terminator(random.choice([Terminator::CRLF, Terminator::Any(b'\n'), Terminator::Any(b'\r')]).unwrap())
        .quote_style(random.choice([QuoteStyle::Always, QuoteStyle::Necessary, QuoteStyle::NonNumeric]).unwrap())
        .from_writer(Vec::new());
    table.iter().for_each(|row| writer.write_record(row).unwrap());
    let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();
    let title = random.choice(["", "", "\n", "Report\r\n\r\n"]).unwrap();
    format!("{title}{}", if random.bool() { &text } else { text.trim_end_matches(['\r', '\n']) })
}

/// The text in one of the encodings and compressions.
fn encode_randomly(random: &mut Rng, name: &str, text: &str, settings: &str) -> Case {
    let (bytes, encoding) = match random.u8(..6) {
        0 => (write::encode_utf16(text, u16::to_le_bytes), ""),
        1 => (write::encode_utf16(text, u16::to_be_bytes), ""),
        2 => (encoding_rs::WINDOWS_1252.encode(text).0.into(), "encoding = 'windows-1252'\n"),
        3 => (format!("\u{FEFF}{text}").into(), ""),
        _ => (text.into(), ""),
    };
    let case = match random.u8(..4) {
        0 => create_case(&format!("{name}.gz"), write::compress_gzip(&bytes)),
        1 => create_case(&format!("{name}.zst"), write::compress_zstd(&bytes)),
        _ => create_case(name, bytes),
    };
    case.with_settings(&format!("{encoding}{settings}"))
}

fn create_case_per_format(random: &mut Rng, table: &[Vec<String>]) -> [Case; 6] {
    let delimiter = random.choice(DELIMITERS).unwrap();
    let (csv, objects) = (format_csv(random, table, delimiter), format_json_objects(table));
    // A header of one column shows no delimiter.
    let stated = if table[0].len() == 1 { format!("delimiter = '{}'", char::from(delimiter)) } else { String::new() };
    let wrapped = format!(r#"{{"n":1,"data":{{"items":[{}]}},"next":{{}}}}"#, objects.join(",\n"));
    [
        encode_randomly(random, "in.csv", &csv, &stated).with_required_columns(&["name_a"]),
        encode_randomly(random, "in.jsonl", &objects.join("\r\n"), ""),
        encode_randomly(random, "in.json", &format!("[{}]", objects.join(",")), ""),
        encode_randomly(random, "in.json", &wrapped, "path = 'data.items'"),
        create_case("in.xlsx", write::build_xlsx(table.iter().cloned())),
        create_case("in.parquet", write::build_parquet(table.iter().cloned(), table.len() / 3 + 1)),
    ]
}

#[test]
fn any_table_in_any_format_reads_back_equal() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let table = generate_table(random, seed as usize % 9, 6);
        for case in create_case_per_format(random, &table) {
            assert_eq!(case.read_json_rows(), format_json_objects(&table), "seed {seed}: {}", case.name);
        }
    }
}

#[test]
fn csv_without_settings_is_read_correctly_or_refused() {
    let mut refused = 0;
    for seed in 0..2000 {
        let random = &mut Rng::with_seed(seed);
        let table = generate_table(random, seed as usize % 9, 6);
        let delimiter = random.choice(DELIMITERS).unwrap();
        let text = format_csv(random, &table, delimiter).replace("Report", "");
        match create_case("stdin", &text).read_batches_from(None) {
            Ok(batches) => {
                let rows: Vec<String> =
                    batches.into_iter().flat_map(decode_batch).map(|row| format_row_json(&row)).collect();
                assert_eq!(rows, format_json_objects(&table), "seed {seed}: {text:?}");
            }
            // A single column whose values contain delimiters is often ambiguous.
            Err(_) if table[0].len() == 1 => {}
            Err(error) => {
                assert!(error.to_string().contains("delimiter ="), "seed {seed}: {text:?}: {error}");
                refused += 1;
            }
        }
    }
    assert!(refused < 10, "{refused} were refused");
}

#[test]
fn resumed_read_gives_same_batches() {
    // The first two cases are split by row count, and the last by size.
    for (seed, rows, longest) in [(1, 2 * SEGMENT_ROWS, 3), (2, 2 * SEGMENT_ROWS + 1, 3), (4, 100, 20_000)] {
        let random = &mut Rng::with_seed(seed);
        let table = generate_table(random, rows as usize, longest);
        for case in create_case_per_format(random, &table) {
            let whole = case.read_batches_from(None).unwrap();
            assert!(whole.len() > 1 && whole.last().unwrap().position.is_none(), "seed {seed}: {}", case.name);
            for (index, batch) in whole[..whole.len() - 1].iter().enumerate() {
                assert!(batch.position.is_some() && batch.rows.row_count <= SEGMENT_ROWS);
                let resumed = case.read_batches_from(batch.position.clone()).unwrap();
                assert!(resumed == whole[index + 1..], "seed {seed}: {} after portion {index}", case.name);
            }
            let rows = whole.into_iter().flat_map(decode_batch).map(|row| format_row_json(&row));
            assert!(rows.eq(format_json_objects(&table)), "seed {seed}: {}", case.name);
        }
    }
}

#[test]
fn line_numbers_survive_a_resume() {
    let case = create_case("in.csv", format!("a,b\r\n{}1,2,3", "\"x\r\ny\",z\r\n".repeat(20_000)));
    case.assert_refused(&["line 40002"]);
    let valid = create_case("in.csv", &case.bytes[..case.bytes.len() - 2]).read_batches_from(None).unwrap();
    assert!(case.read_batches_from(valid[1].position.clone()).unwrap_err().to_string().contains("line 40002"));
}

/// Set FUZZ_SEEDS for a longer search.
#[test]
fn corrupted_file_gives_valid_rows_or_error() {
    let seeds = std::env::var("FUZZ_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let random = &mut Rng::with_seed(seed);
        let table = generate_table(random, 4, 5);
        let ods = create_case("in.ods", write::build_ods(table.iter().map(|row| write::format_ods_row(row))));
        let others = [ods, load_fixture("values.xls"), load_fixture("values.parquet")];
        for mut case in create_case_per_format(random, &table).into_iter().chain(others) {
            for _ in 0..random.usize(1..4) {
                let (at, byte) =
                    (random.usize(..case.bytes.len()), *random.choice(b"\"\\,;\r\n []{}:0\0\xFF\xFE").unwrap());
                match random.u8(..8) {
                    0 => case.bytes.truncate(at + 1),
                    1 | 2 => case.bytes.insert(at, byte),
                    3 | 4 => case.bytes[at] = random.u8(..),
                    _ => case.bytes[at] = byte,
                }
            }
            case.required_columns.truncate(random.usize(..2));
            case.settings +=
                random.choice(["", "\nbad_rows = 'fail'", "\nquoting = 'backslash'", "\nheader_row = 2"]).unwrap();
            match case.read_batches_from(None) {
                Ok(batches) => batches.into_iter().flat_map(decode_batch).for_each(|row| {
                    assert!(
                        paceline_job::json::validate(format_row_json(&row).as_bytes()).is_ok(),
                        "seed {seed}: {}",
                        case.name
                    );
                }),
                Err(Error::Validation(problem)) => {
                    // Only the Excel and Parquet libraries may panic.
                    let is_library = ["xls", "ods", "parquet"].iter().any(|kind| case.name.contains(kind));
                    assert!(is_library || !problem.message.contains("is invalid"), "seed {seed}: {}", case.name);
                }
                Err(error) => panic!("seed {seed}: {}: {error}", case.name),
            }
        }
    }
}
