//! Starts a run from a parent run's model, whose best checkpoint is rewritten, file by file, as this run's
//! step 0.

use std::sync::Arc;

use anyhow::Result;
use ferrofm_config::{Config, ModelKind};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::{ShardSpec, TableSpec, Watchdog};
use ferrofm_datasets::{Dataset, DatasetSplit, Features, TableSource};
use ferrofm_models::Graph;
use ferrofm_optimizers::{BLOCK_ROW_COUNT, LearningRateSchedule, RowOptimizer};
use ferrofm_proto::packed::{iter_floats, iter_integers};
use ferrofm_run::paths::{VOCABULARY_DIRECTORY, WARM_START_DIRECTORY};
use ferrofm_run::tensor_file::{ClaimedStore, ROW_FILE_BYTES, RowRecords, TensorFileWriter};
use ferrofm_run::{CheckpointCatalog, Claim, InitialState, ModelManifest, RunMetadata};
use ferrofm_storage::Location;

/// In a map from the parent's ids to this run's, marks a row that this run drops.
const DROPPED_ID: u32 = u32::MAX;

pub fn create_warm_start_state(
    parent_run: &Location,
    claim: &Claim,
    config: &Config,
    dataset: &Dataset,
    watchdog: &Watchdog,
) -> Result<InitialState> {
    let parent = ModelManifest::read(parent_run)?;
    let (catalog, _) = CheckpointCatalog::read(parent_run)?;
    let make_missing_checkpoint_error = || {
        ErrorKind::CorruptStorage.make_error(format!(
            "option `init_from` needs the optimiser's state, but {parent_run} has lost its best checkpoint"
        ))
    };
    let checkpoint = catalog.find_by_step(parent.step).ok_or_else(make_missing_checkpoint_error)?;
    let is_parent_cold_started =
        RunMetadata::read(parent_run)?.is_some_and(|metadata| metadata.init_from.is_none());
    let parent_graph = parent.build_graph()?;
    let parent_tables = &parent_graph.input_spec.tables;
    let (features, sources) = if is_parent_cold_started && checkpoint.fingerprint == dataset.get_fingerprint()
    {
        // The same rows again, as when an fnn starts from an fm: their counts must not double, and their ids
        // stay.
        let features = Features::refit_vocabularies(&parent.features, dataset, &config.features)?;
        let fields = features.fields().iter().enumerate();
        let sources = Vec::from_iter(
            fields.map(|(index, field)| Some(TableSource::from_identity(index, field.row_count))),
        );
        (features, sources)
    } else {
        let (source, destination) =
            (parent_run.join(VOCABULARY_DIRECTORY), claim.run.join(VOCABULARY_DIRECTORY));
        Features::merge_with_parent(&parent.features, &source, dataset, &config.features, &destination)?
    };

    let optimizers =
        Vec::from_iter(parent_tables.iter().map(|table| RowOptimizer::new(&parent.config, table)));
    let lr_decay_steps = checkpoint.progress.lr_decay_steps.clone();
    let mut schedule = LearningRateSchedule::new(&parent.config.train, checkpoint.step_count, lr_decay_steps);
    schedule.set_current_step(parent.step);
    let parent_dense_len = parent_graph.layout.dense_len;
    let mut parent_dense = [(); 3].map(|()| vec![0.0; parent_dense_len]);
    let store = Arc::new(ClaimedStore { claim: claim.clone(), watchdog: watchdog.clone() });
    let mut writer = TensorFileWriter::new(store, WARM_START_DIRECTORY, ShardSpec::SINGLE);
    for file in &checkpoint.files {
        let content = file.read_from_run(parent_run, watchdog)?.ok_or_else(make_missing_checkpoint_error)?;
        if file.is_dense {
            let range = file.get_shard_spec().get_dense_range(parent_dense_len);
            for (values, saved) in parent_dense.iter_mut().zip(file.decode_dense(&content, range.len())?) {
                values[range.clone()]
                    .iter_mut()
                    .zip(iter_floats(saved))
                    .for_each(|(value, saved)| *value = saved);
            }
        } else {
            let tables =
                file.decode_rows(&content, optimizers.iter().map(|optimizer| optimizer.record_len))?;
            let remap_table = |TableSource { parent_table_index: index, new_row_ids }: &TableSource| {
                remap_rows(tables[*index], new_row_ids, &optimizers[*index], &schedule)
            };
            writer.write_rows(&Vec::from_iter(
                sources.iter().map(|source| source.as_ref().map_or_default(remap_table)),
            ))?;
        }
    }

    let graph = Graph::new(&config.model, &features.build_input_spec(config.model.get_table_dim()))?;
    let weights = graph
        .layout
        .create_initial_weights(config.train.seed, &dataset.get_positive_rates(DatasetSplit::Train));
    // A model of the same kind keeps its dense parameters. An fnn takes only the tables of its fm.
    let (dense, prior_dense_step_count) = if config.model.kind == parent.config.model.kind {
        let dense = graph.transfer_dense_state(&config.model, &parent_graph, &parent_dense, weights);
        (dense.with_kind(ErrorKind::Usage)?, parent.prior_dense_step_count + parent.step)
    } else {
        ([weights, vec![0.0; graph.layout.dense_len], vec![0.0; graph.layout.dense_len]], 0)
    };
    // No weight can hide a new field from an FM's term, so its rows start at zero, and that term gives them a gradient.
    // Without the term, zero rows behind zero weights would never change.
    if matches!(config.model.kind, ModelKind::Fm | ModelKind::Deepfm | ModelKind::Din)
        && sources.iter().any(Option::is_some)
    {
        for table_index in (0..sources.len()).filter(|&index| sources[index].is_none()) {
            write_zero_rows(&mut writer, config, &graph.input_spec.tables, table_index)?;
        }
    }
    writer.write_dense(dense.each_ref().map(Vec::as_slice))?;
    Ok(InitialState { features, warm_start_files: writer.flush_files()?.to_vec(), prior_dense_step_count })
}

fn write_zero_rows(
    writer: &mut TensorFileWriter,
    config: &Config,
    specs: &[TableSpec],
    table_index: usize,
) -> Result<()> {
    let optimizer = RowOptimizer::new(config, &specs[table_index]);
    let mut record = vec![0.0; optimizer.record_len];
    optimizer.initialize_record(&mut record, Seed::new(config.train.seed, Purpose::TableRows));
    record[..optimizer.row_width].fill(0.0);
    let mut tables = Vec::from_iter(specs.iter().map(|_| RowRecords::default()));
    for id in 0..specs[table_index].row_count {
        tables[table_index].push(id, &record);
        if size_of_val(&tables[table_index].records[..]) >= ROW_FILE_BYTES {
            writer.write_rows(&tables)?;
            tables[table_index].clear();
        }
    }
    writer.write_rows(&tables)
}

/// Translates one table's packed `ids` by `id_map`, and turns its `records` into those of rows at step 0.
fn remap_rows(
    (ids, records): (&[u8], &[u8]),
    id_map: &[u32],
    optimizer: &RowOptimizer,
    schedule: &LearningRateSchedule,
) -> RowRecords {
    let mut rows = RowRecords::default();
    for (parent_id, record) in iter_integers(ids).zip(records.chunks_exact(4 * optimizer.record_len)) {
        if let Some(&id) = id_map.get(parent_id as usize).filter(|&&id| id != DROPPED_ID) {
            rows.ids.push(id);
            rows.records.extend(iter_floats(record));
        }
    }
    for block in rows.records.chunks_mut(BLOCK_ROW_COUNT * optimizer.record_len) {
        let decays = optimizer.compute_decays(block.chunks_exact(optimizer.record_len), schedule);
        for (record, decay) in block.chunks_exact_mut(optimizer.record_len).zip(decays) {
            optimizer.apply_pending_decay(record, decay, 0);
        }
    }
    rows
}
