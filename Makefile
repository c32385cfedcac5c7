PYTHON ?= python3
BIN := .venv/bin
STUBS ?= common
UV := .venv-uv/bin/uv --quiet

.PHONY: demo test stubs compatible wheel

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

# The wheel runs the demo with the newest libraries on each Python, and with the oldest that we allow.
compatible: compatible-3.11 compatible-3.12 compatible-3.13 compatible-oldest

# A wheel's requirements are not direct ones to uv, so it must read them from pyproject.toml.
compatible-oldest: VERSIONS := --resolution lowest-direct --requirements pyproject.toml \
	$(addprefix --extra=,tables images privacy ray tensorboard)
compatible-%: wheel
	$(UV) venv --clear --python $(subst oldest,3.11,$*) .venv-$*
	$(UV) pip install --python .venv-$* $(VERSIONS) dist/*.whl
	cd .venv-$* && bin/trisafed demo --clients 2 --rounds 3 --json

wheel: .venv-uv/installed
	$(UV) build --wheel --clear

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

.venv-uv/installed:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv==0.14.0
	touch $@
