//! Jobs on a log with a history, a list, groups and three labels.

use serde_json::Value;

use crate::cluster::{COORDINATOR, Cluster};
use crate::faults::read_losses;
use crate::random::Seed;
use crate::{TestDirectory, assert_contains};

const ITEM_COUNT: u64 = 20;
const LABELS: [&str; 3] = ["click", "like", "buy"];
const SMALL_MODEL: &str =
    "--lanes 3 --batch 60 --set model.width=4 --set model.mlp=[16,8] --set train.patience=0";

/// Has `log.csv`, and the dataset `data` with its last fifth held out. `click` follows the newest entry of the history,
/// `like` the item, and `buy` the tags. Only the clicked rows have `buy`.
fn create_directory(row_count: u64) -> TestDirectory {
    let mut log = "click,like,buy,user,item,seen,tags\n".to_owned();
    for row_index in 0..row_count {
        let sample = |index, bound| Seed::new(row_index).fold_in(index).sample_index(bound);
        let seen = Vec::from_iter((0..sample(0, 12)).map(|index| sample(10 + index, ITEM_COUNT)));
        let (item, tag) = (sample(1, ITEM_COUNT), sample(2, 4));
        let sample_label = |index, is_likely: bool| u8::from(is_likely != (sample(index, 10) == 0));
        let click = sample_label(3, seen.last().is_some_and(|newest| newest % 2 == 0));
        let buy = if click == 1 { sample_label(4, tag == 0).to_string() } else { String::new() };
        let seen = Vec::from_iter(seen.iter().map(|entry| format!("i{entry}"))).join("|");
        log += &format!(
            "{click},{},{buy},u{},i{item},{seen},t{tag}|all\n",
            sample_label(5, item < 5),
            sample(6, 9)
        );
    }
    let directory = TestDirectory::new(1);
    directory.write_file("log.csv", log);
    directory.run_expecting_success(
        "convert log.csv --out data --label click,like,buy --history seen=item --list tags --group user \
         --split tail:80,10,10",
    );
    directory
}

#[test]
fn histories_and_three_labels_give_one_hash_across_layouts_and_kills() {
    for model in ["din", "mmoe"] {
        let directory = create_directory(6000);
        let job = format!("data --model {model} {SMALL_MODEL} --epochs 6 --checkpoint-every 40ms");
        directory.run_expecting_success(&format!("train {job} --out baseline"));
        let mut cluster = Cluster::new(&directory, &format!("{job} --out run"), "", 2, 2);
        cluster.start_all_processes();
        // A worker, a shard and the coordinator.
        for process_index in [3, 1, COORDINATOR] {
            cluster.expect_log_line("saving");
            cluster.expect_log_line("assigning");
            cluster.kill_process(process_index);
            cluster.start_all_processes();
        }
        cluster.run_to_completion();
        let [actual, expected] = ["run", "baseline"].map(|run| directory.read_summary(run));
        for key in ["model_sha256", "valid", "test"] {
            assert_eq!(actual[key], expected[key], "{model}:\n{}", cluster.log);
        }
        assert_eq!(read_losses(&directory, "run"), read_losses(&directory, "baseline"), "{model}");
    }
}

#[test]
fn every_label_has_metrics_and_probabilities_and_din_finds_the_newest_entry() {
    let directory = create_directory(6000);
    let train_run = |model| {
        let log = directory
            .capture_log(&format!("train data --model {model} {SMALL_MODEL} --epochs 6 --out {model}"));
        assert_contains(&log, "| buy: AUC");
        directory.read_summary(model)["test"].take()
    };
    let [pooled, din, mmoe] = ["deepfm", "din", "mmoe"].map(train_run);
    let get_auc = |metrics: &Value, label: &str| metrics["labels"][label]["auc"].as_f64().unwrap();
    assert!(get_auc(&din, "click") > get_auc(&pooled, "click") + 0.05, "{din}, {pooled}");
    for metrics in [&pooled, &din, &mmoe] {
        assert!(get_auc(metrics, "like") > 0.75 && get_auc(metrics, "buy") > 0.75, "{metrics}");
        assert_eq!(metrics["group_auc"].as_f64().unwrap(), metrics["labels"]["click"]["group_auc"]);
    }
    assert_contains(&directory.read_file("mmoe/report.html"), "<td>buy</td><td>test</td>");
    assert_contains(&directory.read_file("mmoe/metrics.jsonl"), "\"labels.like.group_auc\"");

    let evaluation = directory.run_expecting_success("evaluate mmoe log.csv --json");
    let evaluation: Value = serde_json::from_str(&evaluation).unwrap();
    let predictions = directory.run_expecting_success("predict mmoe log.csv --keep click,like,buy");
    let (header, rows) = predictions.split_once('\n').unwrap();
    assert_eq!(header, "click,like,buy,probability_click,probability_like,probability_buy");
    for (index, label) in LABELS.into_iter().enumerate() {
        let compute_loss = |row: &str| {
            let cells = Vec::from_iter(row.split(',').map(|cell| cell.parse::<f64>().ok()));
            Some(-(1.0 - (cells[index]? - cells[LABELS.len() + index].unwrap()).abs()).ln())
        };
        let (losses, metrics) =
            (Vec::from_iter(rows.lines().filter_map(compute_loss)), &evaluation["labels"][label]);
        assert_eq!(metrics["rows"], losses.len(), "{label}");
        let logloss = losses.iter().sum::<f64>() / losses.len() as f64;
        assert!(
            (metrics["logloss"].as_f64().unwrap() - logloss).abs() < 1e-5,
            "{label}: {logloss}, {metrics}"
        );
    }
}

#[test]
fn gpu_engine_trains_on_the_shards_and_rejects_the_worker_placement() {
    let directory = create_directory(600);
    let job = format!("train data --model din {SMALL_MODEL} --epochs 1");
    directory.run_expecting_success(&format!("{job} --out cpu"));
    assert_contains(
        &directory.capture_log(&format!("{job} --out gpu --device cuda-emulated")),
        "stay on the shards",
    );
    let [actual, expected] = ["gpu", "cpu"].map(|run| directory.read_summary(run)["valid"]["labels"].take());
    for label in LABELS {
        let difference =
            actual[label]["logloss"].as_f64().unwrap() - expected[label]["logloss"].as_f64().unwrap();
        assert!(difference.abs() < 1e-3, "{label}: {actual}, expected {expected}");
    }
    let error = directory.run_expecting_error(&format!(
        "{job} --out worker --device cuda-emulated --parameter-placement worker"
    ));
    assert_contains(&error, "no lists or histories");
}
