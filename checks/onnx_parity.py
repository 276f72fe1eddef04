#!/usr/bin/env python3
"""Compare ONNX Runtime on raw rows with `ferrofm predict`, for every model and preset.

    checks/onnx_parity.py target/release/ferrofm

It also checks lists with several labels and the other forms of export, and runs the examples in
docs/export.md. It needs onnx, onnxruntime, pyarrow, safetensors and torch.
"""

import argparse
import csv
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped, unused-ignore]
import pyarrow  # type: ignore[import-untyped, unused-ignore]
import pyarrow.parquet  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

TOLERANCE = 1e-5
MODELS = ["deepfm", "xdeepfm", "lr", "fm", "dnn", "wide-deep", "pnn", "dcn-v2", "fnn", "autoint", "mmoe"]
# Options that no preset has.
CONFIGS = {
    "cin-1": 'model = {kind = "xdeepfm", cin = [5]}\nfeatures.values = "standard"',
    "cin-2": 'model = {kind = "xdeepfm", cin = [6, 5]}\nfeatures.buckets = "quantile"',
    "cin-4": 'model = {kind = "xdeepfm", cin = [6, 4, 8, 3], cin_split_half = true}',
    "cin-relu": 'model = {kind = "xdeepfm", cin = [6, 5], cin_activation = "relu"}',
}
# The last of each has a name that the graph could use for something else.
NUMERIC = ["I1", "price in €", "constant", "probability"]
CATEGORICAL = ["C1", "user", "city", "empty", "/table.0"]
# Cells as pandas and others write them. `C1` has empty cells too, so there `NA` is a category.
SPELLINGS = ["True", "FALSE", "false", "NA", "2024-03-01T09:30:00Z", "2024-03-01 00:00:00"]
LIST_COLUMNS = ["tags", "seen", "bought"]
LABELS = ["click", "like", "buy"]
DOCS = Path(__file__).resolve().parent.parent / "docs" / "export.md"

Row = dict[str, str]


def make_rows(row_count: int, seed: int, range_factor: int) -> list[Row]:
    """With a `range_factor` above 1, numbers and categories go beyond those of training."""
    generator = random.Random(seed)
    rows = []
    for _ in range(row_count):
        number, city = (
            generator.randint(-3 * range_factor, 40 * range_factor),
            generator.randrange(4 * range_factor),
        )
        row = {
            "I1": str(number),
            "price in €": f"{generator.gauss(0, 5 * range_factor):.3f}",
            "constant": str(generator.randint(1, range_factor)),
            "probability": f"{generator.random():.4f}",
            "C1": generator.choice(
                ["68fd1e64", "05db9164", f"x{generator.randrange(9 * range_factor)}", *SPELLINGS]
            ),
            "user": str(int(generator.paretovariate(0.4 / range_factor))) + generator.choice(["", ".0"]),
            "city": f"Zürich, {city}",
            "empty": "",
            "/table.0": f"t{generator.randrange(7 * range_factor)}",
        }
        is_clicked = generator.random() < 0.1 + 0.4 * (city % 2) + 0.3 * (number > 20)
        rows.append(
            {"label": str(int(is_clicked))}
            | {k: v if generator.random() > 0.1 else "" for k, v in row.items()}
        )
    return rows


def write_rows(path: str, rows: Sequence[Row]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["label", *NUMERIC, *CATEGORICAL], restval="")
        writer.writeheader()
        writer.writerows(rows)


def run_onnx_model(
    path: str, rows: Sequence[Row], ids: Mapping[tuple[str, str], int] | None = None
) -> NDArray[np.float32]:
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    feed: dict[str, NDArray[np.generic]] = {}
    for name in NUMERIC:
        # 1e300 becomes infinity.
        with np.errstate(over="ignore"):
            numbers = np.array([float(row.get(name) or "nan") for row in rows], np.float32)
        feed[name + "_" * (name == "probability")] = numbers
    for name in CATEGORICAL:
        cells = [row.get(name, "") for row in rows]
        if ids is None:
            feed[name] = np.array(cells, object)
        else:
            feed[name] = np.array([ids.get((name, cell), 10**9) if cell else 0 for cell in cells], np.int64)
    return np.asarray(session.run(["probability"], feed)[0])


def compare_probabilities(title: str, actual: NDArray[np.float32], expected: NDArray[np.float32]) -> None:
    error = np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf
    if not 0 < actual.min() <= actual.max() < 1:
        sys.exit(f"{title} gives a probability of exactly 0 or 1")
    print(f"{title}: the largest difference is {error:.1e}", flush=True)
    if not error <= TOLERANCE:
        sys.exit(f"{title} differs from `ferrofm predict` by more than {TOLERANCE}")


def check_exports(program: Path) -> None:
    def run_ferrofm(*arguments: str, expected_error: str = "") -> str:
        process = subprocess.run([program, *arguments], capture_output=True, text=True)
        if bool(process.returncode) != bool(expected_error) or expected_error not in process.stderr:
            sys.exit(f"ferrofm {' '.join(arguments)} exited with {process.returncode}:\n{process.stderr}")
        return process.stdout

    # The first row is that of the examples in the docs.
    rows = [{"I1": "5", "C1": "68fd1e64"}, {}, *make_rows(200, 1, 1), *make_rows(200, 2, 3)]
    rows += [{"I1": "1e300", "user": "nan"}, {"price in €": "-1e300", "C1": "NULL"}]
    write_rows("rows.csv", rows)
    write_rows("train.csv", make_rows(3000, 0, 1))
    roles = ["--numeric", ",".join(NUMERIC), "--categorical", ",".join(CATEGORICAL)]
    run_ferrofm("convert", "train.csv", "--out", "data", "--label", "label", *roles)

    jobs = {name: ["--model", name] for name in MODELS}
    jobs |= {line.split()[0]: ["--preset", line.split()[0]] for line in run_ferrofm("presets").splitlines()}
    jobs |= {name: [] for name in CONFIGS}
    jobs["fnn"] += ["--init-from", "fm"]
    expected = {}
    for name, flags in jobs.items():
        # Large embeddings, or after so little training the high orders would be below the tolerance.
        Path("job.toml").write_text(f"sparse.init = 0.5\n{CONFIGS.get(name, '')}")
        run_ferrofm(
            "train", "data", "--out", name, "--config", "job.toml", "--epochs=1", "--batch=128", *flags
        )
        expected[name] = np.array(run_ferrofm("predict", name, "rows.csv").split()[1:], np.float32)
        if expected[name].std() < 100 * TOLERANCE:
            sys.exit(f"{name} predicts almost a constant, so a comparison would show nothing")
        run_ferrofm("export", name, "--format", "onnx", "--out", f"{name}.onnx")
        compare_probabilities(name, run_onnx_model(f"{name}.onnx", rows), expected[name])

    run = "deepfm-small"
    run_ferrofm("export", run, "--format", "safetensors", "--out", "weights")
    run_ferrofm("export", run, "--format", "safetensors", "--out", "weights", expected_error="--overwrite")
    vocabulary = pyarrow.parquet.read_table("weights/vocabularies.parquet").to_pylist()
    ids = {(entry["column"], entry["value"]): entry["id"] for entry in vocabulary}
    export_arguments = ["export", run, "--format", "onnx", "--out", "model.onnx"]
    run_ferrofm(*export_arguments, "--ids", "--external-data")
    if not Path("model.onnx.data").exists():
        sys.exit("--external-data wrote no model.onnx.data")
    # A caller that looks up ids itself has to spell the categories as the vocabulary does.
    is_canonical = [
        row.get("C1") not in [*SPELLINGS, "NULL"] and row.get("user", "1").isdigit() for row in rows
    ]
    compare_probabilities(
        "--ids --external-data",
        run_onnx_model("model.onnx", rows, ids)[is_canonical],
        expected[run][is_canonical],
    )
    run_ferrofm(*export_arguments, expected_error="--overwrite")
    run_ferrofm(*export_arguments, "--overwrite")
    compare_probabilities("one row", run_onnx_model("model.onnx", rows[:1]), expected[run][:1])

    runtime_example, pytorch_example = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)
    for title, example in [
        ("the ONNX Runtime example", runtime_example),
        ("the PyTorch example", pytorch_example),
    ]:
        output = subprocess.check_output([sys.executable, "-c", example], text=True)
        compare_probabilities(title, np.array([output.strip("[]\n")], np.float32), expected[run][:1])


def make_log(row_count: int, seed: int, item_count: int) -> dict[str, list[Any]]:
    """A recommendation log by column, with lists of 0 to 8 entries and one label that some rows lack."""
    generator = random.Random(seed)

    def make_lists() -> list[list[str]]:
        lengths = [generator.randrange(9) for _ in range(row_count)]
        return [[f"i{generator.randrange(item_count)}" for _ in range(length)] for length in lengths]

    return {
        "click": generator.choices([0, 1], k=row_count),
        "like": generator.choices([0, 1], k=row_count),
        "buy": generator.choices([0, 1, None], k=row_count),
        "item": [f"i{generator.randrange(item_count)}" for _ in range(row_count)],
        **{name: make_lists() for name in LIST_COLUMNS},
    }


def check_lists_and_labels(program: Path) -> None:
    def run_ferrofm(arguments: str) -> str:
        return subprocess.check_output([program, *arguments.split(), "--log=error"], text=True)

    log = make_log(200, 1, 40)
    for name in LIST_COLUMNS:
        log[name][0] = []
    pyarrow.parquet.write_table(pyarrow.table(log), "log.parquet")
    pyarrow.parquet.write_table(pyarrow.table(make_log(2000, 0, 30)), "train.parquet")
    roles = f"--label {','.join(LABELS)} --list tags --history seen=item,bought=item"
    run_ferrofm(f"convert train.parquet --out log {roles}")

    # Padding may follow the entries or precede them.
    feed = {"item": np.array(log["item"], object)}
    for name in LIST_COLUMNS:
        padded_lists = [(cell, [""] * (8 - len(cell))) for cell in log[name]]
        order = -1 if name == "bought" else 1
        feed[name] = np.array([[*chain(*parts[::order])] for parts in padded_lists], object)
    empty_feed = {name: cells[:1, :0] if cells.ndim == 2 else cells[:1] for name, cells in feed.items()}
    outputs = [f"probability_{label}" for label in LABELS]
    for model in ["deepfm", "xdeepfm", "din", "mmoe"]:
        run = f"{model}-lists"
        run_ferrofm(f"train log --out {run} --model {model} --epochs=1 --set sparse.init=0.5")
        predictions = list(csv.DictReader(run_ferrofm(f"predict {run} log.parquet").splitlines()))
        expected = np.array([[row[name] for row in predictions] for name in outputs], np.float32)
        if expected.std(axis=1).min() < 100 * TOLERANCE:
            sys.exit(f"{run} predicts almost a constant, so a comparison would show nothing")
        run_ferrofm(f"export {run} --format onnx --out {run}.onnx")
        onnx.checker.check_model(f"{run}.onnx", full_check=True)
        session = onnxruntime.InferenceSession(f"{run}.onnx")
        compare_probabilities(run, np.array(session.run(outputs, feed)), expected)
        compare_probabilities(
            f"{run}, all empty", np.array(session.run(outputs, empty_feed)), expected[:, :1]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferrofm", type=Path, help="the built binary")
    program = parser.parse_args().ferrofm.resolve()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        check_exports(program)
        check_lists_and_labels(program)


if __name__ == "__main__":
    main()
