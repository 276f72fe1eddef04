"""Times `train`, a coordinator and a worker over gRPC, and the installed peers, in each precision."""

import argparse
import importlib.util
import itertools
import json
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from harness import (
    WORKLOADS,
    Benchmark,
    create_argument_parser,
    format_timing_options,
    prepare_benchmark,
    print_table_header,
    print_table_row,
)

# Each workload takes a few seconds on two cores.
CPU_STEPS = {"deepfm-small": 3500, "xdeepfm-small": 3500, "deepfm-large": 100, "xdeepfm-large": 20}
GPU_STEPS = 1000
REPEAT_COUNT = 3
# A precision counts only if it loses no more validation AUC than this against the first.
MAX_AUC_LOSS = 0.001


def list_peers(benchmark: Benchmark, config: Any, args: argparse.Namespace) -> dict[str, list[str]]:
    """Each kind of table with and without `torch.compile`, and for small batches also on one thread."""
    required_modules = {"pytorch": "torch", "torchrec": "fbgemm_gpu"}
    installed = [name for name, module in required_modules.items() if importlib.util.find_spec(module)]
    is_small_batch = benchmark.device == "cpu" and config["train"]["batch"] <= 512
    script = [sys.executable, str(Path(__file__).with_name("peer.py")), str(benchmark.directory / "rows.tsv")]
    commands = {}
    for tables, precision, *flags in itertools.product(
        installed, args.precisions, ["", "--compile"], ["", "--threads=1"][: 1 + is_small_batch]
    ):
        options = [f"--tables={tables}", f"--device={benchmark.device}", f"--precision={precision}", *flags]
        name = " ".join(filter(None, [tables, precision, *flags]))
        commands[name] = [*script, json.dumps(config), *filter(None, options)]
    return {name: command for name, command in commands.items() if re.search(args.peers, name)}


def time_peer(name: str, command: list[str]) -> float:
    """Returns 0 for a peer that fails."""
    peer = subprocess.run(command, capture_output=True, text=True)
    output = peer.stderr if peer.returncode else peer.stdout
    print(f"{name}: {output.strip().splitlines()[-1:]}", file=sys.stderr)
    return 0.0 if peer.returncode else float(peer.stdout.split()[-1])


def compare_speeds(benchmark: Benchmark, workload: str, args: argparse.Namespace) -> None:
    """The programs take turns, so that a host whose speed drifts affects them alike."""
    options = format_timing_options(workload, CPU_STEPS[workload] if benchmark.device == "cpu" else GPU_STEPS)
    samples: dict[str, list[float]] = defaultdict(list)
    aucs, best_peer = {}, None
    for round_index in range(REPEAT_COUNT):
        for precision in args.precisions:
            summary = benchmark.train_model(f"{options} --precision {precision}")
            samples[precision].append(summary["rows_per_second"])
            aucs[precision] = summary["valid_auc"]
        config = json.loads(benchmark.run_command("status run --json"))["plan"]["config"]
        peers = list_peers(benchmark, config, args)
        # Only the first round's fastest peer goes on.
        for name in (name for name in peers if round_index == 0 or name == best_peer):
            samples[name].append(time_peer(name, peers[name]))
        best_peer = max(peers, key=lambda name: samples[name][0], default=None)
        lane_options = f"--precision {args.precisions[-1]} --lanes {config['train']['lanes']}"
        samples["grpc"].append(benchmark.train_distributed(f"{options} {lane_options}")["rows_per_second"])

    speeds = {name: statistics.median(values) for name, values in samples.items()}
    best_speed = max(speeds[name] for name in aucs if aucs[name] >= aucs[args.precisions[0]] - MAX_AUC_LOSS)
    peer_cells = (
        [speeds[best_peer], best_peer, f"{best_speed / speeds[best_peer]:.2f}x"]
        if best_peer and speeds[best_peer]
        else ["not run", "", ""]
    )
    auc_cell = ", ".join(f"{auc:.4f}" for auc in aucs.values())
    print_table_row(workload, *(speeds[name] for name in aucs), auc_cell, speeds["grpc"], *peer_cells)


def main() -> None:
    parser = create_argument_parser(__doc__, default_row_count=1_000_000)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "tf32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--peers", default="", metavar="REGEX", help="only those like 'torchrec bf16'")
    args = parser.parse_args()
    with prepare_benchmark(args) as benchmark:
        grpc_header = f"{args.precisions[-1]} over gRPC"
        print_table_header("Rows/s", *args.precisions, "AUC", grpc_header, "Best peer", "Which", "Ratio")
        for workload in args.workloads:
            compare_speeds(benchmark, workload, args)


if __name__ == "__main__":
    main()
