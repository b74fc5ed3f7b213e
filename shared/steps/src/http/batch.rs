//! Combines rows into one request, and maps the response to a result for each row.

use std::collections::HashMap;

use std::sync::OnceLock;

use bytes::Bytes;
use minijinja::value::ValueKind;
use paceline_job::{Compiler, Expr, JsonTemplate, Problem, Scope, StepEntry, Value, json, spec, value_to_text};

use super::body::Body;
use super::request::Request;
use crate::batching::compile_without_row;

const DEFAULT_BYTES: usize = 4 << 20;

pub(super) struct Batch {
    /// The maximum row count and byte count.
    pub limits: (usize, usize),
    /// Row bodies are joined as lines instead of as JSON array elements.
    is_text: bool,
    envelope: Option<JsonTemplate>,
    empty_envelope: OnceLock<Bytes>,
    results: Option<Expr>,
    errors: Option<Expr>,
    /// The `id` and `entry_id` expressions.
    ids: Option<(Expr, Expr)>,
}

/// One row's result in the response to a batch.
pub(super) enum BatchItemResult {
    Result(Value),
    Error(Value),
    /// The response lists only errors, and none matches this row.
    NoError,
    Unmatched(&'static str),
}

impl Batch {
    pub fn compile(
        spec: &spec::Batch,
        is_text: bool,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
    ) -> Result<Self, Problem> {
        let refuse_if = |is_invalid: bool, message: &str| {
            if is_invalid { Err(compiler.job.create_problem(entry.span.clone(), message)) } else { Ok(()) }
        };
        refuse_if(spec.id.is_some() != spec.entry_id.is_some(), "a batch needs both `id` and `entry_id`, or neither")?;
        refuse_if(
            spec.errors.is_some() && spec.id.is_none(),
            "a batch's `errors` are matched to rows by `id` and `entry_id`",
        )?;
        let has_lists = spec.results.is_some() || spec.errors.is_some();
        refuse_if(spec.id.is_some() && !has_lists, "a batch's `id` is looked for in its `results` or `errors`")?;
        refuse_if(is_text && spec.json.is_some(), "a batch of `text` bodies is sent as lines, so it takes no `json`")?;

        let id = compiler.with_variables(&["index"], |compiler| compiler.optional_expr(&spec.id))?;
        compile_without_row(compiler, |compiler| {
            let envelope =
                spec.json.as_ref().map(|value| compiler.with_variables(&["batch"], |compiler| compiler.json(value)));
            let entry_id = compiler.with_variables(&["entry"], |compiler| compiler.optional_expr(&spec.entry_id))?;
            Ok(Self {
                empty_envelope: OnceLock::new(),
                limits: (spec.size.get().into(), spec.bytes.map_or(DEFAULT_BYTES, |size| size.0)),
                is_text,
                envelope: envelope.transpose()?,
                results: compiler.with_variables(&["reply"], |compiler| compiler.optional_expr(&spec.results))?,
                errors: compiler.with_variables(&["reply"], |compiler| compiler.optional_expr(&spec.errors))?,
                ids: id.zip(entry_id),
            })
        })
    }

    /// Whether `results` or `errors` is configured.
    pub fn has_entries(&self) -> bool {
        self.results.is_some() || self.errors.is_some()
    }

    /// Whether `errors` is configured, and so decides which rows failed.
    pub fn has_error_list(&self) -> bool {
        self.errors.is_some()
    }

    /// Evaluates `id` before the request is sent, so that an error fails the row instead of leaving it in doubt.
    pub fn check_row_id(&self, scope: &Scope) -> Result<(), String> {
        self.ids.as_ref().map_or(Ok(()), |(id, _)| evaluate_row_id(id, scope, 0).map(drop))
    }

    pub fn build_body(&self, requests: &[&Request]) -> Result<Bytes, String> {
        let parts = requests.iter().filter_map(|request| match &request.body {
            Body::Bytes(bytes) => Some(&bytes[..]),
            Body::None | Body::Parts(_) => None,
        });
        if self.is_text {
            let lines: Vec<&[u8]> = parts.flat_map(|part| [part.strip_suffix(b"\n").unwrap_or(part), b"\n"]).collect();
            return Ok(lines.concat().into());
        }
        let list = Bytes::from([b"[", &parts.collect::<Vec<_>>().join(&b',')[..], b"]"].concat());
        match &self.envelope {
            Some(envelope) => envelope.render(&requests[0].scope.with_variable("batch", json::read_value(&list))),
            None => Ok(list),
        }
    }

    /// The body with no rows, or its error. It is the same for every request of the step.
    pub fn get_empty_envelope(&self, scope: &Scope) -> &[u8] {
        self.empty_envelope.get_or_init(|| {
            let scope = scope.with_variable("batch", json::read_value(&"[]".into()));
            self.envelope.as_ref().map_or_default(|envelope| envelope.render(&scope).unwrap_or_else(Bytes::from))
        })
    }

    /// Returns one result for each of `requests`, or an error if the response cannot be matched to the rows.
    pub fn match_results_to_rows(&self, requests: &[&Request], reply: &Value) -> Result<Vec<BatchItemResult>, String> {
        let scope = requests[0].scope.with_variable("reply", reply.clone());
        // With both lists, a row that is in neither is in doubt, so a missing list cannot be mistaken for success.
        let may_be_absent = self.results.is_some() && self.errors.is_some();
        let list = |expr: &Option<Expr>| match expr {
            Some(expr) if may_be_absent => expr.eval_optional_list(&scope),
            Some(expr) => expr.eval_list(&scope),
            None => Ok(Vec::new()),
        };
        let (results, errors) = (list(&self.results)?, list(&self.errors)?);
        let Some((id, entry_id)) = &self.ids else {
            return match results.len() == requests.len() {
                true => Ok(results.into_iter().map(BatchItemResult::Result).collect()),
                false => Err(format!("it has {} results for {} rows", results.len(), requests.len())),
            };
        };
        let ids = requests.iter().enumerate().map(|(index, request)| evaluate_row_id(id, &request.scope, index));
        let ids = ids.collect::<Result<Vec<_>, _>>()?;
        let mut by_id: HashMap<&str, MatchedEntries> = HashMap::new();
        ids.iter().for_each(|id| by_id.entry(id).or_default().row_count += 1);
        let mut unmatched_error_count = 0;
        for (entry, is_error) in
            results.iter().map(|entry| (entry, false)).chain(errors.iter().map(|entry| (entry, true)))
        {
            let mut is_unmatched = true;
            for id in evaluate_entry_ids(entry_id, &scope.with_variable("entry", entry.clone())) {
                let Some(entries) = by_id.get_mut(id.as_str()) else { continue };
                if is_error { &mut entries.errors } else { &mut entries.results }.push(entry.clone());
                is_unmatched = false;
            }
            unmatched_error_count += usize::from(is_error && is_unmatched);
        }
        // An error that matches no row is about a row without an entry or, if every row has one, about any row.
        if unmatched_error_count > 0
            && by_id.values().all(|entries| !entries.results.is_empty() || !entries.errors.is_empty())
        {
            return Err("`entry_id` matches an entry of `errors` to no row".into());
        }
        let unlisted_is_success = self.results.is_none() && unmatched_error_count == 0;
        Ok(ids
            .iter()
            .map(|id| by_id.get_mut(id.as_str()).expect("added above").take_next_result(unlisted_is_success))
            .collect())
    }
}

/// The response entries that match one id.
#[derive(Default)]
struct MatchedEntries {
    row_count: usize,
    taken_count: usize,
    results: Vec<Value>,
    errors: Vec<Value>,
}

impl MatchedEntries {
    fn take_next_result(&mut self, unlisted_is_success: bool) -> BatchItemResult {
        self.taken_count += 1;
        let (results, errors) = (self.results.len(), self.errors.len());
        match (results, errors) {
            (0, 0) if unlisted_is_success => BatchItemResult::NoError,
            (0, 0) => BatchItemResult::Unmatched("it has no entry for this row"),
            (_, 0) if results >= self.row_count => BatchItemResult::Result(self.results[self.taken_count - 1].clone()),
            _ if self.row_count == 1 || results == 0 && errors == self.row_count => {
                BatchItemResult::Error(self.errors[self.taken_count - 1].clone())
            }
            _ => {
                BatchItemResult::Unmatched("this row shares its id with another in the batch, and their entries differ")
            }
        }
    }
}

fn evaluate_row_id(id: &Expr, scope: &Scope, index: usize) -> Result<String, String> {
    value_to_text(&id.eval(&scope.with_variable("index", Value::from(index)))?).map(String::from)
}

/// An entry may refer to any number of rows.
fn evaluate_entry_ids(entry_id: &Expr, scope: &Scope) -> Vec<String> {
    let value = entry_id.lookup(scope).unwrap_or_default();
    let values = match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => value.try_iter().into_iter().flatten().collect(),
        ValueKind::None | ValueKind::Undefined => Vec::new(),
        _ => vec![value],
    };
    values.iter().filter_map(|value| value_to_text(value).ok().map(String::from)).collect()
}
