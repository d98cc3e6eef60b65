.PHONY: manifests test-packages

manifests: .venv/.dev tools
	$(BIN)/python -m harness.chart

test-packages: .venv/.dev .tools/python-oldest/.done .tools/python-newest/.done
	CI=1 $(BIN)/pytest tests/packages/test_packages.py tests/packages/matrix.py --timeout=1800 --verbose

.tools/python-oldest/.done: SPEC := python=3.11
.tools/python-newest/.done: SPEC := python
.tools/python-%/.done:
	$(if $(CONDA),,$(error This needs micromamba, mamba or conda on PATH))
	$(CONDA) create -y -q -p $(abspath $(@D)) --override-channels -c conda-forge $(SPEC)
	@touch $@
