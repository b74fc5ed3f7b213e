//! Keeps a bounded number of writes in flight while the caller prepares the next.

use futures::future::BoxFuture;
use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt};

use crate::model::Result;

const MAX_IN_FLIGHT: usize = 2;

pub(crate) struct BoundedWriter<'a, T> {
    in_flight: FuturesOrdered<BoxFuture<'a, Result<T>>>,
    results: Vec<T>,
}

impl<'a, T> BoundedWriter<'a, T> {
    pub fn new() -> Self {
        Self { in_flight: FuturesOrdered::new(), results: Vec::new() }
    }

    /// Starts `write`, and waits only if `MAX_IN_FLIGHT` writes are in flight.
    pub async fn start_write(&mut self, write: impl Future<Output = Result<T>> + Send + 'a) -> Result<()> {
        self.in_flight.push_back(write.boxed());
        while let Some(Some(result)) = self.in_flight.next().now_or_never() {
            self.results.push(result?);
        }
        self.wait_for_in_flight_count(MAX_IN_FLIGHT - 1).await
    }

    /// Waits for every write, and returns the results since the last call in order.
    pub async fn flush_writes(&mut self) -> Result<Vec<T>> {
        self.wait_for_in_flight_count(0).await?;
        Ok(std::mem::take(&mut self.results))
    }

    async fn wait_for_in_flight_count(&mut self, max_count: usize) -> Result<()> {
        while self.in_flight.len() > max_count {
            self.results.extend(self.in_flight.next().await.transpose()?);
        }
        Ok(())
    }
}
