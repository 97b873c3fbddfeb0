PYTHON ?= python3
TORCH = 2.13.0
BIN = .venv/bin
# Tiny models gain nothing from threads, so test files run side by side, on one thread each.
WORKERS = -n auto --maxprocesses 4 --dist loadfile
test test-slow test-hooked: export OMP_NUM_THREADS = 1
test-site: export WORKBENCH_QUICK = 1
# The tests that run a model, and so must pass on both TransformerLens classes.
MODEL_TESTS = tests/model tests/evaluate tests/methods tests/studies tests/cones tests/explore tests/cli tests/locate tests/steering \
	tests/released tests/test_hooks.py tests/test_hook_contract.py tests/test_habits.py tests/test_prompt.py \
	tests/probes/test_sites.py tests/test_composition.py tests/test_notebooks.py

.DEFAULT_GOAL := run
.PHONY: run test test-slow test-hooked test-gpu test-site lint figures bench site

run: .venv/.core
	$(BIN)/workbench iti --data unknowns --harm knowns --primer none --passages 2 --out runs/unknowns

test: .venv/.dev
	$(BIN)/pytest $(WORKERS) -m "not slow"

test-slow: .venv/.dev
	$(BIN)/pytest $(WORKERS) -m slow

test-hooked: .venv-hooked/.dev
	.venv-hooked/bin/pytest $(WORKERS) $(MODEL_TESTS)

test-gpu: .venv/.dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('This needs a CUDA GPU.')"
	$(BIN)/pytest tests/test_gpu.py
	$(BIN)/python benchmarks/run.py --llama-7b-shape

site test-site: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

figures: .venv/.dev
	$(BIN)/python figures/redraw.py

bench: .venv/.dev
	$(BIN)/python benchmarks/run.py

# On Linux the default torch is a CUDA build of several GB, so with no GPU the CPU build goes in first.
.PRECIOUS: %/.torch
%/.torch:
	$(PYTHON) -m venv $*
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$*/bin/pip install -q "torch==$(TORCH)+cpu" 2>/dev/null || \
		$*/bin/pip install -q "torch==$(TORCH)" --index-url https://download.pytorch.org/whl/cpu; \
	fi
	touch $@

.venv/.core: .venv/.torch pyproject.toml
	$(BIN)/pip install -q -e . "transformer-lens>=4.5"
	touch $@

.venv/.dev: .venv/.torch pyproject.toml
	$(BIN)/pip install -q -e ".[dev]" "transformer-lens>=4.5"
	touch $@ .venv/.core

.venv-hooked/.dev: .venv-hooked/.torch pyproject.toml
	.venv-hooked/bin/pip install -q -e ".[hooked,notebook,test]"
	touch $@
