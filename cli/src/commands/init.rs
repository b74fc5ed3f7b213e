//! Writes a commented starter job with the input's own columns.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use futures::TryStreamExt;
use paceline_aws::Aws;
use paceline_engine::ports::{InputReader, ReadRequest};
use paceline_engine::{Error, Result};
use paceline_job::{Problem, spec};
use serde_json::json;

use crate::args::CommonArgs;
use crate::exit_code::EXIT_SUCCESS;
use crate::{input, terminal};

#[derive(clap::Args)]
pub struct Args {
    input: Option<String>,
    /// The file to write
    #[arg(long, default_value = "job.toml", value_name = "FILE")]
    job: PathBuf,
    /// The input's encoding, if it is not UTF-8
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// The workbook's sheet, if it has several
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
}

pub async fn write_starter_job(common: &CommonArgs, args: &Args) -> Result<u8> {
    let columns = match &args.input {
        Some(name) => read_header(name, args).await?,
        None => vec!["Email".into(), "Name".into()],
    };
    let options = [("encoding", &args.encoding), ("sheet", &args.sheet)].into_iter();
    let settings: String = options
        .filter_map(|(key, value)| {
            Some(format!(
                "{key} = {}
",
                json!(value.as_ref()?)
            ))
        })
        .collect();
    let input_settings = if settings.is_empty() {
        settings
    } else {
        format!(
            "
[input]
{settings}"
        )
    };
    let (text, job_path) = (build_starter_job(&columns) + &input_settings, args.job.display());
    let result = std::fs::File::create_new(&args.job).and_then(|mut file| file.write_all(text.as_bytes()));
    result.map_err(|error| {
        Problem::new(format!("cannot write {job_path}: {error}")).help("name another file with --job FILE")
    })?;
    if common.json {
        terminal::print_json(&json!({ "job": args.job, "columns": columns }));
    } else {
        let input = args.input.as_deref().unwrap_or("INPUT");
        terminal::print_line(format!(
            "Wrote {job_path}. Put your API's URL and rate in it, then try it:\n  paceline run {job_path} {input} --dry-run"
        ));
    }
    Ok(EXIT_SUCCESS)
}

async fn read_header(input_name: &str, args: &Args) -> Result<Vec<String>> {
    let aws = Aws::new();
    let resolved = input::resolve_input(&aws, input_name).await?;
    // Only the header matters here. A run reports the bad rows.
    let settings = spec::Input {
        encoding: args.encoding.clone(),
        sheet: args.sheet.clone(),
        bad_rows: spec::BadRows::Fail,
        hidden_rows: Some(spec::SkipOrKeep::Keep),
        total_rows: Some(spec::SkipOrKeep::Keep),
        footer_rows: Some(spec::SkipOrKeep::Keep),
        ..Default::default()
    };
    let request = ReadRequest { input: resolved.input.clone(), settings, required_columns: Vec::new(), position: None };
    let first_batch = paceline_sources::FileReader::new(Arc::new(aws)).read_batches(request).try_next().await;
    Ok(first_batch.map_err(add_init_options_to_help)?.map_or_default(|batch| batch.columns))
}

/// The reader suggests `[input]` settings, but there is no job yet.
fn add_init_options_to_help(error: Error) -> Error {
    let Error::Validation(mut problem) = error else { return error };
    if let Some(help) = &mut problem.help
        && let Some(setting) = ["sheet", "encoding"].into_iter().find(|setting| help.contains(&format!("{setting} = ")))
    {
        *help += &format!("\nfor `init`, give it as --{setting} NAME");
    }
    problem.into()
}

fn build_starter_job(columns: &[String]) -> String {
    // A JSON string is also a valid TOML string and Jinja string.
    let quote = |text: &str| json!(text).to_string();
    let is_identifier = |name: &str| {
        name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let format_field = |name: &String| match name {
        _ if is_identifier(name) => format!("{name} = \"{{{{ row.{name} }}}}\"\n"),
        _ if name.contains(['\'', '\\']) => {
            format!("{} = {}\n", quote(name), quote(&format!("{{{{ row[{}] }}}}", quote(name))))
        }
        _ => format!("{} = {}\n", quote(name), quote(&format!("{{{{ row['{name}'] }}}}"))),
    };
    let key = columns.iter().find(|name| ["id", "email"].contains(&name.to_lowercase().as_str())).or(columns.first());
    include_str!("starter.toml").replace("KEY_COLUMN", &quote(key.map_or("id", String::as_str)))
        + &columns.iter().map(format_field).collect::<String>()
}
