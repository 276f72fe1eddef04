//! Small groups of flags, and value parsers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use ferrofm::{DeviceChoice, Location, ParameterPlacement, Predictor, WorkerOptions};

use super::input::InputFlags;
use crate::terminal::create_progress_bar;

#[derive(clap::Args)]
struct DeviceFlag {
    /// Where to compute: auto, cpu, cuda, cuda:N, or cuda-emulated, which runs the GPU kernels on the CPU for tests.
    #[arg(long, env = "FERROFM_DEVICE", default_value = "auto")]
    device: DeviceChoice,
}

#[derive(clap::Args)]
pub struct WorkerFlags {
    #[command(flatten)]
    device: DeviceFlag,

    /// Where the parameters are during training: auto, worker (on its GPU, while it computes every micro-batch) or
    /// shards. The model is the same.
    #[arg(long, env = "FERROFM_PARAMETER_PLACEMENT", default_value = "auto", value_name = "PLACEMENT")]
    parameter_placement: ParameterPlacement,

    /// The GPU memory for table rows; larger tables are cached [default: from the free memory]
    #[arg(long, env = "FERROFM_DEVICE_MEMORY", value_name = "SIZE")]
    device_memory: Option<ByteSize>,
}

impl WorkerFlags {
    pub fn to_options(&self) -> WorkerOptions {
        WorkerOptions {
            device: self.device.device,
            parameter_placement: self.parameter_placement,
            device_memory: self.device_memory.map(|size| size.as_u64()),
        }
    }
}

#[derive(clap::Args)]
pub struct TimeoutFlags {
    /// The timeout: exit with an error, for a supervisor to restart, when an operation hangs or a peer or a bucket is
    /// unreachable for this long.
    #[arg(long = "give-up-after", env = "FERROFM_GIVE_UP_AFTER", default_value = "10m", value_name = "TIME", value_parser = parse_positive_duration)]
    pub timeout: Duration,
}

#[derive(clap::Args)]
pub struct BadRowFlags {
    /// Skip and count malformed rows, instead of stopping at the first.
    #[arg(long)]
    skip_bad_rows: bool,

    /// Stop if --skip-bad-rows would skip more than this fraction of the rows [default: 0.01]
    #[arg(long, value_name = "SHARE", requires = "skip_bad_rows", value_parser = parse_fraction)]
    max_bad_rows: Option<f64>,
}

impl BadRowFlags {
    /// Returns `None` if the first bad row is an error.
    pub fn get_max_share(&self) -> Option<f64> {
        self.skip_bad_rows.then(|| self.max_bad_rows.unwrap_or(0.01))
    }
}

#[derive(clap::Args)]
pub struct ScoringFlags {
    /// A finished run.
    run: Location,

    /// Raw files, directories or globs. Columns are matched by name.
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<String>,

    #[command(flatten)]
    input_format: InputFlags,

    #[command(flatten)]
    device: DeviceFlag,
}

impl ScoringFlags {
    /// The predictor shows a progress bar until it is dropped.
    pub fn open_predictor(&self) -> Result<Predictor> {
        let predictor =
            Predictor::open(&self.run, self.device.device)?.with_input_format(self.input_format.to_format());
        let bar = create_progress_bar(0, "{spinner} {human_pos} rows, {per_sec:0}");
        Ok(predictor.with_progress(move |row_count| bar.inc(row_count)))
    }
}

pub fn parse_fraction(text: &str) -> Result<f64> {
    Some(text.parse()?)
        .filter(|fraction| (0.0..=1.0).contains(fraction))
        .context("it must be a number from 0 to 1")
}

/// A time such as `30s` or `5m`.
pub fn parse_positive_duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(!duration.is_zero(), "it must be more than zero");
    Ok(duration)
}

pub fn create_shard_count_parser() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=999)
}
