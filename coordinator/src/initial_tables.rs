//! Initialises tables from files of values and vectors, whose rows become part of the run's step 0.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ferrofm_config::Config;
use ferrofm_core::error::ErrorKind;
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::{ShardSpec, Watchdog};
use ferrofm_datasets::{Dataset, EmbeddingFile, FIRST_ID, Features};
use ferrofm_optimizers::RowOptimizer;
use ferrofm_run::Claim;
use ferrofm_run::paths::WARM_START_DIRECTORY;
use ferrofm_run::tensor_file::{ClaimedStore, ROW_FILE_BYTES, RowRecords, TensorFile, TensorFileWriter};
use ferrofm_storage::Location;

/// `sources` has a file for each of some columns. The rows that it gives have a new optimiser state. Shards load the
/// returned files after any others, so that these rows replace a parent run's.
pub fn write_initial_tables(
    sources: &BTreeMap<String, Location>,
    claim: &Claim,
    config: &Config,
    features: &Features,
    dataset: &Dataset,
    watchdog: &Watchdog,
) -> Result<Vec<TensorFile>> {
    let specs = features.build_input_spec(config.model.get_table_dim()).tables;
    let store = Arc::new(ClaimedStore { claim: claim.clone(), watchdog: watchdog.clone() });
    let mut writer =
        TensorFileWriter::new(store, &format!("{WARM_START_DIRECTORY}/tables"), ShardSpec::SINGLE);
    let mut tables = Vec::from_iter(specs.iter().map(|_| RowRecords::default()));
    for (column, location) in sources {
        let table_index = features.find_table(column)?;
        let (spec, mut row_count) = (&specs[table_index], 0);
        let optimizer = RowOptimizer::new(config, spec);
        // The file's rows replace the random values.
        let mut record = vec![0.0; optimizer.record_len];
        optimizer.initialize_record(&mut record, Seed::new(config.train.seed, Purpose::TableRows));
        EmbeddingFile::open(location)?.visit_rows(
            features,
            dataset,
            table_index,
            spec.embedding_dim,
            |id, row| {
                record[..row.len()].copy_from_slice(row);
                tables[table_index].push(id, &record);
                row_count += 1;
                if size_of_val(&tables[table_index].records[..]) >= ROW_FILE_BYTES {
                    writer.write_rows(&tables)?;
                    tables[table_index].clear();
                }
                Ok(())
            },
        )?;
        writer.write_rows(&tables)?;
        tables[table_index].clear();
        let value_count = spec.row_count - FIRST_ID;
        ensure!(
            row_count > 0,
            ErrorKind::InvalidData.make_error(format!(
                "{location} has none of the {value_count} values of `{column}` that have a table row"
            ))
        );
        tracing::info!("{location} initialises {row_count} of the {value_count} values of `{column}`");
    }
    Ok(writer.flush_files()?.to_vec())
}
