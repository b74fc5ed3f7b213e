//! The `set` step.

use bytes::Bytes;
use paceline_engine::step::{Action, Computed};
use paceline_job::{Compiler, Problem, Secrets, SpannedValue, StepEntry};
use schemars::JsonSchema;
use serde::Deserialize;

const HOLDS_SECRET: &str = "a value here holds a secret, and the values of a `set` step are stored with the results";

/// Computes fields for later steps and for the results.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A table of templates. Later steps see each as `steps.NAME.FIELD`.
    values: SpannedValue,
}

pub fn build(settings: Settings, _: &StepEntry, compiler: &mut Compiler<'_>) -> Result<Action, Problem> {
    let (job, secrets) = (compiler.job, compiler.secrets.clone());
    let problem = |message| job.create_problem(settings.values.span(), message);
    if !settings.values.to_json().is_object() {
        return Err(problem("`values` is a table").help("write it like values = { email = \"{{ row.Email }}\" }"));
    }
    let values = compiler.json(&settings.values)?;
    // Row data that happens to contain a secret's text is not a use of that secret.
    let uses_secret = settings.values.to_json().to_string().contains("secret(");
    if uses_secret && values.render(compiler.get_constants()).is_ok_and(|json| contains_secret(&json, &secrets)) {
        return Err(problem(HOLDS_SECRET).help("call secret() in the step that sends it"));
    }
    Ok(Action::compute(move |scope| {
        let json = values.render(scope)?;
        if uses_secret && contains_secret(&json, &secrets) {
            Err(HOLDS_SECRET.into())
        } else {
            Ok(Computed::Output(json))
        }
    }))
}

fn contains_secret(json: &Bytes, secrets: &Secrets) -> bool {
    secrets.mask_json(json.clone()) != json
}
