"""Runs the ferrofm binary for the benchmarks and checks."""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

WORKLOADS = ["deepfm-small", "xdeepfm-small", "deepfm-large", "xdeepfm-large"]


def create_argument_parser(description: str | None, default_row_count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--binary", type=Path, default="target/release/ferrofm")
    parser.add_argument("--rows", type=int, default=default_row_count, help="how many rows to generate")
    parser.add_argument("--text", type=Path, help="rows in Criteo's layout, instead of synthetic ones")
    parser.add_argument("--device", default="cpu")
    return parser


def format_timing_options(preset: str, step_count: int) -> str:
    """The options of a job that runs exactly `step_count` steps, with a table row for every value."""
    options = f"--preset {preset} --min-count 1 --epochs 1000 --max-steps {step_count}"
    return f"{options} --set train.patience=0 --set train.validations_per_epoch=1"


@dataclass
class Benchmark:
    """Runs commands in a temporary directory that holds `rows.tsv` and its conversion, `dataset`."""

    binary: Path
    directory: Path
    device: str
    environment: dict[str, str]
    processes: list["subprocess.Popen[str]"]

    def start_command(self, command_line: str, **variables: str) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            [self.binary, *command_line.split()],
            cwd=self.directory,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.processes.append(process)
        return process

    def run_command(self, command_line: str) -> str:
        return wait_for_output(self.start_command(command_line))

    def time_command(self, command_line: str) -> float:
        start_time = time.perf_counter()
        self.run_command(command_line)
        return time.perf_counter() - start_time

    def read_summary(self, run: str = "run") -> Any:
        return json.loads((self.directory / run / "summary.json").read_text())

    def remove_run_directory(self, run: str = "run") -> str:
        """Deletes any earlier output named `run`, and returns the name."""
        shutil.rmtree(self.directory / run, ignore_errors=True)
        return run

    def train_model(self, options: str, run: str = "run", data: str = "dataset", **variables: str) -> Any:
        wait_for_output(
            self.start_command(f"train {data} --out {self.remove_run_directory(run)} {options}", **variables)
        )
        return self.read_summary(run)

    def start_coordinator(self, options: str) -> tuple["subprocess.Popen[str]", str]:
        """Starts a coordinator on a new run, and returns its process and its address."""
        process = self.start_command(
            f"coordinator dataset --out {self.remove_run_directory()} --listen 127.0.0.1:0 {options}"
        )
        return process, wait_for_log_line(process, r"listening on (\S+)")[1][1]

    def train_distributed(self, options: str, worker_count: int = 1, **variables: str) -> Any:
        coordinator, address = self.start_coordinator(f"--linger 200ms {options}")
        workers = [
            self.start_command(f"worker --coordinator {address}", **variables) for _ in range(worker_count)
        ]
        wait_for_output(coordinator)
        for worker in workers:
            worker.kill()
        return self.read_summary()


def wait_for_output(process: "subprocess.Popen[str]") -> str:
    output, log = process.communicate()
    if process.returncode:
        raise SystemExit(f"{process.args!r} failed:\n{log}")
    return output


def parse_log_line(line: str) -> tuple[float, str] | None:
    """Returns the Unix timestamp and the text of `line`, or None if it has no timestamp."""
    iso_time, _, text = line.partition(" ")
    try:
        return datetime.fromisoformat(iso_time.replace("Z", "+00:00")).timestamp(), text
    except ValueError:
        return None


def iterate_log_events(process: "subprocess.Popen[str]") -> Iterator[tuple[float, str]]:
    """Yields each log line of `process` as it is written, with its Unix timestamp."""
    assert process.stderr
    for line in process.stderr:
        if line.startswith("error"):
            raise SystemExit(line)
        if event := parse_log_line(line):
            yield event


def wait_for_log_line(process: "subprocess.Popen[str]", pattern: str) -> tuple[float, "re.Match[str]"]:
    for timestamp, text in iterate_log_events(process):
        if match := re.search(pattern, text):
            return timestamp, match
    raise SystemExit(f"{process.args!r} exited before it logged {pattern!r}")


def print_table_row(*cells: object) -> None:
    """Prints a row of a Markdown table."""
    formatted_cells = (f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(formatted_cells), "|", flush=True)


def print_table_header(*cells: str) -> None:
    print()
    print_table_row(*cells)
    print_table_row(*["---"] * len(cells))


@contextlib.contextmanager
def prepare_benchmark(args: argparse.Namespace, should_convert: bool = True) -> Iterator[Benchmark]:
    environment = dict(os.environ, FERROFM_DEVICE=args.device)
    # A binary that was built on another host loads libtorch and NVRTC from this Python's packages.
    lacks_libraries = subprocess.run([args.binary.resolve(), "--version"], capture_output=True).returncode
    if lacks_libraries and (torch := importlib.util.find_spec("torch")) and torch.origin:
        site_packages = Path(torch.origin).parents[1]
        library_paths = [str(site_packages / name) for name in ("torch/lib", "nvidia/cu13/lib")]
        library_paths.append(os.environ.get("LD_LIBRARY_PATH", ""))
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, library_paths))
    with tempfile.TemporaryDirectory(prefix="ferrofm-bench-") as directory:
        benchmark = Benchmark(args.binary.resolve(), Path(directory), args.device, environment, [])
        try:
            if args.text:
                (benchmark.directory / "rows.tsv").symlink_to(args.text.resolve())
            else:
                benchmark.run_command(f"synth --rows {args.rows} --out rows.tsv")
            if should_convert:
                benchmark.run_command("convert rows.tsv --out dataset")
            yield benchmark
        finally:
            for process in benchmark.processes:
                process.kill()
                process.wait()
