PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint bench stress test-arm test-packaging test-tensorflow gpu-check generate clean

demo: $(READY)
	$(BIN)/python examples/train_digits.py
	$(BIN)/nonlin bench relu elu softplus scaled_softplus silu mish --sizes 2^20 --peers pytorch --rounds 3

# Each worker has a core, so its idle threads should sleep and not spin.
test: $(READY)
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/nonlin bench

stress: $(READY)
	$(BIN)/pytest -q -m long

test-arm: $(READY)
	tools/fetch_aarch64.sh build/aarch64 $(BIN)/python
	$(BIN)/pytest -q -m qemu

test-packaging: $(READY)
	$(BIN)/pytest -q -m packaging

test-tensorflow: .venv-tensorflow/.ready
	.venv-tensorflow/bin/pytest -q tests_tensorflow

gpu-check: $(READY)
	$(BIN)/python tools/compile_gpu.py

generate: $(READY)
	$(BIN)/python tools/generate_stubs.py
	$(BIN)/python tools/generate_catalog.py

clean:
	rm -rf .venv .venv-tensorflow

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@

.venv-tensorflow/.ready: pyproject.toml requirements-tensorflow.txt
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/pip install -q -r requirements-tensorflow.txt -e .
	touch $@
