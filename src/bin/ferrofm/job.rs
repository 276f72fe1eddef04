//! What `train` and `coordinator` share: their flags, and how they show a job.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferrofm::{
    ConvertProgress, ConvertStage, JobObserver, JobStatus, Location, StopToken, Summary, TrainJob,
    WorkerDeployment,
};
use parking_lot::Mutex;

use crate::flags::{
    AccessFlags, ConvertFlags, SettingFlags, TimeoutFlags, create_shard_count_parser, parse_positive_duration,
};
use crate::process::install_signal_handler;
use crate::terminal::{StageBar, create_progress_bar, describe_progress, is_interactive};

/// How often progress is logged when there is no terminal for a bar.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct JobFlags {
    /// A dataset, or raw files, which are converted into the run.
    #[arg(required = true)]
    data: Vec<String>,

    /// The run's directory, or an s3://, gs:// or az:// URL.
    #[arg(long = "out", value_name = "RUN")]
    output: Location,

    /// Replace a different run at --out, once this one has finished. The same run is resumed as usual.
    #[arg(long)]
    overwrite: bool,

    /// Start from this finished run's model and optimiser state.
    #[arg(long, value_name = "RUN")]
    init_from: Option<Location>,

    /// Start a column's table from a Parquet file with the columns `value` and `vector`. It may be repeated.
    #[arg(long = "init-table", value_name = "COL=FILE", value_parser = parse_table_file)]
    init_tables: Vec<(String, Location)>,

    /// The number of shards in this process. It does not affect the result.
    #[arg(long = "shards", value_name = "N", default_value_t = 1, value_parser = create_shard_count_parser())]
    local_shard_count: u32,

    /// Take a checkpoint this often, as well as at each epoch's end and each best model.
    #[arg(long = "checkpoint-every", value_name = "TIME", default_value = "5m", value_parser = parse_positive_duration)]
    checkpoint_interval: Duration,

    #[command(flatten)]
    timeout: TimeoutFlags,

    #[command(flatten)]
    settings: SettingFlags,

    #[command(flatten, next_help_heading = "Conversion of raw files")]
    convert: ConvertFlags,

    #[command(flatten)]
    access: AccessFlags,
}

fn parse_table_file(text: &str) -> Result<(String, Location)> {
    let (column, file) = text.split_once('=').context("expected COL=FILE")?;
    Ok((column.into(), file.parse()?))
}

impl JobFlags {
    pub fn run_job(self, workers: WorkerDeployment, listen_address: Option<String>) -> Result<()> {
        let observer = Arc::new(TerminalObserver::default());
        let mut job = TrainJob::new(&self.data, self.output);
        job.settings = self.settings.read_settings()?;
        job.data = self.convert.read_options(&self.data)?;
        job.convert_resources = self.convert.resolve_resources()?;
        job.init_tables = self.init_tables.into_iter().collect();
        job.credentials = self.access.read_credentials()?;
        (job.overwrite, job.init_from, job.workers, job.listen_address) =
            (self.overwrite, self.init_from, workers, listen_address);
        (job.local_shard_count, job.checkpoint_interval) = (self.local_shard_count, self.checkpoint_interval);
        (job.timeout, job.stop_token, job.observer) =
            (self.timeout.timeout, observer.stop_token.clone(), observer.clone());
        let result = ferrofm::train_model(job);
        observer.bar.0.lock().take();
        result?;
        Ok(observer.print_error.lock().take().map_or(Ok(()), Err)?)
    }
}

#[derive(Default)]
struct TerminalObserver {
    bar: StageBar,
    stop_token: StopToken,
    /// Present during training.
    last_log_time: Mutex<Option<Instant>>,
    print_error: Mutex<Option<io::Error>>,
}

impl ConvertProgress for TerminalObserver {
    fn begin_stage(&self, stage: ConvertStage, total: u64) {
        self.bar.begin_stage(stage, total);
    }

    fn add_progress(&self, amount: u64) {
        self.bar.add_progress(amount);
    }
}

impl JobObserver for TerminalObserver {
    /// Until now a signal ends the process at once, which loses nothing.
    fn handle_training_start(&self) -> io::Result<()> {
        *self.bar.0.lock() = Some(create_progress_bar(1, "{msg} {wide_bar}"));
        *self.last_log_time.lock() = Some(Instant::now());
        let stop_token = self.stop_token.clone();
        install_signal_handler(move || {
            tracing::info!("stopping at a checkpoint; a second signal stops at once");
            stop_token.request_stop();
        })
    }

    fn handle_status(&self, status: &JobStatus) {
        if let Some(bar) = &*self.bar.0.lock() {
            bar.set_length(status.plan.step_count);
            bar.set_position(status.progress.step);
            bar.set_message(describe_progress(status));
        }
        if let Some(time) = self
            .last_log_time
            .lock()
            .as_mut()
            .filter(|time| !is_interactive() && time.elapsed() > LOG_INTERVAL)
        {
            tracing::info!("{}", describe_progress(status));
            *time = Instant::now();
        }
    }

    fn handle_summary(&self, summary: &Summary) {
        self.bar.0.lock().take();
        self.last_log_time.lock().take();
        *self.print_error.lock() = print_summary(summary).err();
    }
}

fn print_summary(summary: &Summary) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    for (name, metrics) in [("validation", &summary.valid), ("test", &summary.test)] {
        metrics.iter().try_for_each(|metrics| writeln!(stdout, "{name:<13}{metrics}"))?;
    }
    writeln!(
        stdout,
        "{:<13}{} rows at {:.0} rows/s",
        "trained", summary.trained_row_count, summary.rows_per_second
    )?;
    writeln!(stdout, "{:<13}{}", "model_sha256", summary.model_sha256)
}
