//! Training, scoring and input validation in a single process.

use std::process::Stdio;

use serde_json::Value;

use crate::{SMALL_MODEL, TestDirectory, assert_close, assert_contains, decode_text};

#[test]
fn model_learns_and_evaluate_and_predict_match_validation_metrics() {
    let directory = TestDirectory::new(30_000);
    let rows = directory.read_file("rows.tsv");
    let held_out: Vec<_> = rows.lines().skip(27_000).collect();
    directory.write_file("held.tsv", held_out.join("\n"));
    for model in ["deepfm", "xdeepfm"] {
        directory.train_for_hash("run", &format!("--model {model}"));
        let summary = directory.read_summary("run");
        let (auc, logloss) =
            (summary["valid_auc"].as_f64().unwrap(), summary["valid_logloss"].as_f64().unwrap());
        assert!(auc > 0.62, "{model} reached {auc}");

        // Scoring needs only the `model` directory, and works after that has been moved.
        std::fs::create_dir(directory.get_path(model)).unwrap();
        std::fs::rename(directory.get_path("run/model"), directory.get_path(model).join("model")).unwrap();
        std::fs::remove_dir_all(directory.get_path("run")).unwrap();
        let metrics: Value = serde_json::from_str(
            &directory.run_expecting_success(&format!("evaluate {model} held.tsv --json")),
        )
        .unwrap();
        assert_eq!(metrics["rows"], 3000);
        assert_close(
            &[metrics["auc"].as_f64().unwrap(), metrics["logloss"].as_f64().unwrap()],
            &[auc, logloss],
            1e-6,
        );
        let predictions = directory.predict_probabilities(model, "held.tsv");
        let losses = held_out.iter().zip(predictions).map(|(row, probability)| {
            -if row.starts_with('1') { probability } else { 1.0 - probability }.ln()
        });
        assert_close(&[losses.sum::<f64>() / 3000.0], &[logloss], 1e-6);
    }
}

#[test]
fn every_row_is_used_once_per_epoch_for_any_row_count() {
    let directory = TestDirectory::new(200);
    let rows = directory.read_file("rows.tsv");
    directory.write_file("valid.tsv", rows.lines().skip(193).collect::<Vec<_>>().join("\n"));
    // Fewer rows than micro-batches, exactly one batch, and a last batch of one row.
    for row_count in [2, 3, 64, 65, 129] {
        let positives = rows.lines().filter(|row| row.starts_with('1')).take(1);
        let training_rows: Vec<_> =
            positives.chain(rows.lines().filter(|row| row.starts_with('0'))).take(row_count).collect();
        directory.write_file("train.tsv", training_rows.join("\n"));
        directory.run_expecting_success(&format!(
            "train train.tsv --valid valid.tsv --test valid.tsv --out run{row_count} {SMALL_MODEL}"
        ));
        let summary = directory.read_summary(&format!("run{row_count}"));
        assert_eq!(
            (&summary["rows_trained"], &summary["skipped_micro_batches"]),
            (&(3 * row_count).into(), &0.into())
        );
        assert_eq!(summary["valid"]["rows"], 7);
        assert_eq!(summary["test"], summary["valid"]);
    }
}

#[test]
fn single_class_or_absent_validation_split_produces_a_model() {
    let directory = TestDirectory::new(500);
    let rows = directory.read_file("rows.tsv");
    directory.write_file(
        "zeros.tsv",
        rows.lines().filter(|row| row.starts_with('0')).take(20).collect::<Vec<_>>().join("\n"),
    );
    assert_contains(
        &directory.run_expecting_success("train rows.tsv --valid zeros.tsv --out zeros"),
        "no AUC, because all 20 rows have one label",
    );
    assert!(
        directory.read_summary("zeros")["valid_auc"].is_null()
            && directory.read_summary("zeros")["valid_logloss"].is_f64()
    );
    directory.train_for_hash("all", "--split none --epochs 2");
    assert_eq!(directory.read_summary("all")["rows_trained"], 1000);
    assert_eq!(directory.predict_probabilities("all", "rows.tsv").len(), 500);
}

#[test]
fn predict_preserves_columns_and_row_order_and_accepts_unseen_values() {
    let directory = TestDirectory::new(1);
    let rows = (0..400)
        .map(|row| format!("{},{},{}.5\n", u8::from(row % 4 == 0), ["a", "b", "c", "d"][row % 4], row % 7));
    directory.write_file("log.csv", "label,site,price\n".to_owned() + &rows.collect::<String>());
    directory.run_expecting_success("train log.csv --out run --allow-leak site --epochs 20 --batch 16");
    directory
        .write_file("new.csv", "price,Id,site\n1.5,18446744073709551617,a\n,\"0,07\",b\n2.5,x,never seen\n");
    let output = directory.run_expecting_success("predict run new.csv --keep Id");
    let lines: Vec<_> = output.lines().map(|line| line.rsplit_once(',').unwrap()).collect();
    assert_eq!(
        lines.iter().map(|line| line.0).collect::<Vec<_>>(),
        ["Id", "18446744073709551617", "\"0,07\"", "x"]
    );
    let [a, b, unseen] = [1, 2, 3].map(|row| lines[row].1.parse::<f64>().unwrap());
    assert!(a > 0.9 && b < 0.1 && b < unseen && unseen < a, "{output}");

    directory.run_expecting_success("predict run new.csv --keep Id --out out.csv");
    assert_eq!(directory.read_file("out.csv"), output);
    directory.run_expecting_success("predict run new.csv --out out.parquet");
    let file = std::fs::File::open(directory.get_path("out.parquet")).unwrap();
    let batch = parquet::arrow::arrow_reader::ParquetRecordBatchReader::try_new(file, 10)
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let probabilities =
        arrow_array::cast::as_primitive_array::<arrow_array::types::Float32Type>(&batch["probability"]);
    assert_eq!(probabilities.values()[..], [a as f32, b as f32, unseen as f32]);

    assert_contains(&directory.run_expecting_error("predict run new.csv --out ./new.csv"), "is an input");
    directory.write_file("bad.csv", "price,site\n1.5,a\ncheap,b\n");
    assert_contains(&directory.run_expecting_error("predict run bad.csv --out partial.csv"), "cheap");
    assert!(!directory.get_path("partial.csv").exists());

    let mut process = directory
        .build_command("predict run log.csv --log error")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(process.stdout.take());
    let output = process.wait_with_output().unwrap();
    assert_eq!((output.status.code(), decode_text(&output.stderr).as_str()), (Some(0), ""));
}

#[test]
fn existing_run_is_never_overwritten() {
    let directory = TestDirectory::new(500);
    let hash = directory.train_for_hash("run", "--epochs 2");
    let summary = directory.read_file("run/summary.json");
    assert_contains(&directory.run_expecting_success("train rows.tsv --out run --epochs 2"), &hash);
    directory.run_expecting_success("train rows.tsv --out run --config run/config.toml");
    assert_contains(
        &directory.run_expecting_error("train rows.tsv --out run --epochs 4"),
        "train.epochs is 2 there and 4 here",
    );
    directory.run_expecting_success("synth --rows 500 --seed 9 --out other.tsv");
    directory.run_expecting_error("train other.tsv --out run --epochs 2");
    directory.run_expecting_success("convert other.tsv --out other");
    assert_contains(
        &directory.run_expecting_error("train other --out run --epochs 2"),
        "the dataset differs",
    );
    assert_eq!(directory.read_file("run/summary.json"), summary);

    std::fs::create_dir_all(directory.get_path("user-files/checkpoints")).unwrap();
    assert_contains(
        &directory.run_expecting_error("train other --out user-files"),
        "is not a run, but holds checkpoints",
    );
}

#[test]
fn invalid_input_gives_one_error_and_creates_no_run() {
    let directory = TestDirectory::new(100);
    let mut rows: Vec<_> = directory.read_file("rows.tsv").lines().map(String::from).collect();
    let mut cells: Vec<_> = rows[41].split('\t').collect();
    cells[3] = "12x";
    rows[41] = cells.join("\t");
    directory.write_file("bad.tsv", rows.join("\n"));
    directory.write_file("typo.toml", "[sparse]\npenalti = 0.1\n");
    for (arguments, phrases) in [
        ("bad.tsv", &["bad.tsv", "42", "I3", "12x"][..]),
        ("absent.tsv", &["absent.tsv"]),
        ("rows.tsv --batch 0", &["train.batch"]),
        ("rows.tsv --lanes 300 --batch 200", &["train.lanes"]),
        ("rows.tsv --model deep", &["model.kind", "xdeepfm"]),
        ("rows.tsv --model fnn", &["--init-from"]),
        ("rows.tsv --preset deepfm", &["nearest"]),
        ("rows.tsv --config typo.toml", &["typo.toml", "sparse.penalty"]),
        ("rows.tsv --device cuda:99", &["CUDA"]),
        ("rows.tsv --precision tf32", &["tf32"]),
        ("rows.tsv --checkpoint-every soon", &["--checkpoint-every"]),
    ] {
        let message = directory.run_expecting_error(&format!("train {arguments} --out run"));
        phrases.iter().for_each(|phrase| assert_contains(&message, phrase));
        assert!(!directory.get_path("run/run.json").exists(), "{arguments}");
    }
    assert_contains(&directory.run_expecting_error("coordinator rows.tsv --out run"), "--lanes");
    assert_contains(&directory.run_expecting_error("evaluate absent rows.tsv"), "is not a run");
}

#[test]
fn diverging_job_stops_with_an_error() {
    let directory = TestDirectory::new(3000);
    assert_contains(
        &directory.run_expecting_error("train rows.tsv --out run --batch 16 --set dense.rate=1e30"),
        "diverged",
    );
    assert!(!directory.get_path("run/summary.json").exists());
}

#[test]
fn every_command_has_help_with_an_example() {
    let directory = TestDirectory::new(1);
    let help = directory.run_expecting_success("--help");
    let command_lines =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> = command_lines
        .filter(|line| !line.starts_with("   "))
        .filter_map(|line| line.split_whitespace().next())
        .collect();
    assert!(commands.contains(&"train"));
    for command in commands.into_iter().filter(|&command| command != "help") {
        assert_contains(&directory.run_expecting_success(&format!("{command} --help")), "Example");
    }
    assert_contains(&directory.run_expecting_success("completions bash"), "--checkpoint-every");
}

#[test]
fn large_input_with_new_modification_time_resumes_unless_its_content_changed() {
    // The file is larger than 16 MiB, so only sampled byte ranges of it are hashed.
    let directory = TestDirectory::new(100_000);
    let rewrite_input = |rows: &[u8], day: u64| {
        directory.write_file("rows.tsv", rows);
        let file = std::fs::File::open(directory.get_path("rows.tsv")).unwrap();
        file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(86_400 * day)).unwrap();
    };
    let (hash, mut rows) =
        (directory.train_for_hash("run", "--max-steps 2"), directory.read_file("rows.tsv").into_bytes());
    rewrite_input(&rows, 1);
    assert_eq!(directory.train_for_hash("run", "--max-steps 2"), hash);
    // Flip a label just after the first sampled byte range, which is 256 KiB long.
    let label_offset = (1 << 18) + rows[1 << 18..].iter().position(|&byte| byte == b'\n').unwrap() + 1;
    rows[label_offset] ^= 1;
    rewrite_input(&rows, 2);
    assert_contains(
        &directory.run_expecting_error("train rows.tsv --out run --max-steps 2"),
        "has changed since",
    );
}

#[test]
fn killed_conversion_leaves_no_dataset_and_resumes_from_completed_files() {
    let directory = TestDirectory::new(1000);
    directory.run_expecting_success("synth --rows 400000 --seed 2 --out more.tsv");
    let command_prefix = "convert rows.tsv more.tsv --convert-threads 1 --out";
    let mut process =
        directory.build_command(&format!("{command_prefix} killed")).stderr(Stdio::null()).spawn().unwrap();
    let is_staging_index = |entry: std::fs::DirEntry| {
        entry.path().extension().is_some_and(|extension| extension == "json")
            && entry.metadata().is_ok_and(|file| file.len() > 0)
    };
    while !directory
        .get_path("killed/_staging")
        .read_dir()
        .is_ok_and(|entries| entries.flatten().any(is_staging_index))
    {
        assert!(process.try_wait().unwrap().is_none(), "the conversion exited before it could be killed");
        std::thread::yield_now();
    }
    process.kill().unwrap();
    assert!(!process.wait().unwrap().success());
    directory.run_expecting_error("inspect killed");

    let retry_output = directory.build_command(&format!("{command_prefix} killed")).output().unwrap();
    assert_contains(&decode_text(&retry_output.stderr), "rows.tsv, which an earlier attempt read in full");
    directory.run_expecting_success(&format!("{command_prefix} baseline"));
    assert_eq!(directory.read_file("killed/dataset.json"), directory.read_file("baseline/dataset.json"));
}
