//! Turns a command's arguments into a job, and an input that is pinned and hashed.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use paceline_aws::Aws;
use paceline_engine::ports::{Object, ObjectStore};
use paceline_engine::{InputRef, Result, StartOptions, StartRequest};
use paceline_job::{Job, Problem};
use tempfile::NamedTempFile;

use crate::args::JobArgs;
use crate::context::{Backend, CommandContext};

/// Where in a stack's work bucket the copies of local inputs are.
pub const UPLOADED_INPUT_PREFIX: &str = "inputs/";

pub struct ResolvedInput {
    pub input: InputRef,
    path: Option<String>,
    content_hash: String,
    /// A pipe can be read only once, so it is copied to a file that lasts as long as the command.
    spool_file: Option<NamedTempFile>,
}

pub fn read_job(path: &Path) -> Result<Job, Problem> {
    let mut text = String::new();
    let result = File::open(path).and_then(|file| file.take(1 << 20).read_to_string(&mut text));
    let help = "a job is a TOML file in UTF-8; `paceline init INPUT` writes one";
    result.map_err(|error| Problem::new(format!("cannot read the job {}: {error}", path.display())).help(help))?;
    Job::parse(&path.to_string_lossy(), &text)
}

/// Checks the job, then resolves its input. The returned spool file must be kept until intake has read it.
pub async fn build_start_request(
    context: &CommandContext,
    args: &JobArgs,
    options: StartOptions,
) -> Result<(StartRequest, Option<NamedTempFile>)> {
    let is_pushed = matches!(context.backend, Backend::Stack(_))
        && !args.job.is_file()
        && args.job.extension().is_none_or(|extension| extension != "toml");
    let job = if is_pushed {
        context.engine.load_pushed_job(&args.job.to_string_lossy()).await?
    } else {
        read_job(&args.job)?
    };
    let vars = job.resolve_vars(&args.vars)?;
    context.engine.compile_job(&job, &vars).await?;
    let ResolvedInput { input, path, content_hash, spool_file } = match (&args.input, job.get_source()) {
        (Some(name), _) => resolve_input(&context.aws, name).await?,
        (None, Some(_)) => ResolvedInput {
            input: InputRef::Source,
            path: Some("[source]".into()),
            content_hash: String::new(),
            spool_file: None,
        },
        (None, None) => {
            let problem = Problem::new(format!("{} has no input", job.file));
            return Err(problem.help("name a file after the job, or give the job a [source]").into());
        }
    };
    Ok((StartRequest { job, vars, input, input_path: path, content_hash: Some(content_hash), options }, spool_file))
}

/// A stack cannot read a file on this machine, so the request gets an uploaded copy.
pub async fn upload_local_input(context: &CommandContext, request: &mut StartRequest) -> Result<()> {
    if let (Backend::Stack(stack), InputRef::File { name, path, .. }) = (&context.backend, &request.input) {
        let key = format!("{UPLOADED_INPUT_PREFIX}{}", request.content_hash.as_deref().unwrap_or_default());
        context
            .aws
            .upload_file(&stack.work_bucket, &key, File::open(path).map_err(to_input_read_problem(name))?)
            .await?;
        request.input =
            InputRef::Object { name: name.clone(), object: get_object(&context.aws, &stack.work_bucket, &key).await? };
    }
    Ok(())
}

/// `name` is a path, an S3 URL, or `-` for standard input.
pub async fn resolve_input(aws: &Aws, name: &str) -> Result<ResolvedInput> {
    if let Some((bucket, key)) = name.strip_prefix("s3://").and_then(|location| location.split_once('/')) {
        let object = get_object(aws, bucket, key).await?;
        let (content_hash, input) = (object.etag.clone(), InputRef::Object { name: name.to_owned(), object });
        return Ok(ResolvedInput { input, path: Some(name.to_owned()), content_hash, spool_file: None });
    }
    let is_pipe =
        name == "-" || std::fs::metadata(name).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir());
    let spool_file =
        is_pipe.then(|| spool_pipe_to_temporary_file(name)).transpose().map_err(to_input_read_problem(name))?;
    let path = spool_file.as_ref().map_or(Path::new(name), NamedTempFile::path);
    let input = paceline_sources::create_file_input_ref(path, if name == "-" { "stdin" } else { name })?;
    let hash = File::open(path).and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
    let content_hash = hash.map_err(to_input_read_problem(name))?.to_hex()[..32].to_owned();
    let path = path.canonicalize().ok().filter(|_| !is_pipe).map(|path| path.display().to_string());
    Ok(ResolvedInput { input, path, content_hash, spool_file })
}

async fn get_object(aws: &Aws, bucket: &str, key: &str) -> Result<Object> {
    Ok(aws
        .find_object(bucket, key)
        .await?
        .ok_or_else(|| Problem::new(format!("there is no object s3://{bucket}/{key}")))?)
}

fn to_input_read_problem(name: &str) -> impl FnOnce(io::Error) -> Problem {
    move |error| Problem::new(format!("cannot read {name}: {error}"))
}

fn spool_pipe_to_temporary_file(name: &str) -> io::Result<NamedTempFile> {
    let mut spool_file = NamedTempFile::new()?;
    match name {
        "-" => io::copy(&mut io::stdin().lock(), &mut spool_file)?,
        _ => io::copy(&mut File::open(name)?, &mut spool_file)?,
    };
    Ok(spool_file)
}
