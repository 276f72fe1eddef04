"""Times one micro-batch on more threads, and a job of eight micro-batches on more processes."""

import os
import statistics
import subprocess
import time

from harness import (
    Benchmark,
    create_argument_parser,
    format_timing_options,
    prepare_benchmark,
    print_table_header,
    print_table_row,
    wait_for_output,
)

REPEAT_COUNT = 3
LAYOUTS = [(8, 2), (8, 8)]
JOBS = {
    "`--batch 2048`": "--batch 2048 --min-count 1 --epochs 1000 --max-steps 400 --set train.patience=0",
    "`deepfm-large`": format_timing_options("deepfm-large", 50),
}


def measure_threads(benchmark: Benchmark) -> None:
    print_table_header("Threads, `deepfm-large --lanes 1`", "Rows/s", "Speed-up", "model_sha256")
    options = f"{format_timing_options('deepfm-large', 40)} --lanes 1"
    thread_counts = [2**power for power in range(len(os.sched_getaffinity(0)).bit_length())]
    rounds = [
        [benchmark.train_model(options, RAYON_NUM_THREADS=str(count)) for count in thread_counts]
        for _ in range(REPEAT_COUNT)
    ]
    speeds = [statistics.median(run["rows_per_second"] for run in runs) for runs in zip(*rounds, strict=True)]
    for thread_count, speed, run in zip(thread_counts, speeds, rounds[0], strict=True):
        print_table_row(thread_count, speed, f"{speed / speeds[0]:.2f}x", run["model_sha256"][:16])


def time_processes(benchmark: Benchmark, options: str, worker_count: int, shard_count: int) -> float:
    """Each worker and each shard is a process, with default options."""
    coordinator, address = benchmark.start_coordinator(
        f"{options} --remote-shards {shard_count} --linger 200ms"
    )
    members: list[subprocess.Popen[str]] = [
        benchmark.start_command(f"worker --coordinator {address}") for _ in range(worker_count)
    ]
    # The job starts with its last shard, so every worker takes part from the first step.
    time.sleep(0.3 * worker_count)
    members += [
        benchmark.start_command(f"shard --coordinator {address} --listen 127.0.0.1:0")
        for _ in range(shard_count)
    ]
    wait_for_output(coordinator)
    for member in members:
        member.kill()
    return float(benchmark.read_summary()["rows_per_second"])


def measure_layouts(benchmark: Benchmark) -> None:
    print_table_header("Share of `train`; workers x shards", "`train`", *(f"{w} x {s}" for w, s in LAYOUTS))
    for name, options in JOBS.items():
        options += " --lanes 8"
        rounds = [
            [
                benchmark.train_model(options)["rows_per_second"],
                *(time_processes(benchmark, options, *layout) for layout in LAYOUTS),
            ]
            for _ in range(REPEAT_COUNT)
        ]
        local_speed, *speeds = map(statistics.median, zip(*rounds, strict=True))
        print_table_row(name, local_speed, *(f"{speed / local_speed:.2f}" for speed in speeds))


def main() -> None:
    with prepare_benchmark(
        create_argument_parser(__doc__, default_row_count=1_000_000).parse_args()
    ) as benchmark:
        measure_threads(benchmark)
        measure_layouts(benchmark)


if __name__ == "__main__":
    main()
