# The Pythons for which the torch of constraints.txt is built.
PYTHONS := 3.14 3.13 3.12 3.11
SUITS := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] not in "$(PYTHONS)".split())'
PYTHON ?= $(shell for python in python3 $(addprefix python,$(PYTHONS)); do \
	$$python $(SUITS) 2> /dev/null && echo $$python && exit; done; echo python3)
# On Linux, PyPI's torch brings 2.8 GB of CUDA. Empty, this leaves the choice to pip.
TORCH_INDEX ?= $(shell [ "$$(uname)" != Linux ] || nvidia-smi -L > /dev/null 2>&1 \
	|| echo https://download.pytorch.org/whl/cpu)
BIN := .venv/bin
STUBS ?= common
UV := .venv-uv/bin/uv --quiet

.PHONY: demo test platforms docker stubs compatible wheel

demo: .venv/installed
	$(BIN)/trisafed demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 3 --dist worksteal -rfEs $(ARGS)

# What Linux can tell of macOS and Windows: their types, spawned processes, and no UTF-8.
platforms: .venv/installed-dev
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	LAB_START_METHOD=spawn LC_ALL=C PYTHONCOERCECLOCALE=0 PYTHONUTF8=0 $(BIN)/pytest -rfEs $(ARGS) \
		tests/client $(patsubst %,tests/system/test_%.py,addresses data demo)

docker: .venv/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" tests/docker/with-engine.sh \
		pytest -v $(ARGS) tests/docker/check_compose.py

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
	@$(PYTHON) $(SUITS) || { echo "The pinned torch needs one of these Pythons: $(PYTHONS)." \
		"Install one, or name it with PYTHON=. With a newer one, use: pip install ." >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(BIN)/pip install --constraint constraints.txt --no-deps --retries 1 \
		--index-url $(TORCH_INDEX) torch \
		|| echo "Taking torch from pip's usual index. It may bring 2.8 GB of CUDA." >&2)
	$(BIN)/pip install --constraint constraints.txt --editable .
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
