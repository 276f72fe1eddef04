//! On `cuda-emulated`, the result does not depend on where the parameters are. Each worker compiles its kernels for
//! a few seconds, so every case covers several options.

use std::time::Duration;

use serde_json::Value;

use crate::click_logs::build_csv;
use crate::cluster::Cluster;
use crate::faults::read_losses;
use crate::{TestDirectory, assert_contains};

const DEVICE: &str = "--device cuda-emulated";
const TINY_MODEL: &str = "--min-count 1 --set model.width=4 --set model.mlp=[8,4] --set train.patience=0";
const RESIDENT_MESSAGE: &str = "parameters are on the worker";
const CACHE_MESSAGE: &str = "caching table rows";
const CATEGORICAL_FIELD_COUNT: u64 = 3;

/// Converts a log to the dataset `name`. Most values of `user` occur once, so that training remaps some to OOV.
fn create_dataset(directory: &TestDirectory, name: &str, seed: u64, row_count: u64, weight_flag: &str) {
    let log = build_csv(seed, row_count, "weight,price,site,item,user", |row| {
        let (site, item) = ((row.signal * 2.0 + 4.0) as u32, (row.noise.powi(3) * 300.0) as u32);
        let user = (row.index + 500 * seed) % (row_count * 3 / 4);
        format!("{},{},s{site},i{item},u{user}", 0.5 + (row.index % 5) as f32, row.signal + row.noise)
    });
    directory.write_file("log.csv", log);
    directory.run_expecting_success(&format!(
        "convert log.csv --out {name} {weight_flag} --numeric price --categorical site,item,user"
    ));
}

fn create_directory(row_count: u64, weight_flag: &str) -> TestDirectory {
    let directory = TestDirectory::new(1);
    create_dataset(&directory, "data", 0, row_count, weight_flag);
    directory
}

fn create_unweighted_directory() -> TestDirectory {
    create_directory(2000, "--ignore weight")
}

/// The bytes of about twice as many records as a step of `plan` looks up, which is less than its tables take.
fn compute_cache_bytes(plan: &Value) -> u64 {
    let config = &plan["config"];
    let row_width =
        if config["model"]["kind"] == "lr" { 1 } else { 1 + config["model"]["width"].as_u64().unwrap() };
    let state_len = match config["sparse"]["optimizer"].as_str().unwrap() {
        "row-adagrad" => 1,
        "adagrad" => row_width,
        _ => 3 + 2 * row_width,
    };
    let max_example_count =
        config["train"]["batch"].as_f64().unwrap() / config["features"]["keep_negatives"].as_f64().unwrap();
    let field_count = CATEGORICAL_FIELD_COUNT + u64::from(config["features"]["buckets"] != "none");
    let record_count = 2 * max_example_count.ceil() as u64 * field_count;
    assert!(2 * record_count < plan["table_rows"].as_u64().unwrap(), "the tables are too small: {plan}");
    4 * record_count * (row_width + 1 + state_len)
}

fn assert_same_result(directory: &TestDirectory, run: &str, baseline: &str, log: &str) {
    assert_eq!(read_losses(directory, run), read_losses(directory, baseline), "{run}:\n{log}");
    let [actual, expected] = [run, baseline].map(|run| directory.read_summary(run));
    for key in ["model_sha256", "valid_auc", "valid_logloss"] {
        assert!(
            !expected[key].is_null() && actual[key] == expected[key],
            "{key} of {run}: {actual}, expected {expected}"
        );
    }
}

/// Trains the runs `{name}-shards`, `{name}-worker` and `{name}-cache`, and asserts that their results are equal.
fn assert_placements_agree(directory: &TestDirectory, name: &str, arguments: &str) {
    let train_run = |run: &str, placement: &str| {
        directory.capture_log(&format!(
            "train {arguments} {TINY_MODEL} --out {run} {DEVICE} --parameter-placement {placement}"
        ))
    };
    let baseline = format!("{name}-shards");
    let log = train_run(&baseline, "shards");
    assert!(!log.contains(RESIDENT_MESSAGE), "{log}");
    let cache_flag =
        format!("--device-memory {}", compute_cache_bytes(&directory.read_status(&baseline)["plan"]));
    for (run, memory_flag) in [(format!("{name}-worker"), ""), (format!("{name}-cache"), &cache_flag)] {
        let log = train_run(&run, &format!("worker {memory_flag}"));
        assert_contains(&log, RESIDENT_MESSAGE);
        assert_eq!(log.contains(CACHE_MESSAGE), !memory_flag.is_empty(), "{log}");
        assert_same_result(directory, &run, &baseline, &log);
    }
}

#[test]
fn placements_agree_with_dropout_batch_norm_and_several_row_groups() {
    let directory = create_directory(20_000, "--weight weight");
    assert_placements_agree(
        &directory,
        "deepfm",
        "data --model deepfm --lanes 3 --batch 700 --epochs 2 --shards 3 --set model.dropout=[0.2] \
         --set model.batch_norm=true --set train.validations_per_epoch=2",
    );
}

#[test]
fn placements_agree_for_each_interaction_model() {
    let directory = create_unweighted_directory();
    for (model, options) in [
        (
            "xdeepfm",
            "--lanes 1 --set model.cin=[4,4] --set sparse.optimizer=adagrad --set features.buckets=quantile",
        ),
        ("pnn", "--lanes 4 --shards 2 --set train.wire=bf16 --set sparse.optimizer=adam"),
        ("dcn-v2", "--lanes 1 --precision bf16 --set dense.weight_decay=0.01"),
        ("autoint", "--lanes 3 --set train.clip=0.05 --set train.warmup_steps=7"),
    ] {
        assert_placements_agree(
            &directory,
            model,
            &format!("data --model {model} --batch 50 --epochs 2 {options}"),
        );
    }
}

#[test]
fn placements_agree_with_sample_weights_and_negative_sampling() {
    let directory = create_directory(2000, "--weight weight");
    for (model, options) in [
        ("lr", "--lanes 4 --keep-negatives 0.5 --set sparse.optimizer=adagrad"),
        ("wide-deep", "--lanes 1 --keep-negatives 0.7 --set train.clip=0.05 --set model.batch_norm=true"),
    ] {
        assert_placements_agree(
            &directory,
            model,
            &format!("data --model {model} --batch 50 --epochs 2 {options}"),
        );
    }
}

#[test]
fn placements_agree_after_a_plateau_decays_the_learning_rates() {
    let directory = create_unweighted_directory();
    assert_placements_agree(
        &directory,
        "dnn",
        "data --model dnn --lanes 1 --batch 50 --epochs 5 --set train.schedule=plateau --set sparse.optimizer=adam \
         --set sparse.rate=0.1 --set dense.rate=0.02",
    );
    let progress = &directory.read_status("dnn-shards")["progress"];
    assert!(
        progress["cuts"][0].as_u64().is_some_and(|step| Some(step) < progress["step"].as_u64()),
        "{progress}"
    );
}

#[test]
fn placements_agree_before_and_after_a_warm_start() {
    let directory = create_unweighted_directory();
    assert_placements_agree(&directory, "fm", "data --model fm --lanes 4 --batch 50 --epochs 2");
    create_dataset(&directory, "next", 1, 2000, "--ignore weight");
    assert_placements_agree(&directory, "fnn", "next --model fnn --init-from fm-worker --shards 2");
}

#[test]
fn device_auto_resumes_on_the_device_that_started_the_run() {
    let directory = create_unweighted_directory();
    let command = "train data --out run --model lr --epochs 3 --set train.patience=0";
    directory.run_expecting_success(&format!("{command} {DEVICE}"));
    let expected = directory.read_model_hash("run");
    // The second command spells the same configuration differently.
    for options in ["", "--lanes 1"] {
        directory.rewind_run("run");
        let log = directory.capture_log(&format!("{command} {options} --device auto"));
        assert_contains(&log, "device cuda-emulated");
        assert_eq!(directory.read_model_hash("run"), expected);
    }
}

/// The indices in `Cluster::processes`, after the coordinator.
const FIRST_SHARD: usize = 1;
const SECOND_SHARD: usize = 2;
const FIRST_WORKER: usize = 3;
const SECOND_WORKER: usize = 4;
const FAULT_BATCH_SIZE: u8 = 64;

/// The encoded `example_count` and `weight_sum` of a full step. Only a commit has them, since a push has those of
/// each micro-batch.
fn encode_commit_marker() -> Vec<u8> {
    [&[0x08, FAULT_BATCH_SIZE, 0x19][..], &f64::from(FAULT_BATCH_SIZE).to_le_bytes()].concat()
}

impl Cluster<'_> {
    /// Returns as the third assignment to one worker starts, so that it has committed earlier ones.
    #[track_caller]
    fn wait_for_resident_steps(&mut self) {
        (0..3).for_each(|_| self.expect_log_line("to 1 workers"));
    }

    fn kill_worker_between_commits(&mut self) {
        self.processes[SECOND_SHARD].proxy.drop_inbound_traffic_from(encode_commit_marker());
        while !self.processes[SECOND_SHARD].proxy.is_dropping_inbound() {
            self.follow_logs(Duration::from_millis(10));
        }
        // The other shard receives its commit in this time.
        self.follow_logs(Duration::from_secs(1));
        self.kill_process(FIRST_WORKER);
        self.processes[SECOND_SHARD].proxy.close_connections();
        self.expect_log_line("rolling back");
    }

    /// Suspends the first worker for most of the second one's start, so that the job cannot finish meanwhile.
    fn add_second_worker(&mut self) {
        let log_offset = self.log.len();
        self.start_process(SECOND_WORKER);
        while !self.log[log_offset..].contains("has joined") {
            self.send_signal(FIRST_WORKER, libc::SIGSTOP);
            self.follow_logs(Duration::from_millis(500));
            self.send_signal(FIRST_WORKER, libc::SIGCONT);
            self.follow_logs(Duration::from_millis(5));
        }
    }
}

#[test]
fn faults_of_a_resident_worker_produce_the_baseline_model() {
    let directory = create_unweighted_directory();
    let arguments = format!(
        "data {TINY_MODEL} --lanes 2 --batch {FAULT_BATCH_SIZE} --epochs 60 --set model.dropout=[0.2] \
         --set model.batch_norm=true"
    );
    directory.run_expecting_success(&format!(
        "train {arguments} --out baseline {DEVICE} --parameter-placement shards"
    ));
    // The cache writes rows back before it commits, so a kill also leaves uncommitted writes.
    let cache_bytes = compute_cache_bytes(&directory.read_status("baseline")["plan"]);
    let mut cluster = Cluster::new(&directory, &format!("{arguments} --out run"), "", 2, 2);
    for index in [FIRST_WORKER, SECOND_WORKER] {
        cluster.processes[index].command_line += &format!(" {DEVICE} --parameter-placement auto");
    }
    let uncached_command_line = cluster.processes[FIRST_WORKER].command_line.clone();
    cluster.processes[FIRST_WORKER].command_line += &format!(" --device-memory {cache_bytes}");
    (0..=FIRST_WORKER).for_each(|index| cluster.start_process(index));

    cluster.wait_for_resident_steps();
    cluster.follow_logs(Duration::from_millis(5));
    cluster.kill_process(FIRST_WORKER);
    cluster.expect_log_line("waiting for a worker");
    assert_contains(&cluster.log, CACHE_MESSAGE);
    cluster.processes[FIRST_WORKER].command_line = uncached_command_line;
    cluster.start_process(FIRST_WORKER);

    cluster.wait_for_resident_steps();
    cluster.kill_worker_between_commits();
    cluster.start_process(FIRST_WORKER);

    // The first worker keeps running from here on, so it must notice each time that its parameters are outdated.
    cluster.wait_for_resident_steps();
    cluster.add_second_worker();
    (0..3).for_each(|_| cluster.expect_log_line("to 2 workers"));
    cluster.kill_process(SECOND_WORKER);
    cluster.processes.pop();

    cluster.wait_for_resident_steps();
    cluster.kill_process(FIRST_SHARD);
    cluster.start_process(FIRST_SHARD);
    cluster.expect_log_line("restoring the last checkpoint");
    cluster.run_to_completion();
    assert_contains(&cluster.log, RESIDENT_MESSAGE);
    assert_same_result(&directory, "run", "baseline", &cluster.log);
}
