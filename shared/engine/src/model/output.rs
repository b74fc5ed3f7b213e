//! A step's output, inline or by reference to a response blob.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// What a spilled array counts as in memory budgets, since rendering it reads blobs of about this size.
const SPILLED_ARRAY_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Output {
    /// On one line, with secrets sealed.
    #[serde(rename = "j")]
    Json(Bytes),
    #[serde(rename = "b")]
    Spilled { blob_id: u64, index: u32 },
    /// A batch's response, which the results show only for the batch's first row.
    #[serde(rename = "s")]
    Shared { blob_id: u64, first_row_number: u64, first_element_index: u32 },
    /// The outputs of a `for_each`, of which some are not inline.
    #[serde(rename = "a")]
    Array(Vec<Output>),
}

impl Output {
    pub const NULL: Self = Self::Json(Bytes::from_static(b"null"));

    pub fn from_elements(elements: Vec<Output>) -> Self {
        match elements.iter().all(|element| element.get_inline_json().is_some()) {
            true => Self::Json(join_json_array(elements.iter().filter_map(Self::get_inline_json))),
            false => Self::Array(elements),
        }
    }

    pub fn get_inline_json(&self) -> Option<&Bytes> {
        match self {
            Self::Json(json) => Some(json),
            _ => None,
        }
    }

    /// Removes the references to rows of its batch, which another run numbers differently. Returns the ids of its blobs.
    pub fn detach_from_batch(&mut self) -> Vec<u64> {
        match *self {
            Self::Json(_) => Vec::new(),
            Self::Spilled { blob_id, .. } => vec![blob_id],
            Self::Shared { blob_id, .. } => {
                *self = Self::Spilled { blob_id, index: 0 };
                vec![blob_id]
            }
            Self::Array(ref mut elements) => elements.iter_mut().flat_map(Self::detach_from_batch).collect(),
        }
    }

    pub fn estimate_size(&self) -> usize {
        match self {
            Self::Json(json) => json.len(),
            Self::Spilled { .. } | Self::Shared { .. } => 0,
            Self::Array(_) => SPILLED_ARRAY_BYTES,
        }
    }
}

pub(crate) fn join_json_array(elements: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Bytes {
    let mut array = vec![b'['];
    for element in elements {
        paceline_job::json::write_comma(&mut array);
        array.extend_from_slice(element.as_ref());
    }
    array.push(b']');
    array.into()
}
