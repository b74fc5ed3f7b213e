//! Writes a run's output files to a directory. Each appears whole or not at all, and no user's file is lost.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

use paceline_engine::ports::{BlobMetadata, PortError};
use paceline_engine::{Engine, InputRef, OutputFile, Result, RowStatus, RunRecord, RunState, Summary};
use paceline_job::Problem;
use paceline_local::{OutputDirectory, PreservedFile, StagedOutput};

use crate::context::{Backend, CommandContext};
use crate::terminal;

const DOWNLOAD_RANGE_BYTES: u64 = 8 << 20;
const COPY_BUFFER_BYTES: usize = 256 << 10;

/// Fails, before anything is sent, if the outputs cannot be written to `directory` or would replace `input`.
pub fn check_output_directory(directory: Option<&Path>, input: &InputRef) -> Result<(), Problem> {
    let Some(directory) = directory else { return Ok(()) };
    let probe = OutputDirectory::new(directory).stage_file(OutputFile::SUMMARY);
    probe.map_err(|error| Problem::new(format!("cannot write to {}: {error}", directory.display())))?;
    let InputRef::File { name, path, .. } = input else { return Ok(()) };
    let Ok(input_path) = path.canonicalize() else { return Ok(()) };
    match OutputFile::list_all_names()
        .any(|file| directory.join(file).canonicalize().is_ok_and(|output| output == input_path))
    {
        true => Err(Problem::new(format!("this run's outputs would replace {name}, and the results beside it"))
            .help("name another directory with --out")),
        false => Ok(()),
    }
}

/// Returns the run's summary, with its outputs in `directory` or else in their default location.
pub async fn write_outputs(context: &CommandContext, run: &RunRecord, directory: Option<&Path>) -> Result<Summary> {
    let (summary, is_finished) = (context.engine.get_summary(run).await?, run.get_state() == RunState::Finished);
    match (directory, &context.backend) {
        (Some(directory), _) if is_finished && copy_stored_outputs(context, run, directory).await? => {
            Ok(Summary { results: directory.display().to_string(), ..summary })
        }
        (Some(directory), _) => render_outputs(&context.engine, run, &[], directory).await,
        (None, Backend::Local(_)) if !is_finished => {
            render_outputs(&context.engine, run, &[], Path::new(&summary.results)).await
        }
        (None, _) => Ok(summary),
    }
}

/// Renders the run's current outputs. If `status_filter` is not empty, they hold only the rows with those statuses.
pub async fn render_outputs(
    engine: &Engine,
    run: &RunRecord,
    status_filter: &[RowStatus],
    path: &Path,
) -> Result<Summary> {
    let directory = OutputDirectory::new(path);
    let files = OutputFile::ALL.iter().map(|file| directory.stage_file(file.get_name()));
    let mut files = files.collect::<io::Result<Vec<_>>>().map_err(to_write_error(path))?;
    let summary_files =
        engine.export_outputs(run, status_filter, |file, bytes| files[file as usize].write_all(bytes)).await?;
    let summary = Summary { results: path.display().to_string(), ..summary_files.summary.clone() };
    if files[OutputFile::FailedJson as usize].is_empty() {
        files.remove(OutputFile::FailedJson as usize);
    }
    for (name, bytes) in summary_files.into_files() {
        files.push(directory.stage_bytes(name, &bytes).map_err(to_write_error(path))?);
    }
    commit_outputs(&directory, files).map_err(to_write_error(path))?;
    Ok(summary)
}

/// Returns false, and writes nothing, if a stored output is missing or has been edited.
async fn copy_stored_outputs(context: &CommandContext, run: &RunRecord, path: &Path) -> Result<bool> {
    let (blobs, directory, mut files) = (context.engine.get_blob_store(), OutputDirectory::new(path), Vec::new());
    for name in OutputFile::list_all_names() {
        let key = Engine::get_output_key(run.id, name);
        let size = match blobs.find_blob(&key).await? {
            Some(BlobMetadata { size, .. }) => size,
            None if name == OutputFile::FailedJson.get_name() => continue,
            None => return Ok(false),
        };
        let mut staged = directory.stage_file(name).map_err(to_write_error(path))?;
        if let Backend::Local(_) = context.backend {
            if !copy_unedited_file(Path::new(&blobs.get_location(&key)), &mut staged).map_err(to_write_error(path))? {
                return Ok(false);
            }
        } else {
            for offset in (0..size).step_by(DOWNLOAD_RANGE_BYTES as usize) {
                staged
                    .write_all(&blobs.get_blob_range(&key, offset, DOWNLOAD_RANGE_BYTES).await?)
                    .map_err(to_write_error(path))?;
            }
        }
        files.push(staged);
    }
    commit_outputs(&directory, files).map_err(to_write_error(path))?;
    Ok(true)
}

fn copy_unedited_file(source: &Path, staged: &mut StagedOutput) -> io::Result<bool> {
    io::copy(&mut BufReader::with_capacity(COPY_BUFFER_BYTES, File::open(source)?), staged)?;
    Ok(!OutputDirectory::new(source.parent().unwrap_or(source)).is_edited_copy(staged)?)
}

/// Also deletes an earlier run's `failed.jsonl` if `files` has none, since it would be taken for this run's.
fn commit_outputs(directory: &OutputDirectory, files: Vec<StagedOutput>) -> io::Result<()> {
    if files.len() < OutputFile::list_all_names().count() {
        report_preserved_files(directory.delete_file(OutputFile::FailedJson.get_name())?);
    }
    directory.commit_files(files).map(report_preserved_files)
}

pub fn report_preserved_files(files: impl IntoIterator<Item = PreservedFile>) {
    for PreservedFile { original_path, new_path } in files {
        let action = new_path.map_or("it was kept".into(), |path| format!("it was kept as {}", path.display()));
        terminal::print_notice(format!("{} was edited or is not Paceline's, so {action}.", original_path.display()));
    }
}

fn to_write_error(directory: &Path) -> impl Fn(io::Error) -> PortError {
    move |error| {
        PortError(format!(
            "cannot write to {}: {error}; `paceline results` can write the outputs again",
            directory.display()
        ))
    }
}
