PYTHON ?= python3
BIN := .venv/bin
# Arm's tosa-tools pins old libraries, so the tosa backend's workers have an environment of their own.
TOSA := .venv/environments/tosa
# Only the benchmarks need the servers that dinfer is compared with.
PEERS := .venv/environments/triton/installed .venv/environments/ray-serve/installed
CONTENDERS := benchmarks/contenders
PIN_PEER := $(BIN)/uv pip compile --quiet --python-platform x86_64-manylinux_2_35 --python-version 3.11 \
	--no-header --no-annotate
BENCHMARKS ?= $(filter-out measuring,$(basename $(notdir $(wildcard benchmarks/*.py))))

.PHONY: install demo test lint format protos operators pins peers bench

install: .venv/installed $(TOSA)/installed

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dinfer needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# dinfer works without it, as it must on a platform for which Arm builds no wheel.
$(TOSA)/installed: requirements-tosa.txt .venv/installed
	$(BIN)/python -m venv --clear --without-pip $(TOSA)
	$(BIN)/python -c 'from hatchling.build import build_editable; build_editable("$(TOSA)")'
	$(BIN)/python -m pip --python $(TOSA) install --quiet --no-deps --only-binary :all: \
		--requirement requirements-tosa.txt $(TOSA)/dinfer-*.whl && touch $@ \
		|| { rm -r $(TOSA); echo "Could not install the tosa backend's environment: see docs/tosa.md." >&2; }

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_protos.py --check
	$(BIN)/python scripts/generate_operators.py --check

format: install
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .

protos: install
	$(BIN)/python scripts/generate_protos.py

operators: install
	$(BIN)/python scripts/generate_operators.py

pins: install
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --extra openvino --extra otel \
		--no-header --no-annotate --output-file requirements.txt pyproject.toml
	printf '%s\n' hdrhistogram huggingface-hub pillow ray | $(BIN)/uv pip compile --quiet --python-platform linux \
		--python-version 3.11 --extra tosa --excludes /dev/stdin --no-header --no-annotate \
		--output-file requirements-tosa.txt pyproject.toml
	printf '%s\n' ai-edge-litert onnxruntime 'ray[serve]' 'tritonclient[grpc]' | $(PIN_PEER) - \
		--constraints requirements.txt --output-file $(CONTENDERS)/requirements-ray-serve.txt
	{ grep -E '^(ai-edge-litert|onnxruntime)==' requirements.txt; echo 'numpy<2'; echo nvidia-pytriton; } \
		| $(PIN_PEER) - --no-deps --output-file $(CONTENDERS)/requirements-triton.txt

peers: $(PEERS)
	scripts/install_perf_analyzer.sh

$(PEERS): .venv/environments/%/installed: $(CONTENDERS)/requirements-%.txt | .venv/installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) install --quiet --no-deps --only-binary :all: --requirement $<
	touch $@

bench: install $(if $(filter peers,$(BENCHMARKS)),peers)
	@failed=; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || failed="$$failed $$name"; done; \
		[ -z "$$failed" ] || { echo "Failed, or missed a target:$$failed" >&2; exit 1; }
