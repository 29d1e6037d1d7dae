PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo

export OPENVINO_TELEMETRY_OPTOUT := 1

.PHONY: demo test lint conformance docs clean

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
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(VENV)/installed
	$(BIN)/python tests/conformance.py

docs: $(VENV)/installed
	$(BIN)/python docs/generate_tables.py

clean:
	rm -rf build $(VENV)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@

MCONV := $(BIN)/mconv
MCONV_NEEDS := $(VENV)/installed
include src/mconv/rules.mk
