PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo
DEVICES := build/devices
ARM_PYTHON ?= $(abspath $(DEVICES))/arm-python
WINDOWS := build/windows
# The part of the suite that runs under Wine. `make test-windows TESTS=tests` tries all of it.
TESTS ?= tests/cli/test_portability.py tests/converters/test_metadata_files.py tests/converters/ncnn/test_special_values.py
OLD_NCNN := build/old-ncnn
RELEASES ?= 20231027 20241226
# Folders with include/ and lib/ of the runtimes for C++. OpenVINO's wheel holds both.
ONNXRUNTIME_PREFIX ?=
NCNN_PREFIX ?=
LOWEST := build/lowest
EXTRAS := build/extras
PEERS := build/peers
# onnxifier does not install on later versions.
PEERS_PYTHON ?= python3.12
SECONDS ?= 600
GRAPHS ?= 20000
FIRST ?= 0
JOBS ?= 2

export OPENVINO_TELEMETRY_OPTOUT := 1

.PHONY: demo test test-slow devices test-devices test-releases test-lowest test-extras test-windows test-cpp lint conformance bench fuzz fuzz-graphs fuzz-parsers docs clean

demo: $(VENV)/installed
	$(BIN)/python examples/image_encoder.py $(DEMO)/encoder.xml
	$(BIN)/mconv ir2ncnn $(DEMO)/encoder.xml
	$(BIN)/mconv ir2onnx $(DEMO)/encoder.xml
	$(BIN)/python examples/pose_network.py $(DEMO)/pose.param
	$(BIN)/mconv ncnn2onnx $(DEMO)/pose.param
	$(BIN)/python examples/diffusion_pipeline.py $(DEMO)/camera/camera.txt
	$(BIN)/mconv pipeline convert $(DEMO)/camera/camera.txt --to ncnn --out $(DEMO)/camera-ncnn
	$(BIN)/mconv pipeline fuse $(DEMO)/camera/camera.txt $(DEMO)/night.onnx --group night
	$(BIN)/mconv pipeline fuse $(DEMO)/camera/camera.txt $(DEMO)/night.param --group night

test: $(VENV)/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -q -n auto

test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto -m slow

devices: $(VENV)/installed
	$(BIN)/python tools/emulate_devices.py $(DEVICES)

test-devices: $(VENV)/installed
	MCONV_ARM_PYTHON='$(ARM_PYTHON)' $(BIN)/python -m pytest -q -n auto -m device

test-releases: $(VENV)/installed $(RELEASES:%=$(OLD_NCNN)/%)
	MCONV_OLD_NCNN='$(RELEASES:%=$(OLD_NCNN)/%)' $(BIN)/python -m pytest -q -m old_release tests/converters/ncnn

test-lowest: $(LOWEST)/pinned
	$(MAKE) demo VENV=$(LOWEST) DEMO=$(LOWEST)/demo --assume-old=$(LOWEST)/installed
	$(LOWEST)/bin/python -m pytest -q -n auto tests/converters/test_decoders.py tests/converters/test_compressed_weights.py \
		tests/converters/onnx/test_control_flow.py tests/converters/onnx/test_files.py::test_opsets_and_metadata \
		tests/cli/test_command_line.py tests/workflows/batches/test_batches.py::test_a_cluster_that_loses_a_worker

test-extras: $(EXTRAS)/installed
	$(EXTRAS)/bin/python -m pytest -q -n auto tests/extras

# Under Wine, Python takes only pipes for its streams, so its status comes through a file.
test-windows: $(WINDOWS)/installed
	true | { $(WINDOWS)/python -m pytest -q -n auto -p no:cacheprovider $(TESTS) 2>&1; echo $$? > $(WINDOWS)/status; } | cat
	test "$$(cat $(WINDOWS)/status)" = 0

test-cpp: $(VENV)/installed
	MCONV_ONNXRUNTIME_PREFIX='$(ONNXRUNTIME_PREFIX)' MCONV_NCNN_PREFIX='$(NCNN_PREFIX)' \
		$(BIN)/python -m pytest -q -n auto -rs -m cpp tests/workflows/inspection tests/test_applications.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(VENV)/installed
	$(BIN)/python tools/conformance.py

bench: $(VENV)/installed $(PEERS)/installed
	$(if $(MODELS),,$(error set MODELS to a folder with ir/NAME/model.xml and onnx/NAME/model.onnx))
	$(BIN)/python benchmarks/run.py '$(MODELS)' --peers $(PEERS)

fuzz: fuzz-graphs fuzz-parsers

fuzz-graphs: $(VENV)/installed
	$(BIN)/python tools/fuzz_graphs.py --first $(FIRST) --count $(GRAPHS) --jobs $(JOBS)

fuzz-parsers: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[fuzz]'
	for parser in param binary-param weights formula ir onnx tflite descriptor; do \
		$(BIN)/python tools/fuzz_parsers.py $$parser $(SECONDS) build/fuzz || exit; \
	done

docs: $(VENV)/installed
	$(BIN)/python tools/generate_tables.py

clean:
	rm -rf build $(VENV)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@

$(LOWEST)/pinned: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	pins=$$($(LOWEST)/bin/python tools/lowest_versions.py) && $(LOWEST)/bin/python -m pip install --quiet --editable '.[test]' $$pins
	touch $@

# PyTorch and Paddle are large, so they get an environment of their own.
$(EXTRAS)/installed: pyproject.toml
	$(PYTHON) -m venv $(EXTRAS)
	$(EXTRAS)/bin/python -m pip install --quiet --editable '.[test,torch,paddle]' torch==2.13.0
	touch $@

$(WINDOWS)/installed: $(VENV)/installed
	$(BIN)/python tools/emulate_windows.py $(WINDOWS)
	touch $@

$(OLD_NCNN)/%: | $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-deps --only-binary :all: --target $@ ncnn==1.0.$*

# pnnx's binary runs without the PyTorch that its package asks for.
$(PEERS)/installed:
	$(PEERS_PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet onnxifier==2.2.2 openvino
	$(PEERS)/bin/python -m pip install --quiet --no-deps pnnx
	touch $@

MCONV := $(BIN)/mconv
MCONV_NEEDS := $(VENV)/installed
include src/mconv/cli/rules.mk
