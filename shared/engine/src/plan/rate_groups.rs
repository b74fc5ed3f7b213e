//! Which steps share rate limits, and how a row's group is named.

use std::sync::Arc;

use paceline_job::{Compiler, Problem, Rate, StepEntry, Template};

use crate::model::RateRule;
use crate::step::Profile;

/// The rules of the steps that have the same destination or the same `rate_group`.
pub(crate) struct RateGroup {
    /// Unless `selector` gives each row its own.
    pub name: String,
    pub rules: Vec<RateRule>,
    /// The highest `burst` of its steps, or 0.
    pub burst: u32,
}

#[derive(Clone)]
pub(crate) struct RateGroupRef {
    /// An index into the plan's rate groups.
    pub index: usize,
    pub selector: GroupSelector,
}

#[derive(Clone)]
pub(crate) enum GroupSelector {
    Constant,
    Template(Arc<Template>),
    /// The step's [`crate::step::Step::render_destination`].
    Destination,
}

impl RateGroup {
    pub fn replace_rates(&mut self, rates: &[Rate]) {
        let are_all_weighted = !self.rules.is_empty() && self.rules.iter().all(|rule| rule.is_weighted);
        self.rules = rates.iter().map(|rate| RateRule::new(rate, are_all_weighted, self.burst)).collect();
    }
}

/// Finds the group of `entry` in `groups`, or adds it.
pub(super) fn compile_rate_group(
    entry: &StepEntry,
    profile: Profile,
    compiler: &mut Compiler<'_>,
    groups: &mut Vec<RateGroup>,
) -> Result<RateGroupRef, Problem> {
    let (name, selector) = match &entry.spec.rate_group {
        // `run` is in scope for a constant, and yet `run.row` is not one.
        Some(text) => match compiler.constant(text) {
            Ok(name) if name == text.as_str() || !text.as_str().contains("run") => (name, GroupSelector::Constant),
            _ => (text.as_str().to_owned(), GroupSelector::Template(Arc::new(compiler.template(text)?))),
        },
        None if profile.has_row_destinations => (profile.destination, GroupSelector::Destination),
        None => (profile.destination, GroupSelector::Constant),
    };
    let index = groups.iter().position(|group| group.name == name).unwrap_or_else(|| {
        groups.push(RateGroup { name, rules: Vec::new(), burst: 0 });
        groups.len() - 1
    });
    Ok(RateGroupRef { index, selector })
}
