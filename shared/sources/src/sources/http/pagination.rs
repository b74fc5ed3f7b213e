//! The pagination strategies.

use std::sync::Arc;

use paceline_job::{Compiler, Expr, Problem, Scope, Secrets, StepEntry, Value, value_to_condition, value_to_text};
use paceline_steps::http::{HttpResponse, Url};

use super::links;
use super::page_fields::PageFields;
use super::request::Request;
use super::settings::Settings;

pub struct Pagination {
    strategy: PaginationStrategy,
    /// The query parameter for the cursor, page number or offset.
    param: Option<String>,
    more: Option<Expr>,
    secrets: Arc<Secrets>,
}

enum PaginationStrategy {
    Cursor(Expr),
    PageNumber { first: u32 },
    Offset { first: u32 },
    NextUrl(Expr),
    LinkHeader,
}

/// A fetched page.
pub struct Page<'a> {
    pub request: &'a Request,
    pub response: &'a HttpResponse,
    /// Has `page` and `cursor`.
    pub scope: &'a Scope,
    pub row_count: usize,
    pub fields: &'a PageFields,
}

impl Pagination {
    pub fn compile(settings: &Settings, entry: &StepEntry, compiler: &mut Compiler<'_>) -> Result<Self, Problem> {
        let mut strategies = Vec::new();
        if let Some(cursor) = &settings.cursor {
            strategies.push((PaginationStrategy::Cursor(compiler.expr(&cursor.next)?), cursor.param.clone()));
        }
        if let Some(counter) = &settings.page_number {
            strategies
                .push((PaginationStrategy::PageNumber { first: counter.first.unwrap_or(1) }, counter.param.clone()));
        }
        if let Some(counter) = &settings.offset {
            strategies.push((PaginationStrategy::Offset { first: counter.first.unwrap_or(0) }, counter.param.clone()));
        }
        if let Some(url) = &settings.next_url {
            strategies.push((PaginationStrategy::NextUrl(compiler.expr(url)?), None));
        }
        if strategies.len() > 1 {
            let problem =
                compiler.job.create_problem(entry.span.clone(), "this source has more than one pagination setting");
            return Err(problem.help("keep one of `cursor`, `page_number`, `offset` and `next_url`"));
        }
        let (strategy, param) = strategies.pop().unwrap_or((PaginationStrategy::LinkHeader, None));
        Ok(Self { strategy, param, more: compiler.optional_expr(&settings.more)?, secrets: compiler.secrets.clone() })
    }

    /// The first page's cursor.
    pub fn get_first_cursor(&self) -> Value {
        match self.strategy {
            PaginationStrategy::PageNumber { first } | PaginationStrategy::Offset { first } => first.into(),
            _ => Value::from(()),
        }
    }

    /// The number of rows before the first page, if it is known.
    pub fn get_skipped_row_count(&self) -> Option<u64> {
        match self.strategy {
            PaginationStrategy::Offset { first } => Some(u64::from(first)),
            PaginationStrategy::PageNumber { first: 2.. } => None,
            _ => Some(0),
        }
    }

    /// Whether pages are addressed by their position in the list, which changes when rows are inserted or deleted.
    pub fn is_offset_based(&self) -> bool {
        matches!(self.strategy, PaginationStrategy::Offset { .. } | PaginationStrategy::PageNumber { .. })
    }

    /// Whether the job computes where to stop, so that the list may end before the API's last page.
    pub fn may_end_before_total(&self) -> bool {
        let next = match &self.strategy {
            PaginationStrategy::Cursor(next) | PaginationStrategy::NextUrl(next) => Some(next),
            _ => None,
        };
        self.more.as_ref().is_some_and(|more| !more.is_plain_lookup())
            || next.is_some_and(|next| next.get_source().contains(" if "))
    }

    /// The likely fix for a list that is shorter than its total.
    pub fn get_missing_rows_hint(&self) -> &'static str {
        match self.strategy {
            PaginationStrategy::PageNumber { first: 1 } => {
                "if the API numbers its pages from 0, add first = 0 to `page_number`"
            }
            PaginationStrategy::LinkHeader => "set `cursor`, `next_url`, `page_number` or `offset`",
            _ => "check the pagination settings and the API's limit on results",
        }
    }

    /// The URL of the page at `cursor`.
    pub fn build_page_url(&self, base: &Url, cursor: &Value) -> Result<Url, String> {
        match (&self.strategy, &self.param) {
            _ if cursor.is_none() => Ok(base.clone()),
            (PaginationStrategy::NextUrl(_) | PaginationStrategy::LinkHeader, _) => {
                links::from_stored_url(&value_to_text(cursor)?, base, &self.secrets)
            }
            (_, Some(param)) => Ok(links::set_query_param(base, param, &value_to_text(cursor)?)),
            (_, None) => Ok(base.clone()),
        }
    }

    /// The cursor of the page after this one, if there is one.
    pub fn find_next_cursor(&self, page: &Page<'_>) -> Result<Option<Value>, String> {
        let more = self.more.as_ref().map(|more| value_to_condition(&more.eval(page.scope)?)).transpose()?;
        if more == Some(false) {
            return Ok(None);
        }
        let advance_counter = |by: usize| {
            let count = page.scope.get("cursor").and_then(|count| count.as_usize()).unwrap_or(0);
            (page.row_count > 0 || more.is_some()).then(|| Value::from(count + by))
        };
        let stored = |link: &str| links::to_stored_url(link, page.request, &self.secrets).map(Value::from);
        let next = match &self.strategy {
            PaginationStrategy::Cursor(next) => evaluate_next(next, page)?,
            PaginationStrategy::PageNumber { .. } => advance_counter(1),
            PaginationStrategy::Offset { .. } => advance_counter(page.row_count),
            PaginationStrategy::NextUrl(next) => {
                evaluate_next(next, page)?.map(|link| stored(&value_to_text(&link)?)).transpose()?
            }
            PaginationStrategy::LinkHeader => links::find_next_link(page.response).map(stored).transpose()?,
        };
        match (&next, more) {
            (Some(_), _) => Ok(next),
            (None, Some(_)) => Err("`more` says that another page follows, but nothing leads to it".into()),
            (None, None) => self.check_is_last_page(page).map(|()| None),
        }
    }

    /// Fails if the page shows signs of a further page, which the job's settings do not lead to.
    fn check_is_last_page(&self, page: &Page<'_>) -> Result<(), String> {
        let Some(sign) = page.fields.find_next_page_indicator() else { return Ok(()) };
        let is_first = page.request.page_index == 0;
        let is_premature = match &self.strategy {
            PaginationStrategy::LinkHeader => is_first && !page.response.headers.contains_key("link"),
            PaginationStrategy::Cursor(next) | PaginationStrategy::NextUrl(next) => {
                sign.is_flag && !self.may_end_before_total() || is_first && next.lookup(page.scope)?.is_undefined()
            }
            PaginationStrategy::PageNumber { .. } | PaginationStrategy::Offset { .. } => false,
        };
        (!is_premature).ok_or_else(|| {
            format!(
                "`{}` suggests that more pages follow; set {}, or more = \"false\" to read one page",
                sign.expression, sign.suggested_setting
            )
        })
    }
}

/// APIs mark the last page by leaving the value out, or with null, false or an empty string.
fn evaluate_next(next: &Expr, page: &Page<'_>) -> Result<Option<Value>, String> {
    let value = next.lookup(page.scope)?;
    Ok(Some(value).filter(|value| value.is_true() || value.is_number()))
}
