//! Compile-time helpers for steps that send several rows in one request.

use paceline_job::{Compiler, Job, Problem, StepEntry};

/// The maximum row count and byte count of a request, for a step that batches by default and reports per-row outcomes.
pub fn get_batch_limits(entry: &StepEntry, job: &Job, default: (usize, usize)) -> Result<(usize, usize), Problem> {
    let Some(batch) = &entry.spec.batch else { return Ok(default) };
    if batch.json.is_some()
        || batch.atomic.is_some()
        || [&batch.results, &batch.errors, &batch.id, &batch.entry_id].iter().any(|key| key.is_some())
    {
        return Err(job.create_problem(entry.span.clone(), "this step's `batch` takes only `size` and `bytes`"));
    }
    Ok((batch.size.get().into(), batch.bytes.map_or(default.1, |size| size.0)))
}

/// Calls `compile` without row variables, for a part of a request that all rows of a batch share.
pub fn compile_without_row<T>(
    compiler: &mut Compiler<'_>,
    compile: impl FnOnce(&mut Compiler<'_>) -> Result<T, Problem>,
) -> Result<T, Problem> {
    let names = std::mem::take(&mut compiler.variable_names);
    let compiled = compile(compiler);
    let is_about_row =
        |problem: &Problem| names.iter().any(|name| problem.message.ends_with(&format!("variable `{name}`")));
    let compiled = compiled.map_err(|problem| match is_about_row(&problem) {
        true => problem.help("the rows of a batch share this, so it cannot depend on one of them"),
        false => problem,
    });
    compiler.variable_names = names;
    compiled
}
