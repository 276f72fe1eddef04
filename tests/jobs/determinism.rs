//! A job's result depends only on its data, its configuration and its seed.

use crate::cluster::Cluster;
use crate::{SMALL_MODEL, TestDirectory, assert_contains, copy_directory, decode_text};

#[test]
fn model_hash_depends_on_seed_but_not_on_shards_workers_or_threads() {
    let directory = TestDirectory::new(5000);
    let expected = directory.train_for_hash("single-process", SMALL_MODEL);
    for (shard_count, worker_count) in [(0, 1), (3, 3), (1, 5)] {
        let run = format!("run{shard_count}");
        Cluster::new(
            &directory,
            &format!("rows.tsv --out {run} {SMALL_MODEL}"),
            "",
            shard_count,
            worker_count,
        )
        .run_to_completion();
        assert_eq!(
            directory.read_model_hash(&run),
            expected,
            "{shard_count} shards and {worker_count} workers"
        );
        assert_eq!(directory.read_summary(&run)["bit_repeatable"], true);
    }
    for thread_count in ["1", "7"] {
        let mut command =
            directory.build_command(&format!("train rows.tsv --out threads{thread_count} {SMALL_MODEL}"));
        assert!(command.env("RAYON_NUM_THREADS", thread_count).output().unwrap().status.success());
        assert_eq!(directory.read_model_hash(&format!("threads{thread_count}")), expected);
    }
    assert_ne!(directory.train_for_hash("reseeded", &format!("{SMALL_MODEL} --seed 1")), expected);
}

/// Asserts that three runs give the same hash: one in a single process, one with two workers and three
/// shards, and one that resumes the latter on two shards from its second-to-last checkpoint.
fn assert_deterministic(directory: &TestDirectory, options: &str) {
    let options = format!("{options} --lanes 3 --batch 200 --epochs 3 --min-count 2 --set train.patience=0");
    let expected = directory.train_for_hash("single-process", &options);
    let mut cluster =
        Cluster::new(directory, &format!("rows.tsv --out distributed {options} --shards 3"), "", 0, 2);
    cluster.run_to_completion();
    drop(cluster);
    assert_eq!(directory.read_model_hash("distributed"), expected, "{options}");

    copy_directory(&directory.get_path("distributed"), &directory.get_path("resumed"));
    directory.rewind_run("resumed");
    assert_eq!(directory.train_for_hash("resumed", &format!("{options} --shards 2")), expected, "{options}");
    assert_contains(&directory.run_expecting_success("status resumed"), "resuming from the checkpoint");
    ["single-process", "distributed", "resumed"]
        .iter()
        .for_each(|run| std::fs::remove_dir_all(directory.get_path(run)).unwrap());
}

#[test]
fn every_model_is_deterministic() {
    let directory = TestDirectory::new(700);
    for model in ["deepfm", "xdeepfm", "lr", "fm", "dnn", "wide-deep", "pnn", "dcn-v2", "autoint"] {
        assert_deterministic(&directory, &format!("--model {model}"));
    }
    directory.train_for_hash("fm", "--model fm");
    assert_deterministic(&directory, "--model fnn --init-from fm");
}

#[test]
fn every_preset_is_deterministic() {
    let directory = TestDirectory::new(400);
    directory
        .list_presets()
        .iter()
        .for_each(|name| assert_deterministic(&directory, &format!("--preset {name}")));
}

#[test]
fn every_optimizer_and_training_option_is_deterministic() {
    let directory = TestDirectory::new(700);
    assert_deterministic(
        &directory,
        "--set sparse.optimizer=adagrad --set train.clip=0.1 --set train.warmup_steps=3",
    );
    assert_deterministic(
        &directory,
        "--set sparse.optimizer=adam --set train.schedule=plateau --set dense.weight_decay=0.01",
    );
    assert_deterministic(&directory, "--set train.wire=bf16 --keep-negatives 0.5 --max-ids 20");
    assert_deterministic(&directory, "--model xdeepfm --precision bf16");
}

/// A step has several parts in each micro-batch, and enough rows of one table for several tasks on each shard.
#[test]
fn model_hash_does_not_depend_on_how_threads_divide_a_micro_batch_or_a_table() {
    let directory = TestDirectory::new(1);
    let rows =
        (0..60_000_u64).map(|index| format!("{},u{},s{}\n", index % 7 % 2, index * 7919 % 20_011, index % 5));
    directory
        .write_file("users.csv", String::from_iter(["label,user,site\n".into()].into_iter().chain(rows)));
    let train_for_hash = |micro_batch_count: u32, thread_count: &str, shard_count: u32| {
        let run = format!("run-{micro_batch_count}-{thread_count}-{shard_count}");
        let mut command = directory.build_command(&format!(
            "train users.csv --out {run} --batch 18000 --lanes {micro_batch_count} --min-count 1 --precision bf16 \
             --shards {shard_count} --checkpoint-every 1ms"
        ));
        let output = command.env("RAYON_NUM_THREADS", thread_count).output().unwrap();
        assert!(output.status.success(), "{}", decode_text(&output.stderr));
        directory.read_model_hash(&run)
    };
    for micro_batch_count in [1, 3] {
        let expected = train_for_hash(micro_batch_count, "1", 1);
        assert_eq!(train_for_hash(micro_batch_count, "5", 1), expected);
        assert_eq!(train_for_hash(micro_batch_count, "3", 2), expected);
    }
}

/// The messages exceed gRPC's default limit of 4 MiB: 9 MB of dense weights, and 10 MB of embedding rows.
#[test]
fn messages_above_default_grpc_limit_are_delivered() {
    let directory = TestDirectory::new(3000);
    let options = "--lanes 1 --batch 2700 --epochs 1 --min-count 1 --set model.width=128 --set model.mlp=[700] \
                   --set features.buckets=none";
    Cluster::new(&directory, &format!("rows.tsv --out distributed {options}"), "", 1, 1).run_to_completion();
    assert_eq!(directory.read_model_hash("distributed"), directory.train_for_hash("single-process", options));
}
