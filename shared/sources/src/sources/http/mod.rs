//! Rows from a paged HTTP API, fetched as an `http` step would fetch them.

mod links;
mod page_fields;
mod pagination;
mod progress;
mod request;
mod settings;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use paceline_engine::step::{Action, Attempt, Cause, Failure, Outcome, Profile, Reply, Step};
use paceline_job::{Compiler, Expr, Problem, Scope, StepEntry, Value, json, value_to_text};
use paceline_steps::Services;
use paceline_steps::http::{AttemptResult, Http, HttpResponse, Method};

use self::page_fields::PageFields;
use self::pagination::{Page, Pagination};
use self::progress::Progress;
use self::request::Request;
use self::settings::Settings;

struct HttpSource {
    http: Http,
    /// `None` if the body is the list.
    rows: Option<Expr>,
    pagination: Pagination,
    total: Option<Expr>,
    end_on: Vec<u16>,
    allows_repeats: bool,
    max_pages: u64,
}

pub fn build(
    settings: Settings,
    entry: &StepEntry,
    compiler: &mut Compiler<'_>,
    services: &Services,
) -> Result<Action, Problem> {
    let request = settings.to_step_settings();
    let http = compiler
        .with_variables(&["cursor"], |compiler| Http::compile(&request, Method::GET, entry, compiler, services))?;
    compiler.with_variables(&["page", "cursor"], |compiler| {
        Ok(Action::send(HttpSource {
            http,
            rows: compiler.optional_expr(&settings.rows)?,
            pagination: Pagination::compile(&settings, entry, compiler)?,
            total: compiler.optional_expr(&settings.total)?,
            end_on: settings.end_on.clone(),
            allows_repeats: settings.allow_repeats,
            max_pages: settings.max_pages.get(),
        }))
    })
}

/// The output that the engine expects for a page.
fn encode_page(rows: Vec<Value>, next_position: Option<Value>) -> Result<Bytes, String> {
    json::to_bytes(&Value::from_pairs([("rows", Value::from(rows)), ("next", Value::from(next_position))]))
}

impl HttpSource {
    fn parse_page(&self, response: &HttpResponse, request: &Request) -> Result<Bytes, String> {
        let scope = request.http.scope.with_variable("page", response.to_value());
        let (rows, fields, mut progress) =
            (self.extract_rows(response, &scope)?, PageFields::new(response), request.progress.clone());
        let page = Page { scope: &scope, response, request, row_count: rows.len(), fields: &fields };
        let next_cursor = self.pagination.find_next_cursor(&page)?;
        if !self.allows_repeats {
            progress.check_overlap(&rows)?;
        }
        progress.add_page(rows.len() as u64, self.find_total(&page)?, self.pagination.is_offset_based())?;
        match next_cursor {
            None => self.encode_last_page(rows, &progress),
            Some(_) if request.page_index + 1 >= self.max_pages => {
                Err(format!("max_pages is {}, and there are more; raise it if that is expected", self.max_pages))
            }
            Some(cursor) => encode_page(rows, Some(progress.encode_position(cursor, request.page_index)?)),
        }
    }

    fn encode_last_page(&self, rows: Vec<Value>, progress: &Progress) -> Result<Bytes, String> {
        progress.check_complete(self.pagination.get_missing_rows_hint())?;
        encode_page(rows, None)
    }

    fn extract_rows(&self, response: &HttpResponse, scope: &Scope) -> Result<Vec<Value>, String> {
        match &self.rows {
            Some(rows) => {
                rows.eval_list(scope).map_err(|reason| format!("{reason}; `rows` must lead to the list of rows"))
            }
            None if response.body.starts_with(b"[") || *response.body == *b"null" => {
                Ok(json::read_value(&response.body).try_iter().into_iter().flatten().collect())
            }
            None => {
                let mut key = None;
                let _may_be_no_object = json::for_each_field(&response.body, |name, value| {
                    key = key.take().or(value.starts_with('[').then_some(name));
                });
                let key = key.unwrap_or("items".into());
                Err(format!("the reply is not a list; say where it is, such as rows = \"page.body.{key}\""))
            }
        }
    }

    fn find_total(&self, page: &Page<'_>) -> Result<Option<u64>, String> {
        match (&self.total, &self.rows) {
            (Some(total), _) => match &*value_to_text(&total.eval(page.scope)?)? {
                "" => Ok(None),
                text => text.parse().map(Some).map_err(|_| format!("`total` is `{text}`, which is not a row count")),
            },
            // The API's total does not apply to a list that the job filters or cuts off.
            (None, rows)
                if self.pagination.may_end_before_total()
                    || rows.as_ref().is_some_and(|rows| !rows.is_plain_lookup()) =>
            {
                Ok(None)
            }
            (None, rows) => Ok(page.fields.find_total(page.response, rows.as_ref().map_or("", Expr::get_source))),
        }
    }

    fn convert_to_outcome(&self, response: Result<HttpResponse, Outcome>, request: &Request) -> Outcome {
        let create_failure = |message| Failure::new(Cause::Rejected, "paging", message);
        let is_end_status = |status: u16| status == 204 || request.page_index > 0 && self.end_on.contains(&status);
        let page = match response {
            Ok(response) if is_end_status(response.status.as_u16()) => {
                self.encode_last_page(Vec::new(), &request.progress)
            }
            Ok(response) => match self.parse_page(&response, request) {
                Err(_) if response.is_web_page() => {
                    let message = format!(
                        "HTTP {} with a web page instead of rows, such as a maintenance notice",
                        response.status.as_str()
                    );
                    return Outcome::Failed(create_failure(message).with_retry(true));
                }
                page => page,
            },
            Err(Outcome::Failed(mut failure)) => match get_status(&failure) {
                Some(status) if is_end_status(status) => self.encode_last_page(Vec::new(), &request.progress),
                status => {
                    if let Some(status @ (400 | 404 | 416 | 422)) = status.filter(|_| request.page_index > 0) {
                        failure
                            .detail
                            .message
                            .insert_str(0, &format!("if this status follows the last page, set end_on = [{status}]: "));
                    }
                    return Outcome::Failed(failure);
                }
            },
            Err(outcome) => return outcome,
        };
        page.map_or_else(|message| Outcome::Failed(create_failure(message)), Outcome::Landed)
    }
}

fn get_status(failure: &Failure) -> Option<u16> {
    json::read_value(failure.detail.output.as_ref()?).get_attr("status").ok()?.try_into().ok()
}

#[async_trait]
impl Step for HttpSource {
    type Request = Request;

    fn profile(&self) -> Profile {
        // Reading a page changes nothing, even by POST.
        Profile { idempotent: true, ..self.http.profile() }
    }

    fn prepare(&self, scope: &Scope) -> Result<Request, String> {
        let (cursor, progress) = match scope.get("position").filter(|position| !position.is_none()) {
            Some(position) => Progress::decode_position(position),
            None => (self.pagination.get_first_cursor(), Progress::at_start(self.pagination.get_skipped_row_count())),
        };
        let mut http = self.http.prepare(&scope.with_variable("cursor", cursor.clone()))?;
        let url = self.pagination.build_page_url(&http.url, &cursor)?;
        let base = std::mem::replace(&mut http.url, Arc::new(url));
        let index = scope.get("pages").and_then(|pages| u64::try_from(pages).ok()).unwrap_or(0);
        Ok(Request { http, base, page_index: index, progress })
    }

    async fn send(&self, requests: &[&Request], attempt: &Attempt) -> Reply {
        let request = requests[0];
        let AttemptResult { response, remaining } = self.http.send_and_classify(&[&request.http], attempt).await;
        Reply { outcome: self.convert_to_outcome(response, request), remaining, tokens: None }
    }

    fn describe(&self, request: &Request) -> String {
        self.http.describe(&request.http)
    }
}
