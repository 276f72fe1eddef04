# `make demo`, `make build` and `make test` need Rust, a C++ compiler and Python. See README.md.

PYTHON ?= python3

# `make build TORCH=2.11` builds for that older torch, in directories of its own. Without LIBTORCH it fetches it.
TORCH := 2.16
TCH.2.11 := 0.24.0
VARIANT := $(if $(filter-out 2.16,$(TORCH)),/torch-$(TORCH))
TARGET := $(or $(CARGO_TARGET_DIR),target)$(VARIANT)
FERROFM := $(TARGET)/release/ferrofm

# libtorch comes from PyTorch's wheel. It links to two small CUDA libraries even where there is no GPU.
CUDA ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),1,0)
CUDA_LIBRARIES.2.11 := nvidia-cuda-runtime==13.0.96 nvidia-cuda-cupti==13.0.85
CUDA_LIBRARIES.2.16 := nvidia-cuda-runtime==13.2.86 nvidia-cuda-cupti==13.2.86
$(if $(CUDA_LIBRARIES.$(TORCH)),,$(error TORCH is $(TORCH), expected 2.16 or 2.11))
PACKAGES.0 := --no-deps torch==$(TORCH).0 $(CUDA_LIBRARIES.$(TORCH))
PACKAGES.1 := torch==$(TORCH).0
WHEELS := $(if $(VARIANT),$(TARGET)/wheels,.libtorch)
# With LIBTORCH set, that copy is used and nothing is fetched.
FETCHED := $(if $(LIBTORCH),,$(WHEELS)/fetched-$(TORCH)-cuda-$(CUDA))

.PHONY: build demo test lint libtorch checks bench gpu-bundle

ifeq ($(VARIANT),)
build: libtorch
	cargo build --release --locked
else
# Two releases of tch cannot share a lock file, so this build changes a copy.
build: export CARGO_RESOLVER_LOCKFILE_PATH := $(abspath $(TARGET))/Cargo.lock
build: libtorch
	mkdir -p $(TARGET) && cp Cargo.lock $(TARGET)
	cargo update tch --precise $(TCH.$(TORCH))
	LIBTORCH="$(or $(LIBTORCH),$(abspath $(WHEELS))/torch)" cargo build --release --locked --target-dir $(TARGET)
endif

libtorch: $(FETCHED)

$(WHEELS)/fetched-%:
	$(PYTHON) deploy/wheel/python_version.py
	rm -rf $(WHEELS)
	$(PYTHON) -m pip install --quiet --no-compile --target $(WHEELS) $(PACKAGES.$(CUDA))
	touch $@

# Each demo gets a run of its own, so that none is overwritten.
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
demo: build
	$(if $(DATA),,mkdir -p runs && { test -f runs/demo.tsv || $(FERROFM) synth --rows 1000000 --out runs/demo.tsv; })
	$(FERROFM) train "$(or $(DATA),runs/demo.tsv)" --out "$(RUN)"
	@echo "Open $(RUN)/report.html in a browser."

# In the release profile, so that libtorch's bindings compile once and the tests run what users run.
test: libtorch
	cargo test --release --locked
	cargo run --release --locked --example two_jobs

# Python's tools, and the independent programs that ferrofm is checked against.
VENV := .venv/bin
.venv/installed: checks/requirements.txt
	$(PYTHON) deploy/wheel/python_version.py
	$(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet --no-compile --requirement $<
	touch $@

lint: libtorch .venv/installed
	cargo fmt --all --check
	cargo clippy --release --locked --all-targets -- -D warnings
	cargo clippy --release --locked --package ferrofm --lib --no-default-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --release --locked --no-deps
	$(VENV)/ruff check .
	$(VENV)/ruff format --check .
	$(VENV)/mypy --ignore-missing-imports bench checks deploy/wheel

# Against PyTorch, ONNX Runtime, TensorBoard and Chromium, which must be installed. Then the GPU engine, with no GPU.
checks: build .venv/installed
	cargo build --release --locked --example gradients
	$(VENV)/python checks/pytorch_parity.py $(dir $(FERROFM))examples/gradients
	$(VENV)/python checks/onnx_parity.py $(FERROFM)
	$(VENV)/python checks/column_parity.py $(FERROFM)
	$(VENV)/python checks/reports.py $(FERROFM)
	$(VENV)/python bench/gpu_check.py --binary $(FERROFM) --device cuda-emulated --small
	LD_LIBRARY_PATH="$$(echo .venv/lib/*/site-packages/nvidia/cu13/lib)" cargo run --release --locked --example compile_kernels

# The peers are timed too if $(PYTHON) has them. See docs/performance.md.
bench: build
	$(PYTHON) bench/speed.py --binary $(FERROFM)
	$(PYTHON) bench/linear.py --binary $(FERROFM)
	$(PYTHON) bench/scaling.py --binary $(FERROFM)
	cargo bench --locked --bench '*'

# All that the GPU check needs on a host with Python and torch $(TORCH), but no network and no Rust.
# PEERS is an optional directory that holds gpu_peers.py and the modules that it imports.
BUNDLE := $(TARGET)/gpu-bundle
BUNDLE_LIMIT_MIB := 64
gpu-bundle: build
	rm -rf $(BUNDLE) && mkdir -p $(BUNDLE)
	strip -o $(BUNDLE)/ferrofm $(FERROFM)
	cp bench/gpu_check.py bench/harness.py bench/process_runner.py $(BUNDLE)
	$(if $(PEERS),test -f "$(PEERS)/gpu_peers.py" && install -D -m 644 -t $(BUNDLE)/peers "$(PEERS)"/*.py)
	@size=$$(du -sm --apparent-size $(BUNDLE) | cut -f1); \
	test $$size -le $(BUNDLE_LIMIT_MIB) || { echo "$(BUNDLE) is $$size MiB, expected at most $(BUNDLE_LIMIT_MIB) MiB" >&2; exit 1; }; \
	echo "$(BUNDLE) is $$size MiB. In a copy of it, run: python gpu_check.py --binary ferrofm$(if $(PEERS), --peers peers)"

-include deploy/checks.mk
