//! Statement parameters and returned values. The server performs every type conversion.

use std::error::Error;

use bytes::{Bytes, BytesMut};
use minijinja::value::ValueKind;
use paceline_job::{Compiler, Expr, Problem, Scope, Text, Value, json, value_to_text};
use tokio_postgres::types::{Format, FromSql, IsNull, Kind, ToSql, Type, to_sql_checked};

type Conversion<T> = Result<T, Box<dyn Error + Sync + Send>>;

/// A statement's parameter, sent as text.
#[derive(Debug)]
pub enum Param {
    Null,
    /// A literal that the server parses as the parameter's type.
    Text(String),
    /// Like `Text`, except that a `json` or `jsonb` parameter receives it as a JSON string.
    String(String),
    /// JSON, unless the parameter is an array.
    List(Bytes),
}

/// The statement, which may use vars but nothing from a row.
pub fn compile_sql(sql: &Text, compiler: &mut Compiler<'_>) -> Result<String, Problem> {
    let text = compiler.constant(sql).map_err(|problem| match problem.message.contains("no variable") {
        true => problem.help("values never go into the SQL: write $1 here, and the value in `params`"),
        false => problem,
    })?;
    Ok(text.trim().trim_end_matches(';').to_owned())
}

pub fn evaluate_params(exprs: &[Expr], scope: &Scope) -> Result<Vec<Param>, String> {
    let evaluate = |expr: &Expr| {
        let value = expr.eval(scope)?;
        let is_json_text =
            |text: &str| text.trim_start().starts_with(['{', '[']) || expr.get_source().ends_with("tojson");
        match value.kind() {
            ValueKind::None => Ok(Param::Null),
            ValueKind::Seq | ValueKind::Iterable => json::to_bytes(&value).map(Param::List),
            _ if let Some(text) = value.as_str().filter(|text| !is_json_text(text)) => {
                Ok(Param::String(text.to_owned()))
            }
            _ => value_to_text(&value).map(|text| Param::Text(text.into_owned())),
        }
    };
    exprs.iter().map(evaluate).collect()
}

/// The statement and its values, for a dry run.
pub fn describe_statement(sql: &str, params: &[Param]) -> String {
    let line = |(param, number): (&Param, usize)| match param {
        Param::Null => format!("\n${number} = NULL"),
        Param::Text(text) | Param::String(text) => format!("\n${number} = '{}'", text.replace('\'', "''")),
        Param::List(json) => format!("\n${number} = {}", String::from_utf8_lossy(json)),
    };
    sql.to_owned() + &params.iter().zip(1..).map(line).collect::<String>()
}

pub fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Param {
    pub fn get_size(&self) -> usize {
        match self {
            Param::Null => 0,
            Param::Text(text) | Param::String(text) => text.len(),
            Param::List(json) => json.len(),
        }
    }
}

impl ToSql for Param {
    fn to_sql(&self, ty: &Type, out: &mut BytesMut) -> Conversion<IsNull> {
        match (self, ty.kind()) {
            (Param::Null, _) => return Ok(IsNull::Yes),
            (_, Kind::Domain(inner)) => return self.to_sql(inner, out),
            (Param::String(text), _) if matches!(*ty, Type::JSON | Type::JSONB) => {
                out.extend_from_slice(serde_json::to_string(text)?.as_bytes());
            }
            (Param::Text(text) | Param::String(text), _) => out.extend_from_slice(text.as_bytes()),
            (Param::List(list), Kind::Array(_)) => {
                out.extend_from_slice(format_array_literal(&json::read_value(list))?.as_bytes())
            }
            (Param::List(list), _) => out.extend_from_slice(list),
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

fn format_array_literal(value: &Value) -> Conversion<String> {
    Ok(match value.kind() {
        ValueKind::None => "NULL".into(),
        ValueKind::Seq => {
            let elements = value.try_iter()?.map(|element| format_array_literal(&element));
            format!("{{{}}}", elements.collect::<Conversion<Vec<_>>>()?.join(","))
        }
        _ => format!("\"{}\"", value_to_text(value)?.replace('\\', "\\\\").replace('"', "\\\"")),
    })
}

/// A value of any type in PostgreSQL's binary form, which can be sent back as it came.
#[derive(Debug)]
pub struct BinaryValue<'a>(&'a [u8]);

impl<'a> FromSql<'a> for BinaryValue<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Conversion<Self> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl ToSql for BinaryValue<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Conversion<IsNull> {
        out.extend_from_slice(self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
