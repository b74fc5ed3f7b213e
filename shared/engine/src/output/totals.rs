//! Evaluates a job's `[totals]`.

use std::str::FromStr;

use indexmap::IndexMap;
use paceline_job::{Scope, Value, value_to_condition, value_to_text};
use rust_decimal::Decimal;

use crate::model::{ResultAggregates, Total};
use crate::plan::{AggregateKind, OutputSchema};

const MAX_DISTINCT_VALUES: usize = 10_000;

/// Adds an empty total for each one that `aggregates` lacks.
pub(crate) fn initialize_totals(aggregates: &mut ResultAggregates, schema: &OutputSchema) {
    for (name, kind, _) in &schema.totals {
        aggregates.totals.entry(name.clone()).or_insert(match kind {
            AggregateKind::Sum => Total::Sum(Decimal::ZERO.serialize()),
            AggregateKind::Count => Total::Count(0),
            AggregateKind::CountBy => Total::CountBy(IndexMap::new()),
        });
    }
}

pub(crate) fn add_row_to_totals(
    aggregates: &mut ResultAggregates,
    schema: &OutputSchema,
    row_number: u64,
    scope: &Scope,
) {
    for (name, _, expr) in &schema.totals {
        let total = &mut aggregates.totals[name];
        if let Err(message) = expr.lookup(scope).and_then(|value| add_value_to_total(total, &value, scope)) {
            *total = Total::Error(format!("row {row_number}: {message}"));
        }
    }
}

fn add_value_to_total(total: &mut Total, value: &Value, scope: &Scope) -> Result<(), String> {
    let to_text = || if value.is_undefined() { Ok("".into()) } else { value_to_text(value) };
    match total {
        Total::Error(_) => {}
        Total::Count(count) => *count += u64::from(value_to_condition(value)?),
        Total::Sum(_) if to_text()?.trim().is_empty() => {}
        Total::Sum(sum) => {
            let text = to_text()?;
            let is_unambiguous = value.is_number() || !scope.is_ambiguous_number(text.trim());
            let number = Decimal::from_str(text.trim()).ok().filter(|_| is_unambiguous).ok_or_else(|| {
                format!("`{text}` is not a plain number; state its decimal mark, as in `| float(decimal=',')`")
            })?;
            *sum = Decimal::deserialize(*sum).checked_add(number).ok_or("the sum exceeds 28 digits")?.serialize();
        }
        Total::CountBy(counts) => {
            *counts.entry(to_text()?.into_owned()).or_default() += 1;
            if counts.len() > MAX_DISTINCT_VALUES {
                return Err(format!("there are more than {MAX_DISTINCT_VALUES} different values"));
            }
        }
    }
    Ok(())
}
