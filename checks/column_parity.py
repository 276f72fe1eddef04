#!/usr/bin/env python3
"""Compare ONNX Runtime with `ferrofm predict` on lists, histories, vectors and times.

    checks/column_parity.py target/release/ferrofm

It also reads the dataset's lists with pyarrow and DuckDB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped, unused-ignore]
import pyarrow  # type: ignore[import-untyped, unused-ignore]
import pyarrow.parquet  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray
from onnx_parity import compare_probabilities

VECTOR_LENGTH = 3
ROLES = 'label = "click"\ntime = "at"\nhistory = { seen = "item" }\n'

Row = dict[str, Any]


def make_rows(row_count: int, seed: int, id_count: int) -> list[Row]:
    generator = np.random.default_rng(seed)
    rows = []
    for _ in range(row_count):
        row = {
            "item": int(generator.integers(id_count)),
            "seen": generator.integers(id_count, size=generator.integers(8)).tolist(),
            "tags": [f"t{tag}" for tag in generator.integers(id_count, size=generator.integers(4))],
            "picture": generator.normal(size=VECTOR_LENGTH).astype(np.float32).tolist(),
            "at": int(generator.integers(-(10**9), 2 * 10**9)),
        }
        cells = {name: cell if generator.random() > 0.1 else None for name, cell in row.items()}
        rows.append({"click": int(generator.integers(2)), **cells})
    return rows


def build_feed(rows: Sequence[Row], ids: Mapping[tuple[str, str], int] | None) -> dict[str, NDArray[Any]]:
    def encode_cells(table: str, cells: Sequence[object]) -> list[object]:
        texts = ["" if cell is None else str(cell) for cell in cells]
        return [text if ids is None else ids.get((table, text), 10**9) if text else 0 for text in texts]

    id_type = object if ids is None else np.int64
    feed = {
        "item": np.array(encode_cells("item", [row["item"] for row in rows]), id_type),
        "picture": np.array([row["picture"] or [np.nan] * VECTOR_LENGTH for row in rows], np.float32),
        "at": np.array([row["at"] for row in rows], np.float64),
    }
    for name, table in [("seen", "item"), ("tags", "tags")]:
        lists = [row[name] or [] for row in rows]
        width = max(1, *map(len, lists))
        padded_lists = [entries + [None] * (width - len(entries)) for entries in lists]
        feed[name] = np.array([encode_cells(table, entries) for entries in padded_lists], id_type)
    return feed


def check_stored_lists(rows: Sequence[Row]) -> None:
    """`rows` are the validation rows, which the dataset stores in order."""
    files = [f"data/{directory}/0000.parquet" for directory in ["vocabularies", "unseen"]]
    entries = [
        entry
        for file in files
        if Path(file).exists()
        for entry in pyarrow.parquet.read_table(file).to_pylist()
    ]
    values = {entry["id"]: int(entry["value"]) for entry in entries}
    stored_lists = {
        "pyarrow": pyarrow.parquet.read_table("data/valid")["seen"].to_pylist(),
        "DuckDB": [ids for (ids,) in duckdb.execute("SELECT seen FROM 'data/valid/*.parquet'").fetchall()],
    }
    for reader, lists in stored_lists.items():
        if [[values[entry] for entry in ids] for ids in lists] != [row["seen"] or [] for row in rows]:
            sys.exit(f"{reader} reads other histories from the dataset than the input has")


def check_columns(program: Path) -> None:
    def run_ferrofm(arguments: str) -> str:
        return subprocess.check_output([program, *arguments.split(), "--log=error"], text=True)

    rows = make_rows(300, 1, 40)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(make_rows(2000, 0, 30)), "train.parquet")
    Path("columns.toml").write_text(ROLES)
    run_ferrofm("convert train.parquet --valid rows.parquet --columns columns.toml --out data")
    check_stored_lists(rows)

    run_ferrofm("train data --out run --epochs=1 --set sparse.init=0.5 --set features.buckets=quantile")
    expected = np.array(run_ferrofm("predict run rows.parquet").split()[1:], np.float32)
    run_ferrofm("export run --format safetensors --out weights")
    vocabulary = pyarrow.parquet.read_table("weights/vocabularies.parquet").to_pylist()
    ids = {(entry["column"], entry["value"]): entry["id"] for entry in vocabulary}
    for options, known_ids in [("", None), ("--ids", ids)]:
        run_ferrofm(f"export run --format onnx --out model.onnx --overwrite {options}")
        onnx.checker.check_model("model.onnx", full_check=True)
        (actual,) = onnxruntime.InferenceSession("model.onnx").run(None, build_feed(rows, known_ids))
        compare_probabilities(f"lists, vectors and times {options}", np.asarray(actual), expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferrofm", type=Path, help="the built binary")
    program = parser.parse_args().ferrofm.resolve()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        check_columns(program)


if __name__ == "__main__":
    main()
