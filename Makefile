# Each target sets up what it needs under .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.venv/tools/bin:$(PATH)

.PHONY: demo test lint bench protos

demo: .venv/.installed
	$(BIN)/knnd demo

test: .venv/.dev .venv/.tools
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: .venv/.dev .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench DATA=folder-of-npz-files
bench: .venv/.dev
	$(BIN)/python -m benchmarks.exact $(DATA)

# Generated code refuses any runtime older than its generator, so the generator is an old one.
protos:
	$(PYTHON) -m venv .venv/protoc
	.venv/protoc/bin/pip install --quiet grpcio-tools==1.62.3 "setuptools<80"
	.venv/protoc/bin/python -m grpc_tools.protoc -Iprotos --python_out=client --pyi_out=client protos/knnd/v1/*.proto
	.venv/protoc/bin/python -m grpc_tools.protoc -Iprotos/inference protos/inference/*.proto \
		--python_out=server/knnd_server/api/generated --pyi_out=server/knnd_server/api/generated

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q client server
	touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) --editable ".[gpu,cluster]" --group dev
	touch $@

# Tests that need these programs are skipped where they are missing.
.venv/.tools: .venv/.installed
	if command -v micromamba > /dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv/tools --channel conda-forge \
			buf grpcurl kubernetes-helm docker-compose; \
	fi
	touch $@
