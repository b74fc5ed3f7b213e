//! The queue message that triggers a chain's next invocation.

use serde::{Deserialize, Serialize};

use crate::model::time::{Timestamp, to_duration, to_nanos};
use crate::model::{ChainId, Error, Result, RunId};
use crate::ports::{Environment, MAX_DELAY, Queue};
use crate::storage::codec::{self, FORMAT_VERSION};
use crate::storage::retry_port_call;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Message {
    /// The field's name distinguishes this message from an upload notification on the same queue.
    #[serde(rename = "paceline")]
    format_version: u8,
    #[serde(rename = "run")]
    pub run_id: RunId,
    pub(crate) chain: ChainId,
    #[serde(rename = "hop")]
    pub(crate) sequence_number: u64,
    /// Distinguishes a redelivery of this message from another message with the same `sequence_number`.
    pub(crate) nonce: u32,
    /// Absent in format 1.
    checksum: Option<u32>,
}

impl Message {
    /// `None` if `text` is not a Paceline message.
    pub fn parse(text: &str) -> Result<Option<Message>> {
        let value: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        match value["paceline"].as_u64() {
            None => Ok(None),
            Some(version) if version > FORMAT_VERSION.into() => Err(Error::NewerFormat("a queued message".into())),
            Some(_) => {
                let is_intact = |message: &Message| match message.checksum {
                    Some(checksum) => checksum == message.compute_checksum(),
                    None => message.format_version == 1,
                };
                let message = serde_json::from_value(value).ok().filter(is_intact);
                message.map(Some).ok_or_else(|| Error::Corrupt("a queued message".into()))
            }
        }
    }

    fn compute_checksum(&self) -> u32 {
        codec::compute_checksum(&(self.format_version, self.run_id, self.chain, self.sequence_number, self.nonce))
    }
}

/// Enqueues a message for delivery at about `deliver_at`, or as late as the queue allows.
pub(crate) async fn enqueue_message(
    queue: &dyn Queue,
    environment: &Environment,
    (run_id, chain): (RunId, ChainId),
    sequence_number: u64,
    deliver_at: Timestamp,
) -> Result<()> {
    let nonce = environment.generate_random() as u32;
    let mut message = Message { format_version: FORMAT_VERSION, run_id, chain, sequence_number, nonce, checksum: None };
    message.checksum = Some(message.compute_checksum());
    let text = serde_json::to_string(&message).expect("a message serializes");
    let exact_delay = (deliver_at - environment.get_time()).clamp(0, to_nanos(MAX_DELAY));
    let resolution = to_nanos(queue.get_delay_resolution());
    // An early delivery costs billed sleep, and a late one costs throughput.
    let remainder = exact_delay % resolution;
    let delay = exact_delay - remainder + if remainder <= exact_delay / 32 { 0 } else { resolution };
    retry_port_call(|| queue.send_message(chain.get_stage(), text.clone(), to_duration(delay))).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_message_is_never_parsed() {
        let (run_id, chain) = (RunId::from_random(u64::MAX), ChainId::Lane { rerun_index: 1, lane_index: 2 });
        let mut message =
            Message { format_version: FORMAT_VERSION, run_id, chain, sequence_number: 3, nonce: 4, checksum: None };
        message.checksum = Some(message.compute_checksum());
        let text = serde_json::to_string(&message).unwrap();
        assert!(Message::parse(&text).unwrap().is_some());
        for bit_index in 0..8 * text.len() {
            let mut bytes = text.clone().into_bytes();
            bytes[bit_index / 8] ^= 1 << (bit_index % 8);
            for damaged in [&String::from_utf8_lossy(&bytes), &text[..bit_index / 8]] {
                assert!(!matches!(Message::parse(damaged), Ok(Some(_))), "{damaged}");
            }
        }
    }
}
