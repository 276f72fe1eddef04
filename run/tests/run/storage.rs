//! Claims, metadata, checkpoints and model files in a temporary directory.

use std::sync::Arc;

use ferrofm_config::Config;
use ferrofm_core::error::ErrorKind;
use ferrofm_core::{FencingToken, InputSpec, JobResources, ShardSpec, Watchdog};
use ferrofm_models::Graph;
use ferrofm_run::paths::{CHECKPOINT_DIRECTORY, METADATA_FILE};
use ferrofm_run::tensor_file::{ClaimedStore, FileStore, RowRecords, TensorFile, TensorFileWriter};
use ferrofm_run::{
    CheckpointCatalog, CheckpointManifest, Claim, ModelWriter, Plan, Progress, RunMetadata, RunMismatchError,
    SupersededError, is_unstarted, remove_run_files,
};
use ferrofm_storage::Location;
use safetensors::SafeTensors;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::progress::{create_plan, record_validated_step};

struct TestRun {
    location: Location,
    store: Arc<ClaimedStore>,
    _directory: TempDir,
}

impl TestRun {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let location = Location::from_path(directory.path()).unwrap();
        let store = Arc::new(ClaimedStore {
            claim: Claim::acquire_run(&location).unwrap(),
            watchdog: Watchdog::default(),
        });
        Self { location, store, _directory: directory }
    }

    /// Writes a full checkpoint of `progress`, adds it to `catalog`, commits it and prunes the others.
    fn commit_checkpoint(&self, catalog: &mut CheckpointCatalog, plan: &Plan, progress: &Progress) {
        let mut manifest = CheckpointManifest::new(plan, progress, FencingToken::from_generation(1), None);
        let mut writer = TensorFileWriter::new(self.store.clone(), &manifest.directory, ShardSpec::SINGLE);
        writer.write_dense([&[1.0]; 3]).unwrap();
        manifest.files = writer.flush_files().unwrap().to_vec();
        catalog.add_checkpoint(manifest);
        catalog.commit_newest(&self.location, 0).unwrap();
        catalog.prune_files(&self.location, 1).unwrap();
    }
}

fn list_steps(catalog: &CheckpointCatalog) -> Vec<u64> {
    catalog.manifests().iter().map(|manifest| manifest.progress.step).collect()
}

#[test]
fn later_claim_fences_the_writes_of_an_earlier_one() {
    let run = TestRun::new();
    run.store.write_file("first", "content".into()).unwrap();
    let later_claim = Claim::acquire_run(&run.location).unwrap();
    assert_eq!(later_claim.generation, 2);
    assert!(run.store.write_file("second", "content".into()).unwrap_err().is::<SupersededError>());
    assert_eq!(run.store.read_file("second").unwrap(), None);

    run.location.remove_directory().unwrap();
    assert_eq!(Claim::acquire_run(&run.location).unwrap().generation, 1);
    assert!(run.store.claim.check_ownership().unwrap_err().to_string().contains("deleted or replaced"));
}

#[test]
fn metadata_rejects_a_different_run_and_removal_keeps_the_users_files() {
    let directory = tempfile::tempdir().unwrap();
    let run = Location::from_path(directory.path()).unwrap();
    let metadata = RunMetadata {
        init_tables: Default::default(),
        settings_json: "{}".into(),
        config: Config::default(),
        fingerprint: "first".into(),
        init_from: None,
        dataset_location: None,
        init_from_location: None,
        device: None,
    };
    metadata.create_or_validate_run(&run, &[]).unwrap();
    metadata.create_or_validate_run(&run, &[]).unwrap();
    assert!(is_unstarted(&run).unwrap());
    let error = RunMetadata { fingerprint: "second".into(), ..metadata }
        .create_or_validate_run(&run, &[])
        .unwrap_err();
    assert!(error.is::<RunMismatchError>() && ErrorKind::from(&error) == ErrorKind::Usage);

    let original = run.join(METADATA_FILE).read().unwrap();
    run.join(METADATA_FILE).write(str::from_utf8(&original).unwrap().replace("first", "third")).unwrap();
    assert_eq!(ErrorKind::from(&RunMetadata::read(&run).unwrap_err()), ErrorKind::CorruptStorage);
    run.join(METADATA_FILE).write(original).unwrap();

    for path in ["model/notes.txt", "model/rows-000-00001.safetensors", "config.toml"] {
        run.join(path).write("content").unwrap();
    }
    remove_run_files(&run, &[]).unwrap();
    assert_eq!(run.list_files().unwrap(), ["config.toml", "model/notes.txt"]);
}

#[test]
fn catalog_retains_the_newest_two_checkpoints_the_best_and_its_fallback() {
    let (run, plan) = (TestRun::new(), create_plan(1, 100, 1));
    let (mut catalog, mut progress) = (CheckpointCatalog::default(), Progress::default());
    for logit in [1.0, 3.0, 2.0, 2.0, 2.0] {
        record_validated_step(&mut progress, &plan, logit);
        run.commit_checkpoint(&mut catalog, &plan, &progress);
    }
    assert_eq!(list_steps(&CheckpointCatalog::read(&run.location).unwrap().0), [1, 2, 4, 5]);
    assert_eq!(run.location.join(CHECKPOINT_DIRECTORY).list_directories().unwrap().len(), 4);

    let manifest_path = format!("{}/manifest.json", catalog.get_newest().unwrap().directory);
    run.location.join(&manifest_path).write("{}").unwrap();
    let (mut catalog, corrupt_paths) = CheckpointCatalog::read(&run.location).unwrap();
    assert_eq!((list_steps(&catalog), corrupt_paths), (vec![1, 2, 4], vec![manifest_path]));

    // Without the best model's checkpoint, the job could not finish from a later one.
    catalog.discard_dependent_checkpoints(&catalog.find_by_step(2).unwrap().files[0].path.clone());
    assert_eq!(list_steps(&catalog), [1]);
}

#[test]
fn no_single_file_is_needed_by_every_checkpoint_that_a_job_can_finish_from() {
    let (plan, mut catalog, mut progress) =
        (create_plan(1, 100, 1), CheckpointCatalog::default(), Progress::default());
    let mut delta_count = 0;
    for step in 1..=100 {
        // The best model changes at these steps, and is up to three full checkpoints old.
        let logit = if [2, 3, 19, 25, 80].contains(&step) { step as f32 / 20.0 } else { 0.0 };
        record_validated_step(&mut progress, &plan, logit);
        let mut manifest =
            CheckpointManifest::new(&plan, &progress, FencingToken(step), catalog.find_delta_base());
        let byte_count = if manifest.delta_count == 0 { 100 } else { 1 };
        delta_count += u32::from(manifest.delta_count > 0);
        let path = manifest.directory.clone();
        manifest.files.push(TensorFile {
            path,
            byte_count,
            xxh3: String::new(),
            shard_index: 0,
            shard_count: 1,
            is_dense: false,
        });
        catalog.add_checkpoint(manifest);
        assert!(catalog.manifests().len() <= 7, "{:?}", list_steps(&catalog));
        for file in catalog.manifests().iter().flat_map(|manifest| &manifest.files).filter(|_| step > 1) {
            let mut remaining = catalog.clone();
            remaining.discard_dependent_checkpoints(&file.path);
            assert!(remaining.get_newest().is_some(), "step {step} needs {}", file.path);
        }
    }
    assert_eq!(delta_count, 92);
}

#[test]
fn long_history_is_stored_in_segments_and_restored() {
    let (run, plan, mut progress) = (TestRun::new(), create_plan(1, 1000, 1), Progress::default());
    (0..150).for_each(|index| record_validated_step(&mut progress, &plan, index as f32 / 100.0));
    run.commit_checkpoint(&mut CheckpointCatalog::default(), &plan, &progress);
    let (catalog, _) = CheckpointCatalog::read(&run.location).unwrap();
    assert_eq!(serde_json::json!(catalog.get_newest().unwrap().progress), serde_json::json!(progress));

    let segment_path = "checkpoints/.history/000001.json";
    run.location.join(segment_path).remove_file().unwrap();
    let (catalog, _) = CheckpointCatalog::read(&run.location).unwrap();
    assert_eq!(serde_json::json!(catalog.get_newest().unwrap().progress), serde_json::json!(progress));

    run.location.join("checkpoints/.history/copy/000001.json").remove_file().unwrap();
    let (catalog, corrupt_paths) = CheckpointCatalog::read(&run.location).unwrap();
    assert_eq!((list_steps(&catalog), corrupt_paths), (vec![], vec![segment_path.into()]));
}

#[test]
fn row_file_holds_tables_of_different_widths_and_detects_corruption() {
    let run = TestRun::new();
    let tables = [
        RowRecords { ids: vec![3, 1], records: vec![0.5; 2 * 3] },
        RowRecords::default(),
        RowRecords { ids: vec![7], records: vec![1.5; 5] },
    ];
    let mut writer = TensorFileWriter::new(run.store.clone(), "directory", ShardSpec::SINGLE);
    writer.write_rows(&[RowRecords::default()]).unwrap();
    writer.write_rows(&tables).unwrap();
    let files = writer.flush_files().unwrap();
    let [file] = files else { panic!("expected one file, got {files:?}") };
    let content = file.read_from_run(&run.location, &run.store.watchdog).unwrap().unwrap();
    let expected =
        tables.each_ref().map(|rows| (bytemuck::cast_slice(&rows.ids), bytemuck::cast_slice(&rows.records)));
    assert_eq!(file.decode_rows(&content, [3, 9, 5].into_iter()).unwrap(), expected);

    let error = file.decode_rows(&content, [3, 9, 4].into_iter()).unwrap_err();
    assert_eq!(error.root_cause().to_string(), "tensor records.2 has 5 elements, expected 4");
    assert_eq!(ErrorKind::from(&error), ErrorKind::CorruptStorage);
    run.store.write_file(&file.path, content.slice(..content.len() - 1)).unwrap();
    assert_eq!(file.read_from_run(&run.location, &run.store.watchdog).unwrap(), None);
}

#[test]
fn model_writer_splits_tables_across_files_and_hashes_them_in_order() {
    let (run, config) = (TestRun::new(), Config::default());
    let mut graph =
        Graph::new(&config.model, &InputSpec::from_shape(&[1, 1], config.model.get_table_dim(), 0)).unwrap();
    // 12 MiB with 3 values per row, then 8 MiB with 16: the second table starts in one 16 MiB file and ends
    // in the next.
    graph.input_spec = InputSpec::new("label");
    graph.input_spec.add_table("narrow", 1 << 20, 2);
    graph.input_spec.add_table("wide", 1 << 17, 15);
    let create_rows = |ids: &[u32], table_offsets: &[u32]| {
        let mut rows = Vec::new();
        for (table, &[start, end]) in graph.input_spec.tables.iter().zip(table_offsets.array_windows()) {
            ids[start as usize..end as usize]
                .iter()
                .for_each(|&id| rows.resize(rows.len() + table.get_row_width(), id as f32));
        }
        Ok(rows)
    };
    let (dense, resources) =
        (graph.layout.create_initial_weights(0, &[0.5]), JobResources::new(1, Watchdog::default()).unwrap());
    let writer = ModelWriter { graph: &graph, store: run.store.clone(), resources: &resources };
    let (files, sha256) = writer.write_parameters(&dense, create_rows).unwrap();

    let mut values = Vec::from_iter(
        graph.layout.parameters.iter().flat_map(|parameter| &dense[parameter.range.clone()]).copied(),
    );
    values.extend(
        create_rows(&Vec::from_iter((0..1 << 20).chain(0..1 << 17)), &[0, 1 << 20, (1 << 20) + (1 << 17)])
            .unwrap(),
    );
    let expected_digest = Sha256::digest(bytemuck::cast_slice::<_, u8>(&values));
    assert_eq!(sha256, String::from_iter(expected_digest.iter().map(|byte| format!("{byte:02x}"))));
    let list_tensors = |file_index: usize| {
        let content = files[file_index].read_from_run(&run.location, &run.store.watchdog).unwrap().unwrap();
        let tensors = SafeTensors::deserialize(&content).unwrap();
        let mut names =
            Vec::from_iter(tensors.iter().map(|(name, tensor)| format!("{name} {:?}", tensor.shape())));
        names.sort();
        names
    };
    assert_eq!(files.len(), 3);
    assert_eq!(list_tensors(1), ["table.0.0 [1048576, 3]", "table.1.0 [65536, 16]"]);
    assert_eq!(list_tensors(2), ["table.1.65536 [65536, 16]"]);
}
