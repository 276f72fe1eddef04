"""Times training and scoring for every model and for untuned shapes, to find sharp drops in throughput."""

import random
import time

from harness import Benchmark, create_argument_parser, prepare_benchmark, print_table_header, print_table_row

BASE_OPTIONS = "--preset deepfm-small --min-count 1 --epochs 1"
MODELS = ["lr", "fm", "dnn", "wide-deep", "pnn", "dcn-v2", "autoint"]
CASES = [
    "",
    "--precision bf16",
    "--preset xdeepfm-small",
    *(f"--model {model}" for model in MODELS),
    "--set model.width=7 --set model.mlp=[101,37]",
    "--set model.width=33",
    "--set model.batch_norm=true",
    "--set model.dropout=[0.2]",
    "--model xdeepfm --set model.width=7 --set model.cin=[17,5]",
    "--model xdeepfm --set model.cin_activation=relu",
    "--set sparse.optimizer=adagrad",
    "--set sparse.optimizer=adam",
    "--set features.buckets=quantile",
    "--batch 37",
    "--batch 50000",
    "--shards 4",
]


def write_random_csv(benchmark: Benchmark, name: str, field_count: int, row_count: int) -> None:
    """Writes a CSV file with random labels, and categories drawn from a Pareto distribution."""
    generator = random.Random(field_count)
    values = [f"v{int(generator.paretovariate(0.4))}" for _ in range(100_000)]
    with (benchmark.directory / name).open("w") as output:
        print("label", *(f"f{field}" for field in range(field_count)), sep=",", file=output)
        for _ in range(row_count):
            print(
                int(generator.random() < 0.25),
                *generator.choices(values, k=field_count),
                sep=",",
                file=output,
            )


def measure_throughput(benchmark: Benchmark, name: str, options: str, data: str, text_file: str) -> None:
    start_time = time.perf_counter()
    summary = benchmark.train_model(
        options if "--preset" in options else f"{BASE_OPTIONS} {options}", data=data
    )
    train_seconds = time.perf_counter() - start_time
    with (benchmark.directory / text_file).open("rb") as lines:
        row_count = sum(1 for _ in lines)
    predict_speed = row_count / benchmark.time_command(f"predict run {text_file} --out predictions.csv")
    evaluate_speed = row_count / benchmark.time_command(f"evaluate run {text_file}")
    export_seconds = benchmark.time_command("export run --format onnx --out model.onnx --overwrite")
    durations = (f"{seconds:.1f} s" for seconds in (train_seconds, export_seconds))
    print_table_row(name, summary["rows_per_second"], predict_speed, evaluate_speed, *durations)


def main() -> None:
    with prepare_benchmark(
        create_argument_parser(__doc__, default_row_count=1_000_000).parse_args()
    ) as benchmark:
        print_table_header(
            "Rows/s; deepfm-small, but for",
            "`train`",
            "`predict`",
            "`evaluate`",
            "All of `train`",
            "`export`",
        )
        for case in CASES:
            options = f"{case} --min-count 1 --epochs 1" if "--preset" in case else case
            measure_throughput(benchmark, f"`{case}`" if case else "nothing", options, "dataset", "rows.tsv")
        for field_count, row_count in [(5, 2_000_000), (200, 200_000)]:
            write_random_csv(benchmark, f"{field_count}.csv", field_count, row_count)
            for model in ["deepfm", "xdeepfm"]:
                measure_throughput(
                    benchmark,
                    f"{field_count} fields, {model}",
                    f"--model {model}",
                    f"{field_count}.csv",
                    f"{field_count}.csv",
                )


if __name__ == "__main__":
    main()
