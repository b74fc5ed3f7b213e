use crate::{create_case, load_fixture};

#[test]
fn values_keep_their_type_and_every_digit() {
    let values = concat!(
        r#"{"id":18446744073709551615,"zip":"00731","price":-0.50,"whole":12,"ratio":0.1,"day":"2021-01-01","#,
        r#""time":"09:30:00","local":"2021-01-01T13:45:30.123456789","utc":"2021-01-01T13:45:30.123456Z","#,
        r#""uuid":"00000000-0000-0000-0000-000000000001","bytes":"/wA=","#,
        r#""list":["2021-01-01T13:45:30.123456789",null],"group":{"a":1,"b":["x"]},"map":{"1":"one"}}"#,
    );
    let nulls = concat!(
        r#"{"id":null,"zip":null,"price":null,"whole":null,"ratio":"NaN","day":null,"time":null,"local":null,"#,
        r#""utc":null,"uuid":null,"bytes":null,"list":[],"group":null,"map":null}"#,
    );
    assert_eq!(load_fixture("values.parquet").read_json_rows(), [values, nulls]);
    assert_eq!(
        load_fixture("int96.parquet").read_json_rows(),
        [r#"{"local":"2021-01-01T13:45:30.123456789Z"}"#, r#"{"local":null}"#]
    );
}

#[test]
fn truncated_file_is_refused() {
    let bytes = load_fixture("values.parquet").bytes;
    create_case("in.parquet", &bytes[..bytes.len() - 1]).assert_refused(&["in.parquet is damaged or cut short"]);
}
