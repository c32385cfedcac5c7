PYTHON ?= python3
BIN := .venv/bin
STUBS ?= common

.PHONY: demo test stubs

demo: .venv/installed
	$(BIN)/trisafed demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 -rfEs $(ARGS)

# Stubs refuse a protobuf runtime older than their generator, so an old one makes them.
stubs: .venv-stubs/installed
	PATH="$(CURDIR)/.venv-stubs/bin:$$PATH" python -m grpc_tools.protoc \
		-Itrisafed/common/proto=protos --python_out=$(STUBS) --mypy_out=$(STUBS) \
		trisafed/common/proto/federation.proto

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-stubs/installed:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/pip install --quiet grpcio-tools==1.70.0 mypy-protobuf==3.6.0
	touch $@
