//! Tables that start from a Parquet file of values and vectors, and their export in the same form.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{ArrayRef, Int64Array, ListArray, RecordBatch};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::{TestDirectory, assert_contains};

const JOB: &str = "train log.csv --categorical item,site --set model.width=2 --lanes 2";
/// The tables then stay at their initial values.
const FROZEN_TABLES: &str = "--set sparse.rate=1e-30 --set sparse.penalty=0";

/// Has `log.csv`, with the items 0 to 4.
fn create_directory() -> TestDirectory {
    let directory = TestDirectory::new(1);
    let rows =
        (0..400).map(|index| format!("{},{},s{}\n", u8::from(index % 5 < index % 7), index % 5, index % 3));
    directory.write_file("log.csv", "label,item,site\n".to_owned() + &String::from_iter(rows));
    directory
}

/// Writes integers and float64, as pandas does.
fn write_vectors(directory: &TestDirectory, name: &str, rows: &[(i64, &[f64])]) {
    let values = Int64Array::from_iter_values(rows.iter().map(|row| row.0));
    let vectors = rows.iter().map(|row| Some(row.1.iter().copied().map(Some)));
    let vectors = ListArray::from_iter_primitive::<Float64Type, _, _>(vectors);
    let batch =
        RecordBatch::try_from_iter([("value", Arc::new(values) as ArrayRef), ("vector", Arc::new(vectors))]);
    let (file, batch) = (File::create(directory.get_path(name)).unwrap(), batch.unwrap());
    let mut writer = ArrowWriter::try_new(file, batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}

/// Exports the table of `item` to `RUN.parquet`. Returns each value's first-order weight and vector.
fn export_items(directory: &TestDirectory, run: &str) -> BTreeMap<String, (f32, Vec<f32>)> {
    directory
        .run_expecting_success(&format!("export {run} --format embeddings --table item --out {run}.parquet"));
    let file = File::open(directory.get_path(&format!("{run}.parquet"))).unwrap();
    let batch = ParquetRecordBatchReader::try_new(file, 100).unwrap().next().unwrap().unwrap();
    let read_row = |index| {
        let vector =
            batch["vector"].as_list::<i32>().value(index).as_primitive::<Float32Type>().values().to_vec();
        let weight = batch["first_order_weight"].as_primitive::<Float32Type>().value(index);
        (batch["value"].as_string::<i32>().value(index).to_owned(), (weight, vector))
    };
    (0..batch.num_rows()).map(read_row).collect()
}

#[test]
fn table_starts_from_the_vectors_of_matching_values() {
    let directory = create_directory();
    write_vectors(&directory, "items.parquet", &[(3, &[0.5, -0.25]), (77, &[9.0, 9.0]), (1, &[0.125, 1.0])]);
    let job = format!("{JOB} {FROZEN_TABLES} --init-table item=items.parquet --out run");
    assert_contains(&directory.capture_log(&job), "initialises 2 of the 5 values of `item`");
    let items = export_items(&directory, "run");
    assert_eq!(Vec::from_iter(items.keys()), ["0", "1", "2", "3", "4"]);
    assert_eq!([&items["3"].1, &items["1"].1], [&[0.5, -0.25], &[0.125, 1.0]]);
    assert!(items["2"].1.iter().all(|value| value.abs() <= 0.01 && *value != 0.0), "{items:?}");

    // The run has its own copy of the rows.
    let expected = directory.read_model_hash("run");
    directory.run_shell("rm -r items.parquet run/summary.json run/checkpoints run/model");
    directory.run_expecting_success(&format!("{job} --shards 3"));
    assert_eq!(directory.read_model_hash("run"), expected);

    write_vectors(&directory, "items.parquet", &[(3, &[0.5, 0.5])]);
    assert_contains(&directory.run_expecting_error(&job), "--init-table gives other vectors");
}

#[test]
fn exported_table_initialises_another_run_and_replaces_a_parents_rows() {
    let directory = create_directory();
    directory.run_expecting_success(&format!("{JOB} --out first"));
    directory.run_expecting_success(&format!("{JOB} --seed 1 --out parent"));
    let expected = export_items(&directory, "first");
    for (run, options) in
        [("cold", "--seed 2 --set sparse.optimizer=adagrad"), ("warm", "--init-from parent")]
    {
        directory.run_expecting_success(&format!(
            "{JOB} {FROZEN_TABLES} {options} --init-table item=first.parquet --out {run}"
        ));
        assert_eq!(export_items(&directory, run), expected, "{run}");
    }
}

#[test]
fn unusable_file_or_column_is_rejected_with_its_cause() {
    let directory = create_directory();
    let files: [(&[(i64, &[_])], _); 4] = [
        (&[(1, &[0.0; 3])], "has 3 elements, expected the model's 2"),
        (&[(1, &[0.0; 2]), (1, &[0.0; 2])], "the value `1` twice"),
        (&[(1, &[0.0, f64::NAN])], "not all finite"),
        (&[(77, &[0.0; 2])], "none of the 5 values of `item`"),
    ];
    let get_error = |source| directory.run_expecting_error(&format!("{JOB} --init-table {source} --out run"));
    for (rows, expected) in files {
        write_vectors(&directory, "items.parquet", rows);
        assert_contains(&get_error("item=items.parquet"), expected);
    }
    assert_contains(&get_error("user=items.parquet"), "its tables are: `item`, `site`");
    assert_contains(&get_error("item=log.csv"), "as a Parquet file of vectors");
    assert_contains(&get_error("item=absent.parquet"), "does not exist");
}
