//! One exchange with the shared state: a report for a permit.

use std::time::Duration;

use super::permit::{PERMIT_HORIZON, Permit, PermitRequest};
use super::shared_state::SharedLimiterState;
use crate::model::Result;
use crate::model::time::{MILLISECOND, Nanos, Timestamp};
use crate::ports::{Environment, Item, Key, PutOutcome};
use crate::storage::{Storage, codec};

pub(crate) struct Renewal {
    pub(super) permit: Permit,
    /// `None` if the group needs no item.
    pub(super) item: Option<Item>,
    pub(super) requested_at: Timestamp,
}

/// How soon after requesting a permit a limiter can use it.
pub(super) fn compute_lead_time(store_latency: Nanos) -> Nanos {
    (30 * MILLISECOND + 3 * store_latency).min(PERMIT_HORIZON / 2)
}

/// Applies `request` to the shared state by compare-and-swap.
pub(super) async fn update_shared_state(
    storage: &Storage,
    environment: &Environment,
    key: Key,
    mut current: Option<Item>,
    mut request: PermitRequest,
) -> Result<Renewal> {
    if current.is_none() {
        let started_at = environment.get_time();
        current = storage.get_item(&key).await?;
        // At a slow rate this is the invocation's only renewal, and a slot that starts too soon is lost.
        if let Some(demand) = &mut request.demand {
            demand.lead_time = compute_lead_time(environment.get_time() - started_at);
        }
    }
    let mut conflict_count = 0;
    loop {
        let requested_at = environment.get_time();
        let (mut state, version) = match &current {
            Some(item) => (codec::decode_value(&item.body, &key)?, item.version),
            None => (SharedLimiterState::default(), 0),
        };
        let permit = state.grant_permit(&request, requested_at);
        if current.is_none() && !request.is_worth_storing() {
            return Ok(Renewal { permit, item: None, requested_at });
        }
        let item = Item { version: version + 1, body: codec::encode_value(&state) };
        match storage.put_item(&key, item.version, item.body.clone()).await? {
            PutOutcome::Stored => return Ok(Renewal { permit, item: Some(item), requested_at }),
            PutOutcome::Conflict(newer) => current = Some(newer),
        }
        // The first conflict only means that the cached item was stale.
        conflict_count += 1;
        if conflict_count > 2 {
            let jitter_millis = environment.generate_random() % (2 << conflict_count.min(7));
            tokio::time::sleep(Duration::from_millis(jitter_millis)).await;
        }
    }
}
