# Each target sets up what it needs under .venv.
OLDEST := $(shell cat .python-version)
PYTHON ?= $(or $(shell command -v python$(OLDEST)),python3)
BIN := .venv/bin
# With wheels only, a platform that lacks one fails at once, and not after a long build.
INSTALL := $(BIN)/python -m pip install --quiet --only-binary :all: --constraint constraints.txt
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

protos: .venv/.dev
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=client --pyi_out=client protos/knnd/v1/*.proto
	$(BIN)/python -m grpc_tools.protoc -Iprotos/inference protos/inference/*.proto \
		--python_out=server/knnd_server/api/grpc/generated --pyi_out=server/knnd_server/api/grpc/generated

.venv/.python-$(OLDEST):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(OLDEST)".split("."))))' || { \
		echo "knnd needs Python $(OLDEST) or later, and $(PYTHON) is $$($(PYTHON) -V 2>&1)." \
			"Name another with: make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/.installed: .venv/.python-$(OLDEST) pyproject.toml constraints.txt
	$(INSTALL) --editable .
	@# On the path itself, or from the folder above a clone named knnd, `import knnd` finds the clone.
	printf '%s\n' "$(CURDIR)/client" "$(CURDIR)/server" > "$$($(BIN)/python -c \
		'import site; print(site.getsitepackages()[0])')/knnd-sources.pth"
	$(BIN)/python -m compileall -q client server
	touch $@

# tritonclient caps ml-dtypes at a release with no wheel for this Python, and works with a later one.
.venv/.dev: .venv/.installed
	$(INSTALL) --editable ".[gpu,cluster,text]" --group dev --no-warn-conflicts
	$(INSTALL) --no-deps tritonclient
	touch $@

# Tests that need these programs are skipped where they are missing.
.venv/.tools: .venv/.installed
	if command -v micromamba > /dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv/tools --channel conda-forge \
			buf grpcurl kubernetes-helm docker-compose; \
	fi
	if command -v npm > /dev/null; then \
		npm install --silent --no-audit --no-fund --ignore-scripts --prefix .venv/node \
			@grpc/grpc-js@1.14.7 @grpc/proto-loader@0.8.1; \
	fi
	touch $@
