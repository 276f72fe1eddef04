//! `formats/N` holds a run and a dataset of released format N, which every later release must open
//! completely. Never regenerate one: add a directory for a new format.
//!
//! | Format | Made by |
//! |---|---|
//! | 1 | `convert rows.csv --out dataset`, then `train dataset --out run --config settings.toml` |
//! | 2 | `train rows.csv --out run --config settings.toml`, which converts into `run/dataset` |

use std::path::{Path, PathBuf};

use crate::{TestDirectory, assert_close, assert_contains, copy_directory};

fn get_fixtures_path() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/jobs/formats")
}

fn copy_fixture(format: &str) -> TestDirectory {
    let directory = TestDirectory::new(1);
    copy_directory(&get_fixtures_path().join(format).join("."), &directory.get_path(""));
    directory
}

fn list_formats() -> Vec<String> {
    let entries = get_fixtures_path().read_dir().unwrap();
    let mut formats = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    formats.sort();
    assert!(!formats.is_empty());
    formats
}

fn read_validation_losses(directory: &TestDirectory) -> Vec<f64> {
    let status = directory.read_status("run");
    let validations = status["progress"]["validations"].as_array().unwrap();
    validations.iter().map(|validation| validation["metrics"]["logloss"].as_f64().unwrap()).collect()
}

/// Asserts that the run resumed from its second checkpoint, and found no file corrupt.
fn assert_resumed_from_step_18(directory: &TestDirectory) {
    let status = directory.read_status("run");
    let journal = status["journal"].as_array().unwrap();
    assert!(journal.iter().any(|entry| entry["kind"] == "resume"), "{journal:?}");
    assert!(journal.iter().all(|entry| entry["kind"] != "damage"), "{journal:?}");
    assert_contains(
        &directory.run_expecting_success("status run"),
        "resuming from the checkpoint at step 18",
    );
}

#[test]
fn every_stored_format_predicts_resumes_and_continues() {
    for format in list_formats() {
        let directory = copy_fixture(&format);
        let is_converted_in_run = directory.get_path("run/dataset").exists();
        let (dataset, input) =
            if is_converted_in_run { ("run/dataset", "rows.csv") } else { ("dataset", "dataset") };
        let expected = directory.read_file("predictions.csv");
        let expected: Vec<f64> = expected.lines().skip(1).map(|line| line.parse().unwrap()).collect();
        assert_close(&directory.predict_probabilities("run", "rows.csv"), &expected, 1e-6);
        assert_contains(&directory.run_expecting_success("status run"), &directory.read_model_hash("run"));

        directory.run_expecting_success(&format!(
            "train {dataset} --out next --init-from run --set dense.rate=0 --set sparse.rate=0 --max-steps 1"
        ));
        // With both learning rates at 0, only the batch-norm statistics change.
        assert_close(&directory.predict_probabilities("next", "rows.csv"), &expected, 0.02);

        let rows = directory.read_file("rows.csv");
        let lines = rows.lines().enumerate().map(|(index, line)| format!("added{},{line}\n", index % 3));
        directory.write_file("wider.csv", String::from_iter(lines));
        directory.run_expecting_success(
            "train wider.csv --out wider --init-from run --set dense.rate=0 --set sparse.rate=0 --max-steps 1",
        );
        assert_close(&directory.predict_probabilities("wider", "wider.csv"), &expected, 0.02);

        let expected_losses = read_validation_losses(&directory);
        directory.rewind_run("run");
        directory.run_shell("rm -r run/model");
        directory.run_expecting_success(&format!("train {input} --out run --config settings.toml"));
        assert_resumed_from_step_18(&directory);
        assert_close(&directory.predict_probabilities("run", "rows.csv"), &expected, 1e-4);
        assert_close(&read_validation_losses(&directory), &expected_losses, 1e-5);
    }
}

/// A stored dataset records the conversion options of its own release only. An option that was added later
/// must not make the same command look like a different conversion.
#[test]
fn every_stored_format_resumes_from_raw_input_without_converting_again() {
    for format in list_formats() {
        let directory = copy_fixture(&format);
        let expected_hash = directory.read_model_hash("run");
        directory.run_shell("test -d run/dataset || mv dataset run/dataset");
        directory.rewind_run("run");
        directory.run_shell("rm -r run/model");
        // A new conversion would record this directory's `rows.csv` as its source, and so change the
        // manifest.
        let expected_manifest = directory.read_file("run/dataset/dataset.json");
        directory.run_expecting_success("train rows.csv --out run --config settings.toml");
        assert_eq!(directory.read_file("run/dataset/dataset.json"), expected_manifest, "format {format}");
        assert_resumed_from_step_18(&directory);
        // The fixtures were trained by the native CPU engine.
        if cfg!(target_arch = "x86_64") {
            assert_eq!(directory.read_model_hash("run"), expected_hash, "format {format}");
        }
    }
}
