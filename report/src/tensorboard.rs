//! TensorBoard's event files.
//!
//! Events are appended to the last file, and a file is named after the step and split of its first record. Steps
//! that are repeated after a rollback have the same loss, and are not written again.

use std::fmt::Display;

use anyhow::Result;
use ferrofm_storage::Location;
use prost::Message;

use crate::metrics::MetricRecord;

const FILE_PREFIX: &str = "events.out.tfevents.";
/// The TFRecord format masks a CRC by rotating it right by 15 bits and adding this constant.
const CRC_MASK_DELTA: u32 = 0xA282_EAD8;

// The fields of TensorFlow's `event.proto` and `summary.proto` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<EventSummary>,
}

#[derive(Message)]
struct EventSummary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<SummaryValue>,
}

#[derive(Message)]
struct SummaryValue {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// Appends those of the sorted `records` that come after the last event in `directory`.
pub fn append_events(records: &[MetricRecord], directory: &Location) -> Result<()> {
    let last_file_name =
        directory.list_files()?.into_iter().rfind(|name| name.starts_with(FILE_PREFIX)).unwrap_or_default();
    let last_file = directory.join(&last_file_name);
    let old_content = if last_file_name.is_empty() { Default::default() } else { last_file.read()? };
    let (last_key, is_intact) = find_last_key(&old_content);
    let is_written = |record: &MetricRecord| match &last_key {
        Some(last_key) => format_key(record.step, record.split) <= *last_key,
        None => *format_key(record.step, record.split) < *last_file_name.trim_prefix(FILE_PREFIX),
    };
    let new_records = &records[records.partition_point(is_written)..];
    let Some(first) = new_records.first() else { return Ok(()) };

    let (is_appended, mut content) = (last_key.is_some() && is_intact, Vec::new());
    if !is_appended {
        let header =
            Event { wall_time: first.time, file_version: Some("brain.Event:2".into()), ..Event::default() };
        append_tf_record(&mut content, &header);
    }
    for MetricRecord { step, split, time, values } in new_records {
        let values = values.iter().map(|(name, value)| SummaryValue {
            tag: format!("{split}/{name}"),
            simple_value: Some(*value as f32),
        });
        let summary = Some(EventSummary { value: values.collect() });
        append_tf_record(&mut content, &Event { wall_time: *time, step: *step, file_version: None, summary });
    }
    match is_appended {
        true => last_file.append(&old_content, &content),
        false => {
            directory.join(&format!("{FILE_PREFIX}{}", format_key(first.step, first.split))).write(content)
        }
    }
}

/// The step is padded to the 10 digits of a `u32`, so that the keys sort like the records.
fn format_key(step: u64, split: impl Display) -> String {
    format!("{step:010}.{split}")
}

/// Returns the key of the last valid event in `content`, and whether nothing follows it. A crash during an append
/// leaves an invalid tail, at which TensorBoard stops reading the file.
fn find_last_key(mut content: &[u8]) -> (Option<String>, bool) {
    let last_data = std::iter::from_fn(|| {
        let (len, rest) = split_field(content, 8)?;
        let (data, rest) = split_field(rest, u64::from_le_bytes(len.try_into().ok()?) as usize)?;
        content = rest;
        Some(data)
    })
    .last();
    let last_key = last_data.and_then(|data| {
        let event = Event::decode(data).ok()?;
        Some(format_key(event.step, event.summary?.value.first()?.tag.split('/').next()?))
    });
    (last_key, content.is_empty())
}

/// Returns the first `len` bytes of `content` and what follows their checksum, if that matches.
fn split_field(content: &[u8], len: usize) -> Option<(&[u8], &[u8])> {
    let (field, rest) = content.split_at_checked(len)?;
    Some((field, rest.strip_prefix(&compute_masked_crc(field))?))
}

/// Appends `event` as a TFRecord: the length and then the data, each followed by its masked CRC-32C.
fn append_tf_record(content: &mut Vec<u8>, event: &Event) {
    let data = event.encode_to_vec();
    for field in [&(data.len() as u64).to_le_bytes()[..], &data] {
        content.extend(field);
        content.extend(compute_masked_crc(field));
    }
}

fn compute_masked_crc(field: &[u8]) -> [u8; 4] {
    crc32c::crc32c(field).rotate_right(15).wrapping_add(CRC_MASK_DELTA).to_le_bytes()
}
