//! End-to-end tests that run the `ferrofm` binary as its users do.

mod access;
mod bucket;
mod bucket_faults;
mod click_logs;
mod cluster;
mod correctness;
mod corruption;
mod data_loss;
mod determinism;
mod embeddings;
mod faults;
mod formats;
#[cfg(target_arch = "x86_64")]
mod golden_hashes;
mod inputs;
mod large_models;
mod mock_s3;
mod network;
mod placement;
mod proxy;
mod random;
mod recommendation;
mod resource_limits;
mod single_process;
mod stored_keys;
mod warm_start;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_ferrofm");
/// Options for a small model with the features most likely to break determinism: dropout, batch norm and
/// several micro-batches per step.
const SMALL_MODEL: &str = "--lanes 4 --batch 64 --epochs 3 --min-count 2 --set model.width=4 --set model.mlp=[16,8] \
                     --set model.dropout=[0.2] --set model.batch_norm=true --set train.validations_per_epoch=2 \
                     --set train.patience=0";

/// A temporary working directory for one test. It starts with synthetic rows in `rows.tsv`.
struct TestDirectory(TempDir);

impl TestDirectory {
    fn new(row_count: u64) -> Self {
        let directory = Self(TempDir::new().unwrap());
        directory.run_expecting_success(&format!("synth --rows {row_count} --out rows.tsv"));
        directory
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read_file(&self, name: &str) -> String {
        std::fs::read_to_string(self.get_path(name)).unwrap()
    }

    fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.get_path(name).parent().unwrap()).unwrap();
        std::fs::write(self.get_path(name), content).unwrap();
    }

    fn run_shell(&self, command_line: &str) {
        assert!(
            Command::new("sh")
                .args(["-ec", command_line])
                .current_dir(self.0.path())
                .status()
                .unwrap()
                .success(),
            "{command_line}"
        );
    }

    /// Runs a command that must succeed, and returns its standard error.
    fn capture_log(&self, command_line: &str) -> String {
        let output = self.build_command(command_line).output().unwrap();
        assert!(output.status.success(), "`{command_line}` failed: {}", decode_text(&output.stderr));
        decode_text(&output.stderr)
    }

    /// Converts into a new directory, and returns the dataset's manifest.
    fn convert_for_manifest(&self, arguments: &str) -> Value {
        let _ = std::fs::remove_dir_all(self.get_path("converted"));
        self.run_expecting_success(&format!("convert {arguments} --out converted"));
        serde_json::from_str(&self.read_file("converted/dataset.json")).unwrap()
    }

    /// Trains into a new directory, and returns the validation AUC.
    fn train_for_auc(&self, arguments: &str) -> f64 {
        let _ = std::fs::remove_dir_all(self.get_path("run"));
        self.run_expecting_success(&format!("train {arguments} --out run"));
        self.read_summary("run")["valid_auc"].as_f64().unwrap()
    }

    /// Builds a `ferrofm` command from the whitespace-separated arguments in `command_line`, with a clean
    /// environment. `PATH` stays, because the device `cuda-emulated` runs `c++`.
    fn build_command(&self, command_line: &str) -> Command {
        let mut command = Command::new(BINARY);
        command
            .current_dir(self.0.path())
            .args(command_line.split_whitespace())
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("FERROFM_DEVICE", "cpu");
        command
    }

    /// Runs a command that must succeed, and returns its standard output.
    fn run_expecting_success(&self, command_line: &str) -> String {
        let output = self.build_command(command_line).output().unwrap();
        assert!(output.status.success(), "`{command_line}` failed: {}", decode_text(&output.stderr));
        decode_text(&output.stdout)
    }

    /// Runs a command that must fail, and returns its error message.
    fn run_expecting_error(&self, command_line: &str) -> String {
        extract_error(&self.build_command(command_line).output().unwrap())
    }

    fn list_presets(&self) -> Vec<String> {
        let listing = self.run_expecting_success("presets");
        let names =
            Vec::from_iter(listing.lines().map(|line| line.split_whitespace().next().unwrap().into()));
        assert!(!names.is_empty());
        names
    }

    /// Makes a finished run look interrupted one checkpoint before its end.
    fn rewind_run(&self, run: &str) {
        let checkpoints = std::fs::read_dir(self.get_path(run).join("checkpoints")).unwrap();
        std::fs::remove_dir_all(checkpoints.map(|entry| entry.unwrap().path()).max().unwrap()).unwrap();
        std::fs::remove_file(self.get_path(run).join("summary.json")).unwrap();
    }

    fn read_status(&self, target: &str) -> Value {
        serde_json::from_str(&self.run_expecting_success(&format!("status {target} --json"))).unwrap()
    }

    fn read_summary(&self, run: &str) -> Value {
        serde_json::from_str(&self.read_file(&format!("{run}/summary.json"))).unwrap()
    }

    fn read_model_hash(&self, run: &str) -> String {
        self.read_summary(run)["model_sha256"].as_str().unwrap().into()
    }

    /// Trains on `rows.tsv`, and returns the model's hash.
    fn train_for_hash(&self, run: &str, options: &str) -> String {
        self.run_expecting_success(&format!("train rows.tsv --out {run} {options}"));
        self.read_model_hash(run)
    }

    fn predict_probabilities(&self, run: &str, input: &str) -> Vec<f64> {
        self.run_expecting_success(&format!("predict {run} {input}"))
            .lines()
            .skip(1)
            .map(|line| line.parse().unwrap())
            .collect()
    }
}

/// Polls `condition` for up to a minute.
#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition was still false after 60 s");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Returns the complete HTTP response. `authorization` is empty, or a header line that ends in CRLF.
fn send_http_get(address: SocketAddr, path: &str, authorization: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{authorization}\r\n")
        .unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn decode_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// Returns the error message of a process that must have exited with code 1 or 2 and printed exactly one
/// error.
fn extract_error(output: &Output) -> String {
    let log = decode_text(&output.stderr);
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "expected exit code 1 or 2, got {}: {log}",
        output.status
    );
    let errors: Vec<_> = log
        .match_indices("error: ")
        .filter(|(offset, _)| *offset == 0 || log[..*offset].ends_with('\n'))
        .collect();
    assert_eq!(errors.len(), 1, "{log}");
    log[errors[0].0..].into()
}

#[track_caller]
fn assert_contains(text: &str, phrase: &str) {
    assert!(text.contains(phrase), "`{phrase}` is not in: {text}");
}

fn copy_directory(source: &Path, destination: &Path) {
    assert!(Command::new("cp").arg("-r").args([source, destination]).status().unwrap().success());
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    assert!(!actual.is_empty());
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual - expected).abs() <= tolerance, "got {actual}, expected {expected} ± {tolerance}");
    }
}
