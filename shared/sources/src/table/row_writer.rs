//! Decides for each record of a table whether it is a row, an invalid row, or left out.

use paceline_job::spec::{self, BadRows, ErrorCells, SkipOrKeep};
use paceline_job::{Cell, Problem, STATUS_COLUMN, strip_formula_guard};

use super::{Record, RowError, Table, damaged_cells, header};
use crate::batches::BatchWriter;

/// A longer run of sparse rows after a blank row is data.
const MAX_FOOTER_ROWS: usize = 20;

/// A problem with its line number.
pub type LineResult = Result<(), (u64, Problem)>;

/// What a format's reader knows about a record, apart from its cells.
#[derive(Clone, Copy, Default)]
pub struct RecordContext {
    pub follows_blank_line: bool,
    pub is_hidden: bool,
    /// The file ends in this record, without a line end.
    pub is_unterminated: bool,
}

pub struct RowWriter<'a> {
    pub table: Table,
    settings: &'a spec::Input,
    follows_blank_record: bool,
    /// Rows that are a footer unless an ordinary row follows them.
    footer_candidates: Vec<Record>,
}

impl<'a> RowWriter<'a> {
    pub fn new(table: Table, settings: &'a spec::Input, batches: &mut BatchWriter) -> Self {
        batches.start_table(&table.names);
        Self { table, settings, follows_blank_record: false, footer_candidates: Vec::new() }
    }

    /// Whether a read that resumes after the last record would continue identically.
    pub fn is_at_resumable_position(&self) -> bool {
        self.footer_candidates.is_empty() && !self.follows_blank_record
    }

    /// `get_line` is called only when the line number is needed, because it is slow for CSV.
    pub fn push_record(
        &mut self,
        record: &Record,
        context: RecordContext,
        get_line: impl Fn() -> u64,
        batches: &mut BatchWriter,
    ) -> LineResult {
        let Some(first_index) = record.iter_filled_indexes().next() else {
            self.follows_blank_record = true;
            return Ok(());
        };
        let follows_blank = std::mem::take(&mut self.follows_blank_record) || context.follows_blank_line;
        let is_total =
            self.settings.total_rows != Some(SkipOrKeep::Keep) && self.table.is_total_row(record, first_index);
        if let Some(reason) =
            self.find_omission_reason(record, context, is_total).map_err(|problem| (get_line(), problem))?
        {
            self.follows_blank_record = follows_blank;
            batches.record_omitted_row(reason, get_line());
            return Ok(());
        }
        let is_sparse = self.is_sparse(record, first_index);
        if is_sparse && !is_total && self.may_be_footer(record.get_text(first_index), follows_blank) {
            self.footer_candidates.push(record.clone_with_line(get_line()));
            return Ok(());
        }
        for candidate in std::mem::take(&mut self.footer_candidates) {
            self.table.statistics.sparse_count += 1;
            self.write_row(&candidate, self.table.find_row_error(&candidate), batches)
                .map_err(|problem| (candidate.line, problem))?;
        }
        let is_short = record.get_width() <= self.table.kept.last().copied().unwrap_or(0);
        let row_error = if is_total {
            Some(("this row looks like a total of the others".into(), "set total_rows = \"skip\" or \"keep\""))
        } else if is_short && context.is_unterminated && self.is_rare_row_shape(self.table.statistics.short_count) {
            let message = format!(
                "the file ends after {} of this row's {} cells, so it looks truncated",
                record.get_width(),
                self.table.width
            );
            Some((message, "export or copy it again or, if the row is complete, add a line end after it"))
        } else {
            self.table.find_row_error(record)
        };
        let statistics = &mut self.table.statistics;
        statistics.short_count += u64::from(is_short);
        statistics.sparse_count += u64::from(is_sparse);
        statistics.after_blank_count += u64::from(follows_blank && statistics.row_count > 0);
        self.write_row(record, row_error, batches).map_err(|problem| (get_line(), problem))
    }

    /// Call at the end of the table.
    pub fn finish(mut self, batches: &mut BatchWriter) -> LineResult {
        for footer in std::mem::take(&mut self.footer_candidates) {
            if self.settings.footer_rows == Some(SkipOrKeep::Skip) {
                batches.record_omitted_row("footer", footer.line);
                continue;
            }
            let row_error =
                ("this row looks like a footer below the table".into(), "set footer_rows = \"skip\" or \"keep\"");
            self.write_row(&footer, Some(row_error), batches).map_err(|problem| (footer.line, problem))?;
        }
        Ok(())
    }

    /// Hidden and sent rows are never bad rows, which would be written to failed.csv and could be sent from there.
    fn find_omission_reason(
        &self,
        record: &Record,
        context: RecordContext,
        is_total: bool,
    ) -> Result<Option<&'static str>, Problem> {
        let create_problem = |message: String, key: &str| {
            Problem::new(message)
                .help(format!("under [input], set {key} = \"skip\" to leave such rows out, or \"keep\" to run them"))
        };
        let (is_sent, settings) = (self.table.is_row_marked_as_sent(record), self.settings);
        Ok(match (settings.hidden_rows, settings.sent_rows, settings.total_rows) {
            (None, ..) if context.is_hidden => {
                return Err(create_problem("this row is hidden or filtered out".into(), "hidden_rows"));
            }
            (_, None, _) if is_sent => {
                let message = format!("an earlier run has sent this row, or may have, as its `{STATUS_COLUMN}` shows");
                return Err(create_problem(message, "sent_rows"));
            }
            (Some(SkipOrKeep::Skip), ..) if context.is_hidden => Some("hidden row"),
            (_, Some(SkipOrKeep::Skip), _) if is_sent => Some("sent row"),
            (.., Some(SkipOrKeep::Skip)) if is_total => Some("total row"),
            _ => None,
        })
    }

    /// Whether `record` has at most two values and fills at most half of the columns. In a single column, whether it
    /// is not a number, a date or an address.
    fn is_sparse(&self, record: &Record, first_index: usize) -> bool {
        match self.table.names.len() {
            1 => !header::looks_like_data(record.get_text(first_index)),
            column_count => record.iter_filled_indexes().nth((column_count / 2).min(2)).is_none(),
        }
    }

    fn may_be_footer(&self, first_text: &str, follows_blank: bool) -> bool {
        if !self.footer_candidates.is_empty() {
            return self.footer_candidates.len() < MAX_FOOTER_ROWS;
        }
        let statistics = &self.table.statistics;
        follows_blank
            && self.settings.footer_rows != Some(SkipOrKeep::Keep)
            && statistics.row_count > 0
            && self.is_rare_row_shape(statistics.sparse_count)
            // In a double-spaced file, a blank line does not end the table.
            && statistics.after_blank_count * 2 < statistics.row_count
            && !header::looks_like_data(first_text)
    }

    /// Whether `count` is at most 5% of the rows so far.
    fn is_rare_row_shape(&self, count: u64) -> bool {
        count * 20 <= self.table.statistics.row_count
    }

    fn write_row(
        &mut self,
        record: &Record,
        row_error: Option<RowError>,
        batches: &mut BatchWriter,
    ) -> Result<(), Problem> {
        self.table.statistics.row_count += 1;
        let (table, rows) = (&self.table, &mut batches.rows);
        if let Some((message, fix)) = &row_error {
            if self.settings.bad_rows == BadRows::Refuse {
                let help =
                    format!("{fix}; or set bad_rows = \"fail\" under [input] to fail such rows and run the rest");
                return Err(Problem::new(message).help(help));
            }
            rows.push_parse_error(message);
        }
        for &index in &table.kept {
            let cell = match record.get_cell(index) {
                Cell::Text(text) if table.is_own_output => Cell::Text(strip_formula_guard(text)),
                cell => cell,
            };
            if self.settings.error_cells == ErrorCells::Fail
                && let Some(reason) = damaged_cells::find_cell_error(cell, || table.is_identifier_cell(record, index))
            {
                rows.push_cell_error(&reason);
            }
            rows.push_cell(cell);
        }
        if row_error.is_some() {
            let in_margins = table.margins.iter().copied().filter(|index| record.is_filled(*index));
            in_margins.chain(table.width..record.get_width()).for_each(|index| rows.push_cell(record.get_cell(index)));
        }
        rows.end_row();
        Ok(())
    }
}
