"""Times `convert` on rows with a history and a list of tags, beside Polars on the same job.

Polars parses, ranks each vocabulary by count, replaces the values by ids, and writes Parquet. It does not
shuffle, and its time excludes starting Python. Needs numpy and polars.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from convert import measure_conversion, reset_page_cache
from harness import create_argument_parser, prepare_benchmark, print_table_header, print_table_row

ITEM_COUNT = 100_000
MAX_LENGTHS = {"history": 60, "tags": 6}
ROLES = "--categorical item --history history=item --list tags --split none"


def write_rows(directory: Path, row_count: int) -> None:
    import numpy as np
    import polars as pl

    generator = np.random.default_rng(0)

    def sample_ids(count: int, id_count: int) -> pl.Series:
        return pl.Series((id_count * generator.random(count) ** 3).astype(np.int64))

    rows = pl.DataFrame(
        {"label": generator.integers(0, 2, row_count), "item": sample_ids(row_count, ITEM_COUNT)}
    )
    for name, max_length in MAX_LENGTHS.items():
        row_indices = np.repeat(np.arange(row_count), generator.integers(1, max_length + 1, row_count))
        entries = sample_ids(len(row_indices), ITEM_COUNT if name == "history" else 500)
        if name == "tags":
            entries = "tag" + entries.cast(pl.String)
        lists = (
            pl.DataFrame({"row": row_indices, name: entries}).group_by("row", maintain_order=True).agg(name)
        )
        rows = rows.with_columns(lists[name])
    rows.write_parquet(directory / "lists.parquet", compression="snappy")
    as_text = pl.col(*MAX_LENGTHS).cast(pl.List(pl.String)).list.join("|")
    rows.with_columns(as_text).write_csv(directory / "lists.csv")


def convert_with_polars(path: Path) -> float:
    """Returns the seconds."""
    import polars as pl

    start_time = time.perf_counter()
    if path.suffix == ".csv":
        rows = pl.read_csv(path, schema_overrides=dict.fromkeys(["item", *MAX_LENGTHS], pl.String))
        rows = rows.with_columns(pl.col(*MAX_LENGTHS).str.split("|"))
    else:
        rows = pl.read_parquet(path)
    for names in [["item", "history"], ["tags"]]:
        values = pl.concat([rows[name] if name == "item" else rows[name].explode() for name in names])
        vocabulary = values.rename("value").value_counts(sort=True).with_row_index("id", 2)
        vocabulary.write_parquet(path.with_name(f"polars-{names[0]}.parquet"))
        for name in names:
            cells = pl.col(name) if name == "item" else pl.element()
            ids = cells.replace_strict(vocabulary["value"], vocabulary["id"])
            rows = rows.with_columns(ids if name == "item" else pl.col(name).list.eval(ids))
    rows.write_parquet(path.with_name("polars-rows.parquet"), compression="snappy")
    return time.perf_counter() - start_time


def main() -> None:
    parser = create_argument_parser(__doc__, default_row_count=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--write-rows", type=Path, help="only write the rows to this directory")
    parser.add_argument(
        "--polars", type=Path, help="only convert this file with Polars, and print the seconds"
    )
    args = parser.parse_args()
    if args.write_rows:
        return write_rows(args.write_rows, args.rows)
    if args.polars:
        return print(convert_with_polars(args.polars))
    # Separate processes, because a child process inherits its parent's peak memory.
    script, row_count, args.rows = [sys.executable, __file__], args.rows, 1
    fingerprints: set[str] = set()
    with prepare_benchmark(args, should_convert=False) as benchmark:
        subprocess.run([*script, f"--write-rows={benchmark.directory}", f"--rows={row_count}"], check=True)
        print_table_header("Input", "Rows/s", "Peak MiB", "Polars, rows/s", "Ratio")
        for file in ["lists.parquet", "lists.csv"]:
            runs = []
            for _ in range(args.repeats):
                reset_page_cache(benchmark, file, is_cold=False)
                speed, peak = measure_conversion(benchmark, f"{file} {ROLES}", fingerprints)
                seconds = float(subprocess.check_output([*script, f"--polars={benchmark.directory / file}"]))
                runs.append((speed, peak, row_count / seconds))
            speed, peak, peer_speed = map(statistics.median, zip(*runs, strict=True))
            print_table_row(file, speed, peak, peer_speed, f"{speed / peer_speed:.1f}")
    if len(fingerprints) > 1:
        raise SystemExit(f"expected one dataset fingerprint, got {sorted(fingerprints)}")


if __name__ == "__main__":
    main()
