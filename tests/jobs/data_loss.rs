//! No command destroys a result or a user's file that it was not told to replace.

use std::process::Stdio;
use std::sync::Arc;

use arrow_array::{
    ArrayRef, Decimal128Array, Float64Array, Int64Array, StringArray, TimestampMillisecondArray,
};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::click_logs::{build_csv, build_parquet, build_plain_csv};
use crate::{TestDirectory, assert_contains, extract_error, wait_until};

fn create_directory_with_logs() -> TestDirectory {
    let directory = TestDirectory::new(1);
    directory.write_file("monday.csv", build_plain_csv(0, 1000));
    directory.write_file("tuesday.csv", build_plain_csv(1, 1000));
    directory.write_file("leaky.csv", build_csv(0, 1000, "paid", |row| format!("p{}", row.label)));
    directory
}

#[test]
fn job_whose_run_was_deleted_stops_without_modifying_the_next_run() {
    let directory = create_directory_with_logs();
    directory.run_expecting_success("convert monday.csv --out data");
    let mut command =
        directory.build_command("train data --out run --epochs 2000 --batch 4 --set train.patience=0");
    let mut first_process = command.stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| directory.get_path("run/checkpoints").exists());
    directory.run_shell(&format!("kill -STOP {}; sleep 0.2; rm -r run", first_process.id()));
    directory.run_expecting_success("train tuesday.csv --out run");
    let (summary, predictions) =
        (directory.read_file("run/summary.json"), directory.predict_probabilities("run", "monday.csv"));
    directory.run_shell(&format!("kill -CONT {}", first_process.id()));
    wait_until(|| first_process.try_wait().unwrap().is_some());
    assert_contains(&extract_error(&first_process.wait_with_output().unwrap()), "was deleted or replaced");
    assert_eq!(
        (directory.read_file("run/summary.json"), directory.predict_probabilities("run", "monday.csv")),
        (summary, predictions)
    );
}

#[test]
fn convert_overwrite_replaces_only_the_dataset_and_only_on_success() {
    let directory = create_directory_with_logs();
    directory.run_expecting_success("convert monday.csv --out data --split tail:80,10,10");
    let description = directory.run_expecting_success("inspect data");
    for name in ["data/train/notes.txt", "data/train/202401.parquet", "data/raw.csv"] {
        directory.write_file(name, directory.read_file("tuesday.csv"));
    }
    assert_contains(
        &directory.run_expecting_error("convert leaky.csv --out data --overwrite"),
        "predicts the label",
    );
    directory.run_shell("ln -s data link");
    for output_path in ["data", "data/", "./data/.", "link"] {
        assert_contains(
            &directory.run_expecting_error(&format!("convert data/raw.csv --out {output_path} --overwrite")),
            "lies inside",
        );
    }
    assert_eq!(directory.run_expecting_success("inspect data"), description);
    directory.run_expecting_success("train data --out run");

    directory.run_expecting_success("convert tuesday.csv --out data --overwrite");
    assert_ne!(directory.run_expecting_success("inspect data"), description);
    assert!(
        ["data/train/notes.txt", "data/train/202401.parquet"]
            .iter()
            .all(|name| directory.get_path(name).exists())
    );
    assert!(
        ["data/test", "data/_pending", "data/_converting"]
            .iter()
            .all(|name| !directory.get_path(name).exists())
    );
}

#[test]
fn concurrent_conversion_into_same_directory_is_rejected() {
    let directory = TestDirectory::new(300_000);
    directory.write_file("small.csv", build_plain_csv(0, 100));
    let mut command =
        directory.build_command("convert rows.tsv --out data --scratch first --convert-threads 1");
    let mut first_process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| directory.get_path("data/_converting").exists());
    directory.run_shell(&format!("kill -STOP {}", first_process.id()));
    let second_output =
        directory.build_command("convert small.csv --out data --scratch second").output().unwrap();
    directory.run_shell(&format!("test $(stat -c %a first/*) = 700; kill -CONT {}", first_process.id()));
    assert!(first_process.wait().unwrap().success());
    assert_contains(&extract_error(&second_output), "another process is converting");
}

#[test]
fn failure_before_training_does_not_block_corrected_command() {
    let directory = create_directory_with_logs();
    directory.run_expecting_error("train leaky.csv --out run");
    directory.run_expecting_success("train monday.csv --out run");
    assert_contains(
        &directory.run_expecting_error(
            "train tuesday.csv --out next --init-from run --ignore shop --init-table shop=monday.csv",
        ),
        "no table `shop`",
    );
    directory.run_expecting_success("train tuesday.csv --out next --init-from run");
}

#[test]
fn train_overwrite_replaces_only_the_run_and_only_on_success() {
    let directory = create_directory_with_logs();
    let train_run = |arguments: &str, run: &str| {
        directory.run_expecting_success(&format!("train {arguments} --out {run}"));
        directory.read_model_hash(run)
    };
    let monday_hash = train_run("monday.csv", "run");
    let user_files =
        ["run/notes.txt", "run/model/model.onnx", "run/checkpoints/notes.txt", "run/dataset/train/notes.txt"];
    user_files.iter().for_each(|name| directory.write_file(name, "user data"));
    assert_contains(&directory.run_expecting_error("train tuesday.csv --out run"), "--overwrite");
    for arguments in [
        "leaky.csv",
        "tuesday.csv --set dense.rate=10",
        "monday.csv --set dense.rate=10",
        "tuesday.csv --init-from run",
    ] {
        directory.run_expecting_error(&format!("train {arguments} --out run --overwrite"));
        assert_eq!(train_run("monday.csv", "run"), monday_hash, "{arguments}");
        assert_eq!(directory.predict_probabilities("run", "monday.csv").len(), 1000);
    }

    directory.run_expecting_success("convert monday.csv --out data");
    for (index, arguments) in
        ["monday.csv --epochs 2", "tuesday.csv", "run/dataset --epochs 2", "data"].into_iter().enumerate()
    {
        let baseline = format!("baseline{index}");
        let expected = train_run(arguments, &baseline);
        assert_eq!(train_run(&format!("{arguments} --overwrite"), "run"), expected, "{arguments}");
        assert_contains(
            &directory.capture_log(&format!("train {arguments} --out run --overwrite")),
            "has finished already",
        );
        assert_eq!(
            directory.predict_probabilities("run", "monday.csv"),
            directory.predict_probabilities(&baseline, "monday.csv")
        );
        assert_eq!(
            directory.read_file("run/config.toml"),
            directory.read_file(&format!("{baseline}/config.toml"))
        );
        assert!(
            user_files.iter().all(|name| directory.read_file(name) == "user data")
                && !directory.get_path("run/_pending").exists()
        );
    }
}

#[test]
fn interrupted_run_replacement_is_completed() {
    let directory = create_directory_with_logs();
    directory.run_expecting_success("train tuesday.csv --out expected");
    for interruption in [
        "touch run/_pending/_removing_dataset; rm run/dataset/counts.json",
        "touch run/_pending/_moving; find run -mindepth 1 -maxdepth 1 ! -name _pending -exec rm -r {} +; mv run/_pending/model run",
    ] {
        directory.run_shell("rm -rf run");
        directory.run_expecting_success("train monday.csv --out run");
        directory.run_shell(&format!("cp -r expected run/_pending; {interruption}"));
        assert_contains(
            &directory.capture_log("train tuesday.csv --out run --overwrite"),
            "has finished already",
        );
        assert_eq!(
            directory.predict_probabilities("run", "monday.csv"),
            directory.predict_probabilities("expected", "monday.csv")
        );
    }
}

#[test]
fn predict_replaces_only_its_own_output() {
    let directory = create_directory_with_logs();
    directory.run_expecting_success("train monday.csv --out run");
    directory.write_file("other_model.csv", "probability\n0.5\n");
    for output_path in [
        "monday.csv",
        "other_model.csv",
        "run/model/vocabularies/0000.parquet",
        "run/dataset/train/000000.parquet",
    ] {
        let content = std::fs::read(directory.get_path(output_path)).unwrap();
        assert_contains(
            &directory.run_expecting_error(&format!("predict run tuesday.csv --out {output_path}")),
            "choose another --out",
        );
        assert_eq!(std::fs::read(directory.get_path(output_path)).unwrap(), content);
    }
    for arguments in [
        "--out p.csv",
        "--out p.csv --keep shop",
        "--out p.parquet",
        "--out p.parquet",
        "--out other_model.csv --overwrite",
    ] {
        directory.run_expecting_success(&format!("predict run tuesday.csv {arguments}"));
    }
    directory.write_file("p.csv", directory.read_file("p.csv") + "edited,1\n");
    assert_contains(&directory.run_expecting_error("predict run tuesday.csv --out p.csv"), "--overwrite");
}

#[test]
fn kept_cells_are_text_in_csv_and_keep_their_types_in_parquet() {
    let directory = create_directory_with_logs();
    directory.run_expecting_success("train monday.csv --out run");
    let notes = ["=1+1", "@SUM(A1)", " +A1", "-2+3", "-2.5", "a=b"];
    directory.write_file(
        "notes.csv",
        "price,shop,=note\n".to_owned() + &notes.map(|note| format!("1,s1,{note}\n")).concat(),
    );
    let output = directory.run_expecting_success("predict run notes.csv --keep =note");
    let cells = Vec::from_iter(output.lines().map(|line| line.rsplit_once(',').unwrap().0));
    assert_eq!(cells, ["'=note", "'=1+1", "'@SUM(A1)", "' +A1", "'-2+3", "-2.5", "a=b"]);

    let columns: Vec<(&str, ArrayRef)> = vec![
        ("price", Arc::new(Float64Array::from(vec![0.1, f64::MAX]))),
        ("shop", Arc::new(StringArray::from(vec![Some("=1+1"), None]))),
        ("id", Arc::new(Int64Array::from(vec![Some(i64::MAX), None]))),
        ("at", Arc::new(TimestampMillisecondArray::from(vec![1, 2]).with_timezone("Europe/Paris"))),
        ("cost", Arc::new(Decimal128Array::from(vec![150, 7]).with_precision_and_scale(9, 2).unwrap())),
    ];
    directory.write_file("typed.parquet", build_parquet(columns.clone()));
    directory.run_expecting_success("predict run typed.parquet --keep price,shop,id,at,cost --out p.parquet");
    let file = std::fs::File::open(directory.get_path("p.parquet")).unwrap();
    let batch = ParquetRecordBatchReader::try_new(file, 10).unwrap().next().unwrap().unwrap();
    columns.iter().for_each(|(name, expected)| assert_eq!(&batch[*name], expected));
}
