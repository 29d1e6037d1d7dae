PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo

export OPENVINO_TELEMETRY_OPTOUT := 1

.PHONY: demo test lint docs clean

demo: $(VENV)/installed
	$(BIN)/python examples/image_encoder.py $(DEMO)/encoder.xml
	$(BIN)/mconv ir2ncnn $(DEMO)/encoder.xml
	$(BIN)/mconv ir2onnx $(DEMO)/encoder.xml
	$(BIN)/python examples/pose_network.py $(DEMO)/pose.param
	$(BIN)/mconv ncnn2onnx $(DEMO)/pose.param

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed
	$(BIN)/python docs/generate_tables.py

clean:
	rm -rf build $(VENV)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@
