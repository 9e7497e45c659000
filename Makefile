PYTHON ?= python3
BIN := .venv/bin
# Arm's tosa-tools pins old libraries, so the tosa backend's workers have an environment of their own.
TOSA := .venv/environments/tosa
PIP_TOSA := $(BIN)/python -m pip --python $(TOSA) install --quiet --no-deps --only-binary :all:
CRATE := --manifest-path core/Cargo.toml
PYTEST := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder
DINFER_FUZZ_ROUNDS ?= 100000
# Only the benchmarks need the servers that dinfer is compared with.
PEERS := .venv/environments/triton/installed .venv/environments/ray-serve/installed
GENAI := .venv/environments/genai/installed
CONTENDERS := benchmarks/contenders
PIN_PEER := $(BIN)/uv pip compile --quiet --python-platform x86_64-manylinux_2_35 --python-version 3.11 \
	--no-header --no-annotate
BENCHMARKS ?= $(filter-out measuring,$(basename $(notdir $(wildcard benchmarks/*.py))))

# The tests start hundreds of processes, and each would compile dinfer again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install parts compilers core demo test test-slow fuzz lint lint-types lint-core format protos reference pins peers genai bench

# The core compiles while the libraries download.
install: compilers
	@$(MAKE) --no-print-directory --jobs --assume-old=compilers parts

parts: core .venv/installed $(TOSA)/installed
	@:

compilers:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dinfer needs Python 3.11 or newer: try make PYTHON=python3.11")'
	@$(PYTHON) scripts/build_core.py --check

# cargo knows what has changed in core/ and protos/.
core: compilers
	$(PYTHON) scripts/build_core.py

.venv/libraries: requirements.txt | compilers
	[ -x $(BIN)/pip ] || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements.txt
	touch $@

.venv/installed: pyproject.toml .venv/libraries | core
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# dinfer works without it, as it must on a platform for which Arm builds no wheel.
# It is installed as editable there too, so both environments use one build of the core.
$(TOSA)/installed: requirements-tosa.txt pyproject.toml .venv/libraries
	$(BIN)/python -m venv --clear --without-pip $(TOSA)
	$(PIP_TOSA) --requirement requirements-tosa.txt \
		&& $(BIN)/python -c 'from hatchling.build import build_editable; build_editable("$(TOSA)")' \
		&& $(PIP_TOSA) $(TOSA)/dinfer-*.whl && touch $@ \
		|| { rm -r $(TOSA); echo "Could not install the tosa backend's environment: see docs/reference/backends.md." >&2; }

demo: install
	$(BIN)/python examples/demo.py

test: install
	cargo test --quiet --locked $(CRATE)
	$(PYTEST) --numprocesses 2 -m "not slow"

# These often wait for a process to be missed or replaced, so it takes three to keep two cores busy.
test-slow: install
	$(PYTEST) --numprocesses 3 -m slow

fuzz: compilers
	DINFER_FUZZ_ROUNDS=$(DINFER_FUZZ_ROUNDS) cargo test --quiet --locked $(CRATE)

lint: .venv/installed lint-types lint-core
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_protos.py --check
	$(BIN)/python scripts/generate_reference.py --check

# These two do not need the core to be built.
lint-types: .venv/libraries
	$(BIN)/mypy

lint-core: compilers
	cargo fmt --check $(CRATE)
	PYO3_NO_PYTHON=1 PYO3_BUILD_EXTENSION_MODULE=1 \
		cargo clippy --quiet --locked $(CRATE) --all-targets --all-features -- --deny warnings

format: install
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .
	cargo fmt $(CRATE)

protos: install
	$(BIN)/python scripts/generate_protos.py

reference: install
	$(BIN)/python scripts/generate_reference.py

pins: install
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --extra generate --extra openvino \
		--extra otel --no-header --no-annotate --output-file requirements.txt pyproject.toml
	printf '%s\n' hdrhistogram huggingface-hub pillow ray | $(BIN)/uv pip compile --quiet --python-platform linux \
		--python-version 3.11 --extra tosa --excludes /dev/stdin --no-header --no-annotate \
		--output-file requirements-tosa.txt pyproject.toml
	printf '%s\n' ai-edge-litert onnxruntime 'ray[serve]' 'tritonclient[grpc]' | $(PIN_PEER) - \
		--constraints requirements.txt --output-file $(CONTENDERS)/requirements-ray-serve.txt
	{ grep -E '^(ai-edge-litert|onnxruntime)==' requirements.txt; echo 'numpy<2'; echo nvidia-pytriton; } \
		| $(PIN_PEER) - --no-deps --output-file $(CONTENDERS)/requirements-triton.txt
	printf '%s\n' onnxruntime onnxruntime-genai | $(PIN_PEER) - \
		--constraints requirements.txt --output-file $(CONTENDERS)/requirements-genai.txt
	printf '%s\n' onnx-ir onnxruntime-genai onnxscript torch transformers | $(PIN_PEER) - \
		--constraints $(CONTENDERS)/requirements-genai.txt --output-file $(CONTENDERS)/requirements-genai-builder.txt

peers: $(PEERS)
	scripts/install_perf_analyzer.sh

genai: $(GENAI)

$(PEERS) $(GENAI): .venv/environments/%/installed: $(CONTENDERS)/requirements-%.txt | .venv/libraries
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) install --quiet --no-deps --only-binary :all: --requirement $<
	touch $@

bench: install $(if $(filter peers front pipelines loadtest,$(BENCHMARKS)),peers) $(if $(filter generation,$(BENCHMARKS)),genai)
	@failed=; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || failed="$$failed $$name"; done; \
		[ -z "$$failed" ] || { echo "Failed, or missed a target:$$failed" >&2; exit 1; }
