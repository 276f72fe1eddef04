"""Converts real Criteo rows in each published file format, and reads the result with other engines.

Usage: real_forms.py BINARY SHARED_DIRECTORY
"""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import pyarrow.compute as pc
import pyarrow.parquet as pq

BINARY, SHARED = (Path(argument).resolve() for argument in sys.argv[1:])
NUMERIC = [f"I{index}" for index in range(1, 14)]
CATEGORICAL = [f"C{index}" for index in range(1, 27)]
# For each file: its row count, and a phrase of the error if `convert` must reject it.
PUBLISHED_FORMATS = {
    "deepctr_header_floats.csv": (200, ""),
    "headerless.csv": (200, ""),
    "kaggle_id_label.csv": (999, ""),
    "kaggle_id_unlabelled.csv": (999, "no label"),
    "kaggle_test_unlabelled.txt": (1000, "no label"),
    "pandas_index_column.csv": (200, ""),
    "spark_raw_strings.snappy.parquet": (1648, ""),
    "terabyte_head1k.tsv.gz": (1000, ""),
    "zero_filled_floats.tsv": (1000, ""),
}


def run_ferrofm(*arguments: object, check: bool = True) -> "subprocess.CompletedProcess[str]":
    return subprocess.run([BINARY, *map(str, arguments)], text=True, capture_output=True, check=check)


def check_other_engines(database: duckdb.DuckDBPyConnection, text: Path, dataset: Path) -> None:
    run_ferrofm("convert", text, "--out", dataset, "--split", "none")
    totals = ", ".join(f"count({name}), sum({name}::DOUBLE)" for name in ["label", *NUMERIC])
    source = database.sql(f"SELECT {totals} FROM source").fetchall()[0]
    assert database.sql(f"SELECT {totals} FROM '{dataset}/train/*.parquet'").fetchall() == [source]
    table = pq.read_table(dataset / "train")
    columns = [table[name].cast("float64") for name in ["label", *NUMERIC]]
    assert (
        tuple(aggregate(column).as_py() for column in columns for aggregate in (pc.count, pc.sum)) == source
    )

    vocabularies = {
        name: f"'{dataset}/vocabularies/{index:04}.parquet'" for index, name in enumerate(CATEGORICAL)
    }
    values = ", ".join(f"(SELECT value FROM {file} WHERE id = {name})" for name, file in vocabularies.items())
    restore_query = f"SELECT label, {', '.join(NUMERIC)}, {values} FROM '{dataset}/train/*.parquet'"
    assert not database.sql(f"{restore_query} EXCEPT ALL FROM source").fetchall()
    for name, file in vocabularies.items():
        expected_counts = database.sql(
            f"SELECT {name}, count(*) FROM source WHERE {name} NOT NULL GROUP BY ALL"
        ).fetchall()
        assert sorted(database.sql(f"SELECT value, count FROM {file}").fetchall()) == sorted(expected_counts)
    print(f"DuckDB restores all {len(table)} rows; it and pyarrow agree with the source on counts and sums")


def check_formats_give_same_model(database: duckdb.DuckDBPyConnection, text: Path, directory: Path) -> Path:
    database.table("source").write_csv(str(directory / "rows.csv"), header=True)
    database.table("source").write_parquet(str(directory / "rows.parquet"))
    hashes = set()
    for input_file in [text, directory / "rows.csv", directory / "rows.parquet"]:
        run = directory / f"run{input_file.suffix}"
        run_ferrofm("train", input_file, "--out", run, "--preset", "deepfm-small", "--epochs", 1)
        hashes.add(json.loads((run / "summary.json").read_text())["model_sha256"])
    print("TSV, CSV and Parquet train to", *hashes)
    assert len(hashes) == 1
    return run


def check_published_formats(run: Path, directory: Path) -> None:
    for name, (row_count, expected_error) in PUBLISHED_FORMATS.items():
        file, dataset = SHARED / "data/forms" / name, directory / name
        result = run_ferrofm("convert", file, "--out", dataset, check=False)
        if expected_error:
            assert result.returncode == 1 and expected_error in result.stderr and not dataset.exists(), result
        else:
            manifest = json.loads((dataset / "dataset.json").read_text())
            assert (manifest["schema"]["numeric"], manifest["schema"]["categorical"]) == (
                NUMERIC,
                CATEGORICAL,
            )
            assert sum(split["rows"] for split in manifest["parts"]) == row_count, name
        assert len(run_ferrofm("predict", run, file).stdout.splitlines()[1:]) == row_count, name
        outcome = "rejects" if expected_error else "reads"
        print(f"{name}: convert {outcome} it, and predict gives {row_count} rows")


def check_libffm(directory: Path) -> None:
    file, run = SHARED / "data/forms/libffm.txt", directory / "libffm"
    run_ferrofm("train", file, "--out", run, "--epochs", 1)
    fields = json.loads((run / "dataset/dataset.json").read_text())["schema"]["categorical"]
    assert fields == [f"field{index}" for index in range(18)], fields
    assert len(run_ferrofm("predict", run, file).stdout.splitlines()[1:]) == 200
    print("libffm.txt: train reads its 18 fields, and predict gives 200 rows")


with tempfile.TemporaryDirectory() as temporary_directory, duckdb.connect() as connection:
    sample = Path(temporary_directory, "rows.tsv")
    sample.write_bytes(gzip.decompress((SHARED / "data/criteo_sample.tsv.gz").read_bytes()))
    types = dict.fromkeys(["label", *NUMERIC], "INTEGER") | dict.fromkeys(CATEGORICAL, "VARCHAR")
    query = "CREATE TABLE source AS FROM read_csv(?, delim='\t', header=false, columns=?)"
    connection.execute(query, [str(sample), types])
    check_other_engines(connection, sample, Path(temporary_directory, "dataset"))
    run = check_formats_give_same_model(connection, sample, Path(temporary_directory))
    check_published_formats(run, Path(temporary_directory))
    check_libffm(Path(temporary_directory))
