//! Writes a finished run's model for use without ferrofm.

use std::fs;
use std::path::Path;

use anyhow::Context;
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_core::{JobResources, Watchdog};
use ferrofm_export::{
    OnnxOptions, SAFETENSORS_FILES, TrainedModel, get_external_data_name, write_onnx, write_safetensors,
};
use ferrofm_run::paths::MODEL_MANIFEST_FILE;
use ferrofm_run::{SavedModel, SavedTable};
use ferrofm_storage::Location;

use crate::error::{Result, ensure_usage};

#[derive(Clone, Debug)]
pub enum ExportFormat {
    /// One graph from raw column values to the probability.
    Onnx(OnnxOptions),
    /// A directory with the weights, the vocabularies and the numeric transforms.
    Safetensors,
    /// The table of `column` as a Parquet file of values and vectors, which [`TrainJob::init_tables`](crate::TrainJob)
    /// reads.
    Embeddings { column: String },
}

/// `output` is a local path. Its files appear only when they are complete, and replace others only with `overwrite`.
pub fn export_model(run: &Location, format: ExportFormat, output: &Path, overwrite: bool) -> Result<()> {
    let output_name = output.display();
    ensure_usage!(
        !output.to_string_lossy().contains("://"),
        "option `out` must be a local path, and {output_name} is not"
    );
    let output = std::path::absolute(output).with_kind(ErrorKind::Usage)?;
    let (directory, file_names) = match format {
        ExportFormat::Onnx(_) | ExportFormat::Embeddings { .. } => {
            ensure_usage!(!output.exists() || output.is_file(), "{output_name} is not a file");
            let name = output.file_name().and_then(|name| name.to_str());
            let name =
                name.ok_or_else(|| ErrorKind::Usage.make_error("option `out` needs a file name in UTF-8"))?;
            let data_name = matches!(format, ExportFormat::Onnx(_)).then(|| get_external_data_name(name));
            (output.parent().unwrap_or(&output), Vec::from_iter(data_name.into_iter().chain([name.into()])))
        }
        ExportFormat::Safetensors => {
            ensure_usage!(!output.exists() || output.is_dir(), "{output_name} is not a directory");
            (&*output, SAFETENSORS_FILES.map(String::from).into())
        }
    };
    for path in file_names.iter().rev().map(|name| directory.join(name)) {
        ensure_usage!(
            overwrite || !path.exists(),
            "{} exists: choose another option `out`, or give option `overwrite`",
            path.display()
        );
    }

    let SavedModel { manifest, graph, dense, tables, vocabularies, .. } =
        &SavedModel::open(run, &JobResources::new(0, Watchdog::default())?)?;
    ensure_usage!(
        !Location::from_path(directory)?.join("model.json").is_same_file(&run.join(MODEL_MANIFEST_FILE)),
        "{output_name} is inside the run's own model: choose another option `out`"
    );
    let (config, features, sha256) = (&manifest.config.model, &manifest.features, &manifest.sha256);
    let segments = &Vec::from_iter(tables.iter().map(SavedTable::list_segments));
    let model = TrainedModel { config, graph, features, dense, tables: segments, vocabularies, sha256 };
    let write_files = |staging_directory: &Path| match format {
        ExportFormat::Onnx(options) => write_onnx(&model, &options, staging_directory, &file_names[1]),
        ExportFormat::Safetensors => write_safetensors(&model, staging_directory),
        ExportFormat::Embeddings { column } => {
            let table_index = features.find_table(&column)?;
            let gather_row = |id, row: &mut _| tables[table_index].gather_rows(&[id], row);
            let file = fs::File::create(staging_directory.join(&file_names[0]))?;
            features.write_embedding_file(vocabularies, table_index, gather_row, file)
        }
    };
    Ok(publish_files(directory, &file_names, write_files)
        .with_context(|| format!("cannot write {output_name}"))?)
}

/// `write_files` creates some of `file_names` in a staging directory, from which they move to `directory`. The last
/// one exists only while the others are complete and belong to it.
fn publish_files(
    directory: &Path,
    file_names: &[String],
    write_files: impl FnOnce(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    fs::create_dir_all(directory)?;
    let staging_directory = tempfile::tempdir_in(directory)?;
    write_files(staging_directory.path())?;
    file_names
        .iter()
        .rev()
        .map(|name| directory.join(name))
        .filter(|path| path.exists())
        .try_for_each(fs::remove_file)?;
    for name in file_names {
        let (staged_path, path) = (staging_directory.path().join(name), directory.join(name));
        if staged_path.exists() {
            fs::File::open(&staged_path)?.sync_all()?;
            fs::rename(staged_path, &path)?;
            tracing::info!("wrote {}", path.display());
        }
    }
    Ok(())
}
