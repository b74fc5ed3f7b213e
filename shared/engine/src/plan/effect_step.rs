//! A step with an effect, together with the job's settings for sending its requests.

use paceline_job::{Compiler, Expr, Problem, Scope, StepEntry, value_to_text};

use super::kinds::Kinds;
use super::rate_groups::{GroupSelector, RateGroup, RateGroupRef, compile_rate_group};
use crate::model::time::{DAY, FOREVER, MINUTE, Nanos, to_nanos};
use crate::model::{ErrorDetail, Idempotency, RateRule, RetryPolicy};
use crate::step::{DynRequest, DynStep, Weight};

const MIN_DEFAULT_RECONCILE_DELAY: Nanos = 2 * MINUTE;

pub(crate) struct EffectStep {
    pub step: Box<dyn DynStep>,
    pub group: RateGroupRef,
    pub retry_policy: RetryPolicy,
    /// Whether another run may send the same request again, because that changes nothing.
    pub is_repeatable: bool,
    /// Stated by the step or by its type.
    pub concurrency: Option<usize>,
    pub max_batch_rows: usize,
    pub max_batch_bytes: usize,
    pub reconcile: Option<Box<Reconcile>>,
    rules: Vec<RateRule>,
    timeout: Nanos,
    has_explicit_timeout: bool,
    cost: Option<Expr>,
}

pub(crate) struct Reconcile {
    pub lookup: EffectStep,
    pub delay: Nanos,
}

impl EffectStep {
    /// Adds the step's rates to its group, which is `inherited_group` if that is given.
    pub fn compile(
        step: Box<dyn DynStep>,
        entry: &StepEntry,
        inherited_group: Option<RateGroupRef>,
        compiler: &mut Compiler<'_>,
        rate_groups: &mut Vec<RateGroup>,
    ) -> Result<Self, Problem> {
        let (spec, profile) = (&entry.spec, step.get_profile());
        let create_problem = |message: &str| compiler.job.create_problem(entry.span.clone(), message);
        if spec.batch.is_some() && profile.batch.is_none() {
            return Err(create_problem("this type of step takes no `batch`"));
        }
        let has_unit = spec.rate.0.iter().any(|rate| rate.unit.is_some());
        if has_unit && spec.cost.is_none() && !profile.estimates_cost {
            return Err(create_problem("a rate here counts something other than requests").help(
                "add `cost`, an expression for how much of it a request uses, or write the rate like \"100/10s\"",
            ));
        }
        let are_all_weighted = spec.cost.is_some() && !has_unit;
        let burst = spec.burst.map_or(0, u32::from);
        let rules: Vec<_> = spec.rate.0.iter().map(|rate| RateRule::new(rate, are_all_weighted, burst)).collect();
        if burst > 0 && rules.iter().all(|rule| rule.is_weighted || rule.is_quota()) {
            return Err(create_problem("`burst` needs a `rate` of requests with a window of up to a minute")
                .help("add one such as rate = \"100/10s\"; a longer window is already used as fast as possible"));
        }
        let group = match inherited_group {
            Some(group) => group,
            None => compile_rate_group(entry, profile.clone(), compiler, rate_groups)?,
        };
        let shared = &mut rate_groups[group.index];
        shared.rules.extend(&rules);
        shared.burst = shared.burst.max(burst);
        // Only a step that is idempotent by key stops being so when the server forgets the key.
        let default_lifetime = if profile.idempotent { FOREVER } else { DAY };
        let key_lifetime = spec.key_lifetime.map_or(default_lifetime, |lifetime| to_nanos(lifetime.0));
        let idempotency = match (spec.idempotent.unwrap_or(profile.idempotent), profile.idempotent) {
            (false, _) => Idempotency::None,
            (true, false) => Idempotency::ByKey,
            (true, true) => Idempotency::Natural,
        };
        let (max_batch_rows, max_batch_bytes) = profile.batch.unwrap_or((1, usize::MAX));
        Ok(Self {
            step,
            group,
            retry_policy: RetryPolicy {
                max_attempts: spec.retry.attempts.get(),
                initial_backoff: to_nanos(spec.retry.backoff.0),
                idempotency,
                key_lifetime,
            },
            is_repeatable: idempotency == Idempotency::Natural && !profile.relies_on_key,
            concurrency: spec.concurrency.map(u16::from).or(profile.concurrency).map(usize::from),
            max_batch_rows,
            max_batch_bytes,
            reconcile: None,
            rules,
            timeout: to_nanos(spec.timeout.map_or(profile.timeout, |timeout| timeout.0)),
            has_explicit_timeout: spec.timeout.is_some(),
            cost: compiler.optional_expr(&spec.cost)?,
        })
    }

    pub fn compile_reconcile(
        &mut self,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
        kinds: &Kinds,
        rate_groups: &mut Vec<RateGroup>,
    ) -> Result<(), Problem> {
        let (Some(spec), Some(lookup_entry)) = (&entry.spec.reconcile, entry.build_lookup_entry()) else {
            return Ok(());
        };
        let inherits_rate = kinds.has_type_of_lookups(entry) && spec.rate.0.is_empty() && spec.rate_group.is_none();
        let (step, group) = (kinds.build_lookup(&lookup_entry, compiler)?, inherits_rate.then(|| self.group.clone()));
        let mut lookup = Self::compile(step, &lookup_entry, group, compiler, rate_groups)?;
        // A lookup may be a POST, and yet has no key that could expire.
        (lookup.retry_policy.idempotency, lookup.retry_policy.key_lifetime) = (Idempotency::Natural, FOREVER);
        let delay = spec.delay.map_or(self.timeout.max(MIN_DEFAULT_RECONCILE_DELAY), |delay| to_nanos(delay.0));
        self.reconcile = Some(Box::new(Reconcile { lookup, delay }));
        Ok(())
    }

    /// The name of a row's rate group, if the plan `has_row_groups`.
    pub fn render_group_name(&self, scope: &Scope) -> Result<String, String> {
        match &self.group.selector {
            GroupSelector::Template(template) => template.render(scope).map(|name| name.trim().to_owned()),
            GroupSelector::Destination | GroupSelector::Constant => self.step.render_row_destination(scope),
        }
    }

    /// A default timeout shrinks to fit the invocation's `time_budget`.
    pub fn get_timeout(&self, time_budget: Nanos) -> Nanos {
        if self.has_explicit_timeout { self.timeout } else { self.timeout.min(time_budget / 2) }
    }

    /// The highest cost that one request may have.
    pub fn get_max_cost(&self) -> u64 {
        let weighted_limits = self.rules.iter().filter(|rule| rule.is_weighted).map(|rule| rule.limit as u64);
        weighted_limits.min().unwrap_or(u64::from(u32::MAX))
    }

    pub fn prepare_request(&self, scope: &Scope) -> Result<(DynRequest, Weight), ErrorDetail> {
        let (request, mut weight) = self.step.prepare_request(scope).map_err(ErrorDetail::from_template_error)?;
        if let GroupSelector::Template(_) = self.group.selector {
            self.render_group_name(scope).map_err(ErrorDetail::from_template_error)?;
        }
        if let Some(cost) = &self.cost {
            let value = cost.eval(scope).map_err(ErrorDetail::from_template_error)?;
            let number = value_to_text(&value).ok().and_then(|text| text.trim().parse::<f64>().ok());
            let Some(number @ 0.0..) = number else {
                return Err(ErrorDetail::new("cost", format!("the cost `{value}` is not a number of 0 or more")));
            };
            weight.cost = number.ceil() as u64;
        }
        if weight.cost > self.get_max_cost() {
            let message =
                format!("a cost of {} can never fit the rate's limit of {}", weight.cost, self.get_max_cost());
            return Err(ErrorDetail::new("cost", message));
        }
        if weight.bytes > self.max_batch_bytes {
            let message = format!("{} bytes can never fit a batch of {}", weight.bytes, self.max_batch_bytes);
            return Err(ErrorDetail::new("too large", message));
        }
        Ok((request, weight))
    }
}
