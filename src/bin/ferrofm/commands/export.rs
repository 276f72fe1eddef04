//! `ferrofm export`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ferrofm::{ExportFormat, Location, OnnxOptions, export_model};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum FormatName {
    /// One graph from raw column values to probability.
    Onnx,
    /// A directory with the weights, the vocabularies and the numeric transforms.
    Safetensors,
    /// One table as a Parquet file of values and vectors, which --init-table reads.
    Embeddings,
}

/// Write a finished run's model for use without ferrofm.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferrofm export run --format onnx --out model.onnx")]
pub struct ExportArgs {
    /// A finished run.
    run: Location,

    /// What to write.
    #[arg(long)]
    format: FormatName,

    /// A local file for onnx and embeddings, or a local directory for safetensors.
    #[arg(long = "out", value_name = "PATH")]
    output: PathBuf,

    /// For embeddings: the column whose table to write.
    #[arg(long, value_name = "COL", required_if_eq("format", "embeddings"))]
    table: Option<String>,

    /// For onnx: take ids instead of categories' text, and leave the vocabularies out.
    #[arg(long)]
    ids: bool,

    /// For onnx: put the weights in PATH.data, as happens anyway past 2 GB.
    #[arg(long)]
    external_data: bool,

    /// Replace the files of an earlier export.
    #[arg(long)]
    overwrite: bool,
}

pub fn run_command(
    ExportArgs { run, format, output, table, ids, external_data, overwrite }: ExportArgs,
) -> Result<()> {
    ensure!(
        format == FormatName::Onnx || !(ids || external_data),
        "--ids and --external-data are for --format onnx"
    );
    ensure!(format == FormatName::Embeddings || table.is_none(), "--table is for --format embeddings");
    let format = match format {
        FormatName::Onnx => {
            ExportFormat::Onnx(OnnxOptions { takes_ids: ids, has_external_data: external_data })
        }
        FormatName::Safetensors => ExportFormat::Safetensors,
        FormatName::Embeddings => ExportFormat::Embeddings { column: table.unwrap_or_default() },
    };
    Ok(export_model(&run, format, &output, overwrite)?)
}
