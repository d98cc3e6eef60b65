# test-gpu and bench-gpu run from a copied tree with no network, so they install nothing: they use .venv if it works, else $(PYTHON).
GPU_PYTHON ?= $(shell $(BIN)/python -c '' 2>/dev/null && echo $(BIN)/python || echo $(PYTHON))
GPU_SITE := .tools/gpu-site
GPU_PYTHON_HERE = $(shell $(GPU_PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
GPU_RUN = PYTHONPATH=$(CURDIR):$(CURDIR)/.typing:$(CURDIR)/$(GPU_SITE)/$(GPU_PYTHON_HERE) $(GPU_PYTHON)
GPU_PYTHON_VERSION ?= 3.12
GPU_PACKAGES ?= annotated-types defusedxml highspy onnxruntime-ep-webgpu platformdirs pydantic pydantic-core \
	typing-extensions typing-inspection

.PHONY: test-gpu bench-gpu gpu-site cuda-provider

# The real CUDA provider, which the tests run with no GPU. It has its own folder, since it installs the same module.
ifeq ($(shell uname -m),x86_64)
test: cuda-provider
endif
cuda-provider: .tools/cuda-provider/.done
.tools/cuda-provider/.done: requirements/dev.lock | .venv/.dev
	$(BIN)/uv pip install -q -p .venv --no-deps --upgrade --target $(@D) \
		$$(sed -n 's/^onnxruntime==\([^ ]*\).*/onnxruntime-gpu==\1/p' requirements/dev.lock)
	@touch $@

test-gpu:
	$(GPU_RUN) -m pytest -m gpu tests/gpu

bench-gpu:
	$(GPU_RUN) -m benchmarks.gpu $(ARGS)

# Run where there is a network: unpacks into the tree the small packages that a machine set up for PyTorch lacks.
gpu-site: .venv/.dev
	rm -rf $(GPU_SITE)
	$(BIN)/uv pip install -q --no-deps --target $(GPU_SITE)/$(GPU_PYTHON_VERSION) --python-version $(GPU_PYTHON_VERSION) \
		--python-platform x86_64-manylinux_2_28 -c requirements/dev.lock $(GPU_PACKAGES)
