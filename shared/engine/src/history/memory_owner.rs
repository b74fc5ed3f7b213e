//! Keeps a job from using the memory that another job with its name, or another destination, has written.

use paceline_job::{Problem, Section};
use serde::{Deserialize, Serialize};

use crate::chain::Lease;
use crate::model::Result;
use crate::plan::{CompiledStep, Plan};
use crate::storage::v1::{self, Stored};
use crate::storage::{codec, keys};

#[derive(PartialEq, Serialize, Deserialize)]
struct MemoryOwner {
    /// Empty for a pushed job.
    directory: String,
    /// Hashed, because a destination may come from a secret.
    destination_hashes: Vec<u64>,
}

impl Stored for MemoryOwner {
    type V1 = v1::Absent;
}

pub(super) async fn check_memory_owner(lease: &Lease<'_>, plan: &Plan) -> Result<()> {
    let (job, key) = (&plan.job, keys::build_memory_owner_key(&plan.job.name));
    let effects = plan.steps[plan.get_step_range(Section::Steps)].iter().filter_map(CompiledStep::get_effect);
    let destination_hashes = effects.map(|effect| keys::compute_short_hash([effect.step.get_profile().destination]));
    let directory = job.directory.to_string_lossy().into_owned();
    let present = MemoryOwner { directory, destination_hashes: destination_hashes.collect() };
    let difference = match lease.storage.get_value::<MemoryOwner>(&key).await? {
        Some((stored, _)) if stored == present => return Ok(()),
        _ if lease.run.history.accepts_moved_job => None,
        Some((MemoryOwner { directory, .. }, _))
            if !directory.is_empty() && !present.directory.is_empty() && directory != present.directory =>
        {
            Some(format!("by a job file in {directory}"))
        }
        Some((stored, _))
            if stored.destination_hashes.iter().any(|hash| !present.destination_hashes.contains(hash)) =>
        {
            Some("for another destination".into())
        }
        _ => None,
    };
    let Some(difference) = difference else {
        return lease.storage.overwrite_item(&key, codec::encode_value(&present)).await;
    };
    let help = "give this job its own `name` or, if it is the same job and has moved, run it once with --moved";
    Err(Problem::new(format!("the memory of the job `{}` was written {difference}", job.name)).help(help).into())
}
