//! What a run costs on AWS, at the list prices of us-east-1 and with no free tier.
//!
//! The simulator counts a [`Usage`] at the ports, and checks [`Usage::estimate_from_workload`] against it.

/// What AWS bills for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    /// DynamoDB: started kilobytes written, and started four kilobytes read.
    pub write_units: f64,
    pub read_units: f64,
    /// S3: puts and lists, and gets.
    pub puts: f64,
    pub gets: f64,
    /// Each is sent, received and deleted, and invokes a function.
    pub messages: f64,
    /// Inside invocations of 128 MB on x86-64.
    pub seconds: f64,
}

/// What is known of a run before it starts.
#[derive(Debug, Clone, Copy)]
pub struct Workload {
    pub rows: f64,
    pub requests: f64,
    pub seconds: f64,
    pub concurrency: f64,
    pub lanes: f64,
    pub chunk_rows: f64,
    pub chunk_seconds: f64,
}

/// What an estimate assumes of the API.
pub const LATENCY_SECONDS: f64 = 0.05;
pub const REPLY_BYTES: f64 = 200.0;

impl Usage {
    pub fn compute_dollars(&self) -> f64 {
        let per_million = 0.625 * self.write_units
            + 0.125 * self.read_units
            + 5.0 * self.puts
            + 0.4 * self.gets
            + (3.0 * 0.4 + 0.2) * self.messages;
        per_million / 1e6 + self.seconds * 0.125 * 0.000_016_666_7
    }

    pub fn estimate_from_workload(workload: &Workload) -> Usage {
        let seconds =
            workload.seconds.max(workload.requests * LATENCY_SECONDS / (workload.concurrency * workload.lanes));
        // Long intervals are spent in the queue, at the cost of an invocation for each request.
        let waits_in_queue = seconds * workload.lanes > 2.6 * workload.requests;
        let billed_seconds =
            if waits_in_queue { workload.requests * (LATENCY_SECONDS + 0.2) } else { seconds * workload.lanes };
        let chunks = (workload.rows / workload.chunk_rows)
            .max(if waits_in_queue { workload.requests } else { billed_seconds / workload.chunk_seconds })
            .ceil();
        let checkpoints =
            (workload.requests / workload.concurrency).max((4.0 * billed_seconds).min(workload.requests)) + chunks;
        let (segments, pages) =
            ((workload.rows / 8192.0).ceil(), chunks + checkpoints / 256.0 + workload.rows / 8192.0);
        Usage {
            // A checkpoint wastes the rest of its last kilobyte, and a reply is stored with its events.
            write_units: 0.6 * checkpoints
                + workload.requests * REPLY_BYTES * 1.15 / 1024.0
                + 1.5 * billed_seconds
                + 6.0 * chunks
                + 30.0,
            read_units: billed_seconds + 5.0 * chunks + 30.0,
            puts: 2.0 * segments + pages + 6.0,
            gets: 2.0 * segments + pages + chunks,
            messages: chunks + 3.0,
            seconds: billed_seconds + workload.rows / 20_000.0 + 1.0,
        }
    }
}
