//! The job file, and the values that its templates work on.

mod column_use;
mod compiler;
mod filters;
mod formula_guard;
mod job;
pub mod json;
mod name;
mod problem;
mod row;
mod row_value;
mod scope;
mod seal;
mod secret_encodings;
mod secrets;
pub mod spec;
mod template;
mod units;
mod value;

pub use column_use::ColumnUse;
pub use compiler::{Compiler, SpannedValue, Text};
pub use formula_guard::{needs_formula_guard, strip_formula_guard};
pub use job::{Job, Section, StepEntry};
pub use minijinja::Value;
pub use name::JobName;
pub use problem::{Problem, suggest_name};
pub use row::{Cell, Columns, ERROR_COLUMN, Row, RowBuffer, STATUS_COLUMN};
pub use scope::{Globals, Scope, ScopeData, Vars};
pub use seal::strip_seals;
pub use secrets::Secrets;
pub use template::{DATA_MARK, Escape, Expr, JsonTemplate, Template, url_encode};
pub use units::{DurationSpec, Rate, Size, format_duration};
pub use value::{create_invalid_value, trim_blank, value_to_condition, value_to_text};
