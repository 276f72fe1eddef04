"""Times one epoch of `lr` and `fm` from text to a saved model, beside Vowpal Wabbit if it is installed.

Vowpal Wabbit reads its own text format, and hashes its features to 22 bits. Neither writing that text nor
importing the module is timed.
"""

import importlib.util
import math
import statistics
import subprocess
import sys

from harness import Benchmark, create_argument_parser, prepare_benchmark, print_table_header, print_table_row

NUMERIC_COLUMN_COUNT = 13
REPEAT_COUNT = 3
# Its low-rank quadratic between two namespaces has as many look-ups as `fm`, but fewer pairs.
PEER_OPTIONS = {"lr": "", "fm": "--lrq ab16"}


def write_peer_input(benchmark: Benchmark) -> None:
    with (
        (benchmark.directory / "rows.tsv").open() as lines,
        (benchmark.directory / "rows.vw").open("w") as output,
    ):
        for line in lines:
            label, *cells = line.rstrip("\n").split("\t")
            numbers = enumerate(cells[:NUMERIC_COLUMN_COUNT])
            values = (f"{index}:{math.log1p(max(float(cell), 0)):.3g}" for index, cell in numbers if cell)
            categories = [cell for cell in cells[NUMERIC_COLUMN_COUNT:] if cell]
            namespaces = ["|n", *values, "|a", *categories[::2], "|b", *categories[1::2]]
            print("1" if label == "1" else "-1", *namespaces, file=output)


def time_peer(benchmark: Benchmark, options: str) -> float:
    arguments = f"-d rows.vw --loss_function logistic -b 22 -f model.vw --quiet {options}"
    script = f"start = time.perf_counter(); vowpalwabbit.Workspace({arguments!r}).finish()"
    script = f"import time, vowpalwabbit; {script}; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", script], cwd=benchmark.directory))


def main() -> None:
    args = create_argument_parser(__doc__, default_row_count=2_000_000).parse_args()
    with prepare_benchmark(args, should_convert=False) as benchmark:
        has_peer = importlib.util.find_spec("vowpalwabbit")
        if has_peer:
            write_peer_input(benchmark)
        print_table_header("Seconds", "ferrofm", "Vowpal Wabbit", "Ratio")
        for model, peer_options in PEER_OPTIONS.items():
            seconds = statistics.median(
                benchmark.time_command(
                    f"train rows.tsv --out {benchmark.remove_run_directory()} --model {model} --epochs 1"
                )
                for _ in range(REPEAT_COUNT)
            )
            peer_seconds = has_peer and statistics.median(
                time_peer(benchmark, peer_options) for _ in range(REPEAT_COUNT)
            )
            peer_cells = (
                [f"{peer_seconds:.2f}", f"{peer_seconds / seconds:.2f}x"] if peer_seconds else ["not run", ""]
            )
            print_table_row(model, f"{seconds:.2f}", *peer_cells)


if __name__ == "__main__":
    main()
