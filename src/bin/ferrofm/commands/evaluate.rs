//! `ferrofm evaluate`.

use std::io::Write;

use anyhow::Result;
use ferrofm::Evaluation;

use crate::flags::{BadRowFlags, ScoringFlags};

/// Score a finished run's model on labelled rows.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferrofm evaluate run held_out.tsv --json")]
pub struct EvaluateArgs {
    #[command(flatten)]
    scoring: ScoringFlags,

    #[command(flatten)]
    bad_rows: BadRowFlags,

    /// Print JSON.
    #[arg(long)]
    json: bool,
}

pub fn run_command(EvaluateArgs { scoring, bad_rows, json }: EvaluateArgs) -> Result<()> {
    let Evaluation { metrics, skipped_row_count } =
        scoring.open_predictor()?.compute_metrics(&scoring.inputs, bad_rows.get_max_share())?;
    let mut stdout = std::io::stdout().lock();
    if metrics.auc.is_none() {
        tracing::warn!("{metrics}");
    }
    if json {
        let mut object = serde_json::to_value(&metrics)?;
        object["skipped_rows"] = skipped_row_count.into();
        return Ok(writeln!(stdout, "{object}")?);
    }
    let values = metrics.list_values();
    let width = values.iter().map(|(name, _)| name.chars().count() + 2).max().unwrap_or(0);
    writeln!(stdout, "{:<width$}{}", "rows", metrics.row_count)?;
    for (name, value) in values {
        writeln!(
            stdout,
            "{name:<width$}{}",
            value.map_or("undefined".into(), |value| format!("{value:.6}"))
        )?;
    }
    Ok(())
}
