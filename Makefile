PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# Each worker has a core, so its idle threads should sleep and not spin.
parallel = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(1)/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal

# The environments beside .venv, and what each pins. `newest` is whatever pip finds.
PIN_torch-2.8 := 'torch==2.8.*' 'jax==0.6.0' absl-py
PIN_torch-2.11 := 'torch==2.11.*'
PIN_torch-newest := torch
TORCH_TESTS := tests/pytorch tests/modules tests/gpu tests/operations tests/reductions tests/definitions/test_calls.py \
	tests/activations/test_gradients.py tests/activations/test_special_values.py tests/frontends/test_layouts.py \
	tests/frontends/test_repeated_calls.py
TORCH_SLICE := tests/pytorch/test_eager.py tests/pytorch/test_modes.py tests/pytorch/test_prepared.py \
	tests/pytorch/test_private.py tests/pytorch/test_transforms.py tests/modules/test_patch.py \
	tests/modules/test_reach.py tests/modules/test_fidelity.py tests/modules/test_recompute.py \
	tests/gpu/test_launching.py tests/frontends/test_repeated_calls.py \
	tests/pytorch/test_saving.py tests/operations/test_foreign_calls.py tests/pytorch/test_framed_modes.py \
	tests/pytorch/test_framed_transforms.py tests/modules/test_function_modules.py
# With the fallbacks forced, the backend fuses nothing.
BACKEND_TESTS := tests/compiling tests/shipping/test_demo.py
BACKEND_SLICE := tests/compiling/test_backend.py tests/compiling/test_contract.py tests/compiling/test_checkpoints.py
JAX_TESTS := tests/frontends/test_jax.py

.PHONY: demo test lint bench stress test-architectures test-arm test-packaging test-tensorflow test-versions test-version-ends gpu-check generate clean

demo: .venv/.demo-ready
	$(BIN)/python examples/train_digits.py
	$(BIN)/nonlin bench relu gelu silu mish rms_norm group_norm_silu dropout --sizes 2^20 --modes forward+backward \
		--peers pytorch --rounds 3

test: $(READY)
	$(call parallel,.venv)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/nonlin bench

stress: $(READY)
	$(call parallel,.venv) -m long

test-architectures: $(READY)
	$(call parallel,.venv) -m "" tests/compiling/test_architectures.py

test-arm: $(READY)
	tools/fetch_aarch64.sh build/aarch64 $(BIN)/python
	$(BIN)/pytest -q -m qemu

test-packaging: $(READY)
	$(BIN)/pytest -q -m packaging

test-tensorflow: .venv-tensorflow/.ready
	.venv-tensorflow/bin/pytest -q tests_tensorflow

test-versions: $(READY) .venv-torch-2.8/.ready .venv-torch-2.11/.ready .venv-torch-newest/.ready
	$(call parallel,.venv-torch-2.8) $(TORCH_TESTS) $(BACKEND_TESTS) $(JAX_TESTS)
	$(call parallel,.venv-torch-2.11) $(TORCH_TESTS) $(BACKEND_TESTS)
	$(call parallel,.venv) $(TORCH_TESTS) $(BACKEND_TESTS)
	$(call parallel,.venv-torch-newest) $(TORCH_TESTS) $(BACKEND_TESTS)
	NONLIN_TORCH_FALLBACKS=all $(call parallel,.venv-torch-newest) $(TORCH_TESTS)
	$(call parallel,.venv-torch-newest) -m long tests/pytorch/test_private.py

test-version-ends: .venv-torch-2.8/.ready .venv-torch-newest/.ready
	$(call parallel,.venv-torch-2.8) $(TORCH_SLICE) $(BACKEND_SLICE) $(JAX_TESTS)
	$(call parallel,.venv-torch-newest) $(TORCH_SLICE) $(BACKEND_SLICE)
	NONLIN_TORCH_FALLBACKS=all $(call parallel,.venv-torch-newest) $(TORCH_SLICE)

gpu-check: $(READY)
	$(BIN)/python tools/compile_gpu.py

generate: $(READY)
	$(BIN)/python tools/generate_stubs.py
	$(BIN)/python tools/generate_catalog.py
	$(BIN)/python tools/report_performance.py

clean:
	rm -rf .venv .venv-tensorflow .venv-torch-*

.venv/.demo-ready: pyproject.toml requirements-demo.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-demo.txt -e .
	touch $@

$(READY): pyproject.toml requirements-demo.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@

.venv-torch-%/.ready: pyproject.toml requirements-versions.txt Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --upgrade $(PIN_torch-$*) -r requirements-versions.txt -e .
	touch $@

.venv-tensorflow/.ready: pyproject.toml requirements-tensorflow.txt
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/pip install -q -r requirements-tensorflow.txt -e .
	touch $@
